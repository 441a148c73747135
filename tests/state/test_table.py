"""A table gives the same answers whatever its history, and pays only for what has changed."""

import gc
import random
import weakref

import pytest

from schedsvc.model.allocation import Allocation, Assignment, State
from schedsvc.model.base import DEFAULT, finish
from schedsvc.model.device import Device, DeviceClass, DeviceList, DeviceRequest, Share
from schedsvc.model.memo import MIB
from schedsvc.model.node import Namespace, Node, Taint, TaintEffect
from schedsvc.model.selector import Operator, Requirement, Selector
from schedsvc.model.task import AffinityTerm, HostPort, NodeTerm, Shape, Spread, Task
from schedsvc.placement.rules import Rules
from schedsvc.placement.scorers.waste.arrivals import note_arrivals
from schedsvc.placement.verify import place
from schedsvc.state import table as tables
from schedsvc.state.audit import audit
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon
from schedsvc.state.table import NodeTable
from tests.state.support import calls_made

WEB = Selector((Requirement("app", Operator.IN, ("web",)),))
CPU, LABELS = (("cpu", 1000),), (("app", "web"),)
SHAPES = [
    Shape(resources=CPU, labels=LABELS),
    Shape("other", resources=CPU, labels=LABELS, node_policy="spread"),
    Shape(resources=CPU, devices=(DeviceRequest("r", "gpu", count=2),)),
    Shape(devices=(DeviceRequest("r", "gpu", count=1, share=Share(compute_milli=400)),)),
    Shape(devices=(DeviceRequest("r", device_class="any", count=1),)),
    Shape(host_ports=(HostPort(80),)),
    Shape(labels=LABELS, spread=(Spread("zone", 1, WEB),)),
    Shape(anti_affinity=(AffinityTerm("zone", WEB, namespace_selector=WEB),)),
    Shape(affinity=(AffinityTerm("zone", WEB, (DEFAULT,)),)),
]


def machine(name, gpus=2, zone="a", model="x", taints=()):
    cards = tuple(Device(f"g{i}", model, 2**30, 1000) for i in range(gpus))
    lists = (DeviceList("gpu", cards),) if gpus else ()
    resources, labels = (("cpu", 8000),), (("zone", zone),)
    return Node(name, labels=labels, resources=resources, device_lists=lists, taints=taints)


def fleet(count):
    draft = Draft(Cluster(), 0)
    for index in range(count):
        draft.put(machine(f"n{index}"))
    return draft


def answers(cluster, rules, shapes=SHAPES):
    compiled = [rules.compiled(shape, Horizon.NOW) for shape in shapes]
    return [(each.ranking(cluster).tolist(), each.summarize(cluster)) for each in compiled]


def change(rng, draft, rules):
    cluster, name, choice = draft.cluster, f"n{rng.randrange(30)}", rng.random()
    if choice < 0.3:
        taints = (Taint("t", "", TaintEffect.NO_SCHEDULE),) * (rng.random() < 0.1)
        draft.put(machine(name, rng.choice([0, 2, 4]), rng.choice("abc"), rng.choice("xy"), taints))
    elif choice < 0.4:
        draft.remove(Node(name))
    elif choice < 0.45:
        record = rng.choice([Namespace("other", LABELS), DeviceClass("any")])
        rng.choice([draft.put, draft.remove])(record)
    elif choice < 0.6 and cluster.allocations:
        draft.remove(cluster.allocations[rng.choice(sorted(cluster.allocations))])
    else:
        task = Task(f"t{rng.random()}", rng.choice(SHAPES))
        if node := rules.compiled(task.shape, Horizon.NOW).best(cluster):
            place(draft, rules, Assignment(task, node.name), DEFAULT)
            note_arrivals(draft, [task.shape])


@pytest.mark.parametrize("seed", range(6))
def test_warm_and_cold_tables_give_equal_answers(seed, monkeypatch):
    monkeypatch.setattr(tables, "FAR_BEHIND_ROWS", 0)  # So that small tables copy views too.
    rng, rules = random.Random(seed), Rules()
    states, owners = [fleet(rng.choice([0, 20])).cluster], [NodeTable() for _ in range(3)]
    for _ in range(40):
        draft = Draft(rng.choice(states[-4:]).fork(rng.choice([*owners, NodeTable()])), 0)
        for _ in range(rng.choice([1, 1, 3, 15])):
            change(rng, draft, rules)
        cold = draft.cluster.fork()
        cold.table_cache = NodeTable()  # Not through `fork`, so that it has none to copy from.
        shapes = rng.sample(SHAPES, 4)
        assert answers(draft.cluster, rules, shapes) == answers(cold, rules, shapes)
        assert draft.cluster.table().names == sorted(draft.cluster.nodes)
        states.append(draft.cluster)
    for owner in owners:
        assert finish(audit(states[-1].fork(owner))).drift == []


def fill(draft):
    for index, name in enumerate(sorted(draft.cluster.nodes)):
        draft.put(Allocation(f"a{index}", Task(f"t{index}", SHAPES[5]), name, State.RUNNING))


def in_another_table(draft):
    draft.cluster = draft.cluster.fork(NodeTable())


EVENTS = {
    "node added": lambda draft: draft.put(machine("n5x", gpus=4, zone="new")),
    "node removed": lambda draft: draft.remove(Node("n5")),
    "device lost": lambda draft: draft.put(machine("n5", gpus=1)),
    "namespace": lambda draft: draft.put(Namespace("other", LABELS)),
    "device class": lambda draft: draft.put(DeviceClass("unused")),
    "cold table": in_another_table,
}


@pytest.mark.parametrize("event", EVENTS)
def test_no_event_makes_a_table_read_every_node_again(event):
    def cost(count):
        draft, rules = fleet(count), Rules()
        draft.put(DeviceClass("any"))
        note_arrivals(draft, SHAPES)
        answers(draft.cluster, rules)
        warm = draft.cluster
        EVENTS[event](draft)
        calls = calls_made(lambda: answers(draft.cluster, rules))
        assert len(warm.table()) == len(warm.nodes)
        return calls

    cost(300)  # Fills the caches that all tables share.
    assert cost(900) < cost(300) + 300


def test_a_table_that_is_far_behind_copies_views_and_leaves_their_owner_alone():
    def cost(count):
        draft, rules, own = fleet(count), Rules(), NodeTable()
        answers(draft.cluster.fork(own), rules)
        fill(draft)
        expected, behind = answers(draft.cluster, rules), draft.cluster.fork(own)
        idle = calls_made(lambda: answers(draft.cluster, rules))
        behind.table()
        calls = calls_made(lambda: answers(behind, rules))
        assert calls_made(lambda: answers(draft.cluster, rules)) == idle
        assert answers(behind, rules) == expected
        return calls

    assert cost(1400) < cost(400) + 1000


def test_trials_cost_what_they_change_however_long_the_history():
    draft, worst = fleet(500), 0
    draft.cluster.table()
    node = draft.cluster.node_records["n1"]
    for _ in range(4200):
        trial = draft.trial()
        trial.put(node)
        worst = max(worst, calls_made(trial.cluster.table))
        draft.put(node)
    assert worst < 40


def test_a_plugins_column_is_read_again_when_a_namespace_changes():
    def column(cluster):
        read = lambda node: len(cluster.namespace_labels("other"))  # noqa: E731
        return cluster.table().column("labels", read).tolist()

    draft = fleet(2)
    assert column(draft.cluster) == [0, 0]
    draft.put(Namespace("other", LABELS))
    assert column(draft.cluster) == [1, 1]


def test_large_shapes_of_work_that_has_gone_are_let_go():
    draft, rules, shapes = fleet(3), Rules(), []
    for index in range(120):
        term = NodeTerm(excluded_names=(f"{index}" + "x" * MIB,))
        shape = Shape(node_affinity=(term,), anti_affinity=SHAPES[7].anti_affinity)
        rules.compiled(shape, Horizon.NOW).best(draft.cluster)
        shapes.append(weakref.ref(shape))
    gc.collect()
    assert sum(each() is not None for each in shapes) < 16
    assert draft.cluster.table().view_bytes <= tables.max_view_bytes(3)
