"""Writes the status of PodGroups and of our Queues."""

import asyncio
import functools
import time
from typing import Any

import structlog

from schedsvc.v1.queue_pb2 import QueueStatus
from schedsvc_client import AsyncClient
from schedsvc_kube.bridge.api import Api, ApiError
from schedsvc_kube.bridge.cluster import Cluster
from schedsvc_kube.bridge.gangs import Gangs
from schedsvc_kube.bridge.queues import Queues
from schedsvc_kube.dialects import native, values
from schedsvc_kube.dialects.base import Group, Operated, Progress
from schedsvc_kube.dialects.ownership import owners_of
from schedsvc_kube.dialects.registry import GANG_PREFIXES, structs_of
from schedsvc_kube.objects import Object, Pod

_ROUND_SECONDS = 0.5
_QUEUE_SECONDS = 5
_GROUP_KINDS = {GANG_PREFIXES[kind]: kind for kind in structs_of(Group)}
_log = structlog.get_logger()


class Statuses:
    """Writes in the background, and gives way to binds."""

    def __init__(
        self, api: Api, cluster: Cluster, client: AsyncClient, gangs: Gangs, queues: Queues
    ) -> None:
        self._api, self._cluster, self._client = api, cluster, client
        self._gangs, self._queues = gangs, queues
        self._stale: set[str] = set()
        self._written: dict[str, dict[str, Any]] = {}
        self._queues_due = 0.0
        self._forbidden: set[type[Object]] = set()
        gangs.listeners.append(lambda gang: self._stale.add(gang))
        for prefix, kind in _GROUP_KINDS.items():
            cluster.views[kind].listeners.append(functools.partial(self._group_changed, prefix))

    async def run(self) -> None:
        while True:
            stale, self._stale = self._stale, set()
            for gang in sorted(stale):
                if not await self._write_group(gang):
                    self._stale.add(gang)
            if self._cluster.views[native.Queue].objects and time.monotonic() > self._queues_due:
                await self._write_queues()
                self._queues_due = time.monotonic() + _QUEUE_SECONDS
            await asyncio.sleep(_ROUND_SECONDS)

    def _group_changed(self, prefix: str, old: Group | None, new: Group | None) -> None:
        """Another writer's status is not answered, or the two could go on for ever."""
        if old and new is None:
            self._written.pop(f"{prefix}/{old.key}", None)
        if new and (old is None or not new.says_the_same_as(old) or not new.status):
            self._stale.add(f"{prefix}/{new.key}")

    async def _write_group(self, gang: str) -> bool:
        prefix, _, key = gang.partition("/")
        kind = _GROUP_KINDS.get(prefix)
        group = self._cluster.views[kind].objects.get(key) if kind else None
        if group is None:
            return True
        live, succeeded = self._gangs.pods_of(gang)
        if not self._is_ours(group, [*live, *succeeded]):
            return True
        bound = [pod for pod in live if pod.spec.node_name]
        running = sum(pod.status.phase == "Running" for pod in bound)
        progress = Progress(len(live) - len(bound), len(bound), running, len(succeeded))
        wanted = group.wanted_status(progress)
        # The watch may not show the last write yet.
        before = group.status if self._written.get(gang, wanted) == wanted else self._written[gang]
        if done := await self._patch(group, before, wanted):
            self._written[gang] = wanted
        return done

    def _is_ours(self, group: Group, pods: list[Pod]) -> bool:
        """Before it has pods, only its owner can tell whether another scheduler is meant."""
        around = self._cluster.around
        if pods:
            return any(map(around.is_ours, pods))
        known = around.reader.known
        owners = owners_of(group, lambda kind, key: known.of(kind).get(key))
        operated = (each for each in owners if isinstance(each, Operated))
        return all(
            around.scheduler_name in {name or group.usual_scheduler for name in names}
            for names in (each.scheduler_names() for each in operated)
        )

    async def _write_queues(self) -> None:
        listed = {each.queue.name: each for each in await self._client.list_queues()}
        for queue in list(self._cluster.views[native.Queue].objects.values()):
            declared = self._cluster.around.reader.queues.sources.get(queue.key)
            if declared and declared.metadata.generation == queue.metadata.generation:
                status = self._queue_status(queue, listed.get(queue.key, QueueStatus()))
                await self._patch(queue, queue.status, status)

    def _queue_status(self, queue: native.Queue, found: QueueStatus) -> dict[str, Any]:
        name, declared = queue.key, self._cluster.around.reader.queues
        fault = declared.faults.get(name) or self._queues.refused.get(name)
        warnings = declared.rules[name].warnings if name in declared.rules else []
        return {
            "observedGeneration": queue.metadata.generation,
            "state": "Invalid" if fault else "Active",
            "message": fault or "; ".join([*warnings, *self._queues.warnings.get(name, ())]),
            "used": values.shown_amounts(found.used),
            "demand": values.shown_amounts(found.demand),
            "fairShare": values.shown_amounts(found.fair_share),
            "pendingWorkloads": found.pending_workload_count,
        }

    async def _patch(self, item: Object, before: dict[str, Any], wanted: dict[str, Any]) -> bool:
        """False if it should be tried again."""
        if all(before.get(name, type(value)()) == value for name, value in wanted.items()):
            return True
        while self._api.busy:
            await asyncio.sleep(0.1)
        path = self._cluster.views[type(item)].path_of(item.key)
        body = {"status": _as_merge_patch(before, wanted)}
        try:
            try:
                await self._api.patch(f"{path}/status", body)
            except ApiError as error:
                if error.status != 404:
                    raise
                await self._api.patch(path, body)  # Its CRD has no status subresource.
        except ApiError as error:
            if error.status != 404 and type(item) not in self._forbidden:
                _log.warning("cannot write a status", object=item.title, error=str(error))
            if error.status == 403:
                self._forbidden.add(type(item))
            return not error.transient
        return True


def _as_merge_patch(before: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    """A map's keys that have gone must be named."""
    return {
        name: dict.fromkeys(before.get(name) or ()) | value if isinstance(value, dict) else value
        for name, value in wanted.items()
    }
