"""An event costs what it touches, and a waiting group still starts as soon as it can."""

import random

import pytest

from schedsvc.core.facts.reports import apply_reports
from schedsvc.model.allocation import Assignment, EndReason, Event, Report, State
from schedsvc.model.base import DEFAULT, finish
from schedsvc.model.rejection import Rejection, Remedy
from schedsvc.placement import lifecycle, obstacles
from schedsvc.placement.plugin import Check
from schedsvc.placement.verify import place
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon
from schedsvc.v1.common_pb2 import Selector
from schedsvc.v1.device_pb2 import Claim, DeviceRequest
from schedsvc.v1.task_pb2 import AffinityTerm, HostPort
from schedsvc_client import GPU, node, task
from tests.planning.support import World
from tests.state.support import calls_made


def near(app, key):
    return [AffinityTerm(topology_key=key, selector=Selector(labels={"app": app}))]


def machines(count, **options):
    return [
        node(f"n{i}", labels={"host": f"n{i}", "zone": f"z{i % 2}"}, **options)
        for i in range(count)
    ]


def put(world, tasks, victims=(), state=State.ASSIGNED, together=False):
    """Evicts the victims, and places each (task, node) that the rules allow."""

    def act(draft):
        for victim in victims:
            lifecycle.stop(draft, victim, evict=True)
        group, placed = draft.next_id(), []
        for message, where in tasks:
            group = group if together else draft.next_id()
            assignment = Assignment(world.specs(message)[0].tasks[0], where)
            nomination = group if state is State.WAITING else ""
            lapse_ms = draft.now_ms + 10**9 if state is State.RESERVED else None
            placed.append(place(draft, world.rules, assignment, DEFAULT, nomination, lapse_ms))
            yield
        return [each for each in placed if not isinstance(each, Rejection)]

    return world.write(act)


class OneLicence(Check):
    """Work with a `licence` label runs once on a node. It declares nothing but that it is local."""

    local = True

    def __init__(self, shape, horizon):
        self.licence = dict(shape.labels).get("licence")
        self.ignored = [State.STOPPING] if horizon is Horizon.LATER else []

    def reject(self, cluster, node):
        for each in node.allocations.values():
            same = self.licence and ("licence", self.licence) in each.task.shape.labels
            if same and each.state not in self.ignored:
                return Rejection("licence", "taken", "licence taken", remedy=Remedy.EVICTION)
        return None


CONFLICTS = {
    "cpu": lambda i: {"cpu": 1},
    "gpu": lambda i: {"gpus": 1},
    "port": lambda i: {"host_ports": [HostPort(port=80)]},
    "host": lambda i: {"labels": {"app": "a"}, "anti_affinity": near("a", "host")},
    "zone": lambda i: {"labels": {"app": f"a{i}"}, "anti_affinity": near(f"a{i}", "zone")},
    "plugin": lambda i: {"labels": {"licence": "x"}},
}


def rollout(count, spec, one_node=False, together=False):
    world = World(
        machines(1, cpu=count) if one_node else machines(count, cpu=1, gpus=1), (), [OneLicence]
    )
    nodes = ["n0" if one_node else f"n{i}" for i in range(count)]
    old = put(world, [(task(f"old{i}", **spec(i)), where) for i, where in enumerate(nodes)])
    new = [(task(f"new{i}", **spec(i)), where) for i, where in enumerate(nodes)]
    put(world, new, old, State.WAITING, together)
    assert len(world.allocations(State.WAITING)) == count
    return world, old


@pytest.mark.parametrize(
    ("conflict", "one_node"),
    [*((each, False) for each in CONFLICTS), ("cpu", True), ("zone", True)],
)
def test_an_exit_costs_the_same_however_many_others_wait(conflict, one_node):
    def cost(count):
        world, old = rollout(count, CONFLICTS[conflict], one_node)
        world.report(old[:1])
        calls = calls_made(lambda: world.report(old[1:2]))
        assert [each.task.name for each in world.allocations(State.ASSIGNED)] == ["new0", "new1"]
        world.audit()
        return calls

    assert cost(60) < (3 if conflict == "zone" else 1.3) * cost(6)


@pytest.mark.parametrize("conflict", ["cpu", "port", "host", "plugin"])
def test_a_large_gang_is_not_verified_at_each_victims_exit(conflict):
    def cost(count):
        world, old = rollout(count, CONFLICTS[conflict], together=True)
        calls = calls_made(lambda: [world.report([each]) for each in old])
        assert len(world.allocations(State.ASSIGNED)) == count
        return calls

    assert cost(100) < 30 * cost(10)


def test_a_user_of_a_claim_costs_the_same_however_many_it_has():
    def cost(count):
        world = World(machines(1, gpus=1))
        world.put_claims([Claim(name="c", requests=[DeviceRequest(name="r", driver=GPU, count=1)])])
        users = put(world, [(task(f"t{i}", claims=["c"]), "n0") for i in range(count)])
        calls = calls_made(lambda: world.report(users[:1]))
        calls += calls_made(lambda: put(world, [(task("last", claims=["c"]), "n0")]))
        world.audit()
        return calls

    assert cost(300) < 1.2 * cost(5)


@pytest.mark.parametrize("name", ["same", "t{}"])
def test_a_crowded_node_costs_no_more_for_each_task_on_it(name):
    def cost(count):
        world = World(machines(2))
        shy = task("shy", anti_affinity=near("other", "zone"))
        tasks = [world.specs(task(name.format(i)))[0].tasks[0] for i in range(count + 1)]
        facts = [Report(f"r{i}", Event.RUNNING, Assignment(t, "n0")) for i, t in enumerate(tasks)]
        world.write(lambda draft: apply_reports(draft, facts[1:], DEFAULT))
        world.report(put(world, [(shy, "n1")]))
        calls = calls_made(lambda: world.write(lambda d: apply_reports(d, facts[:1], DEFAULT)))
        return calls + calls_made(lambda: put(world, [(shy, "n1")]))

    assert cost(1000) < 1.3 * cost(10)


def random_task(rng, name):
    app, other = rng.choices("abc", k=2)
    extras = [
        {},
        {"gpus": rng.choice([0.6, 1])},
        {"host_ports": [HostPort(port=80)]},
        {"anti_affinity": near(other, rng.choice(["host", "zone"]))},
        {"affinity": near(other, rng.choice(["host", "zone"]))},
    ]
    labels = {"app": app, "licence": rng.choice(["", "", "x"])}
    return task(name, cpu=rng.randint(0, 2), labels=labels, **rng.choice(extras))


def test_no_group_is_left_waiting_that_could_start():
    promoted = 0
    for seed in range(25):
        rng, world = random.Random(seed), World(machines(4, cpu=4, gpus=1), (), [OneLicence])
        for step in range(60):
            waiting = {each.id for each in world.allocations(State.WAITING)}
            random_step(rng, world, step)
            promoted += len(waiting & {each.id for each in world.allocations(State.ASSIGNED)})
            cluster = world.cluster
            assert set(cluster.nomination_records) == set(cluster.nominations)
            for group in cluster.nominations.values():
                members = sorted(group.values(), key=lambda each: each.task.name)
                assert finish(obstacles.ruled_out(Draft(cluster, 0), world.rules, members)), seed
        world.audit()
    assert promoted > 30


def random_step(rng, world, step):
    tasks = [(random_task(rng, f"t{step}-{i}"), f"n{rng.randrange(4)}") for i in range(3)]
    running, stopping = world.allocations(State.ASSIGNED), world.allocations(State.STOPPING)
    choice = rng.random()
    if choice < 0.25 or not running:
        put(world, tasks)
    elif choice < 0.55 or not stopping:
        put(world, tasks, rng.sample(running, min(2, len(running))), State.WAITING, choice < 0.35)
    elif choice < 0.85:
        world.report([rng.choice(stopping)])
    elif choice < 0.92:
        world.report([rng.choice(world.allocations())], Event.DECLINED)
    else:
        name = f"n{rng.randrange(4)}"
        labels = {"host": name, "zone": f"z{rng.randrange(2)}"}
        world.register([node(name, cpu=rng.randint(4, 5), gpus=1, labels=labels)])


@pytest.mark.parametrize(
    "fact", [EndReason.EXITED, EndReason.FAILED, EndReason.LOST, *lifecycle.Trigger]
)
def test_only_facts_apply_in_every_state(fact):
    world, _ = rollout(1, CONFLICTS["cpu"])
    put(world, [(task("reserved"), "n0")], state=State.RESERVED)
    allowed = [lifecycle.allows(each, fact) for each in world.allocations()]
    is_fact = isinstance(fact, EndReason) or fact.name.startswith("SEEN")
    assert all(allowed) == is_fact


def test_a_long_chain_of_affinities_is_promoted_in_one_commit():
    world = World(machines(1, cpu=1))
    old = put(world, [(task("old", cpu=1), "n0")])
    chain = [task("t0", cpu=1, labels={"app": "a0"})]
    chain += [
        task(f"t{i}", labels={"app": f"a{i}"}, affinity=near(f"a{i - 1}", "host"))
        for i in range(1, 120)
    ]
    put(world, [(each, "n0") for each in chain], old, State.WAITING)
    world.report(old)
    assert len(world.allocations(State.ASSIGNED)) == len(chain)
