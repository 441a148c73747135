"""What a control plane does to a pod before any scheduler sees it, for pods from files."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from schedsvc_client import Client
from schedsvc_kube import objects
from schedsvc_kube.dialects.known import Known
from schedsvc_kube.dialects.reader import Reader, kin_of
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.file_storage import FileStorage
from schedsvc_kube.manifests import Manifests
from schedsvc_kube.objects import Pod, PriorityClass, ResourceClaim
from schedsvc_kube.objects.base import Metadata
from schedsvc_kube.objects.pod import ClaimReference, Container, PodSpec, Toleration
from schedsvc_kube.translate import extended_resources
from schedsvc_kube.translate.pods import SYSTEM_PRIORITY, Surroundings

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
        self._backed = {} if client else _backed_only_by_classes(manifests)
        self.storage = FileStorage(manifests, client)
        # Files may leave out any object that a cluster has.
        reader = Reader(Known(manifests.of, is_complete=lambda kind: False))
        reader.use_queues(reader.declared_queues())
        self.around = Surroundings(self.claims, reader, self.storage.catalog)
        self.expect(manifests.of(Pod).values())

    def expect(self, pods: Iterable[Pod]) -> None:
        """One pod may say what holds for its whole gang, so all are named before any is read."""
        for pod in pods:
            if not pod.finished and (gang := kin_of(pod)):
                self.around.reader.known.members.setdefault(gang, {})[pod.key] = pod

    def admit(self, pod: Pod) -> Pod:
        spec = self._with_priority(pod.spec)
        if not pod.admitted:
            spec = self._with_default_requests(spec, pod.metadata.namespace)
            spec = self._with_runtime(_with_default_tolerations(spec))
        self.storage.admit(pod)
        made = tuple(self._make_claims(pod)) if not pod.finished else ()
        statuses = pod.status.resource_claim_statuses + made
        pod = replace(pod, spec=spec, status=replace(pod.status, resource_claim_statuses=statuses))
        return self._with_extended_resources(pod) if self._backed else pod

    def _with_extended_resources(self, pod: Pod) -> Pod:
        is_settled = pod.finished or pod.status.extended_resource_claim_status
        if is_settled or (made := extended_resources.claim_for(pod, self._backed)) is None:
            return pod
        claiming, claim = made
        self.claims[claim.key] = claim
        self._manifests.derive(claim, pod)
        return claiming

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


def _backed_only_by_classes(manifests: Manifests) -> dict[str, str]:
    """The classes behind the extended resources that no node advertises."""
    backed = extended_resources.backing_classes(manifests.of(objects.DeviceClass).values())
    for node in manifests.of(objects.Node).values() if backed else ():
        for name, amount in (node.status.allocatable or node.status.capacity).items():
            if amount != "0":
                backed.pop(name, None)
    return backed


def _with_default_tolerations(spec: PodSpec) -> PodSpec:
    named = {each.key for each in spec.tolerations if each.effect in ("", "NoExecute")}
    added = tuple(
        Toleration(key, "Exists", effect="NoExecute")
        for key in _TOLERATED_BY_DEFAULT
        if named.isdisjoint({key, ""})
    )
    return replace(spec, tolerations=spec.tolerations + added)
