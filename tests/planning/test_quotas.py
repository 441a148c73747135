"""Limits by model, driver and user, caps on priority, and what non-preemptible work may take."""

import random
from itertools import combinations

import pytest

from schedsvc.model.allocation import State
from schedsvc.model.base import finish
from schedsvc.model.workload import Queue
from schedsvc.planning.queue_warnings import warnings_about
from schedsvc.planning.queues import put_queues
from schedsvc.v1.device_pb2 import Claim, Device, DeviceGrant, DeviceRequest
from schedsvc_client import GPU, assignment, node, queue, report, task, workload
from tests.planning.support import World, lone, names, several

DRA = "gpu.nvidia.com"
H100, A10 = f"{GPU}:H100", f"{GPU}:A10"
PINNED = {"non_preemptible": True}


def machine(name, model, gpus=4, **fields):
    return node(name, cpu=64, gpus=gpus, gpu_model=model, gpu_memory="80Gi", **fields)


def two_models():
    return [machine("a10", "A10"), machine("h100", "H100")]


def models(allocations):
    return sorted(grant.model for each in allocations for grant in each.devices)


def codes(outcome):
    return [each.reason.code for each in outcome.unplaced]


@pytest.mark.parametrize(("limited", "other"), [("H100", "A10"), ("A10", "H100")])
@pytest.mark.parametrize("enqueued", [False, True])
def test_at_the_limit_of_one_model_work_goes_to_another(limited, other, enqueued):
    world = World(two_models(), [queue("q", limit={f"{GPU}:{limited}": 1})])
    work = several("t", 6, queue="q", gpus=1)
    world.enqueue(work) if enqueued else world.schedule(work)
    world.settle()
    assert models(world.allocations()) == sorted([limited, *[other] * 4])
    reason = world.schedule(lone("more", "q", gpus=1)).unplaced[0].reason
    assert f"1 over the {GPU}:{limited} limit of queue q" in reason.message
    assert f"1 insufficient {GPU}" in reason.message
    world.audit()


def test_a_gang_is_spread_over_models_as_far_as_their_limits_allow():
    world = World(two_models(), [queue("q", limit={H100: 2, A10: 3})])
    tasks = [task(f"t{index}", gpus=1) for index in range(6)]
    assert not world.schedule(workload("six", tasks, queue="q")).placed
    placed = world.schedule(workload("five", tasks[:5], queue="q")).placed
    assert models(placed) == ["A10"] * 3 + ["H100"] * 2


def test_on_a_node_with_two_models_the_one_at_its_limit_is_passed_over():
    mixed = machine("mixed", "H100")
    mixed.device_lists[0].devices.extend(Device(id=f"small-{n}", model="A10") for n in range(2))
    world = World([mixed, machine("spare", "A10", gpus=8)], [queue("q", limit={H100: 2})])
    placed = world.schedule(lone("four", "q", gpus=4, node_name="mixed")).placed
    assert models(placed) == ["A10", "A10", "H100", "H100"]
    # The fuller node has only H100s free now.
    assert [each.node for each in world.schedule(lone("one", "q", gpus=1)).placed] == ["spare"]


def test_a_share_goes_to_the_card_on_which_it_is_within_the_limit():
    small = node("small", gpus=1, gpu_memory="16Gi")
    world = World([small, node("vast", gpus=1, gpu_memory="80Gi")], [queue("q", limit={GPU: 0.2})])
    placed = world.schedule(lone("t", "q", gpu_memory="8Gi")).placed
    assert [each.node for each in placed] == ["vast"]


@pytest.mark.parametrize("key", [f"{GPU}+{DRA}", f"{GPU}+{DRA}:H100"])
def test_a_claim_is_no_way_round_a_limit(key):
    nodes = [machine("plugin", "H100"), machine("dra", "H100", gpu_driver=DRA)]
    world = World(nodes, [queue("q", limit={key: 3})])
    request = DeviceRequest(name="gpus", driver=DRA, count=2)
    world.put_claims([Claim(name=name, requests=[request]) for name in ("first", "second")])
    assert len(world.schedule(several("user", 2, queue="q", claims=["first"])).placed) == 2
    refused = world.schedule(lone("over", "q", claims=["second"])).unplaced[0].reason
    assert refused.message == f"over the {key} limit of queue q: needs 2, 1 available"
    assert len(world.schedule(several("t", 2, queue="q", gpus=1)).placed) == 1
    world.audit()


def test_each_user_has_a_limit_over_a_queue_and_those_below_it():
    queues = [queue("lab", user_limit={GPU: 2}), queue("x", parent="lab"), queue("y", parent="lab")]
    world = World(two_models(), queues)
    ada, bob = {"user": "ada"}, {"user": "bob"}
    world.enqueue([lone(f"ada-{q}{n}", q, gpus=1, terms=ada) for q in "xy" for n in range(2)])
    world.enqueue([lone("bob", "x", gpus=2, terms=bob), lone("nobody", "x", gpus=3)])
    world.settle()
    assert [name[:3] for name in names(world.allocations())] == ["ada", "ada", "bob", "nob"]
    waiting = [each.reason for each in world.cluster.workloads.values() if each.reason]
    assert [each.code for each in waiting] == ["user_limit_exceeded"] * 2
    world.report(world.allocations()[:1])
    world.settle()
    assert len(world.cluster.pending) == 1
    world.audit()


def test_a_queue_that_moves_takes_its_users_use_along():
    world = World(two_models(), [queue("lab", user_limit={GPU: 2}), queue("x")])
    world.schedule(lone("before", "x", gpus=2, terms={"user": "ada"}))
    world.write(lambda draft: put_queues(draft, [Queue("x", parent="lab")]))
    after = lone("after", "lab", gpus=1, terms={"user": "ada"})
    assert codes(world.schedule(after)) == ["user_limit_exceeded"]
    world.audit()


def test_critical_work_ignores_quotas_and_not_limits():
    queues = [queue("q", quota={GPU: 1}, limit={GPU: 3}), queue("other", quota={GPU: 7})]
    world = World(two_models(), queues)
    assert codes(world.schedule(lone("a", "q", gpus=2, terms=PINNED))) == ["queue_quota_exceeded"]
    critical = PINNED | {"critical": True}
    outcome = world.schedule(several("c", 2, queue="q", gpus=2, terms=critical))
    assert (len(outcome.placed), codes(outcome)) == (1, ["queue_limit_exceeded"])


def test_critical_work_ignores_holds_and_a_capped_priority_does_not():
    world = World([node("n", cpu=4)], [queue("capped", max_priority=0)], hold_after_seconds=0.5)
    world.schedule(lone("small", cpu=1))
    world.enqueue(lone("large", cpu=4))
    world.settle()
    world.now_ms += 1
    world.schedule(lone("overtaker", cpu=1))
    world.now_ms += 1000
    world.restart()
    world.settle(within_ms=1000)
    assert world.cluster.holds
    assert codes(world.schedule(lone("loud", "capped", 9, cpu=1))) == ["node_held"]
    assert world.schedule(lone("vital", cpu=1, terms={"critical": True})).placed


@pytest.mark.parametrize(
    ("queues", "allowed"),
    [
        ([queue("q")], 8),
        ([queue("q"), queue("other", quota={"cpu": 128})], 8),
        ([queue("q"), queue("other", quota={GPU: 8})], 0),
        ([queue("q"), queue("one", quota={GPU: 3}), queue("two", quota={GPU: 2})], 3),
        ([queue("q", quota={GPU: 6}), queue("other", quota={GPU: 6})], 6),
        ([queue("q"), queue("other", quota={H100: 3})], 5),
        ([queue("q", quota={H100: 1}), queue("other", quota={GPU: 5})], 3),
        ([queue("q"), queue("lab"), queue("x", parent="lab", quota={GPU: 8})], 8),
        ([queue("q", quota={GPU: 6}), queue("x", parent="q", quota={GPU: 4})], 2),
        ([queue("lab"), queue("q", parent="lab"), queue("x", parent="lab", quota={GPU: 5})], 3),
        ([queue("lab"), queue("q", parent="lab"), queue("other", quota={GPU: 7})], 1),
    ],
)
def test_non_preemptible_work_leaves_the_devices_that_others_are_guaranteed(queues, allowed):
    world = World(two_models(), queues)
    outcome = world.schedule(several("t", 8, queue="q", gpus=1, cpu=1, terms=PINNED))
    assert len(outcome.placed) == allowed
    assert len(world.schedule(several("borrower", 8, queue="q", gpus=1)).placed) == 8 - allowed


def test_a_guarantee_is_counted_once_when_its_own_queue_uses_it():
    world = World(two_models(), [queue("q"), queue("other", quota={GPU: 6})])
    world.schedule(several("own", 4, queue="other", gpus=1, terms=PINNED))
    outcome = world.schedule(several("t", 3, queue="q", gpus=1, terms=PINNED))
    assert codes(outcome) == ["guaranteed_to_others"]
    assert len(world.allocations(State.ASSIGNED)) == 6


@pytest.mark.parametrize(
    ("queues", "warnings"),
    [
        ([queue("a", quota={H100: 4}), queue("b", quota={A10: 4}, limit={GPU: 99})], []),
        (
            [queue("q", quota={H100: 2, A10: 2}, limit={GPU: 3.5})],
            [f"queue q: its quota of {GPU} is 4, more than its limit, 3.5"],
        ),
        (
            [queue("lab", quota={"cpu": 4}), queue("q", parent="lab", quota={"cpu": 5})],
            ["queue q: its quota of cpu is 5, more than the quota of queue lab, 4"],
        ),
        (
            [queue("a", quota={GPU: 5}), queue("b", quota={H100: 4})],
            [
                f"the quotas of {GPU} of the queues at the top add up to 9, "
                "more than what the fleet has, 8"
            ],
        ),
        (
            [queue("q", user_limit={f"{GPU}:h100": 1})],
            [f"queue q: no node has {GPU}:h100; did you mean {H100}?"],
        ),
    ],
)
def test_queues_that_are_surely_mistaken_are_put_with_a_warning(queues, warnings):
    world = World(two_models(), queues)
    put = list(world.cluster.queues.values())
    assert finish(warnings_about(world.cluster, put)) == warnings


def test_warnings_and_use_by_key_reach_the_caller(client):
    assert not client.put_queues(queue("q", quota={H100: 9})).warnings  # No node has come yet.
    client.register_nodes(two_models())
    assert len(client.put_queues(queue("q", quota={H100: 9})).warnings) == 1
    client.schedule(several("t", 2, queue="q", gpus=4))
    assert client.list_queues()[0].used == {GPU: 8000, H100: 4000}


@pytest.mark.parametrize("through_claim", [False, True])
def test_work_that_is_reported_before_its_node_counts_by_model(client, through_claim):
    client.put_queues(queue("q", limit={H100: 1}))
    request = DeviceRequest(name="gpu", driver=GPU, count=1)
    grants = [DeviceGrant(driver=GPU, device_id="gpu-0")]
    if through_claim:
        client.put_claims(Claim(name="c", requests=[request], node="h100", devices=grants))
    early = task("early", claims=["c"]) if through_claim else task("early", gpus=1)
    client.report_allocations(
        report("id", "running", assignment(early, "h100", devices=grants, queue="q"))
    )
    client.register_nodes(machine("h100", "H100"))
    [unplaced] = client.schedule(lone("t", "q", gpus=1)).unplaced
    assert unplaced.reason.cause.code == "queue_limit_exceeded"


@pytest.mark.parametrize("seed", range(20))
def test_a_task_is_placed_exactly_when_some_free_devices_are_within_all_limits(seed):
    rng = random.Random(seed)
    free = {f"n{index}": rng.choices(["H100", "A10", "L4"], k=4) for index in range(3)}
    nodes = [node(name) for name in free]
    for each in nodes:
        devices = [Device(id=str(n), model=model) for n, model in enumerate(free[each.name])]
        each.device_lists.add(driver=GPU, devices=devices)
    left = {model: rng.randrange(4) for model in ("H100", "A10")}
    world = World(nodes, [queue("q", limit={f"{GPU}:{model}": n for model, n in left.items()})])
    for index in range(8):
        count = rng.randint(1, 3)
        ways = [way for own in free.values() for way in combinations(own, count)]
        possible = any(all(way.count(model) <= n for model, n in left.items()) for way in ways)
        placed = world.schedule(lone(f"t{index}", "q", gpus=count)).placed
        assert bool(placed) == possible
        for model in models(placed):
            free[placed[0].node].remove(model)
            if model in left:
                left[model] -= 1
        assert min(left.values()) >= 0
