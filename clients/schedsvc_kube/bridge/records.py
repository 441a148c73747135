"""What the service holds under each pod's name, as far as the bridge has heard."""

import dataclasses
from collections.abc import Mapping, Sequence

from schedsvc.v1.allocation_pb2 import (
    ALLOCATION_STATE_STOPPING,
    Allocation,
    AllocationReport,
    AllocationState,
)
from schedsvc.v1.device_pb2 import DeviceGrant
from schedsvc_kube.bridge.facts import Size, size, size_in
from schedsvc_kube.objects import Pod
from schedsvc_kube.translate.pods import Member


@dataclasses.dataclass(slots=True)
class Placed:
    """An allocation."""

    id: str
    uid: str
    node: str
    state: AllocationState.ValueType
    devices: Sequence[DeviceGrant] = ()
    pools: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Where each claim that was not bound is to get its volume, by the claim's name."""
    size: Size | None = None
    """What room was found for. A pod can be resized while it waits."""
    revision: int = 0
    evicted: bool = False
    """It may refuse to stop, unlike work that has run out of time."""
    eviction: str | None = None
    """Why it is to stop, until that has been tried."""
    nomination: str = ""
    """The same for all the victims of one decision, and for the tasks that wait for them."""
    in_gang: bool = False
    subgroup: str = ""
    queue: str = ""
    """It stays in this one, whatever becomes of its pod's labels."""
    requeues: bool = False
    stand_in: bool = False
    """It only keeps the room that another scheduler has nominated its pod for."""
    launched: bool = False
    """Its pod is bound, though the cluster's watch may not show that yet."""
    doubtful: bool = False
    """It was chosen while the bridge was away, on a node that has changed since."""
    described_by: Pod | None = None
    """The version of the pod that the service's task was made from."""
    reported: AllocationReport.Event.ValueType = AllocationReport.EVENT_UNSPECIFIED
    ready: bool | None = None
    """The pod's readiness, as last reported."""

    def update(self, allocation: Allocation) -> None:
        was_stopping = self.state == ALLOCATION_STATE_STOPPING
        is_stopping = allocation.state == ALLOCATION_STATE_STOPPING
        self.node, self.state = allocation.node, allocation.state
        self.revision, self.nomination = allocation.update_revision, allocation.nomination
        self.queue, self.requeues = allocation.terms.queue, allocation.terms.requeue
        self.subgroup = allocation.task.subgroup
        if (is_stopping, allocation.evicted) != (was_stopping, self.evicted):
            # Other news must not repeat a refused eviction.
            self.evicted = allocation.evicted
            self.eviction = allocation.message if is_stopping else None
        if self.reported:  # The rest is only for binding its pod.
            return
        self.size = size_in(allocation.task.spec.resources)
        self.pools = {binding.volume: binding.storage_pool for binding in allocation.volumes}
        # Copies, since a part of a message keeps the whole message alive.
        self.devices = [DeviceGrant.FromString(g.SerializeToString()) for g in allocation.devices]


@dataclasses.dataclass(slots=True)
class Queued:
    """A task that was enqueued, and has not been reported as running."""

    workload: str
    uid: str
    pod: Pod | None = None
    message: Member | None = None
    """None if the service may have dropped it, or may hold another version."""
    reclaimable: bool = True
    """If it is not, a full report must follow the bind: only that can say so."""


@dataclasses.dataclass(slots=True)
class Entry:
    """All that belongs to one pod's name."""

    placed: dict[str, Placed] = dataclasses.field(default_factory=dict)
    queued: Queued | None = None
    displaced: tuple[str, str] | None = None
    """The uid and node of another scheduler's nomination that gave way to a higher priority."""
    warned: tuple[str, list[str]] | None = None
    """The uid of a pod, and the wishes that it has been told are not honoured."""
    busy: bool = False
    """A request to the API server is under way. Nothing is decided until it ends."""

    def size_of(self, pod: Pod) -> Size | None:
        queued = self.queued
        if queued and queued.pod is pod and queued.message:
            return size_in(queued.message[0].spec.resources)
        return size(pod)

    @property
    def idle(self) -> bool:
        return not (self.placed or self.queued or self.displaced or self.busy)
