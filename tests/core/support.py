"""Short forms that the core's tests share."""

import textwrap

from schedsvc.v1 import allocation_pb2
from schedsvc_client import report

WAITING = allocation_pb2.ALLOCATION_STATE_WAITING
RESERVED = allocation_pb2.ALLOCATION_STATE_RESERVED
ASSIGNED = allocation_pb2.ALLOCATION_STATE_ASSIGNED
RUNNING = allocation_pb2.ALLOCATION_STATE_RUNNING
STOPPING = allocation_pb2.ALLOCATION_STATE_STOPPING


def run(client, work):
    """Schedules one task or workload, reports it running, and returns its first placement."""
    reply = client.schedule(work)
    assert not reply.unplaced, reply.unplaced[0].reason.message
    client.report_allocations([report(each, "running") for each in reply.placements])
    return reply.placements[0]


def feasible(client, task, **options):
    with client.cycle(task, **options) as cycle:
        return list(cycle.filter().feasible)


def codes(reply):
    """Why each group of a plan was rejected."""
    return [each.rejection.code for each in reply.rejected]


def states(client):
    return {each.task.name: each.state for each in client.list_allocations()}


def install(folder, monkeypatch, module, source, entry_points):
    """Installs a module for this test, with entry points given as {group: {name: attribute}}."""
    (folder / f"{module}.py").write_text(textwrap.dedent(source))
    metadata = folder / f"{module}-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
    lines = []
    for group, entries in entry_points.items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(folder)
