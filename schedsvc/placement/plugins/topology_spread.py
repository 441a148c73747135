"""Spread across topology domains. WAITING allocations count, and STOPPING ones do not."""

from collections.abc import Iterable

from schedsvc.model.allocation import Allocation
from schedsvc.model.rejection import Rejection, Remedy
from schedsvc.model.selector import Selector
from schedsvc.model.task import AffinityTerm, NodeTerm, Shape, Spread, Toleration
from schedsvc.placement.plugin import Check, Failures
from schedsvc.placement.plugins.node_affinity import selected_nodes
from schedsvc.placement.plugins.taints import blocked_nodes
from schedsvc.placement.plugins.task_affinity import STAYING
from schedsvc.placement.shortfall import Lack
from schedsvc.placement.topology_counts import CountedNodes, CountKey, DomainLimit, Matching
from schedsvc.placement.traits import OF_NODE_FACTS, Traits
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Mask, NodeTable

_PLUGIN = "topology_spread"
SPREAD_EXCEEDED = "spread_exceeded"


def topology_spread(shape: Shape, horizon: Horizon) -> Check | None:
    constraints = compile_spread(shape, preferred=False)
    return _Spread(constraints, horizon) if constraints else None


class _SpreadScope(CountedNodes, frozen=True, cache_hash=True):
    """The nodes that a constraint counts: labelled, and optionally selected and tolerated."""

    selection: tuple[Selector, tuple[NodeTerm, ...]] | None
    tolerations: tuple[Toleration, ...] | None

    def nodes(self, table: NodeTable) -> Mask:
        mask = CountedNodes.nodes(self, table)
        if self.selection is not None:
            mask &= selected_nodes(table, *self.selection)
        if self.tolerations is not None:
            mask &= ~blocked_nodes(table, self.tolerations)
        return mask


class CompiledSpread:
    """One spread constraint of a shape, with the key of its counts."""

    def __init__(self, shape: Shape, spread: Spread, keys: tuple[str, ...]) -> None:
        key = spread.topology_key
        selector = spread.selector if spread.selector and spread.selector.requirements else None
        self.label_keys = [each.key for each in selector.requirements] if selector else []
        scope = _SpreadScope(
            keys,
            None if spread.ignore_node_affinity else (shape.node_selector, shape.node_affinity),
            shape.tolerations if spread.honor_taints else None,
        )
        matcher = Matching(STAYING, (AffinityTerm(key, selector, (shape.namespace,)),))
        counts_itself = selector is not None and selector.matches(dict(shape.labels))
        self.count_key = CountKey(matcher, key, scope)
        slack = spread.max_skew - counts_itself
        self.limit = DomainLimit(self.count_key, slack, max(spread.min_domains, 1))
        self.unlabelled = Rejection(_PLUGIN, "topology_label_missing", f"no label {key}", key)
        self.skewed = Rejection(
            _PLUGIN, SPREAD_EXCEEDED, f"uneven spread over {key}", key, Remedy.EVICTION
        )


def compile_spread(shape: Shape, preferred: bool) -> list[CompiledSpread]:
    """A shape's required or preferred constraints. A node counts only with all their labels."""
    chosen = [spread for spread in shape.spread if spread.preferred == preferred]
    keys = tuple(sorted({spread.topology_key for spread in chosen}))
    return [CompiledSpread(shape, spread, keys) for spread in chosen]


class _Spread(Check):
    """Rejects nodes whose domain would pass the allowed skew."""

    def __init__(self, constraints: list[CompiledSpread], horizon: Horizon) -> None:
        self._constraints = constraints
        self.local = horizon is Horizon.EMPTY
        self._counted = [] if self.local else constraints

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        for constraint in self._constraints:
            if constraint.count_key.key not in node.labels:
                return constraint.unlabelled
        table = cluster.table()
        for constraint in self._counted:
            counts = constraint.count_key.of(table)
            if counts.near(table.rows[node.name]) > constraint.limit.ceiling(counts):
                return constraint.skewed
        return None

    def failures(self, cluster: Cluster) -> Failures:
        table = cluster.table()
        all_counts = [constraint.count_key.of(table) for constraint in self._constraints]
        for constraint, counts in zip(self._constraints, all_counts, strict=True):
            yield constraint.unlabelled, counts.unlabelled
        for constraint, counts in zip(self._counted, all_counts, strict=False):
            yield constraint.skewed, counts.above(constraint.limit.ceiling(counts))

    def domain_limits(self, cluster: Cluster) -> Iterable[DomainLimit]:
        return [constraint.limit for constraint in self._counted]

    def inputs(self, cluster: Cluster) -> object:
        return None

    def planning_traits(self, cluster: Cluster) -> Traits:
        return Traits() if self._counted else OF_NODE_FACTS

    def labels_read(self, cluster: Cluster) -> Iterable[str]:
        return [key for spread in self._counted for key in spread.label_keys]

    def shortfalls(self, cluster: Cluster, node: NodeState, count: int) -> Iterable[Lack]:
        for spread in self._counted:
            counts = spread.count_key.of(cluster.table())
            excess = counts.near(cluster.table().rows[node.name]) - spread.limit.ceiling(counts)
            if excess > 0:
                yield Lack.of(excess, {e.id: 1 for e in spread.count_key.near(cluster, node)})

    def in_the_way(self, cluster: Cluster, node: NodeState) -> Iterable[Allocation]:
        return [each for spread in self._counted for each in spread.count_key.near(cluster, node)]
