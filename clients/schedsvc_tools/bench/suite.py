"""What a benchmark is: a function from a `Run` to rows, with a line in `BENCHMARKS`."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

# In the order that they run. Each is "module:function" in this package.
BENCHMARKS = {
    "loops": "throughput:loops",
    "fractional": "throughput:fractional",
    "single": "throughput:single",
    "plain": "throughput:plain",
    "nomad": "throughput:beside_nomad",
    "spread": "throughput:spread",
    "anti-affinity": "throughput:anti_affinity",
    "shapes": "throughput:many_shapes",
    "enqueue": "throughput:enqueue",
    "full": "size:full",
    "reclaim": "queues:reclaim",
    "huge": "size:huge",
    "decision": "throughput:decision",
    "cycle": "calls:cycle",
    "stream": "calls:stream",
    "postgres": "throughput:postgres",
    "tracing": "throughput:tracing",
    "rollout": "rollout:rollout",
    "backlog": "queues:backlog",
    "stalls": "stalls:exit_waits",
    "growth": "growth:growth",
    "history": "history:history",
    "dashboard": "history:dashboard",
    "waits": "waits:waits",
    "forecasts": "forecasts:forecasts",
    "traces": "waits:trace_speed",
    "packing": "packing:packing",
    "mixes": "packing:other_mixes",
    "departures": "packing:departures",
    "small-fleets": "small_fleets:small_fleets",
    "partitions": "partitions:partitions",
    "bridge": "kubernetes:bridge",
}


@dataclass(frozen=True)
class Row:
    """One line of the report."""

    title: str
    measured: str
    target: str = ""
    met: bool | None = None
    """None where there is no target, or nothing to judge it by."""
    note: str = ""
    """What a reader needs to interpret the figure. Equal notes are printed once."""


class CannotRunError(Exception):
    """A program or a data set is missing. The benchmark is skipped, with this message."""


def on_all_cores(measure: Callable[..., T], *arguments: Iterable[Any]) -> Iterator[T]:
    """Like `map`, for results that do not depend on timing, and work that servers do most of."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        yield from pool.map(measure, *arguments)


@dataclass(frozen=True, eq=False)
class Run:
    """The settings of one run of the suite."""

    selected: tuple[str, ...] = tuple(BENCHMARKS)
    scale: float = 1.0
    with_peer: bool = True
    openb: Path | None = None
    queueing: Path = Path("../shared/queueing")
    released: Path = Path("tests/compat/released.tar.xz")
    _results: dict[Hashable, Any] = field(default_factory=dict)

    def scaled(self, full_size: int, least: int = 1) -> int:
        return max(least, round(full_size * self.scale))

    @property
    def nodes(self) -> int:
        return self.scaled(5000, least=20)

    @property
    def pods(self) -> int:
        return self.scaled(2000, least=20)

    def once(self, measure: Callable[..., T], *arguments: Hashable) -> T:
        """`measure(self, *arguments)`, measured only once however many rows need it."""
        key = (measure, arguments)
        if key not in self._results:
            self._results[key] = measure(self, *arguments)
        result: T = self._results[key]
        return result
