"""Places workloads now."""

from collections.abc import Sequence

from schedsvc.model.allocation import Allocation, Assignment
from schedsvc.model.base import Steps
from schedsvc.model.plan import Outcome, Unplaced
from schedsvc.model.rejection import Rejection, Summary
from schedsvc.model.task import Task
from schedsvc.model.workload import WorkloadSpec
from schedsvc.placement.plugins.holds import hold_checks
from schedsvc.placement.rules import Rules
from schedsvc.placement.scorers.waste.arrivals import noting_arrivals
from schedsvc.placement.verify import place
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon


def schedule(
    draft: Draft, rules: Rules, workloads: Sequence[WorkloadSpec], manager: str
) -> Steps[Outcome]:
    outcome = Outcome()
    for workload in noting_arrivals(draft, workloads):
        lone = len(workload.tasks) == 1 and workload.terms.min_tasks is None
        trial = draft if lone else draft.trial()
        placed, unplaced = [], []
        for task in workload.tasks:
            result = place_best(trial, rules, task, workload, manager)
            if isinstance(result, Summary):
                unplaced.append(Unplaced(task, result))
            else:
                placed.append(result)
            yield
        if len(placed) >= (workload.terms.min_tasks or len(workload.tasks)):
            if not lone:
                draft.adopt(trial)
            outcome.placed += placed
            outcome.unplaced += unplaced
        else:
            reason = unplaced[0].reason if unplaced else Summary()
            outcome.unplaced += [Unplaced(task, reason) for task in workload.tasks]
    return outcome


def place_best(
    draft: Draft, rules: Rules, task: Task, workload: WorkloadSpec, manager: str
) -> Allocation | Summary:
    cluster, name, terms = draft.cluster, workload.name, workload.terms
    cycle = rules.cycle(task.shape, Horizon.NOW)
    holds = hold_checks(cluster, name, terms, draft.now_ms)
    node = cycle.best(cluster, holds)
    if node is None:
        return cycle.summarize(cluster, holds)
    result = place(draft, rules, Assignment(task, node.node.name, (), name, terms), manager)
    return Summary(cause=result) if isinstance(result, Rejection) else result
