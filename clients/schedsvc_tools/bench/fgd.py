"""Fragmentation gradient descent (Weng et al., USENIX ATC 2023), simulated as a baseline.

A node's fragmentation is the free GPU that the next pod could not use, averaged over the trace's
popular shapes, which FGD knows beforehand. Each pod goes where that grows least.
"""

import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from schedsvc_tools.replay.trace import WHOLE_GPU, Pod, TraceNode

_POPULAR = 0.95
"""The share of the trace's pods whose shapes are taken as typical."""

Ints = NDArray[np.int64]


def place_by_fgd(
    nodes: Sequence[TraceNode], trace: Sequence[Pod], arrivals: Sequence[Pod]
) -> Iterator[tuple[str, list[int]] | None]:
    """For each arrival its node and GPUs, or None if it fits nowhere."""
    nodes = random.Random(0).sample(nodes, len(nodes))
    fleet = _Fleet(nodes, _typical_shapes(trace))
    costs: dict[Pod, tuple[NDArray[np.float64], Ints, Ints]] = {}
    versions = np.zeros(len(nodes), np.int64)
    for pod in arrivals:
        shape = replace(pod, name="", created=0, deleted=None)
        if shape not in costs:
            costs[shape] = np.zeros(len(nodes)), np.zeros_like(fleet.free), versions - 1
        growth, after, costed_at = costs[shape]
        stale = np.flatnonzero(costed_at != versions)
        growth[stale], after[stale] = fleet.best_moves(pod, stale)
        costed_at[:] = versions
        row = int(growth.argmin())
        if growth[row] == np.inf:
            yield None
        else:
            versions[row] += 1
            yield nodes[row].name, fleet.move(pod, row, after[row])


def _typical_shapes(trace: Sequence[Pod]) -> list[tuple[Pod, int]]:
    counts = Counter(Pod("", p.cpu_milli, 0, p.gpus, p.gpu_milli, p.models) for p in trace)
    shapes = counts.most_common()
    covered = itertools.accumulate(count for _, count in shapes)
    return [
        pair
        for pair, total in zip(shapes, covered, strict=True)
        if total - pair[1] < _POPULAR * len(trace)
    ]


class _Fleet:
    def __init__(self, nodes: Sequence[TraceNode], typical: list[tuple[Pod, int]]) -> None:
        self._cpu = np.array([node.cpu_milli for node in nodes])
        self._memory = np.array([node.memory_mib for node in nodes])
        self._models = np.array([node.model for node in nodes])
        gpus = np.array([node.gpus for node in nodes])
        self.free: Ints = WHOLE_GPU * (np.arange(gpus.max()) < gpus[:, None])
        # To a pod without GPUs, every free GPU is a fragment: it needs no column.
        shapes = [(pod, count) for pod, count in typical if pod.gpus]
        self._cpus, self._counts, self._sizes = np.array(
            [(pod.cpu_milli, pod.gpus, pod.gpu_milli) for pod, _ in shapes]
        ).T
        self._weights = np.array([count * self._accepting(pod) for pod, count in shapes]).T
        self._total_weight = sum(count for _, count in typical)

    def _accepting(self, pod: Pod) -> NDArray[np.bool_]:
        return np.isin(self._models, pod.models) | (not pod.models)

    def _fragmentation(self, rows: Ints, cpu: Ints, free: Ints) -> Ints:
        large = free[:, :, None] >= self._sizes
        fits = (cpu[:, None] >= self._cpus) & (large.sum(axis=1) >= self._counts)
        usable = np.einsum("ng,ngs->ns", free, large) * fits * self._weights[rows]
        fragments: Ints = free.sum(axis=1) * self._total_weight - usable.sum(axis=1)
        return fragments

    def best_moves(self, pod: Pod, rows: Ints) -> tuple[NDArray[np.float64], Ints]:
        """For each row, its points for the best move, negated, and what its GPUs then have free."""
        free, cpu = self.free[rows], self._cpu[rows]
        large = free >= pod.gpu_milli
        fits = (cpu >= pod.cpu_milli) & (self._memory[rows] >= pod.memory_mib)
        fits &= large.sum(axis=1) >= pod.gpus
        if pod.models:
            fits &= self._accepting(pod)[rows]
        if pod.gpus == 1 and pod.gpu_milli < WHOLE_GPU:
            repeated = np.tril(free[:, :, None] == free[:, None, :], -1).any(axis=2)
            owner, gpu = np.nonzero(large & ~repeated & fits[:, None])
            taken = np.arange(free.shape[1]) == gpu[:, None]
        else:
            owner = np.flatnonzero(fits)
            taken = (large & (large.cumsum(axis=1) <= pod.gpus))[owner]
        left = free[owner] - taken * pod.gpu_milli
        grown = self._fragmentation(rows[owner], cpu[owner] - pod.cpu_milli, left)
        grown -= self._fragmentation(rows[owner], cpu[owner], free[owner])
        # As a kube-scheduler plugin, FGD gives whole points out of 100, and ties go by node order.
        points = np.floor(100 / (1 + np.exp(grown / self._total_weight / WHOLE_GPU)))
        by_growth = np.argsort(-points, kind="stable")
        best = by_growth[np.unique(owner[by_growth], return_index=True)[1]]
        growth = np.full(len(rows), np.inf)
        growth[owner[best]], free[owner[best]] = -points[best], left[best]
        return growth, free

    def move(self, pod: Pod, row: int, free: Ints) -> list[int]:
        gpus: list[int] = np.flatnonzero(self.free[row] != free).tolist()
        self.free[row] = free
        self._cpu[row] -= pod.cpu_milli
        self._memory[row] -= pod.memory_mib
        return gpus
