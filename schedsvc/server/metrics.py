"""Prometheus metrics, through OpenTelemetry. Imported only when they are turned on."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import Observation
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from prometheus_client import CollectorRegistry, Metric, ProcessCollector, start_http_server

from schedsvc.engine.engine import Engine
from schedsvc.server.address import TcpAddress, cannot_listen
from schedsvc.server.admission import Admission
from schedsvc.server.servicers.cycles import Cycles
from schedsvc.server.tracing import service_resource
from schedsvc.server.usage import measure_usage

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_SCRAPE_SECONDS = 30


class _Sampled(NamedTuple):
    """A metric that is read off the state at each scrape."""

    description: str
    labels: tuple[str, ...] = ()
    counter: bool = False


_SAMPLED = {
    "leader": _Sampled("1 while this server serves, 0 while it does not"),
    "revision": _Sampled("The last durable revision that this server knows"),
    "plan_queue_depth": _Sampled("Writes that wait for their turn"),
    "calls_in_progress": _Sampled("Calls that hold a slot", ("kind",)),
    "cycles": _Sampled("Open cycles"),
    "rejections": _Sampled("Rejected groups and unplaced tasks", ("call", "code"), counter=True),
    "nodes": _Sampled("Nodes", ("condition",)),
    "allocations": _Sampled("Live allocations"),
    "pending_tasks": _Sampled("Enqueued tasks that wait for a place", ("queue",)),
    "pending_workloads": _Sampled("Workloads that wait, by their main reason", ("code",)),
    "resource_capacity": _Sampled("What the nodes have", ("resource",)),
    "resource_used": _Sampled("What is in use now", ("resource",)),
    "queue_used": _Sampled("What a queue and those below it hold", ("queue", "resource")),
    "queue_quota": _Sampled("What a queue is guaranteed", ("queue", "resource")),
}
# A metric's one value, or its values by their label or tuple of labels.
_Values = int | Mapping[Any, int]


class Metrics:
    """One server's metrics. Create it on that server's event loop."""

    def __init__(self, engine: Engine, admission: Admission, cycles: Cycles) -> None:
        self._engine, self._admission, self._cycles = engine, admission, cycles
        self._loop = asyncio.get_running_loop()
        self._one_scrape = threading.Lock()
        self._sample: Mapping[str, _Values] = {}
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._provider = MeterProvider(
            [PrometheusMetricReader(scope_info_enabled=False, registry=self._registry)],
            service_resource(),
            AlwaysOffExemplarFilter(),
            shutdown_on_exit=False,
        )
        meter = self._provider.get_meter("schedsvc")
        self._calls = meter.create_histogram(
            "schedsvc.call_duration",
            "s",
            "Calls with one reply, from their turn to their end",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )
        self._streams = meter.create_counter(
            "schedsvc.streams", "", "Streams of replies that ended"
        )
        commits = meter.create_histogram(
            "schedsvc.commit_duration",
            "s",
            "Group commits to the store",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )
        engine.journal.on_commit.append(commits.record)
        terms = meter.create_counter("schedsvc.leadership_terms", "", "Times it began to serve")
        engine.on_serving_change.append(lambda serving: terms.add(int(serving)))
        for name, sampled in _SAMPLED.items():
            arguments = (f"schedsvc.{name}", [self._observer(name)], "", sampled.description)
            if sampled.counter:
                meter.create_observable_counter(*arguments)
            else:
                meter.create_observable_gauge(*arguments)

    def listen(self, address: TcpAddress) -> TcpAddress:
        """Serves scrapes from a thread, and returns the real address."""
        try:
            self._http, _ = start_http_server(address.port, address.host, self)
        except OSError as error:
            raise cannot_listen(address, error) from None
        return TcpAddress(address.host, self._http.server_port)

    async def close(self) -> None:
        await asyncio.to_thread(self._http.shutdown)
        self._http.server_close()
        self._provider.shutdown()

    def record_call(self, method: str, code: str, seconds: float | None) -> None:
        if seconds is None:
            self._streams.add(1, {"method": method, "code": code})
        else:
            self._calls.record(seconds, {"method": method, "code": code})

    def collect(self) -> Iterable[Metric]:
        """Runs in the scrape's thread. Only the event loop may read the state."""
        with self._one_scrape:
            sampling = asyncio.run_coroutine_threadsafe(self._take_sample(), self._loop)
            self._sample = sampling.result(_SCRAPE_SECONDS)
            return list(self._registry.collect())

    def _observer(self, name: str) -> Callable[[object], Iterator[Observation]]:
        def observe(_options: object) -> Iterator[Observation]:
            values = self._sample.get(name, {})
            for key, value in values.items() if isinstance(values, Mapping) else [((), values)]:
                labels = key if isinstance(key, tuple) else (key,)
                yield Observation(value, dict(zip(_SAMPLED[name].labels, labels, strict=True)))

        return observe

    async def _take_sample(self) -> dict[str, _Values]:
        engine, cluster = self._engine, self._engine.durable.fork()
        sample: dict[str, _Values] = {
            "leader": int(engine.serving),
            "revision": cluster.revision,
            "plan_queue_depth": len(engine.writer.core.queue) if engine.writer else 0,
            "calls_in_progress": {slots.kind: slots.used for slots in self._admission.limited},
            "cycles": len(self._cycles),
            "rejections": dict(engine.rejections),
        }
        if not engine.serving:
            return sample  # So that a sum over replicas counts the fleet once.
        usage = await measure_usage(cluster)
        return sample | {
            "nodes": usage.nodes,
            "allocations": len(cluster.allocations),
            "pending_tasks": usage.pending_tasks,
            "pending_workloads": usage.pending_workloads,
            "resource_capacity": usage.capacity,
            "resource_used": usage.used,
            "queue_used": usage.queue_used,
            "queue_quota": usage.queue_quota,
        }
