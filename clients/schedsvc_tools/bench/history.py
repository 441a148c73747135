"""The history with a million finished allocations, and the dashboard of a large fleet."""

import random
import subprocess
import sys
import time
from collections.abc import Iterator
from http.client import HTTPConnection
from importlib.util import find_spec
from urllib.parse import urlsplit

from schedsvc_client import GPU, Client, assignment, node, queue, report, task
from schedsvc_tools.bench.suite import CannotRunError, Row, Run
from schedsvc_tools.errors import ToolError
from schedsvc_tools.local_server import LocalServer
from schedsvc_tools.words import now_ms

_BATCH = 2000
_WEEK_MS = 7 * 86_400_000
_NOTE = (
    "Work of 200 users in 20 queues is reported with starts all over the last week, and then as "
    "ended. Memory is compared after a restart, with a tenth of the allocations and with all."
)


def history(run: Run) -> Iterator[Row]:
    count, memory = run.scaled(1_000_000, least=10 * _BATCH), []
    with LocalServer() as server, server.client(timeout=600) as client:
        client.register_nodes(node("n"))
        client.put_queues(queue(f"q{index}") for index in range(20))
        for first, last in ((0, count // 10), (count // 10, count)):
            for start in range(first, last, _BATCH):
                _finish_some(client, start)
            server.restart()
            memory.append(client.get_status().resident_memory_bytes / 2**20)
        started = time.perf_counter()
        sums = client.list_usage(("queue", "user"), since_time_unix_ms=now_ms() - _WEEK_MS)
        took = time.perf_counter() - started
    if len(sums) != 200:
        raise ToolError(f"the usage has {len(sums)} rows for 200 users")
    title = f"{count:,} finished allocations"
    yield Row(f"{title}: a week's usage", f"{took:.2f} s", "under 1 s", took < 1, _NOTE)
    measured = f"{memory[1]:.0f} MiB, against {memory[0]:.0f}"
    yield Row(f"{title}: memory", measured, "within 20%", memory[1] < 1.2 * memory[0], _NOTE)


def _finish_some(client: Client, start: int) -> None:
    pick, now = random.Random(start), now_ms()
    facts = [
        assignment(task("t", cpu=1), "n", queue=f"q{i % 20}", user=f"u{i}") for i in range(200)
    ]
    running = []
    for index in range(start, start + _BATCH):
        start_ms = now - pick.randrange(_WEEK_MS)
        running.append(
            report(f"a{index}", "running", facts[index % 200], start_time_unix_ms=start_ms)
        )
        running[-1].assignment.task.name = f"t{index}"
    client.report_allocations(running)
    client.report_allocations(report(each.id, "exited") for each in running)


def dashboard(run: Run) -> Iterator[Row]:
    if not find_spec("flask"):
        raise CannotRunError('it needs the extra "dashboard"')
    with LocalServer() as server, server.client(timeout=600) as client:
        client.register_nodes(
            node(f"n{i}", cpu=64, gpus=8, labels={"rack": f"r{i // 40}"}) for i in range(run.nodes)
        )
        client.put_queues(queue(f"q{index}", quota={GPU: 8}) for index in range(20))
        client.schedule(task(f"t{index}", cpu=4, gpus=4) for index in range(3 * run.nodes // 2))
        command = [sys.executable, "-P", "-m", "schedsvc", "dashboard", "--listen", "127.0.0.1:0"]
        with subprocess.Popen(
            [*command, "--server", server.address], stdout=subprocess.PIPE, text=True
        ) as page:
            try:
                assert page.stdout is not None
                connection = HTTPConnection(urlsplit(page.stdout.readline().split()[-1]).netloc)
                started = time.perf_counter()
                connection.request("GET", "/")
                tiles = connection.getresponse().read().count(b"/node?")
                took = time.perf_counter() - started
            finally:
                page.terminate()
    if tiles != run.nodes:
        raise ToolError(f"the page shows {tiles} of {run.nodes} nodes")
    yield Row("The dashboard's first page", f"{took:.2f} s", "under 2 s", took < 2)
