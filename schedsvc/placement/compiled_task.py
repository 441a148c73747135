"""A compiled task: it judges and ranks the nodes of any cluster, any number of times."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import cast

import numpy as np
from msgspec.structs import replace

from schedsvc.model.device import DeviceGrant
from schedsvc.model.rejection import Rejection, Summary
from schedsvc.model.task import Shape
from schedsvc.placement.devices import DeviceCheck
from schedsvc.placement.plugin import Check, NodeFactCheck, Score, Scorer
from schedsvc.placement.topology_counts import DomainLimit
from schedsvc.placement.traits import Traits, combined
from schedsvc.state.cluster import Cluster
from schedsvc.state.ledger import Ledger
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Floats, Mask, NodeTable, RowView, View

UNFIT = -math.inf
_MIN_SCALAR_UPDATES = 12
_ROWS_PER_SCALAR_UPDATE = 300
_DEVICE_ROWS_PER_SCALAR_UPDATE = 20
"""So many rows are rated as columns in the time that one node takes by itself."""


class CompiledTask:
    """The checks and scores of one shape at one horizon.

    Methods take `extra` checks that belong to one attempt, such as holds or a gang's domain.
    """

    def __init__(
        self, shape: Shape, horizon: Horizon, checks: Sequence[Check], scorers: Sequence[Scorer]
    ) -> None:
        self.shape, self.horizon = shape, horizon
        self.made_from = shape
        self.checks, self._scorers = tuple(checks), scorers
        # Room first: in a busy fleet it is what most nodes lack.
        local = (check for check in checks if check.local)
        self._local_checks = sorted(local, key=lambda check: isinstance(check, NodeFactCheck))
        self._may_look_node_up = any(check.may_look_node_up for check in self._local_checks)
        self._other_checks = tuple(check for check in checks if not check.local)
        self.devices = next((each for each in checks if isinstance(each, DeviceCheck)), None)

    @cached_property
    def scores(self) -> tuple[Score, ...]:
        """Made when first needed: most tasks that wait are never rated."""
        return tuple(filter(None, [each(self.shape, self.horizon) for each in self._scorers]))

    @cached_property
    def _local_scores(self) -> list[Score]:
        return [score for score in self.scores if score.local]

    @cached_property
    def _other_scores(self) -> list[Score]:
        return [score for score in self.scores if not score.local]

    def precheck(self, cluster: Cluster) -> Rejection | None:
        return next(filter(None, (check.precheck(cluster) for check in self.checks)), None)

    def traits(self, cluster: Cluster) -> Traits:
        return combined(check.planning_traits(cluster) for check in self.checks)

    def candidates(self, cluster: Cluster) -> frozenset[str] | None:
        """The nodes that all checks name as candidates. None means all nodes."""
        sets = [each for check in self.checks if (each := check.candidates(cluster)) is not None]
        return frozenset.intersection(*sets) if sets else None

    def reject(
        self, cluster: Cluster, node: NodeState, extra: tuple[Check, ...] = ()
    ) -> Rejection | None:
        for check in self.checks + extra:
            if rejection := check.reject(cluster, node):
                return rejection
        return None

    def fit(
        self,
        cluster: Cluster,
        node: NodeState,
        named: tuple[DeviceGrant, ...] = (),
        extra: tuple[Check, ...] = (),
    ) -> tuple[DeviceGrant, ...] | Rejection:
        """The devices that the task gets on a node (the `named` ones, if any), or why not."""
        grants: tuple[DeviceGrant, ...] | Rejection = ()
        for check in self.checks + extra:
            if check is self.devices:
                grants = self.devices.choose(cluster, node, named, self.scores)
                if isinstance(grants, Rejection):
                    return grants
            elif rejection := check.reject(cluster, node):
                return rejection
        return grants

    def device_choices(
        self, cluster: Cluster, node: NodeState, rivals: Iterable["CompiledTask"]
    ) -> Iterator[tuple[DeviceGrant, ...]]:
        """The devices that it could get on a node that fits, as far as its rivals would mind."""
        if self.devices is None:
            return iter([()])
        others = filter(None, (rival.devices for rival in rivals))
        return self.devices.choices(cluster, node, self.scores, others)

    @property
    def choice_of_devices_matters(self) -> bool:
        return self.devices is not None and self.devices.choice_matters

    def rate(self, cluster: Cluster, node: NodeState) -> float:
        """The score of a node that fits."""
        rating = 0.0
        for score in self._local_scores + self._other_scores:
            rating += score.rate(cluster, node)
        return rating

    @cached_property
    def has_only_local_scores(self) -> bool:
        return all(each.local and not each.may_look_node_up for each in self.scores)

    def domain_limits(self, cluster: Cluster) -> list[DomainLimit] | None:
        """All that must be known besides a node's state, if limits can say it."""
        if self._may_look_node_up:
            return None
        limits: list[DomainLimit] = []
        for check in self._other_checks:
            if (own := check.domain_limits(cluster)) is None:
                return None
            limits += own
        return limits

    def is_local(self, cluster: Cluster) -> bool:
        """Whether `local_ranking` is its whole ranking."""
        return self.has_only_local_scores and self.domain_limits(cluster) == []

    def local_fit(
        self, cluster: Cluster, node: NodeState, named: tuple[DeviceGrant, ...] = ()
    ) -> tuple[DeviceGrant, ...] | None:
        """`fit`, by the local checks alone and without a reason."""
        for check in self._local_checks:
            if check is not self.devices and not check.passes(cluster, node):
                return None
        if self.devices is None:
            return None if named else ()
        grants = self.devices.choose(cluster, node, named, self.scores)
        return None if isinstance(grants, Rejection) else grants

    def local_rating(self, cluster: Cluster, node: NodeState) -> float:
        """What the local checks and scores say of a node: its score, or UNFIT."""
        for check in self._local_checks:
            if not check.passes(cluster, node):
                return UNFIT
        rating = 0.0
        for score in self._local_scores:
            rating += score.rate(cluster, node)
        return rating

    def local_ratings(self, cluster: Cluster) -> Floats:
        """`local_rating` for all the table's rows."""
        size = len(cluster.nodes)
        unfit = np.zeros(size, np.bool_)
        for check in self._local_checks:
            for mask in check.rejected_rows(cluster):
                unfit |= mask
        if np.count_nonzero(unfit) == size:
            return np.full(size, UNFIT)
        ratings, feasible = np.zeros(size), ~unfit
        for score in self._local_scores:
            ratings += score.rate_all(cluster, feasible)
        ratings[unfit] = UNFIT
        return ratings

    def inputs(self, cluster: Cluster) -> object:
        """The definitions that those ratings read."""
        rules: list[Check | Score] = [*self._local_checks, *self._local_scores]
        return [rule.inputs(cluster) for rule in rules]

    def local_ranking(self, cluster: Cluster) -> Floats:
        """`local_ratings`, from the cache. The array is the cache's own."""
        ratings: Floats = cluster.table().view(self, self._new_ranking).values
        return ratings

    def ranking(self, cluster: Cluster, extra: tuple[Check, ...] = ()) -> Floats:
        """Each row's score, or UNFIT. The array may be the cache's own."""
        ratings, unfit = self.local_ranking(cluster), None
        for check in self._other_checks + extra:
            for mask in check.rejected_rows(cluster):
                unfit = mask if unfit is None else unfit | mask
        if unfit is not None:
            ratings = np.where(unfit, UNFIT, ratings)
        for score in self._other_scores:
            ratings = ratings + score.rate_all(cluster, ratings > UNFIT)
        return ratings

    def best(self, cluster: Cluster, extra: tuple[Check, ...] = ()) -> NodeState | None:
        """The node with the highest score; of equals, the first by name."""
        if not cluster.nodes:
            return None
        ratings = self.ranking(cluster, extra)
        row = int(ratings.argmax())
        return cluster.table_cache.states[row] if ratings.item(row) > UNFIT else None

    def failures(
        self, cluster: Cluster, extra: tuple[Check, ...] = (), among: Mask | None = None
    ) -> list[tuple[Rejection, Mask]]:
        """Each reason for rejection, with the rows that fail for it before any other."""
        passing = np.ones(len(cluster.nodes), np.bool_) if among is None else among.copy()
        failures = []
        for check in self.checks + extra:
            for rejection, mask in check.failures(cluster):
                if (first := mask & passing).any():
                    failures.append((rejection, first))
                    passing ^= first
        return failures

    def summarize(
        self, cluster: Cluster, extra: tuple[Check, ...] = (), among: Mask | None = None
    ) -> Summary:
        nodes = len(cluster.nodes) if among is None else int(np.count_nonzero(among))
        if cause := self.precheck(cluster):
            return Summary(cause=cause)
        failures = self.failures(cluster, extra, among)
        return summary_of(nodes, [(each, int(np.count_nonzero(mask))) for each, mask in failures])

    def _new_ranking(self) -> View:
        return _Ranking(self)


def summary_of(nodes: int, counts: Sequence[tuple[Rejection, int]]) -> Summary:
    """Merges reasons that read alike. A merged reason has the best remedy of its nodes."""
    merged: dict[tuple[str, str, str], tuple[Rejection, int]] = {}
    for rejection, count in counts:
        key = (rejection.phrase, rejection.code, rejection.subject)
        known, earlier = merged.get(key) or (rejection.general(), 0)
        merged[key] = replace(known, remedy=max(known.remedy, rejection.remedy)), earlier + count
    ordered = tuple(merged[key] for key in sorted(merged, key=lambda key: (-merged[key][1], key)))
    return Summary(nodes, nodes - sum(count for _, count in ordered), ordered)


class _Ranking(RowView):
    """What the local checks and scores say of every node."""

    def __init__(self, task: CompiledTask) -> None:
        self._task = task

    def inputs(self, cluster: Ledger) -> object:
        return self._task.inputs(cast(Cluster, cluster))

    def build(self, table: NodeTable) -> None:
        self.values = self._task.local_ratings(cast(Cluster, table.cluster))

    def nbytes(self) -> int:
        return self.values.nbytes

    def update(self, table: NodeTable, rows: Collection[int]) -> None:
        states = table.states
        ratio = _DEVICE_ROWS_PER_SCALAR_UPDATE if self._task.devices else _ROWS_PER_SCALAR_UPDATE
        if len(rows) > _MIN_SCALAR_UPDATES + len(states) // ratio:
            self.build(table)
            return
        cluster, rate = cast(Cluster, table.cluster), self._task.local_rating
        for row in rows:
            self.values[row] = rate(cluster, states[row])
