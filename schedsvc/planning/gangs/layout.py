"""The search over a gang's tree: which subgroups start, in which domains, with how many tasks.

Subgroups are placed one after another, each in the room that those before it left. If one does not
fit there, all are packed again together. If that fails too, the latest choice is taken back.
Once the budget is spent nothing is taken back, so what remains is linear in the gang's size.

The methods that return `Ways` give each state that they can reach, the best first.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from immutables import Map

from schedsvc.model.allocation import Allocation
from schedsvc.model.base import Steps
from schedsvc.model.gang import ROOT
from schedsvc.model.rejection import Rejection
from schedsvc.placement.minimum import Tally
from schedsvc.placement.traits import ClusterEvent
from schedsvc.planning.gangs.bounds import passed_bound
from schedsvc.planning.gangs.domains import DomainChoice, DomainChooser
from schedsvc.planning.gangs.kinds import Part
from schedsvc.planning.gangs.relaxation import Relaxation
from schedsvc.planning.gangs.roster import Roster
from schedsvc.planning.gangs.search import Misfit, place_parts
from schedsvc.planning.placer import Placer
from schedsvc.state.draft import Draft
from schedsvc.state.maps import EMPTY

_PARTS_PER_UNIT = 20


class _Layer(NamedTuple):
    """Tasks placed on a trial of the layer below, or of the draft."""

    trial: Draft
    placed: Sequence[Allocation]
    below: "_Layer | None"


class _Choices(NamedTuple):
    """The choices made so far."""

    tally: Tally
    fences: "Map[str, DomainChoice]" = EMPTY
    """By subgroup, for those that have chosen a domain."""
    parts: "Map[str, Part]" = EMPTY
    """By subgroup, for those that get tasks."""
    layer: _Layer | None = None
    used: "Map[tuple[str, int], int]" = EMPTY
    """How many of each kind the layers have placed, by subgroup and the kind's index in it."""
    is_deferred: bool = False
    """Some parts are in no layer, as they may need neighbours that are yet to come."""


Ways: TypeAlias = Iterator[_Choices | None]
"""None is a pause."""
_Moves: TypeAlias = Iterator[tuple[_Choices, int | None] | None]
"""States, each with the position from which to go on, or None if it is complete."""


class Layout:
    """One search to meet `goal`, which is a subgroup or the root, with `needed` tasks or more.

    With `explaining` it tries only the nearest miss, to learn what stands in the way.
    """

    def __init__(
        self,
        draft: Draft,
        placer: Placer,
        roster: Roster,
        goal: str,
        needed: int,
        explaining: bool = False,
    ) -> None:
        self._draft, self._placer, self._roster = draft, placer, roster
        self._goal, self._needed, self._explaining = goal, needed, explaining
        self._tree, self._likeness = roster.tree, roster.likeness
        self._before = Relaxation(draft, placer, roster.likeness)
        relents = roster.likeness.traits.relents_on is ClusterEvent.ARRIVAL
        self._may_defer = relents and bool(self._tree.children[goal]) and not explaining
        self._kind_of = {
            (member.task.key, member.task.canary): (leaf, index)
            for leaf in (self._tree.leaves(goal) if self._tree.children[goal] else ())
            for index, kind in enumerate(roster.kinds(leaf))
            for member in kind
        }
        self.undecided = False
        """Some way was left untried for lack of budget."""
        self.bound: Rejection | None = None
        """A bound of the queue that no way can keep."""
        self.misfit: tuple[str, Misfit] | None = None
        """The subgroup at which the search that got furthest was stopped."""

    def run(self) -> Steps[list[Allocation] | None]:
        """Without a way, the draft is as it was."""
        meet = partial(self._meet, self._goal, self._needed)
        for way in self._inside(self._goal, self._needed, meet, _Choices(self._roster.tally)):
            state = (yield from self._repack(way)) if way and way.is_deferred else way
            if state:
                return _adopt(self._draft, state.layer)
            if self.bound or (way and not self._may_backtrack()):
                break
            yield
        return None

    def _may_backtrack(self) -> bool:
        if self._explaining or self.bound:
            return False
        may = self._placer.budget.spend()
        self.undecided |= not may
        return may

    def _inside(
        self, name: str, needed: int, then: Callable[[_Choices], Ways], state: _Choices
    ) -> Ways:
        """Goes on with a domain chosen for a subgroup, and for each that holds it."""
        path = self._tree.path(name)
        at = next((at for at in reversed(range(len(path))) if path[at] not in state.fences), None)
        if at is None:
            yield from then(state)
            return
        outer = state.fences[path[at + 1]] if path[at] != ROOT else None
        for choice in self._choices(path[at], needed, outer, state):
            if choice:
                chosen = state._replace(fences=state.fences.set(path[at], choice))
                yield from self._inside(name, needed, then, chosen)
            yield None

    def _choices(
        self, name: str, needed: int, outer: DomainChoice | None, state: _Choices
    ) -> Iterator[DomainChoice | None]:
        fence = outer.fence if outer else None
        if self._tree.groups[name].topology is None:
            yield DomainChoice(fence, True)
            return
        layer = state.layer
        now = Relaxation(layer.trial, self._placer, self._likeness) if layer else self._before
        chooser = DomainChooser(self._roster, name, needed, self._before, now)
        if self._explaining:
            yield (yield from chooser.nearest_miss(fence))
        else:
            yield from chooser.choices(fence)

    def _meet(self, name: str, needed: int, state: _Choices) -> Ways:
        """Brings a subgroup that has its domain to its minimum."""
        roster, fence, children = self._roster, state.fences[name].fence, self._tree.children[name]
        if (children or (fence and len(roster.kinds(name)) > 1)) and not (
            self._explaining or (yield from roster.could_meet(self._before, name, needed, fence))
        ):
            return
        if not children:
            yield from self._add(name, needed, state)
            return
        unmet = roster.unmet_children(name)
        if len(unmet) == state.tally.subgroups_lacking(name):
            unmet.sort(key=lambda child: -state.tally.needed(child))
        else:  # Those that have members already are completed first.
            unmet.sort(key=lambda child: not state.tally.count(child))
        yield from self._explore(state, partial(self._next_subgroup, name, unmet))

    def _explore(self, start: _Choices, moves: Callable[[_Choices, int], _Moves]) -> Ways:
        """Depth first, on a stack of its own, as a gang may have thousands of subgroups."""
        stack = [moves(start, 0)]
        while stack:
            try:
                move = next(stack[-1])
            except StopIteration:
                stack.pop()
                if stack and not self._may_backtrack():
                    return
                continue
            if move is None:
                yield None
            elif move[1] is None:
                yield move[0]
            else:
                stack.append(moves(move[0], move[1]))

    def _next_subgroup(self, name: str, unmet: list[str], state: _Choices, start: int) -> _Moves:
        lacking = state.tally.subgroups_lacking(name)
        if not lacking:
            for way in self._top_up(name, state):
                yield way and (way, None)
            return
        tried: set[Hashable] = set()
        for at in range(start, len(unmet) - lacking + 1):
            for way in self._start(unmet[at], state, tried):
                yield way and (way, at + 1)

    def _start(self, name: str, state: _Choices, tried: set[Hashable]) -> Ways:
        """Meets a subgroup, unless one that can stand in for it has been `tried`."""
        mark = self._tree.groups[name].parent, self._roster.signature(name)
        if mark not in tried:
            tried.add(mark)
            needed = state.tally.needed(name)
            yield from self._inside(name, needed, partial(self._meet, name, needed), state)

    def _top_up(self, name: str, state: _Choices) -> Ways:
        """Adds tasks until a subgroup has its `min_tasks`: first to the subgroups in it that are
        met, then by starting others."""
        tree, tally = self._tree, state.tally
        if not tally.tasks_lacking(name):
            yield state
            return
        below = [each for each in tree.descendants(name) if self._roster.can_be_met(each)]
        below.sort(key=lambda each: not (tally.is_met(each) and self._is_open(each, name, tally)))
        unused = (0 if tree.children[each] else self._unused(each, state) for each in below[::-1])
        unused_from = [*accumulate(unused, initial=0)][::-1]
        self._placer.budget.spend(len(below) // _PARTS_PER_UNIT)
        yield from self._explore(state, partial(self._next_task, name, below, unused_from))

    def _is_open(self, name: str, top: str, tally: Tally) -> bool:
        """Whether the subgroups between these two are met, so that tasks in it are of use."""
        path = self._tree.path(name)
        return all(map(tally.is_met, path[1 : path.index(top)]))

    def _next_task(
        self, name: str, below: list[str], unused_from: list[int], state: _Choices, start: int
    ) -> _Moves:
        tally, tried = state.tally, set[Hashable]()
        for at in range(start, len(below)):
            group = below[at]
            unused = 0 if self._tree.children[group] else self._unused(group, state)
            if unused + unused_from[at + 1] < tally.tasks_lacking(name):
                return
            if not self._is_open(group, name, tally):
                continue
            ways: Ways = iter(())
            if not tally.is_met(group):
                ways = self._start(group, state, tried)
            elif unused:
                ways = self._inside(group, 1, partial(self._add, group, 1), state)
            for way in ways:
                yield way and (way, at if way.tally.tasks_lacking(name) else None)

    def _unused(self, leaf: str, state: _Choices) -> int:
        return self._roster.size(leaf) - (state.parts[leaf].needed if leaf in state.parts else 0)

    def _add(self, leaf: str, count: int, state: _Choices) -> Ways:
        """Places so many more tasks of a subgroup that holds tasks, and has its domain."""
        choice, kinds = state.fences[leaf], self._roster.kinds(leaf)
        earlier = state.parts[leaf].needed if leaf in state.parts else 0
        part = Part(kinds, earlier + count, choice.fence)
        after = state._replace(
            tally=state.tally.plus(leaf, count), parts=state.parts.set(leaf, part)
        )
        is_last_chance = choice.is_widest and not (state.parts or self._may_defer)
        if not state.is_deferred:
            starts = (state.used.get((leaf, index), 0) for index in range(len(kinds)))
            rest = [kind[at : at + count] for kind, at in zip(kinds, starts, strict=True)]
            trial = (state.layer.trial if state.layer else self._draft).trial()
            more = Part(list(filter(None, rest)), count, choice.fence)
            search = not (self._explaining or self._may_defer)
            result = yield from place_parts(trial, self._placer, self._likeness, [more], search)
            if not isinstance(result, Misfit):
                yield self._with_layer(after, _Layer(trial, result, state.layer))
                return
            self.undecided |= result.undecided and is_last_chance
            yield from self._note(leaf, state, result)
        if is_last_chance or not (choice.is_widest and self._may_backtrack()):
            return
        if (yield from self._before.problem(self._rivals(part, after))) is not None:
            deferred = after._replace(is_deferred=True)
            yield deferred if self._may_defer else (yield from self._repack(after))

    def _rivals(self, part: Part, state: _Choices) -> list[Part]:
        """The parts that may use some of this one's nodes."""
        self._placer.budget.spend(len(state.parts) // _PARTS_PER_UNIT)
        return [
            other
            for _, other in sorted(state.parts.items())
            if not (part.fence and other.fence and (part.fence.rows | other.fence.rows).all())
        ]

    def _repack(self, state: _Choices) -> Steps[_Choices | None]:
        """Places all the parts afresh, together."""
        parts = sorted(state.parts.items())
        trial = self._draft.trial()
        result = yield from place_parts(trial, self._placer, self._likeness, [p for _, p in parts])
        if isinstance(result, Misfit):
            self.undecided |= result.undecided
            return None
        afresh = state._replace(used=EMPTY, is_deferred=False)
        return self._with_layer(afresh, _Layer(trial, result, None))

    def _with_layer(self, state: _Choices, layer: _Layer) -> _Choices:
        used = state.used
        keys = ((each.task.key, each.task.canary) for each in layer.placed if self._kind_of)
        for kind, count in Counter(map(self._kind_of.__getitem__, keys)).items():
            used = used.set(kind, used.get(kind, 0) + count)
        return state._replace(layer=layer, used=used)

    def _note(self, leaf: str, state: _Choices, misfit: Misfit) -> Steps[None]:
        placed = misfit.placed + state.tally.count() - self._roster.tally.count()
        if self.misfit is None or placed > self.misfit[1].placed:
            self.misfit = leaf, misfit._replace(placed=placed)
        if misfit.reason.cause:
            least = self._roster.least_parts(self._goal, self._needed)
            self.bound = yield from passed_bound(self._draft, self._placer, least)


def _adopt(draft: Draft, top: _Layer | None) -> list[Allocation]:
    layers = []
    while top is not None:
        layers.append(top)
        top = top.below
    for layer in reversed(layers):
        draft.adopt(layer.trial)
    return [allocation for layer in reversed(layers) for allocation in layer.placed]
