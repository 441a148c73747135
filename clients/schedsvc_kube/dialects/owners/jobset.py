"""JobSet: the Jobs that start together are one gang."""

from collections.abc import Iterator
from typing import Any

from msgspec import field
from msgspec.structs import replace

from schedsvc_kube.dialects.base import Dialect, Kind, Operated, Role
from schedsvc_kube.dialects.known import Known
from schedsvc_kube.dialects.layout import Layout
from schedsvc_kube.dialects.reading import Reading
from schedsvc_kube.objects import Job, Pod
from schedsvc_kube.objects.base import Int32, Metadata, Part
from schedsvc_kube.objects.cluster import ControllerSpec

_NAME = "jobset.sigs.k8s.io/jobset-name"
_REPLICATED_JOB = "jobset.sigs.k8s.io/replicatedjob-name"
_JOB_INDEX = "jobset.sigs.k8s.io/job-index"
_ATTEMPT = "jobset.sigs.k8s.io/restart-attempt"
_EXCLUSIVE = "alpha.jobset.sigs.k8s.io/exclusive-topology"
_BY_NODE_SELECTOR = "alpha.jobset.sigs.k8s.io/node-selector"


class JobTemplate(Part):
    """The Job that is replicated."""

    metadata: Metadata = field(default_factory=Metadata)
    spec: ControllerSpec = field(default_factory=ControllerSpec)


class ReplicatedJob(Part):
    """Jobs that are alike."""

    irrelevant = None
    name: str
    replicas: Int32 = 1
    template: JobTemplate = field(default_factory=JobTemplate)
    depends_on: tuple[Any, ...] = ()

    @property
    def size(self) -> int:
        return self.replicas * self.template.spec.pod_count


class JobSetSpec(Part):
    """Its Jobs, and the order in which they start."""

    irrelevant = None
    replicated_jobs: tuple[ReplicatedJob, ...] = ()
    startup_policy: dict[str, Any] = {}


class JobSet(Operated):
    """The JobSet of jobset.x-k8s.io."""

    spec: JobSetSpec = field(default_factory=JobSetSpec)

    def roles(self) -> Iterator[Role]:
        name = self.metadata.name
        for job in self.spec.replicated_jobs:
            spec = job.template.spec
            for index in range(job.replicas if spec.pod_count else 0):
                labels = {_NAME: name, _REPLICATED_JOB: job.name, _JOB_INDEX: str(index)}
                yield Role(f"{name}-{job.name}-{index}", spec.template, spec.pod_count, labels)

    def scheduler_names(self) -> set[str]:
        return {job.template.spec.template.spec.scheduler_name for job in self.spec.replicated_jobs}


def _gangs(jobset: JobSet, _: Known) -> dict[str, tuple[str, Layout | None]]:
    """By replicated Job: its part of the workload's name, and its layout if it is a gang.

    Pods that are made only once others have been placed cannot be in one gang with those.
    """
    in_order = jobset.spec.startup_policy.get("startupPolicyOrder") == "InOrder"
    found: dict[str, tuple[str, Layout | None]] = {}
    together = {}
    for job in jobset.spec.replicated_jobs:
        marks = jobset.metadata.annotations | job.template.metadata.annotations
        if _EXCLUSIVE in marks and _BY_NODE_SELECTOR not in marks:
            found[job.name] = (f"/{job.name}", None)
        elif in_order or job.depends_on:
            found[job.name] = (f"/{job.name}", Layout(job.size))
        else:
            together[job.name] = job.size
    return found | dict.fromkeys(together, ("", Layout.of_roles(together)))


def _add_job(reading: Reading, jobset: JobSet) -> None:
    """In files no Job stands between a pod and its JobSet, so the Job's template speaks for it."""
    for each in jobset.spec.replicated_jobs:
        if each.name == reading.subgroup:
            namespace = jobset.metadata.namespace
            job = Job(replace(each.template.metadata, name=each.name, namespace=namespace))
            reading.holders.insert(1, job)


class JobSets(Dialect):
    """Pods name their JobSet in a label."""

    gang_prefix = "jobset"
    kinds = (Kind(JobSet, "jobset.x-k8s.io/v1alpha2", "JobSet"),)

    def gang_name(self, pod: Pod) -> str:
        return pod.metadata.labels.get(_NAME, "")

    def read_gang(self, reading: Reading, name: str) -> None:
        reading.subgroup = reading.pod.metadata.labels.get(_REPLICATED_JOB, "")
        jobset = reading.find_owner(JobSet, name)
        if jobset is None:
            return
        if not reading.pod.admitted:
            _add_job(reading, jobset)
        part, layout = reading.known.derived(jobset, _gangs).get(reading.subgroup, ("/", Layout()))
        reading.workload += part
        if (attempt := reading.pod.metadata.labels.get(_ATTEMPT, "0")) != "0":
            # A restart begins anew: ranks that succeeded before it count for nothing.
            reading.workload += f"/restart.{attempt}"
        if layout:
            reading.layout = layout
        else:
            reading.warnings.append(
                f"with {_EXCLUSIVE}, a Job's pods are made only once its first is placed, "
                "so they are not a gang"
            )
            if not reading.pod.admitted:
                reading.unjudged.append(f"annotation {_EXCLUSIVE} (a webhook makes it an affinity)")
