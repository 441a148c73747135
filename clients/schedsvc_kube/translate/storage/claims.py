"""PersistentVolumeClaims as volumes."""

from schedsvc.v1.task_pb2 import NodeTerm
from schedsvc.v1.volume_pb2 import StorageRequest, Volume
from schedsvc_kube.objects.storage import PersistentVolume, PersistentVolumeClaim
from schedsvc_kube.translate.storage import in_tree, pools, reach
from schedsvc_kube.translate.storage.catalog import Catalog, waits_for_consumer

_MANY_NODES = frozenset({"ReadWriteMany", "ReadOnlyMany"})


def volume(claim: PersistentVolumeClaim, catalog: Catalog) -> Volume:
    built = Volume(
        namespace=claim.metadata.namespace,
        name=claim.metadata.name,
        unavailable_reason=obstacle(claim, catalog),
    )
    if "ReadWriteOncePod" in claim.spec.access_modes:
        built.access = Volume.ACCESS_ONE_TASK
    if named := catalog.volumes.get(claim.spec.volume_name):
        _describe(built, named)
        return built
    storage_class = catalog.classes.get(claim.storage_class or "")
    if storage_class and catalog.provisions(storage_class):
        built.driver = in_tree.driver_of(storage_class.provisioner)
    if not claim.spec.volume_name and _is_bound_by_scheduler(claim, catalog):
        _add_request(built, claim, catalog)
    return built


def obstacle(claim: PersistentVolumeClaim, catalog: Catalog) -> str:
    """Why no new pod can use the claim, if none can."""
    name = claim.spec.volume_name
    if claim.metadata.deletion_timestamp:
        return "its claim is being deleted"
    if claim.status.phase == "Lost" or (claim.bound and name not in catalog.volumes):
        return f"its PersistentVolume {name} was not found"
    if claim.bound or (not name and _is_bound_by_scheduler(claim, catalog)):
        return ""
    if not name and claim.storage_class and claim.storage_class not in catalog.classes:
        return f"its claim is not bound, and its StorageClass {claim.storage_class} was not found"
    return "its claim is not bound yet, and does not wait for a first consumer"


def _is_bound_by_scheduler(claim: PersistentVolumeClaim, catalog: Catalog) -> bool:
    """A hand-written claim of any class is judged as if it were: its volume is yet to be chosen."""
    return not claim.admitted or waits_for_consumer(catalog.classes.get(claim.storage_class or ""))


def _describe(built: Volume, named: PersistentVolume) -> None:
    built.node_affinity.extend(reach.of_volume(named))
    if (disk := in_tree.disk_of(named.spec)) and disk.driver:
        built.driver, built.handle = disk


def _add_request(built: Volume, claim: PersistentVolumeClaim, catalog: Catalog) -> None:
    request = StorageRequest(
        storage_class=claim.storage_class or "",
        size_bytes=pools.requested_bytes(claim),
        pool_selectors=pools.selectors(claim, catalog),
    )
    built.request.CopyFrom(request)
    if claim.selected_node:
        built.node_affinity.append(NodeTerm(names=[claim.selected_node]))
    # It will be made for its first pod's node, so pods that are placed meanwhile must go there too.
    if not built.access and _MANY_NODES.isdisjoint(claim.spec.access_modes):
        built.access = Volume.ACCESS_ONE_NODE
