"""The pods that controllers and operators would make."""

import itertools
from collections.abc import Iterator

from msgspec.structs import replace

from schedsvc_kube.dialects.base import Kind, Operated, Role
from schedsvc_kube.dialects.registry import KINDS
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.file_storage import templated_volume
from schedsvc_kube.manifests import Manifests
from schedsvc_kube.objects import Controller, Object, Pod
from schedsvc_kube.objects.base import Owner

MAX_REPLICAS = 100_000

_REVISION_LABELS = {"Deployment": "pod-template-hash", "StatefulSet": "controller-revision-hash"}


def pods_of(
    manifests: Manifests, *, all_replicas: bool, of_admitted_controllers: bool = False
) -> Iterator[Pod]:
    """The pods, and those that hand-written controllers would make.

    A controller from a cluster has made its pods already, so it is passed over unless asked for.
    Without `all_replicas`, one pod without an index stands for all those of a template.
    """
    yield from manifests.of(Pod).values()
    taken = set(manifests.of(Pod))
    for maker, owner, roles in _makers(manifests):
        if maker.admitted and not of_admitted_controllers:
            continue
        with manifests.about(maker):
            most = MAX_REPLICAS - len(taken)
            for role, name in _all_of(roles, most) if all_replicas else _one_of_each(roles):
                pod = _replica(maker, owner, role, name)
                if pod.key in taken:
                    raise ManifestError(f"its pod {pod.key} has the name of another")
                taken.add(pod.key)
                manifests.derive(pod, maker)
                yield pod


def _makers(manifests: Manifests) -> Iterator[tuple[Object, Owner, Iterator[Role]]]:
    for each in manifests.of(Controller).values():
        name, spec = each.metadata.name, each.spec
        kind = "ReplicaSet" if each.kind == "Deployment" else each.kind
        role = Role(name, spec.template, spec.pod_count, _added_labels(each))
        yield each, Owner(kind, name, controller=True), iter([role])
    for described in KINDS:
        if issubclass(described.struct, Operated):
            for operated in manifests.of(described.struct).values():
                yield operated, _as_owner(operated, described), operated.roles()


def _as_owner(item: Operated, kind: Kind) -> Owner:
    return Owner(kind.name, item.metadata.name, controller=True, api_version=kind.api_version)


def _all_of(roles: Iterator[Role], most: int) -> Iterator[tuple[Role, str]]:
    count = 0
    for role in roles:
        count += role.size
        if role.size < 0 or count > most:
            shown = min(role.size, 0) or count
            raise ManifestError(
                f"spec: {shown} replicas; all pods may number 0 to {MAX_REPLICAS:,}"
            )
        yield from ((role, f"{role.name}-{role.first + index}") for index in range(role.size))


def _one_of_each(roles: Iterator[Role]) -> Iterator[tuple[Role, str]]:
    firsts: dict[int, Role] = {}
    for role in itertools.islice(roles, MAX_REPLICAS):
        firsts.setdefault(id(role.template), role)
    return ((role, role.name) for role in firsts.values())


def _added_labels(controller: Controller) -> dict[str, str]:
    """Those that affinity and spread commonly select by. The revision is taken to be a new one."""
    if controller.kind == "Job":
        return dict.fromkeys(("job-name", "batch.kubernetes.io/job-name"), controller.metadata.name)
    revision = _REVISION_LABELS.get(controller.kind)
    return {revision: f"{controller.metadata.name}-new"} if revision else {}


def _replica(maker: Object, owner: Owner, role: Role, name: str) -> Pod:
    template = role.template
    volumes = {str(volume.get("name")): volume for volume in template.spec.volumes}
    for claim in maker.spec.volume_claim_templates if isinstance(maker, Controller) else ():
        volumes[claim.metadata.name] = templated_volume(claim, name)
    metadata = replace(
        template.metadata,
        name=name,
        namespace=maker.metadata.namespace,
        labels={**role.labels, **template.metadata.labels},
        annotations={**role.annotations, **template.metadata.annotations},
        owner_references=(owner,),
    )
    return Pod(metadata, replace(template.spec, volumes=tuple(volumes.values())))
