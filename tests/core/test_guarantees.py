"""Guarantees 1, 2, 3 and 5. The fourth is about the queue, and is tested with it."""

import asyncio

import pytest

from schedsvc.v1.device_pb2 import Claim, DeviceRequest
from schedsvc.v1.task_pb2 import NodeTerm
from schedsvc_client import GPU, assignment, evict, group, node, place, report, stop, task, workload
from tests.core.support import WAITING, codes, feasible, install, run


def test_every_record_is_deeply_immutable(server, client):
    client.register_nodes(node("n", cpu=4, gpus=2, labels={"zone": "a"}))
    client.put_claims(Claim(name="c", requests=[DeviceRequest(driver=GPU)]))
    run(client, task("t", cpu=1, gpus=0.5, labels={"app": "x"}, claims=["c"]))
    records = server.call(lambda: list(server.engine.durable.records()))
    assert {"Node", "Claim", "Allocation", "Receipt"} <= {type(each).__name__ for each in records}
    for record in records:
        hash(record)  # Fails if a list, a dict or a protobuf message is anywhere inside.
        with pytest.raises(AttributeError):
            record.revision = 0


def test_one_prefilter_serves_every_filter_in_every_form(client):
    names = [f"n{index:02}" for index in range(40)]
    client.register_nodes(node(name, cpu=1 + index % 2) for index, name in enumerate(names))
    with client.cycle(task(cpu=2)) as cycle:
        for _ in range(2):
            one_by_one = [name for name in names if cycle.filter([name]).feasible]
            streamed = [name for reply in cycle.stream_filter(names) for name in reply.feasible]
            assert one_by_one == streamed == names[1::2]
            assert cycle.filter().feasible == cycle.filter(names).feasible == names[1::2]


def test_the_node_sets_of_plugins_intersect(tmp_path, monkeypatch, start_server):
    source = """
        from schedsvc.plugins import Check, Rejection

        class Only(Check):
            def __init__(self, shape, horizon):
                self.names = frozenset(["b", "c", "d"])

            def candidates(self, cluster):
                return self.names

            def reject(self, cluster, node):
                return None if node.name in self.names else Rejection("only", "only", "not listed")
    """
    install(tmp_path, monkeypatch, "only", source, {"schedsvc.plugins": {"only": "only:Only"}})
    client = start_server().client()
    client.register_nodes(node(name) for name in "abcd")

    def candidates(**spec):
        with client.cycle(task(**spec)) as cycle:
            return cycle.candidates

    assert candidates() == ["b", "c", "d"]
    assert candidates(node_affinity=[NodeTerm(names=["a", "b", "c"])]) == ["b", "c"]
    assert candidates(node_affinity=[NodeTerm(names=["b", "c"])], node_name="c") == ["c"]
    assert candidates(node_affinity=[NodeTerm(names=["b"])], node_name="c") == []


def test_a_trial_that_fails_leaves_claims_devices_and_names_as_they_were(client):
    client.register_nodes(node("n", cpu=4, gpus=2))
    client.put_claims(Claim(name=name, requests=[DeviceRequest(driver=GPU)]) for name in "ab")
    holder = run(client, task("holder", claims=["a"]))

    def everything():
        return client.list_nodes(), client.list_allocations(), client.list_claims()

    before = everything()
    doomed = group(
        evict(holder),
        place(task("heir", claims=["b"], gpus=1), "n"),
        place(task("too-big", cpu=5), "n"),
    )
    assert codes(client.submit_plan(doomed)) == ["insufficient_resource"]
    gang = workload("gang", [task("heir", claims=["b"]), task("second", gpus=1)])
    assert len(client.schedule(gang).unplaced) == 2
    assert everything() == before
    assert run(client, task("heir", claims=["b"])).devices[0] != holder.devices[0]


def test_a_name_has_one_regular_holder_and_one_canary(client):
    client.register_nodes([node("a"), node("b")])
    regular, canary = task("web[0]"), task("web[0]", canary=True)
    plan = [place(regular, "a"), place(regular, "b"), place(canary, "a"), place(canary, "b")]
    reply = client.submit_plan(plan)
    assert [each.group_index for each in reply.rejected] == [1, 3]
    assert codes(reply) == ["name_taken", "name_taken"]
    assert client.schedule(regular).unplaced[0].reason.cause.code == "name_taken"
    assert not client.schedule(task("web[0]", namespace="other")).unplaced


def test_one_group_cannot_hold_a_name_twice(client):
    client.register_nodes([node("a"), node("b")])
    reply = client.submit_plan(group(place(task("t"), "a"), place(task("t"), "b")))
    assert (codes(reply), reply.rejected[0].operation_index) == (["name_taken"], 1)
    assert client.list_allocations() == []


def test_a_stopping_holder_gives_its_name_up_and_a_waiting_one_holds_it(client):
    client.register_nodes([node("a", cpu=1), node("b", cpu=1)])
    old = run(client, task("t", cpu=1))
    reply = client.submit_plan(group(stop(old), place(task("t", cpu=1), "a")))
    assert reply.placements[0].state == WAITING
    assert codes(client.submit_plan(place(task("t", cpu=1), "b"))) == ["name_taken"]


def test_a_reported_duplicate_is_recorded_and_flagged(client):
    client.register_nodes([node("a"), node("b")])
    run(client, task("t"))
    client.report_allocations(report("twin", "running", assignment(task("t"), "b")))
    assert [each.duplicate_name for each in client.list_allocations()] == [True, True]
    assert client.audit().flags == ["the name default/t has more than one holder"]


@pytest.mark.parametrize(("gpus", "winners"), [(1, 3), (0.4, 6)])
async def test_fifty_racing_clients_never_overbook_a_gpu(server, client, gpus, winners):
    client.register_nodes([node("a", gpus=2), node("b", gpus=1)])
    everyone_has_filtered = asyncio.Barrier(50)

    async def race(number):
        wanted = task(f"t{number}", gpus=gpus)
        async with server.async_client() as racer, racer.cycle(wanted) as cycle:
            fit = await cycle.best()
            await everyone_has_filtered.wait()
            while fit:
                if number % 5 == 0:
                    return (await racer.schedule(wanted)).placements
                named = fit.devices if number % 2 else ()
                reply = await racer.submit_plan(place(wanted, fit.node, devices=named))
                if reply.placements:
                    return reply.placements
                assert reply.rejected[0].retry_could_help
                fit = await cycle.best()
        return []

    won = [each for result in await asyncio.gather(*map(race, range(50))) for each in result]
    cards = [(each.node, each.devices[0].device_id) for each in won]
    assert len(cards) == len(client.list_allocations()) == winners
    assert {cards.count(card) for card in cards} == {winners // 3}
    assert feasible(client, task(gpus=gpus)) == []
