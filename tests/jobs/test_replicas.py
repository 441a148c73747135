"""Scaling, failures, evictions, drains, lost nodes and namesakes, through a real server."""

from schedsvc.v1.cluster_service_pb2 import KIND_JOB
from schedsvc_client import (
    assignment,
    assignment_of,
    evict,
    job,
    job_group,
    node,
    queue,
    report,
    task,
    workload,
)
from tests.jobs.support import HOUR, Fleet, ids, web
from tests.support.loop import wait_until


def test_a_manager_is_told_what_to_launch(fleet):
    with fleet.client.watch(kinds=[KIND_JOB], timeout=60) as watch:
        fleet.client.put_job(web("v1", 2))
        assert next(watch.events()).job.job.groups[0].count == 2
    second = fleet.replica(1).task
    assert (second.name, second.replica.job, second.replica.group) == ("web.app[1]", "web", "app")
    assert (second.replica.version, dict(second.replica.payload)) == (1, {"image": "v1"})


def test_scaling_stops_the_highest_and_leaves_the_rest(fleet):
    fleet.run(web(count=5))
    before = fleet.allocations()
    fleet.client.put_job(web(count=2))
    assert ids(fleet.allocations("stopping")) == ids(before[2:])
    fleet.client.put_job(web(count=4))
    assert fleet.allocations()[:2] == before[:2]
    assert fleet.replicas() == ["0:v1", "1:v1", "2:v1", "3:v1"]


def test_a_failed_replica_backs_off_ever_longer_and_keeps_its_name(fleet):
    fleet.run(web(retry={"max_failures": 5}, batch=True))
    for hours in (1, 2, 4, 4):
        failed = fleet.replica(1)
        fleet.report(failed, "failed")
        fleet.restart(after_seconds=hours * HOUR - 600)
        assert fleet.counts().backing_off == 1
        assert fleet.replicas() == ["0:v1", "2:v1"]
        fleet.wait(600)
        assert fleet.replica(1).node != failed.node
    fleet.report(fleet.replica(1), "failed")
    fleet.wait(100 * HOUR)
    assert (fleet.counts().failed, fleet.counts().placed) == (1, 2)
    fleet.run(web("v2", retry={"max_failures": 5}, batch=True))
    assert fleet.replicas() == ["0:v2", "1:v2", "2:v2"]


def test_a_service_that_exits_is_started_again_and_a_long_run_resets_its_back_off(fleet):
    fleet.run(web(count=1))
    for _ in range(2):
        fleet.wait(HOUR)
        fleet.report(fleet.replica(0), "exited")
        assert fleet.replicas() == []
        fleet.wait(HOUR)
        assert fleet.replicas() == ["0:v1"]


def test_finished_batch_work_stays_finished_until_its_job_is_stopped(fleet):
    fleet.run(web(batch=True))
    fleet.report(fleet.replica(0), "exited")
    slow = fleet.replica(2)
    fleet.report(slow, "stopping")
    assert fleet.replicas() == ["1:v1"]
    fleet.report(slow, "exited")
    fleet.restart(after_seconds=100 * HOUR)
    for count in (1, 4):
        fleet.run(web("v2", count, batch=True))
    assert fleet.replicas() == ["1:v2", "3:v2"]
    assert fleet.counts().finished == 2
    fleet.client.stop_job("web")
    fleet.run(web("v2", 2, batch=True))
    assert fleet.replicas() == ["0:v2", "1:v2"]


def test_an_evicted_replica_comes_back_and_has_not_finished(fleet):
    fleet.run(web(count=1, batch=True))
    victim = fleet.replica(0)
    fleet.client.submit_plan(evict(victim))
    fleet.converge()
    assert fleet.replica(0).id != victim.id
    assert fleet.counts().finished == 0


def test_a_replica_preempts_and_the_replica_that_it_evicted_comes_back(bare_fleet):
    fleet = bare_fleet
    fleet.add_nodes(1, cpu=2)
    fleet.run(job("low", job_group("app", 2, task(cpu=1), payload={"image": "low"})))
    fleet.run(web(count=1, terms={"priority": 5}))
    assert (fleet.counts("low").placed, fleet.counts("low").pending) == (1, 1)
    fleet.run(web(count=1, each=task(cpu=2), terms={"priority": 5}))
    assert (fleet.counts("low").pending, fleet.counts().rolled_out) == (2, 1)
    fleet.client.stop_job("web")
    fleet.converge()
    assert fleet.replicas() == ["0:low", "1:low"]


def test_a_refused_eviction_leaves_one_holder(fleet):
    fleet.run(web(count=1))
    victim = fleet.replica(0)
    fleet.client.submit_plan(evict(victim))
    fleet.settle()
    fleet.report(victim, "eviction_refused")
    assert ids(fleet.allocations()) == [victim.id]


def test_replicas_wait_in_their_queue_and_obey_its_limit(fleet):
    fleet.client.put_queues(queue("small", limit={"cpu": 2}))
    fleet.run(web(terms={"queue": "small"}))
    [group] = fleet.status().groups
    assert (group.counts.placed, group.counts.pending) == (2, 1)
    assert "limit of queue small" in group.reason
    fleet.client.stop_job("web", purge=True)
    fleet.converge()
    assert fleet.client.list_workloads() == fleet.client.list_jobs() == []
    state = fleet.server.engine.durable
    assert not any((state.job_versions, state.exits, state.progress, state.replica_names))


def test_a_declined_replacement_is_placed_elsewhere_and_holds_the_rollout_meanwhile(fleet):
    fleet.run(web("v1"))
    fleet.client.put_job(web("v2"))
    declined = fleet.replica(0)
    fleet.report(declined, "declined")
    fleet.wait(2)
    assert fleet.replicas() == ["0:v2", "1:v1", "2:v1"]
    assert fleet.replica(0).node != declined.node


def test_a_drain_moves_a_few_at_a_time_each_as_one_commit(fleet):
    fleet.run(web(count=5, max_parallel=2))
    assert {each.node for each in fleet.allocations()} == {"n0"}
    fleet.client.drain_nodes("n0")
    for moving in (2, 2, 1):
        old, new = fleet.allocations("stopping"), fleet.allocations("assigned")
        assert len(new) == moving
        assert [(a.task.name, a.update_revision) for a in old] == [
            (a.task.name, a.update_revision) for a in new
        ]
        fleet.obey()
    assert fleet.client.list_allocations(node="n0") == []


def test_a_drain_is_paced_by_running_where_no_health_is_reported(fleet):
    fleet.client.put_job(web())
    fleet.converge(healthy=None)
    fleet.client.drain_nodes("n0")
    for _ in range(3):
        assert len(fleet.allocations("stopping")) == 1
        fleet.obey(healthy=None)
    assert fleet.client.list_allocations(node="n0") == []


def test_a_drain_that_waits_for_an_unhealthy_replica_says_so(fleet):
    fleet.run(web())
    fleet.client.drain_nodes("n0")
    fleet.obey(healthy=False)
    assert len(fleet.client.list_allocations(node="n0")) == 2
    assert fleet.status().groups[0].reason == (
        "replicas wait on draining nodes: 1 not healthy, and max_parallel is 1"
    )
    fleet.client.drain_nodes("n0", undo=True)
    assert fleet.status().groups[0].reason == ""


def test_a_drain_with_nowhere_to_go_stops_nothing_and_batch_work_is_left_to_finish(bare_fleet):
    fleet = bare_fleet
    fleet.add_nodes(1)
    fleet.run(web())
    fleet.client.drain_nodes("n0")
    assert len(fleet.allocations("running")) == 3
    assert "draining" in fleet.status().groups[0].reason
    fleet.client.drain_nodes("n0", undo=True)
    assert fleet.status().groups[0].reason == ""
    fleet.client.stop_job("web")
    fleet.run(web(batch=True))
    fleet.add_nodes(2)
    fleet.client.drain_nodes("n0")
    assert [each.node for each in fleet.allocations("running")] == ["n0"] * 3


def silence(fleet, name):
    fleet.client.register_nodes(node(name, cpu=8, heartbeat_timeout_ms=1))
    wait_until(lambda: fleet.client.get_node(name).unreachable)


def revive(fleet, name):
    fleet.client.register_nodes(node(name, cpu=8))


def test_replicas_on_a_silent_node_are_all_replaced_and_stop_when_it_returns(fleet):
    fleet.run(web())
    lost = fleet.allocations()
    silence(fleet, "n0")
    assert [each.node for each in fleet.allocations("assigned")] == ["n1"] * 3
    revive(fleet, "n0")
    fleet.report(lost, "running", healthy=True)
    assert ids(fleet.allocations("stopping")) == ids(lost)
    fleet.converge()
    assert fleet.counts().healthy == 3


def test_replicas_that_could_not_be_replaced_run_on_when_their_node_returns(bare_fleet):
    fleet = bare_fleet
    fleet.add_nodes(1)
    fleet.run(web())
    before = fleet.allocations()
    silence(fleet, "n0")
    assert fleet.counts().healthy == 0
    revive(fleet, "n0")
    assert fleet.allocations() == before
    assert fleet.counts().healthy == 3


def test_a_removed_node_that_returns_with_its_replicas_leaves_each_name_once(fleet):
    fleet.run(web())
    lost = fleet.allocations()
    fleet.client.remove_nodes("n0")
    fleet.converge()
    successors = ids(fleet.allocations())
    fleet.add_nodes(1)
    fleet.client.report_allocations([report(a, "running", assignment_of(a)) for a in lost])
    assert ids(fleet.allocations()) == successors
    assert ids(fleet.allocations("stopping")) == ids(lost)
    assert fleet.client.audit().flags == []


def test_reported_namesakes_are_healed_and_other_work_is_left_alone(fleet):
    fleet.run(web(count=2))
    names = ["web.app[1]", "web.app[1]", "web.app[7]", "web.app[01]", "web.other[0]", "web.app"]
    fleet.client.report_allocations(
        [report(f"r{i}", "running", assignment(task(n, cpu=1), "n1")) for i, n in enumerate(names)]
    )
    assert sorted(ids(fleet.allocations("stopping"))) == ["r0", "r1", "r2"]


def test_another_managers_task_with_a_replicas_name_is_not_touched(fleet):
    other = fleet.server.client(manager="other")
    [squatter] = other.schedule(task("web.app[1]", cpu=1)).placements
    other.enqueue(workload("", task("web.app[2]", cpu=99)))
    fleet.client.put_job(web())
    [group] = fleet.status().groups
    assert group.counts.placed == 1
    assert "the name is taken" in group.reason
    other.report_allocations(report(squatter, "exited"))
    other.cancel("default/web.app[2]")
    fleet.wait(1)
    assert fleet.replicas() == ["0:v1", "1:v1", "2:v1"]


def test_a_service_that_lost_its_store_adopts_replicas_without_a_restart(fleet, start_server):
    fleet.run(web("v1"))
    fleet.run(web("v2"))
    running, fresh = fleet.allocations(), Fleet(start_server)
    fresh.client.sync(
        nodes=[status.node for status in fleet.client.list_nodes()],
        allocations=[report(a, "running", assignment_of(a), healthy=True) for a in running],
    )
    fresh.client.put_job(web("v2"))
    assert ids(fresh.allocations()) == ids(running)
    assert fresh.counts().rolled_out == 3
