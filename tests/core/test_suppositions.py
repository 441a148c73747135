"""Claims, classes and namespaces that only one question sees."""

import pytest

from schedsvc.model import limits
from schedsvc.v1.cluster_service_pb2 import Namespace
from schedsvc.v1.device_pb2 import Claim, DeviceClass
from schedsvc.v1.scheduler_service_pb2 import Definitions
from schedsvc_client import InvalidArgumentError, node, place, task

CLAIM = Claim(name="c", requests=[{"name": "gpu", "device_class": "any"}])
SUPPOSED = Definitions(claims=[CLAIM], device_classes=[DeviceClass(name="any")])


def test_only_its_own_question_sees_what_is_supposed(server, client):
    client.register_nodes([node("a", gpus=1), node("b")])
    owner = server.client(manager="other")
    revision = owner.put_device_classes(DeviceClass(name="any", selectors=["false"])).revision
    wanted = task("t", claims=["c"])
    with client.cycle(wanted, supposed=SUPPOSED) as cycle, client.cycle(wanted) as plain:
        assert cycle.rejection is None
        for nodes in (None, ["a", "b"]):
            assert (cycle.filter(nodes).feasible, plain.filter(nodes).feasible) == (["a"], [])
        assert [each.node for each in client.simulate(wanted, supposed=SUPPOSED).placements] == [
            "a"
        ]
        assert not client.simulate(wanted).placements
        assert cycle.revision == cycle.filter().revision == client.get_status().revision == revision
        assert client.schedule(task("rival", gpus=1)).placements
        assert cycle.filter().feasible == []


def test_a_supposed_namespace_is_selected_by_its_labels(client):
    client.register_nodes([node(name, labels={"host": name}) for name in "ab"])
    client.submit_plan(place(task("db", namespace="data"), "b"))
    term = {"topology_key": "host", "selector": {}, "namespace_selector": {"labels": {"a": "b"}}}
    near = task("near", affinity=[term])
    supposed = Definitions(namespaces=[Namespace(name="data", labels={"a": "b"})])
    with client.cycle(near) as plain, client.cycle(near, supposed=supposed) as cycle:
        assert [each.filter().feasible for each in (plain, cycle, plain)] == [[], ["b"], []]


def test_faulty_suppositions_are_named(client, monkeypatch):
    broken = Definitions(device_classes=[DeviceClass(name="k", selectors=["=="])])
    for ask in (client.pre_filter, client.simulate):
        with pytest.raises(InvalidArgumentError, match=r"supposed.device_classes\[0\].selectors"):
            ask(task("t"), supposed=broken)
    monkeypatch.setattr(limits, "MAX_CYCLE_SUPPOSITIONS", 0)
    with pytest.raises(InvalidArgumentError, match=r"supposed.claims: has 1 entries"):
        client.pre_filter(task("t"), supposed=SUPPOSED)
