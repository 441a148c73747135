"""Plays a job trace on the real core and a stepped clock, as a manager that obeys at once."""

import heapq
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from typing import Literal, NamedTuple

from msgspec.structs import replace

from schedsvc.cli.errors import CommandError
from schedsvc.codec.nodes import read_node
from schedsvc.codec.queues import read_queue
from schedsvc.codec.tasks import TaskReader
from schedsvc.core import node_manager
from schedsvc.core.clock import SteppedClock
from schedsvc.core.controllers import standard_controllers
from schedsvc.core.core import Core
from schedsvc.core.facts.reports import apply_reports
from schedsvc.core.options import EngineOptions
from schedsvc.core.write import Write
from schedsvc.model.allocation import Allocation, Event, Report, State
from schedsvc.model.base import DEFAULT, Steps
from schedsvc.model.task import Shape, Task, Terms
from schedsvc.model.workload import WorkloadSpec
from schedsvc.placement.rules import Rules
from schedsvc.planning.queues import put_queues
from schedsvc.planning.workloads import enqueue
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc_client import GPU, node, queue, task
from schedsvc_tools.job_traces.schedule import Stint, Timetable
from schedsvc_tools.job_traces.trace import JobTrace, TraceJob

_RESUMES_PER_LEAST_RUN = 5
_LEAST_RUN_MS = 300_000


class TracePolicy(NamedTuple):
    """What an operator may vary."""

    order: Literal["arrival", "shortest"] = "arrival"
    resume_ms: int | None = None
    """If set, every job resumes from a checkpoint at this cost."""

    @property
    def suspend_after_ms(self) -> int | None:
        if self.resume_ms is None or self.order != "shortest":
            return None
        return max(_RESUMES_PER_LEAST_RUN * self.resume_ms, _LEAST_RUN_MS)


class _Progress:
    """What only the manager knows of a job: how much of it is left. Times are service time."""

    def __init__(self, job: TraceJob) -> None:
        self.job, self.left_ms = job, 1000 * job.runtime_s
        self.stints: list[Stint] = []
        self.members: dict[str, str] = {}
        """The node of each running task, by allocation id."""
        self.start_ms = self.end_ms = 0


class TracePlayer:
    """It launches what is assigned, stops what is evicted, and reports each exit on time."""

    def __init__(self, trace: JobTrace, policy: TracePolicy) -> None:
        self._trace, self._policy, self._clock = trace, policy, SteppedClock()
        rules, options = Rules(), EngineOptions(clock=self._clock, on_fault=_raise)
        self._reader, self._shape = TaskReader(rules.policies), cache(self._read_shape)
        controllers = standard_controllers(rules, options)
        self.core = Core(Cluster("trace"), controllers, options, self._watch)
        self._offset_ms = self.core.now_ms() - 1000 * trace.jobs[0].submit_s
        self._jobs = [_Progress(job) for job in trace.jobs]
        self._arrivals = deque(range(len(trace.jobs)))
        self._ends: list[tuple[int, int]] = []
        """A heap of times and job numbers. An entry is stale if its job was stopped before."""
        self._evicted: dict[int, None] = {}
        self._unfinished = len(trace.jobs)

    def play(
        self,
        advance: Callable[[int], None] = lambda _: None,
        waits: Callable[[TraceJob, str], None] = lambda _job, _workload: None,
    ) -> Timetable:
        """`advance` is told how many more jobs have finished, and `waits` of each job that did not
        start when it was submitted."""
        self.core.commit(Write(self._set_up))
        while self._unfinished:
            self._clock.advance(self._next_ms() - self.core.now_ms())
            finished, arrived = self._take_finished(), self._take_arrivals()
            self._report_exits(finished)
            if arrived:
                self._enqueue(arrived)
            self.core.run_due()
            while self._evicted:
                evicted, self._evicted = self._evicted, {}
                self._report_exits([self._jobs[number] for number in evicted])
                self.core.run_due()
            for number in arrived:
                if str(number) in self.core.head.pending_by_workload:
                    waits(self._jobs[number].job, str(number))
            if finished:
                self._unfinished -= len(finished)
                advance(len(finished))
        return {each.job: each.stints for each in self._jobs}

    def _set_up(self, draft: Draft) -> Steps[None]:
        fleet, policy = self._trace.fleet, self._policy
        queues, nodes = [], []
        for name, count in fleet.nodes_by_queue.items():
            quota = {GPU: count * fleet.gpus_per_node} if self._trace.pooled else {}
            message = queue(name, quota=quota, order=policy.order, skip_user_turns=True)
            queues.append(replace(read_queue(message), suspend_after_ms=policy.suspend_after_ms))
            for machine in fleet.nodes_of(name):
                labels = {"queue": name}
                nodes.append(read_node(node(machine, gpus=fleet.gpus_per_node, labels=labels)))
        yield from node_manager.register_all(draft, nodes, DEFAULT)
        yield from put_queues(draft, queues)

    def _next_ms(self) -> int:
        times = [self._ends[0][0]] if self._ends else []
        if self._arrivals:
            times.append(self._submit_ms(self._arrivals[0]))
        if (due_ms := self.core.next_due()) is not None:
            times.append(due_ms)
        if not times:
            workload = min(self.core.head.workloads.values(), key=lambda each: each.ticket)
            reason = workload.reason.message if workload.reason else "no reason is on record"
            raise CommandError(f"job {self._jobs[int(workload.name)].job.name} is stuck: {reason}")
        return min(times)

    def _submit_ms(self, number: int) -> int:
        return self._offset_ms + 1000 * self._jobs[number].job.submit_s

    def _take_finished(self) -> list[_Progress]:
        finished: dict[int, _Progress] = {}
        while self._ends and self._ends[0][0] <= self.core.now_ms():
            end_ms, number = heapq.heappop(self._ends)
            if self._jobs[number].members and self._jobs[number].end_ms == end_ms:
                finished[number] = self._jobs[number]
        return list(finished.values())

    def _take_arrivals(self) -> list[int]:
        arrived = []
        while self._arrivals and self._submit_ms(self._arrivals[0]) <= self.core.now_ms():
            arrived.append(self._arrivals.popleft())
        return arrived

    def _enqueue(self, numbers: Sequence[int]) -> None:
        specs = [self._workload(number, self._jobs[number].job) for number in numbers]
        self.core.commit(Write(lambda draft: enqueue(draft, specs, DEFAULT)))

    def _workload(self, number: int, job: TraceJob) -> WorkloadSpec:
        shape = self._shape(job.gpus_per_task, "" if self._trace.pooled else job.queue)
        terms = Terms(
            job.queue,
            min_tasks=job.tasks,
            max_runtime_ms=job.requested_s and 1000 * job.requested_s,
            user=job.user,
            requeue=True,
            resume_cost_ms=self._policy.resume_ms,
        )
        tasks = tuple(Task(f"{number}-{index}", shape) for index in range(job.tasks))
        return WorkloadSpec(str(number), tasks, terms)

    def _read_shape(self, gpus: int, only_queue: str) -> Shape:
        selector = {"queue": only_queue} if only_queue else None
        return self._reader.shape(task("task", gpus=gpus, node_selector=selector).spec)

    def _report_exits(self, leaving: Sequence[_Progress]) -> None:
        reports = [Report(member, Event.EXITED) for each in leaving for member in each.members]
        for progress in leaving:
            self._end_stint(progress)
        if reports:
            self.core.commit(Write(lambda draft: apply_reports(draft, reports, DEFAULT)))

    def _end_stint(self, progress: _Progress) -> None:
        now_ms, nodes = self.core.now_ms(), list(progress.members.values())
        progress.members = {}
        if now_ms > progress.start_ms or now_ms == progress.end_ms:
            start_s, end_s = ((ms - self._offset_ms) / 1000 for ms in (progress.start_ms, now_ms))
            progress.stints.append(Stint(start_s, end_s, nodes))
            if self._policy.resume_ms is not None:
                progress.left_ms = min(progress.left_ms, progress.end_ms - now_ms)

    def _watch(self, commit: Draft) -> Steps[None]:
        for _, new in commit.changes:
            if type(new) is Allocation:
                if new.state is State.ASSIGNED:
                    self._launch(int(new.workload), new)
                elif new.state is State.STOPPING:
                    self._evicted[int(new.workload)] = None
        yield from ()

    def _launch(self, number: int, member: Allocation) -> None:
        progress = self._jobs[number]
        if not progress.members:
            resume_ms = (self._policy.resume_ms or 0) if progress.stints else 0
            progress.start_ms = self.core.now_ms()
            progress.end_ms = progress.start_ms + resume_ms + progress.left_ms
            heapq.heappush(self._ends, (progress.end_ms, number))
        progress.members[member.id] = member.node


def _raise(_culprit: str, error: Exception) -> None:
    raise error
