"""The nodes that a limit by domain closes, kept up to date while a run of tasks is placed."""

import numpy as np

from schedsvc.model.task import Shape
from schedsvc.placement.compiled_task import UNFIT
from schedsvc.placement.topology_counts import DomainLimit
from schedsvc.state.cluster import Cluster
from schedsvc.state.table import Floats, Ints


class Fence:
    """One limit, with counts of its own. Work may only arrive."""

    penalties: Floats
    """By row: UNFIT where the limit is reached, and 0 elsewhere."""

    def __init__(self, cluster: Cluster, limit: DomainLimit) -> None:
        self._cluster, self._limit = cluster, limit
        table = cluster.table()
        self._counts, self._rows = limit.count_key.of(table).copy(), table.rows
        self._is_counted: dict[Shape, bool] = {}
        self._rows_of: dict[int, Ints] = {}
        """By domain."""
        self.may_reopen = limit.min_domains is not None
        """A spread's ceiling rises as the emptiest domains fill."""
        self._survey()

    def _survey(self) -> None:
        counts = self._counts
        self._ceiling = self._limit.ceiling(counts)
        self.penalties = np.where(counts.totals > self._ceiling, UNFIT, 0.0).take(counts.domains)
        if self.may_reopen:
            self.penalties[counts.unlabelled] = UNFIT

    def closes(self, node: str) -> bool:
        return node not in self._rows or self.penalties.item(self._rows[node]) == UNFIT

    def add(self, shape: Shape, node: str) -> None:
        """Notes a task that has been placed, and that the limit's presences include."""
        if (is_counted := self._is_counted.get(shape)) is None:
            matcher = self._limit.count_key.matcher
            is_counted = self._is_counted[shape] = matcher.includes(self._cluster, shape)
        if not is_counted:
            return
        counts, row = self._counts, self._rows[node]
        counts.add(row, 1)
        if self.may_reopen and self._limit.ceiling(counts) != self._ceiling:
            self._survey()
        elif counts.near(row) > self._ceiling:
            self.penalties[row if counts.is_by_node else self._neighbours(row)] = UNFIT

    def _neighbours(self, row: int) -> Ints:
        domains = self._counts.domains
        if (domain := domains.item(row)) not in self._rows_of:
            self._rows_of[domain] = np.flatnonzero(domains == domain)
        return self._rows_of[domain]
