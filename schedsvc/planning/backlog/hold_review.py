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
from schedsvc.state.draft import Draft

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
        if not (line.needed and _lacks_room(line.failure.reason)):
            keeper.release(workload.name)
            return None
        if workload.name not in draft.cluster.holds:
            if not self._could_hold(line, workload, line.failure.reason):
                return None
            if draft.now_ms < (due_ms := workload.enqueue_ms + keeper.times.after_ms):
                return due_ms
            self._tried[line.queue] += 1
        work, _ = pending_work(draft.cluster, workload, draft.now_ms)
        placer = Placer(keeper.rules, work.manager, self._proposal.budget_for(work.needed))
        hold = yield from keeper.renew(placer, workload, work, line.turn_ms)
        return _next_change_ms(hold, draft.now_ms) if hold else None

    def _could_hold(self, line: EquivalenceClass, workload: Workload, reason: Summary) -> bool:
        """There is no need while nothing has overtaken it, and nothing could."""
        if self._tried[line.queue] >= _NEW_HOLDS_TRIED_PER_QUEUE:
            return False
        if scope := line.scope:
            ahead = self._keeper.ahead_of(workload, line.turn_ms)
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


def _lacks_room(reason: Summary) -> bool:
    """Whether exits could let it in: on the nodes, or under a limit."""
    return reason.remedy is not Remedy.NONE and (reason.nodes > 0 or reason.code in _LIMIT_CODES)


def _next_change_ms(hold: Hold, now_ms: int) -> int:
    return min(ms for ms in (hold.start_ms, hold.lapse_ms, hold.suspends_until_ms) if ms > now_ms)
