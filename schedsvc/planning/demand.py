"""What the cluster has to share out, and what waiting tasks ask of it, in the units of quotas."""

from collections import Counter
from collections.abc import Collection, Iterable
from functools import partial

import numpy as np
from msgspec.structs import replace

from schedsvc.model import limits
from schedsvc.model.base import Steps
from schedsvc.model.device import WHOLE, peak_use
from schedsvc.model.rejection import Rejection
from schedsvc.model.task import Shape
from schedsvc.placement.plugins.availability import closure
from schedsvc.placement.rules import Rules
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import NodeTable, View

_BUILT_IN = Rules(default_policy="binpack")
_MAX_REMEMBERED = 200_000

_Price = tuple[dict[str, int], dict[str, Counter[str]]]
"""What each task of a shape pays, and what each of its unallocated claims costs."""


def capacity(cluster: Cluster, name: str) -> int:
    """A node that takes no new work offers only what is in use there."""
    return sum(cluster.table().column(("shared out", name), partial(_offered, name)).tolist())


def _offered(name: str, node: NodeState) -> int:
    load = node.later
    used = load.resources.get(name, 0)
    present = node.capacity.get(name, 0)
    for each in node.node.device_lists:
        if each.driver == name:
            present += WHOLE * sum(not device.unhealthy for device in each.devices)
            used += sum(use.quota_milli for key, use in load.devices.items() if key[0] == name)
    return min(used if closure(node) else max(present, used), limits.MAX_QUANTITY)


class _Prices(View):
    """Remembers prices until a node changes."""

    static = True

    def build(self, table: NodeTable) -> None:
        self.values = np.zeros(0)
        self.known: dict[object, _Price] = {}

    def update(self, table: NodeTable, rows: Collection[int]) -> None:
        self.known = {}


def demand_of(cluster: Cluster, shapes: Iterable[tuple[Shape, int]]) -> Steps[Counter[str]]:
    """What so many tasks of each shape would be charged. One that fits no node asks for nothing."""
    total: Counter[str] = Counter()
    claims: dict[str, Counter[str]] = {}
    for shape, count in shapes:
        each, shared = _price(cluster, shape)
        for name, amount in each.items():
            total[name] += amount * count
        claims |= shared
        yield
    for amounts in claims.values():
        total.update(amounts)
    return total


def _price(cluster: Cluster, shape: Shape) -> _Price:
    known = cluster.table().view("prices", _Prices).known
    claims = tuple(map(cluster.claims.get, shape.claim_keys)) if shape.claims else ()
    price = known.get((shape, claims))
    if price is None:
        if len(known) > _MAX_REMEMBERED:
            known.clear()
        bare = replace(shape, labels=())
        price = known.get((bare, claims)) or _work_out(cluster, bare)
        known[shape, claims] = known[bare, claims] = price
    return price


def _work_out(cluster: Cluster, shape: Shape) -> _Price:
    """A share of a device costs what it would on the node that suits the task best."""
    compiled = _BUILT_IN.compiled(shape, Horizon.EMPTY)
    node = compiled.best(cluster)
    grants = compiled.fit(cluster, node) if node else None
    if grants is None or isinstance(grants, Rejection):
        return {}, {}
    costs: dict[str, Counter[str]] = {"": Counter(dict(shape.resources))}
    for name, key in zip(shape.claims, shape.claim_keys, strict=True):
        if key not in cluster.claim_users:
            costs[name] = Counter()
    for claim, cost in costs.items():
        for (driver, _), use in peak_use([each for each in grants if each.claim == claim]).items():
            cost[driver] += use.quota_milli
    own = dict(costs.pop(""))
    return own, {f"{shape.namespace}/{name}": cost for name, cost in costs.items()}
