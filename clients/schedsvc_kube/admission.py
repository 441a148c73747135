"""What a control plane does to a pod before any scheduler sees it, for pods from files."""

from collections.abc import Iterator

from msgspec.structs import replace

from schedsvc_client import Client
from schedsvc_kube import objects
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.file_storage import FileStorage, templated_volume
from schedsvc_kube.manifests import Manifests
from schedsvc_kube.objects import Controller, Pod, PriorityClass, ResourceClaim
from schedsvc_kube.objects.base import Metadata, Owner
from schedsvc_kube.objects.pod import ClaimReference, Container, PodSpec, Toleration
from schedsvc_kube.translate.pods import SYSTEM_PRIORITY, Surroundings

MAX_REPLICAS = 100_000

_REVISION_LABELS = {"Deployment": "pod-template-hash", "StatefulSet": "controller-revision-hash"}
_TOLERATED_BY_DEFAULT = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
_BUILT_IN_CLASSES = {
    "system-cluster-critical": PriorityClass(value=SYSTEM_PRIORITY),
    "system-node-critical": PriorityClass(value=SYSTEM_PRIORITY + 1000),
}


class Admission:
    """Fills in priorities, runtime classes and limit ranges, and makes claims from templates."""

    def __init__(self, manifests: Manifests, client: Client | None = None) -> None:
        """With a client, the manifests add to what its service has."""
        self._manifests = manifests
        self._classes = _BUILT_IN_CLASSES | manifests.of(PriorityClass)
        defaults = (each for each in self._classes.values() if each.global_default)
        self._default_class = min(defaults, key=lambda each: each.value, default=None)
        self.claims = dict(manifests.of(ResourceClaim))
        self.storage = FileStorage(manifests, client)
        self.around = Surroundings(
            self.claims, manifests.of(objects.PodGroup), self.storage.catalog
        )

    def admit(self, pod: Pod) -> Pod:
        spec = self._with_priority(pod.spec)
        if not pod.admitted:
            spec = self._with_default_requests(spec, pod.metadata.namespace)
            spec = self._with_runtime(_with_default_tolerations(spec))
        self.storage.admit(pod)
        made = tuple(self._make_claims(pod)) if not pod.finished else ()
        statuses = pod.status.resource_claim_statuses + made
        return replace(pod, spec=spec, status=replace(pod.status, resource_claim_statuses=statuses))

    def missing_priority_class(self, pod: Pod) -> str:
        """Of an admitted pod: says so if its priority could not be found."""
        if pod.spec.priority is None and pod.spec.priority_class_name:
            return f"its PriorityClass {pod.spec.priority_class_name} was not found"
        return ""

    def missing_runtime_class(self, pod: Pod) -> str:
        name = pod.spec.runtime_class_name
        if name and not pod.admitted and name not in self._manifests.of(objects.RuntimeClass):
            return f"RuntimeClass {name} (not found; it may add overhead or a node selector)"
        return ""

    def _with_priority(self, spec: PodSpec) -> PodSpec:
        name = spec.priority_class_name
        if not name and spec.priority is not None:
            return spec
        found = self._classes.get(name) if name else self._default_class
        if found is None:
            return spec
        return replace(
            spec,
            priority=found.value if spec.priority is None else spec.priority,
            preemption_policy=spec.preemption_policy or found.preemption_policy,
        )

    def _with_runtime(self, spec: PodSpec) -> PodSpec:
        runtime = self._manifests.of(objects.RuntimeClass).get(spec.runtime_class_name)
        if runtime is None:
            return spec
        return replace(
            spec,
            overhead=spec.overhead or runtime.overhead.pod_fixed,
            node_selector=spec.node_selector | runtime.scheduling.node_selector,
            tolerations=spec.tolerations + runtime.scheduling.tolerations,
        )

    def _with_default_requests(self, spec: PodSpec, namespace: str) -> PodSpec:
        defaults: dict[str, str] = {}
        for limits in self._manifests.of(objects.LimitRange).values():
            for limit in limits.spec.limits:
                if limits.metadata.namespace == namespace and limit.type == "Container":
                    defaults = (
                        limit.min | limit.max | limit.default | limit.default_request | defaults
                    )
        if not defaults:
            return spec

        def filled(container: Container) -> Container:
            given = container.resources
            requests = defaults | given.limits | given.requests
            return replace(container, resources=replace(given, requests=requests))

        return replace(
            spec,
            containers=tuple(map(filled, spec.containers)),
            init_containers=tuple(map(filled, spec.init_containers)),
        )

    def _make_claims(self, pod: Pod) -> Iterator[ClaimReference]:
        namespace = pod.metadata.namespace
        templates = self._manifests.of(objects.ResourceClaimTemplate)
        known = {each.name for each in pod.status.resource_claim_statuses}
        for reference in pod.spec.resource_claims:
            if bool(reference.resource_claim_name) == bool(reference.resource_claim_template_name):
                raise ManifestError(
                    f"spec.resourceClaims: {reference.name} needs either resourceClaimName or "
                    "resourceClaimTemplateName"
                )
            template = templates.get(f"{namespace}/{reference.resource_claim_template_name}")
            if template and reference.name not in known:
                # No claim of a cluster has a colon in its name.
                metadata = Metadata(f"{pod.metadata.name}:{reference.name}", namespace=namespace)
                claim = ResourceClaim(metadata, template.spec.spec)
                self.claims[claim.key] = claim
                self._manifests.derive(claim, template)
                yield ClaimReference(reference.name, metadata.name)


def _with_default_tolerations(spec: PodSpec) -> PodSpec:
    named = {each.key for each in spec.tolerations if each.effect in ("", "NoExecute")}
    added = tuple(
        Toleration(key, "Exists", effect="NoExecute")
        for key in _TOLERATED_BY_DEFAULT
        if named.isdisjoint({key, ""})
    )
    return replace(spec, tolerations=spec.tolerations + added)


def pods_of(
    manifests: Manifests, *, all_replicas: bool, of_admitted_controllers: bool = False
) -> Iterator[Pod]:
    """The pods, and those that hand-written controllers would make.

    A controller from a cluster has made its pods already, so it is passed over unless asked for.
    Without `all_replicas`, one pod with the controller's own name stands for them all.
    """
    yield from manifests.of(Pod).values()
    taken = set(manifests.of(Pod))
    for controller in manifests.of(Controller).values():
        if controller.admitted and not of_admitted_controllers:
            continue
        with manifests.about(controller):
            name = controller.metadata.name
            count = _replica_count(controller, MAX_REPLICAS - len(taken)) if all_replicas else 1
            for index in range(count):
                pod = _replica(controller, f"{name}-{index}" if all_replicas else name)
                if pod.key in taken:
                    raise ManifestError(f"its pod {pod.key} has the name of another")
                taken.add(pod.key)
                manifests.derive(pod, controller)
                yield pod


def _replica_count(controller: Controller, most: int) -> int:
    spec = controller.spec
    count = spec.parallelism if spec.replicas is None else spec.replicas
    if spec.completions is not None:
        count = min(count, spec.completions)
    if not 0 <= count <= most:
        raise ManifestError(f"spec: {count} replicas; all pods may number 0 to {MAX_REPLICAS:,}")
    return count


def _added_labels(controller: Controller) -> dict[str, str]:
    """Those that affinity and spread commonly select by. The revision is taken to be a new one."""
    if controller.kind == "Job":
        return dict.fromkeys(("job-name", "batch.kubernetes.io/job-name"), controller.metadata.name)
    revision = _REVISION_LABELS.get(controller.kind)
    return {revision: f"{controller.metadata.name}-new"} if revision else {}


def _replica(controller: Controller, name: str) -> Pod:
    template = controller.spec.template
    volumes = {str(volume.get("name")): volume for volume in template.spec.volumes}
    for claim in controller.spec.volume_claim_templates:
        volumes[claim.metadata.name] = templated_volume(claim, name)
    labels = _added_labels(controller) | template.metadata.labels
    namespace = controller.metadata.namespace
    kind = "ReplicaSet" if controller.kind == "Deployment" else controller.kind
    owners = (Owner(kind, controller.metadata.name, controller=True),)
    return Pod(
        replace(
            template.metadata,
            name=name,
            namespace=namespace,
            labels=labels,
            owner_references=owners,
        ),
        replace(template.spec, volumes=tuple(volumes.values())),
    )
