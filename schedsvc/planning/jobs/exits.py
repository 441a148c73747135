"""Remembers the replicas that end by themselves, in the commit that reports it."""

from collections.abc import Sequence

from schedsvc.model.allocation import Allocation, EndReason, State
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.model.job import Exit, ReplicaName
from schedsvc.placement.runtimes import out_of_time_ms
from schedsvc.planning.jobs.desired import DesiredGroup, version_of
from schedsvc.state.draft import Draft

STEADY_MS = 600_000
"""A service's replica that has run this long starts its count of failures afresh."""


def note_exits(draft: Draft, changes: Sequence[Change]) -> Steps[None]:
    if not draft.cluster.jobs:
        return
    for old, new in changes:
        if type(new) is Allocation and new.end_reason in (EndReason.EXITED, EndReason.FAILED):
            assert isinstance(old, Allocation)
            if old.state is not State.STOPPING or old.winding_down:
                _note(draft, new, new.end_reason is EndReason.EXITED)
            elif not old.evicted and out_of_time_ms(old) <= draft.now_ms:
                _note(draft, new, succeeded=False)  # Or it would be run again for ever.
            yield


def _note(draft: Draft, ended: Allocation, succeeded: bool) -> None:
    task, cluster = ended.task, draft.cluster
    name = ReplicaName.parse(task.key)
    job = cluster.jobs.get(name.job) if name else None
    if name is None or job is None or job.stopped:
        return
    desired = DesiredGroup.of(job, name.group)
    last = cluster.exits.get(Exit.key_of(task.key, task.canary))
    if desired.removed or ended.manager != job.manager or (last and not last.failures):
        return
    version = version_of(task)
    if job.spec.batch and succeeded and not task.canary:
        failures = 0
    else:
        steady = not job.spec.batch and draft.now_ms - ended.start_ms >= STEADY_MS
        failures = 1 + (last.failures if last and last.version == version and not steady else 0)
    draft.put(Exit(task.key, task.canary, version, draft.now_ms, ended.node, failures))
