"""A run of simple tasks leaves what placing each of them in turn leaves."""

from collections import Counter

import pytest

from schedsvc.model.allocation import Assignment, State
from schedsvc.model.base import DEFAULT, finish
from schedsvc.model.plan import Group, Stop
from schedsvc.placement import groups
from schedsvc.placement.rules import Rules
from schedsvc.placement.task_run import TaskRun
from schedsvc.planning.schedule import schedule
from schedsvc.plugins import Check, Rejection
from schedsvc.state.audit import audit
from schedsvc.state.draft import Draft
from schedsvc.v1.common_pb2 import Selector
from schedsvc.v1.task_pb2 import AffinityTerm, SpreadConstraint
from schedsvc_client import GPU, node, queue, task, workload
from tests.planning.generate import Generator, seeds
from tests.planning.plugins import clearance, one_zone
from tests.planning.support import World, several
from tests.state.test_bulk_load import content

QUEUES = [
    queue("top"),
    queue("open", parent="top", max_runtime_ms=9000),
    queue("capped", limit={"cpu": 3}),
    queue("short", order="shortest"),
]


def lone_tasks(generator, count):
    pick = generator.random
    for index in range(count):
        spec = generator.spec() if pick.random() < 0.25 else {"cpu": pick.choice(["100m", "300m"])}
        if pick.random() < 0.1:
            spec["labels"] = {pick.choice(["clearance", "volume", "app"]): pick.choice("01")}
        name = pick.choice([f"t{index}"] * 8 + ["twin", f"web.main[{index}]"])
        yield workload(
            pick.choice(["", "", f"w{index}", f"new{index}", "shared"]),
            task(name, **spec),
            queue=pick.choice(["", "", "open", "open", "open", "capped", "short", "missing"]),
            user=pick.choice(["", "ada"]),
            non_preemptible=pick.random() < 0.1,
        )


def both_ways(monkeypatch, world, act):
    """Does `act` on a draft with runs and without. Returns the draft and what the runs placed."""

    def play(add):
        with monkeypatch.context() as patch:
            patch.setattr(TaskRun, "_add", add or (lambda *_: None))
            if add is None:
                patch.setattr(groups, "_is_routine", lambda *_: False)
            draft = Draft(world.cluster, world.now_ms)
            result = finish(act(draft))
        assert finish(audit(draft.cluster)).drift == []
        return draft, result

    in_runs, add = [], TaskRun._add
    fast, fast_result = play(lambda *given: in_runs.append(add(*given)) or in_runs[-1])
    plain, plain_result = play(None)
    assert (fast_result, fast.changes) == (plain_result, plain.changes)
    assert content(fast.cluster) == content(plain.cluster)
    return fast, list(filter(None, in_runs))


@pytest.mark.parametrize("seed", seeds(40))
def test_runs_change_no_decision_and_no_index(seed, monkeypatch):
    generator = Generator(seed, QUEUES, [clearance, one_zone], node_count=6)
    world = generator.fill()
    specs = world.specs(list(lone_tasks(generator, 60)))
    rules = Rules([clearance, one_zone], default_policy=["spread", "expected-waste"][seed % 2])
    assert both_ways(monkeypatch, world, lambda draft: schedule(draft, rules, specs, DEFAULT))[1]


def uneven_fleet(pick):
    """Some nodes lack a zone, and GPUs are of two models."""
    return [
        node(
            f"n{index:02}",
            cpu=pick.choice([8, 12]),
            gpus=pick.choice([0, 2, 4]),
            gpu_model=pick.choice(["A10", "H100"]),
            gpu_memory="16Gi",
            labels={"host": f"n{index}", "pool": pick.choice("pq")}
            | ({"zone": pick.choice("abc")} if pick.random() < 0.9 else {}),
        )
        for index in range(14)
    ]


def demanding_spec(pick):
    spec = {"cpu": pick.choice(["250m", "500m", 1]), "labels": {"app": pick.choice("xy")}}
    if pick.random() < 0.4:
        spec["gpus"] = pick.choice([0.2, 0.25, 0.5, 1])
    if pick.random() < 0.2:
        spec["node_selector"] = {"pool": "p"}
    for _ in range(pick.choice([0, 1, 1, 2])):
        key, near = pick.choice(["host", "zone"]), Selector(labels={"app": pick.choice("xy")})
        if pick.random() < (0.3 if key == "host" else 0.05):
            spec["anti_affinity"] = [AffinityTerm(topology_key=key, selector=near)]
        else:
            skew = {"max_skew": pick.choice([1, 2]), "min_domains": pick.choice([0, 0, 4])}
            spec["spread"] = [SpreadConstraint(topology_key=key, selector=near, **skew)]
    return spec


def demanding_tasks(pick, prefix, count):
    specs = [demanding_spec(pick) for _ in range(5)]
    tasks = (task(f"{prefix}{index}", **pick.choice(specs)) for index in range(count))
    return [workload("", each, queue=pick.choice(["", "", "team"])) for each in tasks]


def half_stopped_world(seed):
    pick = Generator(seed).random
    quota = {f"{GPU}:H100": 2} if seed % 3 == 0 else {"cpu": 4}
    world = World(uneven_fleet(pick), [queue("team", quota=quota)])
    leaving = world.schedule(demanding_tasks(pick, "old", 15)).placed[::3]
    group = Group(tuple(Stop(each.id) for each in leaving))
    world.write(lambda draft: groups.apply_group(draft, world.rules, group, DEFAULT))
    return pick, world


def test_runs_keep_spreads_anti_affinity_and_devices_as_single_placements_do(monkeypatch):
    seen = Counter()
    for seed in seeds(40):
        pick, world = half_stopped_world(seed)
        specs = world.specs(demanding_tasks(pick, "t", 70))
        rules = Rules(default_policy=["binpack", "spread", "expected-waste", "binpack"][seed % 4])
        _, placed = both_ways(monkeypatch, world, lambda d: schedule(d, rules, specs, DEFAULT))  # noqa: B023
        for shape in (each.task.shape for each in placed):
            seen.update(k for k in ("spread", "anti_affinity", "devices") if getattr(shape, k))
    assert len(seen) == 3
    assert min(seen.values()) > 20


def test_a_group_fares_the_same_in_bulk_whether_or_not_it_is_refused(monkeypatch):
    ends = Counter()
    for seed in seeds(80):
        pick, world = half_stopped_world(seed)
        wanted = world.specs(demanding_tasks(pick, "t", 6))
        victims = pick.choices(world.allocations(), k=8)
        trial = Draft(world.cluster, world.now_ms)
        for victim in victims:
            trial.remove(victim)
        assignments = [
            Assignment(e.task, e.node, e.devices if seed % 2 else (), terms=e.terms)
            if pick.random() < 0.9
            else Assignment(e.task, pick.choice(victims).node, terms=e.terms)
            for e in finish(schedule(trial, world.rules, wanted, DEFAULT)).placed
        ]
        group = Group((*(Stop(e.id, evict=pick.random() < 0.5) for e in victims), *assignments))
        draft, _ = both_ways(
            monkeypatch,
            world,
            lambda draft: groups.apply_group(draft, world.rules, group, DEFAULT),  # noqa: B023
        )
        ends[draft.changes[-1][1].state if draft.changes else None] += 1
    assert ends.keys() >= {State.ASSIGNED, State.WAITING, None}


class TwoANode(Check):
    local = True

    def reject(self, cluster, node):
        here = [each for each in cluster.allocations.values() if each.node == node.name]
        return Rejection("two", "full", "full") if len(here) >= 2 else None


def test_a_local_plugin_may_read_its_node_through_the_cluster():
    world = World([node("a", cpu=9), node("b", cpu=9)], plugins=[lambda *_: TwoANode()])
    placed = world.schedule(several("t", 8, cpu=1)).placed
    assert Counter(each.node for each in placed) == {"a": 2, "b": 2}
