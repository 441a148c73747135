"""The scalar and the vector form of every plugin and scorer agree, however forks come and go."""

import random

import numpy as np
import pytest

from schedsvc.codec import stored
from schedsvc.codec.shapes import read_shape, shape_bytes
from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import finish
from schedsvc.model.node import Namespace, Node, Taint, TaintEffect
from schedsvc.model.selector import Operator, Requirement, Selector
from schedsvc.model.task import AffinityTerm, HostPort, NodeTerm, Shape, Spread, Task, Toleration
from schedsvc.placement import filtering
from schedsvc.placement.compiled_task import UNFIT
from schedsvc.placement.filtering import Question
from schedsvc.placement.rules import Rules
from schedsvc.state import rows, trail
from schedsvc.state.audit import audit
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.load import NO_LOAD, Horizon
from schedsvc.v1.task_pb2 import TaskSpec

NODES = [f"n{index}" for index in range(8)]
KEYS = ("rack", "zone")


class Dice(random.Random):
    def some(self, make, chance=0.25):
        return tuple(make() for _ in range(self.randint(1, 2))) if self.random() < chance else ()

    def flip(self, chance=0.3):
        return self.random() < chance

    def labels(self):
        return tuple((key, self.choice("012")) for key in KEYS if self.flip(0.85))

    def selector(self):
        def requirement():
            operator = self.choice([Operator.IN, *Operator])
            values = () if "EXIST" in operator.name else (self.choice("012"),)
            return Requirement(self.choice(KEYS), operator, values)

        return Selector(tuple(sorted(set(self.some(requirement, 0.85)))))

    def node_term(self):
        return NodeTerm(
            self.selector(), *[tuple(self.sample(NODES, self.flip(0.15))) for _ in "ab"]
        )

    def term(self):
        by_labels = self.selector() if self.flip() else None
        return AffinityTerm(self.choice(KEYS), self.selector(), (self.choice("ab"),), by_labels)

    def spread(self):
        switches = (self.flip() for _ in range(3))
        return Spread(self.choice(KEYS), 1, self.selector(), self.randint(0, 4), *switches)

    def node(self):
        taints = self.some(lambda: Taint(self.choice("ab"), self.choice(list(TaintEffect))))
        resources = (("cpu", self.randint(1, 9)), ("memory", self.randint(1, 9)))
        return Node(self.choice(NODES), self.labels(), resources, (), taints, self.flip(0.1))

    def shape(self):
        return Shape(
            namespace=self.choice("ab"),
            labels=self.labels(),
            resources=tuple(
                (name, self.randint(1, 3)) for name in ("cpu", "memory") if self.flip()
            ),
            node_name=self.choice(NODES) if self.flip(0.05) else "",
            node_affinity=self.some(self.node_term),
            preferred_node_affinity=self.some(lambda: (self.randint(1, 100), self.node_term())),
            tolerations=self.some(lambda: Toleration(self.choice("ab"), any_value=True)),
            tolerates_cordon=self.flip(),
            host_ports=(HostPort(1, ip=self.choice(["0.0.0.0", "a", "b"])),) * self.flip(),
            affinity=self.some(self.term, 0.15),
            anti_affinity=self.some(self.term, 0.15),
            preferred_affinity=self.some(lambda: (self.choice([-7, 50]), self.term())),
            spread=self.some(self.spread),
            node_policy=self.choice(["binpack", "spread"]),
        )

    def change(self, draft, shapes):
        roll, cluster = self.random(), draft.cluster
        if roll < 0.2:
            draft.put(self.node())
        elif roll < 0.25:
            draft.put(Namespace(self.choice("ab"), self.labels()))
        elif roll < 0.3 and cluster.nodes:
            draft.remove(cluster.node_records[self.choice(sorted(cluster.nodes))])
        else:
            name, state = f"t{self.randint(0, 14)}", self.choice(list(State))
            task = Task(name, self.choice(shapes))
            draft.put(Allocation(name, task, self.choice(NODES), state))


def assert_forms_agree(cluster, cycle):
    ratings = cycle.ranking(cluster).tolist()
    reasons = {
        row: rejection for rejection, mask in cycle.failures(cluster) for row in mask.nonzero()[0]
    }
    for row, name in enumerate(sorted(cluster.nodes)):
        node = cluster.nodes[name]
        rejection = cycle.reject(cluster, node)
        assert reasons.get(row) == (rejection and rejection.general())
        assert ratings[row] == (UNFIT if rejection else cycle.rate(cluster, node))


@pytest.mark.parametrize("seed", range(20))
def test_both_forms_agree_on_every_fork(seed, monkeypatch):
    monkeypatch.setattr(trail, "_STAGE", 8)
    monkeypatch.setattr(rows, "_RECENT_ROWS", 2)
    dice, rules = Dice(seed), Rules()
    shapes = [dice.shape() for _ in range(8)]
    forks = [Draft(Cluster(), 0)]
    for _ in range(12):
        forks[0].put(dice.node())
    for _ in range(120):
        draft = dice.choice(forks)
        if dice.flip(0.1):
            forks = [*forks[-3:], draft.trial()]
        dice.change(draft, shapes)
        for shape in dice.sample(shapes, 3):
            assert_forms_agree(draft.cluster, rules.compiled(shape, dice.choice(list(Horizon))))
    for draft in forks:
        assert finish(audit(draft.cluster)).drift == []


def test_a_shape_survives_the_wire_and_the_store():
    dice = Dice(0)
    for _ in range(300):
        shape = dice.shape()
        assert read_shape(TaskSpec.FromString(shape_bytes(shape))) == shape
        record = Allocation("a", Task("t", shape), "n", State.RUNNING)
        data = stored.Packer().pack((7, run) for run in stored.encode_runs([record]))
        assert list(stored.Packer().unpack(data)) == [(7, [record])]


def test_the_audit_finds_a_wrong_total_index_or_column():
    draft = Draft(Cluster(), 0)
    draft.put(Node("n", resources=(("cpu", 4),)))
    draft.put(Allocation("a", Task("t", Shape(resources=(("cpu", 1),))), "n", State.RUNNING))
    sound = draft.cluster
    assert finish(audit(sound)).drift == []

    def drift(**damage):
        damaged = sound.fork()
        for field, value in damage.items():
            setattr(damaged, field, value)
        return " ".join(finish(audit(damaged)).drift)

    state = sound.nodes["n"]
    emptied = type(state)(state.node, state.labels, state.capacity, state.allocations, NO_LOAD)
    assert "load now" in drift(nodes=sound.nodes.set("n", emptied))
    assert "names" in drift(names=sound.names.delete("default/t"))
    assert "queue_use" in drift(queue_use=sound.queue_use.delete("default"))
    sound.table().column("cpu", lambda node: node.capacity["cpu"])[0] = 5
    assert "cached view" in drift()


@pytest.mark.parametrize("seed", range(5))
def test_the_best_ratings_are_those_that_a_full_sort_gives(seed):
    pick = np.random.default_rng(seed)
    for size, distinct in [(3, 2), (40, 5), (900, 3), (900, 900)]:
        ratings = pick.choice([UNFIT, *pick.random(distinct)], size)
        feasible = int(np.count_nonzero(ratings > UNFIT))
        for wanted in (1, 2, 30, 1000):
            expected = sorted(range(size), key=lambda row: -ratings[row])[: min(wanted, feasible)]
            field = filtering._field_of(ratings, 0)
            assert filtering._best(ratings, field, Question(max_fits=wanted)) == expected
