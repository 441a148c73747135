"""The whole state: a ledger of records, and the totals and indexes derived from it."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import msgspec
from immutables import Map

from schedsvc.model.allocation import Allocation, Presence, State
from schedsvc.model.base import DEFAULT, Record
from schedsvc.model.bookkeeping import Manager, Receipt, Tombstone, Watermark
from schedsvc.model.change import Change, Edit, Removal
from schedsvc.model.device import Claim, DeviceClass
from schedsvc.model.disruption import DisruptionBudget
from schedsvc.model.forecast import ArrivalCount, Forecast
from schedsvc.model.gang import ScheduledGang, SucceededTask
from schedsvc.model.job import Exit, Job, JobVersion, Progress
from schedsvc.model.node import Namespace, Node
from schedsvc.model.nomination import Age, Nomination, Obstacle
from schedsvc.model.note import Note
from schedsvc.model.runtimes import RunHistory
from schedsvc.model.task import AffinityTerm, Shape
from schedsvc.model.volume import StoragePool, Volume
from schedsvc.model.wall_time import NEVER_STEPPED, WallTime
from schedsvc.model.workload import Hold, PendingTask, Queue, Workload
from schedsvc.state import derive, volumes
from schedsvc.state.coverage import Coverage, from_budget
from schedsvc.state.gangs import Cohort, GangKey, Similar
from schedsvc.state.load import Footprint
from schedsvc.state.maps import EMPTY, Index
from schedsvc.state.node_state import NodeState
from schedsvc.state.queue_use import QueueUse
from schedsvc.state.sorted_set import SortedSet
from schedsvc.state.table import NodeTable, Trail

R = TypeVar("R", bound=Record)


class Cluster(msgspec.Struct, eq=False):
    """Every field but `table_cache` is immutable, so a fork is a copy of the fields.

    Only `apply` assigns to the maps.
    """

    epoch: str = ""
    revision: int = 0

    # The ledger.
    node_records: "Map[str, Node]" = EMPTY
    allocations: "Map[str, Allocation]" = EMPTY
    nomination_records: "Map[str, Nomination]" = EMPTY
    claims: "Map[str, Claim]" = EMPTY
    device_classes: "Map[str, DeviceClass]" = EMPTY
    namespaces: "Map[str, Namespace]" = EMPTY
    disruption_budgets: "Map[str, DisruptionBudget]" = EMPTY
    volumes: "Map[str, Volume]" = EMPTY
    storage_pools: "Map[str, StoragePool]" = EMPTY
    queues: "Map[str, Queue]" = EMPTY
    workloads: "Map[str, Workload]" = EMPTY
    pending: "Map[str, PendingTask]" = EMPTY
    scheduled_gangs: "Map[str, ScheduledGang]" = EMPTY
    succeeded: "Map[str, SucceededTask]" = EMPTY
    holds: "Map[str, Hold]" = EMPTY
    run_histories: "Map[str, RunHistory]" = EMPTY
    jobs: "Map[str, Job]" = EMPTY
    job_versions: "Map[str, JobVersion]" = EMPTY
    progress: "Map[str, Progress]" = EMPTY
    exits: "Map[str, Exit]" = EMPTY
    notes: "Map[str, Note]" = EMPTY
    managers: "Map[str, Manager]" = EMPTY
    receipts: "Map[str, Receipt]" = EMPTY
    tombstones: "Map[str, Tombstone]" = EMPTY
    watermarks: "Map[str, Watermark]" = EMPTY
    wall_times: "Map[str, WallTime]" = EMPTY
    arrivals: "Map[str, ArrivalCount]" = EMPTY
    forecasts: "Map[str, Forecast]" = EMPTY

    # Derived from it.
    nodes: "Map[str, NodeState]" = EMPTY
    absent_nodes: "Map[str, NodeState]" = EMPTY
    """Names that are not registered, and on which work was reported all the same."""
    names: "Map[str, tuple[Allocation, ...]]" = EMPTY
    """By task key, sorted by id, stopping ones included."""
    replica_names: "Index[str, tuple[str, int], int]" = EMPTY
    """By job key, then group and index: the allocations, pending tasks and exits of that name."""
    members: "Index[str, str, Allocation]" = EMPTY
    """By workload."""
    cohorts: "Index[GangKey, str, Cohort]" = EMPTY
    """Counts of each workload's members, by subgroup."""
    succeeded_by_gang: "Index[GangKey, str, SucceededTask]" = EMPTY
    similar_pending: "Map[str, Similar]" = EMPTY
    """By workload, for those with many pending tasks."""
    claim_users: "Index[str, str, Allocation]" = EMPTY
    claim_payers: "Map[str, SortedSet[tuple[int, str]]]" = EMPTY
    """By claim: the start time and id of each user that is not STOPPING. The first one pays."""
    claim_users_now: "Map[str, int]" = EMPTY
    """How many users of a claim are not WAITING."""
    claim_footprints: "Map[str, Footprint]" = EMPTY
    """What each allocated claim is charged."""
    volume_users: "Index[str, str, Allocation]" = EMPTY
    pool_draws: "Index[str, tuple[str, int], int]" = EMPTY
    """By storage pool, then a volume's key and size: the allocations that wait to have it made."""
    pools_by_anchor: "Index[tuple[str, str, str], str, StoragePool]" = EMPTY
    """By storage class, and the key and value of a label of the nodes that may reach them."""
    pool_label_keys: "Index[str, str, int]" = EMPTY
    """By storage class: how many pools' node affinity reads each label."""
    nominations: "Index[str, str, Allocation]" = EMPTY
    """WAITING allocations, by the group that they are promoted with."""
    waiting_on: "Index[str, str, Allocation]" = EMPTY
    """WAITING allocations, by node."""
    obstacles: "Index[Obstacle, Obstacle, SortedSet[tuple[Age, str]]]" = EMPTY
    """By an obstacle's place, then the obstacle: the nominations behind it, oldest first."""
    watched_domains: "Map[Obstacle, None]" = EMPTY
    """The places that are topology domains."""
    reserved: "Map[str, Allocation]" = EMPTY
    stopping: "Map[str, Allocation]" = EMPTY
    queue_use: "Map[str, QueueUse]" = EMPTY
    """What each queue and those below it use later."""
    pending_by_workload: "Index[str, str, PendingTask]" = EMPTY
    pending_shapes: "Index[str, Shape, int]" = EMPTY
    """How many pending tasks of a shape each queue has."""
    coverage: "Map[str, Coverage]" = EMPTY
    """By disruption budget: counts of the tasks that it covers."""
    budgets_by_label: "Index[tuple[str, tuple[str, str] | None], str, None]" = EMPTY
    """Disruption budgets by namespace and by the anchors of their selectors."""
    held_nodes: "Index[str, str, Hold]" = EMPTY
    residents: "Index[Shape, tuple[str, Presence], int]" = EMPTY
    """How many allocations of a shape each node has."""
    shapes_by_tag: "Index[tuple[str, str] | AffinityTerm, Shape, None]" = EMPTY
    """The residents' shapes, by each of their labels and anti-affinity terms."""
    repelling_terms: "Index[tuple[str, str] | None, AffinityTerm, None]" = EMPTY
    """The residents' anti-affinity terms, by the anchors of their selectors."""

    trail: Trail = ("", None, 0)
    table_cache: NodeTable = msgspec.field(default_factory=NodeTable)

    def fork(self, table: NodeTable | None = None) -> "Cluster":
        """An independent state, in O(1). Neither side sees what the other then does.

        It shares this state's table, unless its owner brings one of its own.
        """
        fork = copy.copy(self)
        if table is not None:
            fork.table_cache = table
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
        """The one way in which state changes. Any order of edits leaves the same totals."""
        new: Record | None
        kind, new = (KINDS[edit.kind], None) if isinstance(edit, Removal) else (type(edit), edit)
        field, update_derived = LEDGERS[kind]
        key, records = edit.key, getattr(self, field)
        old = records.get(key)
        kept = None if isinstance(new, Allocation) and new.state is State.ENDED else new
        if kept is not None:
            setattr(self, field, records.set(key, kept))
        elif old is not None:
            setattr(self, field, records.delete(key))
        if update_derived and (old is not None or kept is not None):
            update_derived(self, old, kept)
        return old, new

    @property
    def wall_time(self) -> WallTime:
        return self.wall_times.get("", NEVER_STEPPED)

    def lineage(self, queue: str) -> list[str]:
        """A queue's name, then those of its ancestors."""
        names = [queue]
        while (record := self.queues.get(names[-1])) is not None and record.parent:
            names.append(record.parent)
        return names

    def has_queue(self, name: str) -> bool:
        return name == DEFAULT or name in self.queues

    def holders(self, task_key: str, canary: bool) -> list[Allocation]:
        """The allocations that hold a name. More than one can only have been reported."""
        return [
            each
            for each in self.names.get(task_key, ())
            if each.state is not State.STOPPING and each.task.canary == canary
        ]

    def node_state(self, name: str) -> NodeState | None:
        """A node's state, whether or not it is registered."""
        return self.nodes.get(name) or self.absent_nodes.get(name)

    def namespace_labels(self, name: str) -> Mapping[str, str]:
        record = self.namespaces.get(name)
        return dict(record.labels) if record else {}

    def deleted_at(self, kind: type[Record], key: str) -> int | None:
        """The revision at which a record was deleted, while that is remembered."""
        tombstone = self.tombstones.get(Tombstone.key_of(kind.__name__, key))
        return tombstone.revision if tombstone else None


LEDGERS: dict[type[Record], tuple[str, Callable[[Cluster, Any, Any], None] | None]] = {
    Node: ("node_records", derive.from_node),
    Queue: ("queues", derive.from_queue),
    DisruptionBudget: ("disruption_budgets", from_budget),
    Claim: ("claims", derive.from_claim),
    Allocation: ("allocations", derive.from_allocation),
    Nomination: ("nomination_records", derive.from_nomination),
    DeviceClass: ("device_classes", derive.from_definition),
    Namespace: ("namespaces", derive.from_definition),
    Volume: ("volumes", volumes.from_volume),
    StoragePool: ("storage_pools", volumes.from_storage_pool),
    Workload: ("workloads", None),
    PendingTask: ("pending", derive.from_pending_task),
    ScheduledGang: ("scheduled_gangs", None),
    SucceededTask: ("succeeded", derive.from_success),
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
