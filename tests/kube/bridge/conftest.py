"""Every bridge here runs with the shipped RBAC, against an API server that the tests started."""

import asyncio
import contextlib
import functools
import json
import subprocess
import sys

import pytest

from schedsvc_tools.control_plane import RequestError
from tests.kube.bridge.cluster import POD_GROUP_CRD, Cluster, eventually, install, shipped
from tests.kube.bridge.kubelets import running_kubelets
from tests.kube.bridge.proxy import Proxy
from tests.support.loop import LoopThread


@pytest.fixture(scope="package")
def kubeconfig(plane):
    pytest.importorskip("kubernetes_asyncio", reason="the `kube` extra is not installed")
    install(plane.api, *shipped("rbac.yaml"), POD_GROUP_CRD)

    def crd_is_served():
        with contextlib.suppress(RequestError):
            return plane.api.call("GET", "/apis/scheduling.x-k8s.io/v1alpha1/podgroups")

    eventually(crd_is_served)
    return plane.service_account_kubeconfig("schedsvc", "schedsvc")


@pytest.fixture
def cluster(plane, kubeconfig):
    cluster = Cluster(plane.api)
    yield cluster
    try:
        cluster.assert_nothing_is_overbooked()
    finally:
        cluster.clear()


@pytest.fixture(scope="module")
def controller_manager(plane, kubeconfig):
    """It runs until the module's last test, so keep the tests that need it in modules apart."""
    with plane.controller_manager() as program:
        yield program


@pytest.fixture
def live_cluster(cluster, controller_manager):
    """`cluster`, with the real kube-controller-manager, and kubelets that run what is bound."""
    with running_kubelets(cluster):
        yield cluster


@pytest.fixture
def proxy(plane, kubeconfig, tmp_path):
    proxy = Proxy(plane.api)
    config = json.loads(kubeconfig.read_text())
    config["clusters"][0]["cluster"] = {"server": f"http://127.0.0.1:{proxy.server_port}"}
    proxy.kubeconfig = tmp_path / "kubeconfig"
    proxy.kubeconfig.write_text(json.dumps(config))
    yield proxy
    proxy.close()


@pytest.fixture
def bridge(cluster, server, kubeconfig, monkeypatch):
    """`with bridge():` runs one in this process, with shorter rounds for what is not urgent."""
    from schedsvc_kube.bridge.api import connect
    from schedsvc_kube.bridge.process import Bridge

    monkeypatch.setattr("schedsvc_kube.bridge.session._RETRY_REFUSED_SECONDS", 0.5)
    monkeypatch.setattr("schedsvc_kube.bridge.statuses._QUEUE_SECONDS", 0.1)
    monkeypatch.setattr("schedsvc_kube.bridge.statuses._ROUND_SECONDS", 0.1)
    monkeypatch.setattr("schedsvc_kube.bridge.reporter._ROUND_SECONDS", 0.1)

    async def serve(config, service, name):
        new_client = functools.partial(service.async_client, manager="kubernetes")
        async with connect(config) as api:
            await Bridge(new_client, name).run_sessions(api)

    async def start(*arguments):
        return asyncio.create_task(serve(*arguments))

    async def stop(task):
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task

    @contextlib.contextmanager
    def running(config=kubeconfig, service=server, name="schedsvc"):
        with contextlib.closing(LoopThread()) as loop:
            task = loop.call(start, config, service, name)
            try:
                yield
            finally:
                loop.call(stop, task)

    return running


@pytest.fixture
def spawn_bridge(cluster, kubeconfig):
    with contextlib.ExitStack() as stack:

        def spawn(address, *flags, config=kubeconfig):
            command = [sys.executable, "-m", "schedsvc", "kube-bridge", "--server", address]
            process = stack.enter_context(
                subprocess.Popen([*command, "--kubeconfig", config, *flags])
            )
            stack.callback(process.kill)
            return process

        yield spawn
