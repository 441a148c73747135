"""Callers that ask too much, or read too little."""

import itertools
import time
from collections import Counter

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from schedsvc.v1.allocation_service_pb2 import ReportAllocationsRequest
from schedsvc.v1.allocation_service_pb2_grpc import AllocationServiceStub
from schedsvc.v1.cluster_service_pb2 import KIND_ALLOCATION, WatchRequest
from schedsvc.v1.cluster_service_pb2_grpc import ClusterServiceStub
from schedsvc.v1.scheduler_service_pb2 import ScheduleRequest, ScheduleResponse
from schedsvc_client import report, task, workload
from schedsvc_client.errors import from_rpc_error
from schedsvc_tools.local_server import LocalServer
from tests.faults.load import PATIENCE_SECONDS, Load, read_watch, wait_until
from tests.faults.support import times


def test_a_stalled_watcher_holds_nobody_up_and_gets_an_error_not_a_gap():
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with (
        LocalServer(["--max-watch-events", "200"]) as server,
        Load(server.address) as load,
        grpc.insecure_channel(server.address, small_window) as channel,
    ):
        request = WatchRequest(send_initial_state=True, kinds=[KIND_ALLOCATION])
        stalled = ClusterServiceStub(channel).Watch(request)
        first = next(stalled)
        for _ in range(times(10, 30)):
            load.progress(100)
        with pytest.raises(grpc.RpcError) as end:
            read_watch(itertools.chain([first], stalled), load.history)
        assert end.value.code() == grpc.StatusCode.OUT_OF_RANGE
        load.progress()
    print(load.summary())


class Flood:
    """Calls that cost the server far more than their sender. Each places one task of no size."""

    def __init__(self, channel, load):
        self._load = load
        self._schedule = channel.unary_unary("/schedsvc.v1.SchedulerService/Schedule")
        self._names = (f"flood-{n}" for n in itertools.count())
        too_large = [workload("", task(f"large-{n}", cpu=100 + n)) for n in range(100)]
        self._ballast = ScheduleRequest(workloads=too_large).SerializeToString()
        self._calls = []

    def send(self):
        name = next(self._names)
        own = ScheduleRequest(request_id=name, workloads=[workload("", task(name))])
        # Joined messages merge.
        request = own.SerializeToString() + self._ballast
        self._calls.append(self._schedule.future(request, timeout=PATIENCE_SECONDS))

    def collect(self):
        """Waits for every answer, and counts them."""
        outcomes = Counter()
        calls, self._calls = self._calls, []
        for call in calls:
            outcomes[call.code().name] += 1
            if call.code() == grpc.StatusCode.OK:
                self._load.note_placements(ScheduleResponse.FromString(call.result()), 0, 0)
            else:
                assert from_rpc_error(call.exception()).retry_after, call.details()
        return outcomes

    def measure_capacity(self):
        began, served = time.monotonic(), 0
        while time.monotonic() - began < times(1, 5):
            for _ in range(16):
                self.send()
            served += self.collect()["OK"]
        return served / (time.monotonic() - began)


def test_ten_times_the_load_that_it_can_serve():
    flags = times(["--max-calls", "8"], [])
    with (
        LocalServer(flags) as server,
        Load(server.address, clients=2) as load,
        grpc.insecure_channel(server.address) as channel,
    ):
        flood = Flood(channel, load)
        capacity = flood.measure_capacity()
        count = max(500, int(10 * capacity * times(2, 30)))
        began = time.monotonic()
        for sent in range(count):
            time.sleep(max(0, began + sent / (10 * capacity) - time.monotonic()))
            flood.send()
            if sent == count // 2:
                probe = Probe(server)
        offered = count / (time.monotonic() - began)
        outcomes = flood.collect()
        served = outcomes["OK"] / (time.monotonic() - began)
        assert set(outcomes) == {"OK", "RESOURCE_EXHAUSTED"}
        health_seconds, report_seconds = probe.seconds()
        load.progress()
    print(
        f"capacity {capacity:.0f} calls/s, offered {offered:.0f}, served {served:.0f}: {outcomes}; "
        f"a health check took {health_seconds:.2f} s and an exit report {report_seconds:.2f} s"
    )
    print(load.summary())


class Probe:
    """One health check and one exit report, each with a single attempt."""

    def __init__(self, server):
        self._channel = grpc.insecure_channel(server.address)
        exit_ = ReportAllocationsRequest(reports=[report("unknown", "exited")])
        began = time.monotonic()
        self._calls = [
            HealthStub(self._channel).Check.future(HealthCheckRequest()),
            AllocationServiceStub(self._channel).ReportAllocations.future(exit_),
        ]
        self._seconds = {}
        for call in self._calls:
            call.add_done_callback(lambda c: self._seconds.update({c: time.monotonic() - began}))

    def seconds(self):
        with self._channel:
            wait_until(lambda: len(self._seconds) == 2, "the probes are answered")
        assert self._calls[0].result().status == HealthCheckResponse.SERVING
        assert self._calls[1].code() == grpc.StatusCode.OK
        return [self._seconds[call] for call in self._calls]
