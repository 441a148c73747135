"""Kubernetes' own gangs: a pod's `schedulingGroup`, and its PodGroup."""

import datetime
from typing import Any

from msgspec import field

from schedsvc_kube.dialects.base import Dialect, Group, Kind, Progress
from schedsvc_kube.dialects.layout import Layout, locality
from schedsvc_kube.dialects.priority import use_priority_class
from schedsvc_kube.dialects.reading import Reading
from schedsvc_kube.objects import Pod
from schedsvc_kube.objects.base import Int32, Part

_SCHEDULED = "PodGroupScheduled"


class GangPolicy(Part):
    """Without it, the group's pods start one by one."""

    min_count: Int32 = 1


class SchedulingPolicy(Part):
    """Either `basic` or `gang`."""

    irrelevant = "basic"
    gang: GangPolicy = field(default_factory=GangPolicy)


class TopologyKey(Part):
    """A node label."""

    key: str


class SchedulingConstraints(Part):
    """The node labels that all the group's pods must share."""

    topology: tuple[TopologyKey, ...] = ()


class UpstreamGroupSpec(Part):
    """Its template has been copied into it."""

    irrelevant = "podGroupTemplateRef"
    scheduling_policy: SchedulingPolicy = field(default_factory=SchedulingPolicy)
    scheduling_constraints: SchedulingConstraints = field(default_factory=SchedulingConstraints)
    priority: Int32 | None = None
    priority_class_name: str = ""
    disruption_mode: Any = None
    resource_claims: tuple[Any, ...] = ()


class UpstreamPodGroup(Group):
    """The PodGroup of scheduling.k8s.io."""

    spec: UpstreamGroupSpec = field(default_factory=UpstreamGroupSpec)

    def wanted_status(self, progress: Progress) -> dict[str, Any]:
        """The condition tells of the first placement, and does not go back to False."""
        conditions = self.status.get("conditions") or []
        before: dict[str, Any] = next(
            (each for each in conditions if each.get("type") == _SCHEDULED), {}
        )
        placed = progress.bound + progress.succeeded >= self.spec.scheduling_policy.gang.min_count
        if before.get("status") in ("True", str(placed)) or not (placed or progress.waiting):
            return {}
        condition = {
            "type": _SCHEDULED,
            "status": str(placed),
            "reason": "Scheduled" if placed else "Unschedulable",
            "message": "" if placed else "the PodScheduled condition of its pods says why",
            "lastTransitionTime": f"{datetime.datetime.now(datetime.UTC):%Y-%m-%dT%H:%M:%SZ}",
        }
        return {"conditions": [*(each for each in conditions if each is not before), condition]}


class Upstream(Dialect):
    """Pods name their PodGroup in their spec."""

    gang_prefix = "schedulinggroup"
    kinds = (Kind(UpstreamPodGroup, "scheduling.k8s.io/v1alpha2", "PodGroup"),)

    def gang_name(self, pod: Pod) -> str:
        return pod.spec.scheduling_group.get("podGroupName", "")

    def read_gang(self, reading: Reading, name: str) -> None:
        group = reading.find_group(UpstreamPodGroup, name)
        if group is None:
            return
        spec = group.spec
        keys = [each.key for each in spec.scheduling_constraints.topology]
        near = locality(keys[-1], "", keys) if keys else None
        reading.layout = Layout(spec.scheduling_policy.gang.min_count, locality=near)
        if spec.priority is None:
            use_priority_class(reading, spec.priority_class_name)
        else:
            reading.priority = spec.priority
        if spec.resource_claims:
            reading.unjudged.append("the resourceClaims of its PodGroup")
        if spec.disruption_mode:
            reading.warnings.append(
                "its PodGroup's disruptionMode is not honoured: "
                "the minimum is evicted whole, and further pods one by one"
            )

    def read(self, reading: Reading) -> None:
        spec = reading.pod.spec
        if spec.workload_ref:
            reading.unjudged.append("its workloadRef")
        if spec.scheduling_group and not self.gang_name(reading.pod):
            reading.unjudged.append("its scheduling group")
