"""All that someone on call does, through the command alone."""

import csv
import io
import time

import pytest

from schedsvc_client import GPU, assignment, node, report, task

USER = '=cmd|"Zoë" [red]x'


def test_the_questions_of_someone_on_call_are_answered_after_a_kill(cli, spawn_server, tmp_path):
    server = spawn_server()

    def run(*arguments):
        ran = cli(*arguments, "--server", server.address)
        assert ran.status == 0, ran.err
        return ran

    def wait_for(name, state):
        deadline = time.monotonic() + 60
        while state not in run("get", "allocations", "--workload", name).out:
            assert time.monotonic() < deadline

    with server.client() as manager:
        manager.register_nodes(node(name, cpu=32, gpus=4, gpu_model="H100") for name in "ab")
        run("queue", "put", "team", "--quota", f"{GPU}=8")
        hours_ago = round(time.time() * 1000) - 2 * 3_600_000
        fact = assignment(task("old", gpus=4), "a", workload="old", queue="team", user=USER)
        manager.report_allocations(report("old", "running", fact, start_time_unix_ms=hours_ago))
        run("submit", "gang", "--queue", "team", "--tasks", 2, "--gpus", 4, "--priority", 5)
        wait_for("old", "stopping")
        manager.report_allocations(report("old", "exited"))
        run("submit", "late", "--queue", "team", "--gpus", "0.5")
        run("cordon", "b")
        server.restart()
        assert "preempted for gang" in run("describe", "old").out
        assert "Place in line:  1" in run("describe", "workload", "late").out
        assert "cordoned" in run("describe", "node/b").out
        assert "late" in run("describe", "team").out
        [team] = run("usage", "--since", "7d", "-o", "json").json()
        assert team["gpu_hours"] == pytest.approx(8, abs=0.3) == team["lost_gpu_hours"]
        run("cancel", "gang", "late")
        stopping = manager.list_allocations()
        manager.report_allocations(report(each, "exited") for each in stopping)
    events = list(csv.DictReader(io.StringIO(run("history", "--queue", "team", "-o", "csv").out)))
    assert [each["event"] for each in events if each["workload"] == "late"][-2:] == [
        "cancelled",
        "ended",
    ]
    assert {each["user"] for each in events} == {"", f"'{USER}"}
    run("history", "--trace", tmp_path / "past.csv")
    assert cli("simulate-trace", tmp_path / "past.csv", "-o", "json").json()["jobs"] == 1


def test_flags_change_only_what_they_name(on_server, client):
    assert on_server("queue", "put", "q", "--quota", f"{GPU}=1.5,cpu=4").out == "queue q created\n"
    changed = on_server("queue", "put", "q", "--quota", "cpu=none", "--limit", f"{GPU}=1")
    assert "warning" in changed.err
    [status] = on_server("get", "queue", "q", "-o", "json").json()
    assert (status["queue"]["quota"], status["queue"]["limit"]) == ({GPU: 1500}, {GPU: 1000})
    assert on_server("queue", "remove", "q").status == 0
    assert on_server("get", "queues", "q").error() == "there is no queue q"


def test_a_file_gives_a_tree_of_queues(on_server, client, tmp_path):
    (path := tmp_path / "queues.yaml").write_text(
        "queues:\n- name: org\n  quota: {memory: 1Gi}\n  queues:\n"
        "  - {name: team, order: shortest, min_runtime: 10m, quota: {nvidia.com/gpu: 2}}\n"
    )
    assert on_server("queue", "put", "-f", path).status == 0
    team = client.list_queues()[-1].queue
    assert (team.parent, team.min_runtime_ms, team.quota[GPU]) == ("org", 600_000, 2000)
    path.write_text("queues:\n- name: org\n  queues:\n  - {name: team, qouta: {}}\n")
    assert "queues[0].queues[0]: " in on_server("queue", "put", "-f", path).error()


def test_a_window_is_booked_listed_and_removed(on_server):
    booking = ("window", "put", "fans", "--start", "2h", "--for", "90m", "-l", "rack=r1")
    assert on_server(*booking).status == 0
    assert on_server("get", "windows").row("fans")[3:5] == ["1h30m", "rack=r1"]
    assert on_server("window", "remove", "fans").status == 0
    assert on_server("window", "remove", "fans").error() == "there is no window fans"


def test_get_nodes_sums_up_the_fleet(on_server, client):
    client.register_nodes(
        [node(n, cpu=8, gpus=4, cordoned=n == "closed") for n in ("a", "b", "c", "closed")]
    )
    client.schedule([task("hog", cpu=7, node_name="a"), task("half", gpus=0.5, node_name="b")])
    assert on_server("get", "nodes").out.splitlines()[-2:] == [
        "16 GPUs on 4 nodes: 0.5 used, 8 free, 0.5 fragmented, 3 stranded, 4 unavailable",
        "Largest gang that would fit: 1 x 4 GPU, or 8 x 1 GPU",
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["cancel", "typo"], "there is no workload typo"),
        (["describe", "typo"], "there is no workload or node or queue typo"),
        (["submit", "w", "--gpus", "many"], "is not a quantity"),
        (["submit", "w", "--queue", "typo"], "typo"),
        (["submit", "w", "--max-runtime", "5"], "--max-runtime"),
        (["queue", "put", "q", "--quota", "16"], "KEY=VALUE"),
        (["usage", "--by", "team"], "--by"),
        (["history", "--since", "yesterday"], "--since"),
    ],
)
def test_a_mistake_is_named(on_server, arguments, words):
    ran = on_server(*arguments)
    assert ran.status in (1, 2)
    assert words in " ".join(ran.err.replace("│", "").split())
