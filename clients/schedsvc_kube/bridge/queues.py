"""Keeps the service's queues equal to those that the cluster's objects declare."""

import contextlib
import dataclasses
from collections.abc import Callable

import structlog

from schedsvc.v1.cluster_service_pb2 import Note
from schedsvc.v1.queue_pb2 import Queue
from schedsvc_client import AsyncClient, FailedPreconditionError
from schedsvc_kube.batches import batches
from schedsvc_kube.bridge import metrics
from schedsvc_kube.bridge.cluster import Cluster
from schedsvc_kube.bridge.sending import send_each
from schedsvc_kube.dialects.base import QueueSource
from schedsvc_kube.dialects.queues import DEFAULT
from schedsvc_kube.dialects.registry import structs_of

# A note for each queue that came from the cluster. Queues that were put by hand are left alone.
_NOTE_PREFIX = "kubernetes-queue/"
_log = structlog.get_logger()


class Queues:
    """A queue whose object is deleted takes no new pods, and goes when its last pod has ended."""

    def __init__(self, cluster: Cluster, client: AsyncClient, wake: Callable[[], None]) -> None:
        self._reader, self._client, self._wake = cluster.around.reader, client, wake
        self.refused: dict[str, str] = {}
        """Why the service does not have the latest version, by queue."""
        self.warnings: dict[str, list[str]] = {}
        """The service's, from when each queue was last put."""
        self._noted: set[str] = set()
        self._sent: dict[str, Queue] = {}
        self._stale = True
        for kind in structs_of(QueueSource):
            cluster.views[kind].listeners.append(self._changed)

    async def recall(self, manager: str) -> None:
        notes = await self._client.list_notes(prefix=_NOTE_PREFIX, manager=manager)
        self._noted = {note.name.removeprefix(_NOTE_PREFIX) for note in notes}

    def retry(self) -> None:
        """A parent may have been put by hand since, and a deleted queue's work may have ended."""
        self._stale |= bool(self.refused or self._reader.queues.deleted)

    async def flush(self) -> bool:
        """Says whether anything changed that bears on a pending pod."""
        if not self._stale:
            return False
        self._stale = False
        before, declared = self._reader.queues, self._reader.declared_queues()
        for name, fault in sorted(declared.faults.items() - before.faults.items()):
            _log.error("a queue cannot be read", queue=name, error=fault)
            metrics.LEFT_OUT.inc()
        for name, rules in declared.rules.items():
            for warning in rules.warnings if rules != before.rules.get(name) else ():
                _log.warning(warning, queue=name)
        was_put = await self._put([rules.queue for rules in declared.parents_first()])
        await self._remove(self._noted - declared.sources.keys())
        deleted = frozenset(self._noted - declared.sources.keys() - {DEFAULT})
        self._reader.use_queues(dataclasses.replace(declared, deleted=deleted))
        return was_put or self._reader.queues != before

    def _changed(self, old: QueueSource | None, new: QueueSource | None) -> None:
        self._stale = True
        self._wake()

    async def _put(self, queues: list[Queue]) -> bool:
        changed = {each.name: each for each in queues if each != self._sent.get(each.name)}
        for names in batches(sorted(changed.keys() - self._noted), len):
            await self._client.put_notes([Note(name=_NOTE_PREFIX + name) for name in names])
            self._noted.update(names)

        async def put(batch: list[Queue]) -> None:
            reply = await self._client.put_queues(batch)
            for queue in batch:
                self._sent[queue.name] = queue
                self.warnings[queue.name] = [e for e in reply.warnings if _names(e, queue.name)]

        refused = await send_each(changed, put)
        for name, why in sorted(refused.items() - self.refused.items()):
            _log.error("the service refuses a queue", queue=name, error=why)
            metrics.LEFT_OUT.inc()
        self.refused = refused
        return len(refused) < len(changed)

    async def _remove(self, names: set[str]) -> None:
        """One that has work, or a queue below it, stays until the next try."""
        for name in sorted(names):
            with contextlib.suppress(FailedPreconditionError):
                await self._client.remove_queues([name])
                await self._client.remove_notes([_NOTE_PREFIX + name])
                self._noted.remove(name)
                self._sent.pop(name, None)
                self.warnings.pop(name, None)


def _names(warning: str, queue: str) -> bool:
    return queue in (word.rstrip(",:;").removesuffix("'s") for word in warning.split())
