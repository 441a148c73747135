"""Pods from files that are to be placed."""

import dataclasses
from collections.abc import Iterable

from schedsvc.v1.task_pb2 import Task, Terms, Workload
from schedsvc_kube.admission import Admission
from schedsvc_kube.dialects.reader import Reader, gang_of_workload, kin_of
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.loading import Sourced
from schedsvc_kube.manifests import Manifests
from schedsvc_kube.objects import Pod
from schedsvc_kube.translate import gangs, pods


@dataclasses.dataclass(frozen=True)
class Candidate:
    pod: Pod
    origin: str
    workload: str
    member: pods.Member
    unjudged: list[str]
    """Constraints that `task` leaves out."""
    fits_nowhere: str
    """A cause, if one rules out every node."""
    held_back: str
    """A cause, if one keeps it from being placed even where it fits."""
    warnings: list[str]
    """Wishes that are not honoured, and do not keep it from being placed."""

    @property
    def task(self) -> Task:
        return self.member.task

    @property
    def terms(self) -> Terms:
        return self.member.terms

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
            pods.workload_name(pod, around),
            pods.member(pod, around),
            unjudged,
            pods.claim_obstacle(pod, around),
            pods.admission_obstacle(pod, around) or admission.missing_priority_class(pod),
            around.reader.read(pod).warnings,
        )


def warnings_of(candidates: Iterable[Candidate]) -> list[str]:
    """Each is given once for a workload or a controller, however many pods it has."""
    found: dict[tuple[str, str], str] = {}
    for each in candidates:
        owner = each.pod.owner
        kin = f"{owner.kind} {each.pod.metadata.namespace}/{owner.name}" if owner else each.workload
        for warning in each.warnings:
            found.setdefault((kin, warning), f"{each.origin}: {warning}")
    return list(found.values())


def workloads(candidates: Iterable[Candidate], reader: Reader) -> list[Sourced[Workload]]:
    """A gang's pods that have succeeded are looked for among the reader's."""
    members: dict[str, list[Candidate]] = {}
    for each in candidates:
        members.setdefault(each.workload, []).append(each)
    succeeded: dict[str, list[Pod]] = {}
    for pod in filter(gangs.has_succeeded, reader.known.of(Pod).values()):
        succeeded.setdefault(kin_of(pod), []).append(pod)
    found = []
    for name, group in members.items():
        workload = pods.workload(name, [each.member for each in group])
        if done := succeeded.get(gang := gang_of_workload(name)):
            live = reader.known.members.get(gang, {}).values()
            gangs.add_done_members(workload, live, done, {}, reader)
        found.append(Sourced(group[0].origin, workload))
    return found
