"""Sends a trace's pods to a server, and keeps what became of them."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from schedsvc.v1.task_pb2 import TaskSpec
from schedsvc_client import Client, report
from schedsvc_tools.errors import ToolError
from schedsvc_tools.replay.trace import Pod, TraceNode, gpu_capacity
from schedsvc_tools.sandbox import register_fleet

DEFAULT_BATCH = 100


class Event(NamedTuple):
    time: float
    departs: bool
    pod: Pod


class Spot(NamedTuple):
    allocation_id: str
    node: str
    gpus: list[int]


class Point(NamedTuple):
    """The state after an event, in thousandths of a GPU."""

    time: float
    load: int
    """What the pods that have come, and not gone, ask for, placed or not."""
    allocated: int


@dataclass
class Outcome:
    policy: str
    capacity: int
    pods: Sequence[Pod]
    timed: bool
    spots: dict[str, Spot] = field(default_factory=dict)
    curve: list[Point] = field(default_factory=list)
    seconds: float = 0.0

    def percent(self, gpu_milli: float) -> float:
        return 100 * gpu_milli / self.capacity if self.capacity else 0.0

    def allocation_at(self, load: int) -> float | None:
        """Mean allocation while the load rounds to `load` percent, or else to a point beside."""
        for slack in (0, 1):
            near = [p for p in self.curve if abs(round(self.percent(p.load)) - load) <= slack]
            if near:
                return round(self.percent(statistics.fmean(p.allocated for p in near)), 3)
        return None

    def summary(self) -> dict[str, object]:
        return {
            "policy": self.policy or "default",
            "pods": len(self.pods),
            "placed": len(self.spots),
            "unplaced": len(self.pods) - len(self.spots),
            **{name: value and round(value, 3) for name, value in self.figures().items()},
            "seconds": round(self.seconds, 2),
        }

    def figures(self) -> dict[str, float | None]:
        """Percentages. Loads and allocations are of the fleet's GPUs."""
        return self._timed_figures() if self.timed else self._final_figures()

    def _final_figures(self) -> dict[str, float | None]:
        return {
            "arrived_load": self.percent(self.curve[-1].load),
            "allocation_at_100": self.allocation_at(100),
            "allocation_final": self.percent(self.curve[-1].allocated),
        }

    def _timed_figures(self) -> dict[str, float | None]:
        spans = [(a, b.time - a.time) for a, b in itertools.pairwise(self.curve)]
        asked = sum(point.load * length for point, length in spans)
        served = sum(point.allocated * length for point, length in spans)
        duration = self.curve[-1].time - self.curve[0].time
        demand = sum(pod.demand for pod in self.pods)
        placed = sum(pod.demand for pod in self.pods if pod.name in self.spots)
        return {
            "load_peak": self.percent(max(point.load for point in self.curve)),
            "allocation_peak": self.percent(max(point.allocated for point in self.curve)),
            "allocation_mean": self.percent(served / duration) if duration else None,
            "gpu_demand_placed": 100 * placed / demand if demand else None,
            "gpu_time_served": 100 * served / asked if asked else None,
        }


def check_policies(client: Client, policies: Sequence[str]) -> None:
    known = client.get_status().node_policies
    for policy in policies:
        if policy and policy not in known:
            raise ToolError(f"there is no policy {policy!r}: choose from {', '.join(known)}")


def replay(
    client: Client,
    nodes: Sequence[TraceNode],
    pods: Sequence[Pod],
    *,
    policy: str = "",
    timed: bool = False,
    speedup: float = 1.0,
    batch: int = DEFAULT_BATCH,
    advance: Callable[[int], None] = lambda _: None,
) -> Outcome:
    """A pod that fits nowhere when it arrives is dropped. `advance` is told of arrivals."""
    started = time.perf_counter()
    common = register_fleet(client, "replay", [each.message() for each in nodes])
    common.node_policy = policy
    outcome = Outcome(policy, gpu_capacity(nodes), pods, timed)
    events = _by_time(pods, speedup) if timed else [Event(0, False, pod) for pod in pods]
    load = allocated = 0
    for departs, run in _runs(events, batch):
        if departs:
            _depart(client, run, outcome.spots)
        else:
            outcome.spots.update(_arrive(client, run, common))
            advance(len(run))
        for event in run:
            change = -event.pod.demand if departs else event.pod.demand
            load += change
            allocated += change if event.pod.name in outcome.spots else 0
            outcome.curve.append(Point(event.time, load, allocated))
    outcome.seconds = time.perf_counter() - started
    if drift := client.audit().drift:
        raise ToolError(f"the audit found drift: {drift[0]}")
    return outcome


def _by_time(pods: Sequence[Pod], speedup: float) -> list[Event]:
    """At one moment, departures make room first. Pods that leave as they come go last."""
    origin = min(pod.created for pod in pods)
    ranked = []
    for pod in pods:
        arrival = (pod.created - origin) / speedup
        ranked.append((arrival, 1, Event(arrival, False, pod)))
        if pod.deleted is not None:
            departure = arrival + (pod.deleted - pod.created)
            ranked.append((departure, 0 if departure > arrival else 2, Event(departure, True, pod)))
    return [event for *_, event in sorted(ranked, key=lambda entry: entry[:2])]


def _runs(events: Sequence[Event], batch: int) -> Iterator[tuple[bool, list[Event]]]:
    for departs, alike in itertools.groupby(events, lambda event: event.departs):
        run = list(alike)
        for start in range(0, len(run), batch):
            yield departs, run[start : start + batch]


def _arrive(client: Client, run: list[Event], common: TaskSpec) -> dict[str, Spot]:
    reply = client.schedule(event.pod.message(common) for event in run)
    return {
        placement.name: Spot(
            placement.allocation_id,
            placement.node,
            sorted(int(grant.device_id.removeprefix("gpu-")) for grant in placement.devices),
        )
        for placement in reply.placements
    }


def _depart(client: Client, run: list[Event], spots: dict[str, Spot]) -> None:
    if leaving := [spots[event.pod.name] for event in run if event.pod.name in spots]:
        client.report_allocations(report(spot.allocation_id, "exited") for spot in leaving)
