"""Preempt, reclaim and consolidate, through a real server."""

import pytest

from schedsvc.v1.common_pb2 import Selector
from schedsvc.v1.device_pb2 import Claim, DeviceRequest
from schedsvc.v1.task_pb2 import AffinityTerm, HostPort
from schedsvc_client import GPU, node, queue, report, stop, task, workload
from tests.planning.support import evicted, gang, lone, several, where


def victims(client, **spec):
    return evicted(client.simulate(lone("urgent", priority=9, **spec), preempt=True))


def test_a_beneficiary_waits_for_its_victims_and_starts_when_the_last_has_gone(site, client):
    client.register_nodes(node("n", gpus=2))
    site.run(several("low", 2, gpus=1))
    site.enqueue(lone("urgent", priority=1, gpus=2))
    assert (site.names("stopping"), site.names("waiting")) == (["low0", "low1"], ["urgent"])
    assert len({each.update_revision for each in site.allocations()}) == 1
    assert site.allocations()[0].message == "preempted for urgent"
    site.report("exited", "low0")
    assert client.schedule(lone("thief", gpus=1)).unplaced
    site.report("exited", "low1")
    assert site.names("assigned") == ["urgent"]


def test_the_lowest_priorities_go_first_however_many_they_are(site, client):
    client.register_nodes(node(name, cpu=4) for name in "abc")
    site.run(lone("one", priority=2, cpu=4, node_name="a"))
    site.run(several("four", 4, priority=0, cpu=1, node_name="b"))
    site.run(several("two", 2, priority=1, cpu=2, node_name="c"))
    assert victims(client, cpu=4) == ["four0", "four1", "four2", "four3"]
    site.report("exited", "four0")
    site.run(lone("four0", priority=1, cpu=1))
    assert victims(client, cpu=4) == ["four0", "four1", "four2", "four3"]
    site.report("exited", "four1")
    site.run(lone("four1", priority=2, cpu=1))
    assert victims(client, cpu=4) == ["two0", "two1"]


def test_an_elastic_workload_loses_one_task_and_a_gang_goes_whole(site, client):
    client.register_nodes(node("n", cpu=11))
    site.run(gang("elastic", 11, {"cpu": 1}, min_tasks=1))
    assert len(victims(client, cpu=1)) == 1
    site.report("exited", *site.names())
    site.run(gang("g", 11, {"cpu": 1}, min_tasks=9))
    assert [len(victims(client, cpu=cpu)) for cpu in (2, 3)] == [2, 11]


def test_room_that_is_being_released_is_waited_for_and_nobody_else_is_evicted(site, client):
    client.register_nodes(node("n", gpus=4))
    placed = site.run(several("low", 4, gpus=1))
    client.submit_plan([stop(placed[0]), stop(placed[1])])
    site.enqueue(lone("urgent", priority=1, gpus=2))
    assert (site.names("stopping"), site.names("waiting")) == (["low0", "low1"], ["urgent"])
    site.enqueue(lone("second", priority=1, gpus=1))
    assert len(site.names("stopping")) == 3


def test_shares_are_taken_from_the_one_card_where_the_least_must_go(site, client):
    client.register_nodes(node("n", gpus=8, gpu_memory="80Gi"))
    site.run([lone("a", gpus=0.4), lone("b", gpus=0.4), lone("c", gpus=0.2)])
    site.run(several("small", 70, gpus=0.1))
    assert victims(client, gpus=0.8) == ["a", "b"]
    assert [name[:5] for name in victims(client, gpus=0.7)] == ["small"] * 7
    assert victims(client, gpus=1) == ["a", "b", "c"]
    assert len(victims(client, gpus=3)) == 23


def test_a_claim_is_freed_only_with_all_its_users(site, client):
    client.register_nodes(node("n", gpus=2))
    requests = [DeviceRequest(name="r", driver=GPU, count=1)]
    client.put_claims(Claim(name=name, requests=requests) for name in ("two", "three", "new"))
    site.run([*several("x", 3, claims=["three"]), *several("y", 2, claims=["two"])])
    site.enqueue(lone("urgent", priority=1, claims=["new"]))
    assert site.names("stopping") == ["y0", "y1"]
    site.finish_stopping()
    assert site.names("assigned") == ["urgent"]


def test_ports_and_anti_affinity_across_a_zone_name_their_victims(site, client):
    client.register_nodes(node(name, cpu=4, labels={"zone": "z"}) for name in "ab")

    def away_from(app):
        return [AffinityTerm(topology_key="zone", selector=Selector(labels={"app": app}))]

    site.run(lone("port", host_ports=[HostPort(port=80)], node_name="a"))
    site.run(lone("db", labels={"app": "db"}, node_name="b"))
    site.run(lone("shy", anti_affinity=away_from("web"), node_name="b"))
    assert victims(client, node_name="a", host_ports=[HostPort(port=80)]) == ["port"]
    assert victims(client, node_name="a", anti_affinity=away_from("db")) == ["db"]
    assert victims(client, node_name="a", labels={"app": "web"}) == ["shy"]


def test_a_task_over_its_queues_limit_preempts_within_the_queue_on_any_node(site, client):
    client.put_queues(queue("q", limit={"cpu": 2}))
    client.register_nodes(node(name, cpu=8) for name in "ab")
    site.run(lone("low", "q", cpu=2, node_name="a"))
    site.enqueue(lone("urgent", "q", priority=1, cpu=2, node_name="b"))
    assert (site.names("stopping"), site.names("assigned")) == (["low"], ["urgent"])


def test_one_large_victim_is_preferred_to_one_for_each_member(site, client):
    client.register_nodes(node(f"n{index:02}", gpus=8) for index in range(10))
    site.run([*several("small", 40, gpus=1), *several("large", 5, gpus=8)])
    reply = client.simulate(gang("g", 25, {"gpus": 1}, priority=1), preempt=True)
    assert len(reply.evictions) == 4


@pytest.mark.parametrize(
    ("resident", "claimant", "finding"),
    [
        ({"priority": 1}, {}, "no_victims"),
        ({"non_preemptible": True}, {}, "no_victims"),
        ({}, {"never_preempts": True}, ""),
    ],
)
def test_work_that_may_not_be_evicted_is_not(site, client, resident, claimant, finding):
    client.register_nodes(node("n", cpu=1))
    site.run(workload("old", task("old", cpu=1), **resident))
    site.enqueue(lone("new", priority=1, terms=claimant, cpu=1))
    assert (site.names("running"), site.finding("new")) == (["old"], finding)


def test_a_minimum_runtime_protects_work_until_it_is_up(site, client):
    client.put_queues([queue("top", min_runtime_ms=60_000), queue("q", parent="top")])
    client.register_nodes(node("n", cpu=1))
    site.run(lone("low", "q", cpu=1))
    site.enqueue(lone("urgent", "q", priority=1, cpu=1))
    site.advance(59)
    assert site.finding("urgent") == "victims_protected"
    site.advance(1)
    assert site.names("stopping") == ["low"]


def test_after_a_refused_eviction_another_victim_is_chosen(site, client):
    client.register_nodes(node("n", cpu=2))
    site.run([lone("lowest", priority=-1, cpu=1), lone("low", cpu=1)])
    site.enqueue(lone("urgent", priority=1, cpu=1))
    site.report("eviction_refused", "lowest")
    assert (site.names("stopping"), site.names("waiting")) == (["low"], ["urgent"])


def test_more_urgent_work_takes_over_a_promise_and_evicts_nobody_more(site, client):
    client.register_nodes(node("n", cpu=1))
    site.run(lone("low", cpu=1))
    site.enqueue(lone("urgent", priority=1, cpu=1))
    site.enqueue(lone("more-urgent", priority=2, cpu=1))
    site.finish_stopping()
    assert site.names() == ["more-urgent"]
    assert site.reason("urgent") == "0/1 nodes fit: 1 insufficient cpu"


def test_tasks_that_wait_to_be_near_each_other_both_start(site, client):
    client.register_nodes(node("n", cpu=2, labels={"zone": "z"}))
    site.run(several("low", 2, cpu=1))
    near = [AffinityTerm(topology_key="zone", selector=Selector(labels={"app": "web"}))]
    site.enqueue(several("web", 2, priority=1, cpu=1, labels={"app": "web"}, affinity=near))
    assert site.names("waiting") == ["web0", "web1"]
    site.finish_stopping()
    assert site.names("assigned") == ["web0", "web1"]


def test_a_spent_budget_is_its_own_answer(start_site):
    site = start_site(search_units=3)
    client = site.client
    client.register_nodes(node("n", cpu=30))
    site.run([lone(f"low{index}", cpu=1) for index in range(30)])
    (unplaced,) = client.schedule(lone("urgent", priority=1, cpu=20), preempt=True).unplaced
    assert unplaced.preemption.code == "search_budget_spent"
    assert unplaced.reason.message == "0/1 nodes fit: 1 insufficient cpu"


def test_a_claim_that_fits_no_node_starts_no_search(site, client):
    client.register_nodes(node("n", gpus=2))
    client.put_claims(Claim(name="c", requests=[DeviceRequest(name="r", driver=GPU, count=3)]))
    site.run(several("low", 2, gpus=1))
    site.enqueue(lone("urgent", priority=1, claims=["c"]))
    assert site.reason("urgent") == f"0/1 nodes fit: 1 insufficient {GPU}"
    assert site.finding("urgent") == ""


def test_a_queue_reclaims_its_share_whatever_the_priorities_and_no_more(site, client):
    client.put_queues([queue("a", quota={GPU: 2}), queue("b", quota={GPU: 4})])
    client.register_nodes(node("n", gpus=6))
    site.run(several("a", 6, queue="a", priority=100, gpus=1))
    site.enqueue(several("b", 6, queue="b", gpus=1))
    assert len(site.finish_stopping()) == 4
    assert site.names("assigned") == ["b0", "b1", "b2", "b3"]
    assert site.finding("b4") == "over_fair_share"


def test_queues_are_compared_where_their_paths_part(site, client):
    client.put_queues(
        [queue("left"), queue("right"), queue("x", parent="left"), queue("y", parent="left")]
    )
    client.register_nodes(node("n", gpus=8))
    site.run([*several("x", 4, queue="x", gpus=1), *several("r", 4, queue="right", gpus=1)])
    site.enqueue(several("y", 4, queue="y", gpus=1))
    assert [name[0] for name in site.names("stopping")] == ["x", "x"]


def test_a_quota_is_honoured_when_only_some_nodes_will_do(site, client):
    client.put_queues([queue("a"), queue("b", quota={GPU: 1})])
    client.register_nodes([node("new", gpus=1, gpu_model="H"), node("old", gpus=1, gpu_model="V")])
    site.run(lone("a", "a", gpus=1, gpu_models="H"))
    site.enqueue(lone("b", "b", gpus=1, gpu_models="H"))
    site.finish_stopping()
    site.enqueue(lone("a", "a", gpus=1, gpu_models="H"))
    assert site.names() == site.names("assigned") == ["b"]


def test_a_victim_that_resubmits_does_not_start_a_loop(site, client):
    client.put_queues([queue("a", quota={GPU: 3}), queue("b", quota={GPU: 3}), queue("c")])
    client.register_nodes(node("n", gpus=6))
    site.enqueue([*several("a", 5, queue="a", gpus=1), lone("c", "c", gpus=1)])
    site.enqueue(lone("one-more", "a", gpus=1))
    evictions = 0
    for _ in range(5):
        for victim in site.finish_stopping():
            evictions += 1
            site.enqueue(lone(victim.task.name, victim.terms.queue, gpus=1))
        site.advance(30)
    assert evictions <= 1


@pytest.mark.parametrize("weight", [0, 10_000_000])
def test_nobody_is_evicted_on_a_tie(site, client, weight):
    client.put_queues([queue(name, weight=weight) for name in "ab"])
    client.register_nodes(node("n", gpus=7))
    site.run([*several("a", 4, queue="a", gpus=1), *several("b", 3, queue="b", gpus=1)])
    site.enqueue(
        [*several("more-a", 3, queue="a", gpus=1), *several("more-b", 3, queue="b", gpus=1)]
    )
    assert len(site.names()) == len(site.names("running")) == 7


@pytest.mark.parametrize("movable", [False, True])
def test_work_is_moved_only_if_its_queue_allows_it(site, client, movable):
    client.put_queues(queue("default", movable=movable))
    client.register_nodes(node(name, gpus=2) for name in "ab")
    site.run([lone(name, gpus=1, node_policy="spread") for name in "xy"])
    reply = client.schedule(lone("big", gpus=2), preempt=True)
    assert (evicted(reply), where(reply)) == (
        (["x"], {"big": "a", "x": "b"}) if movable else ([], {})
    )
    client.report_allocations(report(each.allocation_id, "exited") for each in reply.evictions)
    assert site.names("assigned") == (["big", "x"] if movable else [])


def test_work_is_not_moved_unless_it_can_be_placed_again(site, client):
    client.put_queues(queue("default", movable=True))
    client.register_nodes(node(name, gpus=2) for name in "ab")
    site.run([lone(name, gpus=1, node_name=name) for name in "ab"])
    site.enqueue(lone("big", gpus=2))
    assert (site.names("running"), site.finding("big")) == (["a", "b"], "not_enough_victims")
