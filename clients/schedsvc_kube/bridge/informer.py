"""A local copy of all objects of one kind, kept by listing and watching."""

import asyncio
import contextlib
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Generic

import msgspec
import structlog

from schedsvc_kube.bridge import metrics
from schedsvc_kube.bridge.api import Api, ApiError, K, decode
from schedsvc_kube.objects import Object

PAGE_SIZE = 1000
WATCH_SECONDS = 300
ABSENT_KIND_SECONDS = 5
_MAX_PAUSE_SECONDS = 15
_FAILURES_AWAITED = 3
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


class View(Generic[K]):
    """Objects by key. Each listener is called with an old and a new value; either may be None."""

    def __init__(self) -> None:
        self.objects: dict[str, K] = {}
        self.listeners: list[Callable[[K | None, K | None], None]] = []

    def where(self, test: Callable[[K], bool]) -> "View[K]":
        """The objects that pass the test, from now on."""
        part = View[K]()

        def follow(old: K | None, new: K | None) -> None:
            if changed := new or old:
                part._change(changed.key, new if new and test(new) else None)

        self.listeners.append(follow)
        return part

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


class Informer(View[K]):
    """A view that is kept equal to the API server's objects.

    A kind with several API versions has a path for each, and the first that is served is used.
    An `optional` kind may be absent. A `dispensable` one may be forbidden too, as it is by the
    roles of an earlier release. One that is not `awaited` counts as `listed`, with no objects,
    once listing it has failed a few times.
    """

    def __init__(
        self,
        api: Api,
        paths: str | Sequence[str],
        kind: type[K],
        *,
        query: Mapping[str, str] | None = None,
        optional: bool = False,
        dispensable: bool = False,
        awaited: bool = True,
    ) -> None:
        super().__init__()
        self.listed = asyncio.Event()
        self.failure = ""
        """Why the objects may be out of date, if they may."""
        self.forbidden = False
        """It has no objects for want of the right to list them."""
        self._paths = [paths] if isinstance(paths, str) else paths
        self._api, self._path, self._kind = api, self._paths[0], kind
        self._query = dict(query or {})
        self._optional, self._dispensable = optional or dispensable, dispensable
        self._awaited = awaited
        self._version = ""

    def path_of(self, key: str) -> str:
        """An object's own path, in the API version that is served."""
        prefix, _, plural = self._path.rpartition("/")
        namespace, _, name = key.rpartition("/")
        return prefix + f"/namespaces/{namespace}" * bool(namespace) + f"/{plural}/{name}"

    async def run(self) -> None:
        metrics.OBJECTS.labels(self._kind.__name__).set_function(self.objects.__len__)
        failures = 0
        while True:
            try:
                if not self._version:
                    await self._list_first_served()
                await self._watch()
                failures = 0
            except ApiError as error:
                failures += 1
                await self._recover(error, failures)
            await asyncio.sleep(0.05)  # A proxy may end every watch at once.

    async def _recover(self, error: ApiError, failures: int) -> None:
        was_listed = bool(self._version)
        # 410 is a version that has expired, and 504 one that a restored etcd has not reached.
        if error.status in (403, 404, 410, 504):
            self._version = ""
        absent = error.status == 404 and self._optional
        forbidden = error.status == 403 and self._dispensable
        if (absent or forbidden) and not was_listed:
            if forbidden and not self.forbidden:
                _log.warning("going on without a kind", kind=self._kind.__name__, error=str(error))
            self.forbidden = forbidden
            self._replace_all({})
            self.failure = ""
            await asyncio.sleep(ABSENT_KIND_SECONDS)
            return
        if failures >= _FAILURES_AWAITED and not self._awaited:
            self.listed.set()
        if error.status != 410:
            self.failure = f"cannot follow {self._kind.__name__} objects: {error}"
        _log.warning("cannot follow objects", kind=self._kind.__name__, error=str(error))
        await asyncio.sleep(min(0.1 * 2 ** min(failures, 10), _MAX_PAUSE_SECONDS))

    async def _list_first_served(self) -> None:
        for path in self._paths:
            try:
                await self._list(path)
                return
            except ApiError as error:
                if error.status != 404 or path == self._paths[-1]:
                    raise

    async def _list(self, path: str) -> None:
        found: dict[str, K] = {}
        query = self._query | {"limit": str(PAGE_SIZE)}
        while True:
            try:
                page = msgspec.json.decode(await self._api.get(path, query), type=_Page)
            except msgspec.DecodeError as error:
                raise ApiError(0, f"the reply is not a list of objects: {error}") from None
            self._path = path
            decoded = map(self._decode, page.items or ())
            found.update((key, item) for key, _, item in decoded if item)
            if not page.metadata.next_page:
                break
            query["continue"] = page.metadata.next_page
        self._version, self.forbidden = page.metadata.version, False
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
                self.failure = ""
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
        """Its key, version and value. Of one that cannot be read, the last value stays."""
        try:
            item = decode(data, self._kind, self._path)
        except msgspec.ValidationError as error:
            metadata = decode(data, Object).metadata
            key = f"{metadata.namespace}/" * self._kind.namespaced + metadata.name
            _log.error(
                "an object cannot be read", kind=self._kind.__name__, name=key, error=str(error)
            )
            metrics.LEFT_OUT.inc()
            return key, metadata.resource_version, self.objects.get(key)
        return item.key, item.metadata.resource_version, item
