"""Nodes and namespaces."""

from collections.abc import Mapping

from schedsvc.v1 import cluster_service_pb2, device_pb2, node_pb2
from schedsvc_kube.objects import Node
from schedsvc_kube.translate import features, gpu_nodes, gpu_pods
from schedsvc_kube.translate.amounts import node_resources
from schedsvc_kube.translate.constraints import TAINT_EFFECTS, one_of


def node(
    given: Node, published: Mapping[str, device_pb2.DeviceList], notes: list[str]
) -> node_pb2.Node:
    """`published` has the devices of the node's ResourceSlices, by driver."""
    resources = node_resources(given)
    lists = {**published, gpu_nodes.GPU: gpu_nodes.gpus_of(given, resources, notes)}
    return node_pb2.Node(
        name=given.key,
        uid=given.metadata.uid,
        labels=given.metadata.labels | features.declared_labels(given),
        resources={
            name: amount
            for name, amount in resources.items()
            if name not in gpu_pods.RESOURCE_NAMES
        },
        device_lists=[lists[driver] for driver in sorted(lists)],
        taints=[
            node_pb2.Taint(
                key=taint.key,
                value=taint.value,
                effect=one_of(TAINT_EFFECTS, taint.effect, f"spec.taints[{index}].effect"),
            )
            for index, taint in enumerate(given.spec.taints)
        ],
        cordoned=given.spec.unschedulable,
    )


def namespace(name: str, labels: Mapping[str, str]) -> cluster_service_pb2.Namespace:
    return cluster_service_pb2.Namespace(
        name=name, labels={**labels, "kubernetes.io/metadata.name": name}
    )
