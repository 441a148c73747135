"""Made format1.sqlite, a store with every kind of record, and format1.json, what it must show.

Both stand for the stores that users have. Once a release is out, never make them again: a change
that stops them from opening needs a migration. Run as `python -m tests.store.format1`.
"""

import asyncio
import json
import tempfile
from pathlib import Path

from google.protobuf.json_format import MessageToDict

from schedsvc.core.clock import SteppedClock
from schedsvc.state.cluster import LEDGERS
from schedsvc.store.backup import back_up
from schedsvc.v1.cluster_service_pb2 import Namespace, Note
from schedsvc.v1.device_pb2 import Claim, DeviceClass
from schedsvc_client import GPU, group, job, job_group, node, place, queue, report, task, workload
from tests.support.loop import wait_until
from tests.support.server import RunningServer

STORE = Path(__file__).with_suffix(".sqlite")
EXPECTED = Path(__file__).with_suffix(".json")
# Time stands still, so nothing lapses while the store is looked at.
OPTIONS = {"clock": SteppedClock(1_800_000_000_000), "hold_after_seconds": 0}
_KINDS = ("nodes", "allocations", "claims", "device_classes", "queues", "workloads", "jobs")


def as_dict(message):
    return MessageToDict(message, always_print_fields_with_no_presence=True)


def describe(server):
    """All that callers can list, and how many records of each kind there are."""
    client = server.client()
    lists = {kind: list(map(as_dict, getattr(client, f"list_{kind}")())) for kind in _KINDS}
    counts = {kind.__name__: len(server.engine.durable.ledger(kind)) for kind in LEDGERS}
    return lists | {"counts": counts}


def repeatable_call(client):
    return client.schedule(task("repeated", cpu=1), request_id="repeated")


def _put_fleet(client):
    tainted = [{"key": "pool", "value": "gpu", "effect": "TAINT_EFFECT_PREFER_NO_SCHEDULE"}]
    nodes = [
        node(name, cpu=64, memory="256Gi", gpus=8, gpu_model="A100", gpu_memory="80Gi", **more)
        for name, more in {
            "a": {"labels": {"zone": "east", "rack": "1"}, "uid": "1"},
            "b": {"labels": {"zone": "west", "rack": "2"}, "taints": tainted},
            "c": {"cordoned": True, "heartbeat_timeout_ms": 3_600_000},
        }.items()
    ]
    devices = nodes[0].device_lists[0].devices
    devices[0].numa_node, devices[0].share_slots, devices[7].unhealthy = 0, 4, True
    devices[0].link_scores["gpu-1"] = 100
    devices[0].attributes["firmware"].version_value = "1.2.3"
    devices[0].attributes["generation"].int_value = 3
    devices[0].capacities["lanes"] = 16
    client.register_nodes([*nodes, node("small", cpu=4), *(node(f"gone-{n}") for n in range(3))])
    client.remove_nodes([f"gone-{n}" for n in range(3)])
    client.put_namespaces(Namespace(name="ml", labels={"team": "ml"}))
    client.put_notes(Note(name="cursor", value=b"\x00\x01"))
    client.put_device_classes(DeviceClass(name="gpu", selectors=[f'device.driver == "{GPU}"']))
    client.put_claims(Claim(name="shared", requests=[{"name": "one", "device_class": "gpu"}]))
    client.put_queues([queue("lab"), queue("ml", parent="lab", quota={GPU: 4}, limit={"cpu": 99})])


def _put_work(client):
    zone = {"topology_key": "zone", "selector": {"labels": {"app": "web"}}}
    in_zones = {"labels": [{"key": "zone", "operator": "OPERATOR_IN", "values": ["east", "west"]}]}
    constrained = task(
        "constrained",
        cpu="500m",
        namespace="ml",
        labels={"app": "web"},
        node_affinity=[in_zones],
        preferred_node_affinity=[{"weight": 5, "term": in_zones}],
        tolerations=[{"key": "pool", "any_value": True}],
        host_ports=[{"port": 80}],
        anti_affinity=[zone],
        preferred_affinity=[{"weight": 1, "term": zone}],
        spread=[zone | {"max_skew": 1}],
    )
    gang = workload(
        "gang", [task(f"g{n}", gpus=1) for n in range(2)], queue="ml", required_level="rack"
    )
    shares = [task(f"share-{n}", cpu=1, gpus=0.1) for n in range(30)]
    reply = client.schedule([constrained, task("claimant", claims=["shared"]), gang, *shares])
    assert not reply.unplaced
    client.report_allocations(
        [report(reply.placements[0], "running"), report(reply.placements[1], "stopping")]
    )
    client.submit_plan(group(place(task("reserved", cpu=1), "a"), reserve_ms=60_000))
    client.submit_plan(place(task("blocker", cpu=2), "small", non_preemptible=True))
    client.enqueue(workload("starved", task("starved", cpu=4, node_name="small")))


def _put_job(client):
    def web(cpu):
        update = {"canaries": 1, "progress_deadline_ms": 600_000}
        each = task(cpu=cpu, node_name="a")
        return job("web", job_group("front", 3, each, update=update, payload={"image": "web"}))

    def replicas(count):
        found = [each for each in client.list_allocations() if each.task.name.startswith("web.")]
        return len(found) == count and found

    client.put_job(web(1))
    first = wait_until(lambda: replicas(3))
    client.report_allocations([report(each, "running", healthy=True) for each in first])
    client.put_job(web(2))
    wait_until(lambda: replicas(4))
    client.report_allocations(report(first[0], "failed"))


def make(folder):
    url = f"sqlite:///{folder}/state.db"
    server = RunningServer(listen="127.0.0.1:0", store=url, max_tombstones=2, **OPTIONS).start()
    try:
        client = server.client(generation=7)
        _put_fleet(client)
        # What came before ends up in the snapshot, and what comes after in the log.
        server.restart(snapshot_min_log_bytes=1)
        _put_work(client)
        server.restart(snapshot_min_log_bytes=2**29)
        _put_job(client)
        reply = repeatable_call(server.client())
        wait_until(lambda: all(describe(server)["counts"].values()), "every kind of record")
        server.restart()
        expected = describe(server) | {"repeated": as_dict(reply)}
        asyncio.run(back_up(url, "default", STORE, overwrite=True))
    finally:
        server.close()
    EXPECTED.write_text(json.dumps(expected, sort_keys=True, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make(scratch)
