"""Sums a state up for metrics."""

from collections import Counter

from schedsvc.engine.pacing import drive
from schedsvc.model.base import DEFAULT, Steps
from schedsvc.model.cards import card_supply
from schedsvc.placement.quota import shown_use
from schedsvc.placement.supply import device_supply
from schedsvc.state.cluster import Cluster
from schedsvc.state.node_state import NodeState


class ProcessUsage:
    """Amounts are in the units of queues: a resource's own, or thousandths of a device."""

    def __init__(self) -> None:
        self.capacity: Counter[str] = Counter()
        self.used: Counter[str] = Counter()
        self.nodes: Counter[str] = Counter(registered=0)
        self.pending_tasks: Counter[str] = Counter({DEFAULT: 0})
        self.pending_workloads: Counter[str] = Counter()
        self.queue_used: dict[tuple[str, str], int] = {}
        self.queue_quota: dict[tuple[str, str], int] = {}

    def add(self, cluster: Cluster) -> Steps[None]:
        for state in cluster.nodes.values():
            self._add_node(state)
            yield
        for name, queue in cluster.queues.items():
            self.pending_tasks[name] += 0
            for resource, amount in queue.quota:
                self.queue_quota[name, resource] = amount
                self.queue_used[name, resource] = 0
            yield
        supply = device_supply(cluster)
        for name in cluster.queue_use:
            used = shown_use(cluster, name, supply)
            self.queue_used |= {(name, key): amount for key, amount in used.items()}
            yield
        for name, workload in cluster.workloads.items():
            if pending := cluster.pending_by_workload.get(name):
                self.pending_tasks[workload.terms.queue] += len(pending)
                self.pending_workloads[workload.reason.code if workload.reason else "untried"] += 1
            yield

    def _add_node(self, state: NodeState) -> None:
        node = state.node
        self.nodes["registered"] += 1
        self.nodes["cordoned"] += bool(node.cordoned)
        self.nodes["draining"] += node.draining
        self.nodes["unreachable"] += node.unreachable
        self.nodes["overcommitted"] += bool(state.overcommitted())
        devices = [(each.driver, card_supply(each).total()) for each in node.device_lists]
        for name, amount in (*node.resources, *devices):
            self.capacity[name] += amount
            self.used[name] += 0
        for name, amount in state.now.resources.items():
            self.used[name] += amount
        for (driver, _), use in state.now.devices.items():
            self.used[driver] += use.quota_milli


async def measure_usage(cluster: Cluster) -> ProcessUsage:
    """Lets other calls run meanwhile, so the cluster must not change."""
    usage = ProcessUsage()
    await drive(usage.add(cluster))
    return usage
