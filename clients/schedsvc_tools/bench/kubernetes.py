"""kube-scheduler, and schedsvc through its bridge, binding pods on a real control plane.

For each measurement the pods are created first, and then a fresh scheduler is started.
"""

import collections
import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, get_args

from schedsvc_tools.bench.suite import CannotRunError, Row, Run
from schedsvc_tools.control_plane import ControlPlane, Endpoint, control_plane, missing_programs
from schedsvc_tools.errors import ToolError
from schedsvc_tools.loadtest import workload
from schedsvc_tools.loadtest.workload import Scenario
from schedsvc_tools.local_server import LocalServer

SCENARIOS: tuple[Scenario, ...] = get_args(Scenario)
_TARGET = 3
_PODS = "/api/v1/namespaces/default/pods"
_DECISIONS = "scheduler_scheduling_algorithm_duration_seconds"
_METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
_TIMEOUT_SECONDS = 300
_WATCH_SECONDS = 60
_NOTE = (
    "Bound pods/s counts from the first bind to the last, as a watch sees them, with etcd and the "
    "API server on the same cores. schedsvc may decide ahead of its first bind, and writes its "
    "Scheduled events once binds let up; the seconds from launch to the last bind include start-up."
)

Scheduler = Callable[[], contextlib.AbstractContextManager[object]]


@dataclass(frozen=True)
class Binding:
    pods_per_second: float
    seconds_from_launch: float


class Fleet:
    """A control plane with the benchmark's nodes."""

    def __init__(self, plane: ControlPlane, nodes: int, pods: int) -> None:
        self._plane, self._api, self._pods = plane, plane.api, pods
        self._api.create_all("/api/v1/nodes", [_node(index) for index in range(nodes)])

    def kube_scheduler_binding(self, scenario: Scenario) -> Binding:
        return self._measure(scenario, "default-scheduler", self._plane.kube_scheduler)

    def bridge_binding(self, scenario: Scenario) -> Binding:
        return self._measure(scenario, "schedsvc", self._schedsvc)

    def kube_scheduler_decision_ms(self, percentage_to_score: int) -> float:
        """Its client is held to one request a second, so it has the cores to itself."""
        self._replace_pods("plain", "default-scheduler")
        started = self._plane.kube_scheduler(
            percentage_to_score=percentage_to_score, qps=1, burst=30
        )
        with started as (program, metrics):
            program.wait_until(lambda: _decisions(metrics)[0] >= self._pods, _TIMEOUT_SECONDS, 1)
            count, seconds = _decisions(metrics)
        return 1000 * seconds / count

    @contextlib.contextmanager
    def _schedsvc(self) -> Iterator[None]:
        environment = {k: v for k, v in os.environ.items() if not k.startswith("SCHEDSVC_")}
        with LocalServer() as server, (self._plane.folder / "bridge.log").open("w") as log:
            command = [sys.executable, "-P", "-m", "schedsvc", "kube-bridge"]
            command += ["--server", server.address, "--kubeconfig", str(self._plane.kubeconfig)]
            with subprocess.Popen(command, stdout=log, stderr=log, env=environment) as bridge:
                try:
                    yield
                finally:
                    bridge.kill()

    def _replace_pods(self, scenario: Scenario, scheduler_name: str) -> None:
        self._api.call("DELETE", f"{_PODS}?gracePeriodSeconds=0")
        shapes = enumerate(workload.shape_order(self._pods))
        self._api.create_all(_PODS, [_pod(*each, scenario, scheduler_name) for each in shapes])

    def _measure(self, scenario: Scenario, scheduler_name: str, start: Scheduler) -> Binding:
        self._replace_pods(scenario, scheduler_name)
        version = self._api.call("GET", f"{_PODS}?limit=1")["metadata"]["resourceVersion"]
        with ThreadPoolExecutor(1) as watcher:
            watching = watcher.submit(self._times_of_binds, version)
            launched = time.monotonic()
            with start():
                times = watching.result()
        if len(times) < self._pods:
            raise ToolError(f"{scheduler_name} bound only {len(times)} of {self._pods} pods")
        self._check_constraint(scenario, scheduler_name)
        return Binding((self._pods - 1) / (times[-1] - times[0]), times[-1] - launched)

    def _times_of_binds(self, version: str) -> list[float]:
        """Resumes its watch, which the API server drops if a busy machine keeps it waiting."""
        times: list[float] = []
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while len(times) < self._pods and time.monotonic() < deadline:
            query = f"fieldSelector=spec.nodeName%21%3D&resourceVersion={version}"
            path = f"{_PODS}?watch=1&timeoutSeconds={_WATCH_SECONDS}&{query}"
            with self._api.connect() as connection:
                watch = self._api.send(connection, "GET", path, accept=_METADATA_ONLY)
                while len(times) < self._pods and (line := watch.readline()):
                    event = json.loads(line)
                    if event["type"] == "ERROR":
                        raise ToolError(f"the watch of pods failed: {event['object']['message']}")
                    version = event["object"]["metadata"]["resourceVersion"]
                    if event["type"] == "ADDED":
                        times.append(time.monotonic())
        return times

    def _check_constraint(self, scenario: Scenario, scheduler_name: str) -> None:
        nodes = [pod["spec"]["nodeName"] for pod in self._api.call("GET", _PODS)["items"]]
        zones = collections.Counter(int(name.split("-")[1]) % workload.ZONES for name in nodes)
        counts = [zones[zone] for zone in range(workload.ZONES)]
        skewed = scenario == "spread" and max(counts) - min(counts) > 1
        crowded = scenario == "anti-affinity" and len(set(nodes)) < len(nodes)
        if skewed or crowded:
            raise ToolError(f"{scheduler_name} broke the pods' {scenario} rule")


@contextlib.contextmanager
def fleet(nodes: int, pods: int) -> Iterator[Fleet]:
    if missing := missing_programs():
        raise CannotRunError(f"not on PATH: {', '.join(missing)}")
    with control_plane() as plane:
        yield Fleet(plane, nodes, pods)


def bridge(run: Run) -> Iterator[Row]:
    """The like-for-like figure: both schedulers on one control plane."""
    if importlib.util.find_spec("kubernetes_asyncio") is None:
        raise CannotRunError("the bridge needs the `kube` extra")
    if not run.with_peer:
        raise CannotRunError("it is a comparison with kube-scheduler")
    with fleet(run.nodes, run.pods) as cluster:
        for scenario in SCENARIOS:
            theirs = cluster.kube_scheduler_binding(scenario)
            ours = cluster.bridge_binding(scenario)
            ratio = ours.pods_per_second / theirs.pods_per_second
            yield Row(
                f"Bound pods/s through the bridge, {scenario}, {run.nodes:,} nodes",
                f"{ours.pods_per_second:,.0f} against {theirs.pods_per_second:,.0f}: {ratio:.1f}x "
                f"({ours.seconds_from_launch:.1f} s against {theirs.seconds_from_launch:.1f} s "
                "from launch)",
                f"{_TARGET}x kube-scheduler",
                ratio >= _TARGET,
                _NOTE,
            )


def _decisions(metrics: Endpoint) -> tuple[int, float]:
    """The count and the total seconds of kube-scheduler's decisions so far."""
    lines = metrics.text("/metrics").splitlines()
    values = dict(line.rsplit(" ", 1) for line in lines if line.startswith(_DECISIONS))
    return int(values.get(f"{_DECISIONS}_count", 0)), float(values.get(f"{_DECISIONS}_sum", 0))


def _node(index: int) -> dict[str, Any]:
    cpu, memory = workload.node_shape(index)
    resources = {"cpu": cpu, "memory": memory, "pods": str(workload.TASKS_PER_NODE)}
    return {
        "metadata": {"name": workload.node_name(index), "labels": workload.node_labels(index)},
        "status": {
            "capacity": resources,
            "allocatable": resources,
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }


def _pod(index: int, shape: int, scenario: Scenario, scheduler_name: str) -> dict[str, Any]:
    cpu, memory = workload.TASK_SHAPES[shape]
    resources = {"requests": {"cpu": cpu, "memory": memory}}
    spec: dict[str, Any] = {
        "schedulerName": scheduler_name,
        "containers": [{"name": "main", "image": "never-pulled", "resources": resources}],
    }
    rule: dict[str, Any] = {"labelSelector": {"matchLabels": workload.LABELS}}
    if scenario == "spread":
        rule |= {"topologyKey": workload.ZONE, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
        spec["topologySpreadConstraints"] = [rule]
    elif scenario == "anti-affinity":
        rule |= {"topologyKey": workload.HOSTNAME}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": [rule]}
        spec["affinity"] = {"podAntiAffinity": required}
    return {"metadata": {"name": f"pod-{index}", "labels": workload.LABELS}, "spec": spec}
