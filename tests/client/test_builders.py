from fractions import Fraction

import pytest

from schedsvc.v1.allocation_pb2 import AllocationReport, Placement
from schedsvc.v1.device_pb2 import DeviceRequest, DeviceShare
from schedsvc_client import GPU, node, place, queue, report, task, workload
from schedsvc_client.quantity import format_bytes, format_milli, parse_quantity, to_milli, to_units


@pytest.mark.parametrize(
    ("quantity", "value"),
    [
        ("500m", Fraction(1, 2)),
        ("4Gi", 4 * 2**30),
        ("1.5Ki", 1536),
        ("4G", 4 * 10**9),
        ("1k", 1000),
        ("4300e-3", Fraction(43, 10)),
        ("1E3", 1000),
        ("1E", 10**18),
        ("1Ei", 2**60),
        ("+.5", Fraction(1, 2)),
        ("5.", 5),
        ("-100u", Fraction(-1, 10**4)),
        ("0.1n", Fraction(1, 10**9)),
        ("9007199254740993", 2**53 + 1),
        (0.1, Fraction(1, 10)),
        (1e21, 10**21),
        (7, 7),
    ],
)
def test_quantities_are_exact(quantity, value):
    assert parse_quantity(quantity) == value


@pytest.mark.parametrize(
    "quantity",
    [
        *["", "Gi", "1K", "1gi", "1GB", "1 Gi", "1,5", "1_0", "1/2", "1e", "1e3m", "\u0661"],
        *["1e999999999", "9" * 5000, float("nan"), float("inf"), True, None],
    ],
    ids=lambda quantity: ascii(quantity)[:20],
)
def test_what_is_no_quantity_is_refused(quantity):
    with pytest.raises(ValueError, match=r"quantity|exponent"):
        parse_quantity(quantity)


def test_amounts_round_up_and_fit_64_bits():
    assert (to_milli("0.0001"), to_units("1m"), to_units(2**63 - 1)) == (1, 1, 2**63 - 1)
    with pytest.raises(ValueError, match="memory: 8Ei is too large"):
        task(memory="8Ei")
    with pytest.raises(ValueError, match="cpu: -1 is negative"):
        node("n", cpu=-1)


def test_amounts_for_people():
    assert [format_milli(m) for m in (0, 1, 1500, 10_000)] == ["0", "0.001", "1.5", "10"]
    assert [format_bytes(b) for b in (0, 1023, 1536, 2**35)] == ["0", "1023", "1.5Ki", "32Gi"]


def test_a_node():
    built = node("n", cpu=8, memory="1Ki", resources={"pods": 3}, gpus=2, labels={"a": "b"})
    assert dict(built.resources) == {"cpu": 8000, "memory": 1024, "pods": 3}
    [gpus] = built.device_lists
    assert (gpus.driver, [d.id for d in gpus.devices]) == (GPU, ["gpu-0", "gpu-1"])
    assert built.labels["a"] == "b"


@pytest.mark.parametrize(
    ("options", "count", "share"),
    [
        ({"gpus": 2}, 2, None),
        ({"gpus": 1.0}, 1, None),
        ({"gpus": 0.29}, 1, DeviceShare(compute_milli=290, memory_milli=290)),
        (
            {"gpus": "500m", "gpu_memory": "1Ki"},
            1,
            DeviceShare(compute_milli=500, memory_bytes=1024),
        ),
        ({"gpus": 2, "gpu_memory": 8}, 2, DeviceShare(memory_bytes=8)),
        ({"gpu_memory": 8}, 1, DeviceShare(memory_bytes=8)),
    ],
)
def test_gpu_requests(options, count, share):
    assert list(task(**options).spec.devices) == [
        DeviceRequest(driver=GPU, count=count, share=share)
    ]


@pytest.mark.parametrize("options", [{"gpus": 1.5}, {"gpus": -1}, {"gpu_models": "T4"}])
def test_a_gpu_request_that_means_nothing_is_refused(options):
    with pytest.raises(ValueError, match="gpu"):
        task(**options)


def test_other_builders():
    fpga = task("t", gpus=1, gpu_driver="fpga", gpu_models="X1")
    [grant] = place(fpga, "n", devices="d0").place.devices
    assert (grant.driver, grant.device_id, fpga.spec.devices[0].models) == ("fpga", "d0", ["X1"])
    gang = workload("w", fpga, queue="q", required_level="rack")
    assert (gang.terms.queue, gang.topology.required_level, len(gang.tasks)) == ("q", "rack", 1)
    quota = queue("q", quota={GPU: 1.5, "cpu": 2, "memory": "1Ki"}).quota
    assert dict(quota) == {GPU: 1500, "cpu": 2000, "memory": 1024}
    exited = AllocationReport(id="a", event=AllocationReport.EVENT_EXITED)
    assert report(Placement(allocation_id="a"), "exited") == exited
