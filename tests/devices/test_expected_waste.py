"""The expected-waste policy."""

import math
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from schedsvc.model.base import finish
from schedsvc.model.device import Claim, DeviceList, DeviceRequest, Share
from schedsvc.model.task import Task
from schedsvc.model.workload import PendingTask, Workload, WorkloadSpec
from schedsvc.placement.scorers.waste import arrivals, tables
from schedsvc.placement.scorers.waste.arrivals import note_arrivals
from schedsvc.planning.schedule import schedule
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon
from schedsvc_client import node as node_message
from schedsvc_client import place, task
from tests.devices.support import GIB, GPU, Fleet, asking, gpus, ids, node, share, whole


def needing(*requests, cpu=1000, **fields):
    return asking(*requests, resources=(("cpu", cpu),), **fields)


def run(fleet, *shapes):
    """The allocations of those that were placed."""
    first = fleet.draft.next_id()
    work = [WorkloadSpec("", (Task(f"{first}/{n}", shape),)) for n, shape in enumerate(shapes)]
    return finish(schedule(fleet.draft, fleet.rules, work, "default")).placed


def choices(fleet, shape):
    """The node that the default policy picks, and the one that binpack does."""
    both = (shape, replace(shape, node_policy="binpack"))
    return [fleet.rules.compiled(each, Horizon.NOW).best(fleet.cluster).name for each in both]


def test_a_share_goes_where_it_leaves_a_gap_that_others_can_fill():
    fleet = Fleet(node("n", gpus(2)))
    fleet.place(asking(share(0, 500)))
    fleet.place(asking(share(0, 300), device_policy="spread"))
    note_arrivals(fleet.draft, [asking(share(0, 500))] * 40 + [asking(share(0, 350))] * 40)
    assert ids(fleet.place(asking(share(0, 350)))) == ["g1"]


def test_a_task_without_gpus_does_not_strand_them():
    fleet = Fleet(node("lean", gpus(4), cpu=32_000), node("rich", gpus(4), cpu=96_000))
    assert choices(fleet, needing(cpu=24_000)) == ["lean", "lean"]
    note_arrivals(fleet.draft, [needing(whole(), cpu=8000)] * 10)
    assert choices(fleet, needing(cpu=24_000)) == ["rich", "lean"]


def test_a_scarce_model_is_kept_for_the_tasks_that_need_it():
    fleet = Fleet(node("a", gpus(2, model="rare"), cpu=9000), node("b", gpus(8), cpu=9000))
    note_arrivals(fleet.draft, [needing(whole(models=("rare",)))] * 10)
    assert choices(fleet, needing(whole())) == ["b", "a"]


def test_the_only_node_that_suits_large_tasks_is_kept_for_them():
    fleet = Fleet(node("a", gpus(8), cpu=64_000), node("b", gpus(9), cpu=40_000))
    note_arrivals(fleet.draft, [needing(whole(8), cpu=48_000), *[needing(whole())] * 30])
    assert choices(fleet, needing(whole())) == ["b", "a"]


def some_node(rng, name):
    devices = gpus(
        rng.choice([0, 1, 2, 8, 40]),
        model=rng.choice("AB"),
        memory_bytes=rng.choice([0, 16, 80]) * GIB,
        compute_milli=rng.choice([1000, 1000, 3000, 0]),
        share_slots=rng.choice([None, 2]),
    )
    devices = [replace(each, unhealthy=rng.random() < 0.1) for each in devices]
    built = node(name, devices, cpu=rng.choice([8000, 96_000, 2**53]), memory=64 * GIB)
    extra = (DeviceList("rdma", tuple(gpus(2))),) * rng.randint(0, 1)
    return replace(built, device_lists=built.device_lists + extra)


def some_shape(rng):
    shares = [
        None,
        None,
        Share(),
        Share(5 * GIB),
        Share(0, 250, 100),
        Share(0, 0, rng.randint(1, 1000)),
    ]
    requests = [
        DeviceRequest(
            str(at),
            rng.choice([GPU, GPU, GPU, "", "rdma"]),
            rng.choice([1, 1, 1, 2, 8, None]),
            rng.choice(shares),
            models=rng.choice([(), (), ("A",)]),
        )
        for at in range(rng.choice([0, 1, 1, 1, 2]))
    ]
    return needing(*requests, cpu=rng.choice([1, 1000, 7000, 2**40]))


@settings(max_examples=12)
@given(st.randoms(use_true_random=True))
def test_ratings_agree_in_both_forms_and_depend_on_the_ledger_alone(rng):
    fleet = Fleet(*(some_node(rng, f"n{at}") for at in range(6)))
    shapes = [some_shape(rng) for _ in range(6)]
    for _ in range(3):
        run(fleet, *rng.choices(shapes, k=6))
        fleet.draft.put(some_node(rng, f"n{rng.randrange(6)}"))
        cluster, reloaded = fleet.cluster, Fleet(*fleet.cluster.records())
        for shape in shapes:
            cycle = fleet.rules.compiled(shape, Horizon.NOW)
            ranking = cycle.ranking(cluster).tolist()
            assert ranking == [
                -math.inf if cycle.reject(cluster, state) else cycle.rate(cluster, state)
                for state in cluster.table().states
            ]
            assert all(rating == -math.inf or 0 <= rating <= 1 for rating in ranking)
            assert cycle.ranking(reloaded.cluster).tolist() == ranking
        for each in (fleet, reloaded):
            note_arrivals(each.draft, shapes * 2)
        outlooks = [
            {f.outlook for f in each.cluster.forecasts.values()} for each in (fleet, reloaded)
        ]
        assert outlooks[0] == outlooks[1]
    assert not fleet.audit().drift


@pytest.mark.parametrize(
    "fractions",
    [
        ((1, 48),),
        ((2, 40), (3, 9)),
        ((99, 50),),
        ((1, 1), (99, 16_000)),
        ((1, 16_000), (99, 1)),
        ((50, 30),),
    ],
)
def test_the_tables_are_finite_for_lopsided_mixes(fractions):
    assert np.all(np.abs(tables.waste_table(fractions)) < 8)
    assert tables.usable_table(fractions)[[0, 100]].tolist() == [0, tables.FINE]


def test_the_history_is_bounded_and_follows_a_change_of_workload():
    fleet = Fleet(node("n", gpus(1)))
    for count in range(1, 10):
        note_arrivals(fleet.draft, [asking(share(0, 10 * n, count)) for n in range(1, 90)])
        assert len(fleet.cluster.arrivals) <= arrivals.MAX_NEEDS
    note_arrivals(fleet.draft, [asking(DeviceRequest("0", "no such driver"))])
    for _ in range(8):
        note_arrivals(fleet.draft, [asking(share(0, 950))] * 5000)
    assert sum(each.count for each in fleet.cluster.arrivals.values()) <= arrivals.MAX_ARRIVALS
    assert set(fleet.cluster.forecasts) == {GPU}
    assert [size for size, _ in fleet.cluster.forecasts[GPU].outlook.mix.fractions] == [95]


def test_with_turnover_a_nearly_empty_node_is_left_to_empty():
    def choice(arrivals):
        fleet = Fleet(node("a", gpus(8), cpu=97_000), node("b", gpus(40), cpu=4_000_000))
        for name, count in (("a", 6), ("b", 1)):
            fleet.place(needing(whole(count), cpu=80_000), on=name)
        note_arrivals(fleet.draft, [needing(whole(2)), *[needing(whole(), cpu=8000)] * arrivals])
        turnover = fleet.cluster.forecasts[GPU].outlook.turnover
        return turnover, choices(fleet, needing(whole(), cpu=12_000))[0]

    assert choice(arrivals=6) == (False, "b")
    assert choice(arrivals=60) == (True, "a")


def test_scarcity_is_reviewed_as_enqueued_tasks_are_placed():
    fleet = Fleet(node("a", gpus(20, model="rare")), node("b", gpus(20)), Workload("w"))
    shapes = [asking(whole(models=("rare",)))] * 4 + [asking(whole())] * 16
    waiting = [fleet.draft.put(PendingTask(Task(str(n), s), "w")) for n, s in enumerate(shapes)]
    note_arrivals(fleet.draft, shapes)
    [(_, before)] = fleet.cluster.forecasts[GPU].outlook.prices
    for pending in waiting[:16]:
        fleet.draft.remove(pending)
        fleet.place(pending.task.shape, on="a")
    arrivals.note_progress(fleet.draft)
    assert fleet.cluster.forecasts[GPU].outlook.prices == (("rare", 1000),)
    assert before < 200


def test_a_dropped_trial_leaves_no_history_and_no_stale_rating():
    fleet = Fleet(node("lean", gpus(4), cpu=32_000), node("rich", gpus(4), cpu=96_000))
    kept, fleet.draft = fleet.draft, fleet.draft.trial()
    run(fleet, *[needing(whole(), cpu=8000, node_name="rich")] * 2)
    assert choices(fleet, needing(cpu=24_000))[0] == "rich"
    fleet.draft = kept
    assert not fleet.cluster.arrivals
    assert choices(fleet, needing(cpu=24_000))[0] == "lean"


def test_a_request_that_places_nothing_writes_nothing():
    fleet = Fleet(node("n", gpus(1)))
    fleet.draft = Draft(fleet.cluster, 0)
    assert not run(fleet, asking(whole(2)))
    assert not fleet.draft.changes


def test_it_packs_a_mixed_workload_tighter_than_binpack():
    def allocated(policy):
        rng = random.Random(0)
        fleet = Fleet(*(node(f"n{n}", gpus(4), cpu=24_000 * (1 + n % 3)) for n in range(40)))
        kinds = [
            (whole(), 12_000),
            (share(0, 650), 2000),
            (share(0, 350), 8000),
            (share(0, 470), 4000),
        ]
        shapes = [needing(request, cpu=cpu, node_policy=policy) for request, cpu in kinds]
        placed = run(fleet, *rng.choices(shapes, k=260))
        return sum(each.devices[0].quota_milli for each in placed)

    assert allocated("") > allocated("binpack") * 1.02


def test_submitted_plans_are_learnt_from_and_a_restart_forgets_nothing(server, client):
    client.register_nodes(
        [node_message("lean", cpu=32, gpus=4), node_message("rich", cpu=96, gpus=4)]
    )

    def best():
        with client.cycle(task("cpu-only", cpu=24)) as cycle:
            return cycle.best()

    assert best().node == "lean"
    client.submit_plan(place(task("t", cpu=8, gpus=1), "rich"))
    learnt = best()
    assert learnt.node == "rich"
    server.restart()
    assert best() == learnt


@pytest.mark.parametrize("request_", [whole(), share(0, 500)])
def test_a_fleet_that_has_lost_all_its_devices_can_still_be_rated(request_):
    fleet = Fleet(node("n", gpus(2), cpu=8000), Claim("default", "c", (whole(),)))
    note_arrivals(fleet.draft, [needing(share(0, 500)), needing(whole(2))])
    fleet.draft.put(node("n", [], cpu=8000))
    fleet = Fleet(*fleet.cluster.records())  # As after a restart, no cache recalls the devices.
    # With a claim, nodes are rated before their devices are checked.
    assert not run(fleet, needing(request_, claims=("c",)), needing(request_))
    assert run(fleet, needing())
