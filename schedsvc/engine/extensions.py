"""Users' plugins and scorers, found by their entry points.

Their faults are contained here. Exit reports and the pending queue run plugins too, and must not
fail because one of them does.
"""

import math
import time
from collections.abc import Iterable
from functools import partial
from importlib.metadata import entry_points
from typing import Any

import numpy as np
import structlog
from numpy.typing import ArrayLike, DTypeLike, NDArray

from schedsvc.model.allocation import Allocation
from schedsvc.model.errors import FailedPreconditionError
from schedsvc.model.rejection import Rejection, Remedy
from schedsvc.model.task import Shape
from schedsvc.placement.plugin import Check, Failures, Plugin, Score, Scorer
from schedsvc.placement.rules import Rules
from schedsvc.placement.traits import ClusterEvent, Traits
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Floats, Mask

log = structlog.get_logger()

PLUGINS = "schedsvc.plugins"
SCORERS = "schedsvc.scorers"
_SECONDS_BETWEEN_LOGS = 10


def installed_rules(default_policy: str) -> Rules:
    try:
        plugins = [partial(_check, _Faults(name), each) for name, each in _load(PLUGINS).items()]
        scorers: dict[str, Scorer] = {
            name: partial(_score, _Faults(name), each) for name, each in _load(SCORERS).items()
        }
        return Rules(plugins, scorers, default_policy)
    except ValueError as error:
        raise FailedPreconditionError(str(error)) from None


def _load(group: str) -> dict[str, Any]:
    """One that does not load stops the server: to skip it would ignore a constraint."""
    loaded = {}
    for entry in sorted(entry_points(group=group), key=lambda each: (each.name, each.value)):
        if entry.name in loaded:
            raise ValueError(f"two entry points of {group} are named {entry.name}")
        try:
            loaded[entry.name] = entry.load()
        except Exception as error:
            raise ValueError(f"cannot load {entry.name} of {group}: {error!r}") from error
    return loaded


class _Faults:
    def __init__(self, name: str) -> None:
        self._name, self._quiet_until = name, 0.0
        self._rejection = Rejection(name, "plugin_failed", f"{name} failed", remedy=Remedy.TIME)

    def note(self) -> Rejection:
        """Logs the exception that is being handled, unless one has just been logged."""
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _SECONDS_BETWEEN_LOGS
            log.exception("plugin failed", plugin=self._name)
        return self._rejection


def _check(faults: _Faults, plugin: Plugin, shape: Shape, horizon: Horizon) -> Check | None:
    try:
        check = plugin(shape, horizon)
        return None if check is None else _GuardedCheck(faults, check)
    except Exception:
        return _Refusing(faults.note())


def _score(faults: _Faults, scorer: Scorer, shape: Shape, horizon: Horizon) -> Score | None:
    try:
        score = scorer(shape, horizon)
        return None if score is None else _GuardedScore(faults, score)
    except Exception:
        faults.note()
        return None


class _Refusing(Check):
    local = True

    def __init__(self, rejection: Rejection) -> None:
        self._rejection = rejection

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection:
        return self._rejection


class _GuardedCheck(Check):
    """A check that fails on a node rejects it."""

    def __init__(self, faults: _Faults, check: Check) -> None:
        self._faults, self._check, self.local = faults, check, check.local

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        try:
            verdict = self._check.reject(cluster, node)
            if verdict is not None and not isinstance(verdict, Rejection):
                raise TypeError(f"reject returned {verdict!r}, not a Rejection or None")
        except Exception:
            return self._faults.note()
        return verdict

    def failures(self, cluster: Cluster) -> Failures:
        if type(self._check).failures is not Check.failures:
            try:
                failures = self._check.failures(cluster)
                return [(reason, _per_node(cluster, mask, np.bool_)) for reason, mask in failures]
            except Exception:
                self._faults.note()
        return super().failures(cluster)

    def precheck(self, cluster: Cluster) -> Rejection | None:
        try:
            return self._check.precheck(cluster)
        except Exception:
            return self._faults.note()

    def candidates(self, cluster: Cluster) -> frozenset[str] | None:
        try:
            names = self._check.candidates(cluster)
            return None if names is None else frozenset(names)
        except Exception:
            self._faults.note()
            return None

    def planning_traits(self, cluster: Cluster) -> Traits:
        try:
            labels, other_nodes, event = self._check.planning_traits(cluster)
            return Traits(bool(labels), bool(other_nodes), ClusterEvent(event))
        except Exception:
            self._faults.note()
            return Traits()

    def labels_read(self, cluster: Cluster) -> Iterable[str] | None:
        try:
            keys = self._check.labels_read(cluster)
            return None if keys is None else frozenset(keys)
        except Exception:
            self._faults.note()
            return None

    def exclusive_levels(self, cluster: Cluster) -> Iterable[str]:
        try:
            return [str(key) for key in self._check.exclusive_levels(cluster)]
        except Exception:
            self._faults.note()
            return ()

    def in_the_way(self, cluster: Cluster, node: NodeState) -> Iterable[Allocation]:
        try:
            return [cluster.allocations[each.id] for each in self._check.in_the_way(cluster, node)]
        except Exception:
            self._faults.note()
            return super().in_the_way(cluster, node)


def _per_node(cluster: Cluster, values: ArrayLike, dtype: DTypeLike) -> NDArray[Any]:
    array = np.asarray_chkfinite(values, dtype)
    if array.shape != (len(cluster.nodes),):
        raise ValueError(f"an array of shape {array.shape} for {len(cluster.nodes)} nodes")
    return array


class _GuardedScore(Score):
    """A scorer that fails on a node rates it 0."""

    def __init__(self, faults: _Faults, score: Score) -> None:
        self._faults, self._score, self.local = faults, score, score.local

    def rate(self, cluster: Cluster, node: NodeState) -> float:
        try:
            rating = float(self._score.rate(cluster, node))
            if not math.isfinite(rating):
                raise ValueError(f"the rating {rating} is not finite")
        except Exception:
            self._faults.note()
            return 0.0
        return rating

    def rate_all(self, cluster: Cluster, feasible: Mask) -> Floats:
        if type(self._score).rate_all is not Score.rate_all:
            try:
                return _per_node(cluster, self._score.rate_all(cluster, feasible), np.float64)
            except Exception:
                self._faults.note()
        return super().rate_all(cluster, feasible)
