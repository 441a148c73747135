"""Kubernetes' storage objects, as people would write them."""

from tests.kube.objects import thing

CSI = "disk.example.com"
HOSTNAME, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"


def storage_class(name, provisioner=CSI, *, default=False, zones=(), **fields):
    annotations = {"storageclass.kubernetes.io/is-default-class": str(default).lower()}
    fields = {"provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer"} | fields
    if zones:
        fields["allowedTopologies"] = [{"matchLabelExpressions": [{"key": ZONE, "values": zones}]}]
    return thing("storage.k8s.io/v1", "StorageClass", name, {"annotations": annotations}, **fields)


def local_class(name="local"):
    return storage_class(name, "kubernetes.io/no-provisioner")


def claim_spec(class_name=None, size="1Gi", mode="ReadWriteOnce", **spec):
    named = {} if class_name is None else {"storageClassName": class_name}
    return {"accessModes": [mode], "resources": {"requests": {"storage": size}}} | named | spec


def volume_claim(name, *arguments, **spec):
    return thing("v1", "PersistentVolumeClaim", name, spec=claim_spec(*arguments, **spec))


def persistent_volume(name, class_name="", size="1Gi", *, where=None, labels=None, **spec):
    """`where` is a node label and its value. With no other source, it is a CSI volume."""
    usual = {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": size}}
    usual["storageClassName"] = class_name
    if where:
        expression = {"key": where[0], "operator": "In", "values": [where[1]]}
        usual["nodeAffinity"] = {
            "required": {"nodeSelectorTerms": [{"matchExpressions": [expression]}]}
        }
    if not spec.keys() & {"local", "nfs", "awsElasticBlockStore"}:
        usual["csi"] = {"driver": CSI, "volumeHandle": name}
    return thing("v1", "PersistentVolume", name, {"labels": labels or {}}, spec=usual | spec)


def local_volume(name, node_name, size="1Gi"):
    where = (HOSTNAME, node_name)
    return persistent_volume(name, "local", size, where=where, local={"path": f"/mnt/{name}"})


def csi_driver(name=CSI, **spec):
    return thing("storage.k8s.io/v1", "CSIDriver", name, spec={"attachRequired": False} | spec)


def csi_node(name, count, driver=CSI):
    drivers = [{"name": driver, "nodeID": name, "allocatable": {"count": count}}]
    return thing("storage.k8s.io/v1", "CSINode", name, spec={"drivers": drivers})


def storage_capacity(class_name, node_name, size):
    return thing(
        "storage.k8s.io/v1",
        "CSIStorageCapacity",
        f"{class_name}-{node_name}",
        {"namespace": "default"},
        storageClassName=class_name,
        nodeTopology={"matchLabels": {HOSTNAME: node_name}},
        capacity=size,
    )


def mounting(*claims):
    return [
        {"name": f"v{index}", "persistentVolumeClaim": {"claimName": name}}
        for index, name in enumerate(claims)
    ]


def ephemeral(*arguments, **spec):
    template = {"spec": claim_spec(*arguments, **spec)}
    return [{"name": "tmp", "ephemeral": {"volumeClaimTemplate": template}}]


def claim_templates(*arguments, **spec):
    return [{"metadata": {"name": "data"}, "spec": claim_spec(*arguments, **spec)}]
