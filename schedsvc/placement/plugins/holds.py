"""Keeps new work out of the room that is held for waiting work. Holds bind on every path.

A task passes a hold if it is expected to end before the holder starts, or if the holder would
still have what it needs then: on the node, and under the limits that the two share.
"""

import copy
from collections.abc import Iterator, Mapping
from functools import cached_property

from schedsvc.model.allocation import Assignment, State
from schedsvc.model.base import Amounts
from schedsvc.model.cards import partitions_of
from schedsvc.model.device import WHOLE
from schedsvc.model.rejection import Rejection, Remedy
from schedsvc.model.task import Shape
from schedsvc.model.workload import Hold, PendingTask
from schedsvc.placement.compiled_task import UNFIT, CompiledTask
from schedsvc.placement.entitlement import is_entitled
from schedsvc.placement.forced_exits import leaves_ms
from schedsvc.placement.minimum import Standing
from schedsvc.placement.order import handicap_ms, head_start_ms, ordering_queue
from schedsvc.placement.plugin import Check, Failures
from schedsvc.placement.quota import Bound, BoundKind, bounds_of, effective_priority, quota_charge
from schedsvc.placement.rules import Rules
from schedsvc.placement.runtimes import expected_stay_ms
from schedsvc.placement.timeline import BoundTimeline, room_on, staying
from schedsvc.placement.traits import ClusterEvent, Traits
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.maps import EMPTY
from schedsvc.state.node_state import NodeState

HELD = Rejection("holds", "node_held", "held for waiting work", remedy=Remedy.TIME)
LIMIT_HELD = Rejection(
    "holds", "limit_held", "the rest of its queue's limit is held for waiting work", "", Remedy.TIME
)


def hold_checks(
    cluster: Cluster, rules: Rules, horizon: Horizon, member: Assignment, now_ms: int
) -> tuple["HoldCheck", ...]:
    """Not a plugin, because it depends on who asks and when, and not only on the shape."""
    if not cluster.holds:
        return ()
    task, terms = member.task, member.terms
    pending = cluster.pending.get(PendingTask.key_of(task)) if terms.resume_cost_ms else None
    served_ms = pending.served_ms if pending else 0
    end_ms = now_ms + expected_stay_ms(cluster, task, terms, served_ms)
    outlasted = {
        name: hold
        for name, hold in cluster.holds.items()
        if end_ms > hold.backfill_until_ms and name != member.workload and not hold.resting
    }
    return (HoldCheck(rules, horizon, member, outlasted, now_ms, served_ms),) if outlasted else ()


class HoldCheck(Check):
    """The holds that one task is expected to outlast."""

    def __init__(
        self,
        rules: Rules,
        horizon: Horizon,
        member: Assignment,
        holds: Mapping[str, Hold],
        now_ms: int,
        served_ms: int,
    ) -> None:
        self._rules, self._horizon, self._member, self._holds = rules, horizon, member, holds
        self._now_ms, self._served_ms = now_ms, served_ms
        self._shape, self._terms = member.task.shape, member.terms
        self._yielding = True

    def strict(self) -> "HoldCheck":
        """The same check, as if no hold yielded to anyone."""
        twin = copy.copy(self)
        twin._yielding = False
        return twin

    def planning_traits(self, cluster: Cluster) -> Traits:
        return Traits(False, True, ClusterEvent.DEPARTURE)

    def precheck(self, cluster: Cluster) -> Rejection | None:
        holder = min(self._short_of_limit(cluster), default=None)
        return None if holder is None else LIMIT_HELD.because(holder)

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        if rejection := self.precheck(cluster):
            return rejection
        here = cluster.held_nodes.get(node.name, EMPTY)
        for name in sorted(here) if self._member.workload not in here else ():
            hold = self._holds.get(name)
            if hold and self._binds(cluster, hold):
                if self._compiled.reject(cluster, node):
                    return None  # Another check says why.
                if self._delays(cluster, hold, node):
                    return HELD.because(name)
        return None

    def failures(self, cluster: Cluster) -> Failures:
        table = cluster.table()
        if self.precheck(cluster):
            yield LIMIT_HELD, ~table.named(())
            return
        ratings = self._compiled.ranking(cluster)
        own = cluster.holds.get(self._member.workload)
        delayed = []
        for hold in self._holds.values():
            rows = [table.rows[node] for node in hold.nodes if node in table.rows]
            nodes = [table.states[row] for row in rows if ratings.item(row) > UNFIT]
            if nodes and self._binds(cluster, hold):
                delayed += [node.name for node in nodes if self._delays(cluster, hold, node)]
        if delayed:
            yield HELD, table.named(set(delayed).difference(own.nodes) if own else delayed)

    @cached_property
    def _compiled(self) -> CompiledTask:
        return self._rules.compiled(self._shape, self._horizon)

    def _binds(self, cluster: Cluster, hold: Hold) -> bool:
        terms = self._terms
        if not self._yielding:
            return True
        if terms.critical or self._mends_a_gang(cluster):
            return False
        if terms.queue != hold.queue:
            if not has_quota(cluster, terms.queue):
                return True
            return not is_entitled(cluster, terms.queue, self._charge(cluster, hold), hold.queue)
        priority = effective_priority(cluster, terms)
        if priority != hold.priority:
            return priority < hold.priority
        return not self._passes_in_turn(cluster, hold)

    def _mends_a_gang(self, cluster: Cluster) -> bool:
        """Whether it replaces a member without which the others, which run, are of no use."""
        name = self._member.workload
        members = cluster.members.get(name, EMPTY).values()
        running = next((each for each in members if each.state is State.RUNNING), None)
        return running is not None and Standing(cluster, name, running.manager).is_broken

    def _passes_in_turn(self, cluster: Cluster, hold: Hold) -> bool:
        """Whether it is so much shorter that its turn in their queue comes first, or so much
        longer that the holder could suspend it."""
        workload, terms = cluster.workloads.get(self._member.workload), self._terms
        if workload is None or not ordering_queue(cluster, terms):
            return False
        turn_ms = workload.enqueue_ms + handicap_ms(cluster, self._shape, terms, self._served_ms)
        if turn_ms - head_start_ms(cluster, terms, self._served_ms) < hold.turn_ms:
            return True
        return (
            terms.resume_cost_ms is not None
            and not (terms.non_preemptible or terms.never_reclaimed)
            and self._now_ms < hold.suspends_until_ms
            and turn_ms > hold.suspends_after_turn_ms
        )

    def _charge(self, cluster: Cluster, hold: Hold) -> Mapping[str, int]:
        """What its queue would pay on the held nodes, or else where the task could run."""
        compiled = self._rules.compiled(self._shape, Horizon.EMPTY)
        node = cluster.nodes.get(hold.nodes[0])
        grants = node and compiled.fit(cluster, node)
        if not isinstance(grants, tuple) and (node := compiled.best(cluster)):
            grants = compiled.fit(cluster, node)
        return quota_charge(cluster, self._shape, grants if isinstance(grants, tuple) else ())

    def _delays(self, cluster: Cluster, hold: Hold, node: NodeState) -> bool:
        """Whether the holder would lack room on this node, which the task fits."""
        kept = hold.kept_on(node.name)
        if kept is None or self._leaves_nothing(node, kept):
            return True
        time_ms = max(hold.backfill_until_ms, self._now_ms)
        taken = self._taken(cluster, node, time_ms)
        capacity, used = node.capacity, node.later.resources
        contested = [
            (name, needed)
            for name, amount in kept
            if amount and name in taken
            if (needed := amount + taken[name]) > capacity.get(name, 0) - used.get(name, 0)
        ]
        if not contested:
            return False
        room = room_on(cluster, node, tuple(name for name, _ in contested), self._now_ms, time_ms)
        return any(needed > free for (_, needed), free in zip(contested, room, strict=True))

    def _leaves_nothing(self, node: NodeState, kept: Amounts) -> bool:
        """A short cut: all of the node's devices are kept, and the task needs one to itself."""
        lists = node.node.device_lists
        if len(lists) != 1 or (lists[0].driver, WHOLE * len(lists[0].devices)) not in kept:
            return False
        return _needs_whole_device(self._shape)

    def _taken(self, cluster: Cluster, node: NodeState, time_ms: int) -> dict[str, int]:
        """The room that the task alone would be taking at that time."""
        taken = dict(self._shape.resources)
        grants = self._compiled.fit(cluster, node) if self._compiled.devices else ()
        if not grants or isinstance(grants, Rejection):
            return taken
        card_of = partitions_of(node.node.device_lists).card_key
        devices = {card_of(grant.key) for grant in grants}
        for other in (
            staying(node) if not devices.isdisjoint(map(card_of, node.later.devices)) else ()
        ):
            if leaves_ms(cluster, other, self._now_ms) > time_ms:
                devices.difference_update(card_of(grant.key) for grant in other.devices)
        for driver, _ in devices:
            taken[driver] = taken.get(driver, 0) + WHOLE
        return taken

    def _short_of_limit(self, cluster: Cluster) -> Iterator[str]:
        """The holders for whom the task would leave too little of a limit."""
        holds = [hold for hold in self._holds.values() if hold.charge]
        bounds = bounds_of(cluster, self._terms) if holds else ()
        own = cluster.holds.get(self._member.workload)
        for hold in holds if bounds else ():
            if own and _seniority(own) < _seniority(hold):  # Or each would wait for the other.
                continue
            lineage, kept = cluster.lineage(hold.queue), dict(hold.charge)
            shared = [b for b in bounds if b.queue in lineage and _binds_holder(b, hold)]
            if shared and self._binds(cluster, hold):
                charge = self._charge(cluster, hold)
                time_ms = max(hold.backfill_until_ms, self._now_ms)
                for bound in shared:
                    asked, held = bound.needed(charge), bound.needed(kept)
                    if not (held and 0 < asked <= bound.left < asked + held):
                        continue  # Either both fit, or the limit itself refuses the task.
                    if asked + held > BoundTimeline(cluster, self._now_ms, bound).left_at(time_ms):
                        yield hold.workload


def _binds_holder(bound: Bound, hold: Hold) -> bool:
    if bound.kind is BoundKind.QUOTA:
        return hold.non_preemptible
    return bound.yields_to_eviction and bound.user in ("", hold.user)


def _seniority(hold: Hold) -> tuple[int, str]:
    return hold.turn_ms, hold.workload


def has_quota(cluster: Cluster, queue: str) -> bool:
    return any(each.quota for each in map(cluster.queues.get, cluster.lineage(queue)) if each)


def _needs_whole_device(shape: Shape) -> bool:
    return any(each.share is None and not each.first_available for each in shape.devices)
