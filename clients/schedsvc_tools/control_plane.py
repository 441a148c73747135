"""A throwaway Kubernetes control plane on loopback.

etcd and kube-apiserver always run; kube-scheduler and kube-controller-manager run on request. There
are no kubelets, so Node objects are only records. The programs are looked for on PATH
(conda-forge's `kubernetes-server` and `etcd`), and so is openssl.
"""

import contextlib
import http.client
import json
import secrets
import shutil
import socket
import ssl
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

HOST = "127.0.0.1"
PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "openssl")
_START_SECONDS = 240


def missing_programs() -> list[str]:
    """The programs that a control plane needs and PATH does not have."""
    return [name for name in PROGRAMS if shutil.which(name) is None]


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class Program:
    """A child process, killed when its `with` block ends. Its output goes to `log`."""

    def __init__(self, command: Sequence[str], log: Path) -> None:
        self.log = log
        executable = shutil.which(command[0])
        if executable is None:
            raise FileNotFoundError(f"{command[0]} is not on PATH")
        with log.open("w") as output:
            # An empty environment: no proxy, KUBECONFIG or in-cluster address is inherited.
            self.process = subprocess.Popen(
                [executable, *command[1:]], stdout=output, stderr=output, env={}
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def wait_until(
        self, ready: Callable[[], object], seconds: float = _START_SECONDS, interval: float = 0.25
    ) -> None:
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError, http.client.HTTPException):
                if ready():
                    return
            time.sleep(interval)
        raise RuntimeError(f"{self.log.stem} exited or timed out:\n{self.log.read_text()[-2000:]}")


class RequestError(http.client.HTTPException):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Endpoint:
    """HTTPS to one loopback port, trusting only the certificate that its server made."""

    def __init__(self, port: int, certificate: Path, token: str | None = None) -> None:
        self.port, self.certificate, self.token = port, certificate, token

    def connect(self, timeout: float = 300) -> contextlib.closing[http.client.HTTPSConnection]:
        context = ssl.create_default_context(cafile=self.certificate)
        return contextlib.closing(
            http.client.HTTPSConnection(HOST, self.port, context=context, timeout=timeout)
        )

    def send(
        self,
        connection: http.client.HTTPSConnection,
        method: str,
        path: str,
        body: object = None,
        accept: str = "application/json, */*",
    ) -> http.client.HTTPResponse:
        media = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Content-Type": media, "Accept": accept}
        if self.token:
            headers["Authorization"] = f"Bearer {self.token}"
        connection.request(method, path, None if body is None else json.dumps(body), headers)
        response = connection.getresponse()
        if response.status >= 300:
            raise RequestError(response.status, f"{method} {path}: {response.read()[:1000]!r}")
        return response

    def text(self, path: str) -> str:
        with self.connect() as connection:
            return self.send(connection, "GET", path).read().decode()

    def call(self, method: str, path: str, body: object = None) -> Any:
        """Sends and returns JSON. PATCH is a merge patch."""
        with self.connect() as connection:
            return json.load(self.send(connection, method, path, body))

    def create_all(self, path: str, objects: Sequence[object], workers: int = 8) -> None:
        def create(share: Sequence[object]) -> None:
            with self.connect() as connection:
                for item in share:
                    self.send(connection, "POST", path, item).read()

        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(create, (objects[first::workers] for first in range(workers))))


class ControlPlane:
    """etcd and kube-apiserver. `api` and `kubeconfig` act as the cluster's administrator."""

    def __init__(self, folder: Path, api: Endpoint, programs: Sequence[Program]) -> None:
        self.folder, self.api, self.programs = folder, api, programs
        self.kubeconfig = self.write_kubeconfig("admin", api.token or "")

    def write_kubeconfig(self, user: str, token: str) -> Path:
        cluster = {
            "server": f"https://{HOST}:{self.api.port}",
            "certificate-authority": str(self.api.certificate),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "local",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": user}}],
        }
        path = self.folder / f"{user}.kubeconfig"
        path.write_text(json.dumps(config))
        return path

    def service_account_kubeconfig(self, namespace: str, name: str) -> Path:
        """A kubeconfig with only the rights of an existing service account."""
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token"
        reply = self.api.call("POST", path, {"spec": {"expirationSeconds": 7200}})
        return self.write_kubeconfig(name, reply["status"]["token"])

    @contextlib.contextmanager
    def controller_manager(self) -> Iterator[Program]:
        """Runs the usual controllers, but for the one that evicts from nodes with no heartbeat."""
        command = [
            "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            "--controllers=*,-nodelifecycle",
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=500",
            "--kube-api-burst=500",
            "--pvclaimbinder-sync-period=1s",
            f"--flex-volume-plugin-dir={self.folder}/flex",
        ]
        with Program(command, self.folder / "kube-controller-manager.log") as program:
            yield program

    @contextlib.contextmanager
    def kube_scheduler(
        self, *, percentage_to_score: int = 0, qps: int = 100_000, burst: int = 100_000
    ) -> Iterator[tuple[Program, Endpoint]]:
        """Runs kube-scheduler, and yields it with the endpoint of its /metrics."""
        (port,) = free_ports(1)
        connection = {"kubeconfig": str(self.kubeconfig), "qps": qps, "burst": burst}
        settings = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "leaderElection": {"leaderElect": False},
            "percentageOfNodesToScore": percentage_to_score,
            "clientConnection": connection,
        }
        config = self.folder / "kube-scheduler.json"
        config.write_text(json.dumps(settings))
        command = [
            "kube-scheduler",
            f"--config={config}",
            f"--cert-dir={self.folder}",
            f"--bind-address={HOST}",
            f"--secure-port={port}",
            "--authentication-skip-lookup",
            "--authorization-always-allow-paths=/metrics",
        ]
        with Program(command, self.folder / "kube-scheduler.log") as program:
            yield program, Endpoint(port, self.folder / "kube-scheduler.crt")


@contextlib.contextmanager
def control_plane() -> Iterator[ControlPlane]:
    """Starts etcd and kube-apiserver on free ports, and removes all trace of them afterwards."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="control-plane-")))
        etcd_port, peer_port, api_port = free_ports(3)
        etcd = stack.enter_context(_etcd(folder, etcd_port, peer_port))
        # Never point the API server at a port that another program took first.
        etcd.wait_until(lambda: "ready to serve client requests" in etcd.log.read_text())
        api = Endpoint(api_port, folder / "apiserver.crt", secrets.token_hex(16))
        server = stack.enter_context(_api_server(folder, etcd_port, api))
        server.wait_until(lambda: api.text("/readyz") and api.text("/api/v1/namespaces/default"))
        yield ControlPlane(folder, api, [etcd, server])


def _etcd(folder: Path, port: int, peer_port: int) -> Program:
    url, peer_url = f"http://{HOST}:{port}", f"http://{HOST}:{peer_port}"
    command = [
        "etcd",
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={url}",
        f"--advertise-client-urls={url}",
        f"--listen-peer-urls={peer_url}",
        f"--initial-advertise-peer-urls={peer_url}",
        f"--initial-cluster=default={peer_url}",
    ]
    return Program(command, folder / "etcd.log")


def _api_server(folder: Path, etcd_port: int, api: Endpoint) -> Program:
    tokens, key = folder / "tokens.csv", folder / "service-account.key"
    tokens.write_text(f"{api.token},admin,admin,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    command = [
        "kube-apiserver",
        f"--etcd-servers=http://{HOST}:{etcd_port}",
        f"--bind-address={HOST}",
        f"--advertise-address={HOST}",
        f"--secure-port={api.port}",
        "--endpoint-reconciler-type=none",
        f"--cert-dir={folder}",
        f"--token-auth-file={tokens}",
        "--authorization-mode=RBAC",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        f"--service-account-issuer=https://{HOST}:{api.port}",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--delete-collection-workers=8",
        "--runtime-config=resource.k8s.io/v1beta1=true",
        "--feature-gates=DRAPartitionableDevices=true,DRAConsumableCapacity=true,"
        "DRADeviceTaints=true",
        # Both wait for controllers that may not be running.
        "--disable-admission-plugins=TaintNodesByCondition,ServiceAccount",
    ]
    return Program(command, folder / "kube-apiserver.log")
