"""Gangs and their topology, through a real server."""

import itertools

from schedsvc.v1.common_pb2 import Selector
from schedsvc.v1.task_pb2 import AffinityTerm
from schedsvc_client import GPU, assignment, node, report, task, workload
from tests.planning.support import World, evicted, gang, lone, where


def racks(client, **sizes):
    """Nodes of one core, named for their rack. A rack's first letter is its zone."""
    client.register_nodes(
        node(f"{rack}-{index}", cpu=1, labels={"zone": rack[0], "rack": rack[1]})
        for rack, size in sizes.items()
        for index in range(size)
    )


def racks_used(reply):
    return {each.node[:2] for each in reply.placements}


def test_of_two_gangs_that_each_need_every_node_one_gets_everything(site, client):
    client.register_nodes(node(f"n{index}", gpus=8) for index in range(4))
    site.enqueue([gang("a", 4, {"gpus": 8}), gang("b", 4, {"gpus": 8})])
    assert site.names() == ["a0", "a1", "a2", "a3"]
    site.report("exited", "a0", "a1", "a2")
    assert site.names() == ["a3"]
    site.report("exited", "a3")
    assert site.names() == ["b0", "b1", "b2", "b3"]


def test_a_gang_that_does_not_fit_says_how_far_it_got_and_takes_nothing(site, client):
    client.register_nodes(node("n", gpus=5))
    site.run(lone("other", gpus=1))
    reply = client.schedule(gang("g", 5, {"gpus": 1}))
    assert [each.reason.message for each in reply.unplaced] == 5 * [
        "the gang's minimum does not fit: 4 of 5 tasks found a place; "
        f"0/1 nodes fit: 1 insufficient {GPU}"
    ]
    placed = client.schedule(gang("g", 3, {"gpus": 1})).placements
    assert len({each.devices[0].device_id for each in placed}) == 3
    assert {each.terms.min_tasks for each in site.allocations()[:3]} == {3}


def test_extras_are_placed_as_room_allows(site, client):
    client.register_nodes(node("a", cpu=3))
    site.enqueue(gang("g", 5, {"cpu": 1}, min_tasks=2))
    assert client.get_workload("g").placed_count == 3
    assert site.reason("g") == "0/1 nodes fit: 1 insufficient cpu"
    site.report("exited", "g0", "g1", "g2")
    assert site.names() == ["g3", "g4"]


def test_members_that_come_one_by_one_wait_for_the_minimum_and_reported_ones_count(site, client):
    client.register_nodes(node("n", cpu=8))
    fact = assignment(task("old", cpu=1), "n", workload="g", min_tasks=3)
    client.report_allocations(report("id", "running", fact))
    site.enqueue(workload("g", task("second", cpu=1), min_tasks=3))
    assert site.reason("g") == "the gang has fewer tasks than its minimum: 2 of 3 are here"
    site.enqueue(workload("g", task("third", cpu=1), min_tasks=3))
    assert site.names() == ["old", "second", "third"]


def test_a_packing_that_best_fit_misses_is_found_in_any_order(client):
    client.register_nodes([node("a", cpu=10), node("b", cpu=10)])
    tasks = [task(f"t{index}", cpu=cpu) for index, cpu in enumerate((5, 4, 3, 3, 3, 2))]
    orders = itertools.islice(itertools.permutations(tasks), 0, None, 61)
    answers = [where(client.simulate(workload("g", order))) for order in orders]
    assert len(answers[0]) == 6
    assert all(answer == answers[0] for answer in answers)


def test_a_minimum_may_be_made_up_of_the_small_members(client):
    client.register_nodes(node("n", cpu=4))
    tasks = [task("large", cpu=4), task("a", cpu=2), task("b", cpu=2)]
    assert where(client.schedule(workload("g", tasks, min_tasks=2))).keys() == {"a", "b"}


def test_members_that_must_be_near_each_other_find_the_zone_that_holds_them_all(client):
    racks(client, a1=2, b1=3)
    near = AffinityTerm(topology_key="zone", selector=Selector(labels={"role": "leader"}))
    tasks = [task(name, cpu=1, affinity=[near]) for name in "ab"]
    reply = client.schedule(workload("g", [*tasks, task("z", cpu=1, labels={"role": "leader"})]))
    assert (len(reply.placements), racks_used(reply)) == (3, {"b1"})


def test_a_spent_budget_is_not_taken_for_a_gang_that_cannot_fit():
    tasks = [task(f"t{index}", cpu=cpu) for index, cpu in enumerate((5, 4, 3, 3, 3, 2) * 4)]
    world = World([node(f"n{index}", cpu=10) for index in range(8)], search_units=0)
    world.enqueue(workload("g", tasks))
    world.settle()
    assert world.cluster.workloads["g"].reason.code == "search_budget_spent"


def test_the_tightest_domain_wins_and_a_preferred_level_falls_back_upward(client):
    racks(client, a1=2, a2=4, b1=3, b2=2)

    def place(count, **levels):
        return client.simulate(gang("g", count, {"cpu": 1}, levels=["zone", "rack"], **levels))

    assert racks_used(place(3, required_level="rack")) == {"b1"}
    assert racks_used(place(5, preferred_level="rack")) == {"b1", "b2"}
    assert len(place(7, preferred_level="rack").placements) == 7
    assert not place(7, preferred_level="rack", required_level="zone").placements
    assert place(5, required_level="rack").unplaced[0].reason.message == (
        "the gang can never fit, even if each rack were empty: "
        "in the best, 4 of 5 tasks found a place; "
        "0/11 nodes fit: 7 outside the workload's rack, 4 insufficient cpu"
    )


def test_later_members_keep_to_the_domain_of_the_first(site, client):
    racks(client, a1=2, b2=2)
    site.enqueue(gang("g", 3, {"cpu": 1}, min_tasks=1, required_level="rack"))
    assert set(site.nodes().values()) == {"a1-0", "a1-1"}
    site.report("exited", "g0")
    assert site.nodes()["g2"] == "a1-0"


def test_a_gang_evicts_in_the_domain_where_that_costs_least(site, client):
    racks(client, a1=2, b2=2)
    site.run([lone(name, cpu=1, node_name=name) for name in ("a1-0", "a1-1", "b2-1")])
    urgent = gang("g", 2, {"cpu": 1}, priority=1, required_level="rack")
    reply = client.schedule(urgent, preempt=True)
    assert (evicted(reply), racks_used(reply)) == (["b2-1"], {"b2"})


def test_a_gang_that_stays_under_its_minimum_is_evicted(site, client):
    client.register_nodes(node("n", cpu=9))
    site.enqueue([gang(name, 3, {"cpu": 1}) for name in ("broken", "mended", "ending")])
    site.report("failed", "broken0", "mended0")
    site.report("exited", "ending0")
    site.advance(59)
    assert site.names("stopping") == []
    site.enqueue(workload("mended", task("mended0", cpu=1)))
    site.advance(1)
    assert site.names("stopping") == ["broken1", "broken2"]
