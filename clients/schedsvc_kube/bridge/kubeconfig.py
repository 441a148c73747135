"""Finds the cluster and its credentials where kubectl does, and keeps them fresh.

kubernetes_asyncio reads the files and runs the plugins. Its own refresh stops at the first failure
and knows nothing of token files, so each renewal here is a new load of the files as first read.
"""

import asyncio
import contextlib
import ipaddress
import math
import os
import re
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

import structlog
import yaml
from kubernetes_asyncio import client, config
from kubernetes_asyncio.config.kube_config import KubeConfigLoader, KubeConfigMerger

_REREAD_SECONDS = 60
_EXPIRY_MARGIN_SECONDS = 10
_PLUGIN_SECONDS = 60
_PAUSE_SECONDS = 1
_log = structlog.get_logger()


class ConfigurationError(Exception):
    """The kubeconfig cannot be used."""


class Credentials:
    """The cluster's address and the current credentials. The address never changes."""

    def __init__(self, kubeconfig: Path | None, context: str = "") -> None:
        with _as_configuration_errors():
            self._new_loader = _read_files(kubeconfig, context)
        self._configuration: client.Configuration | None = None
        self._loaded, self._due = -math.inf, -math.inf
        self._renewing = asyncio.Lock()

    async def current(self) -> client.Configuration:
        """Only the first call can fail. If a renewal does, the old credentials stay."""
        if time.monotonic() >= self._due:
            async with self._renewing:
                if time.monotonic() >= self._due:
                    await self._renew()
        assert self._configuration is not None
        return self._configuration

    def refused(self, used: client.Configuration) -> None:
        """The API server has answered 401 to these."""
        if used is self._configuration:
            self._due = min(self._due, self._loaded + _PAUSE_SECONDS)

    async def _renew(self) -> None:
        try:
            with _as_configuration_errors():
                async with asyncio.timeout(_PLUGIN_SECONDS):
                    self._configuration, seconds = await self._load()
        except ConfigurationError as error:
            if self._configuration is None:
                raise
            _log.warning("cannot renew the credentials", error=str(error))
            seconds = 0
        self._loaded = time.monotonic()
        self._due = self._loaded + max(seconds, _PAUSE_SECONDS)

    async def _load(self) -> tuple[client.Configuration, float]:
        """The configuration, and for how many seconds it is good."""
        loaded, seconds = client.Configuration(), float(_REREAD_SECONDS)
        if self._new_loader is None:
            config.load_incluster_config(loaded, try_refresh_token=False)
        else:
            loader = self._new_loader()
            await loader.load_and_set(loaded)
            if expiry := getattr(loader, "exec_plugin_expiry", None):
                seconds = expiry.timestamp() - time.time() - _EXPIRY_MARGIN_SECONDS
            elif "exec" in (loader._user or ()):
                seconds = math.inf
        loaded.api_key = {name: value.strip() for name, value in loaded.api_key.items()}
        # Python 3.13 refuses the CAs of older clusters, which lack a key identifier. Go does not.
        loaded.disable_strict_ssl_verification = True
        # Left to aiohttp, the environment's proxy is looked up for each request, in a thread.
        loaded.trust_env = False
        loaded.proxy = loaded.proxy or proxy_for(loaded.host or "")
        return loaded, seconds


class _Files(KubeConfigMerger):
    """The merged kubeconfig files, with kubectl's rules where the library's differ."""

    def load_config(self, path: str) -> None:
        if not yaml.safe_load(Path(path).read_bytes()):
            return
        super().load_config(path)
        for user in (each.get("user") or {} for each in self.config_files[path].get("users") or ()):
            if "tokenFile" in user:
                user.pop("token", None)
            plugin = user.get("exec") or {}
            if os.sep in plugin.get("command", ""):
                plugin["command"] = str(Path(path).absolute().parent / plugin["command"])

    @property
    def context(self) -> str:
        return next(
            filter(None, (f.get("current-context") for f in self.config_files.values())), ""
        )


def _read_files(kubeconfig: Path | None, context: str) -> Callable[[], KubeConfigLoader] | None:
    """None means the pod's service account, which serves only if there is no file."""
    paths = str(kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config")
    found = [path for path in paths.split(os.pathsep) if Path(path).expanduser().is_file()]
    if not (found or context) and "KUBERNETES_SERVICE_HOST" in os.environ:
        return None
    if not found:
        raise ConfigurationError(f"there is no file at {paths}")
    files = _Files(os.pathsep.join(found))
    if not (context := context or files.context):
        raise ConfigurationError("it has no current-context; give --context")
    return lambda: KubeConfigLoader(files.config, context, config_base_path=None)


@contextlib.contextmanager
def _as_configuration_errors() -> Iterator[None]:
    try:
        yield
    except (yaml.YAMLError, UnicodeError):  # Their text would quote the file, secrets and all.
        raise ConfigurationError("it is not valid YAML") from None
    except TimeoutError:
        raise ConfigurationError(f"no credentials came in {_PLUGIN_SECONDS} seconds") from None
    except Exception as error:  # The library checks little, so a bad file can raise anything.
        # It also names an entry of the file by its whole content.
        raise ConfigurationError(re.sub(r"/\{.*\}", "", str(error))) from None


def proxy_for(server: str) -> str | None:
    """HTTPS_PROXY and NO_PROXY as Go reads them. Loopback is always reached directly."""
    url, proxies = urllib.parse.urlsplit(server), urllib.request.getproxies_environment()
    direct = [each.strip() for each in proxies.get("no", "").split(",")]
    direct += ["localhost", "127.0.0.0/8", "::1"]
    names = {"no": ",".join(each.removeprefix("*.") for each in direct)}
    host = url.hostname or ""
    if (
        "*" in direct
        or urllib.request.proxy_bypass_environment(f"{host}:{url.port or 443}", names)  # type: ignore[attr-defined]
        or any(_is_in_network(host, each) for each in direct)
    ):
        return None
    proxy = proxies.get(url.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _is_in_network(host: str, network: str) -> bool:
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(network, strict=False)
    except ValueError:
        return False
