"""PreFilter's and Filter's answers."""

from collections.abc import Sequence

import msgspec
import numpy as np

from schedsvc.model.base import Steps
from schedsvc.model.device import DeviceGrant
from schedsvc.model.rejection import Rejection, Summary
from schedsvc.model.task import Shape
from schedsvc.placement.compiled_task import UNFIT, CompiledTask, summary_of
from schedsvc.placement.plugin import Check
from schedsvc.placement.rules import Rules
from schedsvc.placement.verify import NODE_NOT_FOUND
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon

_MAX_SCALAR_NODES = 16
_MISSES_COMPARED = 2000


class Verdicts(msgspec.Struct):
    """Filter's answer for a set of nodes."""

    feasible: list[str]
    summary: Summary | None
    """None if every node fits."""
    best: list[tuple[str, float]]
    rejected: list[str]
    """Some of the rejected nodes, those that passed the most checks first."""


def never_fits(cluster: Cluster, rules: Rules, shape: Shape) -> Summary | None:
    """Why a task fits no node even when empty, if so."""
    compiled = rules.compiled(shape, Horizon.EMPTY)
    return compiled.summarize(cluster) if compiled.best(cluster) is None else None


def judge(
    cluster: Cluster,
    compiled: CompiledTask,
    extra: tuple[Check, ...],
    names: Sequence[str] | None,
    max_fits: int = 0,
    max_rejections: int = 0,
) -> Verdicts:
    """Judge the named nodes, which are distinct and sorted, or all of them."""
    if names is not None and len(names) <= _MAX_SCALAR_NODES:
        return _judge_each(cluster, compiled, extra, names, max_fits)
    ratings, table = compiled.ranking(cluster, extra), cluster.table()
    among = None if names is None else table.named(names)
    unknown = [name for name in names or () if name not in table.rows]
    fits = ratings > UNFIT if among is None else (ratings > UNFIT) & among
    rows = np.flatnonzero(fits)
    everyone = len(rows) == len(table)
    feasible = table.names if everyone else [table.names[row] for row in rows.tolist()]
    top = rows[np.argsort(-ratings[rows], kind="stable")[:max_fits]].tolist() if max_fits else []
    verdicts = Verdicts(feasible, None, [(table.names[r], ratings.item(r)) for r in top], [])
    asked = len(table) if names is None else len(names)
    if len(rows) < asked:
        failures = compiled.failures(cluster, extra, among)
        counts = [(rejection, int(np.count_nonzero(mask))) for rejection, mask in failures]
        verdicts.summary = summary_of(asked, counts + [(NODE_NOT_FOUND, 1)] * len(unknown))
        if max_rejections:
            missed = [row for _, mask in failures[::-1] for row in np.flatnonzero(mask).tolist()]
            enough = max(max_rejections, _MISSES_COMPARED)
            verdicts.rejected = [table.names[row] for row in missed[:enough]] + unknown
    return verdicts


def _judge_each(
    cluster: Cluster,
    compiled: CompiledTask,
    extra: tuple[Check, ...],
    names: Sequence[str],
    max_fits: int,
) -> Verdicts:
    verdicts, counts = Verdicts([], None, [], []), []
    for name in names:
        if rejection := _reject(cluster, compiled, extra, name):
            verdicts.rejected.append(name)
            counts.append((rejection, 1))
        else:
            verdicts.feasible.append(name)
    if counts:
        verdicts.summary = summary_of(len(names), counts)
    if max_fits:
        rated = [(name, compiled.rate(cluster, cluster.nodes[name])) for name in verdicts.feasible]
        verdicts.best = sorted(rated, key=lambda each: -each[1])[:max_fits]
    return verdicts


def _reject(
    cluster: Cluster, compiled: CompiledTask, extra: tuple[Check, ...], name: str
) -> Rejection | None:
    node = cluster.nodes.get(name)
    return NODE_NOT_FOUND if node is None else compiled.reject(cluster, node, extra)


def devices_on(cluster: Cluster, compiled: CompiledTask, name: str) -> tuple[DeviceGrant, ...]:
    """What the task would get on a node that fits."""
    grants = compiled.fit(cluster, cluster.nodes[name])
    return () if isinstance(grants, Rejection) else grants


def nearest_misses(
    cluster: Cluster,
    compiled: CompiledTask,
    extra: tuple[Check, ...],
    names: Sequence[str],
    limit: int,
) -> Steps[list[tuple[str, Rejection]]]:
    """The rejected nodes that came nearest: mendable causes first, then the least shortfall."""
    misses = []
    for name in names:
        if rejection := _reject(cluster, compiled, extra, name):
            misses.append((name, rejection))
        yield
    return sorted(misses, key=lambda miss: (_distance(miss[1]), miss[0]))[:limit]


def _distance(rejection: Rejection) -> tuple[int, float]:
    met = (rejection.available or 0) / rejection.needed if rejection.needed else -1.0
    return -rejection.remedy, -met
