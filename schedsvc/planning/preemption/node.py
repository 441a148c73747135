"""The ways to make room on one node: branch and bound over sets of victims.

Each step picks something that is still lacking and tries, in turn, every victim that could give
it; a later turn does without those tried before. So no set comes twice, and none is missed.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from schedsvc.model.allocation import Allocation, Assignment, State
from schedsvc.model.base import Steps
from schedsvc.model.rejection import Rejection, Remedy
from schedsvc.planning.placer import Placer
from schedsvc.planning.preemption.policies import Batch
from schedsvc.planning.preemption.pool import NEVER, Budget, Pool, cost_of, weight
from schedsvc.planning.preemption.shortfall import Lack, Limits, Need, Problem
from schedsvc.state.draft import Draft

_TRIAL_STEPS = 4
_CANDIDATES_PER_STEP = 8


class Way(NamedTuple):
    """A trial from which victims have gone, and in which work has been placed in their room."""

    trial: Draft
    victims: tuple[Allocation, ...] = ()
    placed: tuple[Allocation, ...] = ()
    cost: int = 0

    def then(self, more: "Way") -> "Way":
        victims, placed = self.victims + more.victims, self.placed + more.placed
        return Way(more.trial, victims, placed, self.cost + more.cost)


class Setting(NamedTuple):
    placer: Placer
    pool: Pool
    budget: Budget


def without(draft: Draft, victims: Sequence[Allocation]) -> Steps[Draft]:
    """A trial whose room later is as if they had been told to stop."""
    trial = draft.trial()
    for victim in victims:
        if victim.task.shape.claims:
            trial.put(victim, state=State.STOPPING)  # A claim without users would stay charged.
        else:
            trial.remove(victim)
        yield
    return trial


def rehouse(trial: Draft, setting: Setting, victims: Sequence[Allocation]) -> Steps[Way | None]:
    """Places the victims again, if the policy demands it."""
    placer, placed = setting.placer.anywhere(), []
    for victim in sorted(victims, key=_largest_first) if setting.pool.policy.moves else ():
        result = placer.place(trial, Assignment(victim.task, "", (), victim.workload, victim.terms))
        yield
        if not isinstance(result, Allocation):
            return None
        placed.append(result)
    return Way(trial, tuple(victims), tuple(placed), cost_of(victims))


def _largest_first(victim: Allocation) -> tuple[int, list[int], str]:
    devices = sum(grant.quota_milli for grant in victim.devices)
    return -devices, [-amount for _, amount in victim.task.shape.resources], victim.id


class _Choice(NamedTuple):
    batches: tuple[Batch, ...]
    chosen: dict[str, Allocation]
    passed_over: frozenset[str]
    floor: int
    """No way that goes on from here costs less."""


class _Outlook(NamedTuple):
    fewest: int
    helpers: list[str]
    """The most promising first."""


class NodeSearch:
    def __init__(
        self,
        draft: Draft,
        setting: Setting,
        limits: Limits,
        node: str,
        members: Sequence[Assignment],
    ) -> None:
        self._draft, self._setting, self._node, self._members = draft, setting, node, members
        cluster = self._cluster = draft.cluster
        self._problem = Problem(cluster, cluster.nodes[node], members[0], len(members), limits)
        offered = (e for e in self._problem.residents.values() if setting.pool.offers(cluster, e))
        # Of equals, the newest has the least to lose.
        ordered = sorted(offered, key=lambda each: (weight(each), -each.start_ms, each.id))
        self._offered = {each.id: each for each in ordered}
        self._rank = {key: position for position, key in enumerate(self._offered)}
        self._givers = {
            dimension: sorted(
                ((key, amount) for key, amount in gives.items() if amount and key in self._rank),
                key=lambda pair: (-pair[1], self._rank[pair[0]]),
            )
            for dimension, gives in self._problem.gives.items()
        }

    def ways(self, limit: Callable[[], int], most_steps: Callable[[], int]) -> Iterator[Way | None]:
        """Ways that cost less than the limit, among them all that have no victim to spare.

        None is only a pause.
        """
        budget, stack = self._setting.budget, [_Choice((), {}, frozenset(), 0)]
        start = budget.left
        while stack:
            choice = stack.pop()
            if choice.floor >= limit():
                continue
            if not budget.spend(1 + len(self._offered) // _CANDIDATES_PER_STEP):
                return
            if start - budget.left > most_steps():
                budget.ran_out = True
                return
            yield None
            floor, outlook = self._assess(choice)
            if floor >= limit():
                continue
            if outlook is None:
                result = yield from self._try(choice)
                if isinstance(result, Way):
                    yield result
                    continue
                outlook = self._after(result, choice)
            stack += reversed(list(self._branches(choice._replace(floor=floor), outlook)))

    def _assess(self, choice: _Choice) -> tuple[int, _Outlook | None]:
        """The least that a way could cost, and the need with the fewest helpers, if any is left."""
        more, narrowest = 0, None
        for need in self._problem.needs:
            outlook = self._outlook(need, choice)
            if outlook.fewest > len(outlook.helpers):
                return NEVER, None
            if outlook.fewest:
                weights = sorted(weight(self._offered[key]) for key in outlook.helpers)
                more = max(more, sum(weights[: outlook.fewest]))
                if narrowest is None or _breadth(outlook) < _breadth(narrowest):
                    narrowest = outlook
        return cost_of(choice.chosen.values()) + more, narrowest

    def _outlook(self, need: Need, choice: _Choice) -> _Outlook:
        options = sorted((self._mend(lack, choice) for lack in need.options), key=self._promise)
        if len(options) < need.wanted or options[need.wanted - 1].fewest == NEVER:
            return _Outlook(NEVER, [])
        counts = [option.fewest for option in options[: need.wanted]]
        helps = Counter(
            key for option in options if option.fewest < NEVER for key in option.helpers
        )
        if not counts[-1]:
            return _Outlook(0, [])
        # One victim may count towards several options, as a task with four devices does.
        fewest, left = 0, sum(counts)
        for reach in sorted(helps.values(), reverse=True):
            if left > 0:
                fewest, left = fewest + 1, left - reach
        return _Outlook(max(fewest, counts[-1]), sorted(helps, key=lambda key: -helps[key]))

    def _promise(self, option: _Outlook) -> tuple[int, int]:
        return option.fewest, self._rank[option.helpers[0]] if option.helpers else 0

    def _mend(self, lack: Lack, choice: _Choice) -> _Outlook:
        """The fewest more victims that could make good one option."""
        hardest = _Outlook(0, [])
        for dimension, lacking in lack.items():
            givers = self._givers[dimension]
            lacking -= sum([amount for key, amount in givers if key in choice.chosen])
            if lacking <= 0:
                continue
            left = [
                e for e in givers if e[0] not in choice.chosen and e[0] not in choice.passed_over
            ]
            count = 0
            while lacking > 0 and count < len(left):
                lacking, count = lacking - left[count][1], count + 1
            if lacking > 0:
                return _Outlook(NEVER, [])
            if count > hardest.fewest:
                hardest = _Outlook(count, [key for key, _ in left])
        return hardest

    def _after(self, rejection: Rejection | None, choice: _Choice) -> _Outlook:
        if rejection is None or rejection.remedy is not Remedy.EVICTION:
            return _Outlook(0, [])
        suspects = (
            set(self._problem.suspects(rejection)) - choice.passed_over - choice.chosen.keys()
        )
        return _Outlook(0, [key for key in self._offered if key in suspects])

    def _branches(self, choice: _Choice, outlook: _Outlook) -> Iterator[_Choice]:
        if outlook.fewest == len(outlook.helpers) > 0:
            if forced := self._taking(choice, outlook.helpers):
                yield forced
            return
        passed_over, seen = set(choice.passed_over), set()
        for key in sorted(outlook.helpers, key=self._toll):
            # Only the arithmetic can tell that two victims would do the same.
            likeness = self._likeness(key) if outlook.fewest else key
            if likeness not in seen:
                seen.add(likeness)
                if branch := self._taking(
                    choice._replace(passed_over=frozenset(passed_over)), [key]
                ):
                    yield branch
            passed_over.add(key)

    def _toll(self, key: str) -> int:
        spare, size = self._setting.pool.spare(self._cluster, self._offered[key])
        return 1 if spare > 0 else size

    def _likeness(self, key: str) -> Hashable:
        victim = self._offered[key]
        gang = victim.workload if self._setting.pool.is_in_gang(self._cluster, victim) else ""
        gives = tuple([gives.get(key) for gives in self._problem.gives.values()])
        shape = victim.task.shape
        wanted = self._members[0].task.shape
        sensitive = self._setting.pool.policy.moves or wanted.affinity or wanted.spread
        held = shape if sensitive else (shape.resources, shape.namespace, shape.claims)
        return victim.node, victim.terms, victim.devices, gang, gives, held

    def _taking(self, choice: _Choice, keys: Sequence[str]) -> _Choice | None:
        pool, batches, chosen = self._setting.pool, list(choice.batches), dict(choice.chosen)
        for key in keys:
            if key not in chosen:
                batch = pool.batch(self._cluster, self._offered[key], chosen.values())
                if batch is None:
                    return None
                batches.append(batch)
                chosen.update((victim.id, victim) for victim in batch)
        if not pool.policy.permits(self._cluster, batches):
            return None
        floor = max(choice.floor, cost_of(chosen.values()))
        return _Choice(tuple(batches), chosen, choice.passed_over, floor)

    def _try(self, choice: _Choice) -> Steps[Way | Rejection | None]:
        victims, placed = list(choice.chosen.values()), []
        self._setting.budget.spend(_TRIAL_STEPS * (len(victims) + len(self._members)))
        trial = yield from without(self._draft, victims)
        for member in self._members:
            result = self._setting.placer.put(trial, member, self._node)
            yield
            if isinstance(result, Rejection):
                return result
            placed.append(result)
        moves = yield from rehouse(trial, self._setting, victims)
        return moves and Way(trial, placed=tuple(placed)).then(moves)


def _breadth(outlook: _Outlook) -> int:
    return len(outlook.helpers) - outlook.fewest
