"""The records, and the totals and indexes that are derived from them."""

from collections.abc import Mapping

import msgspec
from immutables import Map

from schedsvc.model.allocation import Allocation, Presence, State
from schedsvc.model.base import DEFAULT, Record
from schedsvc.model.bookkeeping import Manager, Receipt, Tombstone, Watermark
from schedsvc.model.device import Claim, DeviceClass, DeviceKey
from schedsvc.model.disruption import DisruptionBudget
from schedsvc.model.forecast import ArrivalCount, Forecast
from schedsvc.model.gang import ScheduledGang, SucceededTask
from schedsvc.model.job import Exit, Job, JobVersion, Progress
from schedsvc.model.node import Namespace, Node
from schedsvc.model.nomination import Age, Nomination, Obstacle
from schedsvc.model.note import Note
from schedsvc.model.past_use import PastUse
from schedsvc.model.runtimes import RunHistory
from schedsvc.model.task import AffinityTerm, Shape
from schedsvc.model.volume import StoragePool, Volume
from schedsvc.model.wall_time import NEVER_STEPPED, WallTime
from schedsvc.model.window import Window
from schedsvc.model.workload import Hold, PendingTask, Queue, Workload
from schedsvc.state.coverage_counts import Coverage
from schedsvc.state.gangs import Cohort, GangKey, Similar
from schedsvc.state.load import Footprint
from schedsvc.state.maps import EMPTY, Index
from schedsvc.state.node_state import NodeState
from schedsvc.state.queue_use import QueueUse
from schedsvc.state.sorted_set import SortedSet
from schedsvc.state.trail import Trail


class Ledger(msgspec.Struct, eq=False):
    """The part of a `Cluster` that can be read. Every field is immutable, and only `Cluster.apply`
    assigns to the maps."""

    epoch: str = ""
    revision: int = 0

    # The records.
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
    past_uses: "Map[str, PastUse]" = EMPTY
    windows: "Map[str, Window]" = EMPTY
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

    # Derived from them.
    nodes: "Map[str, NodeState]" = EMPTY
    absent_nodes: "Map[str, NodeState]" = EMPTY
    """Names that are not registered, and on which work was reported all the same."""
    names: "Map[str, tuple[Allocation, ...]]" = EMPTY
    """The allocations under each task key, sorted by id. Stopping ones are included."""
    replica_names: "Index[str, tuple[str, int], int]" = EMPTY
    """By job key, then group and index: the allocations, pending tasks and exits of that name."""
    members: "Index[str, str, Allocation]" = EMPTY
    """Allocations, by the name of their workload."""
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
    device_claims: "Index[DeviceKey, str, None]" = EMPTY
    """The claims that hold a device of this driver and id, on whatever node."""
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
    """What each queue and those below it use, not counting work that is stopping."""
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

    trail: Trail = msgspec.field(default_factory=Trail)
    edition: object = None
    """Another object after each change to a definition or forecast: see `View.inputs`."""

    def definitions(self) -> object:
        """All that a local plugin may read besides its node."""
        return self.namespaces, self.device_classes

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
