"""Whose turn it is: from the root down a queue, then one of its users, then that user's work.

Gangs that have lost members come before all that, as the rest of them holds room and does nothing.
"""

import heapq
import itertools
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, TypeAlias

from schedsvc.model.base import Steps
from schedsvc.model.workload import Workload
from schedsvc.placement.minimum import Standing
from schedsvc.planning.backlog.equivalence import EquivalenceClass, Rank
from schedsvc.planning.backlog.precedence import Precedence
from schedsvc.planning.shares import FairShares
from schedsvc.state.cluster import Cluster

_Judge: TypeAlias = Callable[[Cluster, Rank], tuple[Any, ...]]
"""Gives a branch's sort key among its siblings, from the rank of the work that it has next."""


_Entry: TypeAlias = tuple[tuple[Any, ...], Rank, int, "_Branch | EquivalenceClass"]
"""A branch or a line in its parent's heap, after its sort key, its rank and a serial number."""

LINES_PER_STEP = 32


class _Branch:
    """A queue or a user, with what waits for a turn below it."""

    def __init__(self, judge: _Judge = lambda _cluster, _rank: ()) -> None:
        self.judge = judge
        self.waiting: list[_Entry] = []
        self.children: dict[Hashable, _Branch] = {}

    def child(self, name: Hashable, judge: _Judge) -> "_Branch":
        if name not in self.children:
            self.children[name] = _Branch(judge)
        return self.children[name]


class QueueOrder:
    """Call `line_up`. Then take `next`, serve it, and call `done`."""

    def __init__(self, shares: FairShares) -> None:
        self._shares, self._precedence = shares, Precedence(shares)
        self._root, self._repairs, self._numbers = _Branch(), _Branch(), itertools.count()
        self._path: list[_Branch] = []

    def line_up(self, cluster: Cluster, lines: Iterable[EquivalenceClass]) -> Steps[None]:
        users: dict[tuple[str, str], _Branch] = {}
        for count, line in enumerate(lines, 1):
            if not count % LINES_PER_STEP:
                yield
            rank = line.first()
            workload = cluster.workloads[rank[-1]]
            standing = _standing(cluster, workload)
            if standing and standing.is_broken:
                self._push(self._repairs, (), rank, line)
                continue
            owner = line.queue, workload.terms.user
            if owner not in users:
                users[owner] = self._branch_of(cluster, *owner)
            self._push(users[owner], _line_key(rank, standing), rank, line)
        yield from self._fill(cluster, self._root)

    def _branch_of(self, cluster: Cluster, queue: str, user: str) -> _Branch:
        branch = self._root
        for account in self._shares.tree(cluster).path(queue):
            branch = branch.child(account, partial(self._precedence.of_queue, account))
        if (record := cluster.queues.get(queue)) and record.skip_user_turns:
            user = ""
        return branch.child(user, partial(self._precedence.of_user, queue, user))

    def _fill(self, cluster: Cluster, branch: _Branch) -> Steps[None]:
        for child in branch.children.values():
            yield from self._fill(cluster, child)
            self._push_branch(cluster, branch, child)
            yield

    def next(self) -> EquivalenceClass | None:
        self._path = []
        turn: _Branch | EquivalenceClass = self._repairs if self._repairs.waiting else self._root
        while isinstance(turn, _Branch):
            if not turn.waiting:
                return None
            self._path.append(turn)
            turn = heapq.heappop(turn.waiting)[-1]
        return turn

    def done(self, cluster: Cluster, again: Iterable[EquivalenceClass]) -> None:
        """A repaired gang's extras are new work, and wait for the next pass."""
        for line in again if self._path[0] is not self._repairs else ():
            rank = line.first()
            key = _line_key(rank, _standing(cluster, cluster.workloads[rank[-1]]))
            self._push(self._path[-1], key, rank, line)
        for child, parent in itertools.pairwise(reversed(self._path)):
            self._push_branch(cluster, parent, child)

    def _push_branch(self, cluster: Cluster, parent: _Branch, child: _Branch) -> None:
        if child.waiting:
            rank = child.waiting[0][1]
            key = child.judge(cluster, rank) if len(parent.children) > 1 else ()
            self._push(parent, key, rank, child)

    def _push(
        self, branch: _Branch, key: tuple[Any, ...], rank: Rank, turn: _Branch | EquivalenceClass
    ) -> None:
        heapq.heappush(branch.waiting, (key, rank, next(self._numbers), turn))


def _standing(cluster: Cluster, workload: Workload) -> Standing | None:
    """None if it has had no member."""
    gang = workload.name, workload.manager
    return Standing(cluster, *gang) if gang in cluster.cohorts else None


def _line_key(rank: Rank, standing: Standing | None) -> tuple[int, bool]:
    """Of equal priority, minimums go before extras, which they could otherwise evict."""
    return rank[0], standing is not None and standing.tally.is_met()
