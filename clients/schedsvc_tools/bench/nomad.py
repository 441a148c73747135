"""A Nomad server's durable placements a second, on the benchmark's fleet and tasks.

Only a server runs, on loopback, with its Raft log on disk. The nodes are registered over its RPC
port, and run nothing. A batch of tasks is one batch job, with a group for each shape.
"""

import contextlib
import http.client
import json
import shutil
import socket
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from schedsvc.v1.node_pb2 import Node
from schedsvc.v1.task_pb2 import Task
from schedsvc_tools.bench.rates import BATCH, IN_FLIGHT
from schedsvc_tools.bench.suite import CannotRunError
from schedsvc_tools.control_plane import HOST, Program, free_ports
from schedsvc_tools.errors import ToolError
from schedsvc_tools.loadtest.workload import Load

_TIMEOUT_SECONDS = 300
_LINKS = 16
_MIB = 2**20
# Left alone, it would look for Consul and for a newer version of itself.
_CONFIG = """
data_dir = "{folder}/data"
bind_addr = "{host}"
log_level = "ERROR"
disable_update_check = true
ports {{
  http = {http}
  rpc = {rpc}
  serf = {serf}
}}
advertise {{
  http = "{host}"
  rpc = "{host}"
  serf = "{host}"
}}
consul {{
  address = "unix://{folder}/no-consul.sock"
  auto_advertise = false
  server_auto_join = false
  client_auto_join = false
}}
server {{
  enabled = true
  bootstrap_expect = 1
  heartbeat_grace = "2h"
}}
"""


def placements_per_second(load: Load, count: int) -> float:
    """From the first job's submission until every task has an allocation."""
    if shutil.which("nomad") is None:
        raise CannotRunError("not on PATH: nomad")
    tasks = load.tasks(count)
    jobs = [_job(f"job-{at}", tasks[at : at + BATCH]) for at in range(0, count, BATCH)]
    with _running() as server:
        server.register(load.fleet())
        started = time.perf_counter()
        with ThreadPoolExecutor(IN_FLIGHT) as pool:
            list(pool.map(lambda job: server.call("jobs", job), jobs))
        server.program.wait_until(lambda: server.placed() >= count, _TIMEOUT_SECONDS, 0.1)
        return count / (time.perf_counter() - started)


class _Server:
    def __init__(self, program: Program, http_port: int, rpc_port: int) -> None:
        self.program, self._http_port, self._rpc_port = program, http_port, rpc_port

    def call(self, path: str, body: object = None) -> Any:
        """GET, or POST if there is a body."""
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection = http.client.HTTPConnection(HOST, self._http_port, timeout=_TIMEOUT_SECONDS)
        with contextlib.closing(connection):
            connection.request(method, f"/v1/{path}", data)
            reply = connection.getresponse()
            if reply.status != http.client.OK:
                raise ToolError(f"Nomad refused {path}: {reply.read(1000)!r}")
            return json.load(reply)

    def is_ready(self) -> bool:
        """A node can register once the new leader has made its signing key."""
        return bool(self.call("status/leader") and self.call("operator/keyring/keys"))

    def placed(self) -> int:
        summaries = (job["JobSummary"]["Summary"] for job in self.call("jobs"))
        return sum(group["Starting"] for summary in summaries for group in summary.values())

    def register(self, nodes: Sequence[Node]) -> None:
        version = self.call("agent/self")["config"]["Version"]["Version"]
        records = [_node(node, version) for node in nodes]
        with ThreadPoolExecutor(_LINKS) as pool:
            list(pool.map(self._register, (records[first::_LINKS] for first in range(_LINKS))))

    def _register(self, records: Sequence[object]) -> None:
        """Its RPC is a protocol byte, and then pairs of a MessagePack header and body."""
        encode = msgspec.msgpack.encode
        with socket.create_connection((HOST, self._rpc_port), _TIMEOUT_SECONDS) as link:
            link.sendall(b"\x01")
            for number, record in enumerate(records):
                header = {"ServiceMethod": "Node.Register", "Seq": number}
                link.sendall(encode(header) + encode({"Node": record, "Region": "global"}))
                if error := _reply_header(link).get("Error"):
                    raise ToolError(f"Nomad refused a node: {error}")


@contextlib.contextmanager
def _running() -> Iterator[_Server]:
    http_port, rpc_port, serf_port = free_ports(3)
    with tempfile.TemporaryDirectory(prefix="nomad-") as folder:
        config = Path(folder, "nomad.hcl")
        config.write_text(
            _CONFIG.format(folder=folder, host=HOST, http=http_port, rpc=rpc_port, serf=serf_port)
        )
        with Program(["nomad", "agent", f"-config={config}"], Path(folder, "nomad.log")) as program:
            # Never call a port that another program took first.
            program.wait_until(lambda: "Nomad agent started" in program.log.read_text())
            server = _Server(program, http_port, rpc_port)
            program.wait_until(server.is_ready)
            yield server


def _reply_header(link: socket.socket) -> Any:
    """Reads a whole reply. Nothing gives its length, so it is whole once it decodes."""
    received = b"\x92"  # Makes the header and the body one array of two.
    while part := link.recv(2**16):
        received += part
        with contextlib.suppress(msgspec.DecodeError):
            header, _ = msgspec.msgpack.decode(received, type=tuple[msgspec.Raw, msgspec.Raw])
            return msgspec.msgpack.decode(header)
    raise ToolError("Nomad closed the connection")


def _node(node: Node, version: str) -> dict[str, Any]:
    """A thousandth of a core counts as a megahertz."""
    cpu, cores = node.resources["cpu"], node.resources["cpu"] // 1000
    return {
        "ID": str(uuid.uuid4()),
        "SecretID": str(uuid.uuid4()),
        "Name": node.name,
        "Datacenter": "dc1",
        "NodePool": "default",
        "Status": "ready",
        "SchedulingEligibility": "eligible",
        "Attributes": {"kernel.name": "linux", "nomad.version": version},
        "Drivers": {"exec": {"Detected": True, "Healthy": True}},
        "NodeResources": {
            "Cpu": {
                "CpuShares": cpu,
                "TotalCpuCores": cores,
                "ReservableCpuCores": [*range(cores)],
            },
            "Memory": {"MemoryMB": node.resources["memory"] // _MIB},
            "Disk": {"DiskMB": 10_000_000},
            "Networks": [{"Mode": "host", "Device": "lo", "IP": HOST, "CIDR": f"{HOST}/32"}],
        },
        "ReservedResources": {},
    }


def _job(name: str, tasks: Sequence[Task]) -> dict[str, Any]:
    shapes = Counter((each.spec.resources["cpu"], each.spec.resources["memory"]) for each in tasks)
    groups = [_group(*shape, count) for shape, count in sorted(shapes.items())]
    return {"Job": {"ID": name, "Type": "batch", "Datacenters": ["dc1"], "TaskGroups": groups}}


def _group(cpu: int, memory: int, count: int) -> dict[str, Any]:
    resources = {"CPU": cpu, "MemoryMB": memory // _MIB}
    task = {"Name": "main", "Driver": "exec", "Config": {"command": "true"}, "Resources": resources}
    return {
        "Name": f"shape-{cpu}-{memory}",
        "Count": count,
        "EphemeralDisk": {"SizeMB": 200},
        "Tasks": [task],
    }
