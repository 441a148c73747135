"""The gang search, and a gang's life, against a brute force."""

import dataclasses
import itertools
import random
from collections import Counter

from schedsvc.model.allocation import Event, State
from schedsvc.placement.minimum import Standing
from schedsvc_client import task, workload
from tests.planning import gang_oracle as oracle
from tests.planning.generate import seeds
from tests.planning.plugins import clearance, one_zone
from tests.planning.support import World, lone


def world_of(machines, **options):
    return World([each.message() for each in machines], plugins=[clearance, one_zone], **options)


def members_in(world):
    return [e for e in world.allocations() if e.workload == "g" and e.state is not State.STOPPING]


def obey(world):
    world.settle()
    while stopping := world.allocations(State.STOPPING):
        world.report(stopping)
        world.settle()


def test_a_gang_is_placed_if_and_only_if_there_is_a_way():
    seen = Counter()
    for seed in seeds(120):
        machines, root, members = oracle.random_gang(seed)
        world, empty = world_of(machines), machines
        if seed % 2:
            world.schedule([task(m.name, cpu=2, node_name=m.name) for m in machines])
            machines = [dataclasses.replace(m, cpu=m.cpu - 2) for m in machines]
        outcome = world.schedule(root.message(members))
        spots = oracle.spots_of(outcome.placed, machines, members)
        assert len(outcome.placed) + len(outcome.unplaced) == len(members), seed
        if spots:
            assert root.is_useful([member for member, _, _ in spots]), seed
            assert oracle.keeps_rules(root, spots), seed
            assert oracle.has_neighbours(spots), seed
        elif not root.is_met([]):
            assert not oracle.can_start(machines, root, members), seed
            reason = outcome.unplaced[0].reason
            if "can never fit" in reason.message:
                assert not oracle.can_start(empty, root, members), seed
                seen["never"] += 1
            seen[reason.code] += 1
        seen["placed", bool(root.children)] += bool(spots)
    assert not seen["search_budget_spent"]
    assert min(seen["gang_does_not_fit"], seen["no_domain_fits"], seen["never"]) >= 5
    assert min(seen["placed", True], seen["placed", False]) >= 15


def test_a_gang_survives_whenever_its_successes_and_replacements_allow():
    seen = Counter()
    for seed in seeds(60):
        machines, root, members = oracle.random_gang(
            seed, ("cards", "shares", "clearance", "volume")
        )
        pick, world = random.Random(seed), world_of(machines)
        terms = {"priority": 3, "user": "ada", "gang_grace_ms": 1000}
        pick.choice([world.enqueue, world.schedule])(root.message(members, **terms))
        world.settle()
        succeeded, named = [], {member.name: member for member in members}
        for step in range(3):
            if len(live := world.allocations()) < 2:
                break
            leaver, *others = pick.sample(live, len(live))
            member = named[leaver.task.name]
            if pick.random() < 0.4:
                world.report([leaver], Event.EXITED)
                succeeded += [member] * (root.min_tasks != 1 or bool(root.children))
                continue
            world.report([leaver], Event.FAILED)
            retry = named[f"retry{step}"] = oracle.Member(**vars(member) | {"name": f"retry{step}"})
            retry.cpu += pick.choice([0, 0, 2, 9])
            world.enqueue(workload("g", retry.message()))
            running = oracle.spots_of(others, machines, named.values())
            waiting = [named[each.task.name] for each in world.cluster.pending.values()]
            can_go_on = oracle.can_start(machines, root, waiting, running, succeeded)
            world.restart()
            world.settle()
            spots = oracle.spots_of(world.allocations(), machines, named.values())
            assert oracle.keeps_rules(root, spots), seed
            assert {(e.terms.priority, e.terms.user) for e in world.allocations()} == {(3, "ada")}
            present = [*(each for each, _, _ in spots), *succeeded]
            assert root.is_met(present) == can_go_on, seed
            world.advance(1000)
            stranded = [
                each.name
                for each, _, _ in spots
                if any(g.holds(each) and not g.is_met(present) for g in root.walk())
            ]
            stopping = {each.task.name for each in world.allocations(State.STOPPING)}
            assert stopping >= set(stranded), seed
            assert stranded or not stopping, seed
            seen[can_go_on, bool(succeeded)] += 1
            if stopping:
                break
        world.audit()
    assert min(seen[key] for key in itertools.product([True, False], repeat=2)) >= 1


def test_evictions_make_room_for_a_whole_gang_and_leave_no_part_of_one_useless():
    seen = Counter()
    for seed in seeds(40):
        machines, root, members = oracle.random_gang(seed, ("cards", "shares", "clearance"))
        world = world_of(machines)
        world.schedule([lone(f"low-{m.name}", cpu=m.cpu, node_name=m.name) for m in machines])
        world.enqueue(root.message(members, priority=1))
        obey(world)
        spots = oracle.spots_of(members_in(world), machines, members)
        assert oracle.keeps_rules(root, spots), seed
        running = [member for member, _, _ in spots]
        assert root.is_useful(running) == oracle.can_start(machines, root, members), seed
        if not running:
            continue
        machine = random.Random(seed).choice(spots)[1]
        world.schedule(lone("high", priority=2, cpu=machine.cpu, node_name=machine.name), True)
        staying = {each.task.name for each in members_in(world)}
        running = [member for member in members if member.name in staying]
        assert not running or root.is_useful(running), seed
        seen[bool(running)] += 1
    assert min(seen[True], seen[False]) >= 3


def test_a_gang_loses_the_least_that_leaves_no_member_useless():
    seen = Counter()
    for seed in seeds(40):
        _, root, members = oracle.random_gang(seed, ())
        world = world_of([oracle.Machine("n", 99, 0, {"zone": "a", "rack": "1"})])
        world.schedule(root.message(members))
        standing, live = Standing(world.cluster, "g", "default"), world.allocations()
        assert len(live) == len(members)

        def without(gone, members=members):
            return [each for each in members if each.name not in {e.task.name for e in gone}]

        for victim in live:
            rest = without([victim])
            subsets = (c for n in range(len(rest) + 1) for c in itertools.combinations(rest, n))
            kept = max(filter(root.is_useful, subsets), key=len, default=None)
            loss = standing.loss(victim)
            assert (without(loss.members), loss.of_minimum) == (list(kept or ()), kept is None), (
                seed
            )
            seen[loss.of_minimum, len(loss.members) > 1] += 1
        extras = standing.extras()
        assert root.is_useful(without(extras)), seed
        assert len(extras) <= standing.spare, seed
        assert all(standing.loss(each, extras).of_minimum for each in live if each not in extras)
    assert min(seen[True, True], seen[False, True], seen[False, False]) >= 5
