"""schedsvc's own Queue, labels and annotations."""

from typing import Any

from msgspec import field

from schedsvc.v1 import queue_pb2
from schedsvc_kube.dialects import values
from schedsvc_kube.dialects.base import Dialect, Kind, QueueRules, QueueSource
from schedsvc_kube.dialects.layout import locality
from schedsvc_kube.dialects.reading import GANG, Reading
from schedsvc_kube.durations import duration_ms
from schedsvc_kube.errors import ManifestError, shown
from schedsvc_kube.objects.base import Int32, Int64, LabelSelector, Part

QUEUE = "schedsvc.io/queue"
CHARGED_QUEUE = "schedsvc.io/charged-queue"
"""Written with the bind, so that the pod stays in its queue whatever becomes of its labels."""
_USER = "schedsvc.io/user"
_PREEMPTIBLE = "schedsvc.io/preemptible"
_REQUIRED = "schedsvc.io/required-topology"
_PREFERRED = "schedsvc.io/preferred-topology"
_LEVELS = "schedsvc.io/topology-levels"
_MAX_RUNTIME = "schedsvc.io/max-runtime"
_RESUME_COST = "schedsvc.io/resume-cost"
_ORDERS = {"Arrival": queue_pb2.QUEUE_ORDER_UNSPECIFIED, "Shortest": queue_pb2.QUEUE_ORDER_SHORTEST}


class QueueSpec(Part):
    """docs/kubernetes/queue-crd.yaml describes the fields."""

    parent: str = ""
    quota: dict[str, Any] = {}
    limit: dict[str, Any] = {}
    user_limit: dict[str, Any] = {}
    weight: Int64 | None = None
    priority: Int32 = 0
    max_priority: Int32 | None = None
    min_runtime: str | None = None
    movable: bool = False
    skip_user_turns: bool = False
    order: str = "Arrival"
    suspend_after: str | None = None
    max_runtime: str | None = None
    enforce_max_runtime: bool = False
    usage_half_life: str | None = None
    namespaces: tuple[str, ...] | None = None
    namespace_selector: LabelSelector | None = None
    default_for: tuple[str, ...] = ()


class Queue(QueueSource):
    """The whole policy of a queue, in Kubernetes' quantities."""

    spec: QueueSpec = field(default_factory=QueueSpec)
    status: dict[str, Any] = {}

    def rules(self) -> QueueRules:
        spec = self.spec
        if spec.order not in _ORDERS:
            raise ManifestError(
                f"spec.order: expected Arrival or Shortest, not {shown(spec.order)}"
            )
        queue = queue_pb2.Queue(
            name=self.queue_name,
            parent=spec.parent,
            quota=values.queue_amounts(spec.quota, "spec.quota"),
            limit=values.queue_amounts(spec.limit, "spec.limit"),
            user_limit=values.queue_amounts(spec.user_limit, "spec.userLimit"),
            weight=spec.weight,
            priority=spec.priority,
            max_priority=spec.max_priority,
            min_runtime_ms=duration_ms(spec.min_runtime, "spec.minRuntime") or 0,
            movable=spec.movable,
            skip_user_turns=spec.skip_user_turns,
            order=_ORDERS[spec.order],
            suspend_after_ms=duration_ms(spec.suspend_after, "spec.suspendAfter"),
            max_runtime_ms=duration_ms(spec.max_runtime, "spec.maxRuntime"),
            enforce_max_runtime=spec.enforce_max_runtime,
            usage_half_life_ms=duration_ms(spec.usage_half_life, "spec.usageHalfLife"),
        )
        return QueueRules(queue, spec.namespaces, spec.namespace_selector, spec.default_for)


class Native(Dialect):
    """It is read last, and so overrides the others."""

    kinds = (Kind(Queue, "schedsvc.io/v1alpha1", "Queue"),)
    domains = ("schedsvc.io",)
    understood = frozenset(
        {QUEUE, GANG, CHARGED_QUEUE, _USER, _PREEMPTIBLE, _MAX_RUNTIME, _RESUME_COST}
        | {_REQUIRED, _PREFERRED, _LEVELS}
    )

    def read(self, reading: Reading) -> None:
        reading.queue = reading.stated(QUEUE) or reading.queue
        reading.user = reading.stated(_USER) or reading.user
        if text := reading.stated(_PREEMPTIBLE):
            reading.preemptible = values.switch(text, _PREEMPTIBLE)
        required, preferred = reading.stated(_REQUIRED), reading.stated(_PREFERRED)
        if required or preferred:
            levels = filter(None, map(str.strip, (reading.stated(_LEVELS) or "").split(",")))
            reading.locality = locality(required or "", preferred or "", [*levels])
        reading.max_runtime_ms = _time(reading, _MAX_RUNTIME) or None
        reading.resume_cost_ms = _time(reading, _RESUME_COST)


def _time(reading: Reading, key: str) -> int | None:
    found = duration_ms(reading.stated(key), key)
    if found is not None and found > values.FOR_EVER_MS:
        raise ManifestError(f"{key}: is more than 100 years")
    return found
