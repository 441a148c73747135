"""Reaching a cluster as kubectl does. The API server is a stand-in that notes its callers."""

import contextlib
import json
import ssl

import pytest

pytest.importorskip("kubernetes_asyncio", reason="the `kube` extra is not installed")

from aiohttp import web

from schedsvc_kube.bridge import kubeconfig
from schedsvc_kube.bridge.api import ApiError, connect
from schedsvc_kube.bridge.kubeconfig import ConfigurationError, proxy_for
from tests.support import certificates


class Server:
    """Answers with the next of `replies`, or else with 401 unless the caller is `accepted`."""

    def __init__(self):
        self.callers, self.replies, self.accepted = [], [], None

    async def start(self, tls=None):
        self.runner = web.ServerRunner(web.Server(self.answer))
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0, ssl_context=tls).start()
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.runner.addresses[0][1]}"
        return self

    async def answer(self, request):
        caller = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if certificate := request.get_extra_info("peercert"):
            caller = certificate["subject"][0][0][1]
        self.callers.append(caller)
        if self.replies:
            return self.replies.pop(0)
        return web.Response(
            text=request.path, status=200 if self.accepted in (None, caller) else 401
        )


@pytest.fixture
async def server(monkeypatch):
    monkeypatch.setattr(kubeconfig, "_PAUSE_SECONDS", 0)
    started = await Server().start()
    yield started
    await started.runner.cleanup()


def write(path, url, user, current=True, **cluster):
    name = path.name
    config = {
        "current-context": name if current else "",
        "clusters": [{"name": name, "cluster": {"server": url, **cluster}}],
        "users": [{"name": name, "user": user}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
    }
    path.write_text(json.dumps(config))
    return path


async def test_the_first_file_that_names_a_context_wins_even_in_a_pod(
    server, tmp_path, monkeypatch
):
    (tmp_path / "empty").touch()
    write(tmp_path / "silent", f"{server.url}/silent", {}, current=False)
    for name in ("dev", "prod"):
        write(tmp_path / name, f"{server.url}/{name}", {})
    names = ("missing", "empty", "silent", "dev", "prod")
    monkeypatch.setenv("KUBECONFIG", ":".join(str(tmp_path / name) for name in names))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    async with connect(None) as api, connect(None, "prod") as other:
        assert (await api.get("/api"), await other.get("/api")) == (b"/dev/api", b"/prod/api")


async def test_a_token_file_is_trimmed_and_read_again_but_the_cluster_stays(server, tmp_path):
    (tmp_path / "token").write_text("one\r\n")
    config = write(tmp_path / "config", server.url, {"tokenFile": "token", "token": "stale"})
    async with connect(config) as api:
        await api.get("/api")
        (tmp_path / "token").write_text("two\n")
        write(config, f"{server.url}/elsewhere", {})
        server.accepted = "two"
        assert await api.get("/api") == b"/api"
    assert server.callers == ["one", "one", "two"]


def plugin(folder, **status):
    """Gives the number of its run as the token, and fails in its second run."""
    version = "client.authentication.k8s.io/v1"
    reply = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": "RUN", **status}}
    (folder / "plugin").write_text(
        f"#!/bin/sh\necho >> {folder}/runs; run=$(wc -l < {folder}/runs); [ $run = 2 ] && exit 1\n"
        f"echo '{json.dumps(reply)}' | sed s/RUN/$run/\n"
    )
    (folder / "plugin").chmod(0o755)
    return {"exec": {"apiVersion": version, "command": "./plugin"}}


async def test_a_plugin_is_run_again_after_a_401_and_after_it_has_failed(server, tmp_path):
    async with connect(write(tmp_path / "config", server.url, plugin(tmp_path))) as api:
        await api.get("/api")
        server.accepted = "3"
        with pytest.raises(ApiError) as refusal:
            await api.get("/api")
        assert refusal.value.transient
        await api.get("/api")
        await api.get("/api")
    assert server.callers == ["1", "1", "1", "3", "3"]


async def test_a_plugin_is_run_again_when_its_token_expires(server, tmp_path):
    user = plugin(tmp_path, expirationTimestamp="2020-01-01T00:00:00Z")
    async with connect(write(tmp_path / "config", server.url, user)) as api:
        await api.get("/api")
        await api.get("/api")
    assert server.callers == ["1", "3"]


async def test_a_client_certificate_that_was_replaced_is_used(server, tmp_path, monkeypatch):
    strict = ssl.create_default_context

    def as_in_python_3_13(**arguments):
        context = strict(**arguments)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    # Like the CAs of older clusters, it lacks an extension that strict verification demands.
    authority = certificates.authority(tmp_path, "ca")
    own = certificates.issue(authority, "server", "IP:127.0.0.1")
    old, new = (certificates.issue(authority, name) for name in ("old", "new"))
    tls = strict(ssl.Purpose.CLIENT_AUTH, cafile=authority.cert)
    tls.load_cert_chain(own.cert, own.key)
    tls.verify_mode = ssl.CERT_REQUIRED
    await server.runner.cleanup()
    await server.start(tls)
    user = {"client-certificate": "old.crt", "client-key": "old.key"}
    config = write(tmp_path / "config", server.url, user, **{"certificate-authority": "ca.crt"})
    async with connect(config) as api:
        await api.get("/api")
        new.cert.replace(old.cert)
        new.key.replace(old.key)
        server.accepted = "new"
        await api.get("/api")
    assert server.callers == ["old", "old", "new"]


@pytest.mark.parametrize(
    ("status", "message", "pauses", "repeated"),
    [
        (429, "busy", [7], True),
        (503, "starting", [7], False),
        (429, "disruption budget", [], False),
    ],
)
async def test_retry_after_is_waited_out_and_only_an_unread_write_is_repeated(
    server, tmp_path, monkeypatch, status, message, pauses, repeated
):
    waited = []

    async def note(seconds):
        waited.extend([seconds] if seconds else [])

    server.replies.append(web.Response(status=status, text=message, headers={"Retry-After": "7"}))
    async with connect(write(tmp_path / "config", server.url, {})) as api:
        monkeypatch.setattr("asyncio.sleep", note)
        with contextlib.nullcontext() if repeated else pytest.raises(ApiError):
            await api.post("/api", {})
    assert (waited, len(server.callers)) == (pauses, 1 + repeated)


@pytest.mark.parametrize(
    ("no_proxy", "host", "direct"),
    [
        ("example.org, 10.96.0.0/12", "10.100.0.1", True),
        ("10.96.0.0/12", "10.200.0.1", False),
        ("fd00::/8", "[fd00::1]:6443", True),
        ("*.example.com", "api.example.com:6443", True),
        ("example.com:443", "api.example.com", True),
        ("example.com:443", "api.example.com:6443", False),
        ("example.org,*", "api.example.com", True),
        ("", "127.0.0.2", True),
    ],
)
def test_no_proxy_is_read_as_go_reads_it(monkeypatch, no_proxy, host, direct):
    monkeypatch.setenv("https_proxy", "proxy.invalid:3128")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert proxy_for(f"https://{host}") == (None if direct else "http://proxy.invalid:3128")


MISPLACED = """{current-context: c, contexts: [{name: c, context: {cluster: c, user: u}}],
 users: [{name: u, token: secret}]}"""


@pytest.mark.parametrize("content", ["", "token: [secret", "just words", "{}", MISPLACED])
async def test_a_kubeconfig_that_cannot_be_used_is_refused_and_not_quoted(tmp_path, content):
    (tmp_path / "config").write_text(content)
    with pytest.raises(ConfigurationError) as refusal:
        async with connect(tmp_path / "config"):
            pass
    assert "secret" not in str(refusal.value)
