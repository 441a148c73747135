"""Kubeflow's PyTorchJob: the master and its workers are one gang."""

from collections.abc import Iterator

from msgspec import field

from schedsvc_kube.dialects.base import Dialect, Kind, Operated, Role
from schedsvc_kube.dialects.known import Known
from schedsvc_kube.dialects.layout import Layout
from schedsvc_kube.dialects.priority import use_priority_class
from schedsvc_kube.dialects.reading import Reading
from schedsvc_kube.objects import Pod
from schedsvc_kube.objects.base import Int32, Part
from schedsvc_kube.objects.cluster import PodTemplate

_JOB, _TYPE = "training.kubeflow.org/job-name", "training.kubeflow.org/replica-type"


class ReplicaSpec(Part):
    """The master, or the workers."""

    irrelevant = None
    replicas: Int32 = 1
    template: PodTemplate = field(default_factory=PodTemplate)


class ElasticPolicy(Part):
    """How few workers will do."""

    irrelevant = None
    min_replicas: Int32 | None = None


class GangTerms(Part):
    """What the operator would copy to a PodGroup."""

    irrelevant = None
    min_available: Int32 | None = None
    queue: str = ""
    priority_class: str = ""


class RunPolicy(Part):
    """Only its scheduling policy matters here."""

    irrelevant = None
    scheduling_policy: GangTerms = field(default_factory=GangTerms)


class PyTorchJobSpec(Part):
    """Its replica types are "Master" and "Worker"."""

    irrelevant = None
    pytorch_replica_specs: dict[str, ReplicaSpec] = {}
    elastic_policy: ElasticPolicy = field(default_factory=ElasticPolicy)
    run_policy: RunPolicy = field(default_factory=RunPolicy)


class PyTorchJob(Operated):
    """The PyTorchJob of kubeflow.org."""

    spec: PyTorchJobSpec = field(default_factory=PyTorchJobSpec)

    def roles(self) -> Iterator[Role]:
        name = self.metadata.name
        for kind, each in self.spec.pytorch_replica_specs.items():
            labels = {_JOB: name, _TYPE: kind.lower()}
            yield Role(f"{name}-{kind.lower()}", each.template, each.replicas, labels)


def _layout(job: PyTorchJob, _: Known) -> Layout:
    spec = job.spec
    sizes = {kind.lower(): each.replicas for kind, each in spec.pytorch_replica_specs.items()}
    total, fewest = (
        spec.run_policy.scheduling_policy.min_available,
        spec.elastic_policy.min_replicas,
    )
    if "worker" in sizes and (total is not None or fewest is not None):
        sizes["worker"] = min(sizes["worker"], fewest or 0)
    return Layout.of_roles(sizes, total or 0)


class PyTorchJobs(Dialect):
    """Pods are owned by their PyTorchJob."""

    gang_prefix = "pytorchjob"
    kinds = (Kind(PyTorchJob, "kubeflow.org/v1", "PyTorchJob"),)

    def gang_name(self, pod: Pod) -> str:
        owner = pod.owner
        return owner.name if owner and owner.kind == "PyTorchJob" else ""

    def read_gang(self, reading: Reading, name: str) -> None:
        reading.subgroup = reading.pod.metadata.labels.get(_TYPE, "").lower()
        if job := reading.find_owner(PyTorchJob, name):
            reading.layout = reading.known.derived(job, _layout)
            terms = job.spec.run_policy.scheduling_policy
            reading.queue = terms.queue
            use_priority_class(reading, terms.priority_class)
