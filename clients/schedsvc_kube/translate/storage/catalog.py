"""A cluster's storage objects, with the look-ups that translation needs."""

import dataclasses
from collections.abc import Mapping

from schedsvc_kube.objects.storage import (
    CSIDriver,
    CSINode,
    CSIStorageCapacity,
    PersistentVolume,
    PersistentVolumeClaim,
    StorageClass,
    VolumeAttachment,
)

_NO_PROVISIONER = ("", "kubernetes.io/no-provisioner")


class Links(dict[str, set[str]]):
    """The keys of some objects, by the key of what each refers to."""

    def move(self, key: str, old: str, new: str) -> None:
        """Notes that an object now refers to `new`, and not to `old`. Either may be empty."""
        if old:
            self[old].discard(key)
            if not self[old]:
                del self[old]
        if new:
            self.setdefault(new, set()).add(key)


@dataclasses.dataclass
class Catalog:
    """Each kind by key. Whoever changes volumes or attachments must call the matching method."""

    claims: Mapping[str, PersistentVolumeClaim] = dataclasses.field(default_factory=dict)
    volumes: Mapping[str, PersistentVolume] = dataclasses.field(default_factory=dict)
    classes: Mapping[str, StorageClass] = dataclasses.field(default_factory=dict)
    drivers: Mapping[str, CSIDriver] = dataclasses.field(default_factory=dict)
    capacities: Mapping[str, CSIStorageCapacity] = dataclasses.field(default_factory=dict)
    nodes: Mapping[str, CSINode] = dataclasses.field(default_factory=dict)
    attachments: Mapping[str, VolumeAttachment] = dataclasses.field(default_factory=dict)
    known: bool = True
    """False if nothing was given of the cluster's storage, so that no claim can be judged."""

    def __post_init__(self) -> None:
        self.reserved = Links()
        """Volumes, by the claim that their `claimRef` names."""
        self.detaching = Links()
        """Attachments that are being deleted, by node."""
        for volume in self.volumes.values():
            self.volume_changed(None, volume)
        for attachment in self.attachments.values():
            self.attachment_changed(None, attachment)

    def volume_changed(self, old: PersistentVolume | None, new: PersistentVolume | None) -> None:
        if volume := new or old:
            self.reserved.move(volume.key, claim_of(old), claim_of(new))

    def attachment_changed(
        self, old: VolumeAttachment | None, new: VolumeAttachment | None
    ) -> None:
        if attachment := new or old:
            self.detaching.move(attachment.key, detaching_from(old), detaching_from(new))

    def provisions(self, storage_class: StorageClass) -> bool:
        return storage_class.provisioner not in _NO_PROVISIONER

    def publishes_capacity(self, storage_class: StorageClass) -> bool:
        """Drivers publish it only for classes that wait for a first consumer."""
        driver = self.drivers.get(storage_class.provisioner)
        return bool(driver and driver.spec.storage_capacity) and waits_for_consumer(storage_class)

    def volume_limits(self, node: str) -> dict[str, int]:
        """By driver. A volume that is being detached has no pod, and still takes up a slot."""
        found = self.nodes.get(node)
        limits = {
            driver.name: driver.allocatable.count
            for driver in (found.spec.drivers if found else ())
            if driver.allocatable.count is not None
        }
        for key in self.detaching.get(node, ()):
            if (driver := self.attachments[key].spec.attacher) in limits:
                limits[driver] -= 1
        return {driver: max(limit, 0) for driver, limit in limits.items()}


def waits_for_consumer(storage_class: StorageClass | None) -> bool:
    return storage_class is not None and storage_class.volume_binding_mode == "WaitForFirstConsumer"


def claim_of(volume: PersistentVolume | None) -> str:
    return volume.spec.claim_ref.key if volume and volume.spec.claim_ref else ""


def is_reserved_for(volume: PersistentVolume, claim: PersistentVolumeClaim) -> bool:
    """A volume that was an earlier namesake's is not."""
    reference = volume.spec.claim_ref
    return (
        reference is not None
        and reference.key == claim.key
        and reference.uid in ("", claim.metadata.uid)
    )


def detaching_from(attachment: VolumeAttachment | None) -> str:
    return (
        attachment.spec.node_name if attachment and attachment.metadata.deletion_timestamp else ""
    )
