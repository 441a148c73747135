"""Decides who has a hold, and keeps each hold where its room comes free soonest.

Expected ends can be wrong, and a hold that always followed them could be put off for ever. So a
hold has terms, each longer than the last. Within a term it moves only to start sooner than it has
yet been promised, and only work from before the term can lengthen its time for backfill.
"""

from collections import defaultdict
from typing import NamedTuple

from schedsvc.model.base import Steps
from schedsvc.model.workload import Hold, Workload
from schedsvc.placement.entitlement import is_entitled
from schedsvc.placement.forced_exits import leaves_ms
from schedsvc.placement.order import Turn
from schedsvc.placement.plugins.windows import booked_rows, window_checks
from schedsvc.placement.quota import effective_priority
from schedsvc.placement.timeline import staying
from schedsvc.planning.holds.earliest import Berth, EarliestRoom
from schedsvc.planning.placer import Placer
from schedsvc.planning.shares import FairShares
from schedsvc.planning.suspension import least_run_ms
from schedsvc.planning.work import Work
from schedsvc.state.draft import Draft
from schedsvc.state.table import Mask

_TRIES_AROUND_WINDOWS = 4
_WAITS_PER_TERM = 4
"""A term lasts this part of what its workload has waited."""
_RELIES_ON_SUSPENSION_MS = 48 * 3_600_000


class HoldTimes(NamedTuple):
    """The server's settings for holds."""

    after_ms: int
    """How long a workload waits before room is held for it."""
    least_ms: int
    """The shortest term."""


class HoldKeeper:
    """Serves one pass. Of a queue's workloads that want the same nodes, the first has the hold."""

    def __init__(self, draft: Draft, shares: FairShares, times: HoldTimes) -> None:
        self._draft, self._shares, self.rules, self.times = draft, shares, shares.rules, times
        self._by_queue: defaultdict[str, dict[str, Hold]] | None = None

    def _holds_of(self, queue: str) -> dict[str, Hold]:
        if self._by_queue is None:
            self._by_queue = defaultdict(dict)
            for name, hold in self._draft.cluster.holds.items():
                self._by_queue[hold.queue][name] = hold
        return self._by_queue[queue]

    def ahead_of(self, workload: Workload, turn_ms: int) -> list[Hold]:
        """The holds of those who go before it in its queue."""
        cluster, holds = self._draft.cluster, self._holds_of(workload.terms.queue)
        if not holds:
            return []
        place = (-effective_priority(cluster, workload.terms), turn_ms, workload.ticket)
        return [
            hold
            for name, hold in holds.items()
            if name != workload.name
            and (-hold.priority, hold.turn_ms, cluster.workloads[name].ticket) < place
        ]

    def release(self, name: str) -> None:
        if hold := self._draft.cluster.holds.get(name):
            self._holds_of(hold.queue).pop(name, None)
            self._draft.remove(hold)

    def renew(
        self, placer: Placer, workload: Workload, work: Work, turn: Turn
    ) -> Steps[Hold | None]:
        """Gives a workload that lacks room its hold as of now, or takes it away."""
        hold = yield from self._planned(placer, workload, work, turn)
        if hold is None:
            self.release(workload.name)
            return None
        if (old := self._draft.cluster.holds.get(workload.name)) and old.queue != hold.queue:
            self.release(workload.name)
        self._draft.put_if_changed(hold)
        self._holds_of(hold.queue)[workload.name] = hold
        return hold

    def _planned(
        self, placer: Placer, workload: Workload, work: Work, turn: Turn
    ) -> Steps[Hold | None]:
        draft, name = self._draft, workload.name
        search, table = EarliestRoom(draft, placer, work), draft.cluster.table()
        suitable, ahead = search.suitable, self.ahead_of(workload, turn.at_ms)
        if any((table.named(hold.nodes) & suitable).any() for hold in ahead):
            return None
        old = draft.cluster.holds.get(name)
        if old is None or draft.now_ms >= old.lapse_ms or not old.since_ms:
            if (yield from self._is_over_share(work)):
                return None
            old = None
        allowed = self._open_to(search, work, suitable)
        berth = yield from self._outside_windows(search, work, allowed)
        if berth is None:
            return None
        if old and berth.start_ms > old.soonest_ms and not berth.kept.keys() <= set(old.nodes):
            held = allowed & draft.cluster.table().named(old.nodes)
            stay = yield from self._outside_windows(search, work, held)
            berth, old = (stay, old) if stay else (berth, None)
        for other in list(self._holds_of(work.terms.queue).values()):
            is_behind = other.workload != name and other not in ahead
            if is_behind and not berth.kept.keys().isdisjoint(other.nodes):
                self.release(other.workload)
        return self._record(workload, berth, turn, old)

    def _is_over_share(self, work: Work) -> Steps[bool]:
        """A queue that has more than its due is not starving."""
        cluster = self._draft.cluster
        if len(cluster.pending_shapes) < 2:
            return False
        shapes = frozenset(member.task.shape for member in work.members)
        contest = yield from self._shares.contest_on_all(cluster, shapes)
        return any(
            division.used(cluster, account) > division.share.get(account, 0)
            for account in self._shares.tree(cluster).path(work.terms.queue)
            for division in contest.divisions
            if division.is_scarce
        )

    def _outside_windows(
        self, search: EarliestRoom, work: Work, allowed: Mask
    ) -> Steps[Berth | None]:
        """The earliest room on nodes that no window bars it from, either now or by then."""
        allowed = allowed & ~self._booked(work, self._draft.now_ms)
        for _ in range(_TRIES_AROUND_WINDOWS):
            berth = yield from search.find(allowed)
            if berth is None or not self._draft.cluster.windows:
                return berth
            booked = self._booked(work, berth.start_ms)
            if not (booked & self._draft.cluster.table().named(berth.kept)).any():
                return berth
            allowed &= ~booked
        return None

    def _booked(self, work: Work, start_ms: int) -> Mask:
        cluster = self._draft.cluster
        rows = cluster.table().named(())
        kinds = {each.task.shape: each for each in work.members} if cluster.windows else {}
        for member in kinds.values():
            for check in window_checks(cluster, member, start_ms):
                rows = rows | booked_rows(cluster.table(), check.windows)
        return rows

    def _open_to(self, search: EarliestRoom, work: Work, suitable: Mask) -> Mask:
        """Its nodes, but for those of other queues' holds that would not yield to it."""
        cluster, terms = self._draft.cluster, work.terms
        table, allowed = cluster.table(), suitable.copy()
        for hold in cluster.holds.values() if not terms.critical else ():
            if hold.queue != terms.queue and not hold.resting:
                rows = [table.rows[node] for node in hold.nodes if node in table.rows]
                if allowed[rows].any() and not is_entitled(
                    cluster, terms.queue, search.least_charge(), hold.queue
                ):
                    allowed[rows] = False
        return allowed

    def _record(self, workload: Workload, berth: Berth, turn: Turn, old: Hold | None) -> Hold:
        """`old` is the hold whose term goes on."""
        cluster, now_ms, terms = self._draft.cluster, self._draft.now_ms, workload.terms
        term_ms = max(self.times.least_ms, (now_ms - workload.enqueue_ms) // _WAITS_PER_TERM)
        nodes = tuple(sorted(berth.kept))
        whole = {node for node in old.nodes if old.kept_on(node) is None} if old else ()
        can_suspend = least_run_ms(cluster, terms) is not None
        return Hold(
            workload.name,
            nodes,
            effective_priority(cluster, terms),
            self._backfill_until_ms(berth, old),
            old.lapse_ms if old else now_ms + term_ms,
            queue=terms.queue,
            kept=tuple(None if node in whole else berth.kept[node] for node in nodes),
            start_ms=berth.start_ms,
            since_ms=old.since_ms if old else now_ms,
            soonest_ms=min(old.soonest_ms, berth.start_ms) if old else berth.start_ms,
            turn_ms=turn.at_ms,
            suspends_after_turn_ms=turn.suspends_after_ms,
            suspends_until_ms=workload.enqueue_ms + _RELIES_ON_SUSPENSION_MS if can_suspend else 0,
            charge=berth.charge,
            user=terms.user,
            non_preemptible=terms.non_preemptible,
        )

    def _backfill_until_ms(self, berth: Berth, old: Hold | None) -> int:
        if old is None or berth.start_ms <= old.backfill_until_ms:
            return berth.start_ms
        cluster, now_ms = self._draft.cluster, self._draft.now_ms
        residents = (each for node in berth.kept for each in staying(cluster.nodes[node]))
        ends = (leaves_ms(cluster, e, now_ms) for e in residents if e.start_ms <= old.since_ms)
        return max([old.backfill_until_ms, *(end for end in ends if end <= berth.start_ms)])
