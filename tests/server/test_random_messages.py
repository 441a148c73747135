"""Seeded random and malformed messages, to every RPC that the contract has.

FUZZ_SEEDS=100 makes it a long run.
"""

import asyncio
import importlib
import os
import pkgutil
from collections import Counter
from contextlib import suppress
from random import Random

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

import schedsvc.v1
from schedsvc.core.clock import SteppedClock
from schedsvc.model.node import Node
from schedsvc.server.methods import is_read
from schedsvc_client import PermissionDeniedError, node
from tests.server.messages import NODES, Generator

SEEDS = int(os.environ.get("FUZZ_SEEDS", "2"))
CALLS = 1000
REFUSALS = {
    StatusCode.INVALID_ARGUMENT,
    StatusCode.NOT_FOUND,
    StatusCode.FAILED_PRECONDITION,
    StatusCode.PERMISSION_DENIED,
    StatusCode.OUT_OF_RANGE,
}
# How often a call is drawn, against 2 for the others. Those that destroy state are rare.
WEIGHTS = {"Schedule": 8, "SubmitPlan": 8, "ReportAllocations": 8, "RegisterNodes": 6}
WEIGHTS |= {
    "Sync": 4,
    "PutClaims": 4,
    "Enqueue": 6,
    "PutJob": 6,
    "Simulate": 4,
    "PreFilter": 4,
    "Filter": 4,
}
WEIGHTS |= {"RemoveNodes": 1, "CordonNodes": 1, "DrainNodes": 1}


def every_rpc():
    names = [each.name for each in pkgutil.iter_modules(schedsvc.v1.__path__)]
    modules = [importlib.import_module(f"schedsvc.v1.{n}") for n in names if n.endswith("_pb2")]
    return [
        rpc
        for module in (*modules, health_pb2, reflection_pb2)
        for service in module.DESCRIPTOR.services_by_name.values()
        for rpc in service.methods
        if rpc.full_name != "grpc.health.v1.Health.List"  # Optional, and not served.
    ]


def call(channel, rpc, messages):
    """The status, and the replies. Of a stream that has no end, only the first is read."""
    path = f"/{rpc.containing_service.full_name}/{rpc.name}"
    parse = GetMessageClass(rpc.output_type).FromString
    shape = "_".join(
        "stream" if s else "unary" for s in (rpc.client_streaming, rpc.server_streaming)
    )
    invoke = getattr(channel, shape)(path, response_deserializer=parse)
    try:
        result = invoke(iter(messages) if rpc.client_streaming else messages[0], timeout=60)
        if shape == "unary_stream":
            first = next(result)
            result.cancel()
            return StatusCode.OK, [first]
        return StatusCode.OK, list(result) if rpc.server_streaming else [result]
    except grpc.RpcError as error:
        return error.code(), error.details()


def requests_for(generator, rpc):
    random = generator.random
    generator.wildness = random.choice([0, 0, 0, 0.01, 0.03, 0.2])
    generator.richness = random.choice([0.02, 0.1, 0.1, 0.25])
    count = random.choice([0, 1, 1, 1, 2, 2, 3]) if rpc.client_streaming else 1
    requests = [generator.request(rpc.input_type) for _ in range(count)]
    if rpc.name == "Sync" and requests and random.random() < 0.9:
        for request in requests:
            request.complete = request is requests[-1]
            if request is not requests[0]:
                for name in ("header", "nodes", "claims", "device_classes", "namespaces"):
                    request.ClearField(name)
        requests[0].header.SetInParent()
    return requests


def mend_fleet(client):
    """Random writes soon close every node, and nothing would be placed any more."""
    for name, zone in zip(NODES, "aabb", strict=True):
        sizes = {
            "cpu": "16m",
            "memory": 16,
            "resources": {"widgets": 8},
            "gpus": 3,
            "gpu_memory": 8,
        }
        labels = {"zone": zone, "rack": "1", "app": "a"}
        with suppress(PermissionDeniedError):
            client.register_nodes(node(name, **sizes, gpu_model="a", labels=labels, cordoned=False))
            client.drain_nodes(name, undo=True)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_message_breaks_the_server_and_no_refusal_changes_the_state(start_server, log, seed):
    # The clock stands still, so that only the calls can change the state.
    server = start_server(clock=SteppedClock())
    generator, rpcs = Generator(Random(seed)), every_rpc()
    random, accepted, client = generator.random, Counter(), server.client()
    drawn = rpcs + random.choices(rpcs, [WEIGHTS.get(rpc.name, 2) for rpc in rpcs], k=CALLS)
    with grpc.insecure_channel(server.address) as channel:
        for step, rpc in enumerate(drawn):
            if step % 60 == 0:
                server.audit()
                mend_fleet(client)
            requests = requests_for(generator, rpc)
            messages = [request.SerializeToString(deterministic=True) for request in requests]
            if messages and random.random() < 0.15:
                messages[-1] = generator.damage(messages[-1])
            before = server.call(settled_state, server.engine)
            code, answer = call(channel, rpc, messages)
            story = (step, rpc.name, answer, requests, messages)
            if code == StatusCode.OK:
                accepted[rpc.name] += 1
                for reply in answer:
                    generator.learn(reply)
                    accepted["placements"] += len(getattr(reply, "placements", ()))
            else:
                assert code in REFUSALS, (log.lines("call failed"), story)
            if code != StatusCode.OK or is_read(rpc.name):
                assert not (changes := changes_since(before, server)), (changes, story)

    # A fault in background work reaches no caller.
    assert not [line for line in log.getvalue().splitlines() if '"level": "error"' in line]
    # If the generator stopped getting past validation, the checks above would show little.
    assert sum(rpc.name in accepted for rpc in rpcs) >= 0.7 * len(rpcs)
    assert accepted["placements"] >= 5
    before = server.call(settled_state, server.engine)
    server.restart()
    recovered = server.call(settled_state, server.engine)
    assert recovered.pop("revision") >= before["revision"]
    # Pending work is tried again after a start, so some records may be newer.
    for key, record in recovered.items():
        assert record == before.get(key) or record.revision > before["revision"]
    assert {key for key in before if key[0] is Node} <= recovered.keys()


def changes_since(before, server):
    after = server.call(settled_state, server.engine)
    pairs = [(before.get(key), after.get(key)) for key in before.keys() | after.keys()]
    return [(old, new) for old, new in pairs if old != new]


async def settled_state(engine):
    """The revision and every record, once the background work that is due has been done."""
    while not engine.writer.idle:
        await asyncio.sleep(0.001)
    records = {(type(record), record.key): record for record in engine.durable.records()}
    return records | {"revision": engine.durable.revision}
