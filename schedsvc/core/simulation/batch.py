"""Arranges workloads that are asked about together, so that their order costs them little.

They take turns by priority. A few are then tried again as one gang, first the equals and then they
with those above them, which may let more of them in or need fewer victims.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import chain, groupby
from typing import NamedTuple

from msgspec.structs import replace

from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import Steps
from schedsvc.model.budget import Budget
from schedsvc.model.plan import Outcome
from schedsvc.model.rejection import Remedy
from schedsvc.model.task import Task
from schedsvc.model.workload import WorkloadSpec
from schedsvc.placement.entitlement import guarantee_of
from schedsvc.placement.plugins.task_affinity import NOT_NEAR
from schedsvc.placement.plugins.topology_spread import SPREAD_EXCEEDED
from schedsvc.placement.quota import effective_priority
from schedsvc.placement.rules import Rules
from schedsvc.placement.traits import ClusterEvent
from schedsvc.planning.attempt import Attempt
from schedsvc.planning.demand import reach_of, total_of
from schedsvc.planning.likeness import traits_of
from schedsvc.planning.preemption.harm import harm_of
from schedsvc.planning.preemption.phases import PreemptionOptions
from schedsvc.planning.proposal import Proposal
from schedsvc.planning.residents import resident_of
from schedsvc.planning.schedule import conclude, place_work
from schedsvc.planning.shares import ROOT
from schedsvc.planning.work import Work, work_of
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon

MAX_TASKS_REGROUPED = 64
_TINY = 6
"""So few tasks are regrouped at each priority."""
_MAX_ROUNDS = 8
_MAX_FAILED_REGROUPINGS = 4
_REGROUPING_UNITS = 20_000
_REGROUPING_UNITS_PER_NODE = 20


class Served(NamedTuple):
    """A workload that has had its turn, and what came of it."""

    work: Work
    step: Outcome


class Arrangement(NamedTuple):
    trial: Draft
    turns: list[Served]
    """In the order in which they were applied to the trial."""

    @property
    def price(self) -> tuple[float, int]:
        victims = [victim for turn in self.turns for victim in turn.step.evicted]
        cluster, now_ms = self.trial.cluster, self.trial.now_ms
        harm = sum(harm_of(resident_of(cluster, each), 0, now_ms) for each in victims)
        return max((each.terms.priority for each in victims), default=-float("inf")), harm


class BatchPlanner:
    """It serves one simulation, whose proposal has the budget."""

    def __init__(
        self, rules: Rules, manager: str, rights: PreemptionOptions | None, proposal: Proposal
    ) -> None:
        self._rules, self._manager, self._rights, self._proposal = rules, manager, rights, proposal
        self._dependents: list[Task] = []
        """The tasks whose places an eviction could spoil."""
        self._regrouping = proposal.budget.part(_REGROUPING_UNITS)

    def arrange(self, draft: Draft, workloads: Sequence[WorkloadSpec]) -> Steps[Arrangement]:
        """The draft is left as it is."""
        few = sum(len(spec.tasks) for spec in workloads) <= MAX_TASKS_REGROUPED
        tasks = (task for spec in workloads for task in spec.tasks) if few else ()
        self._dependents = [task for task in tasks if task.shape.affinity or task.shape.spread]
        self._regrouping.units += _REGROUPING_UNITS_PER_NODE * len(draft.cluster.nodes)

        def priority(spec: WorkloadSpec) -> int:
            return effective_priority(draft.cluster, spec.terms)

        # Of equals, those that cannot make room have the first pick of what there is.
        ordered = sorted(workloads, key=lambda s: (-priority(s), not s.terms.never_preempts))
        parts = yield from _entitled_first(draft.cluster, self._rules, ordered)
        bands = [list(band) for part in parts for _, band in groupby(part, priority)]
        whole = Arrangement(draft.trial(), [])
        for band in bands:
            equals = yield from self._in_turn(whole.trial, band, few)
            if few:
                equals = yield from self._regrouped(whole.trial, equals)
            whole.turns.extend(equals.turns)
            whole = Arrangement(equals.trial, whole.turns)
            if few and band is not bands[0] and (band is bands[-1] or _is_tiny(whole)):
                whole = yield from self._regrouped(draft, whole)
        yield from self._try_again(whole)
        return whole

    def _in_turn(self, draft: Draft, band: list[WorkloadSpec], few: bool) -> Steps[Arrangement]:
        """If they are few, every minimum comes before any extra."""
        trial, turns, extras = draft.trial(), [], []
        for spec in band:
            work, step = work_of(trial.cluster, spec, self._manager), Outcome()
            budget = self._budget_for(work)
            careful = yield from self._considerate(trial, work, budget)
            attempt = Attempt(trial, self._rules, careful, budget)
            failure = yield from attempt.place_minimum(self._rights)
            # The extras of a minimum that waits must wait in its group.
            if few and not any(each.state is State.WAITING for each in attempt.placed):
                extras += _split_off_extras(attempt)
            yield from conclude(attempt, failure, step)
            if step.placed or step.unplaced:
                turns.append(Served(work, step))
        arrangement = Arrangement(trial, turns)
        yield from self._try_again(arrangement)
        for work in extras:
            turns.append((yield from self._turn(trial, work)))
        return arrangement

    def _turn(self, trial: Draft, work: Work, budget: Budget | None = None) -> Steps[Served]:
        turn = Served(work, Outcome())
        budget = budget or self._budget_for(work)
        careful = yield from self._considerate(trial, work, budget)
        yield from place_work(trial, self._rules, careful, turn.step, self._rights, budget)
        return turn

    def _budget_for(self, work: Work) -> Budget:
        return self._proposal.budget_for(len(work.members))

    def _considerate(self, draft: Draft, work: Work, budget: Budget) -> Steps[Work]:
        """Spares the neighbours on which earlier turns rely, if other victims will do."""
        holders = (draft.cluster.holders(task.key, task.canary) for task in self._dependents)
        content = [
            each for each in chain(*holders) if _has_its_neighbours(draft, self._rules, each)
        ]
        careful = work
        for _ in range(_MAX_ROUNDS if content and self._rights else 0):
            trial, step = draft.trial(), Outcome()
            yield from place_work(trial, self._rules, careful, step, self._rights, budget)
            if not step.placed:
                break
            spoilt = [e for e in content if not _has_its_neighbours(trial, self._rules, e)]
            for victim in step.evicted[::-1] if spoilt else ():
                trial.put(draft.cluster.allocations[victim.id])
                yield
                if any(_has_its_neighbours(trial, self._rules, each) for each in spoilt):
                    careful = dataclasses.replace(careful, spared=careful.spared | {victim.id})
                    break
            else:
                return careful
        return work

    def _try_again(self, arrangement: Arrangement) -> Steps[None]:
        """A later turn may have brought the neighbour that one lacked, or left room over."""
        trial, turns = arrangement
        for _ in range(_MAX_ROUNDS):
            placed = max((at for at, turn in enumerate(turns) if turn.step.placed), default=0)
            evicted = max((at for at, turn in enumerate(turns) if turn.step.evicted), default=0)
            again = [
                at
                for at, (work, step) in enumerate(turns[:placed])
                if work.needed
                and not step.placed
                and (at < evicted or self._needs_neighbours(trial, work))
            ]
            if not again:
                return
            for at in again:
                turns.append((yield from self._turn(trial, turns[at].work)))
            stale = set(again)
            turns[:] = [turn for at, turn in enumerate(turns) if at not in stale]

    def _needs_neighbours(self, draft: Draft, work: Work) -> bool:
        traits = traits_of(draft.cluster, self._rules, (each.task.shape for each in work.members))
        return traits.relents_on is ClusterEvent.ARRIVAL

    def _regrouped(self, draft: Draft, given: Arrangement) -> Steps[Arrangement]:
        queues = {work.terms.queue for work, _ in given.turns}
        structured = any(work.topology or work.subgroups for work, _ in given.turns)
        if len(given.turns) < 2 or len(queues) > 1 or structured:
            return given
        hopeful = list(filter(_came_close, given.turns))
        if len(hopeful) > 1 and (joint := (yield from self._as_one(draft, given, hopeful))):
            return joint
        best, hopeless = given, set[Hashable]()
        for turn in hopeful:
            if (request := _request(turn.work)) not in hopeless:
                joint = yield from self._as_one(draft, best, [turn])
                if joint is None:
                    hopeless.add(request)
                best = joint or best
            if len(hopeless) == _MAX_FAILED_REGROUPINGS:
                break
        if best is given and any(step.evicted for _, step in given.turns):
            joint = yield from self._as_one(draft, given, [])
            if joint and joint.price < given.price:
                return joint
        return best

    def _as_one(
        self, draft: Draft, given: Arrangement, newcomers: list[Served]
    ) -> Steps[Arrangement | None]:
        """All that was placed, and the newcomers, with the rights of the least entitled."""
        members, rest = [], []
        for turn in given.turns:
            placed = {each.task for each in turn.step.placed}
            joins = any(turn.step is each.step for each in newcomers)
            members += [member for member in turn.work.members if joins or member.task in placed]
            if turn.step.unplaced and not joins:
                rest.append(_unplaced_part(turn))
        terms = [member.terms for member in members] + [work.terms for work, _ in newcomers]
        lowest = replace(
            min(terms, key=lambda each: each.priority),
            never_preempts=any(each.never_preempts for each in terms),
        )
        trial, work = draft.trial(), Work(members, len(members), lowest, self._manager)
        if self._regrouping.left <= 0:
            return None
        joint = yield from self._turn(trial, work, self._regrouping)
        return None if joint.step.unplaced else Arrangement(trial, [*rest, joint])


def _entitled_first(
    cluster: Cluster, rules: Rules, ordered: list[WorkloadSpec]
) -> Steps[list[list[WorkloadSpec]]]:
    """Work of several queues in two parts, each in the given order. Priority counts only within a
    queue, so the first part has as much of each queue's as stays within its quota."""
    if len({spec.terms.queue for spec in ordered}) < 2:
        return [ordered]
    first, second = list[WorkloadSpec](), list[WorkloadSpec]()
    asked: defaultdict[str, Counter[str]] = defaultdict(Counter)
    borrowing: set[str] = set()
    for spec in ordered:
        queue, shapes = spec.terms.queue, Counter(task.shape for task in spec.tasks)
        asked[queue] += total_of((reach_of(cluster, rules, s).price, n) for s, n in shapes.items())
        guarantees = (guarantee_of(cluster, side, ROOT) for side in cluster.lineage(queue))
        if not (spec.terms.critical or any(each.entitles(asked[queue]) for each in guarantees)):
            borrowing.add(queue)
        (second if queue in borrowing else first).append(spec)
        yield
    return [first, second]


def _is_tiny(arrangement: Arrangement) -> bool:
    tasks = sum(len(work.members) for work, _ in arrangement.turns)
    return tasks <= _TINY


def _has_its_neighbours(draft: Draft, rules: Rules, placed: Allocation) -> bool:
    """Whether its affinity and its spread would let it be placed where it is."""
    scratch = draft.trial()
    scratch.remove(placed)
    cluster, node = scratch.cluster, scratch.cluster.nodes.get(placed.node)
    if node is None:
        return False
    checks = rules.compiled(placed.task.shape, Horizon.LATER).checks
    rejections = filter(None, (check.reject(cluster, node) for check in checks))
    return not any(each.code in (NOT_NEAR.code, SPREAD_EXCEEDED) for each in rejections)


def _split_off_extras(attempt: Attempt) -> list[Work]:
    """Each as work of its own, which may wait for room, or evict as an extra does."""
    work = attempt.work
    if not attempt.extras or work.subgroups:  # A subgroup's extras may have to start together.
        return []
    terms = replace(work.terms, min_tasks=1)
    live = work.live + len(attempt.placed)
    return [
        dataclasses.replace(work, members=[member], needed=1, terms=terms, live=live, is_extra=True)
        for member in attempt.extras.take_all()
    ]


def _unplaced_part(turn: Served) -> Served:
    """Extras are not tried again, as they might start before a minimum that now waits."""
    work, step = turn
    if not (step.placed or work.live):
        return turn
    left = Outcome(unplaced=step.unplaced) if step.placed else step
    return Served(dataclasses.replace(work, needed=0), left)


def _came_close(turn: Served) -> bool:
    """Whether it was left out whole, for a cause that the others' places bear on."""
    work, step = turn
    if step.placed or work.needed != len(work.members):
        return False
    reason = step.unplaced[0].reason
    return bool(reason.nodes) and reason.remedy is not Remedy.NONE


def _request(work: Work) -> Hashable:
    return work.terms, frozenset(Counter(member.task.shape for member in work.members).items())
