"""The synthetic fleet and tasks. The benchmark gives kube-scheduler the same."""

import random
from dataclasses import dataclass, field
from typing import Literal

from schedsvc.v1.common_pb2 import Selector
from schedsvc.v1.node_pb2 import Node
from schedsvc.v1.task_pb2 import Task, TaskSpec
from schedsvc_client import node, task

Scenario = Literal["plain", "spread", "anti-affinity"]

ZONE = "topology.kubernetes.io/zone"
HOSTNAME = "kubernetes.io/hostname"
ZONES = 10
LABELS = {"app": "bench"}
TASKS_PER_NODE = 110
NODE_SHAPES = [("16", "64Gi"), ("32", "128Gi"), ("64", "256Gi")]
TASK_SHAPES = [
    ("100m", "128Mi"),
    ("250m", "512Mi"),
    ("500m", "1Gi"),
    ("1", "2Gi"),
    ("2", "8Gi"),
    ("4", "16Gi"),
]
_GPU_FRACTIONS = ["0.1", "0.2", "0.25", "0.3", "0.5", "0.75"]


def node_name(index: int) -> str:
    return f"node-{index}"


def node_labels(index: int) -> dict[str, str]:
    return {HOSTNAME: node_name(index), ZONE: f"zone-{index % ZONES}"}


def node_shape(index: int) -> tuple[str, str]:
    return NODE_SHAPES[index % len(NODE_SHAPES)]


def shape_order(count: int, shapes: int = len(TASK_SHAPES)) -> list[int]:
    """Which shape each of `count` tasks has: the same in every run."""
    rng = random.Random(0)
    return [rng.randrange(shapes) for _ in range(count)]


@dataclass(frozen=True)
class Load:
    """What is placed, and on what."""

    nodes: int
    scenario: Scenario = "plain"
    shapes: int = len(TASK_SHAPES)
    fractional_gpus: bool = False
    """Every node has 8 GPUs, and every task asks for a part of one."""
    common: TaskSpec = field(default_factory=TaskSpec)
    """Merged into every task's spec."""

    def default_task_count(self) -> int:
        """Enough to measure, and few enough that all fit."""
        return min(20_000, self.nodes * (1 if self.scenario == "anti-affinity" else 4))

    def fleet(self) -> list[Node]:
        return [self._node(index) for index in range(self.nodes)]

    def tasks(self, count: int, prefix: str = "pod") -> list[Task]:
        order = shape_order(count, self.shapes)
        specs = {shape: self._spec(shape) for shape in set(order)}
        return [Task(name=f"{prefix}-{i}", spec=specs[shape]) for i, shape in enumerate(order)]

    def _node(self, index: int) -> Node:
        cpu, memory = node_shape(index)
        return node(
            node_name(index),
            cpu=cpu,
            memory=memory,
            resources={"pods": TASKS_PER_NODE},
            labels=node_labels(index),
            gpus=8 if self.fractional_gpus else 0,
            gpu_model="A100",
            gpu_memory="80Gi",
        )

    def _spec(self, shape: int) -> TaskSpec:
        variant, base = divmod(shape, len(TASK_SHAPES))
        cpu, memory = TASK_SHAPES[base]
        gpus = _GPU_FRACTIONS[base] if self.fractional_gpus else 0
        spec = task(cpu=cpu, memory=memory, resources={"pods": 1}, gpus=gpus, labels=LABELS).spec
        spec.resources["memory"] += variant * 4096  # distinct shapes of nearly the same size
        if self.scenario == "spread":
            spec.spread.add(topology_key=ZONE, max_skew=1, selector=Selector(labels=LABELS))
        elif self.scenario == "anti-affinity":
            spec.anti_affinity.add(topology_key=HOSTNAME, selector=Selector(labels=LABELS))
        spec.MergeFrom(self.common)
        return spec
