"""Decides when each job is reconciled."""

from collections.abc import Sequence
from functools import partial

from schedsvc.core.controller import Controller
from schedsvc.core.controllers.replacements import ReplacementSearches
from schedsvc.core.write import Write
from schedsvc.model.base import Steps
from schedsvc.model.bookkeeping import Receipt
from schedsvc.model.change import Change
from schedsvc.model.job import Job, Progress
from schedsvc.placement.rules import Rules
from schedsvc.planning.jobs.exits import note_exits
from schedsvc.planning.jobs.reconcile import Reconciler
from schedsvc.planning.jobs.replica_index import ReplicaIndex, ReplicaIndexes
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft

STEPS_PER_PASS = 250
GRACE_MS = 30_000
"""No deadline fails a rollout this soon after a start: health could not be reported before it."""

# Steps that found no room are tried again after any change, but less often the more there are.
_RETRY_MS = 100
_RETRY_MS_PER_SEAT = 5
_RETRY_UNPROMPTED_MS = 30_000


class Jobs(Controller):
    """Each job has one alarm. Those that are due take turns, in passes of a bounded size."""

    def __init__(self, rules: Rules, searches: ReplacementSearches) -> None:
        self._rules, self._searches = rules, searches

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        self.indexes = ReplicaIndexes()
        self._retry_at: dict[str, int] = {}
        """When a job's blocked steps are next tried."""
        self._retry_if_changed_at: dict[str, int] = {}
        self._resting_until: dict[str, int] = {}
        """Jobs whose last pass raised."""
        self._patient_until_ms = now_ms + GRACE_MS if cluster.jobs else 0
        for key in sorted(cluster.jobs):
            self.alarms.ring(key)

    def react(self, draft: Draft, changes: Sequence[Change]) -> Steps[None]:
        return note_exits(draft, changes)

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        if not cluster.jobs and not any(type(old) is Job for old, _ in changes):
            return
        for key in sorted(self.indexes.notice(cluster, changes)):
            self.alarms.ring(key)
        if self._retry_if_changed_at and any(map(_could_make_room, changes)):
            for key, time_ms in self._retry_if_changed_at.items():
                self._retry_at[key] = time_ms
                self.alarms.by(key, time_ms)
            self._retry_if_changed_at.clear()

    def write(self) -> Write:
        return Write(self.run, places=True)

    def run(self, draft: Draft) -> Steps[None]:
        steps_left = STEPS_PER_PASS
        for key in self.alarms.take():
            if self._resting_until.get(key, 0) > draft.now_ms:
                self.alarms.by(key, self._resting_until[key])
                continue
            self._resting_until.pop(key, None)
            if job := draft.cluster.jobs.get(key):
                steps_left = yield from self._serve(draft, job, steps_left)
            else:
                self.indexes.drop(key)
                self._retry_at.pop(key, None)
            self._searches.discard_answer(key)
            if steps_left <= 0:
                self.alarms.ring(key)
                break

    def _serve(self, draft: Draft, job: Job, steps: int) -> Steps[int]:
        """Returns the steps that are left. A job that raises holds up no other."""
        trial, preemptor = draft.trial(), partial(self._searches.preempt, job.key, self.alarms)
        reconciler = Reconciler(trial, self._rules, self.indexes, steps, preemptor)
        try:
            yield from self._reconcile(trial, reconciler, job)
        except Exception as error:
            self.report_fault(f"job {job.key}", error)
            self.indexes.notice(draft.cluster, trial.changes)
            self.indexes.drop(job.key)
            self._resting_until[job.key] = draft.now_ms + _RETRY_UNPROMPTED_MS
            self.alarms.by(job.key, self._resting_until[job.key])
        else:
            draft.adopt(trial)
        return reconciler.steps_left

    def _reconcile(self, draft: Draft, reconciler: Reconciler, job: Job) -> Steps[None]:
        key, now_ms = job.key, draft.now_ms
        if self._retry_at.get(key, now_ms + 1) <= now_ms:
            del self._retry_at[key]
            self._retry_if_changed_at.pop(key, None)
            known = self.indexes.get(key)
            for group in known.groups.values() if known else ():
                group.unblock()
        replicas = yield from reconciler.reconcile(job, patient=now_ms < self._patient_until_ms)
        blocked = sum(len(group.blocked) for group in replicas.groups.values())
        if blocked and key not in self._retry_at and reconciler.may_go_on:
            soonest_ms = now_ms + _RETRY_MS + _RETRY_MS_PER_SEAT * blocked
            self._retry_if_changed_at[key] = soonest_ms
            self._retry_at[key] = soonest_ms + _RETRY_UNPROMPTED_MS
        # What is overdue is not dealt with before the search has answered, which wakes the job.
        for time_ms in () if reconciler.awaits_search else self._times(draft.cluster, replicas):
            self.alarms.by(key, time_ms)

    def _times(self, cluster: Cluster, replicas: ReplicaIndex) -> list[int | None]:
        times = [self._retry_at.get(replicas.job.key)]
        for name, group in replicas.groups.items():
            times.append(group.wake_ms)
            progress = cluster.progress.get(Progress.key_of(replicas.job.key, name))
            if progress and progress.deadline_ms is not None:
                times.append(max(progress.deadline_ms, self._patient_until_ms))
        return times


def _could_make_room(change: Change) -> bool:
    return type(change[1] or change[0]) not in (Progress, Receipt)
