"""Small clusters, built from model values."""

from schedsvc.model.allocation import Allocation, Assignment, State
from schedsvc.model.base import finish
from schedsvc.model.device import Device, DeviceList, DeviceRequest, Share
from schedsvc.model.node import Node
from schedsvc.model.task import Shape, Task
from schedsvc.placement import lifecycle
from schedsvc.placement.rules import Rules
from schedsvc.placement.verify import place
from schedsvc.state.audit import audit
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon

GPU = "nvidia.com/gpu"
GIB = 2**30


def gpus(count, **fields):
    return [Device(f"g{index}", **{"memory_bytes": 16 * GIB, **fields}) for index in range(count)]


def node(name, devices, **resources):
    lists = (DeviceList(GPU, tuple(sorted(devices, key=lambda d: d.id))),) if devices else ()
    return Node(name, resources=tuple(sorted(resources.items())), device_lists=lists)


def whole(count=1, name="0", **fields):
    return DeviceRequest(name, GPU, count, **fields)


def share(gib=0, compute=0, count=1, name="0", **fields):
    return DeviceRequest(name, GPU, count, Share(gib * GIB, 0, compute), **fields)


def asking(*requests, **fields):
    return Shape(devices=requests, **fields)


def ids(allocation):
    return [grant.device_id for grant in allocation.devices]


class Fleet:
    def __init__(self, *records):
        self.draft, self.rules = Draft(Cluster(), 0), Rules()
        for record in records:
            self.draft.put(record)

    @property
    def cluster(self):
        return self.draft.cluster

    def place(self, shape, on="n", named=(), state=State.ASSIGNED):
        task = Task(self.draft.next_id(), shape)
        nomination = "p" if state is State.WAITING else ""
        assignment = Assignment(task, on, tuple(named))
        return place(self.draft, self.rules, assignment, "default", nomination)

    def record(self, grants, on="n", state=State.RUNNING):
        name = self.draft.next_id()
        return self.draft.put(Allocation(name, Task(name, Shape()), on, state, tuple(grants)))

    def stop(self, allocation):
        return lifecycle.stop(self.draft, allocation)

    def reject(self, shape, on="n", horizon=Horizon.NOW):
        return self.rules.compiled(shape, horizon).reject(self.cluster, self.cluster.nodes[on])

    def audit(self):
        return finish(audit(self.cluster))
