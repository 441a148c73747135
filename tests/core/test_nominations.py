"""A WAITING group is promoted when it can be, and withdrawn when it never will be."""

import pytest

from schedsvc.v1.allocation_pb2 import ALLOCATION_STATE_ENDED
from schedsvc.v1.common_pb2 import Selector
from schedsvc.v1.device_pb2 import Claim, DeviceGrant, DeviceRequest
from schedsvc.v1.task_pb2 import AffinityTerm, SpreadConstraint
from schedsvc_client import GPU, evict, group, node, place, report, stop, task
from tests.core.support import ASSIGNED, RUNNING, STOPPING, WAITING, feasible, run, states


def app(name):
    return AffinityTerm(topology_key="zone", selector=Selector(labels={"app": name}))


def register(client, **zones):
    client.register_nodes(node(name, cpu=1, labels={"zone": zone}) for name, zone in zones.items())


def occupy(client, name):
    return run(client, task(f"victim-{name}", cpu=1, node_name=name))


def wait(client, *operations):
    reply = client.submit_plan(group(*operations, may_wait=True))
    assert {each.state for each in reply.placements} == {WAITING}, reply.rejected


def test_a_refusal_by_work_that_has_not_started_withdraws_any_promise_of_its_room(client):
    register(client, n="z")
    (victim,) = client.schedule(task("victim", cpu=1)).placements
    client.submit_plan(evict(victim))
    wait(client, place(task("heir", cpu=1), "n"))
    client.report_allocations(report(victim, "eviction_refused"))
    assert states(client) == {"victim": ASSIGNED}


def test_a_refusal_on_another_node_withdraws_a_promise_that_it_repels(client):
    register(client, a="z", b="z", c="y")
    client.submit_plan(stop(occupy(client, "c")))
    victim = run(client, task("victim", labels={"app": "x"}, node_name="a"))
    client.submit_plan(evict(victim))
    wait(client, place(task("heir", anti_affinity=[app("x")]), "b"))
    client.report_allocations(report(victim, "eviction_refused"))
    assert states(client) == {"victim": RUNNING, "victim-c": STOPPING}


def test_a_promise_is_kept_when_its_obstacle_is_relabelled_out_of_the_way(client):
    register(client, a="z", b="z")
    victim = run(client, task("victim", labels={"app": "x"}, node_name="a"))
    wait(client, evict(victim), place(task("heir", anti_affinity=[app("x")]), "b"))
    register(client, a="y")
    assert states(client)["heir"] == ASSIGNED


def test_a_promise_of_a_device_that_a_reported_claim_keeps_is_withdrawn(client):
    client.register_nodes([node("n", gpus=1), node("c", cpu=1)])
    client.submit_plan(stop(occupy(client, "c")))
    held = [DeviceGrant(driver=GPU, device_id="gpu-0")]
    client.put_claims(Claim(name="c", requests=[DeviceRequest(driver=GPU)], node="n", devices=held))
    (victim,) = client.schedule(task("victim", claims=["c"])).placements
    wait(client, evict(victim), place(task("heir", gpus=1), "n"))
    client.report_allocations(report(victim, "exited"))
    assert states(client) == {"victim-c": STOPPING}


def test_waiting_tasks_that_are_drawn_to_their_own_kind_do_not_wait_for_each_other(client):
    register(client, a="z", b="z", far="y")
    drawn = {"labels": {"app": "x"}, "affinity": [app("x")]}
    victims = [occupy(client, name) for name in "ab"]
    for name, victim in zip("ab", victims, strict=True):
        wait(client, evict(victim), place(task(name, cpu=1, **drawn), name))
    assert feasible(client, task(**drawn)) == ["a", "b"]
    client.report_allocations(report(victims[0], "exited"))
    assert states(client) == {"a": ASSIGNED, "b": WAITING, "victim-b": STOPPING}
    client.report_allocations(report(victims[1], "exited"))
    assert states(client) == {"a": ASSIGNED, "b": ASSIGNED}


@pytest.fixture
def anchor(client):
    """An older promise, for "fan", that rests on this running task, and the victims of both."""
    register(client, a="z", b="z")
    anchor = run(client, task("anchor", labels={"app": "x"}))
    victims = [occupy(client, name) for name in "ab"]
    fan = task("fan", cpu=1, labels={"app": "fan"}, affinity=[app("x")])
    wait(client, evict(victims[0]), place(fan, "a"))
    return anchor, *victims


def test_a_promotion_promotes_the_older_promise_that_was_drawn_to_it(client, anchor):
    wait(client, evict(anchor[2]), place(task("star", cpu=1, labels={"app": "x"}), "b"))
    client.report_allocations([report(each, "exited") for each in anchor])
    assert states(client) == {"fan": ASSIGNED, "star": ASSIGNED}


def test_promises_that_wait_only_for_each_other_are_withdrawn(client, anchor):
    star = task("star", cpu=1, labels={"app": "x"}, affinity=[app("fan")])
    wait(client, evict(anchor[2]), place(star, "b"))
    client.report_allocations([report(each, "exited") for each in anchor])
    assert states(client) == {}


def test_a_spread_gang_keeps_its_promise_when_later_work_has_counted_on_it(client):
    register(client, a="z", b="y")
    even = SpreadConstraint(topology_key="zone", max_skew=1, selector=app("x").selector)
    spread = {"labels": {"app": "x"}, "spread": [even]}
    victims = [occupy(client, name) for name in "ab"]
    wait(client, *map(evict, victims), *(place(task(n, cpu=1, **spread), n) for n in "ab"))
    assert client.submit_plan(place(task("late", **spread), "a")).placements
    client.report_allocations([report(each, "exited") for each in victims])
    assert states(client) == {"a": ASSIGNED, "b": ASSIGNED, "late": ASSIGNED}


def test_a_gang_is_not_promoted_without_a_member_that_is_reported_stopping(client):
    register(client, a="z", b="z")
    victims = [occupy(client, name) for name in "ab"]
    plan = group(*map(evict, victims), *(place(task(n, cpu=1), n) for n in "ab"))
    client.report_allocations(report(client.submit_plan(plan).placements[0], "stopping"))
    assert "b" not in states(client)


def test_the_older_promise_gets_the_room_that_comes_first(client):
    client.register_nodes(node("n", cpu=2))
    victims = [run(client, task(f"victim-{index}", cpu=1)) for index in range(2)]
    padding = [place(task(f"pad-{index}"), "n") for index in range(100)]
    client.submit_plan([*padding, group(evict(victims[0]), place(task("old", cpu=1), "n"))])
    wait(client, evict(victims[1]), place(task("young", cpu=1), "n"))
    client.report_allocations(report(victims[1], "exited"))
    assert (states(client)["old"], states(client)["young"]) == (ASSIGNED, WAITING)


def test_a_reply_says_what_its_own_commit_made_of_a_promise(client):
    client.register_nodes(node("n", cpu=2))
    victim = run(client, task("victim", cpu=1))
    (spare,) = client.submit_plan(group(place(task("s", cpu=1), "n"), reserve_ms=60_000)).placements
    reply = client.submit_plan([group(evict(victim), place(task("heir", cpu=1), "n")), stop(spare)])
    assert reply.placements[0].state == states(client)["heir"] == ASSIGNED


def test_a_reply_says_that_its_own_commit_withdrew_a_promise(client):
    register(client, a="z", b="z")
    victim = run(client, task("victim", labels={"app": "x"}, node_name="a"))
    anchor = run(client, task("anchor", labels={"app": "y"}))
    heir = task("heir", anti_affinity=[app("x")], affinity=[app("y")])
    reply = client.submit_plan([group(evict(victim), place(heir, "b")), stop(anchor)])
    assert reply.placements[0].state == ALLOCATION_STATE_ENDED
    assert "heir" not in states(client)


def test_a_refused_move_stops_the_replacement_that_has_not_started(client):
    register(client, a="z", b="z")
    old = run(client, task("t", cpu=1))
    client.submit_plan(group(evict(old), place(task("t", cpu=1), "b")))
    client.report_allocations(report(old, "eviction_refused"))
    by_node = {each.node: each.state for each in client.list_allocations()}
    assert (by_node, list(client.audit().flags)) == ({"a": RUNNING, "b": STOPPING}, [])
