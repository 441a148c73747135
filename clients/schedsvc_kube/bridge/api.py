"""Requests to the API server.

kubernetes_asyncio supplies the configuration, credentials and connections. Its generated models are
bypassed: building them costs far more than all else that the bridge does with an object.
"""

import asyncio
import contextlib
import os
import urllib.parse
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import msgspec
import structlog
import tenacity
import yaml
from kubernetes_asyncio import client, config
from kubernetes_asyncio.client.rest import RESTClientObject

from schedsvc_kube.objects import Object

T = TypeVar("T")
K = TypeVar("K", bound=Object)

MAX_REQUESTS_IN_FLIGHT = 32
REQUEST_SECONDS = 60
_MAX_WATCHES = 16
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
        return self.outcome_unknown or self.status == 429


class ConfigurationError(Exception):
    """The kubeconfig cannot be used."""


class Api:
    def __init__(self, configuration: client.Configuration) -> None:
        configuration.connection_pool_maxsize = MAX_REQUESTS_IN_FLIGHT + _MAX_WATCHES
        # Left to aiohttp, the environment's proxy is looked up for each request, in a thread.
        configuration.trust_env = False
        configuration.proxy = configuration.proxy or _proxy_for(configuration.host or "")
        self._configuration = configuration
        self._rest: Any = RESTClientObject(configuration)
        self._slots = asyncio.Semaphore(MAX_REQUESTS_IN_FLIGHT)

    async def close(self) -> None:
        await self._rest.close()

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
            return decode(await self.get(path), kind)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def lines(
        self, path: str, query: Mapping[str, str], seconds: float
    ) -> AsyncGenerator[list[bytes]]:
        """The lines of a streamed reply, as many at a time as have come."""
        with _as_api_errors():
            async with await self._open("GET", path, query, None, "", seconds) as response:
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
                response = await self._open(method, path, query, body, media, REQUEST_SECONDS)
                return await response.read()

    async def _open(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None,
        body: object,
        media: str,
        seconds: float,
    ) -> aiohttp.ClientResponse:
        headers = {"Content-Type": media or "application/json", "User-Agent": "schedsvc"}
        settings: Any = self._configuration
        for credential in (await settings.auth_settings()).values():
            headers[credential["key"]] = credential["value"]
        response: aiohttp.ClientResponse = await self._rest.request(
            method,
            settings.host.rstrip("/") + path,
            query_params=query,
            headers=headers,
            body=body,
            _preload_content=False,
            _request_timeout=seconds,
        )
        if response.status >= 300:
            raise ApiError(response.status, _status_message(await response.read()))
        return response


@contextlib.asynccontextmanager
async def connect(kubeconfig: Path | None) -> AsyncIterator[Api]:
    """With no file: the pod's service account, or outside a pod the file that kubectl uses."""
    configuration = client.Configuration()
    loader = None
    try:
        if kubeconfig is None and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)
        else:
            loader = await config.load_kube_config(
                kubeconfig and str(kubeconfig),
                client_configuration=configuration,
                persist_config=False,
            )
        api = Api(configuration)
    except (yaml.YAMLError, UnicodeError):  # Their text would quote the file, secrets and all.
        raise ConfigurationError("it is not valid YAML") from None
    except (config.ConfigException, OSError, TypeError, AttributeError, ValueError) as error:
        raise ConfigurationError(str(error)) from None
    refresh = loader and asyncio.create_task(config.refresh_token(loader, configuration))
    try:
        yield api
    finally:
        if refresh:
            refresh.cancel()
        await api.close()


def decode(data: bytes | msgspec.Raw, kind: type[K]) -> K:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError:  # The API server writes some empty lists as null.
        return msgspec.convert(_without_nulls(msgspec.json.decode(data)), kind)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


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


def pod_path(key: str) -> str:
    namespace, _, name = key.partition("/")
    return f"/api/v1/namespaces/{namespace}/pods/{name}"


def _proxy_for(server: str) -> str | None:
    """As in kubectl, HTTPS_PROXY and NO_PROXY apply, and loopback is always reached directly."""
    url = urllib.parse.urlsplit(server)
    if url.hostname in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(url.netloc):
        return None
    return urllib.request.getproxies().get(url.scheme)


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
