"""Places new lone tasks in one run if all of them fit: turns and shares then decide nothing."""

from collections.abc import Iterable
from operator import attrgetter

from schedsvc.model.allocation import Assignment
from schedsvc.model.base import Steps
from schedsvc.model.task import Shape
from schedsvc.model.workload import Workload
from schedsvc.placement.rules import Rules
from schedsvc.placement.task_run import TaskRun
from schedsvc.planning.proposal import Decision, Proposal
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft

_TASKS_PER_STEP = 8


def place_all_or_none(
    draft: Draft, rules: Rules, names: Iterable[str], proposal: Proposal
) -> Steps[bool]:
    """It also places none if a task prefers some nodes: turns must decide who gets those."""
    workloads = sorted((draft.cluster.workloads[name] for name in names), key=attrgetter("ticket"))
    indifferent: set[Shape] = set()
    trial, decisions = draft.trial(), list[Decision]()
    run, learner = TaskRun(trial, rules), rules.learner(trial)
    for count, workload in enumerate(workloads, 1):
        task = _lone_task(trial.cluster, workload)
        if task and (shape := task.task.shape) not in indifferent:
            if len(workloads) > 1 and rules.has_preferences(trial.cluster, shape):
                return False
            indifferent.add(shape)
        if not (placed := task and run.put(task, workload.manager)):
            return False
        decisions.append(Decision(workload.name, (placed,)))
        if learner.is_due():
            yield from run.let_learn(learner)
        if not count % _TASKS_PER_STEP:
            yield
    run.end()
    draft.adopt(trial)
    for decision in decisions:
        proposal.add_routine(decision)
    return True


def _lone_task(cluster: Cluster, workload: Workload) -> Assignment | None:
    """Its only task, if it has no other, has never had one, and asks for nothing of a gang's."""
    name, terms, waiting = workload.name, workload.terms, cluster.pending_by_workload[workload.name]
    if len(waiting) > 1 or (terms.min_tasks or 1) > 1 or workload.topology or workload.subgroups:
        return None
    if workload.finished or name in cluster.members or (name, workload.manager) in cluster.cohorts:
        return None
    [pending] = waiting.values()
    return Assignment(pending.task, "", (), name, terms)
