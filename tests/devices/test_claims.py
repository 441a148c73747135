"""Claims on consumable, tainted and networked devices, and the limits of a claim."""

import pytest

from schedsvc.model.allocation import State
from schedsvc.v1 import device_pb2 as pb
from schedsvc_client import assignment, node, report, task
from tests.planning.support import World, lone, names

NETWORKED = pb.DEVICE_REACH_NETWORKED


def having(name, *devices, **fields):
    return node(name, device_lists=[pb.DeviceList(driver="d", devices=devices, **fields)])


def claim(name, request=None, **fields):
    return pb.Claim(name=name, requests=[pb.DeviceRequest(**request or {})], **fields)


def nic(**policy):
    return pb.Device(
        id="nic", consumable=True, capacities={"speed": 40}, capacity_policies={"speed": policy}
    )


@pytest.mark.parametrize(
    ("policy", "asked", "taken"),
    [
        ({}, None, 40),
        ({"default_amount": 5}, None, 5),
        ({"valid_amounts": [20, 10]}, 11, 20),
        ({"valid_amounts": [20, 10]}, 21, None),
        ({"min_amount": 4, "step": 6}, 1, 4),
        ({"min_amount": 4, "step": 6}, 11, 16),
        ({"min_amount": 4, "step": 6, "max_amount": 15}, 11, None),
    ],
)
def test_a_capacity_is_rounded_up_by_its_policy(client, policy, asked, taken):
    client.register_nodes(having("n", nic(**policy)))
    client.put_claims(claim("c", asked and {"capacities": {"d/speed": asked}}))
    placed = client.schedule(task("t", claims=["c"])).placements
    assert [each.devices[0].capacities["speed"] for each in placed] == ([taken] if taken else [])


def test_a_consumable_device_is_shared_until_it_is_used_up_and_evicted_by_amount():
    world = World([having("n", nic())])
    amounts = {"a": 10, "b": 10, "c": 15, "d": 10, "urgent": 20}
    world.put_claims(claim(name, {"capacities": {"speed": n}}) for name, n in amounts.items())
    world.schedule([lone(name, claims=[name]) for name in "abcd"])
    assert names(world.allocations()) == ["a", "b", "c"]
    world.schedule([lone("urgent", priority=9, claims=["urgent"])], preempt=True)
    assert names(world.allocations(State.STOPPING)) == ["c"]
    world.restart()
    world.audit()


def test_a_nodes_usage_shows_what_is_taken_of_a_capacity(client):
    client.register_nodes(having("n", nic()))
    client.put_claims(claim("c", {"capacities": {"speed": 10}}))
    assert client.schedule(task("t", claims=["c"])).placements
    [usage] = client.get_node("n").usage.devices
    assert usage.capacities["speed"].now == 10


def test_a_tainted_device_needs_a_toleration(client):
    taint = pb.DeviceTaint(key="ecc", effect=pb.DEVICE_TAINT_EFFECT_NO_EXECUTE)
    client.register_nodes(having("n", pb.Device(id="g", taints=[taint])))
    assert "device_tainted" in str(client.schedule(task("t", devices=[pb.DeviceRequest()])))
    tolerant = pb.DeviceRequest(tolerations=[{"key": "ecc"}])
    assert client.schedule(task("t", devices=[tolerant])).placements


def test_distinct_devices_differ_in_value(client):
    ports = [pb.Device(id=f"g{i}", attributes={"port": {"int_value": i // 2}}) for i in range(4)]
    client.register_nodes(having("n", *ports))
    apart = [pb.MatchConstraint(attribute="d/port", distinct=True)]
    client.put_claims([claim(f"c{n}", {"count": n}, constraints=apart) for n in (2, 3)])
    assert not client.schedule(task("t", claims=["c3"])).placements
    [placed] = client.schedule(task("t", claims=["c2"])).placements
    assert [each.device_id for each in placed.devices] == ["g0", "g2"]


def test_a_networked_device_is_given_once_and_its_claim_is_used_from_any_node_in_reach():
    link = pb.Device(id="link", reach=NETWORKED)
    world = World([having("a", link), having("b", link), node("c")])
    world.put_claims([claim("first"), claim("second")])
    world.schedule([lone(f"on-{name}", claims=["first"], node_name=name) for name in "abc"])
    world.enqueue([lone("other", claims=["second"], node_name="b")])
    world.settle()
    assert names(world.allocations()) == ["on-a", "on-b"]
    for each in reversed(world.allocations()):
        assert "other" not in names(world.allocations())
        world.report([each])
        world.advance(60_000)
    assert names(world.allocations()) == ["other"]
    world.audit()


def test_the_holder_of_a_networked_device_is_evicted_from_another_node():
    link = pb.Device(id="link", reach=NETWORKED)
    world = World([having("a", link), having("b", link)])
    world.put_claims([claim("low"), claim("urgent")])
    world.schedule([lone("low", claims=["low"], node_name="a")])
    world.schedule([lone("urgent", priority=9, claims=["urgent"], node_name="b")], preempt=True)
    assert names(world.allocations(State.WAITING)) == ["urgent"]
    world.report(world.allocations(State.STOPPING))
    assert names(world.allocations(State.ASSIGNED)) == ["urgent"]
    world.audit()


def test_a_claim_keeps_to_its_limits(client):
    client.register_nodes(having("n", *(pb.Device(id=f"g{index}") for index in range(3))))
    client.put_claims([claim("all", {"all": True}, max_devices=2), claim("pair", max_users=2)])
    assert "claim_too_large" in str(client.schedule(task("t", claims=["all"])))
    reply = client.schedule([task(f"t{index}", claims=["pair"]) for index in range(3)])
    assert len(reply.placements) == 2
    assert "claim_full" in str(reply)


def test_work_reported_on_another_node_than_its_claim_is_flagged(client):
    client.register_nodes([having(name, pb.Device(id="g")) for name in "ab"])
    client.put_claims(claim("c", node="a", devices=[{"driver": "d", "device_id": "g"}]))
    for name in "ab":
        client.report_allocations(
            report(name, "running", assignment=assignment(task(name, claims=["c"]), name))
        )
    assert [each.usage.misplaced_allocation_ids for each in client.list_nodes()] == [[], ["b"]]


def test_a_claim_that_is_reported_back_still_waits_for_its_victim():
    world = World([having("n", pb.Device(id="g"))])
    world.put_claims([claim("c")])
    [victim] = world.schedule(lone("victim", devices=[pb.DeviceRequest()])).placed
    world.schedule(lone("urgent", priority=9, claims=["c"]), preempt=True)
    world.put_claims([claim("c", node="n", devices=[pb.DeviceGrant(driver="d", device_id="g")])])
    assert not world.schedule(lone("second", claims=["c"])).placed
    assert names(world.allocations(State.WAITING)) == ["urgent"]
    world.report([victim])
    assert names(world.allocations(State.ASSIGNED)) == ["urgent"]
    world.audit()
