"""Workloads, the queues that they wait in, and the nodes held for them."""

import enum
from bisect import bisect_left

from schedsvc.model.base import DEFAULT, Amounts, Record, Value
from schedsvc.model.gang import Subgroups, SucceededTask, Topology
from schedsvc.model.rejection import Rejection, Summary
from schedsvc.model.task import DEFAULT_TERMS, Task, Terms

CANARY_SUFFIX = "\ncanary"


class WorkloadSpec(Value, frozen=True):
    """A workload as it is submitted."""

    name: str
    """Empty only for a lone, unnamed task, which belongs to no workload until it is enqueued."""
    tasks: tuple[Task, ...]
    terms: Terms = DEFAULT_TERMS
    topology: Topology | None = None
    subgroups: Subgroups | None = None
    succeeded: tuple[SucceededTask, ...] = ()
    """Their workload and manager are not filled in yet."""
    resets_terms: bool = False
    """Its terms were given, so they hold even if all are defaults."""

    @property
    def is_lone_task(self) -> bool:
        """It asks for nothing that only a gang needs."""
        structured = self.topology or self.subgroups or self.succeeded
        return len(self.tasks) == 1 and not structured and (self.terms.min_tasks or 1) == 1


class Workload(Record, frozen=True):
    """An enqueued workload. Its tasks are records of their own: pending tasks and allocations."""

    name: str
    terms: Terms = DEFAULT_TERMS
    topology: Topology | None = None
    manager: str = DEFAULT
    enqueue_ms: int = 0
    ticket: int = 0
    """Rises in the order of arrival."""
    finished: int = 0
    """Members that count towards the minimum and have no `SucceededTask`: those that were called
    off, and those that succeeded under store format 1."""
    reason: Summary | None = None
    preemption: Rejection | None = None
    subgroups: Subgroups | None = None
    restarting: bool = False
    """Members of it have run and left, while others wait."""
    overdue_rounds: int = 0
    """How often it has given up on victims that did not exit."""
    evicts_after_ms: int = 0

    @property
    def key(self) -> str:
        return self.name


class PendingTask(Record, frozen=True):
    """An enqueued task that has no allocation yet."""

    task: Task
    workload: str
    not_before_ms: int = 0
    declined_on: tuple[str, ...] = ()
    """The nodes on which its latest placements were declined, oldest first."""
    queue: str = DEFAULT
    """That of its workload."""
    served_ms: int = 0
    """How long it has run, if it was evicted and can resume."""

    @property
    def key(self) -> str:
        return self.key_of(self.task)

    @staticmethod
    def key_of(task: Task) -> str:
        """A canary may wait beside the regular task whose name it borrows."""
        return task.key + CANARY_SUFFIX if task.canary else task.key


class Order(enum.IntEnum):
    """How a queue orders its work of one priority."""

    ARRIVAL = 1
    SHORTEST = 2


class Queue(Record, frozen=True):
    """A team's place in the queue tree, with its quota, limits and policies."""

    name: str
    parent: str = ""
    quota: Amounts = ()
    limit: Amounts = ()
    weight: int = 1
    min_runtime_ms: int = 0
    movable: bool = False
    priority: int = 0
    """Among siblings, a higher one gets what the quotas leave over first."""
    max_priority: int | None = None
    """Caps the priority of its work, and of that below it. See `effective_priority`."""
    user_limit: Amounts = ()
    """What each user may have in it and the queues below it."""
    skip_user_turns: bool = False
    order: Order = Order.ARRIVAL
    suspend_after_ms: int | None = None
    """The least that resumable work runs between suspensions. None means no suspensions."""
    max_runtime_ms: int | None = None
    enforce_max_runtime: bool = False
    usage_half_life_ms: int | None = None
    """None means its parent's, and at the top that past use does not count."""

    @property
    def key(self) -> str:
        return self.name

    @property
    def amount_keys(self) -> list[str]:
        return [key for key, _ in (*self.quota, *self.limit, *self.user_limit)]


class Hold(Record, frozen=True):
    """Room that is kept for a workload as it comes free, so that small work cannot starve it."""

    workload: str
    nodes: tuple[str, ...]
    """Sorted."""
    priority: int = 0
    backfill_until_ms: int = 0
    """Work that is expected to end by then may use the room meanwhile."""
    lapse_ms: int = 0
    """The end of its term, when it is made anew."""
    rest_until_ms: int = 0
    resting: bool = False
    """Only in format 1, like the field before: it has lapsed, and binds nobody."""
    queue: str = DEFAULT
    kept: tuple[Amounts | None, ...] = ()
    """For each node, in the units of `placement.timeline`. None, or no entry, is all of it."""
    start_ms: int = 0
    """When the room is expected to be free."""
    since_ms: int = 0
    """The start of its term."""
    soonest_ms: int = 0
    """The earliest `start_ms` of this term."""
    turn_ms: int = 0
    """The workload's place in its queue: see `placement.order`."""
    suspends_until_ms: int = 0
    """Until then work that its workload could suspend may use the room."""
    suspends_after_turn_ms: int = 0
    """That is its queue's resumable work whose turn is after this."""
    charge: Amounts = ()
    """What is kept under its queue's limits, by base name."""
    user: str = ""
    non_preemptible: bool = False

    @property
    def key(self) -> str:
        return self.workload

    def kept_on(self, node: str) -> Amounts | None:
        return self.kept[bisect_left(self.nodes, node)] if self.kept else None
