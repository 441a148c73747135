"""Requests, claims and device choice, case by case."""

import pytest
from msgspec.structs import replace

from schedsvc.model.allocation import State
from schedsvc.model.device import (
    Attribute,
    Claim,
    Device,
    DeviceClass,
    DeviceGrant,
    DeviceRequest,
    MatchConstraint,
    Share,
)
from schedsvc.model.rejection import Remedy
from schedsvc.placement.devices import reported_claim_grants, reported_grants
from schedsvc.state.load import Horizon
from tests.devices.support import GIB, GPU, Fleet, asking, gpus, ids, node, share, whole


def named(*device_ids, **fields):
    return tuple(DeviceGrant(GPU, device_id, **fields) for device_id in device_ids)


def claim(name, *requests, **fields):
    return Claim("default", name, requests, **fields)


def numbered(count):
    """Devices that selectors can tell apart."""
    return [Device(f"g{n:02}", attributes=(Attribute("n", n),)) for n in range(count)]


def where(condition, name, count=1):
    return whole(
        count, name, selectors=(f'cel.bind(n, device.attributes["{GPU}"].n, {condition})',)
    )


def test_grants_carry_all_that_is_charged():
    fleet = Fleet(node("n", gpus(3, memory_bytes=1001 * 2**20)))
    half = DeviceRequest("b", GPU, share=Share(memory_milli=500, compute_milli=100))
    grants = fleet.place(asking(whole(name="a"), half, share(0, 700, name="c"))).devices
    assert [
        (g.exclusive, g.memory_bytes >> 20, g.compute_milli, g.quota_milli) for g in grants
    ] == [
        (True, 1001, 1000, 1000),
        (False, 500, 100, 500),
        (False, 0, 700, 700),
    ]


@pytest.mark.parametrize(
    ("resident", "newcomer", "detail"),
    [
        (share(1, 0), share(1, 1000), "g0 is in use, and all its compute is asked for"),
        (share(1, 1000), share(1, 0), "g0 has 0m of compute free for 0m"),
        (share(10), share(7), "g0 has 6Gi of memory free for 7Gi"),
        (whole(), share(), "g0 is taken whole"),
    ],
)
def test_a_share_that_does_not_fit_says_what_is_short(resident, newcomer, detail):
    fleet = Fleet(node("n", gpus(1)))
    fleet.place(asking(resident))
    rejection = fleet.reject(asking(newcomer))
    assert rejection.message == f"insufficient {GPU}: {detail}; needs 1, 0 available"
    assert rejection.remedy is Remedy.EVICTION


def test_models_match_whole_or_as_substrings():
    fleet = Fleet(node("n", [Device("a", "NVIDIA-A100"), Device("b", "NVIDIA-A10")]))
    assert fleet.reject(asking(whole(models=("a100",)))).code == "device_mismatch"
    loose = whole(models=("a10",), excluded_models=("a100",), match_model_substrings=True)
    assert ids(fleet.place(asking(loose))) == ["b"]


@pytest.mark.parametrize(
    ("policies", "expected"),
    [
        ({}, "g1"),
        ({"node_policy": "spread"}, "g0"),
        ({"node_policy": "spread", "device_policy": "binpack"}, "g1"),
        ({"device_policy": "spread"}, "g0"),
    ],
)
@pytest.mark.parametrize("extra", [{}, {"excluded_device_ids": ("other",)}])
def test_the_device_policy_follows_the_node_policy_unless_set(policies, expected, extra):
    fleet = Fleet(node("n", gpus(2)))
    fleet.place(asking(share(4)), named=named("g1"))
    assert ids(fleet.place(asking(share(4, **extra), **policies))) == [expected]


@pytest.mark.parametrize("size", [8, 16])
@pytest.mark.parametrize("same_numa_node", [False, True])
def test_the_best_linked_set_is_taken(size, same_numa_node):
    island = ["g1", "g3", "g5", "g7"]
    devices = [
        replace(d, link_scores=tuple((o, 9) for o in island) if d.id in island else (("g0", 1),))
        for d in gpus(size, numa_node=0)
    ]
    fleet = Fleet(node("n", devices))
    assert ids(fleet.place(asking(whole())))[0] not in island
    assert ids(fleet.place(asking(whole(4, same_numa_node=same_numa_node)))) == island


@pytest.mark.parametrize(
    "first", [whole(name="a", startup_step=1), share(9, name="a", startup_step=1)]
)
def test_start_up_steps_reuse_the_tasks_own_device(first):
    fleet = Fleet(node("n", gpus(2)))
    shape = asking(first, share(9, name="b"), device_policy="spread")
    assert ids(fleet.place(shape)) == ["g0", "g0"]
    assert ids(fleet.place(asking(whole()))) == ["g1"]


def test_named_devices_are_granted_exactly_or_refused():
    fleet = Fleet(node("n", gpus(4)))
    pair = asking(whole(2))
    granted = fleet.place(pair, named=named("g3", "g1", memory_bytes=1))
    assert [(g.device_id, g.memory_bytes) for g in granted.devices] == [
        ("g1", 16 * GIB),
        ("g3", 16 * GIB),
    ]
    for devices, code, remedy in [
        (named("g0", "g1"), "insufficient_devices", Remedy.EVICTION),
        (named("g0", "g9"), "device_not_found", Remedy.NONE),
        (named("g0"), "named_devices_mismatch", Remedy.NONE),
        (named("g0", "g0"), "named_devices_mismatch", Remedy.NONE),
        (named("g0", "g1", "g2"), "named_devices_mismatch", Remedy.NONE),
        (named("g0", "g2", request="other"), "named_devices_mismatch", Remedy.NONE),
    ]:
        rejection = fleet.place(pair, named=devices)
        assert (rejection.code, rejection.remedy) == (code, remedy)


def test_backtracking_spans_claims_and_equal_devices_cost_no_steps():
    anything = [claim(f"c{n:02}", whole(2)) for n in range(30)]
    fleet = Fleet(node("n", numbered(64)), *anything, claim("last", where("n < 4", "r", count=4)))
    grants = fleet.place(asking(claims=(*(each.name for each in anything), "last"))).devices
    assert len({grant.device_id for grant in grants}) == 64
    assert [g.device_id for g in grants if g.claim == "last"] == ["g00", "g01", "g02", "g03"]


def test_a_spent_budget_is_not_called_a_misfit():
    # Twenty-one unlike shares, of which no two fit on one of twenty unlike devices.
    devices = [Device(f"g{n}", memory_bytes=(100 + n) * GIB) for n in range(20)]
    shape = asking(*(share(70 + n, name=str(n)) for n in range(21)))
    assert Fleet(node("n", devices)).reject(shape).code == "search_budget_spent"
    alike = asking(*(share(9, name=str(n)) for n in range(21)))
    assert Fleet(node("n", gpus(20))).reject(alike).code == "insufficient_devices"


def test_the_first_alternative_that_can_be_met_is_taken():
    choice = DeviceRequest(
        "r", first_available=(where("n > 5", "big"), whole(2, "two"), whole(1, "one"))
    )
    fleet = Fleet(node("n", numbered(3)))
    assert {grant.request for grant in fleet.place(asking(choice)).devices} == {"r/two"}
    assert {grant.request for grant in fleet.place(asking(choice)).devices} == {"r/one"}


def test_a_match_constraint_tells_types_apart():
    values = [Attribute("k", 1), Attribute("k", True), Attribute(f"{GPU}/k", 1)]
    devices = [Device(f"g{n}", attributes=(value,)) for n, value in enumerate(values)]
    fleet = Fleet(
        node("n", devices), claim("c", whole(2), constraints=(MatchConstraint(f"{GPU}/k"),))
    )
    assert ids(fleet.place(asking(claims=("c",)))) == ["g0", "g2"]


def test_devices_that_differ_only_in_the_type_of_an_attribute_are_judged_apart():
    number, flag = (Device("g", attributes=(Attribute("n", value),)) for value in (1, True))
    shape = asking(where("n == true", "r"))
    assert Fleet(node("n", [flag])).reject(shape) is None
    assert Fleet(node("n", [number])).reject(shape) is not None
    assert number != flag


def test_a_selector_that_fails_is_a_reason_and_never_a_match():
    fleet = Fleet(node("n", [*numbered(1), Device("bare")]))
    assert fleet.reject(asking(where("n >= 0", "r"))) is None
    for count in (2, None):
        assert fleet.reject(asking(where("n >= 0", "r", count))).code == "selector_failed"


def test_a_class_is_looked_up_afresh():
    fleet, shape = Fleet(node("n", gpus(1))), asking(DeviceRequest("r", device_class="gpu"))
    cycle = fleet.rules.compiled(shape, Horizon.NOW)
    assert cycle.summarize(fleet.cluster).message == "device class gpu does not exist"
    for driver, fits in ((GPU, True), ("other", False)):
        fleet.draft.put(DeviceClass("gpu", (f'device.driver == "{driver}"',)))
        assert (cycle.best(fleet.cluster) is not None) == fits


def test_an_allocated_claim_pins_the_node_and_is_charged_once():
    fleet = Fleet(node("m", gpus(2)), node("n", gpus(2)), claim("c", whole()))
    shape = asking(claims=("c",))
    first, second = fleet.place(shape), fleet.place(shape)
    assert first.devices == second.devices == fleet.cluster.claims["default/c"].devices
    assert fleet.rules.compiled(shape, Horizon.NOW).candidates(fleet.cluster) == {"n"}
    assert fleet.reject(shape, on="m").code == "claim_allocated_elsewhere"
    assert (
        fleet.reject(asking(whole(2), claims=("c",)), horizon=Horizon.EMPTY).remedy is Remedy.NONE
    )
    assert ids(fleet.place(asking(whole(), claims=("c",)), named=named("g1"))) == ["g1", "g0"]


def test_a_claim_whose_devices_are_promised_away_takes_no_newcomer():
    fleet, shape = Fleet(node("n", gpus(1)), claim("c", whole())), asking(claims=("c",))
    fleet.stop(fleet.place(shape))
    assert fleet.reject(shape) is None
    assert fleet.reject(asking(whole(), claims=("c",)), horizon=Horizon.LATER) is not None
    assert ids(fleet.place(asking(whole()), state=State.WAITING)) == ["g0"]
    assert fleet.reject(shape).code == "insufficient_devices"


def test_a_newcomer_waits_with_a_claim_that_waits():
    fleet, shape = Fleet(node("n", gpus(1)), claim("c", whole())), asking(claims=("c",))
    fleet.stop(fleet.place(asking(whole())))
    fleet.place(shape, state=State.WAITING)
    assert fleet.reject(shape).code == "insufficient_devices"
    assert fleet.reject(shape, horizon=Horizon.LATER) is None


def test_work_on_a_missing_device_closes_its_driver():
    fleet = Fleet(node("n", gpus(2)))
    fleet.record(reported_grants(fleet.cluster, "n", asking(whole()), named("gone")))
    for shape in (asking(whole()), asking(whole(name="a"), whole(name="b"))):
        assert fleet.reject(shape).code == "device_missing"
        assert fleet.rules.compiled(shape, Horizon.NOW).best(fleet.cluster) is None
        assert fleet.reject(shape, horizon=Horizon.EMPTY) is None


def test_a_report_without_devices_gets_the_free_ones_then_placeholders():
    fleet = Fleet(node("n", gpus(3)))
    fleet.place(asking(whole()))
    grants = reported_grants(fleet.cluster, "n", asking(whole(4)), ())
    assert [grant.device_id for grant in grants] == ["g1", "g2", "unknown-1", "unknown-2"]
    fleet.record(grants)
    assert fleet.audit().flags == [f"node n is overcommitted in {GPU}"]


@pytest.mark.parametrize(
    ("requests", "given", "charged"),
    [
        ([share(4, 100)], {}, (False, 4, 100, 250)),
        ([share(4, 100)], {"memory_bytes": 8 * GIB}, (False, 8, 100, 500)),
        ([share(4, 100)], {"exclusive": True}, (True, 16, 1000, 1000)),
        ([share(99, models=("other",))], {}, (False, 99, 0, 1000)),
        ([], {}, (True, 16, 1000, 1000)),
        ([], {"compute_milli": 300}, (False, 0, 300, 300)),
    ],
)
def test_reported_amounts_win_over_requested_ones(requests, given, charged):
    cluster = Fleet(node("n", gpus(2, unhealthy=True))).cluster
    own = reported_grants(cluster, "n", asking(*requests), named("g1", **given))
    held = reported_claim_grants(
        cluster, claim("c", *requests, node="n", devices=named("g1", **given))
    )
    for (grant,), owner in ((own, ""), (held, "c")):
        assert (grant.device_id, grant.claim) == ("g1", owner)
        amounts = (grant.memory_bytes // GIB, grant.compute_milli, grant.quota_milli)
        assert (grant.exclusive, *amounts) == charged
