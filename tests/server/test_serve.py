"""`schedsvc serve` as a process."""

import json
import os
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from schedsvc.cli.main import main
from schedsvc.server.errors import StartupError
from schedsvc.server.settings import load_settings
from schedsvc.v1.cluster_service_pb2 import WatchRequest
from schedsvc.v1.cluster_service_pb2_grpc import ClusterServiceStub
from schedsvc_client import Client, NotFoundError, node
from tests.support.loop import wait_until


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as end:
        main(arguments)
    return end.value.code, "".join(capsys.readouterr())


def test_a_server_logs_its_port_and_stops_on_sigterm_with_a_watch_open(
    spawn_server, start_server, capsys
):
    server = spawn_server("--shutdown-grace-seconds", "3600", listen="127.0.0.1:0", wait=False)
    wait_until(lambda: '"ready"' in server.log())
    address = json.loads(server.log().splitlines()[0])["address"]
    assert command(capsys, "health", "--server", address) == (0, "ready\n")
    with Client(address) as client, grpc.insecure_channel(address) as channel:
        client.register_nodes(node("kept"))
        watch = ClusterServiceStub(channel).Watch(WatchRequest())
        next(watch)
        os.kill(server.pid, signal.SIGTERM)  # Some supervisors send it twice.
        assert server.stop() == 0
        assert watch.code() == grpc.StatusCode.UNAVAILABLE
    events = [json.loads(line)["event"] for line in server.log().splitlines()]
    assert (events[0], events[-1]) == ("listening", "stopped")
    code, output = command(capsys, "health", "--server", address)
    assert (code, output.startswith(f"error: no answer from {address}")) == (1, True)
    assert start_server(store=server.store).client().get_node("kept").node.name == "kept"


@pytest.mark.parametrize("pipe", ["unread", "closed"])
def test_a_log_that_cannot_be_written_stops_nothing(socket_folder, pipe):
    address = f"unix://{socket_folder}/s"
    serve = [sys.executable, "-m", "schedsvc", "serve", "--listen", address, "--log-level", "debug"]
    with subprocess.Popen(serve, cwd=socket_folder, stderr=subprocess.PIPE) as process:
        try:
            if pipe == "closed":
                process.stderr.close()
            with Client(address, connect_timeout=60) as client:
                for _ in range(150):  # More than a pipe holds.
                    with pytest.raises(NotFoundError):
                        client.get_node("n" * 500)
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_a_second_process_on_the_same_store_says_why_and_exits(server, client):
    store = server.settings.store.get_secret_value()
    serve = [sys.executable, "-m", "schedsvc", "serve", "--listen", "127.0.0.1:0", "--store", store]
    result = subprocess.run(serve, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert "in use" in result.stderr.splitlines()[-1]
    client.register_nodes(node("still-served"))


@pytest.mark.parametrize("options", [{"listen": "127.0.0.1:0"}, {}], ids=["tcp", "unix"])
def test_a_second_server_on_the_same_address_is_refused(start_server, options, tmp_path):
    first = start_server(**options)
    for address in {first.address, first.address.replace("127.0.0.1", "localhost")}:
        with pytest.raises(StartupError, match=f"{address}: the address is already in use"):
            start_server(listen=address, store=f"sqlite:///{tmp_path}/second.db")
    assert not (tmp_path / "second.db").exists()
    first.client().register_nodes(node("still-served"))


def test_a_socket_path_is_taken_only_from_a_dead_socket(start_server, socket_folder):
    path = Path(socket_folder, "s")
    path.write_text("precious")
    with pytest.raises(StartupError, match="not a socket"):
        start_server(listen=f"unix://{path}")
    assert path.read_text() == "precious"
    path.unlink()
    with socket.socket(socket.AF_UNIX) as other_program:
        other_program.bind(str(path))
        other_program.listen()
        with pytest.raises(StartupError, match="already in use"):
            start_server(listen=f"unix://{path}")
    assert start_server(listen=f"unix://{path}").client().get_status().node_count == 0


@pytest.mark.parametrize(("options", "mode"), [({}, 0o600), ({"socket_mode": "660"}, 0o660)])
def test_a_socket_is_private_unless_told_otherwise(start_server, options, mode):
    path = start_server(**options).address.removeprefix("unix://")
    assert stat.S_IMODE(os.stat(path).st_mode) == mode


def test_a_failed_start_frees_the_address(start_server, socket_folder):
    listen = f"unix://{socket_folder}/s"
    with pytest.raises(StartupError, match="sqlite:///FILE") as caught:
        start_server(listen=listen, store="mysql://user:hunter2@127.0.0.1/db")
    assert "hunter2" not in str(caught.value)
    with pytest.raises(StartupError, match="no-such-policy"):
        start_server(listen=listen, default_node_policy="no-such-policy")
    start_server(listen=listen)


def test_health_finds_the_server_by_its_settings(server, capsys, monkeypatch):
    monkeypatch.setenv("SCHEDSVC_LISTEN", server.address)
    assert command(capsys, "health") == (0, "ready\n")
    server.call(server.transport.health.set_ready, False)
    assert command(capsys, "health")[0] == 1
    assert command(capsys, "health", "--live") == (0, "alive\n")


def test_flags_win_over_the_environment_which_wins_over_defaults(monkeypatch):
    defaults = load_settings()
    assert str(defaults.listen) == "127.0.0.1:50051"
    assert defaults.store.get_secret_value() == "sqlite:///schedsvc.db"
    for name, value in {"MAX_CALLS": "5", "MAX_WATCHERS": "6", "LISTEN": "[::1]:7"}.items():
        monkeypatch.setenv(f"SCHEDSVC_{name}", value)
    settings = load_settings(max_calls="8")
    assert (settings.max_calls, settings.max_watchers, str(settings.listen)) == (8, 6, "[::1]:7")


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--listen", "50051"], "--listen: expected HOST:PORT"),
        (["--listen", "127.0.0.1:70000"], "--listen: expected HOST:PORT"),
        (["--listen", "unix:///" + "x" * 200], "--listen: a socket's path has at most"),
        (["--max-calls", "0"], "--max-calls: "),
        (["--lease-seconds", "nan"], "--lease-seconds: "),
        (["--advertise", "somewhere"], "--advertise: expected HOST:PORT"),
        (["--socket-mode", "rw"], "--socket-mode: expected an octal mode"),
        (["--tls-cert-file", "c"], "--tls-cert-file needs --tls-key-file"),
        (["--auth-client-file", "c"], "--auth-client-file needs --tls-client-ca-file"),
    ],
)
def test_a_bad_setting_is_one_line_that_names_it(capsys, flags, problem):
    code, output = command(capsys, "serve", *flags)
    assert (code, output.count("\n")) == (1, 1)
    assert output.startswith(f"error: {problem}")


def test_a_bad_variable_is_named_as_such(capsys, monkeypatch):
    monkeypatch.setenv("SCHEDSVC_LOG_LEVEL", "loud")
    assert command(capsys, "serve")[1].startswith("error: SCHEDSVC_LOG_LEVEL: ")
