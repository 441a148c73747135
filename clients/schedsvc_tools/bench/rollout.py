"""What a rolling update costs as its job grows."""

import time
from collections.abc import Iterator

from schedsvc.v1.allocation_pb2 import ALLOCATION_STATE_ASSIGNED, ALLOCATION_STATE_STOPPING
from schedsvc.v1.cluster_service_pb2 import KIND_ALLOCATION, KIND_JOB, Event
from schedsvc.v1.job_pb2 import ROLLOUT_STATE_SUCCEEDED
from schedsvc_client import Client, job, job_group, node, report, task
from schedsvc_tools.bench.rates import audit
from schedsvc_tools.bench.suite import Row, Run
from schedsvc_tools.errors import ToolError
from schedsvc_tools.local_server import LocalServer

MAX_PARALLEL = 20
_MOST_RATIO = 12
_NOTE = (
    f"Every replica is replaced, {MAX_PARALLEL} at a time, on the same fleet at both sizes. A "
    "manager in another process watches, and reports each exit and each healthy start at once."
)


def rollout(run: Run) -> Iterator[Row]:
    count = run.scaled(1000, least=2)
    small, large = (_update_seconds(run.nodes, size) for size in (count, 10 * count))
    yield Row(
        f"Rolling update of {10 * count:,} replicas",
        f"{large:.1f} s; {count:,} replicas {small:.2f} s ({large / small:.1f}x)",
        f"about 10x: at most {_MOST_RATIO}x",
        large <= _MOST_RATIO * small,
        _NOTE,
    )


def _update_seconds(nodes: int, count: int) -> float:
    with LocalServer() as server, server.client() as client:
        client.register_nodes(node(f"node-{number}", cpu=32) for number in range(nodes))
        _roll_out(client, count, "old")
        started = time.perf_counter()
        _roll_out(client, count, "new")
        seconds = time.perf_counter() - started
        found = [(a.task.replica.index, a.task.replica.version) for a in client.list_allocations()]
        if sorted(found) != [(index, 2) for index in range(count)]:
            raise ToolError("the rollout did not end with each index once, at the new version")
        audit(server)
    return seconds


def _roll_out(client: Client, count: int, image: str) -> None:
    update = {"max_parallel": MAX_PARALLEL}
    group = job_group("app", count, task(cpu=1), payload={"image": image}, update=update)
    with client.watch(kinds=[KIND_ALLOCATION, KIND_JOB], timeout=1800) as watch:
        client.put_job(job("bench", group))
        for message in watch:
            if reports := [
                report(event.allocation, answer, healthy=True)
                for event in message.events
                if (answer := _answer(event))
            ]:
                client.report_allocations(reports)
            if any(event.job.rollout == ROLLOUT_STATE_SUCCEEDED for event in message.events):
                return


def _answer(event: Event) -> str:
    answers = {ALLOCATION_STATE_ASSIGNED: "running", ALLOCATION_STATE_STOPPING: "exited"}
    return answers.get(event.allocation.state, "")
