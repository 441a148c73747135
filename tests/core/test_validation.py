"""A bad request names its field and changes nothing."""

import pytest

from schedsvc.v1.common_pb2 import Requirement, Selector
from schedsvc.v1.device_pb2 import Device, DeviceList, DeviceRequest, DeviceShare
from schedsvc.v1.node_pb2 import Taint
from schedsvc.v1.scheduler_service_pb2 import Group, Operation
from schedsvc.v1.task_pb2 import AffinityTerm, HostPort, NodeTerm, SpreadConstraint, Toleration
from schedsvc_client import InvalidArgumentError, group, node, place, task, workload

TWINS = DeviceList(driver="d", devices=[Device(id="0"), Device(id="0")])


def requiring(operator, *values):
    return [NodeTerm(labels=[Requirement(key="k", operator=operator, values=values)])]


def asking(amount):
    asker = task("t")
    asker.spec.resources["memory"] = amount
    return asker


BAD_NODES = [
    (node(""), "name"),
    (node("good"), "name"),
    (node("line\nbreak"), "name"),
    (node("n" * 513), "name"),
    (node("n", labels={"": "v"}), "labels['']"),
    (node("n", taints=[Taint(key="k")]), "taints[0].effect"),
    (node("n", device_lists=[TWINS]), "device_lists[0].devices[1].id"),
    (node("n", heartbeat_timeout_ms=0), "heartbeat_timeout_ms"),
]
BAD_TASKS = [
    (task(""), "name"),
    (asking(-1), "spec.resources['memory']"),
    (task("t", namespace="a/b"), "spec.namespace"),
    (task("t", node_policy="best"), "spec.node_policy"),
    (task("t", device_policy="best"), "spec.device_policy"),
    (task("t", node_affinity=requiring(99, "v")), "spec.node_affinity[0].labels[0].operator"),
    (task("t", node_affinity=requiring(1)), "spec.node_affinity[0].labels[0].values"),
    (task("t", node_affinity=requiring(5, "1_0")), "spec.node_affinity[0].labels[0].values"),
    (task("t", tolerations=[Toleration()]), "spec.tolerations[0].key"),
    (task("t", host_ports=[HostPort(port=65536)]), "spec.host_ports[0].port"),
    (task("t", affinity=[AffinityTerm(selector=Selector())]), "spec.affinity[0].topology_key"),
    (task("t", spread=[SpreadConstraint(topology_key="k")]), "spec.spread[0].max_skew"),
    (task("t", devices=[DeviceRequest(count=0)]), "spec.devices[0].count"),
    (task("t", devices=[DeviceRequest(selectors=["("])]), "spec.devices[0].selectors[0]"),
    (
        task("t", devices=[DeviceRequest(share=DeviceShare(compute_milli=1001))]),
        "spec.devices[0].share.compute_milli",
    ),
]


def refusal(client, call, *arguments):
    before = client.get_status().revision
    with pytest.raises(InvalidArgumentError) as caught:
        call(*arguments)
    assert client.get_status().revision == before
    return caught.value


def test_bad_nodes(client):
    for bad, field in BAD_NODES:
        error = refusal(client, client.register_nodes, [node("good"), bad])
        assert error.field == f"nodes[1].{field}"


def test_bad_tasks(client):
    client.register_nodes(node("n"))
    for bad, field in BAD_TASKS:
        error = refusal(client, client.schedule, [task("good"), bad])
        assert error.field == f"workloads[1].tasks[0].{field}"
        error = refusal(client, client.submit_plan, [place(task("good"), "n"), place(bad, "n")])
        assert error.field == f"plan.groups[1].operations[0].place.task.{field}"


def test_bad_groups_and_workloads(client):
    for call, bad, field in [
        (client.submit_plan, Group(), "plan.groups[0].operations"),
        (client.submit_plan, group(Operation()), "plan.groups[0].operations[0]"),
        (client.schedule, workload("w", []), "workloads[0].tasks"),
        (client.schedule, workload("w", [task("t")] * 2), "workloads[0].tasks[1].name"),
        (client.schedule, workload("w", task("t"), min_tasks=0), "workloads[0].terms.min_tasks"),
    ]:
        assert refusal(client, call, bad).field == field


def test_an_amount_that_could_overflow_a_sum_is_refused_with_its_unit(client):
    error = refusal(client, client.schedule, asking(2**63 - 1))
    assert error.field == "workloads[0].tasks[0].spec.resources['memory']"
    assert "bytes" in str(error)
