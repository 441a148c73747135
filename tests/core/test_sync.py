import itertools

import grpc
import pytest

from schedsvc.v1 import cluster_service_pb2 as pb
from schedsvc.v1.cluster_service_pb2_grpc import ClusterServiceStub
from schedsvc.v1.device_pb2 import Claim, DeviceClass
from schedsvc_client import OutOfRangeError, assignment, node, report, stop, task
from tests.core.support import ASSIGNED, RUNNING, STOPPING, feasible, run, states
from tests.support.loop import wait_until


def fact(name, node_name="n", devices=(), identifier=None, **spec):
    placed = assignment(task(name, **spec), node_name, devices=devices)
    return report(identifier or name, "running", placed)


def differences(reply):
    return {
        (pb.Kind.Name(each.kind), field.name): list(keys)
        for each in reply.differences
        for field, keys in each.ListFields()
        if field.name != "kind"
    }


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.address) as channel:
        yield ClusterServiceStub(channel)


def test_the_order_of_a_sync_makes_no_difference(client, stub):
    parts = [
        pb.SyncRequest(nodes=[node("n", gpus=2)]),
        pb.SyncRequest(allocations=[fact("a", gpus=1)]),
        pb.SyncRequest(allocations=[fact("b", devices="gpu-0", gpus=1)]),
    ]
    for order in itertools.permutations(parts):
        opening, closing = pb.SyncRequest(header=pb.SyncHeader()), pb.SyncRequest(complete=True)
        stub.Sync(iter([opening, *order, closing]))
        held = {each.id: each.devices[0].device_id for each in client.list_allocations()}
        assert held == {"a": "gpu-1", "b": "gpu-0"}
        client.sync()
        assert (client.list_nodes(), client.list_allocations()) == ([], [])


def test_a_broken_sync_changes_nothing(client, stub):
    before = client.register_nodes(node("kept")).revision
    opening = pb.SyncRequest(header=pb.SyncHeader(), nodes=[node("new")])

    def crashing():
        yield opening
        raise ConnectionError

    bad = pb.SyncRequest(nodes=[node("")], complete=True)
    for messages in (iter([opening]), crashing(), iter([opening, bad]), iter([])):
        with pytest.raises(grpc.RpcError):
            stub.Sync(messages)
    assert client.get_status().revision == before


def test_a_sync_that_omits_a_task_frees_its_devices_and_says_so(client):
    client.register_nodes(node("n", gpus=1))
    placed = run(client, task("t", gpus=1))
    expected = {("KIND_ALLOCATION", "removed"): [placed.allocation_id]}
    assert differences(client.sync(nodes=[node("n", gpus=1)], dry_run=True)) == expected
    assert feasible(client, task(gpus=1)) == []
    assert differences(client.sync(nodes=[node("n", gpus=1)])) == expected
    assert feasible(client, task(gpus=1)) == ["n"]


def test_the_same_truth_twice_is_no_difference(client):
    truth = {
        "nodes": [node("n", gpus=2)],
        "allocations": [fact("a", gpus=0.5), fact("b", devices="gpu-1", gpus=1)],
        "claims": [Claim(name="c")],
        "device_classes": [DeviceClass(name="d")],
        "namespaces": [pb.Namespace(name="s", labels={"team": "x"})],
    }
    assert len(differences(client.sync(**truth))) == 5
    assert differences(client.sync(**truth)) == {}


def test_absence_spares_what_the_caller_had_not_acknowledged(client):
    client.register_nodes(node("n"))
    late = client.schedule([task("unseen"), task("late")]).placements[1]
    as_of = client.get_status().revision
    client.report_allocations(report(late, "running"))
    reply = client.sync(nodes=[node("n")], as_of=as_of)
    assert {each.task.name for each in reply.unacknowledged} == {"unseen", "late"}
    assert states(client) == {"unseen": ASSIGNED, "late": RUNNING}


def test_changes_and_deletions_after_the_syncs_revision_win(client):
    old = {"nodes": [node("n", cpu=1), node("gone")], "allocations": [fact("t")]}
    as_of = client.sync(**old).revision
    client.register_nodes([node("n", cpu=2), node("new")])
    client.remove_nodes("gone")
    client.report_allocations(report("t", "exited"))
    assert differences(client.sync(**old, as_of=as_of)) == {
        ("KIND_NODE", "superseded"): ["gone", "n", "new"],
        ("KIND_ALLOCATION", "superseded"): ["t"],
    }
    assert client.get_node("n").node.resources["cpu"] == 2000
    assert states(client) == {}


def test_work_reported_after_the_syncs_revision_outlives_its_absent_node(client):
    as_of = client.register_nodes(node("n")).revision
    client.report_allocations(fact("t"))
    client.sync(as_of=as_of)
    assert states(client) == {"t": RUNNING}


def test_a_sync_never_undoes_stopping(client):
    client.sync(nodes=[node("n")], allocations=[fact("t")])
    client.submit_plan(stop("t"))
    reply = client.sync(nodes=[node("n")], allocations=[fact("t")])
    assert [each.id for each in reply.stopping] == ["t"]
    assert states(client) == {"t": STOPPING}


def test_a_sync_corrects_the_devices_of_known_work(client):
    client.register_nodes(node("n", gpus=2))
    placed = run(client, task("t", gpus=1))
    moved = fact("t", devices="gpu-1", identifier=placed.allocation_id, gpus=1)
    client.sync(nodes=[node("n", gpus=2)], allocations=[moved])
    assert run(client, task("u", gpus=1)).devices[0].device_id == "gpu-0"


def test_work_listed_on_a_node_that_is_not_listed_stays_on_record(client):
    client.sync(nodes=[node("n")], allocations=[fact("t")])
    assert differences(client.sync(allocations=[fact("t")])) == {("KIND_NODE", "removed"): ["n"]}
    assert states(client) == {"t": RUNNING}


@pytest.mark.server(max_tombstones=3)
def test_a_sync_older_than_the_remembered_deletions_is_refused(server, client):
    as_of = client.register_nodes(node(f"n{i}") for i in range(9)).revision
    client.remove_nodes([f"n{i}" for i in range(9)])
    wait_until(lambda: len(server.engine.durable.tombstones) == 3)
    with pytest.raises(OutOfRangeError, match="forgotten"):
        client.sync(nodes=[node("n0")], as_of=as_of)


def test_a_removal_that_overtakes_the_sync_which_would_add_the_record_wins(client):
    as_of = client.get_status().revision
    client.remove_nodes("n")
    client.remove_device_classes("d")
    reply = client.sync(nodes=[node("n")], device_classes=[DeviceClass(name="d")], as_of=as_of)
    assert differences(reply) == {
        ("KIND_NODE", "superseded"): ["n"],
        ("KIND_DEVICE_CLASS", "superseded"): ["d"],
    }
