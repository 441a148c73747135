"""Which indexes a group's replicas have once its count changes.

They are 0 to count - 1, unless `stop_unhealthy_first` has spared a higher one. A replica never
changes its index, because what it was launched with may depend on it.
"""

from itertools import count, islice

from msgspec.structs import replace

from schedsvc.model.base import Steps
from schedsvc.model.job import Job
from schedsvc.planning.jobs.desired import DesiredGroup, desired_groups
from schedsvc.planning.jobs.replica_diff import ReplicaSlot
from schedsvc.state.draft import Draft
from schedsvc.state.maps import EMPTY


def with_indexes(draft: Draft, job: Job, old: Job | None) -> Steps[Job]:
    """The new version of a job, with each group's indexes chosen. `old` is the one that ran."""
    rollouts = []
    for desired in desired_groups(job):
        before = DesiredGroup.of(old, desired.spec.name) if old else None
        gaps, extras = yield from _choose(draft, desired, before)
        rollouts.append(replace(desired.rollout, gaps=gaps, extras=extras))
    return replace(job, rollouts=tuple(rollouts))


def _choose(
    draft: Draft, desired: DesiredGroup, before: DesiredGroup | None
) -> Steps[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The gaps and extras. Scaling up takes the lowest free indexes."""
    spares_healthy = desired.spec.update.stop_unhealthy_first
    if not (spares_healthy or (before and before.rollout.gaps)):
        return (), ()
    known = list(before.indexes()) if before else (yield from _reported(draft, desired))
    if spares_healthy and len(known) > desired.count:
        ranks = {}
        for index in known:
            ranks[index] = ReplicaSlot(draft.cluster, desired, index, draft.now_ms).scaling_rank()
            yield
        known.sort(key=ranks.__getitem__)
    kept = set(known[: desired.count])
    free = (index for index in count() if index not in kept)
    kept.update(list(islice(free, desired.count - len(kept))))
    gaps = tuple(index for index in range(desired.count) if index not in kept)
    return gaps, tuple(sorted(index for index in kept if index >= desired.count))


def _reported(draft: Draft, desired: DesiredGroup) -> Steps[list[int]]:
    """The indexes of replicas that run before their job is put, as after a lost store."""
    found = []
    for group, index in sorted(draft.cluster.replica_names.get(desired.job.key, EMPTY)):
        slot = ReplicaSlot(draft.cluster, desired, index, draft.now_ms)
        if group == desired.spec.name and slot.holders(False):
            found.append(index)
        yield
    return found
