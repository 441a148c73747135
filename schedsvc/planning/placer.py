"""Finds one task its best node."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from schedsvc.model.allocation import Allocation, Assignment
from schedsvc.model.base import Steps
from schedsvc.model.budget import Budget
from schedsvc.model.device import DeviceGrant
from schedsvc.model.rejection import Rejection, Summary
from schedsvc.placement.affordability import bound_checks
from schedsvc.placement.compiled_task import CompiledTask
from schedsvc.placement.groups import place_each
from schedsvc.placement.node_choice import best_node
from schedsvc.placement.plugin import Check, Failures
from schedsvc.placement.quota import queue_refusal
from schedsvc.placement.rules import Rules
from schedsvc.placement.time_checks import time_checks
from schedsvc.placement.verify import name_taken, place
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Mask

RULED_OUT = Rejection("planner", "ruled_out", "ruled out")
_NODES_PER_UNIT = 10_000


class Barred(Check):
    """Keeps an attempt off some rows. No planner adds or removes nodes, so the rows hold."""

    def __init__(self, rows: Mask, rejection: Rejection = RULED_OUT) -> None:
        self.rows, self._rejection = rows, rejection

    @staticmethod
    def joined(fences: Iterable["Barred | None"]) -> "Barred | None":
        """Bars what any of them does, with the reason of the last."""
        present = [fence for fence in fences if fence]
        if len(present) < 2:
            return present[0] if present else None
        return Barred(np.logical_or.reduce([each.rows for each in present]), present[-1]._rejection)

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        return self._rejection if self.rows[cluster.table().rows[node.name]] else None

    def failures(self, cluster: Cluster) -> Failures:
        return ((self._rejection, self.rows),)


@dataclass(frozen=True, slots=True)
class Placer:
    """Places single tasks for one manager, under the rules and within some fences."""

    rules: Rules
    manager: str
    budget: Budget
    """Of the request or pass. Every look for a node and every placement is charged to it."""
    within: tuple[Check, ...] = ()
    avoided: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    nomination: str = ""
    """If set, tasks are placed as WAITING, in room that is free later."""

    @property
    def horizon(self) -> Horizon:
        return Horizon.LATER if self.nomination else Horizon.NOW

    def inside(self, *checks: Check) -> "Placer":
        return replace(self, within=self.within + checks)

    def anywhere(self) -> "Placer":
        return replace(self, within=(), avoided={})

    def waiting(self, nomination: str) -> "Placer":
        return replace(self, nomination=nomination)

    def limited(self, units: int) -> "Placer":
        """A placer for one search, which may spend only so much of the budget."""
        return replace(self, budget=self.budget.part(units))

    def compiled(self, member: Assignment) -> CompiledTask:
        return self.rules.compiled(member.task.shape, self.horizon)

    def checks(self, draft: Draft, member: Assignment) -> tuple[Check, ...]:
        cluster, terms = draft.cluster, member.terms
        timed = time_checks(cluster, self.rules, self.horizon, member, draft.now_ms)
        return self.within + timed + bound_checks(cluster, self.compiled(member), terms)

    def best(self, draft: Draft, member: Assignment) -> str | None:
        cluster, compiled, checks = draft.cluster, self.compiled(member), self.checks(draft, member)
        self.budget.spend(1 + len(self.within) * len(cluster.nodes) // _NODES_PER_UNIT)
        node = None
        if self.avoided and (names := self.avoided.get(member.task.key)):
            elsewhere = (*checks, Barred(cluster.table().named(names)))
            node = best_node(cluster, compiled, elsewhere, member, draft.now_ms)
        node = node or best_node(cluster, compiled, checks, member, draft.now_ms)
        return node.node.name if node else None

    def put(
        self, draft: Draft, member: Assignment, node: str, devices: tuple[DeviceGrant, ...] = ()
    ) -> Allocation | Rejection:
        assignment = Assignment(member.task, node, devices, member.workload, member.terms)
        self.budget.spend()
        return place(draft, self.rules, assignment, self.manager, self.nomination)

    def put_all(
        self, draft: Draft, members: Sequence[Assignment], node: str
    ) -> Steps[tuple[list[Allocation], Rejection | None]]:
        """`put` for each in turn, up to the first that is rejected."""
        wanted = [Assignment(each.task, node, (), each.workload, each.terms) for each in members]
        placed, rejection = yield from place_each(
            draft, self.rules, wanted, self.manager, self.nomination
        )
        self.budget.spend(len(placed) + bool(rejection))
        return placed, rejection

    def place(self, draft: Draft, member: Assignment) -> Allocation | Rejection | None:
        """None if no node fits."""
        node = self.best(draft, member)
        return None if node is None else self.put(draft, member, node)

    def explain(self, draft: Draft, member: Assignment, refusal: Rejection | None) -> Summary:
        """Why `place` has just given this result."""
        cluster = draft.cluster
        cause = refusal or name_taken(cluster, member.task) or queue_refusal(cluster, member.terms)
        if cause:
            return Summary(cause=cause)
        return self.compiled(member).summarize(cluster, self.checks(draft, member))
