"""Situations with devices that other schedulers got wrong, through a real server."""

import pytest

from schedsvc.v1.common_pb2 import NamespacedName
from schedsvc.v1.device_pb2 import Claim, DeviceClass, DeviceRequest, DeviceShare
from schedsvc.v1.task_pb2 import Task, TaskSpec
from schedsvc_client import GPU, InvalidArgumentError, node, place, report, task
from tests.docs.pages import blocks, text_of


def gpu_claim(name="gpu", count=1, **fields):
    return Claim(name=name, requests=[DeviceRequest(driver=GPU, count=count)], **fields)


def refusal(client, work):
    reply = client.schedule(work)
    assert not reply.placements
    return reply.unplaced[0].reason.message


def with_second_gpu(unhealthy):
    built = node("n", gpus=2)
    built.device_lists[0].devices[1].unhealthy = unhealthy
    return built


def test_a_task_is_told_that_the_only_idle_gpu_is_unhealthy_and_runs_on_recovery(client):
    client.register_nodes(with_second_gpu(unhealthy=True))
    client.schedule(task("first", gpus=1))
    assert refusal(client, task("second", gpus=1)) == f"0/1 nodes fit: 1 unhealthy {GPU}"
    with client.cycle(task("both", gpus=2)) as cycle:
        assert cycle.rejection is None
    client.register_nodes(with_second_gpu(unhealthy=False))
    assert client.schedule(task("second", gpus=1)).placements[0].devices[0].device_id == "gpu-1"


@pytest.mark.parametrize("batch", [1, 24])
@pytest.mark.parametrize(("slots", "placed"), [(100, 23), (10, 10)])
def test_a_card_holds_only_the_shares_that_fit(client, batch, slots, placed):
    card = node("n", gpus=1, gpu_memory="46068Mi")
    card.device_lists[0].devices[0].share_slots = slots
    client.register_nodes(card)
    tasks = [task(f"t{n}", gpu_memory="2000Mi") for n in range(24)]
    replies = [client.schedule(tasks[at : at + batch]) for at in range(0, 24, batch)]
    assert sum(len(reply.placements) for reply in replies) == placed


def test_a_request_that_could_overflow_is_refused_with_its_field_and_unit(client):
    client.register_nodes(node("n", gpus=2, gpu_memory="16G"))
    with pytest.raises(InvalidArgumentError, match="bytes") as refused:
        client.schedule(task("huge", gpus=2, gpu_memory=2**62))
    assert refused.value.field.endswith("devices[0].share.memory_bytes")
    assert not client.list_allocations()


def test_start_up_steps_are_charged_at_their_peak(client):
    client.register_nodes(node("n", gpus=2, gpu_memory="16G"))
    share = DeviceShare(memory_bytes=10**10)
    steps = [DeviceRequest(driver=GPU, share=share, startup_step=step) for step in (1, 2, 3)]
    assert client.schedule(Task(name="steps", spec=TaskSpec(devices=steps))).placements
    rest = [task("whole", gpus=1), task("beside", gpu_memory="6G"), task("over", gpu_memory=1)]
    assert [each.name for each in client.schedule(rest).unplaced] == ["over"]


def test_claims_of_one_name_in_two_namespaces_are_two_claims(client):
    client.register_nodes(node("n", gpus=2))
    client.put_claims([gpu_claim(namespace="a"), gpu_claim(namespace="b")])
    tasks = [task(f"t{n}", namespace=space, claims=["gpu"]) for n, space in enumerate("aba")]
    placements = client.schedule(tasks).placements
    assert [each.devices[0].device_id for each in placements] == ["gpu-0", "gpu-1", "gpu-0"]


def test_a_claim_is_kept_across_a_restart_and_freed_with_its_last_user(server, client):
    client.register_nodes(node("n", gpus=1))
    client.put_claims(gpu_claim())
    users = client.schedule([task(name, claims=["gpu"]) for name in "ab"]).placements
    client.remove_claims(NamespacedName(name="gpu"))
    assert "claim default/gpu has been removed" in refusal(client, task("c", claims=["gpu"]))
    server.restart()
    for user in users:
        assert f"insufficient {GPU}" in refusal(client, task("whole", gpus=1))
        client.report_allocations(report(user, "exited"))
    assert client.schedule(task("whole", gpus=1)).placements


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        (gpu_claim("other"), "claim default/gpu does not exist"),
        (gpu_claim(node="n"), "claim default/gpu is allocated with no devices"),
        (Claim(name="gpu", requests=[{"device_class": "x"}]), "device class x does not exist"),
    ],
)
def test_a_claim_that_cannot_be_used_is_named_on_every_path(client, claim, message):
    client.register_nodes(node("n", gpus=1))
    client.put_claims(claim)
    user = task("t", claims=["gpu"])
    assert refusal(client, user) == message
    assert client.submit_plan(place(user, "n")).rejected[0].rejection.message == message
    with client.cycle(user) as cycle:
        assert message in cycle.rejection.message
        assert not cycle.filter().feasible


def test_a_claim_for_more_gpus_than_any_node_has_fits_no_node(client):
    client.register_nodes([node(name, gpus=4) for name in "ab"])
    client.schedule([task(f"low{n}", gpus=1) for n in range(8)])
    client.put_claims([gpu_claim("five", 5), gpu_claim("four", 4)])
    with client.cycle(task("t", claims=["five"])) as cycle:
        assert cycle.candidates == []
        assert cycle.rejection.message == f"0/2 nodes fit: 2 insufficient {GPU}"
    with client.cycle(task("t", claims=["four"])) as cycle:
        assert cycle.rejection is None


def test_a_selector_that_does_not_compile_is_refused_at_once(client):
    with pytest.raises(InvalidArgumentError, match="does not compile") as refused:
        client.put_device_classes(DeviceClass(name="gpu", selectors=["true", "device.driver =="]))
    assert refused.value.field == "device_classes[0].selectors[1]"


def test_the_manuals_selector_compiles(client):
    (selector,) = blocks(text_of("devices.md"), "cel")
    client.put_device_classes(DeviceClass(name="example", selectors=[selector]))
