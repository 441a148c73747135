"""Facts that come late, out of order, or at odds with what the service had decided."""

import pytest

from schedsvc.core.controllers.heartbeats import Heartbeats
from schedsvc.model.node import Node
from schedsvc.v1.device_pb2 import Claim, DeviceRequest
from schedsvc.v1.task_pb2 import HostPort
from schedsvc_client import GPU, assignment, group, node, place, report, task, workload
from tests.core.support import ASSIGNED, RUNNING, feasible, run, states
from tests.support.loop import wait_until
from tests.support.world import CoreWorld

CLAIM = Claim(name="c", requests=[DeviceRequest(driver=GPU)])


def running(identifier, node_name, devices=(), **spec):
    return report(identifier, "running", assignment(task("t", **spec), node_name, devices=devices))


@pytest.fixture
def claimant(client):
    client.register_nodes(node(name, gpus=1) for name in "ab")
    client.put_claims(CLAIM)
    return run(client, task("t", claims=["c"]))


def test_a_claim_follows_its_only_user_to_the_node_where_it_really_runs(client, claimant):
    client.report_allocations(running(claimant, "b", claims=["c"]))
    assert feasible(client, task(gpus=1)) == ["a"]


def test_a_claim_is_freed_when_its_only_user_turns_out_not_to_use_it(client, claimant):
    client.report_allocations(running(claimant, "a"))
    assert feasible(client, task(gpus=1)) == ["a", "b"]


def test_a_claim_follows_its_only_user_to_another_device(client):
    client.register_nodes(node("n", gpus=2))
    client.put_claims(CLAIM)
    placed = run(client, task("t", claims=["c"]))
    moved = running(placed, "n", "gpu-1", claims=["c"])
    revision = client.report_allocations(moved).revision.number
    client.report_allocations(moved)
    assert client.get_allocation(placed.allocation_id).update_revision == revision
    assert run(client, task("u", gpus=1)).devices[0].device_id == "gpu-0"


def test_a_claim_that_is_put_after_its_user_was_reported_takes_its_devices(client):
    client.register_nodes(node("n", gpus=1))
    client.report_allocations(running("t", "n", claims=["c"]))
    client.put_claims(CLAIM)
    assert feasible(client, task(gpus=1)) == []
    client.report_allocations(report("t", "exited"))
    assert feasible(client, task(gpus=1)) == ["n"]


def test_the_claim_of_reported_work_goes_with_a_last_user_that_never_ran(client):
    client.register_nodes(node("n", gpus=1))
    client.put_claims(CLAIM)
    client.report_allocations(running("t", "n", claims=["c"]))
    (sharer,) = client.schedule(task("sharer", claims=["c"])).placements
    client.report_allocations([report("t", "exited"), report(sharer, "declined")])
    assert feasible(client, task(gpus=1)) == ["n"]


def cards(client):
    return {each.id: [g.device_id for g in each.devices] for each in client.list_allocations()}


def test_a_guessed_device_gives_way_to_work_that_names_it(server, client):
    client.register_nodes(node("n", gpus=2))
    client.report_allocations(running("vague", "n", gpus=1))
    server.restart()
    client.report_allocations(running("exact", "n", "gpu-0", gpus=1))
    assert cards(client) == {"exact": ["gpu-0"], "vague": ["gpu-1"]}
    assert feasible(client, task(gpus=1)) == []


def test_work_moves_off_an_anonymous_device_that_is_gone(server, client):
    def counted(gpus):
        built = node("n", gpus=gpus)
        built.device_lists[0].anonymous = True
        return built

    client.register_nodes(counted(4))
    placed = [run(client, task(f"t{n}", gpus=1)) for n in range(4)]
    client.register_nodes(counted(2))
    server.restart()
    client.report_allocations(report(each, "exited") for each in placed[:2])
    assert sorted(cards(client).values()) == [["gpu-0"], ["gpu-1"]]
    assert feasible(client, task(gpus=1)) == []
    client.report_allocations(report(placed[2], "exited"))
    assert feasible(client, task(gpus=1)) == ["n"]


@pytest.fixture(params=["claim first", "work first"])
def guessed_claim(request, server, client):
    client.register_nodes(node("n", gpus=2))
    if request.param == "claim first":
        client.put_claims(CLAIM)
    client.report_allocations(running("vague", "n", claims=["c"]))
    client.put_claims(CLAIM)
    server.restart()


def test_a_claims_guessed_device_gives_way_to_work_that_names_it(client, guessed_claim):
    client.schedule(task("sharer", claims=["c"]))
    client.report_allocations(running("exact", "n", "gpu-0", gpus=1))
    assert feasible(client, task(gpus=1)) == []
    assert [each for each in cards(client).values() if "gpu-0" in each] == [["gpu-0"]]


def test_any_user_of_a_claim_can_correct_its_guessed_device(client, guessed_claim):
    client.report_allocations(running("exact", "n", "gpu-1", claims=["c"]))
    assert run(client, task("u", gpus=1)).devices[0].device_id == "gpu-0"
    assert "gpu-0" not in cards(client)["vague"]


def test_a_claims_device_stays_once_a_user_has_confirmed_the_guess(client, guessed_claim):
    client.report_allocations(running("exact", "n", "gpu-0", claims=["c"]))
    client.report_allocations(running("other", "n", "gpu-0", gpus=1))
    assert cards(client)["exact"] == ["gpu-0"]


def test_a_claim_used_before_its_nodes_devices_came_takes_one_of_them(client):
    client.register_nodes(node("n"))
    client.put_claims(CLAIM)
    client.report_allocations(running("early", "n", claims=["c"]))
    client.register_nodes(node("n", gpus=2))
    assert run(client, task("u", gpus=1)).devices[0].device_id == "gpu-1"


def test_work_reported_before_its_nodes_devices_takes_one_when_they_come(client):
    client.register_nodes(node("n"))
    client.report_allocations(running("early", "n", gpus=1))
    client.register_nodes(node("n", gpus=2))
    assert run(client, task("u", gpus=1)).devices[0].device_id == "gpu-1"


def test_work_reported_before_the_exit_of_its_forerunner_takes_the_device_over(client):
    client.register_nodes(node("n", gpus=1))
    old = run(client, task("old", gpus=1))
    client.report_allocations(running("new", "n", gpus=1))
    client.report_allocations(report(old, "exited"))
    assert cards(client) == {"new": ["gpu-0"]}


def test_devices_that_were_assigned_or_named_are_never_moved(client):
    client.register_nodes(node("n", gpus=2))
    placed = run(client, task("t", gpus=1))
    client.report_allocations([running(placed, "n", gpus=1), running("x", "n", "gpu-0", gpus=1)])
    assert list(cards(client).values()) == [["gpu-0"], ["gpu-0"]]


def test_a_sync_does_not_bring_back_work_whose_exit_was_reported(client):
    truth = {"nodes": [node("n")], "allocations": [running("t", "n")]}
    client.sync(**truth)
    client.report_allocations(report("t", "exited"))
    (difference,) = client.sync(**truth).differences
    assert (list(difference.superseded), states(client)) == (["t"], {})


def test_declined_work_that_started_all_the_same_is_recorded(client):
    client.register_nodes(node("n", gpus=1))
    (placed,) = client.schedule(task("t", gpus=1)).placements
    client.report_allocations([report(placed, "declined"), running(placed, "n", gpus=1)])
    assert (states(client), feasible(client, task(gpus=1))) == ({"t": RUNNING}, [])


def test_an_enqueued_task_whose_reservation_lapses_waits_again(client):
    client.register_nodes(node("n", cpu=1))
    client.enqueue(workload("w", task("t", cpu=2)))
    assert client.submit_plan(group(place(task("t", cpu=1), "n"), reserve_ms=1)).placements
    wait_until(lambda: states(client) == {"t": ASSIGNED})


def test_a_retry_that_spells_out_defaults_is_the_same_request(server, client):
    client.register_nodes(node("n"))
    terse = place(task("t", host_ports=[HostPort(port=80)]), "n")
    spelt = place(task("t", host_ports=[HostPort(port=80, ip="0.0.0.0")]), "n")
    spelt.place.terms.queue = "default"
    first = client.submit_plan(terse, request_id="plan")
    assert client.submit_plan(spelt, request_id="plan") == first
    machine = node("m", gpus=1)
    first = client.register_nodes(machine, request_id="node")
    machine.device_lists[0].devices[0].compute_milli = 1000
    assert client.register_nodes(machine, request_id="node") == first


def test_a_heartbeat_that_crosses_the_end_of_a_nodes_heartbeats_does_not_silence_it():
    world = CoreWorld()
    world.write(lambda draft: draft.put(Node("n")))
    world.controller(Heartbeats).heard_from(Node("n", heartbeat_timeout_ms=1), world.now_ms)
    world.advance(1000)
    assert not world.cluster.node_records["n"].unreachable
