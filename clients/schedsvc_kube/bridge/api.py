"""Requests to the API server.

kubernetes_asyncio supplies the connections. Its generated models are bypassed: building them
costs far more than all else that the bridge does with an object.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import aiohttp
import msgspec
import structlog
import tenacity
from kubernetes_asyncio import client
from kubernetes_asyncio.client.rest import RESTClientObject
from yarl import URL

from schedsvc_kube.bridge import metrics
from schedsvc_kube.bridge.kubeconfig import ConfigurationError, Credentials
from schedsvc_kube.objects import Object, Pod
from schedsvc_kube.objects.older import V1BETA1, from_v1beta1

T = TypeVar("T")
K = TypeVar("K", bound=Object)

MAX_REQUESTS_IN_FLIGHT = 32
_REQUEST_TIMEOUT = aiohttp.ClientTimeout(total=60)
_ATTEMPTS = 10
_MAX_RETRY_AFTER_SECONDS = 60
_log = structlog.get_logger()


class ApiError(Exception):
    """A request failed. `status` is 0 if no reply came."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def outcome_unknown(self) -> bool:
        """A write that failed like this may have been made, or may yet be."""
        return self.status == 0 or self.status >= 500

    @property
    def transient(self) -> bool:
        return self.outcome_unknown or self.status in (401, 429)

    @property
    def by_disruption_budget(self) -> bool:
        """Such a refusal of an eviction has the status 429, but is no sign of overload."""
        return "disruption budget" in str(self)


class _Connections:
    """The pool of connections, which is replaced when the client's certificate is."""

    def __init__(self) -> None:
        self._pool: aiohttp.ClientSession | None = None
        self._made_for: client.Configuration | None = None
        self._certificate = b""

    async def pool(self, configuration: client.Configuration) -> aiohttp.ClientSession:
        if configuration is not self._made_for:
            path = configuration.cert_file
            certificate = Path(path).read_bytes() if path else b""
            old = None
            if self._pool is None or certificate != self._certificate:
                # `Api` limits the requests, and each watch needs a connection to itself.
                rest: Any = RESTClientObject(configuration, maxsize=0)
                old, self._pool = self._pool, rest.pool_manager
            self._made_for, self._certificate = configuration, certificate
            if old:
                await old.close()
        assert self._pool is not None
        return self._pool

    async def close(self) -> None:
        if self._pool:
            await self._pool.close()


class Api:
    """One cluster's API server. Get one from `connect`."""

    def __init__(self, credentials: Credentials, connections: _Connections) -> None:
        self._credentials, self._connections = credentials, connections
        self._slots = asyncio.Semaphore(MAX_REQUESTS_IN_FLIGHT)

    def unqueued(self) -> Self:
        """The same server, for requests that must not wait in line behind binds."""
        return type(self)(self._credentials, self._connections)

    @property
    def busy(self) -> bool:
        return self._slots.locked()

    async def get(self, path: str, query: Mapping[str, str] | None = None) -> bytes:
        return await self._request("GET", path, query=query)

    async def post(self, path: str, body: object) -> bytes:
        return await self._request("POST", path, body=body)

    async def patch(self, path: str, body: object, *, strategic: bool = False) -> bytes:
        """A merge patch. With `metadata.resourceVersion` it is conditional."""
        media = f"application/{'strategic-' * strategic}merge-patch+json"
        return await self._request("PATCH", path, body=body, media=media)

    async def read(self, path: str, kind: type[K]) -> K | None:
        """The object as it is now, or None if there is none."""
        try:
            return decode(await self.get(path), kind, path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def lines(
        self, path: str, query: Mapping[str, str], seconds: float
    ) -> AsyncGenerator[list[bytes]]:
        """The lines of a streamed reply, as many at a time as have come: none when it opens."""
        timeout = aiohttp.ClientTimeout(total=seconds)
        with _as_api_errors():
            async with await self._open("GET", path, query, None, "", timeout) as response:
                yield []
                unfinished = b""
                async for chunk in response.content.iter_any():
                    *whole, unfinished = (unfinished + chunk).split(b"\n")
                    yield whole

    async def _request(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, str] | None = None,
        body: object = None,
        media: str = "",
    ) -> bytes:
        async with self._slots:
            with _as_api_errors():
                response = await self._open(method, path, query, body, media, _REQUEST_TIMEOUT)
                return await response.read()

    async def _open(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None,
        body: object,
        media: str,
        timeout: aiohttp.ClientTimeout,
    ) -> aiohttp.ClientResponse:
        """Repeats a request that was turned away unread: for its credentials, or for overload."""
        headers = {"Content-Type": media or "application/json", "User-Agent": "schedsvc"}
        renewed = False
        for _ in range(_ATTEMPTS):
            used = await self._credentials.current()
            response = await self._send(used, method, path, query, headers, body, timeout)
            if response.status < 300:
                return response
            error = ApiError(response.status, _status_message(await response.read()))
            if error.status == 401 and not renewed:
                self._credentials.refused(used)
                renewed = True
                continue
            pause = response.headers.get("Retry-After", "")
            if not (error.transient and pause.isdecimal()) or error.by_disruption_budget:
                break
            await asyncio.sleep(min(int(pause[:9]), _MAX_RETRY_AFTER_SECONDS))
            if error.status != 429:
                break
        raise error

    async def _send(
        self,
        configuration: client.Configuration,
        method: str,
        path: str,
        query: Mapping[str, str] | None,
        headers: dict[str, str],
        body: object,
        timeout: aiohttp.ClientTimeout,
    ) -> aiohttp.ClientResponse:
        if token := configuration.api_key.get("BearerToken"):
            headers["Authorization"] = token
        status = 0
        try:
            pool = await self._connections.pool(configuration)
            response = await pool.request(
                method,
                URL(f"{configuration.host}{path}", encoded=True),
                params=query,
                headers=headers,
                data=None if body is None else msgspec.json.encode(body),
                timeout=timeout,
                proxy=configuration.proxy,
                server_hostname=configuration.tls_server_name,
            )
            status = response.status
            return response
        finally:
            metrics.requests(method, status).inc()


@contextlib.asynccontextmanager
async def connect(kubeconfig: Path | None, context: str = "") -> AsyncIterator[Api]:
    """With no file given: the files that kubectl would use, or else the pod's service account."""
    credentials, connections = Credentials(kubeconfig, context), _Connections()
    try:
        await connections.pool(await credentials.current())
    except OSError as error:
        raise ConfigurationError(f"its certificates cannot be used: {error}") from None
    try:
        yield Api(credentials, connections)
    finally:
        await connections.close()


def decode(data: bytes | msgspec.Raw, kind: type[K], path: str = "") -> K:
    """`path` is where the object came from, which tells its API version."""
    if path.startswith(f"/apis/{V1BETA1}/"):
        return msgspec.convert(from_v1beta1(_tidied(msgspec.json.decode(data))), kind)
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError:
        return msgspec.convert(_tidied(msgspec.json.decode(data)), kind)


def _tidied(value: Any, field: str = "") -> Any:
    """The API server writes some empty lists as null, and leaves a CRD's quantities as numbers."""
    if isinstance(value, dict) and field in ("requests", "limits", "overhead"):
        return {key: str(item) for key, item in value.items() if item is not None}
    if isinstance(value, dict):
        return {key: _tidied(item, key) for key, item in value.items() if item is not None}
    return [*map(_tidied, value)] if isinstance(value, list) else value


async def insist(request: Callable[[], Awaitable[T]]) -> T:
    """Repeats a request until the API server gives an answer that would not change."""
    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, ApiError) and e.transient),
        wait=tenacity.wait_random_exponential(0.2, 10),
        before_sleep=lambda state: _log.warning(
            "retrying a request", error=str(state.outcome and state.outcome.exception())
        ),
    )
    async for attempt in retrying:
        with attempt:
            result = await request()
    return result


async def read_again(api: Api, pod: Pod) -> Pod | None:
    """The pod as it is now. None if it is gone, even if it has a namesake."""
    current = await insist(lambda: api.read(pod_path(pod.key), Pod))
    return current if current and current.metadata.uid == pod.metadata.uid else None


def pod_path(key: str) -> str:
    namespace, _, name = key.partition("/")
    return f"/api/v1/namespaces/{namespace}/pods/{name}"


@contextlib.contextmanager
def _as_api_errors() -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, OSError) as error:
        raise ApiError(0, f"no reply from the API server: {str(error) or 'timed out'}") from None


def _status_message(body: bytes) -> str:
    try:
        return str(msgspec.json.decode(body)["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return body[:500].decode(errors="replace").strip()
