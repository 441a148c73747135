"""A busy made-up fleet, with two weeks of past work, for `schedsvc demo --dashboard`."""

import itertools
from datetime import UTC, datetime, timedelta
from random import Random

from schedsvc.v1 import allocation_pb2
from schedsvc.v1.task_pb2 import Workload
from schedsvc_client import GPU, Client, assignment, node, queue, report, task, window, workload
from schedsvc_tools.words import now_ms

_HOUR_MS = 3_600_000
_QUOTAS = {"language": 160, "vision": 80, "speech": 48, "serving": 64}
_RESEARCH = ("language", "vision", "speech")
_KINDS = {
    "language": ("pretrain", "finetune", "eval"),
    "vision": ("segment", "diffusion"),
    "speech": ("transcribe", "voice"),
    "serving": ("chat", "embed", "rerank"),
}


class MadeUpFleet:
    """Plays the fleet's manager, and its teams."""

    def __init__(self, client: Client) -> None:
        self._client, self._random, self._numbers = client, Random(3), itertools.count(1)

    def start(self) -> None:
        client = self._client
        client.register_nodes(
            node(
                f"r{rack}-n{index}",
                cpu=96,
                memory="1Ti",
                gpus=8,
                gpu_model="H100" if rack <= 4 else "A100",
                gpu_memory="80Gi",
                labels={"rack": f"rack {rack}"},
                cordoned=(rack, index) == (5, 7),
            )
            for rack in range(1, 7)
            for index in range(1, 9)
        )
        client.put_queues(queue("research", quota={GPU: sum(_QUOTAS[q] for q in _RESEARCH)}))
        client.put_queues(
            queue(name, quota={GPU: gpus}, parent="research" * (name in _RESEARCH))
            for name, gpus in _QUOTAS.items()
        )
        start = datetime.now(UTC) + timedelta(hours=20)
        client.put_windows(
            window("firmware", start, timedelta(hours=2), selector={"rack": "rack 6"})
        )
        self._make_up_the_past()
        client.enqueue([self._workload() for _ in range(60)])

    def step(self) -> None:
        """Obeys the service, ends a little work, and keeps a few workloads waiting."""
        client, reports = self._client, []
        allocations = client.list_allocations()
        names = sorted({each.workload for each in allocations})
        ending = self._random.choice(names) if names and self._random.random() < 0.3 else None
        for each in allocations:
            if each.state == allocation_pb2.ALLOCATION_STATE_ASSIGNED:
                reports.append(report(each, "running"))
            elif each.state == allocation_pb2.ALLOCATION_STATE_STOPPING or (
                each.workload == ending and each.state == allocation_pb2.ALLOCATION_STATE_RUNNING
            ):
                reports.append(report(each, "exited"))
        client.report_allocations(reports)
        if len(client.list_workloads(pending_only=True)) < 5:
            client.enqueue(self._workload())

    def _workload(self) -> Workload:
        pick = self._random
        team = pick.choices(list(_QUOTAS), [4, 3, 2, 5])[0]
        name = f"{pick.choice(_KINDS[team])}-{next(self._numbers)}"
        count, gpus = pick.choice(
            list[tuple[int, float]]([(1, 1), (1, 2), (1, 4), (2, 8), (2, 8), (4, 8)])
        )
        if team == "serving":
            count, gpus = pick.choice([3, 5]), pick.choice([0.25, 0.5, 1])
        tasks = [task(f"{name}-{i}", cpu=8 * gpus, memory="64Gi", gpus=gpus) for i in range(count)]
        runtime_ms = pick.choice([1, 2, 6, 12]) * _HOUR_MS
        user = f"{team}-{pick.randint(1, 3)}"
        return workload(name, tasks, queue=team, user=user, max_runtime_ms=runtime_ms, requeue=True)

    def _make_up_the_past(self) -> None:
        """Work that is reported with an early start, and at once as ended."""
        facts, pick = [], self._random
        teams = [team for team, gpus in _QUOTAS.items() for _ in range(gpus // 8)]
        for number, team in enumerate(teams):
            past = assignment(
                task(f"past-{number}", cpu=64, gpus=8),
                f"r{number // 8 + 1}-n{number % 8 + 1}",
                queue=team,
                user=f"{team}-{pick.randint(1, 3)}",
            )
            start_ms = now_ms() - pick.randint(12, 24 * 24) * _HOUR_MS
            facts.append(report(f"past-{number}", "running", past, start_time_unix_ms=start_ms))
        self._client.report_allocations(facts)
        self._client.report_allocations(report(each.id, "exited") for each in facts)
