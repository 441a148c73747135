"""Says what it would take to place workloads, as a plan."""

from collections.abc import Sequence

from msgspec.structs import replace

from schedsvc.core.simulation.batch import MAX_TASKS_REGROUPED, BatchPlanner
from schedsvc.model.allocation import Allocation, Assignment, State
from schedsvc.model.base import Steps
from schedsvc.model.plan import Group, Outcome, Refusal, Stop, Unplaced
from schedsvc.model.rejection import Summary
from schedsvc.model.workload import WorkloadSpec
from schedsvc.placement import disruption, lifecycle
from schedsvc.placement.gangs import record_of, to_place
from schedsvc.placement.groups import NOT_PREEMPTIBLE, apply_group
from schedsvc.placement.minimum import Standing
from schedsvc.placement.rules import Rules
from schedsvc.planning.preemption.commit import assignments_of
from schedsvc.planning.preemption.phases import PreemptionOptions
from schedsvc.planning.proposal import SEARCH_UNITS, Proposal
from schedsvc.planning.schedule import begin_gang, place_work
from schedsvc.planning.shares import FairShares
from schedsvc.planning.work import Work, work_of
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft

_SEARCH_UNITS = 4 * SEARCH_UNITS
"""No write waits for a simulation, so it may search for longer."""


class Simulation:
    """Its draft is never committed."""

    def __init__(self, draft: Draft, rules: Rules, manager: str, preempt: bool) -> None:
        self._draft, self._rules, self._manager = draft, rules, manager
        self._preempt, self._proposal = preempt, Proposal(_SEARCH_UNITS)
        self.outcome = Outcome()
        self.groups: list[Group] = []
        self._gangs: dict[str, WorkloadSpec] = {}
        """Those that no group has begun yet."""

    def _rights(self, asked: Sequence[WorkloadSpec]) -> PreemptionOptions | None:
        return PreemptionOptions(FairShares(self._rules, asked)) if self._preempt else None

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
        draft, task, name = self._draft, resident.task, resident.workload
        terms = to_place(resident.terms)
        if resident.state is State.STOPPING:
            return
        if terms.non_preemptible and resident.manager != self._manager:
            self.outcome.unplaced.append(Unplaced(task, Summary(cause=NOT_PREEMPTIBLE)))
            return
        if rejection := disruption.refusal(draft.cluster, [resident]):
            self.outcome.unplaced.append(Unplaced(task, Summary(cause=rejection)))
            return
        message = f"node {resident.node} is drained"
        step = Outcome(
            evicted=[lifecycle.stop(draft, resident, message, not terms.non_preemptible)]
        )
        work = Work([Assignment(task, "", (), name, terms)], 1, terms, resident.manager, name)
        if record := record_of(draft.cluster, name, work.manager):
            work.topology, work.subgroups = record.topology, record.subgroups
            work.goal = work.tree.path(task.subgroup)[0]
        rights = self._rights([WorkloadSpec(name, (task,), terms)])
        yield from place_work(draft, self._rules, work, step, rights, self._proposal.budget_for(1))
        self._record(step)

    def place(self, workloads: Sequence[WorkloadSpec]) -> Steps[None]:
        specs = []
        for index, spec in enumerate(workloads):
            specs.append((yield from begin_gang(self._draft, spec, self._manager, index)))
            if gang := work_of(self._draft.cluster, specs[-1], self._manager).gang:
                self._gangs[gang.name] = gang
        together = BatchPlanner(self._rules, self._manager, self._rights(specs), self._proposal)
        arrangement = yield from together.arrange(self._draft, specs)
        steps = [turn.step for turn in arrangement.turns]
        for step in (yield from self._trimmed(steps)):
            self._record(step)

    def _trimmed(self, steps: list[Outcome]) -> Steps[list[Outcome]]:
        """The victims of a later workload may leave room for an earlier one where it stands."""
        victims = [victim for step in steps for victim in step.evicted]
        placed = [each for step in steps for each in step.placed]
        several = sum(bool(step.evicted) for step in steps) > 1
        if not several or max(len(victims), len(placed)) > MAX_TASKS_REGROUPED:
            return steps
        unplaced = [each for step in steps for each in step.unplaced]
        assignments = [replace(each, devices=()) for each in assignments_of(placed)]
        for batch in _batches(self._draft.cluster, victims):
            rest = [victim for victim in victims if victim not in batch]
            group = Group((*map(_stop_of, rest), *assignments), may_wait=True)
            result = yield from apply_group(self._draft.trial(), self._rules, group, self._manager)
            if not isinstance(result, Refusal):
                victims, steps = rest, [Outcome(result, unplaced, rest)]
        return steps

    def _record(self, step: Outcome) -> None:
        self.outcome.add(step)
        stops = [_stop_of(victim) for victim in step.evicted]
        placements = assignments_of([e for e in step.placed if e.manager == self._manager])
        if stops or placements:
            waits = any(each.state is State.WAITING for each in step.placed)
            begun = (self._gangs.pop(each.workload, None) for each in placements)
            gangs = tuple(filter(None, begun))
            self.groups.append(Group((*stops, *placements), may_wait=waits, gangs=gangs))


def _batches(before: Cluster, victims: Sequence[Allocation]) -> list[Sequence[Allocation]]:
    """Victims in the sets that can be spared only together, the highest priority first."""
    batches: list[Sequence[Allocation]] = [[each] for each in victims if not each.workload]
    gangs: dict[tuple[str, str], list[Allocation]] = {}
    for victim in victims:
        if victim.workload:
            gangs.setdefault((victim.workload, victim.manager), []).append(victim)
    for gang, members in gangs.items():
        batches += Standing(before, *gang).inseparable(members)
    return sorted(batches, key=lambda batch: -batch[0].terms.priority)


def _stop_of(victim: Allocation) -> Stop:
    return Stop(victim.id, not victim.terms.non_preemptible, victim.message)
