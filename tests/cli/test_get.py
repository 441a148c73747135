import io
import subprocess
import sys

import pytest

from schedsvc.cli.output import print_table, say, use_bar
from schedsvc.v1.cluster_service_pb2 import AuditResponse
from schedsvc_client import assignment, node, report, task
from tests.client.scripted import ScriptedServer


@pytest.fixture
def fleet(client):
    client.register_nodes(
        [node("gpu", cpu=8, memory="32Gi", gpus=2), node("[red]idle", cpu=1, cordoned=True)]
    )
    client.schedule([task("half", cpu="1500m", memory="4Gi", gpus=0.5), task("whole", gpus=1)])


def test_nodes(on_server, fleet):
    table = on_server("get", "nodes")
    assert [word for word in table.row("gpu") if "/" in word] == ["1.5/8", "4Gi/32Gi", "1.5/2"]
    assert table.row("[red]idle")[1] == "cordoned"
    idle, gpu = on_server("get", "nodes", "-o", "json").json()
    assert (idle["name"], gpu["name"]) == ("[red]idle", "gpu")
    assert gpu["usage"]["resources"]["cpu"] == {"capacity": 8000, "now": 1500, "later": 1500}


def test_allocations(on_server, fleet):
    assert on_server("get", "allocations").row("half")[2:6] == ["assigned", "gpu", "1.5", "4Gi"]
    found = on_server("get", "allocations", "-o", "json").json()
    assert [(each["name"], each["state"]) for each in found] == [
        ("half", "ALLOCATION_STATE_ASSIGNED"),
        ("whole", "ALLOCATION_STATE_ASSIGNED"),
    ]
    assert on_server("get", "allocations", "--node", "[red]idle", "-o", "json").json() == []


def test_audit_shows_flags_and_still_passes(on_server, client):
    client.register_nodes(node("tight", cpu=1))
    client.report_allocations(report("a", "running", assignment(task("t", cpu=2), "tight")))
    ran = on_server("audit")
    assert (ran.status, "flag: " in ran.out, "no drift" in ran.out) == (0, True, True)
    assert on_server("get", "nodes").row("tight")[1] == "overcommitted"


def test_audit_fails_on_drift(cli):
    with ScriptedServer([AuditResponse(drift=["cpu of n"])]) as server:
        ran = cli("audit", "--server", server.address)
    assert (ran.status, "drift: cpu of n" in ran.out) == (1, True)


def test_the_server_comes_from_the_environment(cli, server, socket_folder, fleet, monkeypatch):
    monkeypatch.setenv("SCHEDSVC_SERVER", f"unix://{socket_folder}/none.sock,{server.address}")
    assert len(cli("get", "nodes", "-o", "json").json()) == 2


def test_failures_are_one_line(cli, socket_folder, tmp_path):
    nowhere = ("get", "nodes", "--server", f"unix://{socket_folder}/none.sock")
    assert cli(*nowhere).error().startswith("no server answers at unix://")
    assert "HOST:PORT" in cli("audit", "--server", "nonsense").error()
    for command in ("audit", "health"):
        assert "secret" not in cli(command, "--server", "postgresql://u:secret@db/x").error()
        assert "at most" in cli(command, "--server", f"unix:///{'x' * 200}").error()
    assert cli("health", *nowhere[2:]).error().endswith(": no such socket")
    assert "No such file" in cli(*nowhere, "--token-file", tmp_path / "none").error()
    (tmp_path / "junk").write_text("two\nsecret lines")
    assert "secret" not in cli(*nowhere, "--token-file", tmp_path / "junk").error()
    assert "not a PEM file" in cli(*nowhere, "--ca-file", tmp_path / "junk").error()
    assert "its key" in cli(*nowhere, "--cert-file", tmp_path / "junk").error()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_file(cli, tmp_path, encoding):
    (tmp_path / "token").write_text("sesame\r\n", encoding)
    with ScriptedServer([AuditResponse()]) as server:
        cli("audit", "--server", server.address, "--token-file", tmp_path / "token")
    assert server.calls[0].metadata["authorization"] == "Bearer sesame"


def test_users_text_is_inert(capsys):
    hostile = "[bold]:smile:\x1b[2J\n\u202e"
    print_table(["A"], [[hostile]])
    say(hostile)
    assert capsys.readouterr().out.splitlines() == ["A", *[r"[bold]:smile:\x1b[2J\n\u202e"] * 2]


def test_text_that_the_locale_lacks_is_spelled_out(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    say("Zoë")
    print_table(["Zoë"], [[use_bar(1, 2)]])
    assert sys.stdout.buffer.getvalue() == b"Zo\\xeb\nZo\\xeb\n#####..... 1/2\n"


def test_a_bar_is_empty_or_full_only_when_it_is():
    bars = [use_bar(used, 1000).plain for used in (0, 1, 999, 1000, 2000)]
    assert [bar.count("█") + bar.count("#") for bar in bars] == [0, 1, 9, 10, 10]


def test_help_does_not_load_grpc():
    script = "import sys, schedsvc.cli.get, schedsvc.cli.replay; print('grpc' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
