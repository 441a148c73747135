"""Planners at work on their forks, outside the writer."""

from typing import Any

from schedsvc.core.plan_queue import Ticket
from schedsvc.core.write import Planner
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
        self._steps = planner.plan(fork)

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
