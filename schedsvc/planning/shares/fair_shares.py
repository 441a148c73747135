"""The shares of one request or pass."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from schedsvc.model import limits
from schedsvc.model.base import Steps
from schedsvc.model.cards import working_supply
from schedsvc.model.quota_key import driver_of, is_model, parts_of
from schedsvc.model.task import Shape
from schedsvc.model.workload import PendingTask, WorkloadSpec
from schedsvc.placement.entitlement import Guarantee, device_keys, guarantee_of
from schedsvc.placement.plugins.availability import closure
from schedsvc.placement.rules import Rules
from schedsvc.placement.supply import device_supply
from schedsvc.planning import demand
from schedsvc.planning.demand import ShapeReach, Shapes
from schedsvc.planning.residents import resident_of
from schedsvc.planning.shares.division import Contest, Division
from schedsvc.planning.shares.pools import ContestedPool, can_use, pool_of
from schedsvc.planning.shares.tree import ROOT, QueueTree
from schedsvc.state.cluster import Cluster
from schedsvc.state.node_state import NodeState

T = TypeVar("T")


class FairShares:
    """Each is worked out when it is first asked for.

    Placing work leaves demand as it is, so they hold to its end. Nodes and queues must not change.
    """

    def __init__(self, rules: Rules, asked: Sequence[WorkloadSpec] = ()) -> None:
        """`asked` is work that wants room and is not enqueued."""
        self.rules, self.asked = rules, asked
        self._tree: QueueTree | None = None
        self._lasting: dict[Hashable, Any] = {}
        self._reaches: dict[Shape, ShapeReach] = {}
        self._pools: dict[Hashable, ContestedPool] = {}
        self._on_all: dict[frozenset[Shape], Contest] = {}
        self._divisions: dict[ContestedPool, Division] = {}
        self._state: object = None
        self._findings: dict[Hashable, Any] = {}

    def tree(self, cluster: Cluster) -> QueueTree:
        self._tree = self._tree or QueueTree(cluster)
        return self._tree

    def weakest_guarantee(self, cluster: Cluster, side: str) -> Guarantee:
        """Against a side that reserved every device that any quota names."""
        keys = (key for queue in cluster.queues.values() for key, _ in queue.quota)
        reserved = self.throughout("device keys", lambda: device_keys(cluster, set(keys)))
        return guarantee_of(cluster, side, ROOT)._replace(reserved_devices=reserved)

    def throughout(self, key: Hashable, compute: Callable[[], T]) -> T:
        """What many attempts would each work out, and that placing and evicting do not change."""
        if key not in self._lasting:
            self._lasting[key] = compute()
        found: T = self._lasting[key]
        return found

    def once(self, cluster: Cluster, key: Hashable, compute: Callable[[], T]) -> T:
        """What many attempts would each work out about the same allocations."""
        if self._state is not cluster.allocations:
            self._state, self._findings = cluster.allocations, {}
        if key not in self._findings:
            self._findings[key] = compute()
        found: T = self._findings[key]
        return found

    def contest(
        self, cluster: Cluster, shapes: Shapes, names: Iterable[str] | None = None
    ) -> Steps[Contest]:
        """For these tasks: on what they lack, unless the resources and drivers are named."""
        if names is None:
            names = yield from demand.lacking_names(cluster, self.rules, shapes)
        divisions = []
        for name in sorted(names):
            key = name, tuple([shape for shape, _ in shapes])
            if key not in self._pools or any(shape.claims for shape, _ in shapes):
                self._pools[key] = yield from pool_of(cluster, self.rules, key[1], name)
            pool = self._pools[key]
            if pool not in self._divisions:
                division = Division(self.tree(cluster), name, pool)
                waiting = yield from self._waiting_in(cluster, pool)
                yield from division.work_out(cluster, pool.supply(cluster), waiting)
                self._divisions[pool] = division
            divisions.append(self._divisions[pool])
        return Contest(divisions)

    def contest_on_all(self, cluster: Cluster, shapes: frozenset[Shape]) -> Steps[Contest]:
        """On all that such tasks use and that is scarce, or else on all that they use."""
        if shapes not in self._on_all:
            prices = (demand.reach_of(cluster, self.rules, shape).price for shape in shapes)
            names = {name for price in prices for name in price.names()}
            [every] = yield from self.contest(cluster, [(shape, 1) for shape in shapes], names)
            self._on_all[shapes] = Contest([each for each in every if each.is_scarce] or every)
        return self._on_all[shapes]

    def of_fleet(self, cluster: Cluster) -> Steps[list[Division]]:
        """Among all nodes: of every resource and driver that is used or wanted, and of each such
        device model that a queue's keys name."""
        waiting, supply = (yield from self._waiting(cluster, None)), device_supply(cluster)
        names = {name for use in cluster.queue_use.values() for name in use.used}
        names = names.union(*waiting.values())
        keys = {key for queue in cluster.queues.values() for key in queue.amount_keys}
        named = {part for key in keys for part in parts_of(key)}
        divisions = []
        for name in sorted(names):
            if not is_model(name, supply):
                models = [each for each in supply if each != name and driver_of(each) == name]
                parts = dict.fromkeys(models, 0) | {(models or [name])[0]: _capacity(cluster, name)}
            elif name in named:
                used = sum(self.tree(cluster).own_use(cluster, name).values())
                parts = {name: max(supply[name], used)}
            else:
                continue
            divisions.append(division := Division(self.tree(cluster), name))
            yield from division.work_out(cluster, parts, {q: n[name] for q, n in waiting.items()})
        return divisions

    def _waiting_in(self, cluster: Cluster, pool: ContestedPool) -> Steps[Counter[str]]:
        """By queue. Victims on their way out still count: they will most likely be back."""
        waiting = yield from self._waiting(cluster, pool)
        amounts = Counter({queue: each[pool.name] for queue, each in waiting.items()})
        for victim in cluster.stopping.values():
            task = victim.task
            is_back = (
                cluster.holders(task.key, task.canary)
                or PendingTask.key_of(task) in cluster.pending
            )
            if victim.evicted and not (is_back or victim.overdue):
                amounts[victim.terms.queue] += pool.held_by(resident_of(cluster, victim))
            yield
        return amounts

    def _waiting(
        self, cluster: Cluster, pool: ContestedPool | None
    ) -> Steps[dict[str, Counter[str]]]:
        """By queue: what its waiting tasks would be charged, of those that can use the pool."""
        asked: defaultdict[str, Counter[Shape]] = defaultdict(Counter)
        for spec in self.asked:
            for task in spec.tasks:
                is_pending = PendingTask.key_of(task) in cluster.pending
                if not (is_pending or cluster.holders(task.key, task.canary)):
                    asked[spec.terms.queue][task.shape] += 1
            yield
        totals = {}
        for queue in {*cluster.pending_shapes, *asked}:
            prices = []
            for shape, count in (
                *cluster.pending_shapes.get(queue, {}).items(),
                *asked[queue].items(),
            ):
                if (reach := self._reaches.get(shape)) is None or shape.claims:
                    reach = self._reaches[shape] = demand.reach_of(cluster, self.rules, shape)
                    yield
                if pool is None or can_use(cluster, self.rules, shape, reach, pool):
                    prices.append((reach.price, count))
            if prices:
                totals[queue] = demand.total_of(prices)
                yield
        return totals


def _capacity(cluster: Cluster, name: str) -> int:
    offered = cluster.table().column(("shared out", name), partial(_offered, name), node_only=True)
    return sum(offered.tolist())


def _offered(name: str, node: NodeState) -> int:
    """A node that takes no new work offers only what is in use there."""
    load = node.later
    used = load.resources.get(name, 0)
    present = node.capacity.get(name, 0)
    for each in node.node.device_lists:
        if each.driver == name:
            present += working_supply(each).total()
            used += sum(use.quota_milli for key, use in load.devices.items() if key[0] == name)
    return min(used if closure(node) else max(present, used), limits.MAX_QUANTITY)
