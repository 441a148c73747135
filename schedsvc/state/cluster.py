"""The whole state, with the one function that changes it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any, TypeVar, cast

import msgspec
from immutables import Map
from msgspec.structs import replace

from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import Record, Steps, finish
from schedsvc.model.bookkeeping import Manager, Receipt, Tombstone, Watermark
from schedsvc.model.change import Change, Edit, Removal
from schedsvc.model.device import Claim, DeviceClass
from schedsvc.model.disruption import DisruptionBudget
from schedsvc.model.forecast import ArrivalCount, Forecast
from schedsvc.model.gang import ScheduledGang, SucceededTask
from schedsvc.model.job import Exit, Job, JobVersion, Progress
from schedsvc.model.node import Namespace, Node
from schedsvc.model.nomination import Nomination
from schedsvc.model.note import Note
from schedsvc.model.past_use import PastUse
from schedsvc.model.runtimes import RunHistory
from schedsvc.model.volume import StoragePool, Volume
from schedsvc.model.wall_time import WallTime
from schedsvc.model.window import Window
from schedsvc.model.workload import Hold, PendingTask, Queue, Workload
from schedsvc.state import derive, volumes
from schedsvc.state.allocations import AllocationChange, from_allocation, from_allocations
from schedsvc.state.coverage import from_budget
from schedsvc.state.ledger import Ledger
from schedsvc.state.table import NodeTable

R = TypeVar("R", bound=Record)

_RECORDS_PER_STEP = 100
_ENDED = State.ENDED


class Cluster(Ledger, eq=False):
    """A ledger that can be changed and forked, and read as a table. Its fields are in `Ledger`."""

    table_cache: NodeTable = msgspec.field(default_factory=NodeTable)

    def fork(self, table: NodeTable | None = None) -> "Cluster":
        """An independent state, in O(1). Neither side sees what the other then does.

        It shares this state's table, unless its owner brings one of its own.
        """
        fork = replace(self)
        if table is not None:
            fork.table_cache = table
            table.join(self.table_cache)
        return fork

    def table(self) -> NodeTable:
        """This state's nodes as columns. Valid until any fork changes or asks for the table."""
        table = self.table_cache
        if table.trail is not self.trail or table.cluster is not self:
            table.follow(self)
        return table

    def ledger(self, kind: type[R]) -> "Map[str, R]":
        records: Map[str, R] = getattr(self, LEDGERS[kind][0])
        return records

    def records(self) -> Iterator[Record]:
        for kind in LEDGERS:
            yield from self.ledger(kind).values()

    def apply(self, edit: Edit) -> Change:
        """The one way in which a loaded state changes. The order of edits changes no total."""
        new: Record | None
        kind, new = (KINDS[edit.kind], None) if isinstance(edit, Removal) else (type(edit), edit)
        field, update_derived = LEDGERS[kind]
        key, records = edit.key, getattr(self, field)
        old = records.get(key)
        kept = None if type(new) is Allocation and new.state is _ENDED else new
        if kept is not None:
            setattr(self, field, records.set(key, kept))
        elif old is not None:
            setattr(self, field, records.delete(key))
        if update_derived and (old is not None or kept is not None):
            update_derived(self, old, kept)
        return old, new

    def apply_all(self, changes: Sequence[AllocationChange]) -> None:
        """`apply` in bulk, for distinct allocations that do not end. Each is given as it is in
        this state, and as it is to be."""
        records = self.allocations.mutate()
        for old, new in changes:
            if new is not None:
                records[new.id] = new
            elif old is not None:
                del records[old.id]
        self.allocations = records.finish()
        finish(from_allocations(self, changes))

    def load(self, kind: type[R], records: Mapping[str, R]) -> Steps[None]:
        """What `apply` would do with each of these, in bulk. It must have none of the kind yet."""
        field, update_derived = LEDGERS[kind]
        assert not getattr(self, field)
        if kind is Allocation or update_derived is None:
            setattr(self, field, Map(records))
            if kind is Allocation:
                yield from from_allocations(self, zip(repeat(None), cast(Any, records.values())))
            return
        for count, record in enumerate(records.values()):
            self.apply(record)
            if count % _RECORDS_PER_STEP == 0:
                yield


LEDGERS: dict[type[Record], tuple[str, Callable[[Ledger, Any, Any], None] | None]] = {
    Node: ("node_records", derive.from_node),
    Queue: ("queues", derive.from_queue),
    DisruptionBudget: ("disruption_budgets", from_budget),
    Claim: ("claims", derive.from_claim),
    Allocation: ("allocations", from_allocation),
    Nomination: ("nomination_records", derive.from_nomination),
    DeviceClass: ("device_classes", derive.from_definition),
    Namespace: ("namespaces", derive.from_definition),
    Volume: ("volumes", volumes.from_volume),
    StoragePool: ("storage_pools", volumes.from_storage_pool),
    Workload: ("workloads", None),
    PendingTask: ("pending", derive.from_pending_task),
    ScheduledGang: ("scheduled_gangs", None),
    SucceededTask: ("succeeded", derive.from_success),
    PastUse: ("past_uses", None),
    Window: ("windows", None),
    Hold: ("holds", derive.from_hold),
    RunHistory: ("run_histories", None),
    Job: ("jobs", None),
    JobVersion: ("job_versions", None),
    Progress: ("progress", None),
    Exit: ("exits", derive.from_exit),
    Note: ("notes", None),
    Manager: ("managers", None),
    Receipt: ("receipts", None),
    Tombstone: ("tombstones", None),
    Watermark: ("watermarks", None),
    WallTime: ("wall_times", None),
    ArrivalCount: ("arrivals", None),
    Forecast: ("forecasts", derive.from_definition),
}
"""Each kind of record: the field that holds it, and what updates the state derived from it."""

KINDS = {kind.__name__: kind for kind in LEDGERS}
