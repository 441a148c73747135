"""What holds of any history, on small random clusters."""

import itertools
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from msgspec.structs import asdict

from schedsvc.core.plan_applier import apply_plan
from schedsvc.core.simulation.suppositions import Suppositions
from schedsvc.model.allocation import Assignment, Event, State
from schedsvc.model.base import DEFAULT
from schedsvc.model.rejection import Rejection, Remedy
from schedsvc.placement.gangs import members_of
from schedsvc.placement.plugin import Check
from schedsvc.placement.verify import place
from schedsvc.planning.schedule import schedule
from schedsvc.planning.workloads import cancel
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon
from schedsvc.state.table import Classes
from schedsvc_client import GPU, node, queue
from tests.planning.generate import Generator, seeds
from tests.planning.support import HOUR_MS, World, gang, several
from tests.planning.test_optimum import fits_without, leaves_gangs_whole


class Fickle(Check):
    """A user's plugin that refuses one node, in trials only."""

    def reject(self, cluster, node):
        return Rejection("mine", "no", "no", remedy=Remedy.EVICTION) if node.name == "n0" else None


def fickle(shape, horizon):
    return Fickle() if horizon is Horizon.LATER else None


def some_queues(seed):
    return [
        [],
        [queue("a", quota={GPU: 1, "cpu": 4}), queue("b", weight=2), queue("c", weight=0)],
        [queue("a"), queue("b", parent="a", limit={"cpu": 6}), queue("c", movable=True)],
        [queue("a", quota={"cpu": 8}, movable=True), queue("b", quota={GPU: 2})],
    ][seed % 4]


def test_any_simulation_leaves_the_state_equal_and_its_plan_is_accepted():
    evictions = 0
    for seed in seeds(40):
        generator = Generator(seed, some_queues(seed), [fickle] * (seed % 3 == 0))
        world = generator.fill(12)
        before = asdict(world.cluster)
        work = [generator.workload(scale=2, alike=seed % 2) for _ in range(3)]
        outcome, plan = world.simulate(work, Suppositions(drained=["n0"] * (seed % 5 == 0)))
        assert asdict(world.cluster) == before, seed
        world.audit()
        assert {each.task.key for each in (*outcome.placed, *outcome.unplaced)} >= {
            f"default/{member.name}" for each in work for member in each.tasks
        }, seed
        _, refused = world.write(lambda draft: apply_plan(draft, world.rules, plan, DEFAULT))  # noqa: B023
        assert not refused, seed
        world.audit()
        evictions += len(outcome.evicted)
    assert evictions > 20


def test_no_victim_of_a_gang_is_needless_and_no_gang_is_left_broken():
    checked = 0
    for seed in seeds(40):
        generator = Generator(seed, node_count=4)
        world = generator.fill(20)
        claimant = generator.workload(3, 2, priority=4, min_tasks=3)
        (spec,) = world.specs(claimant)
        victims = world.simulate(claimant)[0].evicted
        victims = [world.cluster.allocations[each.id] for each in victims]
        assert leaves_gangs_whole(world, victims), seed
        for spared in victims:
            for rest in (
                [each for each in victims if each is not spared],
                [each for each in victims if each.workload != spared.workload],
            ):
                assert not (leaves_gangs_whole(world, rest) and fits_without(world, spec, rest)), (
                    seed
                )
            checked += 1
    assert checked > 30


def test_evictions_stop_when_demand_is_fixed():
    evictions = 0
    # In 135 a claim's charge passes from queue to queue. In 667 a borrower would win room only
    # for work of a higher priority to take it.
    for seed in (*seeds(40), 135, 667):
        generator = Generator(seed, some_queues(seed))
        world, work = generator.world, [generator.workload() for _ in range(14)]
        for each in work:
            world.enqueue(each)
            world.settle()
        for rounds in itertools.count():
            world.settle(HOUR_MS // 60)
            if not (stopping := world.allocations(State.STOPPING)):
                break
            assert rounds < 15, seed
            evictions += len(stopping)
            world.report(stopping)
            world.enqueue(work)
        world.audit()
        assert not world.allocations(State.WAITING), seed
    assert evictions > 20


def fits_now(world, workload):
    cluster = world.cluster
    tasks = [each.task for _, each in sorted(cluster.pending_by_workload[workload.name].items())]
    live = members_of(cluster, workload.name, DEFAULT)
    needed = max(workload.terms.min_tasks - len(live) - workload.finished, 1)

    def fits(draft, tasks):
        for name in sorted(cluster.nodes) if tasks else ():
            trial, wanted = (
                draft.trial(),
                Assignment(tasks[0], name, (), workload.name, workload.terms),
            )
            placed = place(trial, world.rules, wanted, DEFAULT)
            if not isinstance(placed, Rejection) and fits(trial, tasks[1:]):
                return True
        return not tasks

    return needed <= len(tasks) and fits(Draft(cluster, world.now_ms), tasks[:needed])


def disturb(generator):
    world, pick = generator.world, generator.random
    some = pick.sample(world.allocations(), min(len(world.allocations()), 1))
    doomed = pick.sample(sorted(world.cluster.workloads), min(len(world.cluster.workloads), 1))
    machine = node(f"extra{pick.randrange(2)}", cpu=pick.randint(1, 4), memory="8Gi", gpus=1)
    pick.choice(
        [
            *[lambda: world.enqueue(generator.workload(scale=2))] * 5,
            lambda: world.schedule(generator.workload(), preempt=True),
            lambda: world.report(some, pick.choice([Event.EXITED, Event.FAILED, Event.DECLINED])),
            lambda: world.report(world.allocations(State.STOPPING)),
            lambda: world.report(world.allocations(State.STOPPING)[:1], Event.EVICTION_REFUSED),
            lambda: world.write(lambda draft: cancel(draft, DEFAULT, doomed)),
            lambda: machine.name in world.cluster.nodes or world.register([machine]),
            world.restart,
        ]
    )()


def test_nothing_that_fits_stays_pending_without_a_named_cause():
    checked = 0
    for seed in seeds(12):
        generator = Generator(seed, some_queues(seed))
        world = generator.world
        for step in range(40):
            disturb(generator)
            world.now_ms += 2000
            world.settle()
            for name in world.cluster.pending_by_workload:
                workload = world.cluster.workloads[name]
                assert workload.reason is not None, (seed, step)
                if workload.reason.code not in ("backing_off", "gang_waiting"):
                    assert not fits_now(world, workload), (seed, step, name)
                    checked += 1
        world.audit()
    assert checked > 500


def history(seed):
    generator = Generator(seed, some_queues(seed))
    for _ in range(60):
        disturb(generator)
        generator.world.settle(5000)
    return sorted(map(repr, generator.world.cluster.records()))


def test_no_decision_depends_on_the_history_of_a_table(monkeypatch):
    """A warm table numbers its classes in the order in which it happened to meet them."""
    expected, build = [history(seed) for seed in range(3)], Classes.build

    def build_backwards(view, table):
        build(view, SimpleNamespace(states=table.states[::-1]))
        view.values = view.values[::-1].copy()

    monkeypatch.setattr(Classes, "build", build_backwards)
    assert [history(seed) for seed in range(3)] == expected


def test_no_decision_depends_on_the_order_of_a_map():
    code = "from tests.planning.test_properties"
    code += " import history; print([history(seed) for seed in range(4)])"
    environment = {"PYTHONHASHSEED": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    elsewhere = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert elsewhere.strip() == str([history(seed) for seed in range(4)])


def test_a_search_pauses_at_least_once_for_each_victim():
    world = World([node(f"n{index}", gpus=8) for index in range(10)])
    world.schedule(several("low", 80, gpus=1))
    draft, specs = (
        Draft(world.cluster, world.now_ms),
        world.specs(gang("g", 5, {"gpus": 8}, priority=1)),
    )
    steps = schedule(draft, world.rules, specs, DEFAULT, preempt=True)
    assert sum(1 for _ in steps) > len(draft.cluster.stopping) == 40
