"""Whose turn it is: from the root down a queue, then one of its users, then that user's work.

Gangs that have lost members come before all that, as the rest of them holds room and does nothing.
"""

import heapq
import itertools
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from schedsvc.model.base import Steps
from schedsvc.model.workload import Workload
from schedsvc.placement.minimum import Standing
from schedsvc.planning.backlog.equivalence import EquivalenceClass, Rank
from schedsvc.planning.backlog.precedence import Precedence
from schedsvc.planning.shares import FairShares
from schedsvc.state.cluster import Cluster

_Judge: TypeAlias = Callable[[Cluster, Rank], tuple[Any, ...]]
"""Gives a branch's sort key among its siblings, from the rank of the work that it has next."""


class _Entry(NamedTuple):
    """A branch or a line in its parent's heap."""

    key: tuple[Any, ...]
    rank: Rank
    number: int
    turn: "_Branch | EquivalenceClass"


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
        for line in lines:
            yield
            workload = cluster.workloads[line.first()[-1]]
            if _is_broken(cluster, workload):
                self._push(self._repairs, (), line.first(), line)
                continue
            owner = line.queue, workload.terms.user
            if owner not in users:
                users[owner] = self._branch_of(cluster, *owner)
            self._push_line(cluster, users[owner], line)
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
            turn = heapq.heappop(turn.waiting).turn
        return turn

    def done(self, cluster: Cluster, again: Iterable[EquivalenceClass]) -> None:
        """A repaired gang's extras are new work, and wait for the next pass."""
        for line in again if self._path[0] is not self._repairs else ():
            self._push_line(cluster, self._path[-1], line)
        for child, parent in itertools.pairwise(reversed(self._path)):
            self._push_branch(cluster, parent, child)

    def _push_line(self, cluster: Cluster, user: _Branch, line: EquivalenceClass) -> None:
        """Of equal priority, minimums go before extras, which they could otherwise evict."""
        rank = line.first()
        self._push(user, (rank[0], _has_its_minimum(cluster, rank[-1])), rank, line)

    def _push_branch(self, cluster: Cluster, parent: _Branch, child: _Branch) -> None:
        if child.waiting:
            rank = child.waiting[0].rank
            key = child.judge(cluster, rank) if len(parent.children) > 1 else ()
            self._push(parent, key, rank, child)

    def _push(
        self, branch: _Branch, key: tuple[Any, ...], rank: Rank, turn: _Branch | EquivalenceClass
    ) -> None:
        heapq.heappush(branch.waiting, _Entry(key, rank, next(self._numbers), turn))


def _has_its_minimum(cluster: Cluster, name: str) -> bool:
    gang = name, cluster.workloads[name].manager
    return gang in cluster.cohorts and Standing(cluster, *gang).tally.is_met()


def _is_broken(cluster: Cluster, workload: Workload) -> bool:
    gang = workload.name, workload.manager
    return gang in cluster.cohorts and Standing(cluster, *gang).is_broken
