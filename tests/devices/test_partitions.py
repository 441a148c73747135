"""Partitions that share a card's counters."""

import itertools
import random
from collections import Counter

import pytest

from schedsvc.model.allocation import State
from schedsvc.model.device import Device, DeviceList, DeviceRequest
from schedsvc.model.node import Node
from schedsvc.model.rejection import Rejection
from schedsvc.placement.compiled_task import UNFIT
from schedsvc.placement.supply import device_supply
from schedsvc.state.audit import Findings
from schedsvc.state.load import Horizon
from schedsvc.v1 import device_pb2 as pb
from schedsvc_client import (
    InvalidArgumentError,
    assignment,
    mig_cards,
    node,
    queue,
    report,
    task,
    workload,
)
from tests.devices.support import GPU, Fleet, asking, ids
from tests.planning.support import World, lone, names, several

SMALL, DOUBLE, HALF, FULL = "1g.10gb", "2g.20gb", "3g.40gb", "7g.80gb"


def a100(name="n", cards=1):
    return node(name, device_lists=[mig_cards("A100-80GB", cards)])


def granted(reply):
    return [grant.device_id for each in reply.placements for grant in each.devices]


def random_cards(rng):
    """Two equal cards, so that the search has a symmetry to use, with odd partitions."""
    totals = tuple((name, rng.randint(1, 3)) for name in "xyz")
    draws = [
        tuple((name, rng.randint(1, total)) for name, total in totals if rng.random() < 0.5)
        for _ in range(4)
    ]
    profiles = [rng.choice("ab") for _ in draws]
    devices = [
        Device(
            f"{card}{at}",
            profile=profiles[at],
            consumed_counters=((card, draws[at]),),
            card_milli=100 + at,
            unhealthy=rng.random() < 0.1,
        )
        for card in "pq"
        for at in range(4)
    ]
    return DeviceList(GPU, tuple(devices), counter_sets=(("p", totals), ("q", totals)))


def within_counters(cards, chosen):
    left = Counter({(card, name): n for card, totals in cards.counter_sets for name, n in totals})
    for device in cards.devices:
        for card, draws in device.consumed_counters if device.id in chosen else ():
            left.subtract({(card, name): n for name, n in draws})
    return min(left.values()) >= 0 and len(set(chosen)) == len(chosen)


def fits_by_brute_force(cards, taken, requests):
    def ways(request):
        usable = [e.id for e in cards.devices if e.profile in request.profiles and not e.unhealthy]
        return itertools.combinations(usable, request.count)

    choices = itertools.product(*map(ways, requests))
    return any(within_counters(cards, [*taken, *itertools.chain(*each)]) for each in choices)


def test_the_allocator_agrees_with_a_brute_force_and_overdraws_no_counter():
    verdicts = Counter()
    for seed in range(60):
        rng = random.Random(seed)
        cards = random_cards(rng)
        fleet, running = Fleet(Node("n", device_lists=(cards,)), Node("plain")), []
        for _ in range(10):
            requests = [
                DeviceRequest(
                    str(at), GPU, rng.randint(1, 2), profiles=tuple(rng.choice(["a", "b", "ab"]))
                )
                for at in range(rng.randint(1, 2))
            ]
            shape, taken = asking(*requests), [key for each in running for key in ids(each)]
            fits = fits_by_brute_force(cards, taken, requests)
            ranking = fleet.rules.compiled(shape, Horizon.NOW).ranking(fleet.cluster)
            assert (ranking > UNFIT).tolist() == [fits, False], seed
            placed = fleet.place(shape)
            assert isinstance(placed, Rejection) != fits, seed
            verdicts[fits] += 1
            if fits:
                assert within_counters(cards, taken + ids(placed)), seed
                running.append(placed)
            if running and rng.random() < 0.4:
                fleet.draft.remove(running.pop(rng.randrange(len(running))))
        assert fleet.audit() == Findings([], [])
    assert min(verdicts.values()) > 100


def test_small_partitions_leave_the_most_large_ones_possible(client):
    client.register_nodes([a100("a"), a100("b")])
    for index, profile in enumerate([SMALL, SMALL, SMALL, "4g.40gb", FULL]):
        assert client.schedule(task(f"t{index}", gpu_profiles=profile)).placements, profile


def test_a_request_gets_a_partition_only_if_that_covers_it(client):
    client.register_nodes(a100(cards=3))
    asked = [{"gpus": 1}, {"gpu_memory": "15Gi"}, {"gpus": 0.25}, {"gpus": 0.5}]
    replies = [client.schedule(task(f"t{at}", **spec)) for at, spec in enumerate(asked)]
    profiles = [granted(reply)[0].split("/")[1] for reply in replies]
    assert profiles == [FULL, "1g.20gb", DOUBLE, "4g.40gb"]


def test_one_task_fills_eight_cards_or_is_told_that_it_cannot(client):
    def wanting(**counts):
        profiles = {"small": SMALL, "double": DOUBLE, "half": HALF}
        requests = [pb.DeviceRequest(count=n, profiles=[profiles[k]]) for k, n in counts.items()]
        return task("t", devices=requests)

    client.register_nodes(a100(cards=8))
    assert len(granted(client.simulate(wanting(small=56)))) == 56
    assert len(granted(client.simulate(wanting(small=16, double=8, half=8)))) == 32
    assert "insufficient" in str(client.simulate(wanting(small=17, double=8, half=8)))


def test_a_partition_is_charged_as_its_part_of_the_card():
    world = World([a100(cards=2)], [queue("q", limit={GPU: 1})])
    assert device_supply(world.cluster)[GPU] == 2000
    world.schedule(several("t", 9, queue="q", gpu_profiles=SMALL))
    assert len(world.allocations()) == 7


def test_a_limit_leaves_the_smaller_of_two_profiles():
    world = World([a100(cards=2)], [queue("q", limit={GPU: 0.2})])
    choices = [
        pb.DeviceRequest(name=name, driver=GPU, profiles=[profile])
        for name, profile in {"large": HALF, "small": SMALL}.items()
    ]
    request = pb.DeviceRequest(first_available=choices)
    [placed] = world.schedule(lone("t", queue="q", devices=[request])).placed
    assert SMALL in placed.devices[0].device_id


def test_its_part_follows_from_the_counters_where_it_is_not_stated(client):
    cards = mig_cards("A100-80GB", 1)
    for device in cards.devices:
        device.ClearField("card_milli")
    client.register_nodes(node("n", device_lists=[cards]))
    [stored] = client.get_node("n").node.device_lists
    parts = {each.profile: each.card_milli for each in stored.devices}
    assert (parts[SMALL], parts[HALF], parts[FULL]) == (125, 500, 1000)


def test_only_the_partitions_in_the_way_are_evicted():
    world = World([a100()])
    world.schedule(several("low", 7, gpu_profiles=SMALL))
    upper = [each for each in world.allocations() if ids(each)[0][-1] in "456"]
    world.schedule([lone("urgent", priority=9, gpu_profiles=HALF)], preempt=True)
    assert names(world.allocations(State.STOPPING)) == names(upper)
    world.report(upper[:2])
    assert names(world.allocations(State.WAITING)) == ["urgent"]
    world.report(upper[2:])
    assert not world.allocations(State.WAITING)
    world.audit()


def test_an_owner_reclaims_its_quota_from_borrowed_partitions():
    world = World([a100(cards=2)], [queue(name, quota={GPU: 1}) for name in "ab"])
    world.schedule(several("a", 14, queue="a", gpu_profiles=SMALL))
    world.schedule([lone("b", queue="b", gpu_profiles=DOUBLE)], preempt=True)
    assert len(world.allocations(State.STOPPING)) == 2


def test_a_gang_of_mixed_profiles_shares_a_card(client):
    client.register_nodes(a100())
    profiles = [SMALL, SMALL, DOUBLE, HALF]
    members = [task(f"t{at}", gpu_profiles=each) for at, each in enumerate(profiles)]
    assert len(client.schedule(workload("gang", members)).placements) == 4


def test_small_partitions_do_not_starve_a_whole_card():
    world = World([a100()])
    world.enqueue(several("old", 7, terms={"max_runtime_ms": 7_200_000}, gpu_profiles=SMALL))
    world.settle()
    world.enqueue([lone("large", gpu_profiles=FULL)])
    world.advance(3_600_000)
    world.enqueue(several("new", 7, terms={"max_runtime_ms": 10**9}, gpu_profiles=SMALL))
    for each in world.allocations():
        world.report([each])
        world.advance(1000)
    assert names(world.allocations()) == ["large"]


def test_reported_work_that_overdraws_a_counter_is_flagged(client):
    client.register_nodes(a100())
    for profile in (SMALL, HALF):
        devices = [pb.DeviceGrant(driver=GPU, device_id=f"gpu-0/{profile}/0")]
        running = assignment(task(profile, gpu_profiles=profile), "n", devices=devices)
        client.report_allocations(report(profile, "running", assignment=running))
    assert client.get_node("n").usage.overcommitted == [GPU]


def test_a_counter_that_the_list_lacks_is_refused(client):
    cards = mig_cards("H100-80GB", 1)
    cards.devices[2].consumed_counters["gpu-0"].amounts["jpeg"] = 1
    with pytest.raises(InvalidArgumentError, match=r"devices\[2\].consumed_counters.*jpeg"):
        client.register_nodes(node("n", device_lists=[cards]))
