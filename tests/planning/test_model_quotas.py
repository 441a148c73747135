"""Quotas that name a device model, against work that would take any."""

import pytest

from schedsvc.model.allocation import Event, State
from schedsvc_client import GPU, queue
from tests.planning.support import World, gang, lone, names, several
from tests.planning.test_quotas import A10, H100, PINNED, codes, machine, models, two_models

EITHER_WAY = pytest.mark.parametrize(("ours", "theirs"), [("A10", "H100"), ("H100", "A10")])


def key(model):
    return f"{GPU}:{model}"


@EITHER_WAY
@pytest.mark.parametrize("nested", [False, True])
def test_a_quota_of_any_gpus_pins_none_that_another_is_guaranteed(ours, theirs, nested):
    queues = [queue("x", quota={key(theirs): 3}), queue("y", quota={GPU: 5})]
    queues += [queue("below", parent="y", quota={key(theirs): 4})] * nested
    world = World(two_models(), queues)
    own = "below" if nested else "y"
    outcome = world.schedule(several("t", 2, queue=own, terms=PINNED, gpus=1, gpu_models=theirs))
    assert (models(outcome.placed), codes(outcome)) == ([theirs], ["guaranteed_to_others"])
    assert models(world.schedule(lone("any", "y", terms=PINNED, gpus=4)).placed) == [ours] * 4


def test_queues_with_the_same_key_may_both_pin_their_quotas():
    queues = [queue("x", quota={H100: 4}), queue("y", quota={GPU: 8, H100: 2})]
    work = several("t", 3, queue="y", terms=PINNED, gpus=1, gpu_models="H100")
    assert codes(World(two_models(), queues).schedule(work)) == ["queue_quota_exceeded"]


@EITHER_WAY
@pytest.mark.parametrize("quota", ["model", "any", "none"])
@pytest.mark.parametrize("one_node", [False, True])
def test_work_leaves_the_model_of_another_queue_for_last(ours, theirs, quota, one_node):
    machines = two_models()
    if one_node:
        for device in machines.pop().device_lists[0].devices:
            device.id += "-h"
            machines[0].device_lists[0].devices.append(device)
    own = {"model": {key(ours): 2}, "any": {GPU: 4}, "none": {}}[quota]
    world = World(machines, [queue("x", quota={key(theirs): 4}), queue("y", quota=own)])
    world.enqueue(several("t", 4, queue="y", gpus=1))
    world.settle()
    assert models(world.allocations()) == [ours] * 4
    assert models(world.schedule(lone("more", "y", gpus=1)).placed) == [theirs]
    world.audit()


@EITHER_WAY
def test_work_fills_its_quota_of_each_model_before_it_borrows(ours, theirs):
    world = World(two_models(), [queue("y", quota={key(ours): 1, key(theirs): 2})])
    placed = world.schedule(several("t", 3, queue="y", gpus=1)).placed
    assert models(placed) == sorted([ours, theirs, theirs])


@EITHER_WAY
def test_a_gang_takes_the_rack_that_its_quota_covers(ours, theirs):
    machines = [machine(f"{m}{i}", m, labels={"rack": m}) for m in (ours, theirs) for i in (0, 1)]
    world = World(machines, [queue("y", quota={key(ours): 8})])
    for name, model in (("first", ours), ("second", theirs)):
        work = gang(name, 2, {"gpus": 4}, queue="y", levels=["rack"], required_level="rack")
        assert models(world.schedule(work).placed) == [model] * 8


@EITHER_WAY
def test_work_evicts_where_its_quota_covers_it_and_only_once(ours, theirs):
    world = World(two_models(), [queue("x", quota={key(ours): 4}), queue("z")])
    for model in (ours, theirs):  # The second has less to lose.
        placed = world.schedule(lone(model, "z", gpus=4, gpu_models=model)).placed
        world.report(placed, Event.RUNNING)
        world.advance(1000)
    world.enqueue(several("x", 2, queue="x", gpus=4))
    world.settle()
    assert names(world.allocations(State.STOPPING)) == [ours]


def test_work_that_cannot_evict_on_its_own_model_still_borrows_another():
    world = World(two_models(), [queue("x", quota={A10: 4}), queue("z", quota={A10: 4})])
    world.schedule([lone(m, "z", gpus=4, gpu_models=m) for m in ("A10", "H100")])
    assert names(world.schedule(lone("t", "x", gpus=4), preempt=True).evicted) == ["H100"]
