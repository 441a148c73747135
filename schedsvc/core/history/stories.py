"""Reads a commit's changes as events in workloads' stories."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from schedsvc.drivers import is_gpu_driver
from schedsvc.model.allocation import Allocation, EndReason, State
from schedsvc.model.base import Amounts, Steps
from schedsvc.model.change import Change
from schedsvc.model.device import peak_use
from schedsvc.model.history import FinishedAllocation, Happening, HistoryEvent
from schedsvc.model.workload import PendingTask, Workload
from schedsvc.placement.lifecycle import NOT_LAUNCHED
from schedsvc.placement.runtimes import served_ms
from schedsvc.state.cluster import Cluster
from schedsvc.state.maps import EMPTY

_NODES_NAMED = 8
_MESSAGE_LENGTH = 500
_CHANGES_PER_STEP = 200
_WORKLOAD_OR_NONE = (Workload, type(None))


def events_of(
    cluster: Cluster, changes: Sequence[Change], now_ms: int
) -> Steps[list[HistoryEvent]]:
    """`cluster` is the state after the changes."""
    narrator = _Narrator(cluster, now_ms)
    for count, (old, new) in enumerate(changes, 1):
        if type(new) is Allocation:
            if old is not None or new.workload:  # The commonest change has no story yet.
                narrator.allocation(old if isinstance(old, Allocation) else None, new)
        elif isinstance(old, _WORKLOAD_OR_NONE) and isinstance(new, _WORKLOAD_OR_NONE):
            narrator.workload(old, new)
        elif new is None and type(old) is PendingTask:
            narrator.left_pending[old.workload] += 1
        if not count % _CHANGES_PER_STEP:
            yield
    return narrator.events()


def run_of(
    allocation: Allocation,
    now_ms: int,
    paid_claims: set[str],
    before: State | None = State.RUNNING,
    enqueue_ms: int | None = None,
    claim_parts: Mapping[str, float] | None = None,
) -> FinishedAllocation:
    """An allocation that ends now, from the state `before`. A claim's devices count for one of
    its users only: `paid_claims` are left out, and gain this one's. `claim_parts` are the
    parts of its run for which claims count, if not for all of it."""
    shape, terms = allocation.task.shape, allocation.terms
    parts = {key: 0.0 for key in shape.claim_keys if key in paid_claims}
    gpus, other_devices = _devices_of(allocation, {**(claim_parts or {}), **parts})
    was_assigned = before not in NOT_LAUNCHED
    if was_assigned:
        paid_claims.update(shape.claim_keys)
    was_evicted = allocation.evicted and was_assigned
    was_stopped = before is State.STOPPING and not allocation.winding_down
    has_exited = allocation.end_reason in (EndReason.EXITED, EndReason.FAILED)
    return FinishedAllocation(
        allocation.id,
        shape.namespace,
        allocation.task.name,
        allocation.node,
        allocation.end_reason or EndReason.EXITED,
        start_ms=allocation.start_ms if was_assigned else None,
        enqueue_ms=enqueue_ms,
        max_runtime_ms=terms.max_runtime_ms,
        cpu_milli=dict(shape.resources).get("cpu", 0),
        gpu_milli=gpus,
        other_device_milli=other_devices,
        served_ms=served_ms(allocation, now_ms) if was_assigned else allocation.served_ms,
        ran_to_end=was_assigned and has_exited and not was_stopped,
        evicted=was_evicted,
        lost_its_work=was_evicted and terms.resume_cost_ms is None,
    )


def _devices_of(allocation: Allocation, parts: Mapping[str, float]) -> tuple[Amounts, Amounts]:
    """Its GPUs and its other devices, each as its queue is charged for them."""
    if not allocation.devices:
        return (), ()
    namespace = allocation.task.shape.namespace
    grants = [
        grant if part == 1 else replace(grant, quota_milli=round(grant.quota_milli * part))
        for grant in allocation.devices
        if (part := parts.get(f"{namespace}/{grant.claim}", 1))
    ]
    models = {grant.key: grant.model or grant.driver for grant in grants}
    gpus, others = dict[str, int](), dict[str, int]()
    for key, use in peak_use(grants).items():
        amounts = gpus if is_gpu_driver(key[0]) else others
        amounts[models[key]] = amounts.get(models[key], 0) + use.quota_milli
    return tuple(sorted(gpus.items())), tuple(sorted(others.items()))


def _first_model(placed: Sequence[Allocation]) -> str:
    """The model that `HourlySums` counts the cores of the first task with devices under."""
    first = next((each for each in placed if each.devices), None)
    gpus, others = _devices_of(first, {}) if first else ((), ())
    return next((model for model, _ in gpus + others), "")


class _Narrator:
    """Gathers one commit's events. Tasks of one workload that fare alike make one event."""

    def __init__(self, cluster: Cluster, now_ms: int) -> None:
        self._cluster, self._now_ms = cluster, now_ms
        self.left_pending: defaultdict[str, int] = defaultdict(int)
        """By workload: tasks that no longer wait, less those that have got an allocation."""
        self._events: list[HistoryEvent] = []
        self._groups: dict[tuple[Happening, str, str], list[Allocation]] = {}
        self._ended: list[tuple[Allocation, State | None]] = []
        self._placed_before: set[str] = set()
        """Workloads of which this commit shows that they have had an assignment."""
        self._removed: dict[str, Workload] = {}

    def allocation(self, old: Allocation | None, new: Allocation) -> None:
        before = old.state if old else None
        if old is None:
            self.left_pending[new.workload] -= 1
        if new.declined_on or (old and (old.moved or before not in NOT_LAUNCHED)):
            self._placed_before.add(new.workload)
        if new.state is State.ENDED:
            self._ended.append((new, before))
        elif new.state is not before and (kind := _happening(before, new)):
            message = new.message if new.state is State.STOPPING or before is State.STOPPING else ""
            key = kind, new.workload or new.task.name, message
            self._groups.setdefault(key, []).append(new)

    def workload(self, old: Workload | None, new: Workload | None) -> None:
        if new is None:
            if old:
                self._removed[old.name] = old
            return
        if old is None:
            count = len(self._cluster.pending_by_workload.get(new.name, ()))
            self._tell(Happening.ENQUEUED, new, task_count=count)
        elif old.terms.priority != new.terms.priority:
            self._tell(Happening.REPRIORITIZED, new, f"to priority {new.terms.priority}")
        if new.reason and (old is None or _gist(old) != _gist(new)):
            reasons = (each.message for each in (new.reason, new.preemption) if each)
            self._tell(Happening.PENDING, new, "; ".join(reasons))

    def events(self) -> list[HistoryEvent]:
        for (kind, _, message), members in self._groups.items():
            nodes = tuple(dict.fromkeys(each.node for each in members))[:_NODES_NAMED]
            wait_ms = self._wait_ms(members) if kind is Happening.PLACED else None
            model = "" if wait_ms is None else _first_model(members)
            self._tell(kind, members[0], message, len(members), nodes, wait_ms, model=model)
        for name, count in self.left_pending.items():
            if count > 0 and (workload := self._workload(name)):
                self._tell(Happening.CANCELLED, workload, task_count=count)
        if self._ended:
            self._tell_ends()
        for workload in self._removed.values():
            self._tell(Happening.ENDED, workload)
        return self._events

    def _tell_ends(self) -> None:
        """The oldest first, since it has had a shared claim the longest."""
        paid = set[str]()
        for each, before in sorted(self._ended, key=lambda pair: pair[0].start_ms):
            workload = self._workload(each.workload)
            enqueue_ms = workload.enqueue_ms if workload else None
            unpaid = (key for key in each.task.shape.claim_keys if key not in paid)
            parts = {key: self._part_before_others(each, key) for key in unpaid}
            run = run_of(each, self._now_ms, paid, before, enqueue_ms, parts)
            self._tell(Happening.ALLOCATION_ENDED, each, each.message, 1, (each.node,), None, run)

    def _part_before_others(self, ended: Allocation, claim: str) -> float:
        """The part of its run before the claim's remaining users began. They pay for the rest."""
        until_ms = self._now_ms
        for other in self._cluster.claim_users.get(claim, EMPTY).values():
            if other.state not in NOT_LAUNCHED:
                if other.start_ms <= ended.start_ms:
                    return 0
                until_ms = min(until_ms, other.start_ms)
        length_ms = self._now_ms - ended.start_ms
        return (until_ms - ended.start_ms) / length_ms if length_ms > 0 else 1

    def _workload(self, name: str) -> Workload | None:
        return self._cluster.workloads.get(name) or self._removed.get(name)

    def _wait_ms(self, placed: Sequence[Allocation]) -> int | None:
        workload = self._workload(placed[0].workload)
        if workload is None or workload.restarting or workload.name in self._placed_before:
            return None
        is_first = len(self._cluster.members.get(workload.name, ())) <= len(placed)
        return self._now_ms - workload.enqueue_ms if is_first else None

    def _tell(
        self,
        kind: Happening,
        subject: Workload | Allocation,
        message: str = "",
        task_count: int = 0,
        nodes: tuple[str, ...] = (),
        wait_ms: int | None = None,
        run: FinishedAllocation | None = None,
        model: str = "",
    ) -> None:
        name = (
            subject.name if isinstance(subject, Workload) else subject.workload or subject.task.name
        )
        terms, message = subject.terms, message[:_MESSAGE_LENGTH]
        event = HistoryEvent(
            kind,
            self._now_ms,
            name,
            terms.queue,
            terms.user,
            subject.manager,
            message,
            task_count,
            nodes,
            wait_ms,
            run,
            tuple(self._cluster.lineage(terms.queue)[1:]),
            model,
        )
        self._events.append(event)


def _happening(before: State | None, new: Allocation) -> Happening | None:
    if new.state is State.STOPPING:
        if new.winding_down:
            return None
        return Happening.EVICTED if new.evicted else Happening.TOLD_TO_STOP
    if new.state is State.WAITING:
        return Happening.NOMINATED
    if before is State.STOPPING:
        return Happening.EVICTION_REFUSED
    is_new = before is None or before in NOT_LAUNCHED
    return Happening.PLACED if is_new and new.state not in NOT_LAUNCHED else None


def _gist(workload: Workload) -> tuple[str, ...]:
    """A reason is told again only if it is of another kind, and not for each new count."""
    return tuple(each.code if each else "" for each in (workload.reason, workload.preemption))
