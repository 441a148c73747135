"""GPU packing on Alibaba's cluster-trace-gpu-v2023, by the protocol of Weng et al. (ATC 2023)."""

import itertools
import random
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import call
from pathlib import Path

from schedsvc_tools.bench.fgd import place_by_fgd
from schedsvc_tools.bench.pod_lists import DERIVED
from schedsvc_tools.bench.suite import CannotRunError, Row, Run, on_all_cores
from schedsvc_tools.errors import ToolError
from schedsvc_tools.local_server import LocalServer
from schedsvc_tools.replay.run import Outcome, Point, replay
from schedsvc_tools.replay.trace import Pod, TraceNode, gpu_capacity, read_nodes, read_pods

_RELEASED = {"default": 96.16, "gpushare100": 88.09, "gpuspec33": 95.06}
_MAX_LOSS = 0.1
"""The points by which packing may fall short of what the last release reached."""
_SEEDS = 5
SPEEDUP = 10_000
_INFLATED_LOAD = 1.3
_LAST_LOAD = 1.02
"""Nothing that arrives later bears on the figure at 100%."""


def packing(run: Run) -> Iterator[Row]:
    nodes = _fleet(run)
    seeds = range(run.scaled(_SEEDS))
    note = (
        f"The share of {len(nodes):,} nodes' GPUs that is allocated when the arrived load is 100%: "
        f"the mean of seeds 0 to {seeds[-1]}, with the default policy. FGD is simulated, on seed "
        "0, and knows the pod list beforehand."
    )
    for name, released in _RELEASED.items():
        pods = pod_list(run, name)
        runs = [until_full(nodes, arrivals(pods, gpu_capacity(nodes), seed)) for seed in seeds]
        jobs = [partial(_by_fgd, nodes, pods, runs[0]), *(partial(_replay, nodes, e) for e in runs)]
        baseline, *ours = map(allocation, on_all_cores(call, jobs))
        mean, target = statistics.fmean(ours), released - _MAX_LOSS
        measured = f"{mean:.2f}%; seed 0 {ours[0]:.2f}%, and with FGD {baseline:.2f}%"
        yield Row(f"Packing, {name}", measured, f"{target:.2f}%", mean >= target, note)


def other_mixes(run: Run) -> Iterator[Row]:
    nodes = _fleet(run)
    note = "Pod lists drawn from the published ones in other proportions; seed 0, at 100% load."

    def row(title: str) -> Row:
        source, derive = DERIVED[title]
        pods = derive(pod_list(run, source))
        arriving = until_full(nodes, arrivals(pods, gpu_capacity(nodes), seed=0))
        ours = allocation(_replay(nodes, arriving))
        baseline = allocation(_by_fgd(nodes, pods, arriving))
        measured = f"{ours:.2f}%; FGD {baseline:.2f}%"
        return Row(f"Packing, {title}", measured, "FGD's", ours > baseline, note)

    return on_all_cores(row, DERIVED)


def departures(run: Run) -> Iterator[Row]:
    nodes = _fleet(run)
    pods = arrivals(pod_list(run, "default", timed=True), gpu_capacity(nodes), seed=0)
    outcomes = on_all_cores(partial(_replay, nodes, pods, timed=True), ("", "binpack"))
    ours, theirs = (each.figures() for each in outcomes)
    note = (
        f"The default pod list, seed 0, with its own lifetimes and arrivals {SPEEDUP:,} times as "
        f"fast, so that the load peaks at {ours['load_peak']:.0f}%."
    )
    for name, title in (("gpu_demand_placed", "demand placed"), ("gpu_time_served", "time served")):
        mine, baseline = ours[name] or 0, theirs[name] or 0
        measured = f"{mine:.2f}%; binpack {baseline:.2f}%"
        yield Row(f"With departures: GPU {title}", measured, "binpack's", mine >= baseline, note)


def arrivals(pods: Sequence[Pod], capacity: int, seed: int) -> list[Pod]:
    """The pods shuffled, then thinned or topped up with copies to 130% of the GPU capacity."""
    rng = random.Random(seed)
    by_name = sorted(pods, key=lambda pod: pod.name)
    order = list(by_name)
    rng.shuffle(order)
    wanted, total = _INFLATED_LOAD * capacity, sum(pod.demand for pod in pods)
    if not total:
        raise ToolError("no pod of the trace asks for a GPU")
    if total >= wanted:
        while total > wanted:
            total -= order.pop(rng.randrange(len(order))).demand
        return order
    while total + min((copy := rng.choice(by_name)).demand, copy.gpu_milli) <= wanted:
        total += copy.demand
        order.append(replace(copy, name=f"{copy.name}-copy-{len(order)}"))
    return order


def until_full(nodes: Sequence[TraceNode], order: Sequence[Pod]) -> list[Pod]:
    loads = itertools.accumulate(pod.demand for pod in order)
    last = _LAST_LOAD * gpu_capacity(nodes)
    return [pod for pod, load in zip(order, loads, strict=True) if load - pod.demand <= last]


def allocation(outcome: Outcome) -> float:
    # On a very small fleet, one pod can carry the load past the 100% mark.
    return outcome.allocation_at(100) or outcome.percent(outcome.curve[-1].allocated)


def _by_fgd(nodes: Sequence[TraceNode], trace: Sequence[Pod], pods: Sequence[Pod]) -> Outcome:
    outcome = Outcome("", gpu_capacity(nodes), pods, timed=False)
    load = allocated = 0
    for pod, spot in zip(pods, place_by_fgd(nodes, trace, pods), strict=True):
        load += pod.demand
        if spot:
            allocated += pod.demand
        outcome.curve.append(Point(0, load, allocated))
    return outcome


def pod_list(run: Run, name: str, *, timed: bool = False) -> list[Pod]:
    return read_pods(_folder(run) / f"openb_pod_list_{name}.csv", timed=timed)


def gpu_nodes(run: Run) -> list[TraceNode]:
    return read_nodes(_folder(run) / "openb_node_list_gpu_node.csv")


def _replay(
    nodes: Sequence[TraceNode], pods: Sequence[Pod], policy: str = "", *, timed: bool = False
) -> Outcome:
    with LocalServer() as server, server.client() as client:
        return replay(client, nodes, pods, policy=policy, timed=timed, speedup=SPEEDUP)


def _folder(run: Run) -> Path:
    if run.openb is None:
        raise CannotRunError("give the folder of the trace with --openb")
    return run.openb


def _fleet(run: Run) -> list[TraceNode]:
    return gpu_nodes(run)[:: round(1 / run.scale)]
