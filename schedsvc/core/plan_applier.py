"""The plan applier: it commits what was decided on an older state, as far as that still holds.

Callers' plans and our own planners' proposals both go through `placement.verify`.
"""

from collections.abc import Sequence
from itertools import groupby

from msgspec.structs import replace

from schedsvc.core.freed_room import FreedRoom
from schedsvc.core.write import Routine
from schedsvc.model.allocation import Allocation, Assignment, State
from schedsvc.model.base import Steps
from schedsvc.model.budget import Budget
from schedsvc.model.plan import Group, Plan, Refusal
from schedsvc.model.rejection import APPLIER, Rejection, Remedy
from schedsvc.model.workload import PendingTask
from schedsvc.placement.gangs import note_stated_successes
from schedsvc.placement.groups import apply_group, place_each
from schedsvc.placement.rules import Rules
from schedsvc.placement.task_run import TaskRun
from schedsvc.planning.attempt import Attempt
from schedsvc.planning.membership import is_in_gang
from schedsvc.planning.preemption.commit import Preemption, Room, assignments_of, commit_preemption
from schedsvc.planning.proposal import Decision
from schedsvc.planning.shares import FairShares
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft

NODE_REPLACED = Rejection(APPLIER, "node_replaced", "node registered after the plan was made")
PLAN_REJECTED = Rejection(APPLIER, "plan_rejected", "another group failed", remedy=Remedy.TIME)


def apply_plan(
    draft: Draft, rules: Rules, plan: Plan, manager: str
) -> Steps[tuple[list[Allocation], dict[int, Refusal]]]:
    """Commits a caller's plan. Returns the placements, and the refusals by group."""
    trial = draft.trial() if plan.all_at_once else draft
    placed: list[Allocation] = []
    refused: dict[int, Refusal] = {}
    for index, group in enumerate(plan.groups):
        result = _replaced_node(trial.cluster, group, plan) or (
            yield from apply_group(trial, rules, group, manager)
        )
        if isinstance(result, Refusal):
            refused[index] = result
        else:
            placed += result
        yield
    if refused and plan.all_at_once:
        innocent = Refusal(0, PLAN_REJECTED)
        return [], {index: refused.get(index, innocent) for index in range(len(plan.groups))}
    if trial is not draft:
        draft.adopt(trial)
    return placed, refused


def routine_of(rules: Rules, plan: Plan, manager: str) -> Routine | None:
    """For a plan that only starts one task."""
    group = plan.groups[0] if len(plan.groups) == 1 else None
    if group is None or len(group.operations) > 1 or group.gangs or group.reserve_ms is not None:
        return None
    if not isinstance(assignment := group.operations[0], Assignment):
        return None

    def act(run: TaskRun, cluster: Cluster) -> tuple[list[Allocation], dict[int, Refusal]] | None:
        is_foreign = plan.based_on and plan.based_on.epoch != cluster.epoch
        if is_foreign or _replaced_node(cluster, group, plan):
            return None
        placed = run.put(assignment, manager)
        return ([placed], {}) if placed else None

    return Routine(rules, act)


def _replaced_node(cluster: Cluster, group: Group, plan: Plan) -> Refusal | None:
    if plan.based_on is not None:
        for index, operation in enumerate(group.operations):
            if isinstance(operation, Assignment):
                node = cluster.node_records.get(operation.node)
                if node is not None and node.create_revision > plan.based_on.number:
                    return Refusal(index, NODE_REPLACED.because(node.name))
    return None


class ProposalApplier:
    """Commits one proposal's decisions, in their order, to a draft of a newer state."""

    def __init__(self, draft: Draft, rules: Rules, base: Cluster, insists: bool) -> None:
        """`base` is the state that the planner forked. `insists` is the planner's."""
        self._draft, self._rules, self._insists = draft, rules, insists
        self._freed: FreedRoom | None = None
        self._base, self._head = base, draft.cluster.fork()
        self._nominations: dict[str, str] = {}
        """The id that each of the fork's nominations has got. Empty if it need not wait."""
        self._verdicts: dict[str, bool] = {}
        """By workload: whether decisions for it still hold."""
        self._shares: FairShares | None = None

    def go_on_with(self, draft: Draft) -> None:
        """The next decisions go into another commit, and are judged by its state."""
        self._draft, self._head, self._freed = draft, draft.cluster.fork(), None
        self._verdicts = {name: False for name, holds in self._verdicts.items() if not holds}

    def apply_in(self, run: TaskRun, decision: Decision) -> Steps[Decision | None]:
        """`apply`, as part of a run on the same draft if the decision is simple enough."""
        if _is_lone_start(decision) and self._is_still_wanted(decision):
            [assignment] = assignments_of(decision.placed)
            if placed := run.put(assignment, decision.placed[0].manager):
                return decision._replace(placed=[placed])
        run.end()
        return (yield from self.apply(decision))

    def apply(self, decision: Decision) -> Steps[Decision | None]:
        """Returns the decision as committed. If it is stale, so are its workload's later ones."""
        if not decision.placed:
            if (work := decision.work) and work.gang:
                yield from note_stated_successes(self._draft, work.gang, work.manager)
            return decision
        start, placed = len(self._draft.changes), None
        if self._is_still_wanted(decision) and not (yield from self._evicts_in_vain(decision)):
            placed = yield from self._place(decision)
        if placed is None:
            self.refuse(decision)
            return None
        victims = {victim.id for victim in decision.evicted}
        changed = (new for _, new in self._draft.changes[start:] if isinstance(new, Allocation))
        return decision._replace(placed=placed, evicted=[e for e in changed if e.id in victims])

    def refuse(self, decision: Decision) -> None:
        if decision.workload:
            self._verdicts[decision.workload] = False

    def asks_the_same(self, workload: str) -> bool:
        """Whether the workload is as the planner saw it, and nothing was stale for it so far."""
        if workload not in self._verdicts:
            old, new = self._base.workloads.get(workload), self._head.workloads.get(workload)
            if old and new:  # Only a gang minds how many have finished, and it sees them leave.
                new = replace(new, finished=old.finished, revision=old.revision)
            self._verdicts[workload] = old == new
        return self._verdicts[workload]

    def _is_still_wanted(self, decision: Decision) -> bool:
        base, head, name = self._base, self._head, decision.workload
        if base.pending is not head.pending:
            keys = (PendingTask.key_of(each.task) for each in decision.placed)
            if any(base.pending.get(key) is not head.pending.get(key) for key in keys):
                return False
        first = decision.placed[0]
        if name not in self._verdicts and is_in_gang(base, first):
            gang = name, first.manager
            if base.cohorts.get(gang) != head.cohorts.get(gang):
                self.refuse(decision)
        return self.asks_the_same(name)

    def _evicts_in_vain(self, decision: Decision) -> Steps[bool]:
        """Whether room has come free meanwhile, so that fewer victims might do."""
        if not decision.evicted:
            return False
        self._freed = freed = self._freed or FreedRoom(self._rules, self._base, self._head)
        shapes = {each.task.shape for each in decision.placed}
        fits_elsewhere = freed.could_take_any(self._draft.cluster, shapes)
        if not self._insists:
            is_one_for_one = len(decision.evicted) == 1
            left_its_node = not freed.nodes.isdisjoint(each.node for each in decision.placed)
            return fits_elsewhere or (left_its_node and not is_one_for_one)
        # Exits may never stop. Now it must be sure that the minimum needs no victim at all.
        work = decision.rooms[0].preemption.work
        if not (fits_elsewhere and work.needed):
            return False
        attempt = Attempt(self._draft.trial(), self._rules, work, Budget(0))
        return (yield from attempt.place_minimum(None)) is None

    def _place(self, decision: Decision) -> Steps[Sequence[Allocation] | None]:
        """Its preemptions and its other placements, in the order in which they were made."""
        trial, placed = self._draft.trial(), list[Allocation]()
        rooms = {each.id: room for room in decision.rooms for each in room.placed}
        for room, part in groupby(decision.placed, lambda each: rooms.get(each.id)):
            planned = list(part)
            joining = self._nominations.get(planned[0].nomination)
            if room:
                done = yield from self._preempt(trial, room.preemption, joining or "")
            elif joining is not None:
                done = yield from self._join(trial, planned, joining)
            else:
                done = yield from self._start(trial, decision, planned, is_first=not placed)
            if done is None:
                return None
            if planned[0].nomination:
                self._nominations[planned[0].nomination] = done[0].nomination
            placed += done
        self._draft.adopt(trial)
        return placed

    def _preempt(
        self, trial: Draft, preemption: Preemption, joining: str
    ) -> Steps[list[Allocation] | None]:
        if self._shares is None or self._shares.asked is not preemption.asked:
            self._shares = FairShares(self._rules, preemption.asked)
        room = yield from commit_preemption(trial, preemption, self._shares, joining)
        return room.placed if isinstance(room, Room) else None

    def _start(
        self, trial: Draft, decision: Decision, planned: Sequence[Allocation], is_first: bool
    ) -> Steps[list[Allocation] | None]:
        gangs = (decision.work.gang,) if is_first and decision.work and decision.work.gang else ()
        waits = planned[0].state is State.WAITING
        group = Group(tuple(assignments_of(planned)), waits, gangs=gangs)
        placed = yield from apply_group(trial, self._rules, group, planned[0].manager)
        return None if isinstance(placed, Refusal) else placed

    def _join(
        self, trial: Draft, extras: Sequence[Allocation], nomination: str
    ) -> Steps[list[Allocation] | None]:
        """A gang's extras start with its minimum."""
        placed, rejection = yield from place_each(
            trial, self._rules, assignments_of(extras), extras[0].manager, nomination
        )
        return None if rejection else placed


def _is_lone_start(decision: Decision) -> bool:
    """One task that starts at once, with no victim and no gang to put on record."""
    if len(decision.placed) != 1 or decision.rooms or (decision.work and decision.work.gang):
        return False
    return not decision.placed[0].nomination


def as_committed(placed: list[Allocation], cluster: Cluster) -> list[Allocation]:
    """Placements as their commit leaves them: it may at once promote or withdraw a nomination."""
    return [
        cluster.allocations.get(each.id) or replace(each, state=State.ENDED)
        if each.nomination
        else each
        for each in placed
    ]
