"""Says what it would take to place workloads, as a plan."""

from collections.abc import Sequence

from schedsvc.model.allocation import Allocation, Assignment, State
from schedsvc.model.base import Steps
from schedsvc.model.plan import Group, Outcome, Stop, Unplaced
from schedsvc.model.rejection import Summary
from schedsvc.model.workload import WorkloadSpec
from schedsvc.placement import lifecycle
from schedsvc.placement.rules import Rules
from schedsvc.placement.verify import NOT_PREEMPTIBLE
from schedsvc.planning.schedule import place_work
from schedsvc.planning.work import Work, work_of
from schedsvc.state.draft import Draft


class Simulation:
    """Its draft is never committed."""

    def __init__(self, draft: Draft, rules: Rules, manager: str, preempt: bool) -> None:
        self._draft, self._rules, self._manager, self._preempt = draft, rules, manager, preempt
        self.outcome = Outcome()
        self.groups: list[Group] = []

    def drain(self, names: Sequence[str]) -> Steps[None]:
        draft = self._draft
        residents = [each for n in names for each in draft.cluster.nodes[n].allocations.values()]
        for name in names:
            draft.put(draft.cluster.node_records[name], draining=True)
        for resident in sorted(residents, key=lambda each: (-each.terms.priority, each.id)):
            if resident.state is not State.STOPPING:
                yield from self._move(resident)

    def _move(self, resident: Allocation) -> Steps[None]:
        """A plan places work for its own manager only, so it leaves the others' to them."""
        draft, task, terms = self._draft, resident.task, resident.terms
        own, evict = resident.manager == self._manager, not terms.non_preemptible
        if not (own or evict):
            self.outcome.unplaced.append(Unplaced(task, Summary(cause=NOT_PREEMPTIBLE)))
            return
        message = f"node {resident.node} is drained"
        step = Outcome(evicted=[lifecycle.stop(draft, resident, message, evict)])
        member = Assignment(task, "", (), resident.workload, terms)
        record = draft.cluster.workloads.get(resident.workload)
        work = Work([member], 1, terms, resident.manager, resident.workload)
        if record and record.topology:
            spec = WorkloadSpec(record.name, (task,), terms, record.topology)
            work.topology, work.live = (
                spec.topology,
                work_of(draft.cluster, spec, work.manager).live,
            )
        yield from place_work(draft, self._rules, work, step)
        self._record(step)

    def place(self, workloads: Sequence[WorkloadSpec]) -> Steps[None]:
        draft = self._draft
        for spec in sorted(workloads, key=lambda spec: -spec.terms.priority):
            step = Outcome()
            work = work_of(draft.cluster, spec, self._manager)
            yield from place_work(draft, self._rules, work, step)
            self._record(step)

    def _record(self, step: Outcome) -> None:
        self.outcome.placed += step.placed
        self.outcome.unplaced += step.unplaced
        self.outcome.evicted += step.evicted
        stops = [Stop(v.id, not v.terms.non_preemptible, v.message) for v in step.evicted]
        placements = [
            Assignment(each.task, each.node, each.devices, each.workload, each.terms)
            for each in step.placed
            if each.manager == self._manager
        ]
        if stops or placements:
            waits = any(each.state is State.WAITING for each in step.placed)
            self.groups.append(Group((*stops, *placements), may_wait=waits))
