"""A local copy of all objects of one kind, kept by listing and watching."""

import asyncio
import contextlib
import random
from collections.abc import Callable, Mapping
from typing import Generic

import msgspec
import structlog

from schedsvc_kube.bridge.api import Api, ApiError, K, decode
from schedsvc_kube.objects import Object

PAGE_SIZE = 1000
WATCH_SECONDS = 300
ABSENT_KIND_SECONDS = 5
_MAX_PAUSE_SECONDS = 15
_log = structlog.get_logger()


class _Position(msgspec.Struct):
    version: str = msgspec.field(default="", name="resourceVersion")
    next_page: str = msgspec.field(default="", name="continue")


class _Page(msgspec.Struct):
    metadata: _Position
    items: list[msgspec.Raw] | None = None


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Status(msgspec.Struct):
    code: int = 0
    message: str = ""


class Informer(Generic[K]):
    """Calls each listener with an object's old and new value, either of which may be None."""

    def __init__(
        self,
        api: Api,
        path: str,
        kind: type[K],
        *,
        query: Mapping[str, str] | None = None,
        optional: bool = False,
    ) -> None:
        self.objects: dict[str, K] = {}
        self.listeners: list[Callable[[K | None, K | None], None]] = []
        self.listed = asyncio.Event()
        self._api, self._path, self._kind = api, path, kind
        self._query = dict(query or {})
        self._optional = optional
        self._version = ""

    async def run(self) -> None:
        failures = 0
        while True:
            try:
                if not self._version:
                    await self._list()
                await self._watch()
                failures = 0
            except ApiError as error:
                failures += 1
                await self._recover(error, failures)
            await asyncio.sleep(0.05)  # A proxy may end every watch at once.

    async def _recover(self, error: ApiError, failures: int) -> None:
        # 410 is a version that has expired, and 504 one that a restored etcd has not reached.
        if error.status in (404, 410, 504):
            self._version = ""
        if error.status == 404 and self._optional:
            self._replace_all({})
            await asyncio.sleep(ABSENT_KIND_SECONDS)
            return
        _log.warning("cannot follow objects", kind=self._kind.__name__, error=str(error))
        await asyncio.sleep(min(0.1 * 2 ** min(failures, 10), _MAX_PAUSE_SECONDS))

    async def _list(self) -> None:
        found: dict[str, K] = {}
        query = self._query | {"limit": str(PAGE_SIZE)}
        while True:
            try:
                page = msgspec.json.decode(await self._api.get(self._path, query), type=_Page)
            except msgspec.DecodeError as error:
                raise ApiError(0, f"the reply is not a list of objects: {error}") from None
            decoded = map(self._decode, page.items or ())
            found.update((key, item) for key, _, item in decoded if item)
            if not page.metadata.next_page:
                break
            query["continue"] = page.metadata.next_page
        self._version = page.metadata.version
        self._replace_all(found)

    def _replace_all(self, found: dict[str, K]) -> None:
        for key in self.objects.keys() - found.keys():
            self._change(key, None)
        for key, item in found.items():
            self._change(key, item)
        self.listed.set()

    async def _watch(self) -> None:
        seconds = int(WATCH_SECONDS * random.uniform(1, 1.5))
        query = self._query | {
            "watch": "1",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version,
            "timeoutSeconds": str(seconds),
        }
        # The margin ends a watch whose connection has died without a word.
        async with contextlib.aclosing(self._api.lines(self._path, query, seconds + 15)) as stream:
            async for lines in stream:
                for line in filter(None, lines):
                    self._take(line)

    def _take(self, line: bytes) -> None:
        try:
            event = msgspec.json.decode(line, type=_Event)
        except msgspec.DecodeError as error:
            raise ApiError(0, f"the watch is garbled: {error}") from None
        if event.type == "ERROR":
            status = msgspec.json.decode(event.object, type=_Status)
            raise ApiError(status.code, status.message)
        if event.type == "BOOKMARK":
            self._version = msgspec.json.decode(event.object, type=_Page).metadata.version
            return
        key, self._version, item = self._decode(event.object)
        self._change(key, None if event.type == "DELETED" else item)

    def _decode(self, data: msgspec.Raw) -> tuple[str, str, K | None]:
        """Its key, version and value. A custom resource may hold anything, and then has none."""
        try:
            item = decode(data, self._kind)
        except msgspec.ValidationError as error:
            metadata = decode(data, Object).metadata
            key = f"{metadata.namespace}/" * self._kind.namespaced + metadata.name
            _log.error(
                "an object is left out", kind=self._kind.__name__, name=key, error=str(error)
            )
            return key, metadata.resource_version, None
        return item.key, item.metadata.resource_version, item

    def _change(self, key: str, new: K | None) -> None:
        old = self.objects.get(key)
        if old == new:
            return
        if new is None:
            del self.objects[key]
        else:
            self.objects[key] = new
        for listener in self.listeners:
            listener(old, new)
