"""`schedsvc job` and `schedsvc drain`."""

import pytest

from schedsvc_client import job, job_group, node, task
from tests.cli.conftest import cli  # noqa: F401
from tests.jobs.support import web

SMALLEST = "{name: web, groups: [{name: app, count: 3, resources: {cpu: 500m}}]}"


@pytest.fixture
def run(cli, fleet):  # noqa: F811
    return lambda *arguments: cli(*arguments, "--server", fleet.server.address)


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "job.yaml").write_text(text)
        return tmp_path / "job.yaml"

    return write


def test_the_smallest_job_is_planned_run_shown_and_stopped(run, file, fleet):
    assert run("job", "plan", "-f", file(SMALLEST)).row("app")[:3] == ["app", "3", "0"]
    assert run("job", "status", "-o", "json").json() == []
    assert "version 1" in run("job", "run", "-f", file(SMALLEST)).out
    assert [each.task.name for each in fleet.allocations()] == [f"web.app[{i}]" for i in range(3)]
    assert "unchanged" in run("job", "run", "-f", file(SMALLEST)).out
    assert "3 placed, and not reported healthy" in run("job", "status", "web").out
    fleet.converge()
    assert run("job", "status", "web").row("app")[-1] == "3/3"
    assert run("job", "status", "web", "-o", "json").json()["groups"][0]["counts"]["healthy"] == 3
    assert run("job", "stop", "web").status == 0
    assert len(fleet.allocations("stopping")) == 3
    assert "stopped" in run("get", "jobs").row("web")
    assert run("job", "stop", "web", "--purge").status == 0
    assert run("job", "status", "web").error() == "there is no job default/web"


def test_a_rollout_is_steered(run, fleet):
    fleet.run(web("v1"))
    fleet.client.put_job(web("v2", canaries=1))
    assert "0 of 1 canaries" in run("job", "promote", "web").error()
    fleet.converge()
    assert "1 of 1 canaries are healthy; `schedsvc job promote`" in run("job", "status", "web").out
    assert "not 1" in run("job", "promote", "web", "--if-version", 1).error()
    for command, state in [("promote", "running"), ("pause", "paused"), ("resume", "running")]:
        assert f"version 2: rollout {state}" in run("job", command, "web").out
    assert "rollout failed" in run("job", "fail", "web").out
    assert "reverted to version 1" in run("job", "revert", "web").out
    fleet.converge()
    assert fleet.replicas() == ["0:v1", "1:v1", "2:v1"]
    history = run("job", "history", "web", "-o", "json").json()
    assert [(each["version"], each["stable"]) for each in history] == [(3, 1), (2, 0), (1, 1)]


def test_plan_and_status_say_why_there_is_no_room(run, file, fleet):
    large = file(SMALLEST.replace("500m", "9"))
    assert "no room now for 3: 0/3 nodes fit" in run("job", "plan", "-f", large).err
    run("job", "run", "-f", large)
    fleet.settle()
    assert "app: 0/3 nodes fit: 3 insufficient cpu" in run("job", "status", "web").out


def test_one_per_and_spread_keep_replicas_apart(run, file, fleet):
    labels = [{"host": f"h{i}", "zone": f"z{i // 2}"} for i in range(4)]
    fleet.client.register_nodes([node(e["host"], cpu=8, labels=e) for e in labels])
    rules = "one_per: host, spread: [{topology_key: zone}], count: 5"
    run("job", "run", "-f", file(SMALLEST.replace("count: 3", rules)))
    assert sorted(each.node for each in fleet.allocations()) == ["h0", "h1", "h2", "h3"]


def test_errors_name_the_file_and_the_field(run, file, tmp_path):
    bad = file(SMALLEST.replace("count: 3", "queue: nope"))
    assert run("job", "run", "-f", bad).error().startswith(f"{bad}: job.groups[0].terms.queue")
    bad = file(SMALLEST.replace("count", '"\\e[2J"'))
    assert run("job", "run", "-f", bad).error() == f"{bad}: 'groups[0].\\x1b[2J' is not a field"
    assert "No such file" in run("job", "run", "-f", tmp_path / "absent").error()


def test_drain_says_what_moves_and_what_remains(run, fleet):
    fleet.run(web())
    fleet.run(job("report", job_group("part", 1, task(node_name="n0")), batch=True))
    fleet.client.schedule(task("loner", node_name="n0"))
    drained = run("drain", "n0")
    assert "Replicas to move: 3. Other allocations: 2." in drained.out
    assert "manager" in drained.row("loner")
    assert "batch" in drained.row("report.part[0]")
    fleet.converge()
    assert len(fleet.client.list_allocations(node="n0")) == 2
    assert run("drain", "n0", "--undo").status == 0
    assert not fleet.client.get_node("n0").draining
    assert run("drain", "nope").error() == "node nope is not registered"


def test_a_job_can_be_named_as_it_is_printed(run, file, fleet):
    run("job", "run", "-f", file(SMALLEST))
    assert run("job", "status", "default/web", "-o", "json").json()["version"] == 1
    assert '"/"' in run("job", "run", "-f", file(SMALLEST.replace("web", "a/b"))).error()
