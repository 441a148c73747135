"""The members of a gang that are done, and so count towards its minimum without running."""

import itertools
from collections.abc import Collection, Iterator, Mapping

from schedsvc.v1.task_pb2 import SucceededTask
from schedsvc_kube.objects import Job, Pod


def has_succeeded(pod: Pod) -> bool:
    """A pod that was deleted may also end with the exit code 0, but has not done its work."""
    return pod.status.phase == "Succeeded" and not pod.terminating


def done_members(
    live: Collection[Pod], succeeded: Collection[Pod], jobs: Mapping[str, Job], minimum: int
) -> list[SucceededTask]:
    """At most `minimum` of them, since more would change nothing."""
    done = itertools.chain(_of_this_run(live, succeeded), _given_up(live, jobs))
    return list(itertools.islice(done, minimum))


def job_key(pod: Pod) -> str:
    owner = pod.owner
    return f"{pod.metadata.namespace}/{owner.name}" if owner and owner.kind == "Job" else ""


def _of_this_run(live: Collection[Pod], succeeded: Collection[Pod]) -> Iterator[SucceededTask]:
    """A PodGroup may serve one run after another, as a CronJob's does, and old pods linger.

    A pod is of this run if it has the owner of a live one, or ended after this run began.
    """
    owners = {_owner_id(pod) for pod in live} - {None}
    kin = [pod for pod in succeeded if _owner_id(pod) in owners]
    began = min((pod.metadata.creation_timestamp for pod in (*live, *kin)), default="")
    for pod in succeeded:
        ended = max((each.last_transition_time or "" for each in pod.status.conditions), default="")
        if _owner_id(pod) in owners or ended > began:
            yield SucceededTask(namespace=pod.metadata.namespace, name=pod.metadata.name)


def _owner_id(pod: Pod) -> tuple[str, str] | None:
    return (owner.name, owner.uid) if (owner := pod.owner) else None


def _given_up(live: Collection[Pod], jobs: Mapping[str, Job]) -> Iterator[SucceededTask]:
    """An index that has failed for good gets no new pod, and its Job goes on without it."""
    for key in sorted({job_key(pod) for pod in live} & jobs.keys()):
        metadata = jobs[key].metadata
        for span in filter(None, jobs[key].status.failed_indexes.split(",")):
            first, _, last = span.partition("-")
            for index in range(int(first), int(last or first) + 1):
                # No pod has a colon in its name.
                yield SucceededTask(namespace=metadata.namespace, name=f"{metadata.name}:{index}")
