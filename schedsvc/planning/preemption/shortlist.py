"""Lets each of many alike tasks in one request look at a few nodes, and not at all of them.

A search over the whole fleet leaves a list of the next best nodes, and the least harm that any
other could do. The next such task searches only those and the nodes that have changed. If that
does no more harm, the whole fleet could not have given a better answer.
"""

from collections.abc import Hashable, Sequence
from operator import is_not
from typing import NamedTuple

import numpy as np

from schedsvc.planning.preemption.bounds import Bounds
from schedsvc.planning.preemption.candidates import Candidates
from schedsvc.planning.preemption.harm import Grade
from schedsvc.planning.preemption.way import RoomRequest, Way
from schedsvc.planning.residents import Resident
from schedsvc.state.table import Mask

_NODES_LISTED = 32


class Shortlist(NamedTuple):
    """The best nodes for some task, as they were."""

    rows: Mask
    grade: Grade
    """No node had a way under a lower ceiling."""
    floor: int
    """The least harm on any node that is not listed."""
    residents: Sequence[Sequence[Resident]]
    """By row."""

    def rows_now(self, candidates: Candidates) -> Mask | None:
        """With the nodes that have changed. None if those have become too many."""
        changed = np.fromiter(map(is_not, self.residents, candidates.residents.on_row), np.bool_)
        return self.rows | changed if np.count_nonzero(changed) <= _NODES_LISTED else None

    def proves_best(self, way: Way) -> bool:
        return (way.taken.grade, way.taken.harm) <= (self.grade, self.floor)


def key_of(request: RoomRequest, candidates: Candidates) -> Hashable | None:
    """Equal for searches that rank all unchanged nodes alike. None if a search has no equal."""
    work, kind = request.work, request.kinds[0]
    is_plain = request.is_lone and not (request.reaches_far or work.tree.has_topology)
    if not is_plain or candidates.may_move or work.spared or work.suspendable:
        return None
    asked = kind[0].task.shape, kind[0].task.job_group, work.terms, work.is_extra
    return asked, request.rows[0].tobytes(), candidates.grading()


def shortlist_after(request: RoomRequest, candidates: Candidates, way: Way) -> Shortlist | None:
    """`way` is the best of the whole fleet. None if there are few nodes anyway."""
    shape, grade = request.kinds[0][0].task.shape, way.taken.grade
    prospect = Bounds(candidates, grade).prospect(shape, request.rows[0], True, False)
    if len(prospect.rows) <= _NODES_LISTED:
        return None
    rows = np.zeros_like(request.rows[0])
    rows[prospect.rows[:_NODES_LISTED]] = True
    floor = prospect.floor(prospect.rows.item(_NODES_LISTED))
    return Shortlist(rows, grade, floor, candidates.residents.on_row)
