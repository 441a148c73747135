"""HAMi's node lock, by which its device plugin finds the pod that it is about to serve.

The scheduler takes the lock before it binds, and the device plugin releases it.
"""

import asyncio
import datetime
from collections.abc import Callable

from schedsvc_kube.bridge.api import Api, ApiError, insist, pod_path
from schedsvc_kube.bridge.cluster import Cluster
from schedsvc_kube.bridge.reporter import now
from schedsvc_kube.objects import Node, Pod

LOCK = "hami.io/mutex.lock"
LAPSE = datetime.timedelta(minutes=5)
_POLL_SECONDS = 0.1


class NodeLocks:
    def __init__(self, api: Api, cluster: Cluster) -> None:
        self._api, self._cluster = api, cluster

    async def take(self, name: str, pod: Pod, wanted: Callable[[], bool]) -> bool:
        """Waits for the lock, for as long as it is wanted and the node exists."""
        while wanted() and (node := self._cluster.nodes.objects.get(name)):
            if await self._is_open(node, pod):
                value = f"{now()},{pod.metadata.namespace},{pod.metadata.name}"
                if await self._write(node, value):
                    return True
            await asyncio.sleep(_POLL_SECONDS)
        return False

    async def release(self, name: str, pod: Pod) -> None:
        """For a pod that was not bound after all."""
        while True:
            node = await insist(lambda: self._api.read(f"/api/v1/nodes/{name}", Node))
            if node is None or _holder(node) != pod.key or await self._write(node, None):
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def _is_open(self, node: Node, pod: Pod) -> bool:
        holder = _holder(node)
        if LOCK not in node.metadata.annotations or holder == pod.key or _has_lapsed(node):
            return True
        if not holder:
            return False
        found = self._cluster.pods.objects.get(holder)
        if found is None or found.status.phase == "Running":  # The watch may show a namesake.
            found = await insist(lambda: self._api.read(pod_path(holder), Pod))
        # The device plugin is called before a pod starts, or never.
        return found is None or found.finished or found.status.phase == "Running"

    async def _write(self, node: Node, value: str | None) -> bool:
        """False if the node has changed, or if it is not known whether the write was made."""
        metadata = {"resourceVersion": node.metadata.resource_version, "annotations": {LOCK: value}}
        try:
            await self._api.patch(f"/api/v1/nodes/{node.key}", {"metadata": metadata})
        except ApiError as error:
            if error.status in (404, 409) or error.transient:
                return False
            raise
        return True


def _holder(node: Node) -> str:
    """The pod, as "namespace/name". Old releases of HAMi write only the time."""
    return "/".join(node.metadata.annotations.get(LOCK, "").split(",")[1:3])


def _has_lapsed(node: Node) -> bool:
    try:
        taken = datetime.datetime.fromisoformat(node.metadata.annotations[LOCK].split(",")[0])
        return datetime.datetime.now(datetime.UTC) - taken > LAPSE
    except (ValueError, TypeError):
        return True
