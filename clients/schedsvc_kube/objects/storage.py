"""Persistent volumes, their claims, and what storage drivers publish."""

from typing import Any

from msgspec import field

from schedsvc_kube.objects.base import Int32, LabelSelector, NodeSelector, Object, Part

_BETA_CLASS = "volume.beta.kubernetes.io/storage-class"
_BETA_DEFAULT_CLASS = "storageclass.beta.kubernetes.io/is-default-class"
DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
SELECTED_NODE = "volume.kubernetes.io/selected-node"


class Phase(Part):
    """The status of a volume or a claim."""

    irrelevant = None
    phase: str = ""


class VolumeResources(Part):
    """The size that a claim asks for."""

    irrelevant = "limits"
    requests: dict[str, str] = {}


class VolumeClaimSpec(Part):
    """What a claim asks for, and the volume that it has."""

    irrelevant = "dataSource dataSourceRef"
    access_modes: tuple[str, ...] = ()
    selector: LabelSelector | None = None
    resources: VolumeResources = field(default_factory=VolumeResources)
    volume_name: str = ""
    storage_class_name: str | None = None
    volume_mode: str = ""
    volume_attributes_class_name: str = ""


class PersistentVolumeClaim(Object):
    """Storage that pods mount by name."""

    namespaced = True
    spec: VolumeClaimSpec = field(default_factory=VolumeClaimSpec)
    status: Phase = field(default_factory=Phase)

    @property
    def admitted(self) -> bool:
        return bool(self.metadata.uid or self.status.phase)

    @property
    def storage_class(self) -> str | None:
        return self.metadata.annotations.get(_BETA_CLASS, self.spec.storage_class_name)

    @property
    def selected_node(self) -> str:
        return self.metadata.annotations.get(SELECTED_NODE, "")

    @property
    def bound(self) -> bool:
        """A hand-written claim is taken to be bound to the volume that it names."""
        completed = "pv.kubernetes.io/bind-completed" in self.metadata.annotations
        settled = completed or self.status.phase == "Bound" or not self.admitted
        return bool(self.spec.volume_name) and settled


class ClaimRef(Part):
    """The claim that a volume is bound or reserved to."""

    irrelevant = None
    namespace: str = "default"
    name: str = ""
    uid: str = ""

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


class VolumeNodeAffinity(Part):
    """The nodes that can reach a volume."""

    required: NodeSelector | None = None


class CSISource(Part):
    """A volume as its driver knows it."""

    irrelevant = None
    driver: str = ""
    volume_handle: str = ""


class VolumeSpec(Part):
    """What a volume offers. Of its many sources, only those that take up an attachment are read."""

    irrelevant = None
    capacity: dict[str, str] = {}
    access_modes: tuple[str, ...] = ()
    claim_ref: ClaimRef | None = None
    storage_class_name: str = ""
    volume_mode: str = ""
    volume_attributes_class_name: str = ""
    node_affinity: VolumeNodeAffinity | None = None
    csi: CSISource | None = None
    aws_elastic_block_store: dict[str, Any] | None = None
    azure_disk: dict[str, Any] | None = None
    cinder: dict[str, Any] | None = None
    gce_persistent_disk: dict[str, Any] | None = None
    portworx_volume: dict[str, Any] | None = None
    vsphere_volume: dict[str, Any] | None = None


class PersistentVolume(Object):
    """A piece of storage, which one claim may have."""

    spec: VolumeSpec = field(default_factory=VolumeSpec)
    status: Phase = field(default_factory=Phase)

    @property
    def storage_class(self) -> str:
        return self.metadata.annotations.get(_BETA_CLASS, self.spec.storage_class_name)


class TopologyRequirement(Part):
    """A node label, and the values that it may have."""

    key: str
    values: tuple[str, ...] = ()


class TopologyTerm(Part):
    """Nodes for which a class may provision."""

    match_label_expressions: tuple[TopologyRequirement, ...] = ()


class StorageClass(Object):
    """How and when volumes of one kind are made."""

    irrelevant = "apiVersion kind parameters reclaimPolicy mountOptions allowVolumeExpansion"
    provisioner: str = ""
    volume_binding_mode: str = ""
    allowed_topologies: tuple[TopologyTerm, ...] = ()

    @property
    def is_default(self) -> bool:
        return "true" in map(self.metadata.annotations.get, (DEFAULT_CLASS, _BETA_DEFAULT_CLASS))


class CSIDriverSpec(Part):
    """What a driver asks of the scheduler."""

    irrelevant = None
    storage_capacity: bool = False


class CSIDriver(Object):
    """A storage driver."""

    spec: CSIDriverSpec = field(default_factory=CSIDriverSpec)


class AttachLimit(Part):
    """How many of a driver's volumes a node can attach."""

    count: Int32 | None = None


class NodeDriver(Part):
    """A driver on one node."""

    irrelevant = "nodeID topologyKeys"
    name: str
    allocatable: AttachLimit = field(default_factory=AttachLimit)


class CSINodeSpec(Part):
    """The drivers of one node."""

    drivers: tuple[NodeDriver, ...] = ()


class CSINode(Object):
    """The storage drivers of the node of the same name."""

    spec: CSINodeSpec = field(default_factory=CSINodeSpec)


class CSIStorageCapacity(Object):
    """The room that a driver has left for one class, on some nodes."""

    irrelevant = "apiVersion kind"
    namespaced = True
    storage_class_name: str = ""
    node_topology: LabelSelector | None = None
    capacity: str = ""
    maximum_volume_size: str = ""


class AttachmentSpec(Part):
    """Which driver attaches a volume to which node."""

    irrelevant = "source"
    attacher: str = ""
    node_name: str = ""


class VolumeAttachment(Object):
    """A volume that is attached to a node. It is deleted to have the volume detached."""

    spec: AttachmentSpec = field(default_factory=AttachmentSpec)
