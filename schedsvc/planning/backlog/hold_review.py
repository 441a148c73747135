"""Decides, cheaply, for which of the workloads that go on waiting a hold is planned."""

from collections import Counter

from schedsvc.model.base import Steps
from schedsvc.model.rejection import Remedy, Summary
from schedsvc.model.workload import Hold, Workload
from schedsvc.placement.plugins.holds import HELD, LIMIT_HELD
from schedsvc.placement.quota import BoundKind
from schedsvc.planning.backlog.equivalence import EquivalenceClass
from schedsvc.planning.backlog.listeners import Listeners
from schedsvc.planning.backlog.triage import Triage
from schedsvc.planning.holds import HoldKeeper
from schedsvc.planning.placer import Placer
from schedsvc.planning.proposal import Proposal
from schedsvc.planning.work import pending_work
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.maps import EMPTY

_NEW_HOLDS_TRIED_PER_QUEUE = 16
_LIMIT_CODES = {LIMIT_HELD.code, *(kind.value for kind in BoundKind)}


class HoldReview:
    """Serves one pass."""

    def __init__(
        self,
        draft: Draft,
        keeper: HoldKeeper,
        triage: Triage,
        listeners: Listeners,
        proposal: Proposal,
    ) -> None:
        self._draft, self._keeper, self._triage = draft, keeper, triage
        self._listeners, self._proposal = listeners, proposal
        self._tried: Counter[str] = Counter()

    def review(self, line: EquivalenceClass, workload: Workload) -> Steps[int | None]:
        """Makes, renews or drops the hold of a line's first. Returns when to do so again."""
        draft, keeper = self._draft, self._keeper
        assert line.failure is not None
        is_stopping = workload.name in draft.cluster.members and _is_suspended(draft.cluster, line)
        if not (line.needed and (is_stopping or _lacks_room(line.failure.reason))):
            keeper.release(workload.name)
            return None
        if workload.name not in draft.cluster.holds:
            if not self._could_hold(line, workload, line.failure.reason):
                return None
            if draft.now_ms < (due_ms := workload.enqueue_ms + keeper.times.after_ms):
                return due_ms
            self._tried[line.queue] += 1
        hold = yield from self._renew(line, workload)
        return _next_change_ms(hold, draft.now_ms) if hold else None

    def hold_before_other_users(self, line: EquivalenceClass) -> Steps[None]:
        """For work that has just been suspended. Where users take turns, others may be served
        before it, and would take the room that it left."""
        cluster = self._draft.cluster
        if _is_suspended(cluster, line) and not cluster.queues[line.queue].skip_user_turns:
            yield from self._renew(line, cluster.workloads[line.first()[-1]])

    def _renew(self, line: EquivalenceClass, workload: Workload) -> Steps[Hold | None]:
        work, _ = pending_work(self._draft.cluster, workload, self._draft.now_ms)
        placer = Placer(self._keeper.rules, work.manager, self._proposal.budget_for(work.needed))
        return self._keeper.renew(placer, workload, work, line.turn)

    def _could_hold(self, line: EquivalenceClass, workload: Workload, reason: Summary) -> bool:
        """There is no need while nothing has overtaken it, and nothing could."""
        if self._tried[line.queue] >= _NEW_HOLDS_TRIED_PER_QUEUE:
            return False
        if scope := line.scope:
            ahead = self._keeper.ahead_of(workload, line.turn.at_ms)
            if any(not scope.nodes.isdisjoint(hold.nodes) for hold in ahead):
                return False
        if self._listeners.is_overtaken(line, workload):
            return True
        if reason.cause and reason.code in _LIMIT_CODES and reason.cause.available == 0:
            return False
        return self._triage.has_idle_room(self._draft.cluster, line)


def names_a_hold(reason: Summary) -> bool:
    rejections = (reason.cause, *(rejection for rejection, _ in reason.counts))
    return any(each and each.plugin == HELD.plugin for each in rejections)


def _is_suspended(cluster: Cluster, line: EquivalenceClass) -> bool:
    """A gang counts from its first exit, or its room would be taken while the rest of it stops."""
    queue, name = cluster.queues.get(line.queue), line.first()[-1]
    if not (line.served_ms and queue and queue.suspend_after_ms is not None):
        return False
    members = cluster.members.get(name, EMPTY).values()
    is_leaving = all(each.evicted and not each.overdue for each in members)
    return is_leaving and name in cluster.pending_by_workload


def _lacks_room(reason: Summary) -> bool:
    """Whether exits could let it in: on the nodes, or under a limit."""
    return reason.remedy is not Remedy.NONE and (reason.nodes > 0 or reason.code in _LIMIT_CODES)


def _next_change_ms(hold: Hold, now_ms: int) -> int:
    return min(ms for ms in (hold.start_ms, hold.lapse_ms, hold.suspends_until_ms) if ms > now_ms)
