"""Places workloads now."""

from collections.abc import Sequence

from schedsvc.model.allocation import Allocation, Assignment
from schedsvc.model.base import Steps
from schedsvc.model.budget import Budget
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.model.plan import Outcome, Unplaced
from schedsvc.model.workload import WorkloadSpec
from schedsvc.placement import gangs
from schedsvc.placement.node_choice import best_node
from schedsvc.placement.rules import Rules
from schedsvc.placement.task_run import SHORTEST_RUN, TaskRun
from schedsvc.placement.time_checks import time_checks
from schedsvc.placement.verify import place
from schedsvc.planning.attempt import Attempt
from schedsvc.planning.preemption.commit import Room
from schedsvc.planning.preemption.phases import PreemptionOptions
from schedsvc.planning.proposal import Decision, Proposal
from schedsvc.planning.shares import FairShares
from schedsvc.planning.work import Failure, Work, work_of
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon

_LONE_TASKS_PER_STEP = 4


def schedule(
    draft: Draft,
    rules: Rules,
    workloads: Sequence[WorkloadSpec],
    manager: str,
    preempt: bool = False,
    proposal: Proposal | None = None,
) -> Steps[Outcome]:
    """The proposal gets one decision for each workload."""
    outcome = Outcome()
    rights = PreemptionOptions(FairShares(rules, workloads)) if preempt else None
    proposal = proposal or Proposal()
    learner = rules.learner(draft)
    run, is_run = TaskRun(draft, rules), len(workloads) >= SHORTEST_RUN
    for index, spec in enumerate(workloads):
        if learner.is_due():
            yield from run.let_learn(learner)
        if not (placed := run.schedule(spec, manager) if is_run else None):
            run.end()
            placed = _place_lone_task(draft, rules, spec, manager)
        if placed:
            outcome.placed.append(placed)
            proposal.add_routine(Decision(spec.name, (placed,)))
            if not (index + 1) % _LONE_TASKS_PER_STEP:
                yield
            continue
        trial, step = draft.trial(), Outcome()
        completed = yield from begin_gang(trial, spec, manager, index)
        work = work_of(trial.cluster, completed, manager)
        budget = proposal.budget_for(len(spec.tasks))
        rooms = yield from place_work(trial, rules, work, step, rights, budget)
        if step.placed:
            draft.adopt(trial)
        else:
            yield from gangs.note_stated_successes(draft, spec, manager)
        proposal.decisions.append(
            Decision(spec.name, step.placed, step.evicted, step.unplaced, work, rooms)
        )
        outcome.add(step)
    run.end()
    return outcome


def begin_gang(draft: Draft, spec: WorkloadSpec, manager: str, index: int) -> Steps[WorkloadSpec]:
    """Completes a request's workload at this index, and puts it on record if it is a gang."""
    if gangs.is_plain(draft.cluster, spec):
        return spec
    try:
        return (yield from gangs.begin(draft, spec, manager))
    except InvalidArgumentError as error:
        raise error.within(f"workloads[{index}]") from None


def _place_lone_task(
    draft: Draft, rules: Rules, spec: WorkloadSpec, manager: str
) -> Allocation | None:
    """A short cut for the commonest case. It gives what an attempt would."""
    cluster, name, terms = draft.cluster, spec.name, spec.terms
    if not gangs.is_plain(cluster, spec):
        return None
    task = spec.tasks[0]
    compiled = rules.compiled(task.shape, Horizon.NOW)
    if cluster.holds or cluster.queues:
        member = Assignment(task, "", (), name, terms)
        timed = time_checks(cluster, rules, Horizon.NOW, member, draft.now_ms)
        node = best_node(cluster, compiled, timed, member, draft.now_ms)
    else:
        node = compiled.best(cluster)
    if node is None:
        return None
    result = place(draft, rules, Assignment(task, node.node.name, (), name, terms), manager)
    return result if type(result) is Allocation else None


def place_work(
    draft: Draft,
    rules: Rules,
    work: Work,
    outcome: Outcome,
    rights: PreemptionOptions | None,
    budget: Budget,
) -> Steps[list[Room]]:
    """Returns the preemptions that it took."""
    attempt = Attempt(draft, rules, work, budget)
    yield from conclude(attempt, (yield from attempt.place_minimum(rights)), outcome)
    return attempt.rooms


def conclude(attempt: Attempt, failure: Failure | None, outcome: Outcome) -> Steps[None]:
    """Places an attempt's extras, and adds all that it did to the outcome."""
    if failure:
        outcome.unplaced += (
            Unplaced(member.task, failure.reason, failure.preemption)
            for member in attempt.work.members
        )
    yield from attempt.place_extras()
    outcome.placed += attempt.placed
    outcome.evicted += attempt.evicted
    for members, reason in attempt.left_over:
        finding = attempt.failure(reason).preemption
        outcome.unplaced += (Unplaced(member.task, reason, finding) for member in members)
    yield
