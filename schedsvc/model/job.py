"""Jobs: groups of named replicas, and what is remembered of their rollouts and failures."""

import enum
import re
from typing import NamedTuple

from schedsvc.model.base import DEFAULT, Labels, Record, Value
from schedsvc.model.task import DEFAULT_TERMS, Shape, Terms

_REPLICA_KEY = re.compile(r"(.+)\.([^.]+)\[(0|[1-9][0-9]{0,8})\]")


class ReplicaName(NamedTuple):
    """The parts of a replica's task name, `job.group[index]`."""

    job: str
    """The job's key."""
    group: str
    number: int
    """The replica's index."""

    @property
    def key(self) -> str:
        """The key of the replica's task."""
        return f"{self.job}.{self.group}[{self.number}]"

    @staticmethod
    def parse(task_key: str) -> "ReplicaName | None":
        match = _REPLICA_KEY.fullmatch(task_key)
        return ReplicaName(match[1], match[2], int(match[3])) if match else None


class Template(Value, frozen=True):
    """What each replica of a group is made from."""

    shape: Shape
    terms: Terms = DEFAULT_TERMS
    payload: Labels = ()


class UpdatePolicy(Value, frozen=True):
    """How a group's replicas are replaced when its template changes."""

    max_parallel: int = 1
    canaries: int = 0
    auto_promote: bool = False
    progress_deadline_ms: int | None = None
    auto_revert: bool = False
    healthy_when_running: bool = False
    max_surge: int = 0
    """How many successors may start beside the replicas that they replace."""
    stop_unhealthy_first: bool = False


class ReschedulePolicy(Value, frozen=True):
    """When a replica that has failed is started again."""

    delay_ms: int = 1000
    max_delay_ms: int = 300_000
    max_failures: int | None = None

    def delay_after(self, failures: int) -> int:
        return min(self.delay_ms << min(failures - 1, 64), self.max_delay_ms)


class GroupSpec(Value, frozen=True):
    """A number of equal replicas within a job."""

    name: str
    count: int
    template: Template
    update: UpdatePolicy = UpdatePolicy()
    reschedule: ReschedulePolicy = ReschedulePolicy()


class JobSpec(Value, frozen=True):
    """A job as it is submitted."""

    namespace: str
    name: str
    groups: tuple[GroupSpec, ...]
    batch: bool = False

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"


class Release(Value, frozen=True):
    """A template, with the version of the job that brought it."""

    version: int
    template: Template


class GroupRollout(Value, frozen=True):
    """Which template a group's replicas should run, and how far its rollout may go."""

    version: int
    """The version of the job that last changed the group's template."""
    fallback: Release | None = None
    """What replacements are made from while the new template is held back."""
    gated: bool = False
    """Its canaries are yet to be promoted."""
    gaps: tuple[int, ...] = ()
    """The indexes below the count that no replica has, in ascending order."""
    extras: tuple[int, ...] = ()
    """The higher ones that replicas have in their place, as scaling down spared them."""


class RolloutState(enum.IntEnum):
    """Where the rollout of a job's latest version stands."""

    RUNNING = 1
    PAUSED = 2
    FAILED = 3
    SUCCEEDED = 4


class Job(Record, frozen=True):
    """Nothing in it changes when one of its replicas does."""

    spec: JobSpec
    version: int
    rollouts: tuple[GroupRollout, ...]
    """One for each of the spec's groups."""
    state: RolloutState
    history: tuple[int, ...] = ()
    """The versions that are kept, oldest first."""
    manager: str = DEFAULT
    stopped: bool = False
    message: str = ""

    @property
    def key(self) -> str:
        return self.spec.key


class JobVersion(Record, frozen=True):
    """A version of a job's spec, kept so that the job can be reverted to it."""

    spec: JobSpec
    version: int
    create_ms: int
    stable: bool = False

    @property
    def key(self) -> str:
        return self.key_of(self.spec.key, self.version)

    @staticmethod
    def key_of(job: str, version: int) -> str:
        return f"{job}\n{version}"


class Progress(Record, frozen=True):
    """What changes often about a group, kept apart so that its job is not written each time."""

    job: str
    group: str
    most_healthy: int = 0
    """The most replicas of the new version that have been healthy at once."""
    deadline_ms: int | None = None
    blocked: str = ""
    """Why a replica cannot be replaced."""

    @property
    def key(self) -> str:
        return self.key_of(self.job, self.group)

    @staticmethod
    def key_of(job: str, group: str) -> str:
        return f"{job}\n{group}"


class Exit(Record, frozen=True):
    """How a replica last ended by itself. Its allocation has left the ledger."""

    task_key: str
    canary: bool
    version: int
    time_ms: int
    node: str
    failures: int = 0
    """How often it has failed in a row. 0 means that a batch replica has finished."""

    @property
    def key(self) -> str:
        return self.key_of(self.task_key, self.canary)

    @staticmethod
    def key_of(task_key: str, canary: bool) -> str:
        return f"{task_key}\ncanary" if canary else task_key
