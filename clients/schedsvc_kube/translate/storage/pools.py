"""What claims can be bound to, as storage pools, and the selectors by which a claim picks them.

A pool is named after its object: "volume/NAME", "class/NAME" or "capacity/NAMESPACE/NAME".
"""

from schedsvc.v1.common_pb2 import Selector
from schedsvc.v1.volume_pb2 import StoragePool
from schedsvc_client.quantity import INT64_MAX
from schedsvc_kube.objects.storage import (
    CSIStorageCapacity,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
    VolumeClaimSpec,
    VolumeSpec,
)
from schedsvc_kube.translate.amounts import whole_amount
from schedsvc_kube.translate.constraints import label_selector
from schedsvc_kube.translate.storage import reach
from schedsvc_kube.translate.storage.catalog import Catalog, claim_of, is_reserved_for

Source = PersistentVolume | StorageClass | CSIStorageCapacity

_VOLUME, _CLASS, _CAPACITY = "volume", "class", "capacity"
# No label of Kubernetes has a colon in its key, so these cannot clash with a volume's own.
_OFFER = "pool:offer"
_FREE_VOLUME, _PROVISIONER = "free volume", "provisioner"


def name_of(source: Source) -> str:
    kinds = {PersistentVolume: _VOLUME, StorageClass: _CLASS, CSIStorageCapacity: _CAPACITY}
    return f"{kinds[type(source)]}/{source.key}"


def source_of(pool: str, catalog: Catalog) -> Source | None:
    kind, _, key = pool.partition("/")
    if kind == _VOLUME:
        return catalog.volumes.get(key)
    return catalog.classes.get(key) if kind == _CLASS else catalog.capacities.get(key)


def volume_name(pool: str) -> str:
    """The PersistentVolume that a pool stands for. Empty for a pool that provisions."""
    kind, _, key = pool.partition("/")
    return key if kind == _VOLUME else ""


def pool(source: Source, catalog: Catalog) -> StoragePool | None:
    """None if the object has nothing to offer."""
    if isinstance(source, PersistentVolume):
        return _of_volume(source, catalog)
    if isinstance(source, CSIStorageCapacity):
        return _of_capacity(source, catalog)
    if not catalog.provisions(source) or catalog.publishes_capacity(source):
        return None
    return StoragePool(
        name=name_of(source),
        storage_class=source.key,
        labels={_OFFER: _PROVISIONER},
        node_affinity=reach.of_class(source),
    )


def selectors(claim: PersistentVolumeClaim, catalog: Catalog) -> list[Selector]:
    """A volume that is reserved for the claim hides the free ones, and a node that is selected for
    it hides all volumes. Provisioning takes no notice of the claim's own selector."""
    provisioned = Selector(labels={_OFFER: _PROVISIONER})
    if claim.selected_node:
        return [provisioned]
    if any(_suits(catalog.volumes[key], claim) for key in catalog.reserved.get(claim.key, ())):
        return [Selector(labels={_OFFER: claim.key} | _format(claim.spec)), provisioned]
    free = label_selector(claim.spec.selector, "spec.selector") or Selector()
    free.labels.update({_OFFER: _FREE_VOLUME} | _format(claim.spec) | _access(claim.spec))
    return [free, provisioned]


def requested_bytes(claim: PersistentVolumeClaim) -> int:
    size = claim.spec.resources.requests.get("storage", "0")
    return whole_amount(size, "spec.resources.requests.storage")


def _suits(volume: PersistentVolume, claim: PersistentVolumeClaim) -> bool:
    return (
        is_reserved_for(volume, claim)
        and not volume.metadata.deletion_timestamp
        and volume.storage_class == (claim.storage_class or "")
        and _format(volume.spec) == _format(claim.spec)
        and _size(volume) >= requested_bytes(claim)
    )


def _of_volume(volume: PersistentVolume, catalog: Catalog) -> StoragePool | None:
    if volume.metadata.deletion_timestamp:
        return None
    if reserved_for := claim_of(volume):
        claim = catalog.claims.get(reserved_for)
        if claim is None or claim.bound or not is_reserved_for(volume, claim):
            return None
    elif volume.status.phase not in ("Available", ""):
        return None
    ours = {_OFFER: reserved_for or _FREE_VOLUME} | _format(volume.spec) | _access(volume.spec)
    return StoragePool(
        name=name_of(volume),
        storage_class=volume.storage_class,
        labels=volume.metadata.labels | ours,
        node_affinity=reach.of_volume(volume),
        free_bytes=_size(volume),
        indivisible=True,
    )


def _of_capacity(capacity: CSIStorageCapacity, catalog: Catalog) -> StoragePool | None:
    storage_class = catalog.classes.get(capacity.storage_class_name)
    if storage_class is None or not catalog.publishes_capacity(storage_class):
        return None
    free = _bytes(capacity.capacity, "capacity")
    largest = _bytes(capacity.maximum_volume_size, "maximumVolumeSize")
    if free is None and largest is None:
        return None
    return StoragePool(
        name=name_of(capacity),
        storage_class=storage_class.key,
        labels={_OFFER: _PROVISIONER},
        node_affinity=reach.of_capacity(capacity, storage_class),
        # A driver that overcommits may offer one volume that is larger than its capacity.
        free_bytes=None if free is None else max(free, largest or 0),
        max_volume_bytes=largest,
    )


def _format(spec: VolumeSpec | VolumeClaimSpec) -> dict[str, str]:
    return {
        "pool:mode": spec.volume_mode or "Filesystem",
        "pool:attributes": spec.volume_attributes_class_name,
    }


def _access(spec: VolumeSpec | VolumeClaimSpec) -> dict[str, str]:
    return {f"pool:{mode}": "true" for mode in spec.access_modes}


def _size(volume: PersistentVolume) -> int:
    return _bytes(volume.spec.capacity.get("storage", ""), "spec.capacity.storage") or 0


def _bytes(quantity: str, field: str) -> int | None:
    return min(whole_amount(quantity, field), INT64_MAX) if quantity else None
