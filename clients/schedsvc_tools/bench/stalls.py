"""How long an exit report waits while the server searches."""

import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

from schedsvc.v1.task_pb2 import Workload
from schedsvc_client import (
    GPU,
    Client,
    assignment,
    job,
    job_group,
    node,
    queue,
    report,
    task,
    workload,
)
from schedsvc_tools.bench.processor import processor_seconds, wait_until_quiet
from schedsvc_tools.bench.suite import Row, Run
from schedsvc_tools.local_server import LocalServer

_Search: TypeAlias = Callable[[], object]
_Setup: TypeAlias = Callable[[Run, Client], _Search]

_TARGET_MS = 50
_BYSTANDERS = 2000
_NOTE = (
    "The server's processor time from a report's call to its reply: the longest, of reports sent "
    "every 20 ms until the server is at rest. A large plan is verified in the writer, "
    "at a cost that is linear in its size; the report that waits for that has a row of its own."
)


def exit_waits(run: Run) -> Iterator[Row]:
    for title, setup in _SEARCHES.items():
        behind_search, behind_commit = _waits_ms(run, setup)
        yield _row(f"Exit report behind {title}", behind_search)
        if behind_commit > behind_search:
            yield _row("... and behind the commit of that plan", behind_commit)


def _row(title: str, wait_ms: float) -> Row:
    return Row(title, f"{wait_ms:.0f} ms", f"under {_TARGET_MS} ms", wait_ms < _TARGET_MS, _NOTE)


def _waits_ms(run: Run, setup: _Setup) -> tuple[float, float]:
    """The longest wait, apart from that of the report which was committed after the search's own
    write; and the wait of that one."""
    with LocalServer() as server, server.client(timeout=600) as client:
        bystanders = _bystanders(client, run.scaled(_BYSTANDERS, least=50))
        search = setup(run, client)
        wait_until_quiet(server)
        waits: dict[int, float] = {}
        with ThreadPoolExecutor(1) as pool:
            searching = pool.submit(search)
            for name in bystanders:
                before = processor_seconds(server)
                revision = client.report_allocations(report(name, "exited")).revision.number
                answered = processor_seconds(server)
                waits[revision] = 1000 * (answered - before)
                time.sleep(0.02)
                if searching.done() and processor_seconds(server) - answered < 0.002:
                    break
            own = getattr(getattr(searching.result(), "revision", None), "number", 0)
    behind_commit = waits.pop(min((each for each in waits if each > own), default=0), 0)
    return max(waits.values(), default=0), behind_commit


def _bystanders(client: Client, count: int) -> list[str]:
    """Work whose exits help no search."""
    names = [f"bystander-{index}" for index in range(count)]
    client.register_nodes(node("aside"))
    client.report_allocations(report(n, "running", assignment(task(n), "aside")) for n in names)
    return names


def _hard_gang(run: Run, client: Client) -> Workload:
    """No rack can take it, though each has room in total, and no two nodes are alike."""
    places = list(itertools.product(range(run.scaled(10, least=2)), range(16)))
    client.register_nodes(
        node(f"n{rack}-{i}", cpu=f"{64_000 - 50 * i}m", labels={"rack": f"r{rack}"})
        for rack, i in places
    )
    sizes = [40] * 12 + [28] * 5 + [27] * 4
    tasks = [task(f"member-{index}", cpu=size) for index, size in enumerate(sizes)]
    return workload("hard", tasks, required_level="rack")


def _enqueued_gang(run: Run, client: Client) -> _Search:
    gang = _hard_gang(run, client)
    return lambda: client.enqueue(gang)


def _scheduled_gang(run: Run, client: Client) -> _Search:
    gang = _hard_gang(run, client)
    return lambda: client.schedule(gang)


def _fill(run: Run, client: Client, nodes: int) -> int:
    """A fleet in which every core is taken. Returns how many there are."""
    nodes = run.scaled(nodes, least=4)
    client.register_nodes(node(f"n{index}", cpu=8) for index in range(nodes))
    placed = client.schedule(task(f"low-{index}", cpu=1) for index in range(8 * nodes)).placements
    client.report_allocations(report(each, "running") for each in placed)
    return len(placed)


def _urgent(count: int) -> list[Workload]:
    return [workload(f"high-{i}", task(f"high-{i}", cpu=1), priority=9) for i in range(count)]


def _preempting_batch(run: Run, client: Client) -> _Search:
    urgent = _urgent(_fill(run, client, 1000) // 4)
    return lambda: client.schedule(urgent, preempt=True)


def _preempting_backlog(run: Run, client: Client) -> _Search:
    urgent = _urgent(_fill(run, client, 1000) // 32)
    return lambda: client.enqueue(urgent)


def _what_if(run: Run, client: Client) -> _Search:
    urgent = _urgent(_fill(run, client, 5000) // 64)
    return lambda: client.simulate(urgent, preempt=True, nodes=node("supposed", cpu=8))


def _growing_job(run: Run, client: Client) -> _Search:
    def put(cpu: int) -> object:
        terms, update = {"priority": 9}, {"max_parallel": 50}
        return client.put_job(
            job("web", job_group("app", 50, task(cpu=cpu), terms=terms, update=update))
        )

    client.register_nodes(node(f"home-{index}", cpu=1) for index in range(50))
    put(1)
    while len(replicas := [e for e in client.list_allocations() if e.task.replica.job]) < 50:
        time.sleep(0.05)
    client.report_allocations(report(each, "running", healthy=True) for each in replicas)
    _fill(run, client, 1000)
    return lambda: put(4)


def _many_queues(run: Run, client: Client) -> _Search:
    count = run.scaled(1000, least=4)
    client.register_nodes(node(f"n{index}", cpu=8, gpus=8) for index in range(count // 2))
    client.put_queues(queue(f"q{index}", quota={GPU: 3}) for index in range(count))
    client.enqueue(
        workload(f"w{i}-{j}", task(f"t{i}-{j}", gpus=1), queue=f"q{i}")
        for i, j in itertools.product(range(count), range(8))
    )
    return lambda: client.put_queues(queue("q0", quota={GPU: 8}))


_SEARCHES: dict[str, _Setup] = {
    "an enqueued gang that no rack can take": _enqueued_gang,
    "that gang in a Schedule call": _scheduled_gang,
    "a Schedule call that preempts for 2,000 tasks": _preempting_batch,
    "a backlog that preempts for 250 tasks": _preempting_backlog,
    "a what-if with a new node, on 5,000 nodes": _what_if,
    "a job whose 50 replacements preempt": _growing_job,
    "a review of 1,000 queues": _many_queues,
}
