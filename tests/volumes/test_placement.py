"""Volumes through the planners, none of which knows of them."""

import itertools

import pytest

from schedsvc.model.allocation import State
from schedsvc_client import node, storage_pool, task, volume, workload
from tests.planning.support import lone, names
from tests.volumes.support import StorageWorld


@pytest.fixture
def world():
    zones = {"a": "east", "b": "east", "c": "west"}
    world = StorageWorld(
        node(name, cpu=4, labels={"zone": zone}, volume_limits={"ebs": 2})
        for name, zone in zones.items()
    )
    yield world
    world.audit()


def disk(name, on, size="10Gi", **fields):
    return storage_pool(name, nodes=on, free=size, indivisible=True, **fields)


def members(name, *volumes, cpu=1, **terms):
    tasks = [task(f"{name}{i}", cpu=cpu, volumes=[each]) for i, each in enumerate(volumes)]
    return workload(name, tasks, **terms)


def test_a_task_goes_where_all_its_volumes_reach(world):
    world.put(
        volume("east", node_selector={"zone": "east"}),
        volume("b-or-c", nodes=["b", "c"]),
        volume("only-c", nodes="c"),
    )
    world.schedule(lone("both", volumes=["east", "b-or-c"]))
    assert world.nodes() == {"both": "b"}
    assert world.why_not(lone("torn", volumes=["east", "only-c"])) == (
        "0/3 nodes fit: 2 out of reach of volume default/only-c, "
        "1 out of reach of volume default/east"
    )


def test_a_pending_task_starts_as_its_volume_and_then_its_storage_come(world):
    def reason():
        world.settle(60_000)
        return world.cluster.workloads["db"].reason.message

    world.enqueue(lone("db", volumes=["data"]))
    assert "volume default/data was not found" in reason()
    world.put(volume("data", unavailable_reason="it is being restored"))
    assert "volume default/data is unavailable: it is being restored" in reason()
    world.put(volume("data", size="5Gi", storage_class="fast"))
    assert reason() == "0/3 nodes fit: 3 insufficient storage of class fast"
    world.put(disk("slow", "a"), disk("fast", "c", storage_class="fast"))
    world.settle(60_000)
    assert (world.nodes(), world.pools()) == ({"db": "c"}, {"data": "fast"})


def test_the_smallest_disk_that_suits_goes_before_a_divisible_pool(world):
    world.put(
        disk("small", "a", "1Gi"),
        disk("medium", "a", "5Gi"),
        disk("large", "a", "9Gi"),
        storage_pool("cloud", max_volume="8Gi"),
        *(volume(name, size="2Gi") for name in "xyz"),
        volume("huge", size="9Gi"),
    )
    for name in "xyz":
        world.schedule(lone(name, volumes=[name], node_name="a"))
    assert world.pools() == {"x": "medium", "y": "large", "z": "cloud"}
    assert "3 insufficient storage" in world.why_not(lone("huge", volumes=["huge"]))


def test_a_volume_leaves_to_another_the_only_disk_that_suits_that_one(world):
    choosy = volume("choosy", size="2Gi", pool_selector={"media": "ssd"})
    ssd = disk("ssd", "b", "5Gi", labels={"media": "ssd"})
    world.put(ssd, disk("hdd", "b"), volume("any", size="1Gi"), choosy)
    world.schedule(lone("t", volumes=["any", "choosy"]))
    assert world.pools() == {"any": "hdd", "choosy": "ssd"}


def test_a_gang_gets_a_disk_for_each_member_or_none(world):
    world.put(disk("a1", "a"), disk("c1", "c"), *(volume(name, size="1Gi") for name in "xyz"))
    world.enqueue(members("g", "x", "y", "z"))
    world.settle(60_000)
    assert world.pools() == {}
    world.put(disk("c2", "c"))
    world.settle(60_000)
    assert sorted(world.pools().values()) == ["a1", "c1", "c2"]


def test_a_gang_finds_the_zone_in_which_its_shared_volume_serves_all(world):
    zones = (storage_pool(zone, node_selector={"zone": zone}) for zone in ("east", "west"))
    world.put(*zones, volume("shared", size="1Gi"))
    world.schedule(lone("lure", cpu=1, node_name="c"))
    world.schedule(members("g", "shared", "shared", cpu=3))
    assert world.pools() == {"shared": "east"}
    assert sorted(world.nodes().values()) == ["a", "b", "c"]


def test_a_draw_lasts_until_the_volume_is_made_or_its_task_ends(world):
    world.put(storage_pool("vg", free="10Gi"), *(volume(name, size="6Gi") for name in "xyz"))
    first = world.schedule(lone("x", volumes=["x"])).placed
    world.enqueue(lone("y", volumes=["y"], priority=9))
    world.settle(60_000)
    assert names(world.allocations(State.ASSIGNED)) == ["x"], "an eviction frees no storage"
    world.report(first)
    world.settle(60_000)
    assert world.pools() == {"y": "vg"}
    world.put(storage_pool("vg", free="6Gi"))
    assert "insufficient storage" in world.why_not(lone("z", volumes=["z"]))
    world.put(volume("y"))
    assert world.schedule(lone("z", volumes=["z"])).placed


def test_the_user_of_an_exclusive_volume_is_preempted_on_whatever_node_it_is(world):
    world.put(volume("data", access="one_task"))
    old = world.schedule(lone("old", volumes=["data"], node_name="c")).placed
    world.schedule(lone("bystander", cpu=1, node_name="a"))
    assert "volume default/data in use" in world.why_not(lone("equal", volumes=["data"]))
    urgent = lone("new", volumes=["data"], node_name="a", priority=5)
    assert names(world.schedule(urgent, preempt=True).evicted) == ["old"]
    assert world.nodes(State.WAITING) == {"new": "a"}
    world.report(old)
    assert world.nodes(State.ASSIGNED) == {"new": "a", "bystander": "a"}


def test_a_one_node_volume_draws_its_users_together(world):
    world.put(volume("data", access="one_node"))
    world.schedule(lone("first", volumes=["data"], node_name="b"))
    world.schedule(lone("second", volumes=["data"]))
    assert world.nodes() == {"first": "b", "second": "b"}
    assert "in use on another node" in world.why_not(lone("x", volumes=["data"], node_name="a"))


def test_a_node_at_its_limit_takes_only_volumes_that_it_has_attached(world):
    world.put(
        *(volume(name, driver="ebs", handle=name) for name in "xyz"),
        volume("alias", driver="ebs", handle="x"),
        volume("nfs"),
    )
    for name in ("x", "y", "alias", "nfs"):
        assert world.schedule(lone(name, volumes=[name], node_name="a")).placed
    assert "1 volume limit of ebs reached" in world.why_not(lone("z", volumes=["z"], node_name="a"))
    urgent = lone("z", volumes=["z"], node_name="a", priority=5)
    assert names(world.schedule(urgent, preempt=True).evicted) == ["y"]
    assert world.nodes(State.WAITING) == {"z": "a"}, "the slot is taken until its user exits"
    world.report(world.allocations(State.STOPPING))
    assert "z" in world.nodes(State.ASSIGNED)


def test_a_volume_that_is_put_after_its_user_counts_from_then_on(world):
    world.put(volume("x"), volume("y"), volume("z", driver="ebs"))
    world.schedule(lone("xy", volumes=["x", "y"], node_name="a"))
    probe = lone("z", volumes=["z"], node_name="a")
    assert world.simulate(probe)[0].placed
    world.put(volume("x", driver="ebs"), volume("y", driver="ebs"))
    assert "1 volume limit of ebs reached" in world.why_not(probe)


def test_waiting_work_whose_disk_has_gone_is_placed_anew(world):
    world.put(disk("first", "a", "1Gi"), disk("second", "a"), volume("data", size="1Gi"))
    victim = world.schedule(lone("victim", cpu=4, node_name="a")).placed
    world.enqueue(lone("db", cpu=4, volumes=["data"], priority=5))
    world.settle()
    assert (world.nodes(State.WAITING), world.pools()) == ({"db": "a"}, {"data": "first"})
    world.remove_pools("first")
    world.report(victim)
    world.settle(5000)
    assert (world.nodes(State.ASSIGNED), world.pools()) == ({"db": "a"}, {"data": "second"})


def test_a_simulation_takes_no_disk(world):
    world.put(disk("only", "b"), volume("x", size="1Gi"), volume("y", size="1Gi"))
    outcome, _ = world.simulate([lone("x", volumes=["x"]), lone("y", volumes=["y"])])
    assert (names(outcome.placed), names(outcome.unplaced)) == (["x"], ["y"])
    world.schedule(lone("y", volumes=["y"]))
    assert world.pools() == {"y": "only"}


def test_a_gang_with_a_disk_each_goes_straight_to_the_one_rack_that_has_enough():
    """The budget is far too small to try the racks in turn, or the members in every order."""
    machines = [node(f"n{i:03}", cpu=64, labels={"rack": f"r{i // 4:02}"}) for i in range(120)]
    world = StorageWorld(machines, search_units=100)
    disks = [disk(f"{each.name}-{k}", each.name) for each in machines for k in range(3)]
    world.put(*disks, disk("extra", "n100"), *(volume(f"v{i}", size=1) for i in range(14)))
    too_many = members("g", *(f"v{i}" for i in range(14)), required_level="rack")
    assert world.schedule(too_many).unplaced[0].reason.cause.code == "no_domain_fits"
    world.schedule(members("g", *(f"v{i}" for i in range(13)), required_level="rack"))
    in_rank_order = [world.nodes()[f"g{i}"] for i in range(13)]
    assert set(in_rank_order) == {"n100", "n101", "n102", "n103"}
    assert len(list(itertools.groupby(in_rank_order))) == 4


def test_members_that_share_a_volume_need_one_slot_and_one_disk_between_them(world):
    sized = (volume(name, size="1Gi", driver="ebs") for name in "xy")
    world.put(disk("a1", "a"), disk("b1", "b"), *sized)
    world.schedule(members("g", *"xxxxyyyy", required_level="zone"))
    assert len(world.nodes()) == 8
    assert sorted(world.pools().values()) == ["a1", "b1"]


def test_a_gang_preempts_only_where_its_members_would_get_disks(world):
    world.schedule([lone(name, cpu=4, node_name=name) for name in "abc"])
    world.put(disk("b1", "b"), disk("c1", "c"), volume("x", size=1), volume("y", size=1))
    outcome = world.schedule(members("g", "x", "y", priority=5), preempt=True)
    assert names(outcome.evicted) == ["b", "c"]
    world.report(outcome.evicted)
    assert sorted(world.nodes(State.ASSIGNED).values()) == ["a", "b", "c"]
    assert sorted(world.pools().values()) == ["b1", "c1"]


def test_a_change_of_storage_wakes_only_work_that_has_volumes(world):
    world.enqueue(lone("plain", cpu=99))
    world.settle(60_000)
    due_ms = world.core.next_due()
    world.put(disk("new", "a"), volume("new"))
    assert world.core.next_due() == due_ms
