"""Updates, canaries, deadlines and reverts, through a real server."""

import pytest

from schedsvc.v1 import job_pb2 as pb
from schedsvc_client import (
    FailedPreconditionError,
    NotFoundError,
    assignment_of,
    job,
    job_group,
    node,
    queue,
    report,
    task,
)
from tests.jobs.support import HOUR, ids, web


@pytest.mark.parametrize(
    ("before", "after", "canaries"), [(3, 4, 1), (1, 5, 3), (4, 2, 3), (3, 3, 3)]
)
def test_an_update_that_also_scales_ends_with_each_index_once(fleet, before, after, canaries):
    fleet.run(web("v1", before))
    fleet.run(web("v2", after, canaries=canaries))
    assert fleet.counts().healthy_canaries == min(canaries, after)
    assert fleet.counts().up_to_date == 0
    fleet.client.promote_rollout("web")
    while fleet.obey():
        assert fleet.client.audit().flags == []
    assert fleet.replicas() == [f"{index}:v2" for index in range(after)]
    assert fleet.status().rollout == pb.ROLLOUT_STATE_SUCCEEDED


def test_an_old_replica_that_dies_while_a_canary_awaits_promotion_comes_back_old(fleet):
    fleet.run(web("v1"))
    fleet.run(web("v2", canaries=1))
    fleet.report([fleet.replica(0), fleet.replica(2)], "failed")
    fleet.server.restart()
    fleet.wait(HOUR)
    assert fleet.replicas() == ["0:v1", "0:v2 canary", "1:v1", "2:v1"]


def test_canaries_that_crash_come_back_as_canaries_and_old_replicas_are_untouched(fleet):
    fleet.run(web("v1"))
    old = ids(fleet.allocations())
    fleet.client.put_job(web("v2", canaries=2))
    for hours in (1, 2):
        fleet.report(fleet.allocations("assigned"), "failed")
        assert ids(fleet.allocations()) == old
        fleet.wait(hours * HOUR)
        assert fleet.replicas("assigned") == ["0:v2 canary", "1:v2 canary"]
    assert ids(fleet.allocations("running")) == old
    assert fleet.allocations("stopping") == []


def test_a_drained_canary_is_replaced_by_one_canary_that_can_be_promoted(fleet):
    fleet.run(web("v1", each=task(cpu=1, node_name="n0")))
    fleet.client.cordon_nodes("n0")
    fleet.run(web("v2", canaries=1))
    first = fleet.replica(0, canary=True)
    fleet.client.drain_nodes(first.node)
    assert ids(fleet.allocations("stopping")) == [first.id]
    assert fleet.replicas("assigned") == ["0:v2 canary"]
    with pytest.raises(FailedPreconditionError, match="0 of 1 canaries"):
        fleet.client.promote_rollout("web")
    fleet.converge()
    second = fleet.replica(0, canary=True)
    fleet.client.promote_rollout("web")
    fleet.converge()
    assert fleet.replicas() == ["0:v2", "1:v2", "2:v2"]
    assert fleet.replica(0).id == second.id


def test_max_parallel_is_gated_on_reported_health(fleet):
    fleet.run(web("v1", 5))
    fleet.client.put_job(web("v2", 5, max_parallel=2))
    fleet.converge(healthy=None)
    assert fleet.replicas() == ["0:v2", "1:v2", "2:v1", "3:v1", "4:v1"]
    fleet.report(fleet.replica(1), "running", healthy=True)
    assert fleet.replicas() == ["0:v2", "1:v2", "2:v2", "3:v1", "4:v1"]
    fleet.report(fleet.replica(0), "failed")
    assert fleet.replicas() == ["1:v2", "2:v2", "3:v1", "4:v1"]


def test_running_can_stand_for_health(fleet):
    for image in ("v1", "v2"):
        fleet.client.put_job(web(image, healthy_when_running=True))
        fleet.converge(healthy=None)
    assert fleet.counts().rolled_out == 3


def test_canaries_are_promoted_unasked_once_those_of_every_group_are_healthy(fleet):
    def both(image):
        update = {"canaries": 1, "auto_promote": True}
        return job("web", [job_group(n, 2, payload={"image": image}, update=update) for n in "ab"])

    fleet.run(both("v1"))
    fleet.client.put_job(both("v2"))
    first, second = fleet.allocations("assigned")
    fleet.report(first, "running", healthy=True)
    assert [group.needs_promotion for group in fleet.status().groups] == [True, True]
    fleet.report(second, "running", healthy=True)
    fleet.converge()
    assert fleet.replicas() == ["0:v2", "1:v2"] * 2


def test_a_group_that_did_not_change_is_left_alone(fleet):
    def both(image):
        return job("web", [job_group("a", 2, payload={"image": image}), job_group("b", 1)])

    fleet.run(both("v1"))
    untouched = fleet.allocations()[-1]
    fleet.run(both("v2"))
    assert fleet.allocations()[-1] == untouched
    fleet.run(job("web", both("v2").groups[1]))
    assert fleet.allocations() == [untouched]


def test_scaling_during_a_rollout_keeps_its_canaries_and_its_promotion(fleet):
    fleet.run(web("v1"))
    fleet.run(web("v2", canaries=1))
    canary = fleet.replica(0, canary=True)
    fleet.run(web("v2", 4, canaries=1))
    assert fleet.replica(0, canary=True).id == canary.id
    fleet.client.promote_rollout("web")
    fleet.run(web("v2", 5, canaries=1))
    assert fleet.replicas() == [f"{index}:v2" for index in range(5)]


def test_a_change_that_needs_no_restart_is_made_in_place(fleet):
    fleet.run(web())
    before = ids(fleet.allocations())
    fleet.client.cordon_nodes(["n0", "n1", "n2"])
    changed = web(each=task(cpu=1, labels={"tier": "a"}), terms={"priority": 7}, canaries=1)
    [difference] = fleet.client.put_job(changed).differences
    assert (difference.in_place_count, difference.replace_count) == (3, 0)
    after = fleet.allocations()
    assert ids(after) == before
    assert {
        (a.terms.priority, a.task.spec.labels["tier"], a.task.replica.version) for a in after
    } == {(7, "a", 2)}
    assert fleet.status().rollout == pb.ROLLOUT_STATE_SUCCEEDED


def test_a_replica_whose_node_no_longer_suits_it_is_replaced_within_the_budget(fleet):
    fleet.run(web())
    fleet.client.register_nodes(node("ssd", cpu=8, labels={"disk": "ssd"}))
    fleet.client.put_job(web(each=task(cpu=1, node_selector={"disk": "ssd"})))
    assert len(fleet.allocations("stopping")) == 1
    fleet.converge()
    assert [each.node for each in fleet.allocations()] == ["ssd"] * 3


def test_a_move_to_another_queue_obeys_its_limit(fleet):
    fleet.client.put_queues(queue("small", limit={"cpu": 2}))
    fleet.run(web())
    fleet.run(web(terms={"queue": "small"}))
    assert [each.terms.queue for each in fleet.allocations()] == ["small", "small", "default"]
    assert "limit of queue small" in fleet.status().groups[0].reason


def test_on_a_full_cluster_a_replacement_waits_for_its_predecessors_room(bare_fleet):
    fleet = bare_fleet
    fleet.add_nodes(2, cpu=1)
    fleet.run(web("v1", 2))
    fleet.client.put_job(web("v2", 2))
    [old], [new] = fleet.allocations("stopping"), fleet.allocations("waiting")
    assert (new.node, new.update_revision) == (old.node, old.update_revision)
    fleet.converge()
    assert fleet.replicas("running") == ["0:v2", "1:v2"]


def test_a_replica_is_never_stopped_for_a_replacement_that_has_no_room(fleet):
    fleet.run(web("v1"))
    fleet.run(web("v2", each=task(cpu=9)))
    assert fleet.replicas("running") == ["0:v1", "1:v1", "2:v1"]
    assert "insufficient cpu" in fleet.status().groups[0].reason
    fleet.client.register_nodes(node("big", cpu=27))
    fleet.wait(1)
    fleet.converge()
    assert fleet.replicas("running") == ["0:v2", "1:v2", "2:v2"]
    assert fleet.status().groups[0].reason == ""


def test_replicas_that_find_no_room_do_not_hold_up_the_update_that_makes_it(bare_fleet):
    fleet = bare_fleet
    fleet.add_nodes(1, cpu=8)
    fleet.run(web("v1", 4, task(cpu=4)))
    assert fleet.counts().pending == 2
    fleet.run(web("v2", 4, task(cpu=2)))
    assert fleet.counts().rolled_out == 4


def test_a_paused_rollout_updates_nothing_and_still_replaces_lost_replicas(fleet):
    fleet.run(web("v1"))
    fleet.client.put_job(web("v2"))
    fleet.settle()
    fleet.client.pause_rollout("web")
    fleet.converge()
    assert fleet.replicas() == ["0:v2", "1:v1", "2:v1"]
    fleet.client.remove_nodes(fleet.replica(2).node)
    fleet.converge()
    assert fleet.replicas()[1:] == ["1:v1", "2:v1"]
    assert fleet.counts().healthy == 3
    fleet.client.resume_rollout("web")
    fleet.converge()
    assert fleet.replicas() == ["0:v2", "1:v2", "2:v2"]


def test_a_rollout_without_progress_fails_at_its_deadline_and_can_be_resumed(fleet):
    fleet.run(web("v1"))
    fleet.client.put_job(web("v2", progress_deadline_ms=HOUR * 1000))
    fleet.wait(HOUR - 600)
    fleet.obey()  # Progress, which renews the deadline.
    fleet.wait(HOUR - 600)
    assert fleet.status().rollout == pb.ROLLOUT_STATE_RUNNING
    fleet.wait(600)
    status = fleet.status()
    assert (status.rollout, status.version) == (pb.ROLLOUT_STATE_FAILED, 2)
    assert "no progress" in status.message
    fleet.converge()
    assert fleet.replicas() == ["0:v2", "1:v2", "2:v1"]
    fleet.client.resume_rollout("web")
    fleet.converge()
    assert fleet.counts().rolled_out == 3


def test_a_failed_rollout_reverts_and_restarts_only_what_it_had_changed(fleet):
    fleet.run(web("v1", canaries=1))
    good = ids(fleet.allocations())
    fleet.client.put_job(web("v2", auto_revert=True))
    fleet.converge(healthy=False)
    fleet.wait(600)
    fleet.converge()
    status = fleet.status()
    assert (status.version, status.rollout) == (3, pb.ROLLOUT_STATE_SUCCEEDED)
    assert status.message.startswith("reverted to version 1, as version 2 failed")
    assert fleet.replicas() == ["0:v1", "1:v1", "2:v1"]
    assert ids(fleet.allocations())[1:] == good[1:]


def test_a_revert_that_only_takes_a_new_group_away_ends_the_failure(fleet):
    fleet.run(web())
    fleet.client.put_job(
        job("web", [*web().groups, job_group("bad", 1, update={"auto_revert": True})])
    )
    fleet.wait(600)
    assert (fleet.status().version, fleet.status().rollout) == (3, pb.ROLLOUT_STATE_SUCCEEDED)


def test_the_deadline_does_not_run_while_it_is_a_persons_turn_or_the_service_is_down(fleet):
    fleet.run(web("v1"))
    fleet.run(web("v2", canaries=1, progress_deadline_ms=HOUR * 1000))
    fleet.wait(2 * HOUR)
    fleet.client.promote_rollout("web")
    fleet.client.pause_rollout("web")
    fleet.wait(2 * HOUR)
    fleet.client.resume_rollout("web")
    fleet.restart(after_seconds=2 * HOUR)
    assert fleet.status().rollout == pb.ROLLOUT_STATE_RUNNING
    fleet.wait(30)
    assert fleet.status().rollout == pb.ROLLOUT_STATE_FAILED


def test_failing_a_rollout_stops_its_canaries(fleet):
    fleet.run(web("v1"))
    fleet.run(web("v2", canaries=2))
    fleet.client.fail_rollout("web")
    assert fleet.replicas("stopping") == ["0:v2 canary", "1:v2 canary"]
    with pytest.raises(FailedPreconditionError, match="has failed"):
        fleet.client.promote_rollout("web")


def test_a_fix_replaces_the_broken_replica_before_any_healthy_one(fleet):
    fleet.run(web("v1"))
    fleet.report(fleet.replica(2), "running", healthy=False)
    fleet.client.put_job(web("v2"))
    assert fleet.replicas() == ["0:v1", "1:v1", "2:v2"]


def test_history_is_bounded_and_keeps_the_latest_stable_version(fleet):
    fleet.run(web("good"))
    for number in range(14):
        fleet.client.put_job(web(f"bad-{number}"))
    history = fleet.client.get_job_history("web")
    assert [each.version for each in history] == [*range(15, 5, -1), 1]
    assert len(fleet.server.engine.durable.job_versions) == 11
    with pytest.raises(NotFoundError, match="no version 2"):
        fleet.client.revert_job("web", 2)
    assert fleet.client.revert_job("web").job.job == history[-1].job
    assert fleet.client.revert_job("web", 14).job.job == history[1].job


def test_a_sync_of_old_copies_undoes_neither_a_promotion_nor_an_update_in_place(fleet):
    fleet.run(web("v1", 1))
    fleet.run(web("v2", 1, canaries=1))
    old_copy = fleet.replica(0, canary=True)
    fleet.client.promote_rollout("web")
    fleet.run(web("v2", 1, task(cpu=1, labels={"a": "b"}), terms={"priority": 3}))
    now = fleet.replica(0)
    bare = assignment_of(old_copy)
    bare.task.ClearField("replica")
    for fact in (assignment_of(old_copy), bare):
        nodes = [status.node for status in fleet.client.list_nodes()]
        fleet.client.sync(nodes=nodes, allocations=[report(old_copy, "running", fact)])
        assert fleet.allocations() == [now]


def test_a_version_of_higher_priority_does_not_preempt_its_own_group(bare_fleet):
    fleet = bare_fleet
    fleet.add_nodes(1, cpu=3)
    fleet.run(web("v1"))
    fleet.client.put_job(web("v2", count=4, terms={"priority": 9}))
    fleet.converge(healthy=False)
    assert fleet.replicas() == ["0:v2", "1:v1", "2:v1"]


def test_a_replica_that_may_not_preempt_its_group_does_not_speak_for_other_jobs(bare_fleet):
    fleet = bare_fleet
    fleet.add_nodes(1, cpu=3)
    fleet.run(web("v1"))
    urgent = web("v2", canaries=1, terms={"priority": 9})
    fleet.client.put_job(urgent)
    assert fleet.replicas("stopping") == []
    fleet.client.put_job(job("other", job_group("app", 1, task(cpu=1), terms={"priority": 9})))
    assert len(fleet.replicas("stopping")) == 1


def test_a_stopped_job_no_longer_speaks_of_its_rollout(fleet):
    fleet.run(web("v1"))
    fleet.run(web("v2"))
    assert fleet.client.revert_job("web").job.message == "reverted to version 1"
    assert fleet.client.stop_job("web").job.message == ""


def test_a_version_with_default_terms_inherits_none_from_the_one_before(fleet):
    fleet.run(web("v1", terms={"priority": 9}))
    fleet.client.put_job(web("v1", count=0, terms={"priority": 9}))
    fleet.run(web("v2"))
    assert {each.terms.priority for each in fleet.client.list_allocations()} == {0}
