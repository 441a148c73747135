"""How long work is expected to run, and when running work is expected to end.

A stated `max_runtime_ms` is believed. Without one, a guess is made from the user's finished work
when the task is placed, and kept in its allocation. Work that outlives either is pushed back.
"""

import math
import zlib

from schedsvc.model.allocation import Allocation
from schedsvc.model.memo import memo
from schedsvc.model.runtimes import NEVER_MS, PastRun, RunHistory
from schedsvc.model.task import Shape, Task, Terms
from schedsvc.state.cluster import Cluster

FIRST_GUESS_MS = 3_600_000
_LEAST_GUESS_MS = 60_000
_FIRST_GUESS_WEIGHT = 1
_DECAY = 0.85
"""What a run weighs beside the one after it."""
_SAME_SIZE_WEIGHT = 8
_SAME_STATEMENT_WEIGHT = 8


def run_of(shape: Shape, terms: Terms, length_ms: int = 0) -> PastRun:
    """A gang's terms must have its `min_tasks`, as those of its allocations do."""
    return PastRun(length_ms, _size_of(shape, terms.min_tasks or 1), terms.max_runtime_ms or 0)


@memo()
def _size_of(shape: Shape, tasks: int) -> int:
    devices = [each.count for each in shape.devices]
    return zlib.crc32(repr((tasks, shape.resources, devices)).encode())


def likely_runtime_ms(cluster: Cluster, shape: Shape, terms: Terms) -> int:
    """The best guess at a whole run. People state far more than they use, so a statement is only
    its upper bound."""
    history = cluster.run_histories.get(RunHistory.key_of(terms.queue, terms.user))
    if history is None:
        return terms.max_runtime_ms or FIRST_GUESS_MS
    return _guess(history, run_of(shape, terms))


@memo(8)
def _guess(history: RunHistory, run: PastRun) -> int:
    """A weighted mean of square roots: one run of a week does not outweigh thirty of a minute."""
    weights: float = _FIRST_GUESS_WEIGHT
    total, recency = weights * math.sqrt(run.stated_ms or FIRST_GUESS_MS), 1.0
    for past in history.runs:
        weight = recency * (_SAME_SIZE_WEIGHT if past.size == run.size else 1)
        if run.stated_ms and past.stated_ms == run.stated_ms:
            weight *= _SAME_STATEMENT_WEIGHT
        weights, total = weights + weight, total + weight * math.sqrt(past.length_ms)
        recency *= _DECAY
    return min(max(round((total / weights) ** 2), _LEAST_GUESS_MS), run.stated_ms or NEVER_MS)


def expected_stay_ms(cluster: Cluster, task: Task, terms: Terms, served_ms: int = 0) -> int:
    """How long a task that starts now is expected to keep its room. `served_ms` is what it has
    run before, if it resumes."""
    if task.replica is not None and _is_service(cluster, task):
        return NEVER_MS
    if terms.max_runtime_ms is not None:
        return _stated_stay_ms(terms, terms.max_runtime_ms, served_ms)
    runtime_ms = likely_runtime_ms(cluster, task.shape, terms)
    guess_ms = max(runtime_ms - served_ms, served_ms) + _resume_ms(terms, served_ms)
    return min(guess_ms, longest_stay_ms(cluster, task, terms, served_ms))


def longest_stay_ms(cluster: Cluster, task: Task, terms: Terms, served_ms: int = 0) -> int:
    """By what it states, or else by its queue's time limit. `NEVER_MS` if there is neither."""
    most_ms = terms.max_runtime_ms or time_limit_ms(cluster, task, terms)
    if most_ms is None or _is_service(cluster, task):
        return NEVER_MS
    return _stated_stay_ms(terms, most_ms, served_ms)


def time_limit_ms(cluster: Cluster, task: Task, terms: Terms) -> int | None:
    """How long its queue, and those above it, let a task run."""
    if terms.never_reclaimed:  # Another scheduler placed it, and only a higher priority stops it.
        return None
    least_ms = NEVER_MS
    for name in cluster.lineage(terms.queue) if cluster.queues else ():
        if queue := cluster.queues.get(name):
            own_ms = terms.max_runtime_ms if queue.enforce_max_runtime else None
            least_ms = min(least_ms, queue.max_runtime_ms or NEVER_MS, own_ms or NEVER_MS)
    return None if least_ms == NEVER_MS or _is_service(cluster, task) else least_ms


def out_of_time_ms(allocation: Allocation) -> int:
    """When a launched task reaches its time limit, or `NEVER_MS`."""
    if (limit_ms := allocation.time_limit_ms) is None:
        return NEVER_MS
    return allocation.start_ms + _stated_stay_ms(allocation.terms, limit_ms, allocation.served_ms)


def _is_service(cluster: Cluster, task: Task) -> bool:
    if task.replica is None:
        return False
    job = cluster.jobs.get(f"{task.shape.namespace}/{task.replica.job}")
    return job is None or not job.spec.batch


def recorded_stay_ms(cluster: Cluster, task: Task, terms: Terms, served_ms: int = 0) -> int:
    """What an allocation keeps. Where nothing is known, doubt favours the work that waits: a task
    is taken to be long beside a hold, and short if it was there before any."""
    stay_ms = expected_stay_ms(cluster, task, terms, served_ms)
    if stay_ms == FIRST_GUESS_MS and terms.max_runtime_ms is None and not cluster.holds:
        is_known = RunHistory.key_of(terms.queue, terms.user) in cluster.run_histories
        return stay_ms if is_known else _LEAST_GUESS_MS
    return stay_ms


def _stated_stay_ms(terms: Terms, stated_ms: int, served_ms: int) -> int:
    return max(stated_ms - served_ms, 0) + _resume_ms(terms, served_ms)


def _resume_ms(terms: Terms, served_ms: int) -> int:
    return (terms.resume_cost_ms or 0) if served_ms else 0


def served_ms(allocation: Allocation, now_ms: int) -> int:
    """How much of its work a launched task has done, in this allocation and those before it."""
    lost_ms = _resume_ms(allocation.terms, allocation.served_ms)
    return allocation.served_ms + max(now_ms - allocation.start_ms - lost_ms, 0)


def end_of(allocation: Allocation) -> tuple[int, int]:
    """When it is due to end, and the time from which it is expected to run as long again as it
    has. That is its start if the end is a guess, and the end itself if that was stated."""
    stay_ms, terms, start_ms = allocation.expected_ms, allocation.terms, allocation.start_ms
    if stay_ms == NEVER_MS or allocation.overdue or (stay_ms is None and allocation.task.replica):
        return NEVER_MS, NEVER_MS
    if terms.max_runtime_ms is None:
        return start_ms + (stay_ms or _LEAST_GUESS_MS), start_ms
    due_ms = start_ms + _stated_stay_ms(terms, terms.max_runtime_ms, allocation.served_ms)
    return due_ms, due_ms


def expected_end_ms(allocation: Allocation, now_ms: int) -> int:
    """Never before now. `NEVER_MS` for a service's replica, and for work that will not stop."""
    due_ms, since_ms = end_of(allocation)
    return max(due_ms, 2 * now_ms - since_ms)
