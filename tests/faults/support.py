"""Servers to break. FAULTS_LONG=1, as `make faults` sets it, runs each fault many more times."""

import os
from contextlib import contextmanager

import grpc

from schedsvc.v1.cluster_service_pb2 import GetStatusRequest
from schedsvc.v1.cluster_service_pb2_grpc import ClusterServiceStub
from schedsvc_client.errors import SchedsvcError, from_rpc_error
from schedsvc_tools.local_server import LocalServer
from tests.faults.load import wait_until

LONG = bool(os.environ.get("FAULTS_LONG"))
# Snapshots follow each other closely, so that faults land inside them.
BUSY_SNAPSHOTS = ["--snapshot-min-log-bytes", "1"]


def times(short, long):
    return long if LONG else short


def answer_of(server):
    """What one attempt at a read gets from this server alone: a reply or an error."""
    with grpc.insecure_channel(server.address) as channel:
        try:
            return ClusterServiceStub(channel).GetStatus(GetStatusRequest(), timeout=30)
        except grpc.RpcError as error:
            return from_rpc_error(error)


def leader_among(servers):
    def serving():
        return [each for each in servers if not isinstance(answer_of(each), SchedsvcError)]

    return wait_until(serving, "a replica serves")[0]


@contextmanager
def replica(store, *flags):
    server = LocalServer([*BUSY_SNAPSHOTS, *flags], store=store).open(wait=False)
    try:
        wait_until(lambda: '"listening"' in server.log(), "the replica listens")
        yield server
    finally:
        server.close()
