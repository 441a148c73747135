"""Learns from each exit how long a user's work runs."""

import heapq
from collections.abc import Sequence

from schedsvc.core.controller import Controller
from schedsvc.model.allocation import Allocation, EndReason
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.model.runtimes import NEVER_MS, PastRun, RunHistory
from schedsvc.placement.lifecycle import NOT_LAUNCHED
from schedsvc.placement.runtimes import end_of, run_of, served_ms
from schedsvc.state.draft import Draft

MAX_RUNS = 32
MAX_HISTORIES = 10_000
"""Beyond these, the users who have finished nothing for longest are forgotten."""
_ENDS_OF_A_RUN = (EndReason.EXITED, EndReason.FAILED)


class RunHistories(Controller):
    """It adds to the commit that reports the exit, so what is learnt is stored with it."""

    minds_starts = False

    def react(self, draft: Draft, changes: Sequence[Change]) -> Steps[None]:
        runs: dict[tuple[str, str], dict[str, PastRun]] = {}
        for old, new in changes:
            if type(new) is Allocation and new.end_reason in _ENDS_OF_A_RUN:
                if type(old) is Allocation and (name := _finished(draft, old)):
                    run = run_of(old.task.shape, old.terms, served_ms(old, draft.now_ms))
                    runs.setdefault((old.terms.queue, old.terms.user), {})[name] = run
                yield
        for (queue, user), latest in runs.items():
            known = draft.cluster.run_histories.get(RunHistory.key_of(queue, user))
            kept = (*reversed(latest.values()), *(known.runs if known else ()))
            draft.put(RunHistory(queue, user, kept[:MAX_RUNS], revision=draft.revision))
            yield
        histories = draft.cluster.run_histories
        if len(histories) > MAX_HISTORIES:
            count = len(histories) - MAX_HISTORIES * 9 // 10
            for oldest in heapq.nsmallest(count, histories.values(), lambda e: (e.revision, e.key)):
                draft.remove(oldest)
                yield


def _finished(draft: Draft, left: Allocation) -> str:
    """The name of the run that this exit completes, if any. A gang is one run."""
    if left.evicted or left.state in NOT_LAUNCHED or end_of(left)[0] == NEVER_MS:
        return ""
    if (left.terms.min_tasks or 1) == 1:
        return left.id
    return "" if left.workload in draft.cluster.members else left.workload
