"""Carries out a step on a draft, through the pending queue and the applier's own checks."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from msgspec.structs import replace

from schedsvc.model.allocation import Allocation, Assignment
from schedsvc.model.base import Steps
from schedsvc.model.rejection import Rejection
from schedsvc.model.task import Shape, Task, Terms
from schedsvc.model.workload import PendingTask, WorkloadSpec
from schedsvc.placement import disruption, lifecycle
from schedsvc.placement.affordability import bound_checks
from schedsvc.placement.node_choice import best_node
from schedsvc.placement.quota import over_quota, queue_refusal, quota_charge
from schedsvc.placement.rules import Rules
from schedsvc.placement.time_checks import time_checks
from schedsvc.placement.verify import name_taken, place
from schedsvc.planning.jobs.verdict import Discard, Launch, Promote, Refit, Replace, Retire, Step
from schedsvc.planning.schedule import schedule
from schedsvc.planning.workloads import enqueue
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon

SEARCHING = "it waits for a search for victims"


class Replacement(NamedTuple):
    """A replica that fits only if other work is evicted."""

    spec: WorkloadSpec
    manager: str
    predecessor_id: str


Preemptor: TypeAlias = Callable[[Draft, Replacement], Steps[bool | None]]
"""Places a replacement on a draft where its predecessor is stopping, and says whether it could.
None means that it has no answer yet."""


def preempt_now(rules: Rules, draft: Draft, replacement: Replacement) -> Steps[bool | None]:
    """For a draft that no write waits for."""
    outcome = yield from schedule(draft, rules, [replacement.spec], replacement.manager, True)
    return bool(outcome.placed)


def preempt_later(_draft: Draft, _replacement: Replacement) -> Steps[bool | None]:
    yield from ()
    return None


def workload_of(task: Task) -> str:
    """Each seat is a workload of one task."""
    return f"{task.key} canary" if task.canary else task.key


def take(
    draft: Draft, rules: Rules, step: Step, manager: str, preemptor: Preemptor = preempt_later
) -> Steps[str]:
    """Returns what stands in the step's way, if anything does. The draft is then as it was."""
    match step:
        case Retire(allocation, why):
            lifecycle.stop(draft, allocation, why)
        case Discard(record):
            draft.remove(record)
        case Launch():
            return (yield from _launch(draft, step, manager))
        case Refit():
            return (yield from _refit(draft, rules, step))
        case Promote():
            return (yield from _promote(draft, step))
        case Replace(allocation, task, terms, why, drains):
            if drains and (rejection := disruption.refusal(draft.cluster, [allocation])):
                return rejection.message
            return (
                yield from stop_and_place(
                    draft, rules, allocation, task, terms, manager, preemptor, why
                )
            )
    return ""


def _obstacle(cluster: Cluster, task: Task, terms: Terms, manager: str) -> str:
    """What would make the pending queue refuse a seat's workload."""
    name, pending = workload_of(task), cluster.pending.get(PendingTask.key_of(task))
    if (known := cluster.workloads.get(name)) and known.manager != manager:
        return f"workload {name} belongs to manager {known.manager}"
    if pending and pending.workload != name:
        return f"{task.key} already waits in workload {pending.workload}"
    rejection = queue_refusal(cluster, terms)
    return rejection.message if rejection else ""


def _spec_of(task: Task, terms: Terms) -> WorkloadSpec:
    """A replica has its template's terms, and inherits none from its predecessor."""
    return WorkloadSpec(workload_of(task), (task,), terms, resets_terms=True)


def _enqueue(draft: Draft, task: Task, terms: Terms, manager: str) -> Steps[None]:
    """For a task that is placed, this keeps the record by which it returns to its queue if its
    placement is declined or withdrawn."""
    return enqueue(draft, [_spec_of(task, terms)], manager)


def _launch(draft: Draft, step: Launch, manager: str) -> Steps[str]:
    task = step.task
    if rejection := name_taken(draft.cluster, task):
        return rejection.message
    if obstacle := _obstacle(draft.cluster, task, step.terms, manager):
        return obstacle
    yield from _enqueue(draft, task, step.terms, manager)
    if step.avoid:
        draft.put(draft.cluster.pending[PendingTask.key_of(task)], declined_on=(step.avoid,))
    return ""


def stop_and_place(
    draft: Draft,
    rules: Rules,
    predecessor: Allocation | None,
    task: Task,
    terms: Terms,
    manager: str,
    preemptor: Preemptor,
    why: str = "",
) -> Steps[str]:
    """Both or neither. The task starts at once where there is room. Failing that it waits for
    room that is being freed, such as its predecessor's, and only failing that does it preempt."""
    if obstacle := _obstacle(draft.cluster, task, terms, manager):
        return obstacle
    trial = draft.trial()
    if predecessor:
        lifecycle.stop(trial, predecessor, why)
    if obstacle := _place_unopposed(trial, rules, task, terms, manager):
        spec = _spec_of(task, terms)
        replacement = Replacement(spec, manager, predecessor.id if predecessor else "")
        if not (is_placed := (yield from preemptor(trial, replacement))):
            return SEARCHING if is_placed is None else obstacle
    yield from _enqueue(trial, task, terms, manager)
    draft.adopt(trial)
    return ""


def _place_unopposed(draft: Draft, rules: Rules, task: Task, terms: Terms, manager: str) -> str:
    workload = workload_of(task)
    member = Assignment(task, "", (), workload, terms)
    for horizon in (Horizon.NOW, Horizon.LATER):
        compiled = rules.compiled(task.shape, horizon)
        timed = time_checks(draft.cluster, rules, horizon, member, draft.now_ms)
        checks = timed + bound_checks(draft.cluster, compiled, terms)
        if node := best_node(draft.cluster, compiled, checks, member, draft.now_ms):
            nomination = draft.next_id() if horizon is Horizon.LATER else ""
            assignment = Assignment(task, node.name, (), workload, terms)
            placed = place(draft, rules, assignment, manager, nomination)
            return placed.message if isinstance(placed, Rejection) else ""
    return compiled.summarize(draft.cluster, checks).message


def _refit(draft: Draft, rules: Rules, step: Refit) -> Steps[str]:
    old, terms, shape = step.allocation, step.terms, step.task.shape
    if obstacle := _obstacle(draft.cluster, step.task, terms, old.manager):
        return obstacle
    if (shape, terms) != (old.task.shape, old.terms):
        without_it = draft.trial()
        without_it.remove(old)
        if rejection := _objection(without_it.cluster, rules, old, shape, terms):
            return rejection.message
    task = replace(step.task, reference=old.task.reference)
    draft.put(old, task=task, terms=terms, workload=workload_of(task))
    yield from _enqueue(draft, task, terms, old.manager)
    return ""


def _objection(
    cluster: Cluster, rules: Rules, old: Allocation, shape: Shape, terms: Terms
) -> Rejection | None:
    """Only what the change brings counts: a node that was cordoned since does not."""
    node = cluster.nodes.get(old.node)
    if node is not None and shape != old.task.shape:
        before = rules.compiled(old.task.shape, Horizon.LATER).checks
        known = {each.general() for check in before if (each := check.reject(cluster, node))}
        for check in rules.compiled(shape, Horizon.LATER).checks:
            if (rejection := check.reject(cluster, node)) and rejection.general() not in known:
                return rejection
    if _payer(terms) == _payer(old.terms):
        return None
    charge = quota_charge(cluster, shape, old.devices)
    return over_quota(cluster, terms, charge)


def _payer(terms: Terms) -> object:
    """All of the terms that decides which bounds apply."""
    return terms.queue, terms.user, terms.non_preemptible and not terms.critical


def _promote(draft: Draft, step: Promote) -> Steps[str]:
    canary, trial = step.canary, draft.trial()
    task = replace(canary.task, canary=False)
    if step.namesake:
        if step.drains and (rejection := disruption.refusal(trial.cluster, [step.namesake])):
            return rejection.message
        lifecycle.stop(trial, step.namesake, step.why)
    if rejection := name_taken(trial.cluster, task):
        return rejection.message
    if obstacle := _obstacle(trial.cluster, task, canary.terms, canary.manager):
        return obstacle
    lifecycle.take_pending(trial, task, canary.manager)
    trial.put(canary, task=task, workload=workload_of(task))
    yield from _enqueue(trial, task, canary.terms, canary.manager)
    draft.adopt(trial)
    return ""
