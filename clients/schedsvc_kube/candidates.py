"""Pods from files that are to be placed."""

import dataclasses
from collections.abc import Iterable

from schedsvc.v1.task_pb2 import Task, Terms, Workload
from schedsvc_kube.admission import Admission
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.loading import Sourced
from schedsvc_kube.manifests import Manifests
from schedsvc_kube.objects import Pod
from schedsvc_kube.translate import gangs, pods


@dataclasses.dataclass(frozen=True)
class Candidate:
    pod: Pod
    origin: str
    task: Task
    terms: Terms
    unjudged: list[str]
    """Constraints that `task` leaves out."""
    fits_nowhere: str
    """A cause, if one rules out every node."""
    held_back: str
    """A cause, if one keeps it from being placed even where it fits."""

    @property
    def key(self) -> str:
        return self.pod.key


def candidate(given: Pod, manifests: Manifests, admission: Admission) -> Candidate:
    around = admission.around
    with manifests.about(given):
        if not given.spec.containers:
            raise ManifestError("spec.containers: is required")
        pod = admission.admit(given)
        unjudged = [
            *pods.unjudged(pod, around),
            *(f"unknown field {path}" for path in manifests.unknown_fields(pod)),
            *filter(None, [admission.missing_runtime_class(pod)]),
        ]
        return Candidate(
            pod,
            manifests.origin(pod),
            pods.task(pod, around),
            pods.terms(pod, around),
            unjudged,
            pods.claim_obstacle(pod, around),
            pods.admission_obstacle(pod, around) or admission.missing_priority_class(pod),
        )


def workloads(candidates: Iterable[Candidate], manifests: Manifests) -> list[Sourced[Workload]]:
    """A gang's pods that have succeeded are looked for in `manifests`."""
    members: dict[str, list[Candidate]] = {}
    for each in candidates:
        members.setdefault(pods.workload_name(each.pod), []).append(each)
    known: dict[str, list[Pod]] = {}
    for pod in filter(pods.group_key, manifests.of(Pod).values()):
        known.setdefault(pods.workload_name(pod), []).append(pod)
    found = []
    for name, group in members.items():
        workload = pods.workload(name, [(each.task, each.terms) for each in group])
        if succeeded := [*filter(gangs.has_succeeded, known.get(name, ()))]:
            live = [each.pod for each in group] + [pod for pod in known[name] if not pod.finished]
            done = gangs.done_members(live, succeeded, {}, workload.terms.min_tasks)
            workload.succeeded_tasks.extend(done)
        found.append(Sourced(group[0].origin, workload))
    return found
