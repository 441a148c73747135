"""Applies one group of a plan: its stops, and then its placements, whole or not at all."""

from collections.abc import Sequence
from typing import cast

from msgspec.structs import replace

from schedsvc.model.allocation import Allocation, Assignment, State
from schedsvc.model.base import Steps
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.model.plan import Group, Refusal, Stop
from schedsvc.model.rejection import APPLIER, Rejection
from schedsvc.model.task import Task, Terms
from schedsvc.placement import disruption, gangs, lifecycle
from schedsvc.placement.rules import Rules
from schedsvc.placement.task_run import SHORTEST_RUN, TaskRun
from schedsvc.placement.verify import place
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft

NO_SUCH_ALLOCATION = Rejection(APPLIER, "allocation_not_found", "no such allocation")
NOT_OWNER = Rejection(APPLIER, "not_owner", "the allocation belongs to another manager")
NOT_PREEMPTIBLE = Rejection(APPLIER, "not_preemptible", "the allocation is not preemptible")

_STOPS_PER_STEP = 64


def apply_group(
    draft: Draft, rules: Rules, group: Group, manager: str, joining: str = ""
) -> Steps[list[Allocation] | Refusal]:
    """Apply a group whole and return its placements, or leave the draft as it was.

    With `joining`, its placements wait as part of that nomination.
    """
    stops = Stop in map(type, group.operations)
    nomination, stopped = joining or draft.next_id(), draft.trial() if stops else draft
    if stops and (refusal := (yield from _stop_all(stopped, group, manager, nomination))):
        return refusal
    for waits in _ways_to_start(group, stops, bool(joining)):
        trial = stopped.trial()
        result = yield from _place_all(trial, rules, group, manager, nomination if waits else "")
        if not isinstance(result, Refusal):
            stopped.adopt(trial)
            if stops:
                draft.adopt(stopped)
            break
    return result


def _ways_to_start(group: Group, stops: bool, joins: bool) -> list[bool]:
    """Whether it waits, for each attempt in turn."""
    if group.reserve_ms is not None:
        return [False]
    if joins:
        return [True]
    return [False, True] if stops or group.may_wait else [False]


def _place_all(
    trial: Draft, rules: Rules, group: Group, manager: str, nomination: str
) -> Steps[list[Allocation] | Refusal]:
    lapse_ms = None if group.reserve_ms is None else trial.now_ms + group.reserve_ms
    numbered = [pair for pair in enumerate(group.operations) if isinstance(pair[1], Assignment)]
    assignments = cast(list[Assignment], [each for _, each in numbered])
    if group.gangs:
        terms = yield from _begin_gangs(trial, group, manager)
        assignments = [_on_terms(each, terms.get(each.workload)) for each in assignments]
    placed, rejection = yield from place_each(
        trial, rules, assignments, manager, nomination, lapse_ms
    )
    return Refusal(numbered[len(placed)][0], rejection) if rejection else placed


def place_each(
    draft: Draft,
    rules: Rules,
    assignments: Sequence[Assignment],
    manager: str,
    nomination: str = "",
    lapse_ms: int | None = None,
) -> Steps[tuple[list[Allocation], Rejection | None]]:
    """`place` for each in turn, up to the first that is rejected."""
    is_run = len(assignments) >= SHORTEST_RUN and lapse_ms is None
    run, placed = TaskRun(draft, rules, nomination), list[Allocation]()
    for each in assignments:
        result: Allocation | Rejection | None = run.put(each, manager) if is_run else None
        if result is None:
            run.end()
            result = place(draft, rules, each, manager, nomination, lapse_ms)
        if isinstance(result, Rejection):
            return placed, result
        placed.append(result)
        yield
    run.end()
    return placed, None


def _begin_gangs(trial: Draft, group: Group, manager: str) -> Steps[dict[str, Terms]]:
    """Returns the terms of each, by its name."""
    terms = {}
    tasks: dict[str, list[Task]] = {gang.name: [] for gang in group.gangs}
    for operation in group.operations:
        if isinstance(operation, Assignment) and operation.workload in tasks:
            tasks[operation.workload].append(operation.task)
    for index, gang in enumerate(group.gangs):
        try:
            spec = replace(gang, tasks=tuple(tasks[gang.name]))
            terms[gang.name] = (yield from gangs.begin(trial, spec, manager)).terms
        except InvalidArgumentError as error:
            raise error.within(f"gangs[{index}]") from None
    return terms


def _on_terms(member: Assignment, of_gang: Terms | None) -> Assignment:
    if of_gang is None or not member.workload:
        return member
    return replace(member, terms=gangs.with_stated(of_gang, member.terms))


def _stop_all(draft: Draft, group: Group, manager: str, nomination: str) -> Steps[Refusal | None]:
    """Launched work that no budget covers is stopped in bulk: no such stop bears on another."""
    batch: dict[str, tuple[Allocation, Allocation]] = {}

    def flush() -> None:
        if batch:
            draft.apply_all(list(batch.values()))
            batch.clear()

    for index, stop in enumerate(group.operations):
        if not isinstance(stop, Stop):
            continue
        cluster, key = draft.cluster, stop.allocation_id
        old = cluster.allocations.get(key)
        if old and key not in batch and _is_routine(cluster, old, stop, manager):
            new = lifecycle.told_to_stop(draft, old, stop.message, stop.evict, nomination)
            batch[key] = old, new
            if len(batch) < _STOPS_PER_STEP:
                continue
            flush()
        else:
            flush()
            if rejection := _stop(draft, stop, manager, nomination):
                return Refusal(index, rejection)
        yield
    flush()
    return None


def _is_routine(cluster: Cluster, allocation: Allocation, stop: Stop, manager: str) -> bool:
    is_launched = allocation.state in (State.ASSIGNED, State.RUNNING)
    may_go = is_launched and not _forbids(allocation, stop, manager)
    return may_go and not disruption.budgets_of(cluster, allocation)


def _forbids(allocation: Allocation, stop: Stop, manager: str) -> Rejection | None:
    if stop.evict and allocation.terms.non_preemptible:
        return NOT_PREEMPTIBLE.because(allocation.id)
    if not stop.evict and allocation.manager != manager:
        return NOT_OWNER.because(allocation.id)
    return None


def _stop(draft: Draft, stop: Stop, manager: str, nomination: str) -> Rejection | None:
    allocation = draft.cluster.allocations.get(stop.allocation_id)
    if allocation is None:
        # One that has already left is what the plan wanted.
        ended = draft.cluster.deleted_at(Allocation, stop.allocation_id) is not None
        return None if ended else NO_SUCH_ALLOCATION.because(stop.allocation_id)
    if rejection := _forbids(allocation, stop, manager):
        return rejection
    if stop.evict and (rejection := disruption.refusal(draft.cluster, [allocation])):
        return rejection
    lifecycle.stop(draft, allocation, stop.message, stop.evict, nomination)
    return None
