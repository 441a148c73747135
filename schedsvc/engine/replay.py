"""Turns stored edits back into a cluster, and mends those that were stored in format 1."""

from collections.abc import Iterable
from itertools import groupby
from typing import cast

from schedsvc.core.facts.device_models import with_models
from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import Record, Steps
from schedsvc.model.change import Change, Edit, Removal
from schedsvc.model.device import Claim
from schedsvc.model.node import Node
from schedsvc.state.cluster import KINDS, LEDGERS, Cluster

_ENDED = State.ENDED


class BareLedger:
    """The records alone, in plain dictionaries.

    A start replays the snapshot and the whole log into one of these. Totals and indexes are then
    made once, from the records that are left.
    """

    def __init__(self) -> None:
        self._kinds: dict[type[Record], dict[str, Record]] = {kind: {} for kind in LEDGERS}

    def add(self, records: Iterable[Edit]) -> None:
        """Takes a part of a snapshot, which has only live records, and each of them once."""
        for kind, alike in groupby(records, type):
            self._kinds[kind].update({each.key: each for each in cast(Iterable[Record], alike)})

    def apply(self, edit: Edit) -> Change:
        """The same change as `Cluster.apply` returns."""
        if isinstance(edit, Removal):
            return self._kinds[KINDS[edit.kind]].pop(edit.key, None), None
        records, key = self._kinds[type(edit)], edit.key
        old = records.pop(key, None)
        if type(edit) is not Allocation or edit.state is not _ENDED:
            records[key] = edit
        return old, edit

    def fill(self, cluster: Cluster, is_format_1: bool) -> Steps[None]:
        """Moves every record into an empty cluster, nodes first."""
        for kind in LEDGERS:
            records = self._kinds.pop(kind)
            if not is_format_1:
                yield from cluster.load(kind, records)
                continue
            for record in records.values():
                apply_format_1(cluster, record)
                yield


def apply_format_1(cluster: Cluster, edit: Edit) -> Change:
    """`Cluster.apply`, for an edit whose grants may lack the models of their devices."""
    if isinstance(edit, Allocation):
        return cluster.apply(with_models(cluster, edit))
    if isinstance(edit, Claim):
        return cluster.apply(with_models(cluster, edit))
    old, new = cluster.apply(edit)
    if isinstance(new, Node) and new.device_lists != getattr(old, "device_lists", ()):
        state = cluster.nodes[new.name]
        if state.loads[0].devices:  # Work was reported before these devices were.
            claims = [claim for claim in cluster.claims.values() if claim.node == new.name]
            for holder in (*state.allocations.values(), *claims):
                apply_format_1(cluster, holder)
    return old, new
