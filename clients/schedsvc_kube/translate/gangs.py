"""The members of a gang that are done, and so count towards its minimum without running."""

import collections
import itertools
from collections.abc import Collection, Iterator, Mapping

from schedsvc.v1.task_pb2 import Workload
from schedsvc_kube.dialects.reader import Reader
from schedsvc_kube.objects import Job, Pod


def has_succeeded(pod: Pod) -> bool:
    """A pod that was deleted may also end with the exit code 0, but has not done its work."""
    return pod.status.phase == "Succeeded" and not pod.terminating


def add_done_members(
    workload: Workload,
    live: Collection[Pod],
    succeeded: Collection[Pod],
    jobs: Mapping[str, Job],
    reader: Reader,
) -> None:
    """The pods are its gang's. More than the minimum in a subgroup would change nothing."""
    most, leaves = workload.terms.min_tasks, _leaves(workload)
    of_this_run = ((pod, pod.metadata.name) for pod in _of_this_run(live, succeeded))
    subgroups: dict[str, str | None] = {}
    counts: collections.Counter[str] = collections.Counter()
    for pod, name in itertools.chain(of_this_run, _given_up(live, jobs, most)):
        kin = pod.job_key or f"pod {name}"  # A Job's pods are alike, and may be very many.
        if kin not in subgroups:
            reading = reader.read(pod)
            belongs = reading.workload == workload.name
            subgroups[kin] = reading.subgroup if belongs and reading.subgroup in leaves else None
        if (subgroup := subgroups[kin]) is not None and counts[subgroup] < most:
            counts[subgroup] += 1
            namespace = pod.metadata.namespace
            workload.succeeded_tasks.add(namespace=namespace, name=name, subgroup=subgroup)
        if counts[""] == most:
            return


def _leaves(workload: Workload) -> set[str]:
    """A pod that has ended may name a subgroup that the live ones no longer know of."""
    parents = {each.parent for each in workload.subgroups}
    return {each.name for each in workload.subgroups} - parents or {""}


def _of_this_run(live: Collection[Pod], succeeded: Collection[Pod]) -> Iterator[Pod]:
    """A PodGroup may serve one run after another, as a CronJob's does, and old pods linger.

    A pod is of this run if it has the owner of a live one, or ended after this run began.
    """
    owners = {_owner_id(pod) for pod in live} - {None}
    kin = [pod for pod in succeeded if _owner_id(pod) in owners]
    began = min((pod.metadata.creation_timestamp for pod in (*live, *kin)), default="")
    for pod in succeeded:
        ended = max((each.last_transition_time or "" for each in pod.status.conditions), default="")
        if _owner_id(pod) in owners or ended > began:
            yield pod


def _owner_id(pod: Pod) -> tuple[str, str] | None:
    return (owner.name, owner.uid) if (owner := pod.owner) else None


def _given_up(
    live: Collection[Pod], jobs: Mapping[str, Job], most: int
) -> Iterator[tuple[Pod, str]]:
    """An index that has failed for good gets no new pod, and its Job goes on without it.

    Gives a name for each, with another pod of its Job.
    """
    by_job = {pod.job_key: pod for pod in live}
    for key in sorted(by_job.keys() & jobs.keys()):
        spans = (each.partition("-") for each in jobs[key].status.failed_indexes.split(",") if each)
        indexes = (n for first, _, last in spans for n in range(int(first), int(last or first) + 1))
        for index in itertools.islice(indexes, most):
            yield by_job[key], f"{jobs[key].metadata.name}:{index}"  # No pod's name has a colon.
