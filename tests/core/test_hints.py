from schedsvc.v1.device_pb2 import DeviceRequest, DeviceShare
from schedsvc_client import GPU, node, task


def test_gpus_that_are_asked_for_as_a_plain_resource_get_a_hint(client):
    client.register_nodes([node("a", gpus=1), node("b")])
    [unplaced] = client.schedule(task("t", resources={GPU: 1})).unplaced
    assert {each.rejection.code for each in unplaced.reason.counts} == {"insufficient_resource"}
    assert unplaced.reason.message.count("list it under devices") == 1


def test_an_empty_share_is_placed_with_a_hint(client):
    client.register_nodes(node("a", gpus=1))
    empty = task("t", devices=[DeviceRequest(driver=GPU, share=DeviceShare())])
    for reply in (client.pre_filter(empty), client.schedule(empty), client.enqueue(empty)):
        assert "empty share" in reply.hints[0]
    assert not client.schedule(task("half", gpus=0.5)).hints
