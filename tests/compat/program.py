"""A manager written against release 0.1. Run as `program.py ADDRESS [leave_work] [finish_work]`."""

import asyncio
import sys
import time

import schedsvc_client as sc
from schedsvc.v1 import allocation_pb2, job_pb2
from schedsvc.v1.cluster_service_pb2 import KIND_NODE, Namespace, Note
from schedsvc.v1.common_pb2 import NamespacedName
from schedsvc.v1.device_pb2 import Claim, DeviceClass, DeviceList
from schedsvc.v1.node_service_pb2 import DeviceUpdate
from schedsvc_client import GPU, job, job_group, node, place, queue, report, task, workload

ASSIGNED = allocation_pb2.ALLOCATION_STATE_ASSIGNED
WAITING = allocation_pb2.ALLOCATION_STATE_WAITING


def eventually(look):
    deadline = time.monotonic() + 60
    while not (found := look()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found


def named(client, prefix):
    return [each for each in client.list_allocations() if each.task.name.startswith(prefix)]


def refusal(call, *arguments):
    try:
        call(*arguments)
    except sc.SchedsvcError as error:
        return error
    raise AssertionError("it was not refused")


def use_nodes(client):
    with client.watch(kinds=[KIND_NODE], timeout=60) as watch:
        client.register_nodes(node("spare", cpu=1, gpus=1))
        assert next(watch.events()).node.node.name == "spare"
    client.cordon_nodes("spare")
    client.drain_nodes("spare")
    client.update_devices(DeviceUpdate(node="spare", device_list=DeviceList(driver=GPU)))
    spare = client.get_node("spare")
    assert (spare.node.cordoned, spare.draining, spare.node.device_lists) == (True, True, [])
    assert client.heartbeat(["spare", "nowhere"]).unknown_nodes == ["nowhere"]
    client.remove_nodes("spare")
    assert isinstance(refusal(client.get_node, "spare"), sc.NotFoundError)
    assert refusal(client.register_nodes, node("")).field == "nodes[0].name"


def use_definitions(client):
    client.put_namespaces([Namespace(name=name, labels={"team": name}) for name in ("ml", "gone")])
    client.put_notes([Note(name=name, value=b"\x00") for name in ("cursor", "gone")])
    client.put_device_classes([DeviceClass(name=name) for name in ("any", "gone")])
    one = [{"name": "one", "device_class": "any"}]
    client.put_claims([Claim(name=name, requests=one) for name in ("shared", "gone")])
    client.put_queues([queue("ml", quota={GPU: 4}), queue("gone")])
    client.remove_namespaces("gone")
    client.remove_notes("gone")
    client.remove_device_classes("gone")
    client.remove_claims(NamespacedName(name="gone"))
    client.remove_queues("gone")
    left = (*client.list_notes(), *client.list_device_classes(), *client.list_claims())
    assert [each.name for each in left] == ["cursor", "any", "shared"]
    assert [each.queue.name for each in client.list_queues()] == ["ml"]


def use_own_loop(client):
    half = task("half", cpu=1, gpus=0.5)
    with client.cycle(half) as cycle:
        assert cycle.filter().feasible == ["gpu"]
        assert [bool(each.feasible) for each in cycle.stream_filter(["gpu", "cpu"])] == [1, 0]
        best = cycle.best()
    [placed] = client.submit_plan(place(half, best.node, devices=best.devices)).placements
    [again] = client.submit_plan(place(half, "gpu")).rejected
    assert again.rejection.code == "name_taken"
    client.report_allocations(report(placed, "running"))
    running = client.get_allocation(placed.allocation_id)
    facts = [report(running, "running", sc.assignment_of(running))]
    synced = client.sync(
        nodes=[each.node for each in client.list_nodes()], allocations=facts, dry_run=True
    )
    assert not synced.unacknowledged
    assert not any(each.added or each.updated for each in synced.differences)


def use_the_queue(client):
    too_large = task("too-large", gpus=9)
    assert client.simulate(too_large).unplaced[0].name == "too-large"
    gang = workload("gang", [task(f"gang-{n}", gpus=2) for n in range(2)], queue="ml")
    client.enqueue([gang, workload("late", task("late", node_name="late")), too_large])
    eventually(lambda: client.get_workload("gang").placed_count == 2)
    client.reprioritize("late", 3)
    client.cancel("default/too-large")
    waiting = client.list_workloads(pending_only=True)
    assert [(each.name, each.terms.priority) for each in waiting] == [("late", 3)]


def web(image):
    app = job_group("app", 2, task(), update={"canaries": 1}, payload={"image": image})
    return job("web", app)


def use_jobs(client):
    def report_healthy(count):
        replicas = eventually(lambda: len(found := named(client, "web.")) == count and found)
        client.report_allocations([report(each, "running", healthy=True) for each in replicas])

    client.put_job(web("one"))
    report_healthy(2)
    eventually(lambda: client.get_job("web").rollout == job_pb2.ROLLOUT_STATE_SUCCEEDED)
    client.put_job(web("two"))
    report_healthy(3)
    assert client.pause_rollout("web").job.rollout == job_pb2.ROLLOUT_STATE_PAUSED
    assert client.resume_rollout("web").job.rollout == job_pb2.ROLLOUT_STATE_RUNNING
    assert [each.version for each in client.get_job_history("web")] == [2, 1]
    for image in ("one", "two"):
        client.put_job(job("idle", job_group("app", 1, task(cpu=99), payload={"image": image})))
    assert client.fail_rollout("idle").job.rollout == job_pb2.ROLLOUT_STATE_FAILED
    assert client.revert_job("idle", version=1).job.version == 3
    client.stop_job("idle", purge=True)
    assert [each.job.name for each in client.list_jobs()] == ["web"]


def preempt(client):
    urgent = workload("urgent", task("urgent", cpu=4, node_name="cpu"), priority=9)
    return client.schedule(urgent, preempt=True, request_id="urgent")


def leave_work(client):
    """Ends amid a preemption and a rollout, with a workload waiting."""
    use_nodes(client)
    client.register_nodes([node("gpu", cpu=8, gpus=8, gpu_model="A100"), node("cpu", cpu=4)])
    use_definitions(client)
    use_own_loop(client)
    use_the_queue(client)
    use_jobs(client)
    reply = client.schedule([task("victim", cpu=4, node_name="cpu"), task("c", claims=["shared"])])
    client.report_allocations([report(each, "running") for each in reply.placements])
    assert [each.name for each in preempt(client).evictions] == ["victim"]


def finish_work(client):
    """Takes each of those to its end."""
    [urgent] = preempt(client).placements  # A retry, which gets the first reply.
    assert client.get_allocation(urgent.allocation_id).state == WAITING
    client.report_allocations(report(named(client, "victim")[0], "exited"))
    eventually(lambda: client.get_allocation(urgent.allocation_id).state == ASSIGNED)
    client.register_nodes(node("late"))
    eventually(lambda: named(client, "late"))
    client.promote_rollout("web")

    def obey():
        for each in named(client, "web."):
            if each.state == allocation_pb2.ALLOCATION_STATE_STOPPING:
                client.report_allocations(report(each, "exited"))
            elif each.state == ASSIGNED:
                client.report_allocations(report(each, "running", healthy=True))
        return [each.task.replica.payload["image"] for each in named(client, "web.")]

    eventually(lambda: obey() == ["two", "two"])
    assert client.audit().drift == []
    assert asyncio.run(count_nodes(client.address)) == 3


async def count_nodes(address):
    async with sc.AsyncClient(address) as client:
        return (await client.get_status()).node_count


if __name__ == "__main__":
    with sc.Client(sys.argv[1]) as manager:
        for phase in sys.argv[2:]:
            globals()[phase](manager)
    print(sc.__file__)
