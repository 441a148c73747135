"""Disruption budgets: their contract, their counts, and what they stop."""

import random
from functools import partial

import pytest

from schedsvc.codec.disruption import read_budget
from schedsvc.core.facts import definitions
from schedsvc.core.facts.reports import apply_reports
from schedsvc.core.plan_applier import apply_plan
from schedsvc.model.allocation import Event, Report, State
from schedsvc.model.base import DEFAULT
from schedsvc.model.disruption import DisruptionBudget
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.model.plan import Group, Plan, Stop
from schedsvc.placement.disruption import refusal
from schedsvc.state.draft import Draft
from schedsvc.v1.cluster_service_pb2 import KIND_DISRUPTION_BUDGET
from schedsvc.v1.common_pb2 import NamespacedName, Requirement, Selector
from schedsvc.v1.disruption_pb2 import DisruptionBudget as Message
from schedsvc.v1.scheduler_service_pb2 import Definitions
from schedsvc_client import (
    disruption_budget,
    evict,
    group,
    node,
    report,
    stop,
    task,
)
from tests.planning.support import World, gang, lone, several

WEB = {"app": "web"}
ALWAYS = Message.UNAVAILABLE_POLICY_ALWAYS
IF_ANY = Message.UNAVAILABLE_POLICY_IF_ANY_AVAILABLE


def put(world, *budgets):
    records = [read_budget(each) for each in budgets]
    world.write(lambda draft: definitions.put_all(draft, records, DEFAULT))


def tell(world, allocation, healthy):
    reports = [Report(allocation.id, Event.RUNNING, healthy=healthy)]
    world.write(lambda draft: apply_reports(draft, reports, DEFAULT))


def serving(healths):
    """A task of web for each: its reported health, or "assigned" if it is not said to run."""
    world = World([node("n", cpu=100)])
    placed = world.schedule(several("web", len(healths), cpu=1, labels=WEB)).placed
    for allocation, healthy in zip(placed, healths, strict=True):
        if healthy != "assigned":
            tell(world, allocation, healthy)
    return world


def evicted_one_by_one(world):
    groups = tuple(Group((Stop(each.id, evict=True),)) for each in world.allocations())
    world.write(lambda draft: apply_plan(draft, world.rules, Plan(groups), DEFAULT))
    return "".join("x" if each.state is State.STOPPING else "." for each in world.allocations())


@pytest.mark.parametrize(
    ("healths", "fields", "taken"),
    [
        ([True] * 4, {"min_available": 3}, "x..."),
        ([None] * 4, {"max_unavailable": 2}, "xx.."),
        ([True] * 3, {"min_available": "50%"}, "x.."),
        ([True] * 3, {"max_unavailable": "50%"}, "xx."),
        ([True] * 3, {"max_unavailable": 2, "expected_count": 4}, "x.."),
        ([True] * 2, {"max_unavailable": 1, "expected_count": 0}, ".."),
        ([True] * 3, {"min_available": 3, "available_elsewhere": 2}, "xx."),
        ([True, True, False], {"max_unavailable": 1}, "..x"),
        ([True, "assigned"], {"min_available": 1}, ".x"),
        ([True, False, "assigned"], {"min_available": 2}, "..."),
        ([True, False], {"min_available": 2, "unavailable_policy": ALWAYS}, ".x"),
        ([False], {"min_available": 0}, "x"),
        ([False], {"min_available": 0, "unavailable_policy": IF_ANY}, "."),
        ([True, None, "assigned"], {"min_available": 2, "require_healthy": True}, ".xx"),
        ([True] * 2, {"min_available": 2, "namespace": "other"}, "xx"),
    ],
)
def test_how_many_may_go(healths, fields, taken):
    world = serving(healths)
    put(world, disruption_budget("b", WEB, **fields))
    assert evicted_one_by_one(world) == taken
    world.audit()


def test_every_budget_of_a_task_must_agree_and_an_exclusive_one_never_does():
    world = serving([True] * 3)
    put(world, disruption_budget("lax", min_available=0), disruption_budget("b", min_available=2))
    assert refusal(world.cluster, world.allocations()[:1]) is None
    assert refusal(world.cluster, world.allocations()[:2]).subject == "default/b"
    put(world, disruption_budget("lax", min_available=0, exclusive=True))
    assert refusal(world.cluster, world.allocations()[:1]).code == "disruption_budgets_overlap"


def test_a_task_that_waits_for_a_place_counts_as_down():
    world = serving([True] * 2)
    world.enqueue(lone("too-large", cpu=1000, labels=WEB))
    put(world, disruption_budget("b", WEB, max_unavailable=1))
    assert evicted_one_by_one(world) == ".."


def test_what_is_left_of_a_gang_is_evicted_only_when_all_of_it_may_go():
    world = World([node("n", cpu=3)])
    world.enqueue(gang("g", 3, {"cpu": 1, "labels": WEB}))
    world.settle()
    world.report(world.allocations(), Event.RUNNING)
    put(world, disruption_budget("b", WEB, min_available=1))
    world.report(world.allocations()[:1], Event.FAILED)
    world.advance(100_000)
    spared = world.allocations(State.RUNNING)
    assert ["disruption budget default/b" in each.message for each in spared] == [True, True]
    put(world, disruption_budget("b", WEB, min_available=0))
    world.advance(10_000)
    assert len(world.allocations(State.STOPPING)) == 2


def test_enqueued_work_preempts_once_the_budget_allows_it():
    world = serving([True, False])
    put(world, disruption_budget("b", WEB, min_available=2))
    world.enqueue(lone("high", priority=1, cpu=99))
    world.settle()
    assert world.cluster.workloads["high"].preemption.subject == "default/b"
    put(world, disruption_budget("b", WEB, min_available=2, available_elsewhere=1))
    tell(world, world.allocations()[1], True)
    world.settle()
    assert len(world.allocations(State.STOPPING)) == 1


@pytest.mark.parametrize("seed", range(5))
def test_the_counts_follow_any_change(seed):
    rng, world = random.Random(seed), World([node("n", cpu=12)])
    tests = [
        Requirement(key="app", operator=Requirement.OPERATOR_IN, values=["a", "b"]),
        Requirement(key="tier", operator=Requirement.OPERATOR_NOT_IN, values=["a"]),
        Requirement(key="tier", operator=Requirement.OPERATOR_EXISTS),
    ]
    for step in range(80):
        labels = {key: rng.choice("abc") for key in ("app", "tier") if rng.random() < 0.8}
        namespace, name, live = rng.choice("xy"), rng.choice("pq"), world.allocations()
        match rng.randrange(6):
            case 0 | 1:
                world.enqueue(lone(f"t{step}", cpu=1, labels=labels, namespace=namespace))
            case 2:
                selector = Selector(requirements=rng.sample(tests, rng.randrange(3)))
                put(
                    world,
                    Message(namespace=namespace, name=name, selector=selector, min_available=1),
                )
            case 3:
                world.write(partial(Draft.remove, record=DisruptionBudget(namespace, name)))
            case 4 if live:
                tell(world, rng.choice(live), rng.choice([True, False, None]))
            case 5 if live:
                world.report([rng.choice(live)], rng.choice([Event.EXITED, Event.STOPPING]))
        if rng.random() < 0.5:
            world.settle()
        world.audit()


def test_budgets_over_the_wire(client):
    client.register_nodes([node("n", cpu=4), node("spare", cpu=4, cordoned=True)])
    placed = client.schedule([task(f"web{n}", cpu=1, labels=WEB) for n in range(3)]).placements
    client.report_allocations([report(each, "running") for each in placed])
    budget = disruption_budget("web", WEB, max_unavailable="10%")

    supposed = Definitions(disruption_budgets=[budget])
    drained = client.simulate(drain_nodes="n", nodes=node("new", cpu=4), supposed=supposed)
    assert len(drained.evictions) == 1
    assert {each.reason.cause.subject for each in drained.unplaced} == {"default/web"}

    client.put_disruption_budgets(budget)
    [status] = client.list_disruption_budgets()
    counts = (status.expected_count, status.available_count, status.required_count)
    assert (counts, status.allowed_count, status.budget.max_unavailable_percent) == (
        (3, 3, 2),
        1,
        10,
    )
    with client.watch(kinds=[KIND_DISRUPTION_BUDGET], initial_state=True) as watch:
        assert next(iter(watch)).events[0].disruption_budget == status.budget

    [refused] = client.submit_plan([group(*map(evict, placed[:2]))]).rejected
    assert refused.rejection.message == (
        "disruption budget default/web allows no more evictions: "
        "2 of 3 tasks are available, 2 must stay, and 1 would go"
    )
    assert client.list_disruption_budgets()[0].allowed_count == 1
    assert not client.submit_plan([group(*map(stop, placed))]).rejected  # The owner's own stops.

    client.remove_disruption_budgets(NamespacedName(name="web"))
    assert client.list_disruption_budgets() == []


def test_sync_replaces_budgets(client):
    client.put_disruption_budgets(disruption_budget("old", min_available=1))
    [difference] = client.sync(
        disruption_budgets=disruption_budget("new", min_available=1)
    ).differences
    assert (difference.added, difference.removed) == (["default/new"], ["default/old"])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({}, "bound"),
        ({"min_available": -1}, "min_available"),
        ({"max_unavailable_percent": 101}, "max_unavailable_percent"),
        ({"min_available": 1, "expected_count": -1}, "expected_count"),
        ({"min_available": 1, "unavailable_policy": 9}, "unavailable_policy"),
    ],
)
def test_a_bad_budget_is_refused_by_field(fields, named):
    with pytest.raises(InvalidArgumentError, match=named):
        read_budget(Message(name="b", **fields))
