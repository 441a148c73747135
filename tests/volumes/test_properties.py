"""Seeded histories, in which a manager keeps its own books of storage and checks each placement."""

import collections
import random

import numpy as np

from schedsvc.model.allocation import Event, State
from schedsvc.model.task import Shape
from schedsvc.model.volume import Access
from schedsvc.placement.compiled_task import UNFIT
from schedsvc.state.load import Horizon
from schedsvc_client import node, storage_pool, task, volume, workload
from tests.volumes.support import StorageWorld

NODES = {"a": "east", "b": "east", "c": "west", "d": "west"}
LIMIT = 3
SEEDS = 4


class Manager:
    """Makes each volume where it is told to, some time later, and never overdraws by itself."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.world = StorageWorld(
            node(name, cpu=4, labels={"zone": zone}, volume_limits={"csi": LIMIT})
            for name, zone in NODES.items()
        )
        self.pools, self.volumes, self.seen = {}, {}, collections.Counter()
        self.made = {}
        self.count = 0

    def name(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def add_pool(self):
        choice = self.random.choice
        zone = {"zone": choice(["east", "west"])}
        where = choice([{"nodes": choice("abcd")}, {"node_selector": zone}, {}])
        pool = storage_pool(
            self.name("pool"),
            storage_class=choice(["", "fast"]),
            free=self.random.randint(2, 9),
            indivisible=self.random.random() < 0.6,
            labels={"media": choice(["ssd", "hdd"])},
            **where,
        )
        self.pools[pool.name] = pool
        self.world.put(pool)

    def remove_pool(self):
        launched = (State.ASSIGNED, State.RUNNING, State.STOPPING)
        in_use = {b.pool for each in self.world.allocations(*launched) for b in each.volumes}
        if spare := sorted(self.pools.keys() - in_use):
            self.world.remove_pools(self.pools.pop(self.random.choice(spare)).name)

    def some_volume(self):
        choice = self.random.choice
        if self.volumes and self.random.random() < 0.4:
            return choice(list(self.volumes)[-6:])
        new = volume(
            self.name("volume"),
            size=choice([None, 1, 2, 4]),
            access=choice(["", "", "one_node", "one_task"]),
            driver=choice(["", "csi", "csi"]),
        )
        if new.HasField("request"):
            new.request.storage_class = choice(["", "fast"])
            if self.random.random() < 0.3:
                new.request.pool_selectors.add(labels={"media": "ssd"})
        self.volumes[new.name] = new
        self.world.put(new)
        return new.name

    def submit(self):
        size = self.random.choice([1, 1, 2, 3])
        tasks = [
            task(
                self.name("task"),
                cpu=self.random.randint(1, 2),
                volumes=[self.some_volume() for _ in range(self.random.randint(1, 2))],
            )
            for _ in range(size)
        ]
        priority = self.random.choice([0, self.count, self.count])
        work = workload(self.name("work"), tasks, priority=priority)
        if self.random.random() < 0.5:
            self.world.enqueue(work)
        else:
            self.world.schedule(work, preempt=True)

    def launch(self):
        for allocation in self.world.allocations(State.ASSIGNED)[:2]:
            for binding in allocation.volumes:
                if binding.volume not in self.made:
                    self.make(self.volumes[binding.volume], self.pools[binding.pool])
            self.world.report([allocation], Event.RUNNING)

    def make(self, wanted, pool):
        self.made[wanted.name] = pool.name
        self.seen["made"] += 1
        pool.free_bytes -= wanted.request.size_bytes
        if pool.indivisible:
            self.world.remove_pools(self.pools.pop(pool.name).name)
        else:
            self.world.put(pool)
        wanted.ClearField("request")
        wanted.node_affinity.extend(pool.node_affinity)
        self.world.put(wanted)

    def finish(self):
        live = self.world.allocations(State.STOPPING) or self.world.allocations(State.RUNNING)
        self.world.report(self.random.sample(live, min(len(live), 2)))

    def check_storage(self):
        chosen = collections.defaultdict(set)
        for allocation in self.world.allocations():
            bindings = {binding.volume: binding.pool for binding in allocation.volumes}
            for name in allocation.task.shape.volumes:
                wanted = self.volumes[name]
                if not wanted.HasField("request"):
                    assert reaches(allocation.node, wanted)
                elif pool := self.pools.get(bindings[name]):
                    assert reaches(allocation.node, pool)
                    assert pool.storage_class == wanted.request.storage_class
                    assert pool.labels["media"] == "ssd" or not wanted.request.pool_selectors
                    chosen[name].add(pool.name)
                else:
                    assert allocation.state is State.WAITING
        assert all(len(pools) == 1 for pools in chosen.values())
        for pool in self.pools.values():
            sizes = [self.volumes[v].request.size_bytes for v in chosen if pool.name in chosen[v]]
            assert sum(sizes) <= pool.free_bytes
            assert len(sizes) <= 1 or not pool.indivisible
            self.seen["shared pool"] += len(sizes) > 1

    def check_use(self, absent):
        users, attached = collections.defaultdict(list), collections.defaultdict(set)
        for allocation in self.world.allocations(*(set(State) - {absent})):
            for name in allocation.task.shape.volumes:
                users[name].append(allocation.node)
                if self.volumes[name].driver:
                    attached[allocation.node].add(name)
        for name, nodes in users.items():
            access = self.volumes[name].access
            assert len(nodes) == 1 or access != Access.ONE_TASK
            assert len(set(nodes)) == 1 or access != Access.ONE_NODE
        most = max(map(len, attached.values()), default=0)
        assert most <= LIMIT
        self.seen["at the limit"] += most == LIMIT
        self.seen["waiting for victims"] += bool(self.world.cluster.nominations)

    def check_both_forms_agree(self):
        names = self.random.sample(sorted(self.volumes), min(len(self.volumes), 2))
        cluster = self.world.cluster
        for horizon in Horizon:
            compiled = self.world.rules.compiled(Shape(volumes=tuple(sorted(names))), horizon)
            fits = compiled.ranking(cluster) > UNFIT
            first = {
                int(row): rejection
                for rejection, mask in compiled.failures(cluster)
                for row in np.flatnonzero(mask)
            }
            for name, state in cluster.nodes.items():
                row, rejection = cluster.table().rows[name], compiled.reject(cluster, state)
                assert fits[row] == (rejection is None)
                assert first.get(row) == (rejection and rejection.general())
                self.seen[rejection.code if rejection else "fit"] += 1


def reaches(name, message):
    return all(
        name in term.names if term.names else NODES[name] in term.labels[0].values
        for term in message.node_affinity
    )


def test_no_storage_is_given_twice_and_no_limit_is_passed():
    seen = collections.Counter()
    for seed in range(SEEDS):
        manager = Manager(seed)
        weights = {
            manager.add_pool: 4,
            manager.remove_pool: 1,
            manager.submit: 5,
            manager.launch: 2,
            manager.finish: 2,
        }
        for step in manager.random.choices(list(weights), list(weights.values()), k=70):
            step()
            manager.world.advance(200)
            manager.check_storage()
            manager.check_use(absent=State.WAITING)
            manager.check_use(absent=State.STOPPING)
            manager.check_both_forms_agree()
        manager.world.audit()
        manager.world.restart()
        manager.world.audit()
        seen += manager.seen
    situations = (
        "made",
        "waiting for victims",
        "shared pool",
        "at the limit",
        "fit",
        "volume_in_use",
    )
    codes = ("insufficient_storage", "volume_limit_reached", "volume_out_of_reach")
    assert min(seen[each] for each in situations + codes) >= 5, seen
