"""Tasks, and the shapes that say where they can run."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary, ref

from msgspec.structs import replace

from schedsvc.model.base import DEFAULT, Amounts, Labels, Value
from schedsvc.model.device import DeviceRequest
from schedsvc.model.selector import Selector
from schedsvc.model.taint import Toleration as Toleration

ANY_ADDRESS = "0.0.0.0"
HELD_FIELDS = ("resources", "devices", "claims", "volumes", "host_ports")
"""The fields of a shape that cannot change while a task runs."""


class NodeTerm(Value, frozen=True, cache_hash=True):
    """Some nodes, chosen by their labels and names. An empty term matches none."""

    selector: Selector = Selector()
    names: tuple[str, ...] = ()
    excluded_names: tuple[str, ...] = ()

    @property
    def is_empty(self) -> bool:
        return not (self.selector.requirements or self.names or self.excluded_names)

    def matches(self, name: str, labels: Mapping[str, str]) -> bool:
        return (
            not self.is_empty
            and (not self.names or name in self.names)
            and name not in self.excluded_names
            and self.selector.matches(labels)
        )


class HostPort(Value, frozen=True, order=True):
    """A port that a task binds on its node."""

    port: int
    protocol: str = "TCP"
    ip: str = ANY_ADDRESS

    def collides_with(self, other: "HostPort") -> bool:
        return (
            self.port == other.port
            and self.protocol == other.protocol
            and (self.ip == other.ip or ANY_ADDRESS in (self.ip, other.ip))
        )


class AffinityTerm(Value, frozen=True, cache_hash=True):
    """Other tasks, and what "near them" means. Its owner's namespace is already filled in."""

    topology_key: str
    selector: Selector | None = None
    """None matches no task."""
    namespaces: tuple[str, ...] = ()
    namespace_selector: Selector | None = None


class Spread(Value, frozen=True):
    """Keeps the counts of matching tasks even across the domains of a topology key."""

    topology_key: str
    max_skew: int
    selector: Selector | None = None
    min_domains: int = 0
    preferred: bool = False
    ignore_node_affinity: bool = False
    honor_taints: bool = False


class Shape(Value, frozen=True, cache_hash=True, weakref=True, gc=True):
    """All that decides where a task can run. Equal shapes are one object: see `intern_shape`."""

    namespace: str = DEFAULT
    labels: Labels = ()
    resources: Amounts = ()
    """Without zero amounts."""
    devices: tuple[DeviceRequest, ...] = ()
    claims: tuple[str, ...] = ()
    node_name: str = ""
    node_selector: Selector = Selector()
    node_affinity: tuple[NodeTerm, ...] = ()
    preferred_node_affinity: tuple[tuple[int, NodeTerm], ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    tolerates_cordon: bool = False
    host_ports: tuple[HostPort, ...] = ()
    affinity: tuple[AffinityTerm, ...] = ()
    anti_affinity: tuple[AffinityTerm, ...] = ()
    preferred_affinity: tuple[tuple[int, AffinityTerm], ...] = ()
    spread: tuple[Spread, ...] = ()
    node_policy: str = ""
    device_policy: str = ""
    volumes: tuple[str, ...] = ()

    def holding(self, other: "Shape") -> "Shape":
        """This shape, with the other's `HELD_FIELDS`: what a running task has already taken."""
        held = {name: getattr(other, name) for name in HELD_FIELDS}
        return intern_shape(replace(self, **held))

    @property
    def claim_keys(self) -> list[str]:
        return [f"{self.namespace}/{name}" for name in self.claims]

    @property
    def volume_keys(self) -> list[str]:
        return [f"{self.namespace}/{name}" for name in self.volumes]


_shapes: WeakKeyDictionary[Shape, ref[Shape]] = WeakKeyDictionary()


def intern_shape(shape: Shape) -> Shape:
    """The one object for this shape. It saves memory, and makes look-ups by shape cheap."""
    return _shapes.setdefault(shape, ref(shape))() or shape


class Replica(Value, frozen=True):
    """What a manager needs to launch a replica of a job."""

    job: str
    group: str
    index: int
    version: int = 0
    """0 for reported work that its job has not adopted."""
    payload: Labels = ()


class Task(Value, frozen=True):
    """A named piece of work that needs a place on one node."""

    name: str
    shape: Shape
    canary: bool = False
    reference: str = ""
    replica: Replica | None = None
    subgroup: str = ""
    rank: int | None = None

    @property
    def key(self) -> str:
        return f"{self.shape.namespace}/{self.name}"

    @property
    def job_group(self) -> tuple[str, str, str] | None:
        """The namespace, job and group of a replica."""
        replica = self.replica
        return (self.shape.namespace, replica.job, replica.group) if replica else None


class Terms(Value, frozen=True):
    """A workload's queue, priority and rules of eviction, which each of its tasks carries."""

    queue: str = DEFAULT
    priority: int = 0
    min_tasks: int | None = None
    """None means all the workload's tasks."""
    non_preemptible: bool = False
    never_preempts: bool = False
    max_runtime_ms: int | None = None
    user: str = ""
    critical: bool = False
    """It ignores quotas and holds, though not limits, and is never reclaimed."""
    never_reclaimed: bool = False
    """Only work of a higher priority, from any queue, may evict it."""
    preemption_delay_ms: int = 0
    """It waits this long for room before it evicts."""
    exit_deadline_ms: int | None = None
    """How long its exit is counted on once it is stopping. None means the server's setting."""
    gang_grace_ms: int | None = None
    """How long it may stay under its minimum. None: the server's setting, if enqueued."""
    requeue: bool = False
    """An enqueued task that is evicted waits again."""
    resume_cost_ms: int | None = None
    """If set, a requeued task takes so long to resume, and carries on where it was stopped."""


DEFAULT_TERMS = Terms()
