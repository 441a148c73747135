"""Gangs and their topology, through a real server."""

import itertools

import pytest

from schedsvc.planning.work import pending_work
from schedsvc.plugins import Check, Rejection
from schedsvc.v1.common_pb2 import Selector
from schedsvc.v1.task_pb2 import AffinityTerm
from schedsvc_client import GPU, assignment, node, queue, report, subgroup, task, workload
from tests.planning.plugins import clearance, one_zone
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


def test_the_minimum_of_an_equal_goes_before_extras(site, client):
    client.register_nodes(node("n", cpu=4))
    site.enqueue([gang(name, 4, {"cpu": 1}, min_tasks=2, never_preempts=True) for name in "ab"])
    assert site.names() == ["a0", "a1", "b0", "b1"]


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


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_members_that_differ_only_in_a_label_that_a_plugin_reads_are_told_apart(names):
    machines = [node(f"n{i}", cpu=1, labels={"clearance": level}) for i, level in enumerate("51")]
    tasks = [task(n, cpu=1, labels={"clearance": c}) for n, c in zip(names, "14", strict=True)]
    assert len(World(machines, plugins=[clearance]).schedule(workload("g", tasks)).placed) == 2


def test_a_rule_that_reads_other_nodes_finds_the_zone_that_holds_them_all():
    machines = [node(f"n{i}", cpu=1, labels={"zone": zone}) for i, zone in enumerate("abb")]
    work = gang("g", 2, {"cpu": 1, "labels": {"volume": "v"}})
    placed = World(machines, plugins=[one_zone]).schedule(work).placed
    assert {each.node for each in placed} == {"n1", "n2"}


def test_members_are_tried_in_another_order_for_a_rule_that_minds_it():
    class OnlyOnAnEmptyNode(Check):
        local = True

        def reject(self, cluster, node):
            return Rejection("first", "not_first", "not first") if node.allocations else None

    def first(shape, horizon):
        return OnlyOnAnEmptyNode() if shape.labels else None

    tasks = [task("large", cpu=3), task("small", cpu=1, labels={"first": "yes"})]
    placed = World([node("n", cpu=4)], plugins=[first]).schedule(workload("g", tasks)).placed
    assert [each.task.name for each in placed] == ["small", "large"]


def test_shares_are_tried_on_other_cards(client):
    client.register_nodes(node("n", gpus=2, gpu_memory="80Gi"))
    tasks = [task(f"t{i}", gpu_memory=f"{n}Gi") for i, n in enumerate((40, 32, 24, 24, 24, 16))]
    assert len(client.schedule(workload("g", tasks)).placements) == 6


@pytest.mark.parametrize("policy", ["binpack", "spread", "expected-waste"])
def test_consecutive_ranks_share_a_node_and_then_a_rack(client, policy):
    client.register_nodes(
        node(f"n{i}", gpus=3, labels={"zone": "z", "rack": "ab"[i % 2]}) for i in range(4)
    )
    spec = {"gpus": 1, "node_policy": policy}
    nodes = where(
        client.simulate(gang("g", 12, spec, levels=["zone", "rack"], required_level="zone"))
    )
    numbers = [int(nodes[f"g{rank}"][1]) for rank in range(12)]
    assert len(list(itertools.groupby(numbers))) == 4
    assert len(list(itertools.groupby(number % 2 for number in numbers))) == 2


def test_a_stated_rank_comes_before_the_name(site, client):
    client.register_nodes(node("n", cpu=2))
    ranks = {"a": None, "b": 7, "c": 8, "d": 0}
    site.enqueue(workload("g", [task(n, cpu=1, rank=r) for n, r in ranks.items()], min_tasks=1))
    assert [(each.task.name, each.task.rank) for each in site.allocations()] == [("b", 7), ("d", 0)]


def test_a_gang_too_large_for_its_preferred_level_spans_the_fewest_domains(client):
    racks(client, a1=1, a2=1, a3=4, a4=3)
    reply = client.simulate(gang("g", 6, {"cpu": 1}, preferred_level="rack"))
    assert racks_used(reply) == {"a3", "a4"}


def test_a_gang_says_that_it_can_never_fit_and_seeks_no_victims(site, client):
    racks(client, a1=3)
    site.run(lone("low", cpu=1))
    site.enqueue(gang("large", 4, {"cpu": 1}, priority=1))
    site.enqueue(gang("misspelt", 2, {"cpu": 1}, priority=1, required_level="rakc"))
    assert site.reason("large").startswith("the gang can never fit, even on empty nodes")
    assert site.reason("misspelt") == "no node has the label rakc, which is the required level"
    assert site.finding("large") == site.finding("misspelt") == ""
    racks(client, a2=2)
    site.settle()
    assert client.get_workload("large").placed_count == 4


def test_a_limit_is_held_against_the_whole_minimum(site, client):
    client.register_nodes(node(f"n{i}", gpus=8, labels={"rack": str(i // 2)}) for i in range(6))
    client.put_queues([queue("a", limit={GPU: 8})])
    tasks = [task(f"t{index}", gpus=4, subgroup="xy"[index % 2]) for index in range(6)]
    parts = [subgroup(name, min_tasks=2, required_level="rack") for name in "xy"]
    site.enqueue(workload("g", tasks, subgroups=parts, queue="a"))
    assert site.reason("g") == f"over the {GPU} limit of queue a: needs 16, 8 available"


def _apart(name):
    term = AffinityTerm(topology_key="host", selector=Selector(labels={"job": "g"}))
    return task(name, labels={"job": "g", "index": name}, anti_affinity=[term])


@pytest.mark.parametrize(
    "tasks",
    [
        [task(f"t{index}", cpu=40 if index < 12 else 28) for index in range(21)],
        [task(f"t{index}", gpu_memory="50Gi" if index < 32 else "35Gi") for index in range(33)],
        [_apart(f"t{index}") for index in range(17)],
    ],
    ids=["two sizes", "shares", "one to a host"],
)
def test_a_hard_gang_is_decided_by_counting(tasks):
    machines = [
        node(
            f"n{i}",
            cpu=64 + i % 4,
            gpus=2,
            gpu_memory="80Gi",
            labels={"host": str(i), "rack": str(i // 16)},
        )
        for i in range(64)
    ]
    world = World(machines, search_units=0)
    world.enqueue(workload("g", tasks, required_level="rack"))
    world.settle()
    assert world.cluster.workloads["g"].reason.code == "no_domain_fits"


def test_a_turn_reads_no_more_of_an_array_than_it_could_place():
    world = World([node("n", cpu=2)])
    world.enqueue(gang("g", 600, {"cpu": 1}, min_tasks=1))
    world.settle()
    world.report(world.allocations())
    work, _ = pending_work(world.cluster, world.cluster.workloads["g"], world.now_ms)
    assert [each.task.name for each in work.members] == ["g2"]
    world.settle()
    assert [each.task.name for each in world.allocations()] == ["g2", "g3"]
    world.audit()


@pytest.mark.parametrize("minimum", [1, 2])
def test_a_task_that_is_added_without_a_minimum_leaves_the_minimum_as_it_is(minimum):
    world = World([node("n", gpus=3)])
    world.enqueue(gang("g", 2, {"gpus": 1}, min_tasks=minimum))
    world.settle()
    world.enqueue(workload("g", [task("g8", gpus=1), task("g9", gpus=1)], priority=1))
    world.settle()
    assert [each.terms.min_tasks for each in world.allocations()] == [minimum] * 3
