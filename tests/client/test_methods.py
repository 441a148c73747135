"""Both clients against a real server."""

import asyncio
import importlib
import pkgutil
import re
import threading

import pytest

import schedsvc.v1
import schedsvc_client as sc
from schedsvc.v1.cluster_service_pb2 import KIND_NODE, Namespace
from schedsvc.v1.common_pb2 import NamespacedName
from schedsvc.v1.device_pb2 import Claim, DeviceClass, DeviceList, DeviceRequest
from schedsvc.v1.node_service_pb2 import DeviceUpdate
from schedsvc_client import calls, group, node, place, report, task
from tests.support import certificates


@pytest.fixture
def client(connect, server):
    client = connect(server.address)
    client.register_nodes([node("big", cpu=8, memory="32Gi", gpus=2), node("small", cpu=1)])
    return client


def test_every_rpc_has_a_method():
    modules = [m.name for m in pkgutil.iter_modules(schedsvc.v1.__path__) if m.name.endswith("pb2")]
    files = [importlib.import_module(f"schedsvc.v1.{name}").DESCRIPTOR for name in modules]
    rpcs = [m.name for f in files for s in f.services_by_name.values() for m in s.methods]
    names = [re.sub(r"(?<!^)([A-Z])", r"_\1", rpc).lower() for rpc in rpcs]
    assert "stream_filter" in names
    names.remove("batch_calls")  # The clients use it by themselves.
    for kind in (sc.Client, sc.AsyncClient):
        assert [name for name in names if not hasattr(kind, name)] == []


def test_a_cycle_filters_streams_and_ends(client):
    wanted = task("t", cpu=2, gpus=0.5)
    with client.cycle(wanted) as cycle:
        assert cycle.rejection is None
        assert cycle.filter().feasible == ["big"]
        assert cycle.filter("small").feasible == cycle.filter([]).feasible == []
        assert cycle.best("small") is None
        streamed = cycle.stream_filter(["small", "big", ["big", "small"]])
        assert [reply.feasible for reply in streamed] == [[], ["big"], ["big"]]
        best = cycle.best()
    [placed] = client.submit_plan(place(wanted, best.node, devices=best.devices)).placements
    assert (placed.node, placed.devices[0].compute_milli) == ("big", 500)
    with pytest.raises(sc.NotFoundError):
        cycle.filter()
    with pytest.raises(sc.NotFoundError):
        list(cycle.stream_filter(["big"]))


def test_no_candidates_differs_from_all(client):
    with client.cycle(task(cpu=100)) as cycle:
        assert cycle.candidates == []
        assert cycle.rejection.message


def test_plans_take_operations_and_groups(client):
    fits, too_big = place(task("a", cpu=1), "big"), place(task("b", cpu=2), "small")
    assert not client.submit_plan(group(fits, too_big)).placements
    assert not client.submit_plan([fits, too_big], all_at_once=True).placements
    reply = client.submit_plan([fits, too_big])
    assert [rejected.group_index for rejected in reply.rejected] == [1]
    assert not client.submit_plan(sc.stop(reply.placements[0])).rejected


def test_an_allocation_from_schedule_to_exit(client):
    gang = sc.workload("w", [task(f"w{i}", gpus=1) for i in range(3)])
    reply = client.schedule([gang, task("t", gpus=2)], request_id="mine")
    assert client.schedule([gang, task("t", gpus=2)], request_id="mine") == reply
    [placed] = reply.placements
    assert client.get_allocation(placed.allocation_id).task.name == "t"
    client.report_allocations(report(placed, "running"))
    [running] = client.list_allocations(node="big")
    nodes = [status.node for status in client.list_nodes()]
    facts = [report(running, "running", sc.assignment_of(running))]
    assert not client.sync(nodes=nodes, allocations=facts).differences
    client.report_allocations(report(placed, "exited"))
    assert client.list_allocations() == []


def test_node_methods(client):
    client.cordon_nodes("big")
    client.drain_nodes("small")
    client.update_devices(DeviceUpdate(node="big", device_list=DeviceList(driver=sc.GPU)))
    big = client.get_node("big").node
    assert (big.cordoned, big.device_lists, client.get_node("small").draining) == (True, [], True)
    client.remove_nodes("small")
    assert client.heartbeat(["big", "small"]).unknown_nodes == ["small"]


def test_claim_and_namespace_methods(client):
    client.put_device_classes(DeviceClass(name="any"))
    client.put_claims(Claim(name="c", requests=[DeviceRequest(device_class="any")]))
    assert [each.name for each in (*client.list_claims(), *client.list_device_classes())] == [
        "c",
        "any",
    ]
    client.remove_claims(NamespacedName(name="c"))
    client.remove_device_classes("any")
    assert client.list_claims() == client.list_device_classes() == []
    put = client.put_namespaces(Namespace(name="ns", labels={"a": "b"}))
    assert client.remove_namespaces("ns").revision.number > put.revision.number


def test_lists_page_by_themselves(client, monkeypatch):
    monkeypatch.setattr(calls, "PAGE_SIZE", 2)
    names = [f"n{i}" for i in range(5)]
    client.register_nodes(node(name, labels={"a": "b"}) for name in names)
    assert [status.node.name for status in client.list_nodes(selector={"a": "b"})] == names


def test_messages_may_pass_four_mebibytes(client):
    labels = {f"key-{i}": "v" * 4000 for i in range(100)}
    client.register_nodes(node(f"n{i}", labels=labels) for i in range(12))
    assert sum(status.ByteSize() for status in client.list_nodes()) > 4 * 2**20


def test_errors_name_the_field(client):
    with pytest.raises(sc.InvalidArgumentError) as caught:
        client.register_nodes([node("fine"), node("")])
    assert caught.value.field == "nodes[1].name"


def test_an_older_generation_is_fenced(connect, server):
    connect(server.address, manager="m", generation=2).register_nodes(node("n"))
    with pytest.raises(sc.FailedPreconditionError):
        connect(server.address, manager="m", generation=1).remove_nodes("n")


def test_a_watch_misses_nothing_across_a_restart(client, server):
    with client.watch(kinds=[KIND_NODE], timeout=60) as watch:
        events = watch.events()
        client.register_nodes(node("before"))
        assert next(events).node.node.name == "before"
        server.restart()
        client.register_nodes(node("after"))
        assert next(events).node.node.name == "after"


def test_another_thread_can_close_a_watch(server):
    watch = server.client().watch()
    threading.Timer(0.05, watch.close).start()
    assert list(watch.events()) == []


async def test_an_async_watch_survives_a_cancelled_read(server):
    async with server.async_client() as client, client.watch() as watch:
        await anext(watch)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(watch), 0.05)
        await client.register_nodes(node("n"))
        assert (await anext(watch.events())).node.node.name == "n"
        asyncio.get_running_loop().call_later(0.05, watch.close)
        assert [event async for event in watch.events()] == []


def test_mutual_tls_and_a_token(connect, start_server, tmp_path):
    ca = certificates.authority(tmp_path, "ca")
    ours, theirs = certificates.issue(ca, "client"), certificates.issue(ca, "s", "DNS:s.example")
    stranger = certificates.authority(tmp_path, "stranger")
    (tmp_path / "tokens").write_text("0123456789abcdef\n")
    address = start_server(
        listen="127.0.0.1:0",
        tls_cert_file=theirs.cert,
        tls_key_file=theirs.key,
        tls_client_ca_file=ca.cert,
        auth_token_file=tmp_path / "tokens",
    ).address
    tls = sc.Tls(ca.cert, ours.cert, ours.key, server_name="s.example")
    assert connect(address, tls=tls, token="0123456789abcdef").get_status().version
    with pytest.raises(sc.UnauthenticatedError):
        connect(address, tls=tls, token="wrong").get_status()
    with pytest.raises(sc.UnavailableError, match="trusted authority"):
        connect(address, tls=sc.Tls(stranger.cert), connect_timeout=0).get_status()
    with pytest.raises(sc.UnavailableError):  # the certificate is for another name
        connect(address, tls=sc.Tls(ca.cert, ours.cert, ours.key), connect_timeout=0).get_status()
