"""What `get nodes` and `describe NODE` say of the fleet's GPUs."""

from datetime import UTC, datetime, timedelta

import pytest

from schedsvc.v1.common_pb2 import Requirement, Selector
from schedsvc.v1.device_pb2 import DEVICE_REACH_NETWORKED, Device, DeviceList, DeviceRequest
from schedsvc_client import GPU, mig_cards, node, task, window
from schedsvc_tools.bookings import Bookings

HOUR = timedelta(hours=1)


@pytest.fixture
def summary(on_server):
    return lambda: on_server("get", "nodes").out.partition("\n\n")[2].splitlines()


def test_get_nodes_sums_up_the_fleet(summary, client):
    client.register_nodes(
        [node(n, cpu=8, gpus=4, cordoned=n == "closed") for n in ("a", "b", "c", "closed")]
    )
    client.schedule([task("hog", cpu=7, node_name="a"), task("half", gpus=0.5, node_name="b")])
    assert summary() == [
        "16 GPUs on 4 nodes: 0.5 used, 8 free, 0.5 fragmented, 3 stranded, 4 unavailable",
        "Largest gang that would fit: 1 x 4 GPU, or 8 x 1 GPU",
    ]


def test_a_partitioned_card_is_one_gpu(summary, on_server, client):
    client.register_nodes(node("mig", device_lists=[mig_cards("A100-80GB", 2)]))
    client.schedule(task("small", gpu_profiles="3g.40gb"))
    assert summary() == [
        "2 GPUs on 1 node: 0.428 used, 1 free, 0.572 fragmented, 0 stranded, 0 unavailable",
        "Largest gang that would fit: 1 x 1 GPU",
    ]
    assert on_server("get", "nodes").row("mig")[-2] == "0.428/2"
    assert on_server("describe", "mig").row("gpu-0")[-1] == "0.428/1"


def test_partitions_that_were_cut_beforehand_are_no_whole_gpus(summary, client):
    halves = [Device(id=name, profile="half", card_milli=500) for name in "ab"]
    client.register_nodes(node("n", device_lists=[DeviceList(driver=GPU, devices=halves)]))
    assert "0 used, 0 free, 1 fragmented" in summary()[0]


def test_other_devices_are_counted_apart_and_networked_ones_once(summary, client):
    nics = DeviceList(driver="rdma/nic", devices=[Device(id="x"), Device(id="y")])
    disk = DeviceList(driver="pool", devices=[Device(id="d", reach=DEVICE_REACH_NETWORKED)])
    client.register_nodes(node(name, gpus=1, device_lists=[nics, disk]) for name in "ab")
    client.schedule(task("t", devices=[DeviceRequest(driver="rdma/nic")]))
    assert summary() == [
        "2 GPUs on 2 nodes: 0 used, 2 free, 0 fragmented, 0 stranded, 0 unavailable",
        "Largest gang that would fit: 2 x 1 GPU",
        "Devices of pool in use: 0 of 1",
        "Devices of rdma/nic in use: 1 of 4",
    ]


def test_booked_gpus_are_not_free(summary, on_server, client):
    client.register_nodes(node(name, gpus=8, labels={"rack": name}) for name in "ab")
    now = datetime.now(UTC)
    client.put_windows(window("fans", now, HOUR, selector={"rack": "a"}))
    client.put_windows(window("later", now + HOUR, HOUR, nodes="b"))
    assert summary() == [
        "16 GPUs on 2 nodes: 0 used, 8 free, 0 fragmented, 0 stranded, 0 unavailable, 8 booked",
        "Largest gang that would fit: 1 x 8 GPU, or 8 x 1 GPU",
        "Free only for work that ends before a booked window: 8",
    ]
    assert [on_server("get", "nodes").row(name)[1] for name in "ab"] == ["booked", "ready"]
    client.put_windows(window("all", now, HOUR, selector={}))
    assert summary()[1:] == ["Largest gang that would fit: none"]


def test_a_node_is_described_with_its_windows_and_drain_deadline(on_server, client):
    client.register_nodes(node(name) for name in "ab")
    client.put_windows(window("fans", datetime.now(UTC) + HOUR, HOUR, nodes="a"))
    assert on_server("drain", "a", "--deadline", "3d", "-o", "json").json()[0]["name"] == "a"
    described = on_server("describe", "a")
    assert described.row("deadline:")[-1] in ("2d23h", "3d")
    assert described.row("fans")[3:5] == ["1h", "a"]
    assert on_server("describe", "b", "-o", "json").json()["windows"] == []


def test_a_window_that_is_over_is_refused_in_the_words_that_were_typed(on_server):
    result = on_server(
        "window", "put", "fans", "--start", "2020-03-01T08:00", "--for", "4h", "--all"
    )
    assert result.status == 2
    assert "a window of 4h from 2020-03-01T08:00 is over" in result.err


def test_a_window_covers_the_nodes_that_the_service_selects(client):
    values = {"none": None, "low": "-3", "high": "12", "text": "1_0"}
    client.register_nodes(node(n, labels={"k": v} if v else {}) for n, v in values.items())
    for name, operator in Requirement.Operator.items()[1:]:
        operands = [] if "EXIST" in name else ["12" if name.endswith("IN") else "5"]
        selector = Selector(requirements=[Requirement(key="k", operator=operator, values=operands)])
        bookings = Bookings([window("w", datetime.now(UTC), HOUR, selector=selector)], 0)
        covered = [each for each in client.list_nodes() if bookings.of(each.node)]
        assert covered == client.list_nodes(selector=selector) != []
