"""Nominations: groups of WAITING allocations, promoted whole in the commit that frees their room,
or withdrawn whole.

A group may wait while thousands of tasks exit, so it is not verified at each exit. Whenever it is
found unable to start, one obstacle is put on record, and only a change to that obstacle brings it
back. A fact that takes room on a member's node has those members verified at once.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from schedsvc.model.allocation import Allocation, EndReason, Presence, State
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.model.device import Claim, DeviceClass
from schedsvc.model.node import Namespace, Node
from schedsvc.model.nomination import ANYTHING, Age, Obstacle, age
from schedsvc.model.rejection import Rejection
from schedsvc.model.volume import Volume
from schedsvc.placement import lifecycle, obstacles
from schedsvc.placement.plugins.windows import late_start
from schedsvc.placement.rules import Rules
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.maps import EMPTY

_DEADLOCKED = "it waits only for work that waits too"
_OVERDUE_BACKOFF_MS = (0, 3_600_000, 6 * 3_600_000, 24 * 3_600_000)


def settle_nominations(draft: Draft, rules: Rules, changes: Sequence[Change]) -> Steps[None]:
    """Promote or withdraw the groups that these changes bear on. Holds and quota were checked when
    each was nominated, and are not asked again."""
    # One promotion can allow another, in a chain of any length.
    while changes and (draft.cluster.nominations or draft.cluster.nomination_records):
        effects, seen = _Effects(draft.cluster), len(draft.changes)
        for change in changes:
            effects.add(change)
            yield
        if effects.places:
            yield from _Settlement(draft, rules).run(effects)
        changes = draft.changes[seen:]


@dataclass
class _Effects:
    """What some changes mean for nominations. `cluster` is the state after them."""

    cluster: Cluster
    broken: dict[str, str] = field(default_factory=dict)
    """Nominations that cannot be kept, and why."""
    due: set[str] = field(default_factory=set)
    """Nominations to look at, whatever their obstacles."""
    places: set[Obstacle] = field(default_factory=set)
    """Where an obstacle may have gone."""
    squeezed: set[str] = field(default_factory=set)
    """Nodes on which a fact may have taken what was promised."""

    def add(self, change: Change) -> None:
        old, new = change
        if isinstance(new, Allocation):
            self._add_allocation(old if isinstance(old, Allocation) else None, new)
        elif isinstance(record := new or old, Node):
            self._add_node(record.name)
        elif isinstance(record, Claim):
            for claim in change:
                if isinstance(claim, Claim):
                    self.squeezed.add(claim.node)
                    self._stir(claim.node)
        elif isinstance(record, Volume):
            for user in self.cluster.volume_users.get(record.key, EMPTY).values():
                self.squeezed.add(user.node)
                self._stir(user.node)
        elif isinstance(record, Namespace | DeviceClass) and old != new:
            self.places.update([ANYTHING, *self.cluster.obstacles])

    def _add_allocation(self, before: Allocation | None, after: Allocation) -> None:
        if before and _is_same_to_rules(before, after):
            return
        self.places.add(Obstacle(allocation=after.id))
        for each in filter(None, (before, after)):
            self._stir(each.node)
            if each.state is State.WAITING and self._is_due(each):
                self.due.add(each.nomination)
        if before and (why := _breach(before, after)):
            self.broken.setdefault(before.nomination, why)
        if _takes_more(self.cluster, before, after):
            self.squeezed.add(after.node)

    def _is_due(self, changed_member: Allocation) -> bool:
        record = self.cluster.nomination_records.get(changed_member.nomination)
        return record is None or record.member == changed_member.id

    def _add_node(self, name: str) -> None:
        """Its labels may have changed, and with them what is near to what."""
        self.squeezed.add(name)
        self._stir(name)
        if node := self.cluster.node_state(name):
            self.places.update(Obstacle(allocation=each) for each in node.allocations)
            if node.allocations:
                self.places.update(self.cluster.watched_domains)
        for member in self.cluster.waiting_on.get(name, EMPTY).values():
            if self._is_due(member):
                self.due.add(member.nomination)

    def _stir(self, name: str) -> None:
        place = Obstacle(node=name)
        if place not in self.places:
            self.places.update([place, ANYTHING])
            if self.cluster.watched_domains and (node := self.cluster.nodes.get(name)):
                self.places.update(Obstacle(domain=label) for label in node.node.labels)


def _is_same_to_rules(before: Allocation, after: Allocation) -> bool:
    return (
        after.state is not State.ENDED
        and before.presence is after.presence
        and (before.node, before.task, before.devices) == (after.node, after.task, after.devices)
    )


def _breach(before: Allocation, after: Allocation) -> str:
    if not before.nomination:
        return ""
    if before.state is State.WAITING and after.state in (State.STOPPING, State.ENDED):
        return f"{before.task.key}, of the same group, has ended"
    if before.state is State.STOPPING and after.state in (State.ASSIGNED, State.RUNNING):
        return f"the eviction of {before.task.key} was refused"
    return ""


def _takes_more(cluster: Cluster, before: Allocation | None, after: Allocation) -> bool:
    """Whether a fact may have taken room that was promised."""
    if after.state is State.ENDED:  # A reported claim can outlast its last user.
        return any(key not in cluster.claim_users for key in after.task.shape.claim_keys)
    if before is None:
        return bool(after.acknowledged)
    if before.state is State.STOPPING and after.presence is not Presence.NOW:
        return True  # It stays after all, or is overdue.
    return (before.node, before.task, before.devices) != (after.node, after.task, after.devices)


class _Settlement:
    """One round of promotions and withdrawals. What it changes is shown to the next round."""

    def __init__(self, draft: Draft, rules: Rules) -> None:
        self._draft, self._rules = draft, rules
        self._settled_any = False

    def run(self, effects: _Effects) -> Steps[None]:
        draft = self._draft
        for nomination in sorted(effects.broken, key=age):
            yield from self._withdraw(nomination, effects.broken[nomination], could_wait=True)
        yield from self._verify_squeezed(effects.squeezed)
        yield from self._examine(_oldest_first(draft, effects))
        cluster = draft.cluster
        if len(cluster.nomination_records) < len(
            cluster.nominations
        ):  # Moved work, or from format 1.
            unrecorded = set(cluster.nominations).difference(cluster.nomination_records)
            yield from self._examine(sorted(unrecorded, key=age))
        if not (self._settled_any or draft.cluster.stopping):
            # Nothing is left to wait for, and none of them can go first.
            for nomination in sorted(draft.cluster.nominations, key=age):
                yield from self._withdraw(nomination, _DEADLOCKED)

    def _verify_squeezed(self, nodes: Iterable[str]) -> Steps[None]:
        """Withdraw, oldest first, the groups whose members on these nodes have lost their room."""
        waiting_on = self._draft.cluster.waiting_on
        members = [each for node in nodes for each in waiting_on.get(node, EMPTY).values()]
        fitting = set()
        for member in sorted(members, key=lambda each: (age(each.nomination), age(each.id))):
            yield
            cluster, like = self._draft.cluster, (member.node, member.task.shape, member.devices)
            if member.id not in cluster.allocations:
                continue
            # It holds its own name, so only a second holder can have taken that.
            if like in fitting and len(cluster.names[member.task.key]) == 1:
                continue
            if (yield from obstacles.lost_room(self._draft, self._rules, [member])) is None:
                fitting.add(like)
            elif rejection := (yield from self._lost_room(member.nomination)):
                yield from self._withdraw(member.nomination, rejection.message)

    def _examine(self, nominations: Iterable[str]) -> Steps[None]:
        """Promote each group, or withdraw it, or record what it still waits for."""
        draft = self._draft
        for nomination in nominations:
            members = members_of_nomination(draft.cluster, nomination)
            record = obstacles.short_of_room(draft.cluster, members)
            if record is None:
                record = yield from obstacles.ruled_out(draft, self._rules, members)
                if record and (rejection := (yield from self._lost_room(nomination))):
                    yield from self._withdraw(nomination, rejection.message)
                    continue
            if record:
                draft.put_if_changed(record)
            elif rejection := late_start(draft.cluster, members, draft.now_ms):
                yield from self._withdraw(nomination, rejection.message)
            else:
                yield from self._promote(nomination, members)
            yield

    def _lost_room(self, nomination: str) -> Steps[Rejection | None]:
        """Only enqueued work can be placed anew. Other work goes on waiting for overdue exits."""
        draft = self._draft
        members = members_of_nomination(draft.cluster, nomination)
        rejection = yield from obstacles.lost_room(draft, self._rules, members)
        if rejection is None or is_enqueued(draft.cluster, members):
            return rejection
        patient = draft.trial()
        for allocation in draft.cluster.stopping.values():
            if allocation.overdue:
                patient.put(allocation, overdue=False)
        if not patient.changes:
            return rejection
        return (yield from obstacles.lost_room(patient, self._rules, members))

    def _promote(self, nomination: str, members: Sequence[Allocation]) -> Steps[None]:
        draft, promoted = self._draft, lifecycle.Trigger.PROMOTED
        for member in members:
            lifecycle.advance(
                draft, member, promoted, nomination="", moved=False, start_ms=draft.now_ms
            )
            self._settled_any = True
            yield
        self._forget(nomination)

    def _withdraw(self, nomination: str, why: str, could_wait: bool = False) -> Steps[None]:
        """Moved tasks keep their new places, or they would be lost: their old ones are given up.
        If nothing else is left of the group, they do so only if it `could_wait`."""
        members, moved = members_of_nomination(self._draft.cluster, nomination), []
        _back_off_if_overdue(self._draft, members)
        for member in members:
            if member.moved:
                moved.append(member)
            else:
                lifecycle.end(self._draft, member, EndReason.WITHDRAWN, why)
            yield
        for member in moved:
            lost = yield from obstacles.lost_room(self._draft, self._rules, [member])
            if lost or not (could_wait or len(moved) < len(members)):
                lifecycle.end(self._draft, member, EndReason.WITHDRAWN, why)
        self._settled_any |= bool(members)
        self._forget(nomination)

    def _forget(self, nomination: str) -> None:
        if record := self._draft.cluster.nomination_records.get(nomination):
            self._draft.remove(record)


def _back_off_if_overdue(draft: Draft, members: Sequence[Allocation]) -> None:
    """A manager that hangs must not come back to find all its work evicted for one workload."""
    cluster, own = draft.cluster, next((each for each in members if not each.moved), None)
    workload = cluster.workloads.get(own.workload) if own else None
    nodes = filter(None, map(cluster.node_state, {each.node for each in members}))
    residents = (each for node in nodes for each in node.allocations.values())
    if own and workload and any(e.overdue and e.nomination == own.nomination for e in residents):
        rounds = workload.overdue_rounds
        wait_ms = _OVERDUE_BACKOFF_MS[min(rounds, len(_OVERDUE_BACKOFF_MS) - 1)]
        draft.put(workload, overdue_rounds=rounds + 1, evicts_after_ms=draft.now_ms + wait_ms)


def is_enqueued(cluster: Cluster, members: Iterable[Allocation]) -> bool:
    """Whether all of them would be pending again if they were withdrawn, or are moved work."""
    others = (each for each in members if not each.moved)
    workloads = ((cluster.workloads.get(each.workload), each.manager) for each in others)
    return all(workload and workload.manager == manager for workload, manager in workloads)


def members_of_nomination(cluster: Cluster, nomination: str) -> list[Allocation]:
    """Oldest first."""
    members = cluster.nominations.get(nomination, EMPTY).values()
    return sorted(members, key=lambda member: age(member.id))


def _oldest_first(draft: Draft, effects: _Effects) -> Iterator[str]:
    """The nominations to look at. The caller may promote each before it takes the next."""

    def while_clear(
        obstacle: Obstacle, line: Iterable[tuple[Age, str]]
    ) -> Iterator[tuple[Age, str]]:
        for entry in line:
            if obstacles.still_stands(draft.cluster, obstacle):
                return
            yield entry

    lines = [
        while_clear(obstacle, line)
        for place in effects.places
        for obstacle, line in draft.cluster.obstacles.get(place, EMPTY).items()
        if not obstacles.still_stands(draft.cluster, obstacle)
    ]
    last = None
    for _, nomination in heapq.merge(sorted((age(each), each) for each in effects.due), *lines):
        if nomination != last:
            yield nomination
        last = nomination
