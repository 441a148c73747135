"""Whether ten times the queues, backlog or nominations cost about ten times as much."""

from collections.abc import Callable, Iterator

from schedsvc_client import Client, evict, group, node, place, queue, report, task, workload
from schedsvc_tools.bench.processor import cost_of
from schedsvc_tools.bench.suite import Row, Run
from schedsvc_tools.local_server import LocalServer

_MOST = 15
_EXITS_PER_CALL = 10
_NOTE = (
    "The server's processor time to take the work in, and then for exits in proportion, ten to a "
    "call, with all the background work that follows. The fleet grows with the work."
)


def growth(run: Run) -> Iterator[Row]:
    for title, (scenario, size) in _SCENARIOS.items():
        small = run.scaled(size, least=10)
        costs = [_cost(scenario, count) for count in (small, 10 * small)]
        ratio = costs[1] / costs[0]
        measured = f"{ratio:.1f}x: {costs[0]:.2f} s for {small:,}, {costs[1]:.2f} s"
        yield Row(f"Ten times the {title}", measured, f"under {_MOST}x", ratio < _MOST, _NOTE)


def _cost(scenario: Callable[[Client, int], None], size: int) -> float:
    with LocalServer() as server, server.client(timeout=600) as client:
        intake = cost_of(server, lambda: scenario(client, size))
        everyone = client.list_allocations()
        leaving = [each for each in everyone if each.evicted] or everyone[::10]

        def exits() -> None:
            for start in range(0, len(leaving), _EXITS_PER_CALL):
                batch = leaving[start : start + _EXITS_PER_CALL]
                client.report_allocations(report(each, "exited") for each in batch)

        return intake + cost_of(server, exits)


def _queues(client: Client, count: int) -> None:
    """A tree of three levels, whose leaves each have a quota and a backlog."""
    client.register_nodes(node(f"n{index}", cpu=10) for index in range(count // 2))
    client.put_queues(
        [
            *(queue(f"org{i}", quota={"cpu": 500}) for i in range(count // 100 + 1)),
            *(
                queue(f"d{i}", parent=f"org{i // 10}", quota={"cpu": 50})
                for i in range(count // 10 + 1)
            ),
            *(queue(f"q{i}", parent=f"d{i // 10}", quota={"cpu": 5}) for i in range(count)),
        ]
    )
    client.enqueue(
        workload(f"w{index}", task(f"t{index}", cpu=1), queue=f"q{index % count}")
        for index in range(8 * count)
    )


def _backlog(client: Client, count: int) -> None:
    """No two workloads are alike, and a tenth of them fit."""
    client.register_nodes(node(f"n{i}", cpu=10, memory="1Ti") for i in range(max(count // 100, 1)))
    client.enqueue(workload(f"w{i}", task(f"t{i}", cpu=1, memory=i + 1)) for i in range(count))


def _nominations(client: Client, count: int) -> None:
    """Each waits for the exit of its own victim."""
    client.register_nodes(node(f"n{index}", cpu=10) for index in range(count // 10))
    victims = client.schedule(task(f"old{i}", cpu=1) for i in range(count // 10 * 10)).placements
    client.submit_plan(
        group(evict(each), place(task(f"new-{each.name}", cpu=1), each.node)) for each in victims
    )


_SCENARIOS: dict[str, tuple[Callable[[Client, int], None], int]] = {
    "queues": (_queues, 100),
    "backlog": (_backlog, 1000),
    "nominations": (_nominations, 500),
}
