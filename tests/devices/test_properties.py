"""The allocator against brute force, and its forms against each other."""

import itertools

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from schedsvc.model.allocation import State
from schedsvc.model.device import (
    Attribute,
    Claim,
    Device,
    DeviceGrant,
    DeviceRequest,
    MatchConstraint,
    Share,
)
from schedsvc.model.rejection import Rejection, Remedy
from schedsvc.placement.devices import DeviceCheck, devices, reported_grants
from schedsvc.state.load import Horizon
from tests.devices.support import GIB, GPU, Fleet, asking, node, share, whole

seeded = settings(
    derandomize=True, deadline=None, max_examples=250, suppress_health_check=list(HealthCheck)
)
# Hypothesis supplies a seed, and plain code the case: nested strategies cost ten times the check.
randoms = st.randoms(use_true_random=True)


def some_devices(rng, most=4):
    return [
        Device(
            f"g{index}",
            rng.choice("AAB"),
            rng.choice([4, 4, 8]) * GIB,
            rng.choice([1000, 1000, 1000, 2000, 0]),
            rng.choice([None, None, 1, 2]),
            rng.random() < 0.12,
            rng.choice([0, 0, 1, None]),
            (("g0", rng.randrange(3)),) if rng.random() < 0.2 else (),
            (Attribute("rack", rng.choice([1, 1, 2])),) if rng.random() < 0.9 else (),
        )
        for index in range(rng.randint(0, most))
    ]


def some_request(rng, name, steps=False, nested=False):
    if not nested and rng.random() < 0.15:
        options = tuple(some_request(rng, each, steps, nested=True) for each in "ab")
        return DeviceRequest(name, first_available=options)
    memory = rng.choice([(0, 0), (GIB, 0), (3 * GIB, 0), (6 * GIB, 0), (0, 500)])
    part = Share(*memory, rng.choice([0, 300, 500, 1000]), rng.random() < 0.15)
    return DeviceRequest(
        name,
        rng.choice([GPU, GPU, ""]),
        rng.choice([1, 1, 1, 1, 2, 2, None]),
        part if rng.random() < 0.6 else None,
        models=rng.choice([(), (), (), ("A",)]),
        excluded_device_ids=("g1",) if rng.random() < 0.1 else (),
        same_numa_node=rng.random() < 0.15,
        startup_step=rng.choice([0, 0, 1, 2]) if steps else 0,
        keeps_running=steps and rng.random() < 0.3,
    )


def some_task(rng, fleet):
    own = [some_request(rng, str(at), steps=True) for at in range(rng.choice([0, 1, 1, 2, 3]))]
    if own and rng.random() < 0.7:
        return asking(*own)
    requests = tuple(some_request(rng, f"r{at}") for at in range(rng.randint(1, 2)))
    rule = MatchConstraint(f"{GPU}/rack", rng.choice([(), ("r0",), ("r0/a", "r1")]))
    name = f"c{len(fleet.cluster.claims)}"
    fleet.draft.put(Claim("default", name, requests, (rule,) * rng.randint(0, 1)))
    return asking(*own[:2], claims=(name,))


def some_fleet(rng, names):
    fleet = Fleet(*(node(name, some_devices(rng)) for name in names))
    for name in names:
        for _ in range(rng.randint(0, 2)):
            disturb(rng, fleet, name)
    return fleet


def disturb(rng, fleet, name):
    placed = fleet.place(
        asking(rng.choice([whole(), share(1, 500), share(2), share(0, 1000)])), name
    )
    if not isinstance(placed, Rejection) and rng.random() < 0.2:
        fleet.stop(placed)


def fits_device(device, earlier, part):
    """Parts are (whole, memory, compute)."""
    if part[0] or any(each[0] for each in earlier):
        return not earlier
    memory, compute = (sum(each[at] for each in earlier) for at in (1, 2))
    return not (
        memory + part[1] > device.memory_bytes
        or compute + part[2] > device.compute_milli
        or len(earlier) >= (device.share_slots or 99)
        or (earlier and 0 < device.compute_milli == part[2])
        or (part[2] == 0 and 0 < device.compute_milli == compute)
    )


def ways_to_meet(request, all_devices):
    for option in request.first_available or (request,):
        label = request.name if option is request else f"{request.name}/{option.name}"
        matching = [
            device
            for device in all_devices
            if device.model in (option.models or "AB")
            and device.id not in option.excluded_device_ids
        ]
        for chosen in itertools.combinations(matching, option.count or max(len(matching), 1)):
            numa = {device.numa_node for device in chosen}
            if option.same_numa_node and len(chosen) > 1 and (len(numa) > 1 or None in numa):
                continue
            if not any(device.unhealthy for device in chosen):
                yield label, option, chosen


def is_valid(picks, claimed, constraints, residents):
    for rule in constraints:
        racks = {
            device.attributes
            for label, _, chosen in picks[:claimed]
            if not rule.requests or {label, label.split("/")[0]} & set(rule.requests)
            for device in chosen
        }
        if len(racks) > 1 or () in racks:
            return False
    for step in (1, 2, 0):
        taken = {}
        for grant in residents:
            part = (grant.exclusive, grant.memory_bytes, grant.compute_milli)
            taken.setdefault(grant.device_id, []).append(part)
        for at, (_, option, chosen) in enumerate(picks):
            began = option.startup_step
            lasts = option.keeps_running and 0 < began < (step or 9)
            for device in chosen if at < claimed or began == step or lasts else ():
                part, earlier = (True, 0, 0), taken.setdefault(device.id, [])
                if asked := option.share:
                    memory = asked.memory_bytes or device.memory_bytes * asked.memory_milli // 1000
                    part = (False, memory, asked.compute_milli)
                unused = option.count is None or (asked and asked.needs_unused_device)
                if not fits_device(device, earlier, part) or (unused and earlier):
                    return False
                earlier.append(part)
    return True


def brute_force(cluster, shape, residents):
    """Every valid assignment, as a set of (request, device id)."""
    all_devices = list(cluster.nodes["n"].devices().values())
    claim = cluster.claims[shape.claim_keys[0]] if shape.claims else Claim("", "")
    ways = [list(ways_to_meet(each, all_devices)) for each in claim.requests + shape.devices]
    return [
        {(label, device.id) for label, _, chosen in picks for device in chosen}
        for picks in itertools.product(*ways)
        if is_valid(picks, len(claim.requests), claim.constraints, residents)
    ]


@settings(seeded, max_examples=1200)
@given(randoms)
def test_an_assignment_is_found_exactly_when_one_exists(rng):
    fleet = some_fleet(rng, "n")
    shape = some_task(rng, fleet)
    cluster, cycle = fleet.cluster, fleet.rules.compiled(shape, Horizon.NOW)
    residents = [grant for each in cluster.allocations.values() for grant in each.devices]
    valid = brute_force(cluster, shape, residents)
    result = cycle.fit(cluster, cluster.nodes["n"])
    if isinstance(result, Rejection):
        assert not valid
        assert result == fleet.reject(shape)
        assert (result.remedy is Remedy.EVICTION) == bool(brute_force(cluster, shape, []))
        return
    assert {(grant.request, grant.device_id) for grant in result} in valid
    assert cycle.fit(cluster, cluster.nodes["n"], result) == result

    named = {device for device in ("g0", "g1", "g2", "g3") if rng.random() < 0.5} or {"g0"}
    result = cycle.fit(
        cluster, cluster.nodes["n"], tuple(DeviceGrant(GPU, d) for d in sorted(named))
    )
    possible = [each for each in valid if {device for _, device in each} == named]
    if isinstance(result, Rejection):
        assert not possible
    else:
        assert {(grant.request, grant.device_id) for grant in result} in possible


@seeded
@given(randoms)
def test_all_nodes_at_once_agree_with_one_at_a_time(rng):
    fleet = some_fleet(rng, "abcde")
    shapes = [some_task(rng, fleet), asking(some_request(rng, "0", nested=True))]
    for _ in range(3):
        for shape, horizon in itertools.product(shapes, Horizon):
            cluster, cycle = fleet.cluster, fleet.rules.compiled(shape, horizon)
            failures = cycle.failures(cluster)
            for row, state in enumerate(cluster.table().states):
                one = cycle.reject(cluster, state)
                assert [why for why, mask in failures if mask[row]] == (
                    [one.general()] if one else []
                )
                assert devices(shape, horizon).passes(cluster, state) == (one is None)
                searched = DeviceCheck(shape, horizon).reject(cluster, state)
                counted = devices(shape, horizon).reject(cluster, state)
                assert (searched and searched.because("")) == (counted and counted.because(""))
        disturb(rng, fleet, rng.choice("abcde"))
        fleet.place(shapes[0], rng.choice("abcde"))
        fleet.draft.put(node(rng.choice("abcde"), some_devices(rng)))
    assert not fleet.audit().drift


@seeded
@given(randoms)
def test_nothing_is_overbooked_now_or_later(rng):
    fleet, shapes = Fleet(node("n", some_devices(rng, most=6))), []
    for _ in range(12):
        shapes.append(
            rng.choice(shapes) if shapes and rng.random() < 0.4 else some_task(rng, fleet)
        )
        placed = fleet.place(shapes[-1], state=rng.choice([State.ASSIGNED] * 2 + [State.WAITING]))
        if not isinstance(placed, Rejection) and rng.random() < 0.4:
            fleet.stop(placed)
        state = fleet.cluster.nodes["n"]
        assert not state.overcommitted(state.now)
        assert not state.overcommitted(state.later)
    assert not fleet.audit().drift


@seeded
@given(randoms)
def test_a_report_is_never_refused_and_keeps_every_named_device(rng):
    fleet = some_fleet(rng, "n")
    shape, cluster = some_task(rng, fleet), fleet.cluster
    named = tuple(DeviceGrant(GPU, f"g{at}") for at in range(6) if rng.random() < 0.25)
    grants = reported_grants(cluster, rng.choice("nnnx"), shape, named)
    assert grants
    assert not named or {each.key for each in grants} == {each.key for each in named}

    chosen = fleet.rules.compiled(shape, Horizon.NOW).fit(cluster, cluster.nodes["n"])
    if not isinstance(chosen, Rejection):
        as_sent = tuple(
            replace(g, quota_milli=0, startup_step=0, keeps_running=False) for g in chosen
        )
        assert reported_grants(cluster, "n", shape, as_sent) == chosen
