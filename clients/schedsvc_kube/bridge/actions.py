"""Carries out the service's placements: binds pods.

Every bind is conditional on the pod's resource version. So when the outcome of one is unknown, any
change to the pod settles it: either the bind came first and the pod shows it, or it can never be
made. Only then is anything freed.
"""

import asyncio
import dataclasses
import time
from collections.abc import Callable, Sequence

import structlog

from schedsvc.v1.device_pb2 import DeviceGrant
from schedsvc_kube.bridge import facts
from schedsvc_kube.bridge.api import Api, ApiError, decode, insist, pod_path, read_again
from schedsvc_kube.bridge.claims import ClaimError, Claims
from schedsvc_kube.bridge.cluster import Cluster
from schedsvc_kube.bridge.node_lock import NodeLocks
from schedsvc_kube.bridge.records import Placed
from schedsvc_kube.bridge.reporter import Reporter, mark_unscheduled, now
from schedsvc_kube.bridge.storage.binder import VolumeBinder, VolumeError
from schedsvc_kube.dialects.native import CHARGED_QUEUE
from schedsvc_kube.dialects.queues import DEFAULT
from schedsvc_kube.objects import Pod
from schedsvc_kube.translate import gpu_nodes, gpu_pods

BIND_ATTEMPTS = 4
_MAX_LABEL_LENGTH = 63
_log = structlog.get_logger()


@dataclasses.dataclass(frozen=True)
class NotBound:
    """The pod is certain not to be bound by this placement."""

    why: str
    node_to_blame: bool = True


class Actions:
    """Binds a pod with all that it needs, or undoes what was begun."""

    def __init__(self, api: Api, cluster: Cluster, reporter: Reporter) -> None:
        self._api, self._cluster, self._reporter = api, cluster, reporter
        self._claims = Claims(api, cluster)
        self._volumes = VolumeBinder(api, cluster)
        self._locks = NodeLocks(api, cluster)

    async def launch(self, pod: Pod, placed: Placed, wanted: Callable[[], bool]) -> NotBound | None:
        """None means that the pod is bound, though perhaps by someone else."""
        node, grants, pools = placed.node, placed.devices, placed.pools
        shares = self._hami_grants(node, grants)
        try:
            # Volumes go first: they can take minutes, and the node's lock must not be held so long.
            if ready := await self._volumes.bind(pod, node, pools, wanted):
                await self._claims.reserve(pod, node, grants)
                ready = not shares or await self._locks.take(node, pod, wanted)
        except (ApiError, ClaimError, VolumeError) as error:
            outcome = await self._give_up(pod, NotBound(str(error)))
        else:
            if ready and wanted():
                outcome = await self._bind(pod, node, shares, placed.queue)
            else:
                outcome = await self._give_up(pod, NotBound("it was withdrawn", False))
        if outcome is not None:
            await self._undo(pod, node, shares)
        return outcome

    async def withdraw(self, pod: Pod, node: str, grants: Sequence[DeviceGrant]) -> NotBound | None:
        """Drops a placement which an earlier session may have begun to carry out."""
        outcome = await self._give_up(pod, NotBound(f"its place on {node} was withdrawn", False))
        if outcome is not None:
            await self._undo(pod, node, self._hami_grants(node, grants))
        return outcome

    def _hami_grants(self, name: str, grants: Sequence[DeviceGrant]) -> list[DeviceGrant]:
        node = self._cluster.nodes.objects.get(name)
        if node is None or not gpu_nodes.has_hami(node):
            return []
        return list(filter(gpu_pods.is_from_hami, grants))

    async def _bind(
        self, pod: Pod, node: str, shares: Sequence[DeviceGrant], queue: str
    ) -> NotBound | None:
        for attempt in range(BIND_ATTEMPTS):
            if attempt > 1:
                await asyncio.sleep(attempt / 4)
            try:
                if shares:
                    pod = await self._label_for_hami(pod, node)
                binding = _binding(pod, node, shares, queue)
                await self._api.post(f"{pod_path(pod.key)}/binding", binding)
            except ApiError as error:
                failure = NotBound(f"binding to {node} failed: {error}")
                if error.outcome_unknown:
                    await self._fence(pod, failure.why)
                current = await read_again(self._api, pod)
                if current is not None and current.spec.node_name:
                    return None
                if current is None or current.terminating:
                    return NotBound("the pod was deleted", False)
                if not (error.transient or error.status == 409):
                    break
                if facts.size(current) != facts.size(pod):
                    failure = NotBound("it was resized", False)
                    break
                pod = current
            else:
                self._reporter.event(pod, "Scheduled", f"Successfully assigned {pod.key} to {node}")
                return None
        return await self._give_up(pod, failure)

    async def _label_for_hami(self, pod: Pod, node: str | None) -> Pod:
        """Sets or removes the label. Going by the status needs no right to change a pod's spec."""
        value = node if node and len(node) <= _MAX_LABEL_LENGTH else None
        if pod.metadata.labels.get(gpu_pods.ASSIGNED_NODE) == value:
            return pod
        labels = {gpu_pods.ASSIGNED_NODE: value}
        body = {"metadata": {"resourceVersion": pod.metadata.resource_version, "labels": labels}}
        return decode(await self._api.patch(f"{pod_path(pod.key)}/status", body), Pod)

    async def _give_up(self, pod: Pod, outcome: NotBound) -> NotBound | None:
        """Makes sure that no bind, not even an earlier process's, can still be made."""
        current = await read_again(self._api, pod)
        if current is not None and not current.spec.node_name:
            await self._fence(current, outcome.why)
            current = await read_again(self._api, pod)
        if current is not None and current.spec.node_name:
            return None
        if current is not None and outcome.node_to_blame:
            _log.warning("a placement is declined", pod=pod.key, error=outcome.why)
            self._reporter.event(pod, "FailedScheduling", outcome.why)
        return outcome

    async def _fence(self, pod: Pod, why: str) -> None:
        """Returns once the pod has moved on from this version."""
        message = f"{why} ({now('milliseconds')})"  # A write that changes nothing is no fence.
        try:
            await insist(lambda: mark_unscheduled(self._api, pod, "SchedulerError", message))
        except ApiError as error:
            if error.status not in (404, 409):
                raise

    async def _undo(self, pod: Pod, node: str, shares: Sequence[DeviceGrant]) -> None:
        try:
            await self._claims.unreserve(pod)
            if shares:
                await self._locks.release(node, pod)
                if current := await read_again(self._api, pod):
                    await self._label_for_hami(current, None)
        except (ApiError, ClaimError) as error:
            _log.warning("cannot release a pod's claims or lock", pod=pod.key, error=str(error))


def _binding(pod: Pod, node: str, shares: Sequence[DeviceGrant], queue: str) -> dict[str, object]:
    metadata: dict[str, object] = {
        "name": pod.metadata.name,
        "uid": pod.metadata.uid,
        "resourceVersion": pod.metadata.resource_version,
    }
    annotations = {}
    if shares:
        annotations = gpu_pods.placement_annotations(pod, node, shares, int(time.time()))
    if queue not in ("", DEFAULT) or CHARGED_QUEUE in pod.metadata.annotations:
        annotations[CHARGED_QUEUE] = queue
    if annotations:
        # The API server copies them to the pod in the write that binds it.
        metadata["annotations"] = annotations
    return {"metadata": metadata, "target": {"kind": "Node", "name": node}}
