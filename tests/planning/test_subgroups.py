"""Gangs with subgroups, through a real server."""

import pytest

from schedsvc_client import InvalidArgumentError, node, queue, subgroup, task, workload
from tests.docs.pages import blocks, text_of
from tests.planning.support import lone, where


def racks(client, **sizes):
    """Nodes named for their rack, whose first letter is its zone."""
    client.register_nodes(
        node(f"{rack}-{index}", cpu=4, gpus=8, labels={"zone": rack[0], "rack": rack[1]})
        for rack, size in sizes.items()
        for index in range(size)
    )


def segments(count, size, **options):
    tasks = [task(f"t{n}", gpus=8, subgroup=f"s{n // size}") for n in range(count * size)]
    parts = [subgroup(f"s{n}", required_level="rack") for n in range(count)]
    return workload("g", tasks, subgroups=parts, **options)


def test_the_manuals_example_starts_with_two_segments_and_grows_by_a_whole_one(site, client):
    racks(client, a1=4, b1=5, b2=4, b3=3)
    (example,) = [each for each in blocks(text_of("gangs.md"), "python") if "subgroups=" in each]
    exec(example, {"client": client, "task": task, "workload": workload})
    site.settle()
    assert len(site.names()) == 9
    assert "3 of 4 tasks found a place, short in subgroup segment-2" in site.reason("train")
    racks(client, b3=4)
    site.settle()
    nodes = site.nodes()
    assert [nodes[f"worker-{n}"][:2] for n in range(12)] == 4 * ["b2"] + 4 * ["b1"] + 4 * ["b3"]
    assert [each.min_tasks for each in client.get_workload("train").subgroups] == [1, 0, 4, 4, 4]


def test_a_simulated_plan_carries_the_subgroups_to_later_members(site, client):
    racks(client, a1=2, a2=3)
    assert not client.submit_plan(client.simulate(segments(2, 2)).plan).rejected
    home = site.nodes()["t2"][:2]
    site.report("failed", "t0", "t2")
    retry = workload("g", task("t2", gpus=8, subgroup="s1"))
    assert client.schedule(retry).unplaced[0].reason.message.endswith("here in subgroup s0")
    retry.tasks.append(task("t0", gpus=8, subgroup="s0"))
    assert where(client.schedule(retry))["t2"][:2] == home


def test_only_the_subgroup_that_stays_under_its_minimum_is_evicted(site, client):
    racks(client, a1=2, a2=2)
    site.enqueue(segments(2, 2, min_subgroups=1))
    site.report("failed", "t3")
    site.advance(60)
    assert site.names("stopping") == ["t2"]


def test_a_total_is_made_up_from_a_subgroup_that_its_parent_does_not_need(client):
    racks(client, a1=1)
    parts = [subgroup("p", min_subgroups=1), subgroup("x", parent="p"), subgroup("y", parent="p")]
    tasks = [task(name, subgroup=name) for name in "xy"]
    client.schedule(workload("g", tasks[0], subgroups=parts))
    assert list(where(client.schedule(workload("g", tasks[1], min_tasks=2)))) == ["y"]


def test_segments_evict_only_where_each_then_has_a_rack(site, client):
    racks(client, a1=1, a2=2, a3=2)
    site.run([lone(name, gpus=8, node_name=name) for name in ("a2-0", "a3-0")])
    site.enqueue(segments(2, 2, priority=1))
    assert [each.task.name for each in site.finish_stopping()] == ["a2-0", "a3-0"]
    nodes = site.nodes()
    assert {(nodes[f"t{n}"][:2], nodes[f"t{n + 1}"][:2]) for n in (0, 2)} == {
        ("a2", "a2"),
        ("a3", "a3"),
    }


def test_a_gang_of_subgroups_without_a_topology_may_be_moved(site, client):
    client.register_nodes(node(name, cpu=2) for name in "ab")
    client.put_queues([queue("default", movable=True)])
    tasks = [task(name, cpu=1, subgroup=name, node_policy="spread") for name in "xy"]
    site.run(workload("g", tasks, subgroups=[subgroup("x"), subgroup("y")]))
    site.enqueue(lone("large", cpu=2))
    assert {each.message for each in site.finish_stopping()} == {"moved for large"}
    assert site.names() == ["large", "x", "y"]


@pytest.mark.parametrize(
    ("named", "parts", "problem"),
    [
        ("", [subgroup("a")], r"tasks\[0\].subgroup: is required"),
        ("a", [], r"tasks\[0\].subgroup: the workload has no subgroup a"),
        ("a", [subgroup("a"), subgroup("b", parent="a")], "a holds other subgroups"),
        ("a", [subgroup("a"), subgroup("a")], r"subgroups\[1\].name: repeats"),
        ("a", [subgroup("a", parent="b")], r"subgroups\[0\].parent: there is no subgroup b"),
        ("a", [subgroup("a", parent="b"), subgroup("b", parent="a")], "a part of itself"),
        ("a", [subgroup("a", min_subgroups=1)], r"subgroups\[0\].min_subgroups"),
        (
            "8",
            [subgroup(str(n), parent=str(n - 1) * bool(n)) for n in range(9)],
            "more than 8 deep",
        ),
    ],
)
def test_a_malformed_tree_is_refused_by_every_call(client, named, parts, problem):
    work = workload("g", task("t", subgroup=named), subgroups=parts)
    for call in (client.enqueue, client.schedule, client.simulate):
        with pytest.raises(InvalidArgumentError, match=rf"workloads\[0\].*{problem}"):
            call(work)
