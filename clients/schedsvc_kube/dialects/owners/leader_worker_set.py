"""LeaderWorkerSet: each leader and its workers are one gang."""

from collections.abc import Iterator
from typing import Any

from msgspec import field

from schedsvc_kube.dialects import values
from schedsvc_kube.dialects.base import Dialect, Kind, Operated, Role
from schedsvc_kube.dialects.layout import Layout
from schedsvc_kube.dialects.reading import Reading
from schedsvc_kube.objects import Pod
from schedsvc_kube.objects.base import Int32, Part
from schedsvc_kube.objects.cluster import PodTemplate

_NAME = "leaderworkerset.sigs.k8s.io/name"
_GROUP_INDEX = "leaderworkerset.sigs.k8s.io/group-index"
_SIZE = "leaderworkerset.sigs.k8s.io/size"
_LEADER = "leaderworkerset.sigs.k8s.io/leader-name"
_EXCLUSIVE = "leaderworkerset.sigs.k8s.io/exclusive-topology"
_SUBGROUP_EXCLUSIVE = "leaderworkerset.sigs.k8s.io/subgroup-exclusive-topology"


class GroupTemplate(Part):
    """One group. Its size counts the leader."""

    irrelevant = None
    size: Int32 = 1
    leader_template: PodTemplate | None = None
    worker_template: PodTemplate = field(default_factory=PodTemplate)
    volume_claim_templates: tuple[Any, ...] = ()


class LeaderWorkerSetSpec(Part):
    """So many groups."""

    irrelevant = None
    replicas: Int32 = 1
    startup_policy: str = ""
    leader_worker_template: GroupTemplate = field(default_factory=GroupTemplate)


class LeaderWorkerSet(Operated):
    """The LeaderWorkerSet of leaderworkerset.x-k8s.io."""

    spec: LeaderWorkerSetSpec = field(default_factory=LeaderWorkerSetSpec)

    def roles(self) -> Iterator[Role]:
        name, group = self.metadata.name, self.spec.leader_worker_template
        workers = group.worker_template
        for index in range(self.spec.replicas):
            labels, leader = {_NAME: name, _GROUP_INDEX: str(index)}, f"{name}-{index}"
            yield Role(name, group.leader_template or workers, 1, labels, first=index)
            yield Role(leader, workers, group.size - 1, labels, {_LEADER: leader}, first=1)

    def scheduler_names(self) -> set[str]:
        return {self.spec.leader_worker_template.worker_template.spec.scheduler_name}


def _added_later(reading: Reading, owner: LeaderWorkerSet) -> Iterator[str]:
    """What a cluster's pods have, and those from files lack."""
    for key in filter(reading.annotation, (_EXCLUSIVE, _SUBGROUP_EXCLUSIVE)):
        yield f"annotation {key} (a webhook makes it an affinity)"
    if owner.spec.leader_worker_template.volume_claim_templates:
        yield "the volumeClaimTemplates of its LeaderWorkerSet"


class LeaderWorkerSets(Dialect):
    """Pods name their set and their group in labels. Only workers name a leader."""

    gang_prefix = "leaderworkerset"
    kinds = (Kind(LeaderWorkerSet, "leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet"),)

    def gang_name(self, pod: Pod) -> str:
        labels = pod.metadata.labels
        if _NAME in labels and _GROUP_INDEX in labels:
            return f"{labels[_NAME]}-{labels[_GROUP_INDEX]}"
        return ""

    def read_gang(self, reading: Reading, name: str) -> None:
        metadata = reading.pod.metadata
        owner = reading.find_owner(LeaderWorkerSet, metadata.labels[_NAME])
        if owner is None:
            return
        if not reading.pod.admitted:
            reading.unjudged += _added_later(reading, owner)
        size = owner.spec.leader_worker_template.size
        if _SIZE in metadata.annotations:  # During a rollout, old groups have their old size.
            size = values.count(metadata.annotations[_SIZE], _SIZE, 2**31 - 1)
        if owner.spec.startup_policy != "LeaderReady" and not reading.annotation(_EXCLUSIVE):
            reading.layout = Layout(size)
        elif _LEADER in metadata.annotations:
            # They are made only once the leader has been placed.
            reading.workload += "/workers"
            reading.layout = Layout(size - 1)
