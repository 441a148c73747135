"""Decides when each job is reconciled."""

import heapq
from collections.abc import Sequence

from schedsvc.core.controller import Controller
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
    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        self.indexes = ReplicaIndexes()
        self._dirty = dict.fromkeys(sorted(cluster.jobs))
        """In the order in which they are served."""
        self._alarms: list[tuple[int, str]] = []
        self._alarm_at: dict[str, int] = {}
        self._retry_at: dict[str, int] = {}
        """When a job's blocked steps are next tried."""
        self._retry_if_changed_at: dict[str, int] = {}
        self._patient_until_ms = now_ms + GRACE_MS if cluster.jobs else 0

    def react(self, draft: Draft, changes: Sequence[Change]) -> Steps[None]:
        return note_exits(draft, changes)

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        if not cluster.jobs and not any(type(old) is Job for old, _ in changes):
            return
        self._dirty |= dict.fromkeys(sorted(self.indexes.notice(cluster, changes)))
        if self._retry_if_changed_at and any(map(_could_make_room, changes)):
            for key, time_ms in self._retry_if_changed_at.items():
                self._retry_at[key] = time_ms
                self._set_alarm(key, time_ms)
            self._retry_if_changed_at.clear()

    def _set_alarm(self, key: str, time_ms: int) -> None:
        if time_ms < self._alarm_at.get(key, time_ms + 1):
            self._alarm_at[key] = time_ms
            heapq.heappush(self._alarms, (time_ms, key))

    def due_in_ms(self, cluster: Cluster, now_ms: int) -> int | None:
        if self._dirty:
            return 0
        return self._alarms[0][0] - now_ms if self._alarms else None

    def run(self, draft: Draft) -> Steps[None]:
        while self._alarms and self._alarms[0][0] <= draft.now_ms:
            time_ms, key = heapq.heappop(self._alarms)
            if self._alarm_at.get(key) == time_ms:
                del self._alarm_at[key]
                self._dirty[key] = None
        reconciler = Reconciler(draft, self._rules, self.indexes, STEPS_PER_PASS)
        for key in list(self._dirty):
            del self._dirty[key]
            if job := draft.cluster.jobs.get(key):
                yield from self._reconcile(draft, reconciler, job)
            else:
                self.indexes.drop(key)
                self._retry_at.pop(key, None)
            if reconciler.steps_left <= 0:
                self._dirty[key] = None
                break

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
        if blocked and key not in self._retry_at and reconciler.steps_left > 0:
            soonest_ms = now_ms + _RETRY_MS + _RETRY_MS_PER_SEAT * blocked
            self._retry_if_changed_at[key] = soonest_ms
            self._retry_at[key] = soonest_ms + _RETRY_UNPROMPTED_MS
        for time_ms in self._times(draft.cluster, replicas):
            if time_ms is not None:
                self._set_alarm(key, time_ms)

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
