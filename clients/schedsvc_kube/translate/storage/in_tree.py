"""The cloud disks that Kubernetes once drove itself, and now hands over to CSI drivers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from schedsvc_kube.objects.storage import VolumeSpec


class _Migration(NamedTuple):
    """One kind of disk: its provisioner's old name, its driver, and the field with its id."""

    provisioner: str
    driver: str
    id_field: str


class Disk(NamedTuple):
    """A volume as its driver knows it."""

    driver: str
    handle: str


_BY_SOURCE = {
    "awsElasticBlockStore": _Migration("kubernetes.io/aws-ebs", "ebs.csi.aws.com", "volumeID"),
    "azureDisk": _Migration("kubernetes.io/azure-disk", "disk.csi.azure.com", "diskURI"),
    "cinder": _Migration("kubernetes.io/cinder", "cinder.csi.openstack.org", "volumeID"),
    "gcePersistentDisk": _Migration("kubernetes.io/gce-pd", "pd.csi.storage.gke.io", "pdName"),
    "portworxVolume": _Migration("kubernetes.io/portworx-volume", "pxd.portworx.com", "volumeID"),
    "vsphereVolume": _Migration(
        "kubernetes.io/vsphere-volume", "csi.vsphere.vmware.com", "volumePath"
    ),
}
_DRIVERS = {each.provisioner: each.driver for each in _BY_SOURCE.values()}


def driver_of(provisioner: str) -> str:
    return _DRIVERS.get(provisioner, provisioner)


def inline_disk(sources: Mapping[str, Any]) -> Disk | None:
    """The disk that one of a pod's volumes names directly, if it does."""
    for name, source in sources.items():
        if (migration := _BY_SOURCE.get(name)) and isinstance(source, dict):
            return Disk(migration.driver, str(source.get(migration.id_field, "")))
    return None


def disk_of(spec: VolumeSpec) -> Disk | None:
    """None for a volume that no CSI driver attaches, such as a local or an NFS one."""
    if spec.csi:
        return Disk(spec.csi.driver, spec.csi.volume_handle)
    return inline_disk(
        {
            "awsElasticBlockStore": spec.aws_elastic_block_store,
            "azureDisk": spec.azure_disk,
            "cinder": spec.cinder,
            "gcePersistentDisk": spec.gce_persistent_disk,
            "portworxVolume": spec.portworx_volume,
            "vsphereVolume": spec.vsphere_volume,
        }
    )
