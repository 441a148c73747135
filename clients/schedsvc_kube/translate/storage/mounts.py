"""The volumes that a pod mounts."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from schedsvc.v1.common_pb2 import Requirement, Selector
from schedsvc.v1.task_pb2 import TaskSpec
from schedsvc.v1.volume_pb2 import Volume
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.objects import Pod
from schedsvc_kube.translate.storage.catalog import Catalog
from schedsvc_kube.translate.storage.in_tree import inline_disk

_READS, _WRITES = "reads", "writes"


class Mount(NamedTuple):
    """One of a pod's volumes that is a claim."""

    name: str
    claim: str
    key: str
    """Of the claim."""
    ephemeral: bool


def mounts(pod: Pod) -> Iterator[Mount]:
    metadata = pod.metadata
    for volume in pod.spec.volumes:
        name, source = str(volume.get("name")), volume.get("persistentVolumeClaim")
        if source is not None:
            claim = str(source.get("claimName") or "") if isinstance(source, dict) else ""
            yield Mount(name, claim, f"{metadata.namespace}/{claim}", False)
        elif volume.get("ephemeral") is not None:
            claim = f"{metadata.name}-{name}"
            yield Mount(name, claim, f"{metadata.namespace}/{claim}", True)


def ephemeral_mounts(pod: Pod) -> Iterator[Mount]:
    return (mount for mount in mounts(pod) if mount.ephemeral)


def inline_volumes(pod: Pod) -> dict[str, Volume]:
    """Cloud disks that the pod names without a claim, by key. They count towards attach limits."""
    found = {}
    for disk in filter(None, map(inline_disk, pod.spec.volumes)):
        # No claim has a colon in its name.
        namespace, name = pod.metadata.namespace, f"{disk.driver}:{disk.handle}"
        found[f"{namespace}/{name}"] = Volume(
            namespace=namespace, name=name, driver=disk.driver, handle=disk.handle
        )
    return found


def add_volumes(spec: TaskSpec, pod: Pod, catalog: Catalog) -> None:
    if not pod.spec.volumes:
        return
    for mount in mounts(pod):
        if pod.spec.node_name or not _unjudged(mount, catalog):
            spec.volumes.append(_volume_name(mount, pod, catalog))
    spec.volumes.extend(volume.name for volume in inline_volumes(pod).values())
    for volume in pod.spec.volumes:
        for disk, use in _contested_disks(volume):
            _keep_apart(spec, disk, use)


def unjudged(pod: Pod, catalog: Catalog) -> Iterator[str]:
    for mount in mounts(pod):
        if why := _unjudged(mount, catalog):
            yield f"volume {mount.name} ({why})"


def obstacle(pod: Pod, catalog: Catalog) -> str:
    """Why its ephemeral volumes keep the pod off every node, if they do."""
    for mount in ephemeral_mounts(pod):
        if not _unjudged(mount, catalog):
            if mount.key not in catalog.claims:
                return f"the claim {mount.key} of its ephemeral volume has not been made yet"
            if _is_foreign(mount, pod, catalog):
                return f"the claim {mount.key} of its ephemeral volume was not made for this pod"
    return ""


def _volume_name(mount: Mount, pod: Pod, catalog: Catalog) -> str:
    if not mount.claim:
        raise ManifestError(f"volume {mount.name}: persistentVolumeClaim.claimName: is required")
    if not pod.spec.node_name and _is_foreign(mount, pod, catalog):
        return f"{mount.claim}:{pod.metadata.uid}"  # No volume has this name, so no node fits.
    return mount.claim


def _unjudged(mount: Mount, catalog: Catalog) -> str:
    """Files may leave out what a cluster always has."""
    if not catalog.known:
        return "no PersistentVolume or StorageClass was given"
    claim = catalog.claims.get(mount.key)
    classless = claim and not claim.admitted and claim.storage_class is None
    if classless and not (catalog.classes or catalog.volumes):
        return "the default StorageClass was not given"
    return ""


def _is_foreign(mount: Mount, pod: Pod, catalog: Catalog) -> bool:
    claim = catalog.claims.get(mount.key)
    if not (mount.ephemeral and pod.admitted and claim):
        return False
    owners = claim.metadata.owner_references
    return not any(owner.controller and owner.uid == pod.metadata.uid for owner in owners)


def _contested_disks(volume: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The inline disks that two pods of one node may share only if both just read them."""
    for kind, source in volume.items():
        if not isinstance(source, dict):
            continue
        use = _READS if str(source.get("readOnly")).lower() == "true" else _WRITES
        if kind == "awsElasticBlockStore":
            yield f"{kind}:{source.get('volumeID')}", _WRITES
        elif kind == "gcePersistentDisk":
            yield f"{kind}:{source.get('pdName')}", use
        elif kind == "iscsi":
            yield f"{kind}:{source.get('iqn')}", use
        elif kind == "rbd" and isinstance(monitors := source.get("monitors"), list):
            image = f"{source.get('pool', 'rbd')}/{source.get('image')}"
            yield from ((f"{kind}:{monitor}/{image}", use) for monitor in monitors)


def _keep_apart(spec: TaskSpec, disk: str, use: str) -> None:
    """The disk becomes a label of the task, and its other users repel it."""
    if spec.labels.get(disk) != _WRITES:
        spec.labels[disk] = use
    rivals = [_WRITES] if use == _READS else [_READS, _WRITES]
    requirement = Requirement(key=disk, operator=Requirement.OPERATOR_IN, values=rivals)
    spec.anti_affinity.add(
        topology_key="kubernetes.io/hostname",
        selector=Selector(requirements=[requirement]),
        namespace_selector=Selector(),
    )
