"""The victims that the search picks, against trying every set of them, within one queue.

Here work has claims, ports, affinity and spread. test_promises.py has the rules between queues.
"""

import itertools
from collections import Counter
from functools import partial

import pytest

from schedsvc.core.plan_applier import apply_plan
from schedsvc.model.allocation import Assignment, Event, State
from schedsvc.model.base import DEFAULT, finish
from schedsvc.model.rejection import Rejection
from schedsvc.placement import lifecycle
from schedsvc.placement.verify import place
from schedsvc.state.draft import Draft
from schedsvc_client import GPU, queue
from tests.planning.generate import Generator, seeds
from tests.planning.promises import Fleet, charge


def price(world, victims):
    """The highest priority, whether a minimum has it, and then the capacity that is stopped."""
    losses = Fleet(world.cluster).losses([world.cluster.allocations[each.id] for each in victims])
    grades = [(members[0].terms.priority, of_minimum) for members, of_minimum in losses or ()]
    total = charge(*victims)
    capacity = () if world.cluster.claim_users else (total[GPU], total["cpu"], total["memory"])
    return max(grades, default=()), capacity


def leaves_gangs_whole(world, victims):
    left = Counter(each.workload for each in world.allocations() if each.state < State.STOPPING)
    left.subtract(each.workload for each in victims)
    return all(not 0 < left[each.workload] < each.terms.min_tasks for each in victims)


def fits_without(world, spec, victims):
    draft = Draft(world.cluster, world.now_ms)
    for victim in victims:
        lifecycle.stop(draft, victim, evict=True)

    def fits(draft, tasks):
        for name in sorted(draft.cluster.nodes) if tasks else ():
            trial, wanted = draft.trial(), Assignment(tasks[0], name, (), spec.name, spec.terms)
            result = place(trial, world.rules, wanted, DEFAULT, "promise")
            if not isinstance(result, Rejection) and fits(trial, tasks[1:]):
                return True
        return not tasks

    return fits(draft, spec.tasks)


def best_price(world, spec):
    allowed = [
        each
        for each in world.allocations(State.ASSIGNED, State.RUNNING)
        if each.terms.priority < spec.terms.priority and not each.terms.non_preemptible
    ]
    sets = (s for n in range(len(allowed) + 1) for s in itertools.combinations(allowed, n))
    for victims in sorted(sets, key=partial(price, world)):
        if leaves_gangs_whole(world, victims) and fits_without(world, spec, victims):
            return price(world, victims)
    return None


def compare(generator, claimant):
    """Returns how many were evicted."""
    world = generator.world
    (spec,) = world.specs(claimant)
    outcome, plan = world.simulate(claimant)
    if outcome.placed and outcome.placed[0].state is State.ASSIGNED and not outcome.evicted:
        return 0
    assert (price(world, outcome.evicted) if outcome.placed else None) == best_price(world, spec)
    assert leaves_gangs_whole(world, outcome.evicted)
    placed, refused = finish(apply_plan(Draft(world.cluster, 0), world.rules, plan, DEFAULT))
    assert not refused
    assert [each.node for each in placed] == [each.node for each in outcome.placed]
    return len(outcome.evicted)


def without_affinity(claimant):
    """Evicting every neighbour lets a task start a new group, which no search should aim at."""
    for each in claimant.tasks:
        if each.spec.affinity and each.spec.affinity[0].selector.labels == each.spec.labels:
            each.spec.ClearField("affinity")
    return claimant


@pytest.mark.parametrize("limit", [None, {"cpu": 8}])
def test_the_victims_for_one_task_are_the_brute_force_optimum(limit):
    counts = Counter()
    for seed in seeds(30):
        generator = Generator(seed, [queue("default", limit=limit)] if limit else ())
        world = generator.fill()
        if seed % 4 == 0:
            world.report(world.allocations()[:1], Event.STOPPING)
        for _ in range(3):
            priority = 4
            claimant = generator.workload(1, 3, priority=priority, non_preemptible=False)
            try:
                counts[compare(generator, without_affinity(claimant))] += 1
            except AssertionError as error:
                raise AssertionError(f"seed {seed}") from error
    assert all(counts[victims] >= 2 for victims in (1, 2, 3)), counts


@pytest.mark.parametrize("alike", [True, False])
def test_the_victims_for_a_small_gang_are_the_brute_force_optimum(alike):
    counts = Counter()
    for seed in seeds(20):
        generator = Generator(seed, node_count=3)
        generator.fill(8)
        size = generator.random.randint(2, 3)
        claimant = generator.workload(size, 2, alike, priority=4, min_tasks=size)
        for each in claimant.tasks:
            # With these the answer depends on the members' order, or on the cards that they take.
            each.spec.ClearField("affinity")
            each.spec.ClearField("spread")
            if not alike and each.spec.devices:
                each.spec.devices[0].ClearField("share")
        try:
            counts[compare(generator, claimant)] += 1
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
    assert sum(n for victims, n in counts.items() if victims > 1) >= 5, counts
