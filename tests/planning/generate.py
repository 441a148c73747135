"""Small random clusters that are full of work of every kind."""

import itertools
import os
import random

from schedsvc.v1.common_pb2 import Selector
from schedsvc.v1.device_pb2 import Claim, DeviceRequest
from schedsvc.v1.task_pb2 import AffinityTerm, HostPort, SpreadConstraint
from schedsvc_client import GPU, node, task, workload
from tests.planning.support import World


def seeds(count):
    """PLANNING_SEEDS=20 runs twenty times as many."""
    return range(count * int(os.environ.get("PLANNING_SEEDS", "1")))


class Generator:
    def __init__(self, seed, queues=(), plugins=(), node_count=None):
        self.random = pick = random.Random(seed)
        self._numbers = itertools.count()
        self._traits = pick.sample(["gpu", "share", "claim", "port", "near", "gang"], 3)
        machines = [
            node(
                f"n{index}",
                cpu=pick.choice([4, 6, 8]),
                memory=pick.choice(["8Gi", "12Gi"]),
                gpus=pick.choice([1, 2, 3]),
                gpu_memory="16Gi",
                labels={"host": f"n{index}", "zone": pick.choice("ab")},
            )
            for index in range(node_count or pick.randint(1, 3))
        ]
        self.queues = [each.name for each in queues] or ["default"]
        self.world = World(machines, queues, plugins)
        self.world.put_claims(
            Claim(name=f"claim-{i}", requests=[DeviceRequest(name="gpu", driver=GPU, count=1)])
            for i in range(3)
        )

    def _has(self, trait, chance):
        return trait in self._traits and self.random.random() < chance

    def spec(self, scale=1):
        pick = self.random
        spec = {"cpu": pick.randint(1, 2 * scale), "memory": f"{pick.randint(1, 4 * scale)}Gi"}
        spec["labels"] = {"app": pick.choice("xyz")}
        if self._has("gpu", 0.4):
            spec["gpus"] = pick.randint(1, 2)
        elif self._has("share", 0.6):
            spec["gpus"] = pick.choice([0.25, 0.3, 0.5, 0.75])
        elif self._has("claim", 0.5):
            spec["claims"] = [f"claim-{pick.randrange(3)}"]
        if self._has("port", 0.3):
            spec["host_ports"] = [HostPort(port=pick.choice([80, 81]))]
        rule = {
            "topology_key": pick.choice(["host", "zone"]),
            "selector": Selector(labels={"app": pick.choice("xyz")}),
        }
        if self._has("near", 0.25 * scale):
            spec["anti_affinity"] = [AffinityTerm(**rule)]
        elif self._has("near", 0.15 * scale):
            spec["spread"] = [SpreadConstraint(max_skew=1, **rule)]
        elif self._has("near", 0.15):
            spec["affinity"] = [AffinityTerm(**rule)]
        return spec

    def workload(self, size=None, scale=1, alike=True, **terms):
        pick, name = self.random, f"w{next(self._numbers)}"
        size = size or (pick.randint(2, 3) if self._has("gang", 0.4) else 1)
        spec = self.spec(scale)
        tasks = [task(f"{name}-{i}", **(spec if alike else self.spec(scale))) for i in range(size)]
        usual = {
            "priority": pick.randint(-1, 3),
            "queue": pick.choice(self.queues),
            "min_tasks": pick.randint(1, size),
            "non_preemptible": pick.random() < 0.08,
        }
        return workload(name, tasks, **usual | terms)

    def fill(self, most=9):
        for _ in range(30):
            candidate = self.workload()
            if len(self.world.cluster.allocations) + len(candidate.tasks) <= most:
                self.world.schedule(candidate)
        return self.world
