"""The default policy beside binpack on small fleets, which are drawn from the packing trace's."""

import random
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from schedsvc_tools.bench import packing
from schedsvc_tools.bench.suite import Row, Run, on_all_cores
from schedsvc_tools.local_server import LocalServer
from schedsvc_tools.replay.run import Outcome, replay
from schedsvc_tools.replay.trace import Pod, TraceNode, gpu_capacity

_STRIDES = (152, 100, 10)
"""Every so many of the trace's nodes: 8, 13 and 122 of them."""
_LISTS = ("default", "gpushare100", "gpuspec33", "cpu250", "multigpu50")
_WITHOUT_TIMES = "multigpu50"
_SEEDS = 10
_MAX_LOSS = 0.5
_POLICIES = ("", "binpack")


class _Figures(NamedTuple):
    """In percent. The last two are with departures."""

    allocated: float
    demand_placed: float
    time_served: float


def small_fleets(run: Run) -> Iterator[Row]:
    nodes, seeds = packing.gpu_nodes(run), range(run.scaled(_SEEDS))
    note = (
        f"The default policy, and in brackets binpack; the mean of seeds 0 to {seeds[-1]}. First "
        "the GPUs allocated at 100% load, without departures. Then, with departures, the GPU "
        f"demand placed and the GPU time served. {_WITHOUT_TIMES} has no times, so its pods take "
        "those of random pods of the default list."
    )
    lists = {name: _timed_pods(run, name) for name in _LISTS[: run.scaled(len(_LISTS))]}
    for stride in _STRIDES[: run.scaled(len(_STRIDES))]:
        fleet = nodes[::stride]
        for name, pods in lists.items():
            by_policy = zip(*on_all_cores(partial(_compare, fleet, pods), seeds), strict=True)
            pairs = list(zip(*map(_means, by_policy), strict=True))
            measured = "; ".join(f"{ours:.1f}% ({theirs:.1f})" for ours, theirs in pairs)
            met = all(ours >= theirs - _MAX_LOSS for ours, theirs in pairs)
            target = f"each binpack's - {_MAX_LOSS}"
            yield Row(f"Packing {len(fleet)} nodes, {name}", measured, target, met, note)


def _means(runs: Sequence[_Figures]) -> _Figures:
    return _Figures(*map(statistics.fmean, zip(*runs, strict=True)))


def _timed_pods(run: Run, name: str) -> list[Pod]:
    if name != _WITHOUT_TIMES:
        return packing.pod_list(run, name, timed=True)
    pods = packing.pod_list(run, name)
    others = random.Random(0).choices(packing.pod_list(run, "default", timed=True), k=len(pods))
    pairs = zip(pods, others, strict=True)
    return [replace(pod, created=other.created, deleted=other.deleted) for pod, other in pairs]


def _compare(nodes: Sequence[TraceNode], trace: Sequence[Pod], seed: int) -> list[_Figures]:
    """The default policy learns, so each of its runs is the first on a server. Binpack follows."""
    pods = packing.arrivals(trace, gpu_capacity(nodes), seed)
    staying = _by_policy(nodes, packing.until_full(nodes, pods), timed=False)
    leaving = (each.figures() for each in _by_policy(nodes, pods, timed=True))
    return [
        _Figures(allocated, timed["gpu_demand_placed"] or 0, timed["gpu_time_served"] or 0)
        for allocated, timed in zip(map(packing.allocation, staying), leaving, strict=True)
    ]


def _by_policy(nodes: Sequence[TraceNode], pods: Sequence[Pod], *, timed: bool) -> list[Outcome]:
    with LocalServer() as server, server.client() as client:
        return [
            replay(client, nodes, pods, policy=policy, timed=timed, speedup=packing.SPEEDUP)
            for policy in _POLICIES
        ]
