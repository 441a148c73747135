"""Promises 1 to 5, against trying every set of victims on small random fleets."""

import itertools
import random
from collections import Counter
from functools import cache
from pathlib import Path

import pytest
from msgspec.structs import replace

from schedsvc.cli.trace_player import TracePlayer, TracePolicy
from schedsvc.codec.disruption import read_budget
from schedsvc.core.facts import definitions
from schedsvc.model.allocation import Assignment, Event, State
from schedsvc.model.base import DEFAULT
from schedsvc.model.rejection import Rejection
from schedsvc.placement import lifecycle
from schedsvc.placement.verify import place
from schedsvc.planning.preemption.victims import Drawdown
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc_client import GPU, disruption_budget, node, queue, task, workload
from schedsvc_tools.job_traces.trace import JobTrace, read_trace
from tests.planning.generate import seeds
from tests.planning.plugins import clearance, one_zone
from tests.planning.promises import Eviction, EvictionWatch, Fleet, charge, subsets
from tests.planning.support import World, names

QUEUEING = Path(__file__).parents[3] / "shared" / "queueing"
PLUGINS = {"built-in": (), "labels": (clearance,), "other nodes": (one_zone,)}


class Site:
    """A random fleet and tree of queues, and work for them."""

    def __init__(self, seed, plugins=(), movable=False):
        self.random = pick = random.Random(seed)
        self._numbers, self._plugins = itertools.count(), plugins
        machines = [
            node(
                f"n{index}",
                cpu=pick.choice([6, 8]),
                memory="16Gi",
                gpus=pick.choice([2, 3, 4]),
                gpu_memory="16000Mi",
                gpu_model=pick.choice(["H100", "H100", "A10"]),
                labels={"zone": pick.choice("ab"), "clearance": pick.choice("122")},
            )
            for index in range(pick.randint(2, 3))
        ]
        parents = pick.choice([{}, {}, {"a": "top", "b": "top"}, {"b": "a"}])
        names = ["a", "b", "c"][: pick.randint(2, 3)]
        self.queues = names
        queues = [
            self._queue(name, parents.get(name), movable)
            for name in sorted({*names, *parents.values()})
        ]
        self.world = World(machines, queues, plugins)

    def _queue(self, name, parent, movable):
        pick = self.random
        amounts = {
            GPU: pick.randint(1, 5),
            "cpu": pick.randint(2, 8),
            f"{GPU}:H100": pick.randint(1, 4),
        }
        keys = pick.choice([[], [GPU], [GPU], [GPU], ["cpu"], [GPU, "cpu"], [f"{GPU}:H100"]])
        return queue(
            name,
            parent=parent,
            quota={key: amounts[key] for key in keys},
            limit={GPU: pick.randint(3, 6)} if pick.random() < 0.15 else {},
            weight=pick.choice([0, 1, 1, 1, 2]),
            priority=pick.choice([0, 0, 0, 1]),
            movable=movable and pick.random() < 0.6,
        )

    def workload(self, size=None, scale=1, **terms):
        pick, name = self.random, f"w{next(self._numbers)}"
        spec = {"cpu": pick.randint(1, 2 * scale), "memory": f"{pick.randint(1, 3)}Gi"}
        spec["gpus"] = pick.choice([0, 0.5, 1, 1, 1, 2, scale])
        if spec["gpus"] and pick.random() < 0.3:
            spec["gpu_models"] = pick.choice(["H100", "A10"])
        spec["labels"] = {"app": pick.choice("xyz")}
        if clearance in self._plugins and pick.random() < 0.4:
            spec["labels"]["clearance"] = "2"
        if one_zone in self._plugins and pick.random() < 0.5:
            spec["labels"]["volume"] = pick.choice("uv")
        size = size or pick.choice([1, 1, 1, 2, 3])
        usual = {
            "queue": pick.choice(self.queues),
            "priority": pick.randint(0, 2),
            "min_tasks": pick.randint(1, size),
            "non_preemptible": pick.random() < 0.05,
            "critical": pick.random() < 0.05,
        }
        return workload(name, [task(f"{name}-{i}", **spec) for i in range(size)], **usual | terms)

    def fill(self, most):
        """Mostly with the work of queues that are not the first."""
        world, pick = self.world, self.random
        for _ in range(16):
            work = self.workload(queue=pick.choice([*self.queues, *self.queues[1:] * 2]))
            if len(world.cluster.allocations) + len(work.tasks) <= most:
                world.report(world.schedule(work).placed, Event.RUNNING)
                world.now_ms += pick.randint(1, 100) * 1000
        if pick.random() < 0.25:
            budget = read_budget(disruption_budget("few", {"app": "x"}, max_unavailable=1))
            world.write(lambda draft: definitions.put_all(draft, [budget], DEFAULT))
        return self


def placements(world, spec, victims):
    """Every way to put the tasks on nodes once these victims have gone."""
    draft = Draft(world.cluster, world.now_ms)
    for victim in victims:
        lifecycle.stop(draft, victim, evict=True)

    def ways(draft, tasks, nodes):
        if not tasks:
            yield []
        for at, name in enumerate(nodes if tasks else ()):
            trial, wanted = draft.trial(), Assignment(tasks[0], name, (), spec.name, spec.terms)
            result = place(trial, world.rules, wanted, DEFAULT, "nomination")
            if not isinstance(result, Rejection):
                yield from ([result, *rest] for rest in ways(trial, tasks[1:], nodes[at:]))

    return ways(draft, spec.tasks, sorted(draft.cluster.nodes))


def allowed_evictions(world, fleet, spec):
    """All that the promises allow and that have no victim to spare."""

    @cache
    def ways(victims):
        return list(placements(world, spec, victims))

    running = sorted((e for e in fleet.running if not e.terms.non_preemptible), key=lambda e: e.id)
    enough = {}
    for victims in subsets(running):
        ids = {each.id for each in victims}
        if fleet.losses(victims) is None or any(
            None in nodes for s, nodes in enough.items() if s < ids
        ):
            continue
        enough[frozenset(ids)] = found = set()
        for members in ways(tuple(victims)):
            nodes = tuple(each.node for each in members)
            if not any(nodes in others for smaller, others in enough.items() if smaller < ids):
                found.add(nodes)
                eviction = Eviction(fleet, members, victims)
                if not eviction.breach():
                    found.add(None)  # No larger set is worth a look.
                    yield eviction


def standing(eviction):
    """Of the queue that is least over its share. Its own comes last."""
    fleet, own = eviction.fleet, eviction.terms.queue
    return max(
        (True, 0) if queue == own else (False, -eviction.saturation(fleet.sides(own, queue)[1]))
        for queue in {each.terms.queue for each in eviction.victims}
    )


def seniorities(eviction):
    """By queue: the highest priority that is taken, and whether a minimum has it."""
    highest = {}
    for members, of_minimum in eviction.fleet.losses(eviction.victims):
        terms = members[0].terms
        highest[terms.queue] = max(highest.get(terms.queue, ()), (terms.priority, of_minimum))
    return highest


def stopped(eviction):
    total = charge(*eviction.victims)
    return total[GPU], total["cpu"], total["memory"]


def work_lost(eviction, now_ms):
    sizes = ((charge(each)[GPU] or charge(each)["cpu"], each) for each in eviction.victims)
    return sum(size * (now_ms - each.start_ms) for size, each in sizes), len(eviction.victims)


def why_better(other, chosen, now_ms):
    """The criterion of promise 4 by which another eviction beats the chosen one, if any does."""
    if other.crosses_quota != chosen.crosses_quota:
        return chosen.crosses_quota and "it crosses no quota"
    if other.terms.critical or other.needs_credit > chosen.needs_credit:
        return None
    if other.drains_a_share > chosen.drains_a_share and stopped(other) >= stopped(chosen):
        return None  # The chosen one spreads its victims over the queues that are over.
    if standing(other) != standing(chosen):
        return standing(other) < standing(chosen) and not chosen.needs_credit and "its queue"
    theirs, ours = seniorities(other), seniorities(chosen)
    if theirs != ours:  # Priorities compare only within a queue.
        return len(theirs | ours) == 1 and max(theirs.values()) < max(ours.values()) and "priority"
    if stopped(other) != stopped(chosen):
        return stopped(other) < stopped(chosen) and "capacity"
    losses = [loss for each in (other, chosen) for loss in each.fleet.losses(each.victims)]
    grades = {(e.members[0].terms.queue, e.members[0].terms.priority, e.of_minimum) for e in losses}
    return len(grades) == 1 and work_lost(other, now_ms) < work_lost(chosen, now_ms) and "work lost"


def check_one_request(site, size, seen):
    world = site.world
    request = site.workload(
        size,
        scale=3 if size == 1 else 2,
        min_tasks=size,
        queue=site.random.choice(["a", *site.queues]),
    )
    (spec,) = world.specs(request)
    outcome, _ = world.simulate(request)
    if outcome.placed and not outcome.evicted:
        return
    fleet = Fleet(world.cluster, [(spec.terms.queue, each.shape) for each in spec.tasks])
    allowed = list(allowed_evictions(world, fleet, spec))
    if not outcome.placed:
        assert not allowed, f"it waits, though {names(allowed[0].victims)} could go"
        seen[outcome.unplaced[0].preemption and outcome.unplaced[0].preemption.code] += 1
        return
    victims = [world.cluster.allocations[each.id] for each in outcome.evicted]
    chosen = Eviction(fleet, outcome.placed, victims)
    assert chosen.breach() is None
    for other in allowed:
        why = why_better(other, chosen, world.now_ms)
        assert not why, f"{names(other.victims)} is better than {names(victims)}: {why}"
    seen.update(each.message.split()[0] for each in outcome.evicted[:1])
    seen["crossed"] += chosen.crosses_quota
    seen["had a choice"] += len(allowed) > 1


@pytest.mark.parametrize("rules", PLUGINS)
def test_work_gets_the_least_harmful_victims_that_the_promises_allow(rules):
    seen = Counter()
    for seed in seeds(9):
        site = Site(f"{rules} {seed}", PLUGINS[rules]).fill(7)
        for request, size in enumerate([1, 1, 1, 2, 2, 3]):
            try:
                check_one_request(site, size, seen)
            except AssertionError as error:
                raise AssertionError(f"seed {seed}, request {request}") from error
    assert min(seen["reclaimed"], seen["preempted"], seen["had a choice"]) >= 2, seen


def play_to_rest(site, work):
    """As a manager that obeys at once, and enqueues every victim again. Returns the watch."""
    world, watch = site.world, EvictionWatch(site.world.cluster)
    world.watchers.append(watch)
    for each in work:
        world.enqueue(each)
        world.settle()
    for rounds in itertools.count():
        world.advance(60_000)
        world.report(world.allocations(State.ASSIGNED), Event.RUNNING)
        if not (stopping := world.allocations(State.STOPPING)):
            break
        assert rounds < 15, "the evictions do not stop"
        world.report(stopping)
        world.enqueue(work)
    assert not world.allocations(State.WAITING)
    return watch


@pytest.mark.parametrize("rules", PLUGINS)
def test_under_fixed_demand_evictions_keep_the_promises_and_stop(rules):
    judged = Counter()
    for seed in seeds(5):
        site = Site(f"{rules} {seed}", PLUGINS[rules], movable=seed % 3 == 0)
        try:
            watch = play_to_rest(site, [site.workload() for _ in range(12)])
            assert watch.breaches == []
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
        site.world.audit()
        judged += watch.judged
    assert min(judged["reclaimed"], judged["preempted"]) >= 2, judged


@pytest.mark.parametrize("rule", ["stops_at_the_line", "is_over_until_the_last"])
def test_the_brute_force_notices_a_rule_that_is_dropped(monkeypatch, rule):
    monkeypatch.setattr(Drawdown, rule, lambda *_: True)
    with pytest.raises(AssertionError):  # noqa: PT012
        for seed in range(200):
            site = Site(seed).fill(7)
            for size in (1, 1, 2):
                check_one_request(site, size, Counter())


@pytest.mark.skipif(not QUEUEING.is_dir(), reason="the traces are not in ../shared/queueing")
def test_a_real_trace_in_one_pool_breaks_no_promise():
    """Its first jobs, on so few nodes that the queues have to reclaim."""
    watch = EvictionWatch(Cluster())

    class WatchedPlayer(TracePlayer):
        def _watch(self, commit):
            watch(commit.cluster, commit.changes)
            return super()._watch(commit)

    trace = read_trace(QUEUEING / "helios-venus-sept.csv", len(seeds(200)), pooled=True)
    jobs = [job for job in trace.jobs if job.gpus <= 16]
    fleet = replace(trace.fleet, nodes_by_queue={job.queue: 1 for job in jobs})
    WatchedPlayer(JobTrace(fleet, jobs, pooled=True), TracePolicy()).play()
    assert watch.breaches == []
    assert watch.judged["reclaimed"]
