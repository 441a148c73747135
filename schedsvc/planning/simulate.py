"""Says what it would take to place workloads, as a plan."""

from collections.abc import Sequence

from msgspec.structs import replace

from schedsvc.model.allocation import Allocation, Assignment, State
from schedsvc.model.base import Steps
from schedsvc.model.plan import Group, Outcome, Refusal, Stop, Unplaced
from schedsvc.model.rejection import Remedy, Summary
from schedsvc.model.workload import WorkloadSpec
from schedsvc.placement import lifecycle
from schedsvc.placement.rules import Rules
from schedsvc.placement.verify import NOT_PREEMPTIBLE, apply_group
from schedsvc.planning.schedule import place_work
from schedsvc.planning.victims.eviction import SEARCH_STEPS, Rights, assignments_of
from schedsvc.planning.victims.pool import cost_of
from schedsvc.planning.work import Work, work_of
from schedsvc.planning.workloads import members_of
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft

# No write waits for a simulation, so it may search for longer.
_RIGHTS = Rights(steps=10 * SEARCH_STEPS)
_MAX_TASKS_REGROUPED = 64


class Simulation:
    """Its draft is never committed."""

    def __init__(self, draft: Draft, rules: Rules, manager: str, preempt: bool) -> None:
        self._draft, self._rules, self._manager = draft, rules, manager
        self._rights = _RIGHTS if preempt else None
        self.outcome = Outcome()
        self.groups: list[Group] = []

    def drain(self, names: Sequence[str]) -> Steps[None]:
        draft = self._draft
        residents = [each for n in names for each in draft.cluster.nodes[n].allocations.values()]
        for name in names:
            draft.put(draft.cluster.node_records[name], draining=True)
        for resident in sorted(residents, key=lambda each: (-each.terms.priority, each.id)):
            # An earlier move may have evicted it with the rest of its gang.
            if draft.cluster.allocations.get(resident.id) is resident:
                yield from self._move(resident)

    def _move(self, resident: Allocation) -> Steps[None]:
        """A plan places work for its own manager only, and leaves the others' to them."""
        draft, task, terms, name = self._draft, resident.task, resident.terms, resident.workload
        if resident.state is State.STOPPING:
            return
        if terms.non_preemptible and resident.manager != self._manager:
            self.outcome.unplaced.append(Unplaced(task, Summary(cause=NOT_PREEMPTIBLE)))
            return
        message = f"node {resident.node} is drained"
        step = Outcome(
            evicted=[lifecycle.stop(draft, resident, message, not terms.non_preemptible)]
        )
        work = Work([Assignment(task, "", (), name, terms)], 1, terms, resident.manager, name)
        if (record := draft.cluster.workloads.get(name)) and record.topology:
            work.topology, work.live = (
                record.topology,
                members_of(draft.cluster, name, work.manager),
            )
        yield from place_work(draft, self._rules, work, step, self._rights)
        self._record(step)

    def place(self, workloads: Sequence[WorkloadSpec]) -> Steps[None]:
        trial, works, steps = self._draft.trial(), [], []
        for spec in sorted(workloads, key=lambda spec: -spec.terms.priority):
            works.append(work_of(trial.cluster, spec, self._manager))
            steps.append(Outcome())
            yield from place_work(trial, self._rules, works[-1], steps[-1], self._rights)
        regrouped = yield from self._regrouped(works, steps)
        for step in regrouped or (yield from self._trimmed(steps, trial.cluster)):
            self._record(step)

    def _regrouped(self, works: list[Work], steps: list[Outcome]) -> Steps[list[Outcome] | None]:
        """Taken as one gang, a few workloads may all fit, or fit with fewer victims."""
        kinds = {(work.terms.queue, work.topology) for work in works}
        few = sum(len(work.members) for work in works) <= _MAX_TASKS_REGROUPED
        if not few or len(works) < 2 or len(kinds) > 1 or works[0].topology:
            return None
        evicted = [victim for step in steps for victim in step.evicted]
        hopeful = [work for work, step in zip(works, steps, strict=True) if _came_close(work, step)]
        for added in (hopeful, []) if hopeful else ([],):
            members, rest = [], Outcome()
            for work, step in zip(works, steps, strict=True):
                joins = any(work is each for each in added)
                out = set() if joins else {each.task for each in step.unplaced}
                members += [member for member in work.members if member.task not in out]
                rest.unplaced += () if joins else step.unplaced
            joint = (yield from self._as_one(members)) if added or evicted else None
            if joint and (added or _price(joint.evicted) < _price(evicted)):
                return [joint, rest]
        return None

    def _as_one(self, members: list[Assignment]) -> Steps[Outcome | None]:
        """With the rights of the least entitled among them."""
        terms = min((member.terms for member in members), key=lambda terms: terms.priority)
        rights = None if any(member.terms.never_preempts for member in members) else self._rights
        outcome, work = Outcome(), Work(members, len(members), terms, self._manager)
        yield from place_work(self._draft.trial(), self._rules, work, outcome, rights)
        return None if outcome.unplaced else outcome

    def _trimmed(self, steps: list[Outcome], after: Cluster) -> Steps[list[Outcome]]:
        """The victims of a later workload may leave room for an earlier one where it stands."""
        victims = [victim for step in steps for victim in step.evicted]
        placed = [each for step in steps for each in step.placed]
        several = sum(bool(step.evicted) for step in steps) > 1
        if not several or max(len(victims), len(placed)) > _MAX_TASKS_REGROUPED:
            return steps
        unplaced = [each for step in steps for each in step.unplaced]
        batches: dict[str, list[Allocation]] = {}
        for victim in sorted(victims, key=lambda victim: -victim.terms.priority):
            whole = victim.terms.min_tasks != 1 and not members_of(
                after, victim.workload, victim.manager
            )
            batches.setdefault((whole and victim.workload) or victim.id, []).append(victim)
        assignments = [replace(each, devices=()) for each in assignments_of(placed)]
        for batch in batches.values():
            rest = [victim for victim in victims if victim not in batch]
            group = Group((*map(_stop_of, rest), *assignments), may_wait=True)
            result = yield from apply_group(self._draft.trial(), self._rules, group, self._manager)
            if not isinstance(result, Refusal):
                victims, steps = rest, [Outcome(result, unplaced, rest)]
        return steps

    def _record(self, step: Outcome) -> None:
        self.outcome.placed += step.placed
        self.outcome.unplaced += step.unplaced
        self.outcome.evicted += step.evicted
        stops = [_stop_of(victim) for victim in step.evicted]
        placements = assignments_of([e for e in step.placed if e.manager == self._manager])
        if stops or placements:
            waits = any(each.state is State.WAITING for each in step.placed)
            self.groups.append(Group((*stops, *placements), may_wait=waits))


def _stop_of(victim: Allocation) -> Stop:
    return Stop(victim.id, not victim.terms.non_preemptible, victim.message)


def _came_close(work: Work, step: Outcome) -> bool:
    """Whether it was left out whole, for a cause that the others' places bear on."""
    if step.placed or work.needed != len(work.members):
        return False
    reason = step.unplaced[0].reason
    return bool(reason.nodes) and reason.remedy is not Remedy.NONE


def _price(victims: Sequence[Allocation]) -> tuple[float, int]:
    return max((v.terms.priority for v in victims), default=-float("inf")), cost_of(victims)
