"""Stands in for a CSI driver's provisioner: it makes a volume for each claim that asks for one."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from schedsvc_client.quantity import parse_quantity
from tests.kube.storage_objects import CSI, HOSTNAME, ZONE, persistent_volume

VOLUME_CLAIMS = "/api/v1/namespaces/default/persistentvolumeclaims"
CAPACITIES = "/apis/storage.k8s.io/v1/namespaces/default/csistoragecapacities"
SELECTED_NODE = "volume.kubernetes.io/selected-node"


class Provisioner:
    """The class "lvm" has volumes of one node, out of its capacity. Others are zonal."""

    def __init__(self, cluster, broken_nodes):
        self.cluster, self.broken_nodes = cluster, broken_nodes
        self.refusals, self.done = 0, set()

    def serve(self):
        for claim in self.cluster.api.call("GET", VOLUME_CLAIMS)["items"]:
            metadata = claim["metadata"]
            annotations = metadata.get("annotations", {})
            ours = annotations.get("volume.kubernetes.io/storage-provisioner") == CSI
            if not ours or SELECTED_NODE not in annotations or metadata["uid"] in self.done:
                continue
            if annotations[SELECTED_NODE] in self.broken_nodes:
                self.refusals += 1
                patch = {"metadata": {"annotations": {SELECTED_NODE: None}}}
                self.cluster.api.call("PATCH", f"{VOLUME_CLAIMS}/{metadata['name']}", patch)
            else:
                self.done.add(metadata["uid"])
                self.make(claim, annotations[SELECTED_NODE])

    def make(self, claim, node):
        metadata, spec = claim["metadata"], claim["spec"]
        class_name, size = spec["storageClassName"], spec["resources"]["requests"]["storage"]
        key = HOSTNAME if class_name == "lvm" else ZONE
        if class_name == "lvm":
            path = f"{CAPACITIES}/lvm-{node}"
            left = parse_quantity(self.cluster.api.call("GET", path)["capacity"])
            left -= parse_quantity(size)
            assert left >= 0, f"the capacity of {node} is overdrawn"
            self.cluster.api.call("PATCH", path, {"capacity": str(int(left))})
        volume = persistent_volume(
            f"pvc-{metadata['uid']}",
            class_name,
            size,
            where=(key, self.cluster.node(node)["metadata"]["labels"][key]),
            accessModes=spec["accessModes"],
            claimRef={name: metadata[name] for name in ("namespace", "name", "uid")},
        )
        self.cluster.create(volume)


@contextlib.contextmanager
def provisioning(cluster, broken_nodes=()):
    provisioner, stopped = Provisioner(cluster, broken_nodes), threading.Event()

    def run():
        while not stopped.wait(0.2):
            provisioner.serve()

    with ThreadPoolExecutor(1) as pool:
        thread = pool.submit(run)
        try:
            yield provisioner
        finally:
            stopped.set()
            thread.result()
