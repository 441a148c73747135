"""A random history of calls, held against a naive model and audited after each step."""

import copy
import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from schedsvc.v1.common_pb2 import Selector
from schedsvc.v1.device_pb2 import DeviceRequest, DeviceShare
from schedsvc.v1.task_pb2 import AffinityTerm, HostPort
from schedsvc_client import GPU, assignment, evict, group, node, place, report, stop, task
from tests.core.naive import Machine, Model, Need, Work
from tests.core.support import ASSIGNED, RUNNING, WAITING, feasible

ZONES = {"a": "x", "b": "x", "c": "y"}
node_names = st.sampled_from(sorted(ZONES))
task_names = st.sampled_from([f"t{index}" for index in range(12)])
rarely = st.sampled_from([False, False, False, True])
needs = st.builds(
    Need, st.integers(0, 3), st.integers(0, 2), st.sampled_from([0, 300, 600]), rarely, rarely
)
picks = st.integers(0, 50)


def task_of(name, need):
    spec = {}
    if need.gpus:
        share = DeviceShare(compute_milli=need.share) if need.share else None
        spec["devices"] = [DeviceRequest(driver=GPU, count=need.gpus, share=share)]
    if need.port:
        spec["host_ports"] = [HostPort(port=80)]
    if need.shy:
        spec["labels"] = {"shy": ""}
        selector = Selector(labels=spec["labels"])
        spec["anti_affinity"] = [AffinityTerm(topology_key="zone", selector=selector)]
    return task(name, cpu=need.cpu, **spec)


def cards_of(placed):
    return frozenset(grant.device_id for grant in placed.devices)


class Service(RuleBasedStateMachine):
    ids = itertools.count()

    def __init__(self, server, client):
        super().__init__()
        self.server, self.client, self.model = server, client, Model()

    @initialize()
    def start_afresh(self):
        self.client.remove_nodes(ZONES)
        for name in ZONES:
            self.register(name, 4, 2)

    def pick(self, number):
        return list(self.model.work)[number % len(self.model.work)]

    def record(self, placed, need):
        waiting = placed.state == WAITING
        assert self.model.fits(need, placed.node, cards_of(placed), waiting)
        assert len(cards_of(placed)) == need.gpus
        work = Work(placed.name, placed.node, need, cards_of(placed), placed.state)
        self.model.work[placed.allocation_id] = work

    @rule(name=node_names, cpu=st.integers(1, 6), gpus=st.integers(1, 3))
    def register(self, name, cpu, gpus):
        self.client.register_nodes(node(name, cpu=cpu, gpus=gpus, labels={"zone": ZONES[name]}))
        cordoned = name in self.model.nodes and self.model.nodes[name].cordoned
        self.model.nodes[name] = Machine(cpu, gpus, ZONES[name], cordoned)

    @precondition(lambda self: len(self.model.nodes) == len(ZONES))
    @rule(name=node_names, action=st.sampled_from(["cordon", "open", "open", "remove"]))
    def disturb(self, name, action):
        if action == "remove":
            self.client.remove_nodes(name)
            del self.model.nodes[name]
            self.model.work = {k: v for k, v in self.model.work.items() if v.node != name}
        else:
            self.client.cordon_nodes(name, undo=action == "open")
            self.model.nodes[name].cordoned = action == "cordon"

    @rule(name=task_names, need=needs, where=node_names, named=st.booleans())
    def submit(self, name, need, where, named):
        cards = frozenset(f"gpu-{index}" for index in range(need.gpus)) if named else None
        fits = self.model.name_is_free(name) and self.model.fits(need, where, cards)
        reply = self.client.submit_plan(place(task_of(name, need), where, devices=cards or ()))
        assert len(reply.placements) == fits
        for placed in reply.placements:
            assert cards in (None, cards_of(placed))
            self.record(placed, need)

    @rule(name=task_names, need=needs)
    def schedule(self, name, need):
        nodes = [each for each in sorted(self.model.nodes) if self.model.fits(need, each)]
        assert feasible(self.client, task_of(name, need)) == nodes
        reply = self.client.schedule(task_of(name, need))
        assert len(reply.placements) == bool(nodes and self.model.name_is_free(name))
        for placed in reply.placements:
            self.record(placed, need)

    @precondition(lambda self: self.model.work)
    @rule(number=picks, name=task_names, need=st.none() | needs)
    def preempt(self, number, name, need):
        victim = self.pick(number)
        where, need = self.model.work[victim].node, need or self.model.work[victim].need
        trial = copy.deepcopy(self.model)
        trial.stop(victim, evicted_for="")
        reply = self.client.submit_plan(group(evict(victim), place(task_of(name, need), where)))
        fits = trial.name_is_free(name) and trial.fits(need, where, waiting=True)
        assert len(reply.placements) == fits
        for placed in reply.placements:
            assert placed.state == (ASSIGNED if trial.fits(need, where) else WAITING)
            self.model.stop(victim, evicted_for=placed.allocation_id)
            self.record(placed, need)

    @precondition(lambda self: self.model.work)
    @rule(number=picks)
    def stop(self, number):
        assert not self.client.submit_plan(stop(self.pick(number))).rejected
        self.model.stop(self.pick(number))

    @precondition(lambda self: self.model.work)
    @rule(
        number=picks,
        event=st.sampled_from(["running", "exited", "exited", "declined", "eviction_refused"]),
    )
    def report(self, number, event):
        self.client.report_allocations(report(self.pick(number), event))
        self.model.report(self.pick(number), event)

    @precondition(lambda self: "a" in self.model.nodes)
    @rule(name=task_names, need=needs)
    def report_a_stranger(self, name, need):
        identifier, cards = f"fact-{next(self.ids)}", [f"gpu-{i}" for i in range(need.gpus)]
        fact = assignment(task_of(name, need), "a", devices=cards)
        self.client.report_allocations(report(identifier, "running", fact))
        self.model.work[identifier] = Work(name, "a", need, frozenset(cards), RUNNING, True)

    @precondition(lambda self: sum(each.state == WAITING for each in self.model.work.values()) > 1)
    @rule()
    def restart(self):
        self.server.restart()

    def settle_nominations(self, actual):
        """A promise is kept as soon as it can be, and is withdrawn only if it cannot be."""
        waiting = {key: each for key, each in self.model.work.items() if each.state == WAITING}
        for key, work in waiting.items():
            assert key in actual or not self.model.keeps_room(work, waiting=True)
        self.model.work = {
            k: v for k, v in self.model.work.items() if k in actual or k not in waiting
        }
        for key, work in waiting.items():
            if key in actual and actual[key].state == ASSIGNED:
                assert self.model.keeps_room(work, waiting=False)
                work.state = ASSIGNED
        for key, work in waiting.items():
            if key in actual and work.state == WAITING:
                assert self.model.keeps_room(work, waiting=True)
                assert not self.model.keeps_room(work, waiting=False)

    @invariant()
    def the_service_agrees_with_the_model(self):
        actual = {each.id: each for each in self.client.list_allocations()}
        self.settle_nominations(actual)
        assert {key: (each.node, cards_of(each), each.state) for key, each in actual.items()} == {
            key: (each.node, each.cards, each.state) for key, each in self.model.work.items()
        }
        assert self.client.audit().drift == []


def test_the_service_behaves_as_the_naive_model(server, client):
    budget = settings(max_examples=30, stateful_step_count=40)
    run_state_machine_as_test(lambda: Service(server, client), settings=budget)
