"""Whose turn it is: from the root down, the queue that is furthest below its due."""

import heapq
import itertools
from collections.abc import Iterable
from fractions import Fraction

from schedsvc.planning.backlog.equivalence import EquivalenceClass, Rank
from schedsvc.planning.shares import Account, Shares
from schedsvc.state.cluster import Cluster

_Standing = tuple[bool, bool, Fraction]


class _Branch:
    """A queue, with the lines or the queues below it that wait for a turn."""

    def __init__(self, account: Account | None) -> None:
        self.account = account
        self.waiting: list[tuple[_Standing | tuple[()], Rank, int, _Branch | EquivalenceClass]] = []


class QueueOrder:
    """Take `next`, serve it, then call `done`. Without shares, priority and age alone decide."""

    def __init__(
        self, cluster: Cluster, lines: Iterable[EquivalenceClass], shares: Shares | None
    ) -> None:
        self._shares, self._root, self._numbers = shares, _Branch(None), itertools.count()
        self._path: list[_Branch] = []
        branches: dict[Account, _Branch] = {}
        links: list[tuple[int, _Branch, _Branch]] = []
        for line in lines:
            branch = self._root
            for depth, account in enumerate(shares.paths[line.queue] if shares else ()):
                if account not in branches:
                    branches[account] = _Branch(account)
                    links.append((depth, branch, branches[account]))
                branch = branches[account]
            self._push_line(branch, line)
        for _, parent, child in sorted(links, key=lambda link: -link[0]):
            self._push_branch(cluster, parent, child)

    def next(self) -> EquivalenceClass | None:
        self._path = []
        turn: _Branch | EquivalenceClass = self._root
        while isinstance(turn, _Branch):
            if not turn.waiting:
                return None
            self._path.append(turn)
            turn = heapq.heappop(turn.waiting)[-1]
        return turn

    def done(self, cluster: Cluster, again: EquivalenceClass | None) -> None:
        if again is not None:
            self._push_line(self._path[-1], again)
        for child, parent in itertools.pairwise(reversed(self._path)):
            self._push_branch(cluster, parent, child)

    def _push_line(self, branch: _Branch, line: EquivalenceClass) -> None:
        heapq.heappush(branch.waiting, ((), line.first(), next(self._numbers), line))

    def _push_branch(self, cluster: Cluster, parent: _Branch, child: _Branch) -> None:
        if child.waiting:
            assert child.account is not None
            standing = self._standing(cluster, child.account)
            entry = (standing, child.waiting[0][1], next(self._numbers), child)
            heapq.heappush(parent.waiting, entry)

    def _standing(self, cluster: Cluster, account: Account) -> _Standing:
        """Queues under their quota go first and those with no share last. The others go by the
        largest part that they use of their share of anything scarce."""
        assert self._shares is not None
        names = [name for name in self._shares.scarce if account.claim.get(name)]
        under_quota, no_share, saturation = False, False, Fraction(0)
        for name in names or account.share:
            used, share = account.used(cluster, name), account.share.get(name, 0)
            under_quota |= used < min(account.quota.get(name, 0), share)
            no_share |= not share
            saturation = max(saturation, Fraction(used) / (share or 1))
        return not under_quota, no_share, saturation
