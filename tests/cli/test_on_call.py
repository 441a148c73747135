"""All that someone on call does, through the command alone."""

import csv
import io
import time

import pytest

from schedsvc_client import GPU, assignment, mig_cards, node, queue, report, task, workload
from schedsvc_tools.job_traces.trace import read_trace

USER = '=cmd|"Zoë" [red]x'
BOOKING = ["window", "put", "w", "--start", "now", "--for", "1h"]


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
        [placed] = manager.schedule(workload("whole", task("whole", gpus=1))).placements
        manager.report_allocations(report(placed, "exited"))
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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_queue_file_may_come_from_windows_with_blanks(on_server, client, tmp_path, encoding):
    path = tmp_path / "queues.yaml"
    path.write_bytes("queues:\r\n- name: équipe\r\n  quota:\r\n  queues:\r\n".encode(encoding))
    assert on_server("queue", "put", "-f", path).status == 0
    assert client.list_queues()[-1].queue.name == "équipe"


@pytest.mark.parametrize(
    ("child", "words"),
    [("name: a", "'a' is also at queues[0]"), ("name: b, parent: default", "listed under 'a'")],
)
def test_a_queue_has_one_place_in_a_file(on_server, tmp_path, child, words):
    (path := tmp_path / "queues.yaml").write_text(f"queues: [{{name: a, queues: [{{{child}}}]}}]")
    error = on_server("queue", "put", "-f", path).error()
    assert "queues[0].queues[0]: " in error
    assert words in error


def test_a_partition_can_be_submitted(on_server, server, client):
    client.register_nodes(node("n", device_lists=[mig_cards("A100-80GB", 1)]))
    assert on_server("submit", "w", "--gpu-profile", "3g.40gb").status == 0
    server.settle()
    assert client.list_allocations()[0].devices[0].device_id == "gpu-0/3g.40gb/4"


def test_any_name_survives_the_way_into_a_trace(cli, on_server, client, tmp_path):
    names = ["#1", "Total", "NA", "a", "a (2)", "a", "a ", "=b", "'=b", "c" * 253, "c" * 252]
    client.register_nodes(node("n", gpus=1))
    for name in names:
        client.put_queues(queue(name))
        reply = client.schedule(workload(name, task("t", gpus=1), queue=name, user=name[:128]))
        client.report_allocations(report(reply.placements[0], "exited"))
        time.sleep(0.002)  # Runs of one name are told apart by their start.
    path = tmp_path / "t.csv"
    assert on_server("history", "--trace", path).status == 0
    trace = read_trace(path)
    assert len(trace.jobs) == len(names)
    assert len(trace.fleet.nodes_by_queue) == len(set(names))
    assert all(job.user for job in trace.jobs)


def test_a_window_is_booked_listed_and_removed(on_server):
    booking = ("window", "put", "fans", "--start", "2h", "--for", "90m", "-l", "rack=r1")
    assert on_server(*booking).status == 0
    assert on_server("get", "windows").row("fans")[3:5] == ["1h30m", "rack=r1"]
    assert on_server("window", "remove", "fans").status == 0
    assert on_server("window", "remove", "fans").error() == "there is no window fans"


def test_a_queue_stands_for_those_below_it_too(on_server, server, client):
    client.register_nodes(node("n", gpus=2))
    client.put_queues([queue("org"), queue("lab", parent="org"), queue("team", parent="lab")])
    client.put_queues(queue("other"))
    for name, gpus in [("team", 1), ("other", 1), ("lab", 9)]:
        client.enqueue(workload(f"of-{name}", task(name, gpus=gpus), queue=name))
    server.settle()

    def found(field, *command):
        return {each[field] for each in on_server(*command, "--queue", "org", "-o", "json").json()}

    assert (
        found("name", "get", "workloads") == {"of-team", "of-lab"} == found("workload", "history")
    )
    assert found("workload", "get", "allocations") == {"of-team"}
    assert found("queue", "usage") == {"team"}
    assert on_server("describe", "org").row("of-lab")[2] == "lab"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["usage", "--queue", "typo"], "there is no queue typo"),
        (["history", "--queue", "typo"], "there is no queue typo"),
        (["get", "workloads", "--queue", "typo"], "there is no queue typo"),
        ([*BOOKING, "-l", "rack=typo"], "the window covers no node now"),
    ],
)
def test_what_selects_nothing_is_warned_of(on_server, arguments, words):
    ran = on_server(*arguments)
    assert (ran.status, ran.err) == (0, f"warning: {words}\n")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["cancel", "typo"], "there is no workload typo"),
        (["describe", "typo"], "there is no workload or node or queue typo"),
        (["submit", "w", "--gpus", "many"], "is not a quantity"),
        (["submit", "w", "--queue", "typo"], "typo"),
        (["submit", "w", "--max-runtime", "5"], "--max-runtime"),
        (["queue", "put", "q", "--quota", "16"], "KEY=VALUE"),
        (["submit", ""], "NAME: is empty"),
        ([*BOOKING, "--node", "typo"], "there is no node typo"),
        ([*BOOKING, "--all", "--queue", "typo"], "typo"),
        (["cordon", "typo"], "typo"),
        (["usage", "--since", "1d", "--until", "2d"], "--until"),
        (["usage", "--by", "team"], "--by"),
        (["history", "--since", "yesterday"], "--since"),
    ],
)
def test_a_mistake_is_named(on_server, arguments, words):
    ran = on_server(*arguments)
    assert ran.status in (1, 2)
    assert words in " ".join(ran.err.replace("│", "").split())
