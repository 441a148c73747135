"""EASY backfill (Lifka, 1995), the textbook policy that waits are measured against.

Jobs start by age. The first that does not fit gets a reservation, and others may start only if they
do not delay it. A job without a requested time is guessed at the mean of its user's last two
(Tsafrir, Etsion and Feitelson, 2007), and the guess doubles whenever it is outlived.
"""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from schedsvc_tools.job_traces.schedule import Stint, Timetable
from schedsvc_tools.job_traces.trace import JobTrace, TraceJob

_FIRST_GUESS_S = 3600


def easy_schedule(trace: JobTrace) -> Timetable:
    """Each queue on its own nodes, or all in one pool with no regard to quotas."""
    fleet, timetable = trace.fleet, dict[TraceJob, list[Stint]]()
    pools = [list(fleet.nodes_by_queue)] if trace.pooled else [[q] for q in fleet.nodes_by_queue]
    for queues in pools:
        nodes = [node for queue in queues for node in fleet.nodes_of(queue)]
        jobs = [job for job in trace.jobs if job.queue in queues]
        timetable |= _Easy(nodes, fleet.gpus_per_node).run(jobs)
    return timetable


def _best_fit(free: Sequence[int], job: TraceJob) -> list[int]:
    """A node for each task, the fullest first. Empty if there are too few."""
    size = job.gpus_per_task
    roomy = sorted((room, node) for node, room in enumerate(free) if room >= size)
    chosen = [node for room, node in roomy for _ in range(room // size)][: job.tasks]
    return chosen if len(chosen) == job.tasks else []


class _Reservation:
    """When a job is expected to fit, and the room that there will be then."""

    def __init__(
        self, job: TraceJob, free: Sequence[int], ends: Iterable[tuple[float, TraceJob, list[int]]]
    ) -> None:
        self._size, self._room, self._time_s = job.gpus_per_task, list(free), -math.inf
        self._spare = sum(room // self._size for room in free) - job.tasks
        for end_s, other, nodes in sorted(ends, key=lambda end: end[0]):
            if self._spare >= 0 and end_s > self._time_s:
                break
            self._time_s = end_s
            self._add(nodes, other.gpus_per_task)

    def _add(self, nodes: Iterable[int], gpus: int) -> None:
        for node in nodes:
            self._spare += (self._room[node] + gpus) // self._size - self._room[node] // self._size
            self._room[node] += gpus

    def admit(self, job: TraceJob, nodes: Sequence[int], end_s: float) -> bool:
        """Whether the job may start there now. If so, the reservation allows for it."""
        if end_s > self._time_s:
            self._add(nodes, -job.gpus_per_task)
            if self._spare < 0:
                self._add(nodes, job.gpus_per_task)
                return False
        return True


class _Easy:
    """One set of nodes."""

    def __init__(self, nodes: Sequence[str], gpus_per_node: int) -> None:
        self._nodes, self._free, self._now_s = nodes, [gpus_per_node] * len(nodes), 0
        self._waiting: dict[TraceJob, None] = {}
        self._running: dict[TraceJob, tuple[int, list[int]]] = {}
        self._ends: list[tuple[int, int, TraceJob]] = []
        self._numbers: dict[TraceJob, int] = {}
        self._guesses: dict[TraceJob, float] = {}
        self._past: defaultdict[str, deque[int]] = defaultdict(lambda: deque(maxlen=2))

    def run(self, jobs: Sequence[TraceJob]) -> dict[TraceJob, list[Stint]]:
        arrivals, timetable = deque(jobs), {}
        self._numbers = {job: number for number, job in enumerate(jobs)}
        while arrivals or self._ends:
            times = [end[0] for end in self._ends[:1]] + (
                [arrivals[0].submit_s] if arrivals else []
            )
            self._now_s = min(times)
            while self._ends and self._ends[0][0] == self._now_s:
                job = heapq.heappop(self._ends)[2]
                timetable[job] = [self._finish(job)]
            while arrivals and arrivals[0].submit_s == self._now_s:
                job = arrivals.popleft()
                past = self._past[job.user or job.queue]
                self._guesses[job] = (sum(past) / len(past) or 1) if past else _FIRST_GUESS_S
                self._waiting[job] = None
            self._serve()
        return timetable

    def _expected_end_s(self, job: TraceJob, start_s: int) -> float:
        length_s = job.requested_s or self._guesses[job]
        while not job.requested_s and start_s + length_s <= self._now_s:
            length_s *= 2
        return start_s + length_s

    def _serve(self) -> None:
        first, reservation, unfit = None, None, set()
        for job in list(self._waiting) if any(self._free) else ():
            shape = job.tasks, job.gpus_per_task
            if shape in unfit or not (nodes := _best_fit(self._free, job)):
                first = first or job
                unfit.add(shape)
                continue
            if first and not reservation:
                ends = [(self._expected_end_s(j, t), j, n) for j, (t, n) in self._running.items()]
                reservation = _Reservation(first, self._free, ends)
            end_s = self._expected_end_s(job, self._now_s)
            if reservation is None or reservation.admit(job, nodes, end_s):
                self._start(job, nodes)

    def _start(self, job: TraceJob, nodes: list[int]) -> None:
        del self._waiting[job]
        self._running[job] = self._now_s, nodes
        for node in nodes:
            self._free[node] -= job.gpus_per_task
        heapq.heappush(self._ends, (self._now_s + job.runtime_s, self._numbers[job], job))

    def _finish(self, job: TraceJob) -> Stint:
        start_s, nodes = self._running.pop(job)
        for node in nodes:
            self._free[node] += job.gpus_per_task
        self._past[job.user or job.queue].append(job.runtime_s)
        return Stint(start_s, self._now_s, [self._nodes[node] for node in nodes])
