"""Runs the planners on a draft in which the caller's suppositions are true."""

from collections.abc import Sequence
from typing import NamedTuple

from schedsvc.core import node_manager
from schedsvc.core.facts import definitions
from schedsvc.core.facts.definitions import Definition
from schedsvc.core.simulation.planner import Simulation
from schedsvc.model.base import DEFAULT, Steps
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.model.node import Node
from schedsvc.model.plan import Outcome, Plan, Revision
from schedsvc.model.window import Window
from schedsvc.model.workload import Queue, WorkloadSpec
from schedsvc.placement.rules import Rules
from schedsvc.planning.queues import put_queues
from schedsvc.planning.windows import put_windows
from schedsvc.planning.workloads import enqueue
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft


class Suppositions(NamedTuple):
    nodes: Sequence[Node] = ()
    drained: Sequence[str] = ()
    queues: Sequence[Queue] = ()
    definitions: Sequence[Definition] = ()
    windows: Sequence[Window] = ()


def supposing(cluster: Cluster, records: Sequence[Definition]) -> Steps[Cluster]:
    """A fork at the same revision, in which these have been put."""
    draft = Draft(cluster, 0)
    yield from _suppose(draft, records)
    draft.cluster.revision = cluster.revision
    return draft.cluster


def _suppose(draft: Draft, records: Sequence[Definition]) -> Steps[None]:
    for record in records:
        known = draft.cluster.ledger(type(record)).get(record.key)
        definitions.put(draft, record, getattr(known, "manager", DEFAULT))
        yield


def simulate(
    draft: Draft,
    rules: Rules,
    suppositions: Suppositions,
    workloads: Sequence[WorkloadSpec],
    manager: str,
    preempt: bool,
) -> Steps[tuple[Outcome, Plan]]:
    # A plan with a revision may not use nodes that were registered after it.
    based_on = None if suppositions.nodes else Revision(draft.cluster.epoch, draft.revision - 1)
    simulation = Simulation(draft, rules, manager, preempt)
    yield from _make_true(draft, suppositions, simulation, manager)
    yield from simulation.place(workloads)
    return simulation.outcome, Plan(tuple(simulation.groups), based_on=based_on)


def suppose_enqueued(
    draft: Draft,
    rules: Rules,
    suppositions: Suppositions,
    workloads: Sequence[WorkloadSpec],
    manager: str,
    preempt: bool,
) -> Steps[Outcome]:
    """Makes the state from which a backlog is forecast. Returns what the drains take."""
    simulation = Simulation(draft, rules, manager, preempt)
    yield from _make_true(draft, suppositions, simulation, manager)
    yield from enqueue(draft, workloads, manager)
    return simulation.outcome


def _make_true(
    draft: Draft, suppositions: Suppositions, simulation: Simulation, manager: str
) -> Steps[None]:
    for node in suppositions.nodes:
        known = draft.cluster.node_records.get(node.name)
        node_manager.register(draft, node, known.manager if known else manager)
        yield
    for index, name in enumerate(suppositions.drained):
        if name not in draft.cluster.nodes:
            raise InvalidArgumentError(f"drain_nodes[{index}]", f"node {name} is not registered")
    yield from _suppose(draft, suppositions.definitions)
    yield from put_queues(draft, suppositions.queues)
    yield from put_windows(draft, suppositions.windows)
    yield from simulation.drain(sorted(set(suppositions.drained)))
