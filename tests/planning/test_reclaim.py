"""The promises between queues, by example, on the real core."""

from collections import Counter

import pytest

from schedsvc.model.allocation import Event, State
from schedsvc.model.base import DEFAULT, finish
from schedsvc.model.budget import Budget
from schedsvc.planning.placer import Placer
from schedsvc.planning.preemption.commit import commit_preemption
from schedsvc.planning.preemption.findings import NoRoom
from schedsvc.planning.preemption.phases import PreemptionOptions, find_room
from schedsvc.planning.shares import FairShares
from schedsvc.planning.shares.portions import Claimant, divide
from schedsvc.planning.work import work_of
from schedsvc.planning.workloads import cancel
from schedsvc.state.draft import Draft
from schedsvc.state.table import NodeTable
from schedsvc.v1.device_pb2 import Claim, DeviceRequest
from schedsvc_client import GPU, InvalidArgumentError, node, place, queue, subgroup, task, workload
from tests.planning.plugins import clearance
from tests.planning.support import World, gang, lone, names, several


def running(machines, queues, work, **options):
    world = World(machines, queues, **options)
    outcome = world.schedule(work)
    assert not outcome.unplaced
    world.report(outcome.placed, Event.RUNNING)
    return world


def victims(world, work):
    return names(world.simulate(work)[0].evicted)


def obey(world, work=()):
    """Until nothing more is evicted. Victims of `work` are enqueued again."""
    for _ in range(20):
        world.settle()
        if not (stopping := world.allocations(State.STOPPING)):
            return Counter(each.terms.queue for each in world.allocations())
        world.report(stopping)
        if work:
            world.enqueue(work)
    raise AssertionError("the evictions do not stop")


def test_a_quota_of_gpus_is_had_whatever_the_share_of_cpu():
    queues = [queue("a", quota={GPU: 1}), queue("b")]
    world = running([node("n", cpu=2, gpus=1)], queues, [lone("guest", "b", 99, cpu=2, gpus=1)])
    (victim,) = world.schedule(lone("owner", "a", cpu=2, gpus=1), preempt=True).evicted
    assert victim.message == "reclaimed for owner of queue a"


def test_devices_do_not_ride_along_on_a_quota_of_cpu_if_the_other_queue_names_them():
    queues = [
        queue("a", quota={GPU: 1}),
        queue("b", quota={"cpu": 8}),
        queue("c", quota={"cpu": 8}),
    ]
    world = running([node("n", cpu=8, gpus=1)], queues, [lone("held", "b", cpu=1, gpus=1)])
    assert victims(world, lone("owner", "a", cpu=1, gpus=1)) == ["held"]
    assert victims(world, lone("peer", "c", cpu=1, gpus=1)) == []


def test_only_entitled_work_crosses_a_quota_and_only_as_a_last_resort():
    queues = [queue("a", quota={GPU: 2}), queue("b", quota={GPU: 3}), queue("c")]
    work = [lone("large", "b", 0, gpus=3), lone("small", "b", 9, gpus=1)]
    world = running([node("n", gpus=4)], queues, work)
    assert victims(world, lone("one", "a", gpus=1)) == ["small"]
    assert victims(world, lone("two", "a", gpus=2)) == ["large"]
    assert victims(world, lone("two", "c", gpus=2)) == []


def test_a_gangs_minimum_stays_if_its_extras_bring_the_queue_down_to_its_quota():
    queues = [queue("a", quota={GPU: 4}), queue("b", quota={GPU: 2})]
    world = running(
        [node("n", gpus=4)], queues, [gang("g", 4, {"gpus": 1}, queue="b", min_tasks=2)]
    )
    assert len(victims(world, lone("two", "a", gpus=2))) == 2
    assert victims(world, lone("three", "a", gpus=3)) == []


def test_work_does_not_become_entitled_by_a_victim_whose_room_it_does_not_need():
    queues = [queue("a", quota={GPU: 4}, weight=0), queue("b")]
    work = [lone("own", "a", gpus=1), lone("other", "b", gpus=4)]
    world = running([node("n", gpus=5)], queues, work)
    assert victims(world, lone("four", "a", 9, gpus=4)) == []
    world = running([node("n", gpus=4)], queues, [work[0], lone("other", "b", gpus=3)])
    assert victims(world, lone("four", "a", 9, gpus=4)) == ["other", "own"]


def test_a_large_reclaim_is_spread_over_the_queues_that_are_over_their_share():
    queues = [queue("a", quota={GPU: 8}), queue("b"), queue("c")]
    work = [*several("b", 9, queue="b", gpus=1), *several("c", 7, queue="c", gpus=1)]
    world = running([node(f"n{index}", gpus=2) for index in range(8)], queues, work)
    taken = victims(world, gang("g", 8, {"gpus": 1}, queue="a"))
    assert Counter(name[0] for name in taken) == {"b": 5, "c": 3}


def test_shares_count_only_the_devices_that_work_can_use_even_on_one_node():
    machine = node("n", gpus=6, gpu_model="A10")
    for device in machine.device_lists[0].devices[:2]:
        device.model = "H100"
    work = [*several("a", 2, queue="a", gpus=1, gpu_models="H100")]
    work += several("cheap", 4, queue="b", gpus=1, gpu_models="A10")
    world = running([machine], [queue("a"), queue("b")], work)
    world.enqueue(several("b", 2, queue="b", gpus=1, gpu_models="H100"))
    assert obey(world, work) == {"a": 1, "b": 5}
    assert world.cluster.workloads["b1"].preemption.message == (
        f"queue b would pass its fair share of {GPU}: of the {GPU} that it can use, "
        "a has 1 of a share of 1, b has 1 of a share of 1 (no lower priority); "
        "needs 1, 0 available"
    )


@pytest.mark.parametrize(
    ("total", "claimants", "shares"),
    [
        (5, [Claimant(9, weight=2), Claimant(9)], [3, 2]),
        (7, [Claimant(9, used=3), Claimant(9, used=4)], [3, 4]),
        (4, [Claimant(9, quota=6), Claimant(9, quota=2), Claimant(9)], [3, 1, 0]),
        (8, [Claimant(9, quota=2), Claimant(5, priority=1), Claimant(9, weight=0)], [3, 5, 0]),
        (4, [Claimant(9), Claimant(3, weight=0, priority=1)], [1, 3]),
    ],
)
def test_shares_go_by_quota_priority_and_weight_and_round_to_the_holder(total, claimants, shares):
    in_milli = [
        e._replace(want=e.want * 1000, quota=e.quota * 1000, used=e.used * 1000) for e in claimants
    ]
    assert [each.amount / 1000 for each in divide(total * 1000, in_milli, step=1000)] == shares


def test_work_that_a_plugin_rules_out_everywhere_has_no_share():
    queues, plugins = map(queue, "abc"), [clearance]
    world = running(
        [node("n", cpu=12)], queues, several("a", 12, queue="a", cpu=1), plugins=plugins
    )
    world.enqueue(several("c", 12, queue="c", cpu=1, labels={"clearance": "5"}))
    world.enqueue(gang("b", 6, {"cpu": 1}, queue="b"))
    assert obey(world) == {"a": 6, "b": 6}


def test_demand_does_not_depend_on_what_was_asked_before():
    world = World([node("n", cpu=1, gpus=2)], [queue("a")])
    world.put_claims([Claim(name="c", requests=[DeviceRequest(name="r", driver=GPU, count=2)])])
    world.enqueue(several("user", 2, queue="a", cpu=1, claims=["c"]))

    def demand(cluster):
        return {e.name: e.demand["a"] for e in finish(FairShares(world.rules).of_fleet(cluster))}

    assert demand(world.cluster)[GPU] == 2000
    world.settle()
    assert demand(world.cluster) == demand(world.cluster.fork(NodeTable()))
    assert demand(world.cluster)[GPU] == 2000


def test_work_over_its_share_does_not_preempt_its_queues_entitled_work():
    """Or the guest would reclaim it, the owner would reclaim the guest, and so on for ever."""
    work = [
        lone("owner", "a", cpu=2, gpus=1),
        lone("urgent", "a", 9, cpu=2),
        lone("guest", "b", cpu=2),
    ]
    world = World([node("n", cpu=2, gpus=1)], [queue("a", quota={GPU: 1}, weight=0), queue("b")])
    world.enqueue(work)
    obey(world, work)
    assert names(world.allocations()) == ["owner"]


def test_critical_work_evicts_any_lower_priority_and_is_never_reclaimed():
    queues = [queue("a", quota={"cpu": 2}), queue("b")]
    world = running([node("n", cpu=2)], queues, [lone("owned", "a", 5, cpu=2)])
    critical = {"critical": True}
    assert victims(world, lone("dns", "b", 5, critical, cpu=1)) == []
    world.enqueue(lone("dns", "b", 6, critical, cpu=1))
    assert obey(world) == {"b": 1}
    assert victims(world, lone("owned", "a", 99, cpu=2)) == []


def test_work_that_is_never_reclaimed_yields_only_to_a_higher_priority():
    queues = [queue("a", quota={"cpu": 2}), queue("b"), queue("c", weight=0)]
    world = World([node("n", cpu=2)], queues)
    world.adopt(task("pod", cpu=2), "n", queue="b", priority=5, never_reclaimed=True)
    assert victims(world, lone("owner", "a", 5, cpu=2)) == []
    assert victims(world, lone("urgent", "c", 6, cpu=2)) == ["pod"]


def test_a_capped_priority_preempts_nobody():
    world = running([node("n", cpu=1)], [queue("a", max_priority=5)], [lone("old", "a", 5, cpu=1)])
    assert victims(world, lone("new", "a", 9, cpu=1)) == []


def test_work_with_a_delay_waits_for_room_before_it_evicts():
    world = running([node("n", cpu=1)], [], [lone("low", cpu=1)])
    world.enqueue(lone("patient", priority=1, terms={"preemption_delay_ms": 60_000}, cpu=1))
    world.advance(59_999)
    assert world.cluster.workloads["patient"].preemption.code == "preemption_delayed"
    world.advance(1)
    assert names(world.allocations(State.STOPPING)) == ["low"]


def test_each_refusal_protects_twice_as_long_as_the_last():
    world = running([node("n", cpu=1)], [], [lone("stubborn", cpu=1)])
    world.enqueue(lone("urgent", priority=1, cpu=1))
    world.settle()
    for seconds in (30, 60, 120):
        world.report(world.allocations(State.STOPPING), Event.EVICTION_REFUSED)
        world.advance(seconds * 1000 - 1)
        assert not world.allocations(State.STOPPING)
        world.advance(1)
        assert world.allocations(State.STOPPING)


def test_extras_evict_and_start_no_sooner_than_their_minimum():
    world = running([node("n", cpu=4)], [], several("low", 4, cpu=1))
    outcome = world.schedule(gang("g", 3, {"cpu": 1}, priority=1, min_tasks=2), preempt=True)
    assert (len(outcome.evicted), len(outcome.placed)) == (3, 3)
    assert len({each.nomination for each in (*outcome.evicted, *outcome.placed)}) == 1
    assert obey(world) == {DEFAULT: 4}


def test_shares_are_gathered_on_one_card_to_free_another():
    work = [lone(name, gpus=0.5, device_policy="spread") for name in "xy"]
    world = running([node("n", gpus=2, gpu_memory="16Gi")], [queue(DEFAULT, movable=True)], work)
    outcome = world.schedule(lone("whole", gpus=1), preempt=True)
    assert [each.message for each in outcome.evicted] == ["moved for whole"]
    assert obey(world) == {DEFAULT: 3}


def test_one_set_mixes_a_move_with_a_reclaim_and_moves_come_first():
    machines = [node("big", gpus=3), node("small", gpus=1)]
    queues = [queue("a", quota={GPU: 3}), queue("b", quota={GPU: 1}, movable=True), queue("c")]
    work = [lone("owned", "b", gpus=1, node_policy="spread"), lone("guest", "c", gpus=2)]
    world = running(machines[:1], queues, work)
    world.register(machines[1:])
    assert victims(world, lone("one", "a", gpus=1, node_name="big")) == ["owned"]
    outcome = world.schedule(lone("three", "a", gpus=3), preempt=True)
    assert sorted(each.message.split()[0] for each in outcome.evicted) == ["moved", "reclaimed"]


def test_each_subgroup_is_given_a_rack_of_its_own_choosing():
    machines = [node(f"n{index}", gpus=1, labels={"rack": f"r{index % 3}"}) for index in range(6)]
    work = [lone(f"old{i}", priority=5 * (i == 0), gpus=1, node_name=f"n{i}") for i in range(6)]
    world = running(machines, [], work)
    tasks = [task(f"{part}{index}", gpus=1, subgroup=part) for part in "xy" for index in (0, 1)]
    parts = [subgroup(part, min_tasks=2, required_level="rack") for part in "xy"]
    taken = victims(world, workload("g", tasks, subgroups=parts, priority=9))
    assert taken == ["old1", "old2", "old4", "old5"]


def test_alike_tasks_of_one_request_take_the_youngest_of_the_whole_fleet():
    world = World([node(f"n{index:03}", cpu=1) for index in range(120)])
    for index in range(120):
        world.schedule(lone(f"old{index:03}", cpu=1, node_name=f"n{index * 7 % 120:03}"))
        world.now_ms += 1000
    outcome = world.schedule(several("new", 80, priority=1, cpu=1), preempt=True)
    assert [each.task.name for each in outcome.evicted] == [f"old{119 - n:03}" for n in range(80)]
    world.audit()


@pytest.mark.parametrize("meanwhile", ["nothing", "its queue fell to its quota", "it refused"])
def test_a_search_is_committed_to_a_later_state_only_if_the_promises_still_allow(meanwhile):
    machines = [node(name, gpus=1) for name in "xy"]
    queues = [queue("a", quota={GPU: 1}), queue("b", quota={GPU: 1})]
    world = running(machines, queues, several("b", 2, queue="b", gpus=1))
    specs = world.specs(lone("owner", "a", gpus=1))
    placer, work = (
        Placer(world.rules, DEFAULT, Budget(1000)),
        work_of(world.cluster, specs[0], DEFAULT),
    )
    options = PreemptionOptions(FairShares(world.rules, specs))
    found = finish(find_room(Draft(world.cluster, world.now_ms), placer, work, options))
    victim = world.cluster.allocations[found.group.operations[0].allocation_id]
    if meanwhile == "it refused":
        world.write(lambda draft: draft.put(victim, protected_until_ms=draft.now_ms + 1))
    elif meanwhile != "nothing":
        world.report([each for each in world.allocations() if each is not victim])
    room = world.write(
        lambda draft: commit_preemption(draft, found, FairShares(world.rules, specs))
    )
    assert isinstance(room, NoRoom) == (meanwhile != "nothing")
    assert bool(world.cluster.stopping) == (meanwhile == "nothing")


def test_a_gang_draws_on_two_queues_that_share_every_node_without_draining_one_first():
    queues = [queue("a", quota={GPU: 32}), queue("b", quota={GPU: 16}), queue("c", quota={GPU: 16})]
    work = [
        lone(f"t{n}-{i}", "b" if i < (7 if n < 4 else 1) else "c", gpus=1, node_name=f"n{n}")
        for n in range(8)
        for i in range(8)
    ]
    world = running([node(f"n{index}", gpus=8) for index in range(8)], queues, work)
    outcome, _ = world.simulate(gang("g", 4, {"gpus": 8}, queue="a"))
    assert Counter(each.terms.queue for each in outcome.evicted) == {"b": 16, "c": 16}


def test_below_the_other_side_a_queue_within_its_own_quota_goes_last():
    queues = [queue(name, quota={GPU: 8}) for name in ("mine", "top")]
    queues += [queue(name, parent="top", quota={GPU: 4}) for name in ("modest", "greedy")]
    work = several("modest", 4, queue="modest", gpus=1, node_name="x")
    work += several("greedy", 12, queue="greedy", gpus=1)
    world = running([node(name, gpus=8) for name in "xy"], queues, work)
    assert {name[:6] for name in victims(world, lone("t", "mine", gpus=2, node_name="x"))} == {
        "greedy"
    }


def test_an_elastic_gang_loses_its_highest_ranks():
    machines = [node(f"n{index}", gpus=3) for index in range(4)]
    world = running(machines, [], [gang("g", 12, {"gpus": 1}, min_tasks=2)])
    assert victims(world, lone("t", priority=1, gpus=2)) == ["g10", "g11"]


def test_a_gang_that_needs_several_racks_clears_the_fewest():
    machines = [
        node(f"n{index:02}", gpus=1, labels={"rack": f"r{index % 4}"}) for index in range(16)
    ]
    world = running(machines, [], several("old", 16, gpus=1))
    outcome, _ = world.simulate(gang("g", 8, {"gpus": 1}, priority=1, preferred_level="rack"))
    assert len({int(each.node[1:]) % 4 for each in outcome.placed}) == 2


@pytest.mark.parametrize("then", ["cancelled", "the other refuses", "a node comes"])
def test_a_moved_task_keeps_its_new_place_whatever_becomes_of_the_beneficiary(then):
    work = several("b", 4, gpus=1, node_policy="spread")
    world = running([node(name, gpus=4) for name in "xy"], [queue(DEFAULT, movable=True)], work)
    world.enqueue(lone("large", gpus=4))
    world.settle()
    first, second = world.allocations(State.STOPPING)
    world.report([first])
    if then == "cancelled":
        world.write(lambda draft: cancel(draft, DEFAULT, ["large"]))
    elif then == "the other refuses":
        world.report([second], Event.EVICTION_REFUSED)
    else:
        world.register([node("z", gpus=4)])
        world.settle()
        assert "large" in names(world.allocations(State.ASSIGNED))
    obey(world)
    assert {"b0", "b1", "b2", "b3"} <= set(names(world.allocations(State.ASSIGNED, State.RUNNING)))
    world.audit()


def test_a_simulation_serves_entitled_work_before_another_queues_higher_priority():
    world = World([node("n", gpus=8)], [queue("a", quota={GPU: 8}), queue("b")])
    outcome, _ = world.simulate([lone("guest", "b", 9, gpus=8), lone("owner", "a", gpus=8)])
    assert names(outcome.placed) == ["owner"]


def test_only_a_report_may_say_never_reclaimed(client):
    work, terms = task("t", cpu=1), {"never_reclaimed": True}
    for call in (client.enqueue, client.schedule, client.simulate):
        with pytest.raises(InvalidArgumentError, match=r"terms\.never_reclaimed"):
            call(workload("w", work, **terms))
    with pytest.raises(InvalidArgumentError, match=r"terms\.never_reclaimed"):
        client.submit_plan(place(work, "n", **terms))


def test_work_that_follows_a_reported_task_can_be_reclaimed():
    world = World([node(name, cpu=2) for name in "xy"], [queue(DEFAULT, movable=True)])
    for name in "xy":
        world.adopt(task(name, cpu=1), name, workload=name, never_reclaimed=True)
    moved = world.simulate(lone("large", priority=1, cpu=2))[0].placed
    joined = world.schedule(workload("x", task("more", cpu=1))).placed
    assert [each.terms.never_reclaimed for each in (*moved, *joined)] == [False] * 3
