"""The nodes and pods of a trace, and their form in the contract."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from schedsvc.v1.device_pb2 import DeviceShare
from schedsvc.v1.node_pb2 import Node
from schedsvc.v1.task_pb2 import Task, TaskSpec
from schedsvc_client import GPU, node
from schedsvc_tools.replay.table import Row, named_rows, read_table

WHOLE_GPU = 1000
MAX_GPUS = 1024
_MAX_AMOUNT = 2**32
_MAX_TIME = 10**18
_MIB = 2**20
_NODE_COLUMNS = ("sn", "cpu_milli", "memory_mib", "gpu", "model")
_POD_COLUMNS = ("name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli")
_TIME_COLUMNS = ("creation_time", "deletion_time")


@dataclass(frozen=True, slots=True)
class TraceNode:
    name: str
    cpu_milli: int
    memory_mib: int
    gpus: int
    model: str

    def message(self) -> Node:
        built = node(self.name, gpus=self.gpus, gpu_model=self.model)
        built.resources.update(cpu=self.cpu_milli, memory=self.memory_mib * _MIB)
        return built


@dataclass(frozen=True, slots=True)
class Pod:
    name: str
    cpu_milli: int
    memory_mib: int
    gpus: int
    gpu_milli: int
    models: tuple[str, ...] = ()
    created: int = 0
    deleted: int | None = None

    @property
    def demand(self) -> int:
        """In thousandths of a GPU."""
        return self.gpus * self.gpu_milli

    def message(self, common: TaskSpec) -> Task:
        built = Task(name=self.name, spec=common)
        built.spec.resources.update(cpu=self.cpu_milli, memory=self.memory_mib * _MIB)
        if self.gpus:
            share = (
                None if self.gpu_milli == WHOLE_GPU else DeviceShare(compute_milli=self.gpu_milli)
            )
            built.spec.devices.add(driver=GPU, count=self.gpus, share=share, models=self.models)
        return built


def gpu_capacity(nodes: Iterable[TraceNode]) -> int:
    return WHOLE_GPU * sum(each.gpus for each in nodes)


def unknown_models(nodes: Sequence[TraceNode], pods: Sequence[Pod]) -> list[str]:
    """Models that pods ask for and no node has."""
    asked = {model for pod in pods for model in pod.models}
    return sorted(asked - {each.model for each in nodes if each.gpus})


def read_nodes(path: Path) -> list[TraceNode]:
    return [
        TraceNode(
            name,
            row.number("cpu_milli", _MAX_AMOUNT),
            row.number("memory_mib", _MAX_AMOUNT),
            row.number("gpu", MAX_GPUS),
            row.text("model"),
        )
        for name, row in named_rows(path, read_table(path, _NODE_COLUMNS), "sn")
    ]


def read_pods(path: Path, *, timed: bool = False) -> list[Pod]:
    """In file order. The time columns are read, and needed, only if `timed`."""
    rows = read_table(path, _POD_COLUMNS + _TIME_COLUMNS * timed, ["gpu_spec"])
    return [_pod(name, row, timed) for name, row in named_rows(path, rows, "name")]


def _pod(name: str, row: Row, timed: bool) -> Pod:
    cpu, memory = row.number("cpu_milli", _MAX_AMOUNT), row.number("memory_mib", _MAX_AMOUNT)
    gpus = row.number("num_gpu", MAX_GPUS)
    gpu_milli = row.number("gpu_milli", _MAX_AMOUNT) if gpus or row.text("gpu_milli") else 0
    if gpus and not 0 < gpu_milli <= WHOLE_GPU:
        raise row.error(f"gpu_milli is {gpu_milli}: a pod with GPUs needs 1 to {WHOLE_GPU} of each")
    models = {model.strip() for model in re.split("[|,;]", row.text("gpu_spec"))} if gpus else set()
    created = row.number("creation_time", _MAX_TIME) if timed else 0
    deleted = row.number("deletion_time", _MAX_TIME) if row.text("deletion_time") else None
    if deleted is not None and deleted < created:
        raise row.error(f"deletion_time {deleted} is before creation_time {created}")
    return Pod(name, cpu, memory, gpus, gpu_milli, tuple(sorted(models - {""})), created, deleted)
