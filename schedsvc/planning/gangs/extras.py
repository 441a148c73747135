"""The tasks of a workload beyond its minimum, in the order in which they get their turns."""

import dataclasses
import heapq
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence

from schedsvc.model.allocation import Allocation, Assignment
from schedsvc.model.base import Steps, finish
from schedsvc.model.gang import RankKey, rank_order
from schedsvc.model.rejection import Summary
from schedsvc.model.task import Shape
from schedsvc.placement.minimum import by_subgroup
from schedsvc.placement.verify import NAME_TAKEN
from schedsvc.planning import capacity_bounds
from schedsvc.planning.gangs.fit import place_minimum
from schedsvc.planning.placer import Placer
from schedsvc.planning.topology import Levels
from schedsvc.planning.work import Run, Work, runs_of
from schedsvc.state.draft import Draft

_MAX_SHAPES_TRIED_WITHOUT_ROOM = 8


@dataclasses.dataclass(slots=True)
class _RunCursor:
    """How far a run has got."""

    members: Iterator[Assignment]
    shapes: int
    head: Assignment | None = None
    misfits: dict[Shape, Summary] = dataclasses.field(default_factory=dict)

    def drain(self) -> Iterator[Assignment]:
        head, self.head = self.head, None
        return itertools.chain((head,), self.members) if head else iter(())


class Extras:
    """They go by rank. A subgroup that has not started gets one turn, for its whole minimum.

    A turn is `next_unit`, then `place` or some other way to find it room, then `settle`. Tasks are
    read only as far as they are tried, so a turn costs the same however many wait.
    """

    def __init__(self, work: Work, runs: Iterable[Run], placed: Sequence[Allocation]) -> None:
        """`runs` are all its tasks, and `placed` is what its minimum has just got."""
        self.left_over: list[tuple[Iterable[Assignment], Summary]] = []
        """Those that found no place. Each iterable can be read once."""
        self._work, self._tally = work, work.tally
        self._done: set[tuple[str, bool]] = set()
        self._heap: list[tuple[RankKey, int, _RunCursor]] = []
        self._cursors: dict[str, list[_RunCursor]] = {}
        self._numbers = itertools.count()
        self._current: _RunCursor | None = None
        self._surroundings: dict[str, list[Placer]] = {}
        self._misfit_units: dict[Hashable, Summary] = {}
        self._count(placed)
        self._add_runs(runs)

    def __bool__(self) -> bool:
        while self._heap and self._heap[0][2].head is None:
            heapq.heappop(self._heap)
        return bool(self._heap)

    def _count(self, placed: Iterable[Allocation]) -> None:
        own = [each for each in placed if each.workload == self._work.name]
        self._done.update((each.task.key, each.task.canary) for each in own)
        if self._tally is not None:
            self._tally = self._tally.plus_all(by_subgroup(own))

    def _add_runs(self, runs: Iterable[Run]) -> None:
        for run in runs:
            cursor = _RunCursor(run.members(), run.shapes)
            self._advance(cursor)
            if cursor.head:
                self._cursors.setdefault(cursor.head.task.subgroup, []).append(cursor)

    def _advance(self, cursor: _RunCursor) -> None:
        unplaced = (m for m in cursor.members if (m.task.key, m.task.canary) not in self._done)
        cursor.head = next(unplaced, None)
        if cursor.head:
            heapq.heappush(self._heap, (rank_order(cursor.head.task), next(self._numbers), cursor))

    def _unplaced(self, cursor: _RunCursor) -> Iterator[Assignment]:
        return (m for m in cursor.drain() if (m.task.key, m.task.canary) not in self._done)

    def next_unit(self, draft: Draft) -> Work:
        """The next task. If that is the first of a subgroup or of a domain, it is all the tasks of
        that subgroup, of which only as many are needed as can start it."""
        assert self
        cursor, work, tally = heapq.heappop(self._heap)[2], self._work, self._tally
        assert cursor.head is not None
        goal, needed, members = work.tree.path(cursor.head.task.subgroup)[0], 1, [cursor.head]
        self._current = cursor
        if tally and (unmet := tally.outermost_unmet(goal)) is not None:
            goal, needed, self._current = unmet, tally.needed(unmet), None
        elif goal not in self._surroundings and not Levels(draft.cluster, work).is_anchored(goal):
            self._current = None
        if self._current is None:
            cursors = (c for leaf in work.tree.leaves(goal) for c in self._cursors.pop(leaf, ()))
            members = [member for each in cursors for member in self._unplaced(each)]
        return dataclasses.replace(
            work, members=members, needed=needed, goal=goal, tally=tally, runs=None, is_extra=True
        )

    def take_all(self) -> list[Assignment]:
        """For a caller that gives them their turns itself."""
        cursors = (cursor for each in self._cursors.values() for cursor in each)
        members = (member for cursor in cursors for member in self._unplaced(cursor))
        return sorted(members, key=lambda member: rank_order(member.task))

    def place(self, draft: Draft, placer: Placer, unit: Work) -> Steps[list[Allocation] | Summary]:
        """In the room that there is, as near to the other members as it can."""
        if self._current is None:
            known = self._misfit_units.get(self._likeness_of(unit))
            return known or unit.shortage() or (yield from place_minimum(draft, placer, unit))
        [member] = unit.members
        if known := self._current.misfits.get(member.task.shape):
            return known
        if unit.goal not in self._surroundings:
            fences = Levels(draft.cluster, unit).surroundings(unit.goal)
            self._surroundings[unit.goal] = [placer.inside(f) if f else placer for f in fences]
        refusal = None
        for nearness, inside in enumerate(self._surroundings[unit.goal]):
            result = inside.place(draft, member)
            yield
            if isinstance(result, Allocation):
                if nearness:  # It has opened another domain.
                    self._surroundings.clear()
                return [result]
            refusal = result
        return inside.explain(draft, member, refusal)

    def _likeness_of(self, unit: Work) -> Hashable:
        """Equal for subgroups that have not started, and would get the same answer."""
        group = unit.tree.groups[unit.goal]
        if unit.tree.children[unit.goal] or (unit.tally and unit.tally.count(unit.goal)):
            return unit.goal
        return group.parent, group.topology, unit.needed, tuple(m.task.shape for m in unit.members)

    def settle(self, draft: Draft, unit: Work, result: Sequence[Allocation] | Summary) -> None:
        """Ends a unit's turn, with what it got or with why it got nothing."""
        cursor = self._current
        if not isinstance(result, Summary):
            self._count(result)
            if cursor is None:
                self._surroundings.clear()
                self._add_runs(finish(runs_of(unit.members)))
            else:
                self._advance(cursor)
        elif cursor is None:
            self.left_over.append((unit.members, result))
            if result.code != NAME_TAKEN.code:
                self._misfit_units[self._likeness_of(unit)] = result
        elif self._is_exhausted(draft, cursor, unit.members[0].task.shape, result):
            self.left_over.append((self._unplaced(cursor), result))
        else:
            self.left_over.append((unit.members, result))
            self._advance(cursor)

    def _is_exhausted(
        self, draft: Draft, cursor: _RunCursor, shape: Shape, reason: Summary
    ) -> bool:
        """Whether the rest of a run is known to fit no better than this shape did."""
        if reason.code == NAME_TAKEN.code:
            return False
        cursor.misfits[shape] = reason
        if self._work.runs is None:  # Each task of a request gets a reason of its own.
            return cursor.shapes == 1
        if len(cursor.misfits) == cursor.shapes:
            return True
        if len(cursor.misfits) < _MAX_SHAPES_TRIED_WITHOUT_ROOM:
            return False
        return not (reason.nodes or shape.claims) or capacity_bounds.is_full(draft.cluster, shape)
