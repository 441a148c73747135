"""The history as a trace for `simulate-trace`."""

import pytest

from schedsvc.v1.history_service_pb2 import HistoryEvent
from schedsvc_client import node, report, task, workload
from schedsvc_tools.history_trace import jobs_of, live_workloads
from tests.history.support import Fleet


@pytest.fixture
def fleet(start_server, tmp_path):
    fleet = Fleet(start_server, f"sqlite:///{tmp_path}/s.db")
    fleet.client.register_nodes(node("n", gpus=8))
    return fleet


def exported(client):
    ends = client.list_history(kind=HistoryEvent.KIND_ALLOCATION_ENDED)
    return [(e.job, e.runtime_s, e.tasks) for e in jobs_of(ends, live_workloads(client))]


@pytest.mark.parametrize(("resume_cost_ms", "runtime_s"), [(0, 70), (4000, 66), (None, 20)])
def test_a_runtime_is_the_work_that_was_kept(fleet, resume_cost_ms, runtime_s):
    terms = {"requeue": True, "resume_cost_ms": resume_cost_ms}
    fleet.client.enqueue(workload("long", task("long", gpus=8), **terms))
    fleet.report("long", "running")
    fleet.wait(50_000)
    fleet.client.enqueue(workload("urgent", task("urgent", gpus=8), priority=9))
    fleet.report("long", "exited")
    fleet.wait(3000)
    fleet.report("urgent", "failed")
    fleet.wait(20_000)
    fleet.report("long", "exited")
    assert exported(fleet.client) == [("long", runtime_s, 1), ("urgent", 3, 1)]


def test_only_work_that_ran_to_its_end_is_exported(fleet):
    client = fleet.client
    for name in ("whole", "cancelled", "unfinished"):
        client.enqueue(workload(name, [task(f"{name}-{index}", gpus=1) for index in range(2)]))
    client.schedule(workload(name, task(name, gpus=1)) for name in ("declined", "unlaunched"))
    fleet.wait(9000)
    for name in ("cancelled", "unfinished"):
        client.report_allocations(report(client.list_allocations(workload=name)[0], "exited"))
    client.cancel("cancelled")
    client.cancel("unlaunched", never_launched=True)
    for name, event in [("cancelled", "exited"), ("declined", "declined"), ("whole", "exited")]:
        fleet.report(name, event)
    assert exported(client) == [("whole", 9, 2)]
