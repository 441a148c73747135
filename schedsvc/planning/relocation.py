"""Starts enqueued work that waits for victims in room that has come free elsewhere."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

from schedsvc.model.allocation import Allocation, EndReason
from schedsvc.model.base import Steps
from schedsvc.model.budget import Budget
from schedsvc.model.plan import Outcome
from schedsvc.model.task import Shape
from schedsvc.placement import lifecycle
from schedsvc.placement.compiled_task import UNFIT
from schedsvc.placement.nominations import is_enqueued, members_of_nomination
from schedsvc.placement.rules import Rules
from schedsvc.planning.attempt import Attempt
from schedsvc.planning.likeness import likeness, traits_of
from schedsvc.planning.proposal import Decision, Proposal
from schedsvc.planning.schedule import place_work
from schedsvc.planning.work import pending_work
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon

_UNITS_PER_WITHDRAWAL = 4


class WaitingShapes:
    """Enqueued WAITING tasks, grouped by likeness, so that freed room is tried once for each kind
    of task and not for each task. It is a hint, and can be built again from the cluster."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._kinds: dict[Hashable, tuple[Shape, dict[str, str]]] = {}
        """One of the kind's shapes, and its allocations' nominations by id, oldest first."""
        self._kind_of: dict[str, Hashable] = {}

    def __bool__(self) -> bool:
        return bool(self._kinds)

    def add(self, cluster: Cluster, member: Allocation) -> None:
        shape = member.task.shape
        self.discard(member)
        kind = self._kind_of[member.id] = likeness(shape, traits_of(cluster, self._rules, [shape]))
        self._kinds.setdefault(kind, (shape, {}))[1][member.id] = member.nomination

    def discard(self, member: Allocation) -> None:
        if (kind := self._kind_of.pop(member.id, None)) is not None:
            del self._kinds[kind][1][member.id]
            if not self._kinds[kind][1]:
                del self._kinds[kind]

    def helped_by(self, draft: Draft, nodes: Collection[str]) -> Iterator[str | None]:
        """The nominations with a member that fits one of these nodes now, or None for a pause.
        The caller may place each on the draft before it takes the next."""
        for shape, nominations in list(self._kinds.values()):
            yield None
            if self._fits(draft.cluster, shape, nodes):
                for nomination in dict.fromkeys(nominations.values()):
                    yield nomination
                    if not self._fits(draft.cluster, shape, nodes):
                        break

    def _fits(self, cluster: Cluster, shape: Shape, nodes: Iterable[str]) -> bool:
        ratings = self._rules.compiled(shape, Horizon.NOW).ranking(cluster)
        return bool((ratings[cluster.table().named(nodes)] > UNFIT).any())


def withdraw(draft: Draft, members: Sequence[Allocation]) -> Steps[None]:
    """Their tasks are pending again."""
    for member in members:
        lifecycle.end(draft, member, EndReason.WITHDRAWN, "room came free, so it is placed anew")
        yield


def relocate(
    draft: Draft, rules: Rules, nomination: str, proposal: Proposal
) -> Steps[list[Decision]]:
    """Withdraws a nomination and assigns each of its workloads anew, or leaves the draft as it was
    and returns nothing. It evicts nobody. A gang's extras that cannot start yet wait again."""
    members = [e for e in members_of_nomination(draft.cluster, nomination) if not e.moved]
    if not (members and is_enqueued(draft.cluster, members)):
        return []
    trial, decisions = draft.trial(), []
    proposal.budget.spend(_UNITS_PER_WITHDRAWAL * len(members))
    yield from withdraw(trial, members)
    for name in dict.fromkeys(member.workload for member in members):
        if name not in trial.cluster.pending_by_workload:
            return []
        work, _ = pending_work(trial.cluster, trial.cluster.workloads[name], trial.now_ms)
        outcome, count = Outcome(), sum(member.workload == name for member in members)
        budget = proposal.budget_for(count)
        yield from place_work(trial, rules, work, outcome, None, budget)
        if len(outcome.placed) < (1 if work.needed else count):
            return []
        decisions.append(Decision(name, outcome.placed, work=work))
        decisions += yield from _wait_again(trial, rules, name, count - len(outcome.placed), budget)
    draft.adopt(trial)
    return decisions


def _wait_again(
    draft: Draft, rules: Rules, name: str, count: int, budget: Budget
) -> Steps[list[Decision]]:
    """Promises so many extras the room that is still being released, or others could take what
    was evicted for them. Each gets a nomination of its own, and starts as soon as it can."""
    decisions = []
    while count > 0 and name in draft.cluster.pending_by_workload:
        work, _ = pending_work(draft.cluster, draft.cluster.workloads[name], draft.now_ms)
        attempt = Attempt(draft, rules, work, budget, draft.next_id())
        yield from attempt.place_minimum(None)
        while attempt.extras and not attempt.placed:
            yield from attempt.place_extra()
        if not attempt.placed:
            break
        decisions.append(Decision(name, attempt.placed, work=work))
        count -= len(attempt.placed)
    return decisions
