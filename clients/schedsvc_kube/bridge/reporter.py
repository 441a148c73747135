"""Tells users what became of their pods: the PodScheduled condition, and events."""

import asyncio
import collections
import datetime
import socket
from typing import Any

import structlog

from schedsvc_kube.bridge.api import Api, ApiError, pod_path
from schedsvc_kube.bridge.cluster import Cluster
from schedsvc_kube.objects import Pod

MAX_QUEUED_EVENTS = 20_000
_CONCURRENCY = 4
_ROUND_SECONDS = 0.5
_MAX_NOTE_BYTES = 1024
_log = structlog.get_logger()


def now(timespec: str = "seconds") -> str:
    return datetime.datetime.now(datetime.UTC).isoformat("T", timespec).replace("+00:00", "Z")


async def mark_unscheduled(
    api: Api, pod: Pod, reason: str, message: str, nominated: str = ""
) -> None:
    """Fails with 409 unless the pod is still at this version, so it never marks a bound pod."""
    before = pod.condition("PodScheduled")
    since = before.last_transition_time if before and before.status == "False" else None
    condition = {
        "type": "PodScheduled",
        "status": "False",
        "reason": reason,
        "message": message,
        "lastTransitionTime": since or now(),
    }
    body = {
        "metadata": {"resourceVersion": pod.metadata.resource_version},
        "status": {"conditions": [condition], "nominatedNodeName": nominated or None},
    }
    await api.patch(f"{pod_path(pod.key)}/status", body, strategic=True)


class Reporter:
    """Writes in the background, and gives way to binds. Of a pod's reasons, the latest wins."""

    def __init__(self, api: Api, cluster: Cluster, scheduler_name: str) -> None:
        self._api, self._pods, self._scheduler_name = api, cluster.pods.objects, scheduler_name
        self._reasons: dict[str, tuple[str, str]] = {}
        self._events: collections.deque[tuple[Pod, str, str]] = collections.deque(
            maxlen=MAX_QUEUED_EVENTS
        )
        self._work = asyncio.Event()
        self._instance = f"{scheduler_name}-{socket.gethostname()}"[:128]

    def pending(self, pod: Pod, message: str, nominated: str = "") -> None:
        shown = pod.condition("PodScheduled")
        if shown and (shown.message, pod.status.nominated_node_name) == (message, nominated):
            self.no_longer_pending(pod.key)
        else:
            self._reasons[pod.key] = (message, nominated)
            self._work.set()

    def no_longer_pending(self, key: str) -> None:
        self._reasons.pop(key, None)

    def event(self, pod: Pod, reason: str, note: str) -> None:
        self._events.append((pod, reason, note))
        self._work.set()

    async def run(self) -> None:
        while True:
            await self._work.wait()
            self._work.clear()
            keys = collections.deque(self._reasons)
            await asyncio.gather(*(self._work_through(keys) for _ in range(_CONCURRENCY)))
            await asyncio.sleep(_ROUND_SECONDS)

    async def _work_through(self, keys: collections.deque[str]) -> None:
        # Events go on only until a new reason comes: a user waits for that.
        while keys or (self._events and not self._reasons):
            if self._api.busy:
                await asyncio.sleep(0.1)
            elif keys:
                await self._write_reason(keys.popleft())
            else:
                await self._write_event(*self._events.popleft())
        if self._events:
            self._work.set()

    async def _write_reason(self, key: str) -> None:
        reason, pod = self._reasons.pop(key, None), self._pods.get(key)
        if reason is None or pod is None or pod.spec.node_name:
            return
        try:
            await mark_unscheduled(self._api, pod, "Unschedulable", *reason)
        except ApiError as error:
            if error.status not in (404, 409):
                _log.warning("cannot set a pod's condition", pod=key, error=str(error))
            if error.transient or error.status == 409:
                self._reasons.setdefault(key, reason)
                self._work.set()
        else:
            await self._write_event(pod, "FailedScheduling", reason[0])

    async def _write_event(self, pod: Pod, reason: str, note: str) -> None:
        metadata = pod.metadata
        event: dict[str, Any] = {
            "metadata": {"generateName": f"{metadata.name[:50].rstrip('.-')}-"},
            "eventTime": now("microseconds"),
            "reportingController": self._scheduler_name,
            "reportingInstance": self._instance,
            "action": "Scheduling",
            "reason": reason,
            "type": "Warning" if reason.startswith(("Failed", "Not")) else "Normal",
            "note": note.encode()[:_MAX_NOTE_BYTES].decode(errors="ignore"),
            "regarding": {
                "apiVersion": "v1",
                "kind": "Pod",
                "namespace": metadata.namespace,
                "name": metadata.name,
                "uid": metadata.uid,
            },
        }
        try:
            path = f"/apis/events.k8s.io/v1/namespaces/{metadata.namespace}/events"
            await self._api.post(path, event)
        except ApiError as error:
            _log.warning("cannot write an event", pod=pod.key, error=str(error))
