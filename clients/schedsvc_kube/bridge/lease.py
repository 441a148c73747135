"""Leader election by a Lease, so that one of several bridges schedules.

kubernetes_asyncio has an elector, but it goes by the wall clock and sets no deadline on a renewal,
so a leader whose request hangs would go on beside its successor.
"""

import asyncio
import contextlib
import secrets
import socket
import time
from collections.abc import Callable, Coroutine
from typing import Any

import structlog

from schedsvc_kube.bridge.api import Api, ApiError
from schedsvc_kube.bridge.reporter import now
from schedsvc_kube.objects.cluster import Lease

GENERATION = "schedsvc.io/generation"
# A leader that stops leaves its last binds this long to land before its twin lists the cluster.
_HANDOVER_SECONDS = 1
_log = structlog.get_logger()


def next_generation(previous: str = "") -> int:
    """The time in microseconds, but above the last leader's even if its clock was ahead."""
    return max(time.time_ns() // 1000, int(previous) + 1 if previous.isdecimal() else 0)


class Election:
    """A follower waits until the Lease has not changed for its duration, by its own steady clock.

    The leader stops after two thirds of that without a renewal, so their terms never overlap.
    """

    def __init__(self, api: Api, key: str, seconds: int) -> None:
        namespace, _, self._name = key.partition("/")
        self._collection = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._path = f"{self._collection}/{self._name}"
        self._api, self._seconds = api, seconds
        self._patience, self._interval = seconds * 2 / 3, min(seconds * 2 / 15, 2)
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._seen: tuple[Lease | None, float] = (None, 0)
        self.failure = ""
        """Why the last look at the Lease failed, if it did."""

    async def run(self, lead: Callable[[int], Coroutine[Any, Any, None]]) -> None:
        """Runs `lead` with a new generation in each term, and cancels it when the term ends."""
        while True:
            generation, began = await self._win()
            _log.info("leading", identity=self._identity)
            try:
                async with asyncio.TaskGroup() as tasks:
                    leading = tasks.create_task(lead(generation))
                    await self._renew_until_lost(began)
                    leading.cancel()
            except asyncio.CancelledError:
                with contextlib.suppress(ApiError, TimeoutError):
                    async with asyncio.timeout(self._interval):
                        await self._renew(_HANDOVER_SECONDS)
                raise
            _log.warning("no longer leading", identity=self._identity)

    async def _win(self) -> tuple[int, float]:
        while True:
            began = time.monotonic()
            try:
                async with asyncio.timeout(self._patience):
                    generation = await self._take_if_free()
            except (ApiError, TimeoutError) as error:
                self.failure = f"cannot take the Lease: {str(error) or 'timed out'}"
                _log.warning(self.failure)
            else:
                self.failure = ""
                if generation:
                    return generation, began
            await asyncio.sleep(self._interval)

    async def _take_if_free(self) -> int | None:
        lease = await self._api.read(self._path, Lease)
        if lease != self._seen[0]:
            self._seen = (lease, time.monotonic())
        if lease and lease.spec.holder_identity not in ("", self._identity):
            unchanged = time.monotonic() - self._seen[1]
            if unchanged < lease.spec.lease_duration_seconds:
                return None
        last = lease or Lease()
        generation = next_generation(last.metadata.annotations.get(GENERATION, ""))
        metadata: dict[str, object] = {"annotations": {GENERATION: str(generation)}}
        spec = self._held_for(self._seconds) | {"acquireTime": now("microseconds")}
        try:
            if lease is None:
                metadata["name"] = self._name
                await self._api.post(self._collection, {"metadata": metadata, "spec": spec})
            else:
                metadata["resourceVersion"] = lease.metadata.resource_version
                spec["leaseTransitions"] = lease.spec.lease_transitions + 1
                await self._api.patch(self._path, {"metadata": metadata, "spec": spec})
        except ApiError as error:
            if error.status == 409:  # Another bridge was quicker.
                return None
            raise
        return generation

    async def _renew_until_lost(self, renewed: float) -> None:
        def time_left() -> float:
            return asyncio.get_running_loop().time() + renewed + self._patience - time.monotonic()

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(time_left()) as deadline:
                while True:
                    await asyncio.sleep(self._interval)
                    began = time.monotonic()
                    try:
                        if not await self._renew(self._seconds):
                            return
                    except ApiError as error:
                        _log.warning("cannot renew the Lease", error=str(error))
                    else:
                        renewed = began
                        deadline.reschedule(time_left())

    async def _renew(self, seconds: int) -> bool:
        """False if the Lease is no longer this bridge's."""
        lease = await self._api.read(self._path, Lease)
        if lease is None or lease.spec.holder_identity != self._identity:
            return False
        version = {"resourceVersion": lease.metadata.resource_version}
        await self._api.patch(self._path, {"metadata": version, "spec": self._held_for(seconds)})
        return True

    def _held_for(self, seconds: int) -> dict[str, object]:
        return {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": seconds,
            "renewTime": now("microseconds"),
        }
