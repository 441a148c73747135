"""Planners at work on their forks, outside the writer."""

from typing import Any

from schedsvc.core.plan_queue import Ticket
from schedsvc.core.write import AtomicPlanner, Planner
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.table import NodeTable

MAX_SEARCHES = 4
"""Beyond these, a planner keeps the right of way, so that no other starts."""
_SPARE_TABLES = 2


class TablePool:
    """Node tables for forks. Each has one user at a time, and stays warm for the next."""

    def __init__(self) -> None:
        self._spare: list[NodeTable] = []

    def borrow(self) -> NodeTable:
        return self._spare.pop() if self._spare else NodeTable()

    def give_back(self, table: NodeTable) -> None:
        self._spare.append(table)
        if len(self._spare) > _SPARE_TABLES:
            self._spare.pop(0).forget()


class Search:
    """One run of a write's planner on a fork."""

    def __init__(self, ticket: Ticket, planner: Planner[Any], base: Cluster, fork: Draft) -> None:
        self.ticket, self.planner, self.base, self.fork = ticket, planner, base, fork
        self.table = fork.cluster.table_cache
        self.result: Any = None
        self.error: Exception | None = None
        self._steps = self._begin()

    def _begin(self) -> Steps[Any]:
        return self.planner.plan(self.fork)

    @property
    def may_be_overtaken(self) -> bool:
        """By writes that take room."""
        return self.planner.is_searching and not self.planner.insists

    def step(self) -> bool:
        """Works up to the planner's next pause. False once it has ended."""
        try:
            next(self._steps)
        except StopIteration as end:
            self.result = end.value
        except Exception as error:
            self.error = error
        else:
            return True
        return False


class Replay(Search):
    """A large plan that was overtaken, being replayed on a fork of a newer state.

    Facts go on meanwhile, and take the next revisions. So its draft is given a later one.
    """

    planner: AtomicPlanner[Any]

    def __init__(self, search: Search, head: Cluster, fork: Draft) -> None:
        self.planned_on = search.base
        self.overtaking: list[Change] = []
        """What has been committed since it began."""
        super().__init__(search.ticket, search.planner, head, fork)

    def _begin(self) -> Steps[Any]:
        return self.planner.replay(self.fork, self.planned_on)

    @property
    def may_be_overtaken(self) -> bool:
        return False
