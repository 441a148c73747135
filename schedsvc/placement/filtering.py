"""PreFilter's and Filter's answers."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple, cast

import msgspec
import numpy as np

from schedsvc.model.base import Steps
from schedsvc.model.device import DeviceGrant
from schedsvc.model.rejection import Rejection, Summary
from schedsvc.model.task import Shape, Terms
from schedsvc.placement.compiled_task import UNFIT, CompiledTask, summary_of
from schedsvc.placement.plugin import Check
from schedsvc.placement.quota import bounds_of, over_quota, queue_refusal, quota_charge
from schedsvc.placement.rules import Rules
from schedsvc.placement.verify import NODE_NOT_FOUND
from schedsvc.state.cluster import Cluster
from schedsvc.state.ledger import Ledger
from schedsvc.state.load import Horizon
from schedsvc.state.table import Floats, Ints, NodeTable, View

_MAX_SCALAR_NODES = 16
_MISSES_COMPARED = 2000
_SAMPLE_PER_WANTED = 4


class Question(NamedTuple):
    """What a Filter call wants to know."""

    names: Sequence[str] | None = None
    """Distinct and sorted. None means all nodes."""
    max_fits: int = 0
    max_rejections: int = 0
    omits_feasible: bool = False
    competing_loops: int = 0
    task_key: str = ""


class Verdicts(msgspec.Struct):
    """The answer to a question."""

    feasible_count: int
    best: list[tuple[str, float]]
    feasible: Sequence[str] = ()
    summary: Summary | None = None
    """None if every node fits."""
    rejected: Sequence[str] = ()
    """Some of the rejected nodes, those that passed the most checks first."""


def never_fits(cluster: Cluster, rules: Rules, asked: CompiledTask) -> Summary | None:
    """Why a task fits no node even when empty, if so."""
    if asked.best(cluster) is not None:  # The cycle needs this ranking anyway.
        return None
    compiled = rules.compiled(asked.shape, Horizon.EMPTY)
    return compiled.summarize(cluster) if compiled.best(cluster) is None else None


def judge(
    cluster: Cluster, compiled: CompiledTask, extra: tuple[Check, ...], question: Question
) -> Verdicts:
    names = question.names
    if names is not None and len(names) <= _MAX_SCALAR_NODES:
        return _judge_each(cluster, compiled, extra, question)
    ratings, table = compiled.ranking(cluster, extra), cluster.table()
    among = None if names is None else table.named(names)
    if among is not None:
        ratings = np.where(among, ratings, UNFIT)
    loops = question.competing_loops
    if loops and names is None and not extra and compiled.is_local(cluster):
        field = table.view(("field", compiled, loops), lambda: _KeptField(compiled, loops)).field
    else:
        field = _field_of(ratings, loops)
    count, top = field.feasible_count, _best(ratings, field, question)
    verdicts = Verdicts(count, [(table.names[row], ratings.item(row)) for row in top])
    if not question.omits_feasible:
        rows = () if count == len(table) else np.flatnonzero(ratings > UNFIT).tolist()
        verdicts.feasible = table.names if count == len(table) else [table.names[r] for r in rows]
    asked = len(table) if names is None else len(names)
    has_summary = count < asked and not (count and question.omits_feasible)
    if has_summary or (count < asked and question.max_rejections):
        failures = compiled.failures(cluster, extra, among)
        unknown = [name for name in names or () if name not in table.rows]
        if has_summary:
            counts = [(rejection, int(np.count_nonzero(mask))) for rejection, mask in failures]
            verdicts.summary = summary_of(asked, counts + [(NODE_NOT_FOUND, 1)] * len(unknown))
        if question.max_rejections:
            missed = [row for _, mask in failures[::-1] for row in np.flatnonzero(mask).tolist()]
            enough = max(question.max_rejections, _MISSES_COMPARED)
            verdicts.rejected = [table.names[row] for row in missed[:enough]] + unknown
    return verdicts


def _judge_each(
    cluster: Cluster, compiled: CompiledTask, extra: tuple[Check, ...], question: Question
) -> Verdicts:
    reasons = {name: _reject(cluster, compiled, extra, name) for name in question.names or ()}
    feasible = [name for name, reason in reasons.items() if reason is None]
    verdicts = Verdicts(len(feasible), [], () if question.omits_feasible else feasible)
    verdicts.rejected = [name for name, reason in reasons.items() if reason]
    if verdicts.rejected and not (feasible and question.omits_feasible):
        verdicts.summary = summary_of(len(reasons), [(e, 1) for e in reasons.values() if e])
    if question.max_fits:
        ratings = np.array([compiled.rate(cluster, cluster.nodes[name]) for name in feasible])
        top = _best(ratings, _field_of(ratings, question.competing_loops), question)
        verdicts.best = [(feasible[index], ratings.item(index)) for index in top]
    return verdicts


class _Field(NamedTuple):
    """The nodes that fit, and those of them that competing loops take for equally good."""

    feasible_count: int
    tied: Ints | None = None
    least_tied: float = np.inf


def _field_of(ratings: Floats, competing_loops: int) -> _Field:
    count = int(np.count_nonzero(ratings > UNFIT))
    if not (wanted := min(competing_loops, count)):
        return _Field(count)
    least = _nth_highest(ratings, wanted)
    return _Field(count, (ratings >= least).nonzero()[0], least)


class _KeptField(View):
    """Competing loops ask about the same state many times."""

    def __init__(self, compiled: CompiledTask, competing_loops: int) -> None:
        self._compiled, self._loops = compiled, competing_loops

    def inputs(self, cluster: Ledger) -> object:
        return self._compiled.inputs(cast(Cluster, cluster))

    def build(self, table: NodeTable) -> None:
        ratings = self._compiled.local_ranking(cast(Cluster, table.cluster))
        self.field = _field_of(ratings, self._loops)
        self.values = np.zeros(0) if self.field.tied is None else self.field.tied


def _best(ratings: Floats, field: _Field, question: Question) -> list[int]:
    """The positions of the best ratings, best first. Positions are in the order of names."""
    wanted, (_, tied, below) = min(question.max_fits, field.feasible_count), field
    if not wanted:
        return []
    if wanted == 1 and tied is None:
        return [int(ratings.argmax())]
    best: list[int] = []
    if tied is not None:
        first = int.from_bytes(hashlib.blake2b(question.task_key.encode(), digest_size=8).digest())
        best = [tied.item((first + step) % len(tied)) for step in range(min(wanted, len(tied)))]
    if len(best) < wanted:
        rest = np.flatnonzero((ratings >= _nth_highest(ratings, wanted)) & (ratings < below))
        best += rest[np.argsort(-ratings[rest], kind="stable")[: wanted - len(best)]].tolist()
    return best


def _nth_highest(ratings: Floats, n: int) -> float:
    """Sorts a sample, and then only what beats that. Partitioning is slow on many equal values."""
    sample = np.sort(ratings[:: max(len(ratings) // (_SAMPLE_PER_WANTED * n), 1)])
    floor: float = sample.item(-n)
    higher = ratings[ratings > floor]
    return floor if len(higher) < n else float(np.sort(higher)[-n])


def queue_may_refuse(cluster: Cluster, terms: Terms) -> bool:
    return bool(queue_refusal(cluster, terms) or (cluster.queues and bounds_of(cluster, terms)))


def queue_rejection(
    cluster: Cluster, shape: Shape, terms: Terms, grants: Sequence[DeviceGrant]
) -> Rejection | None:
    """Why the applier would refuse the task with these devices, on whatever node."""
    return queue_refusal(cluster, terms) or over_quota(
        cluster, terms, quota_charge(cluster, shape, grants)
    )


def _reject(
    cluster: Cluster, compiled: CompiledTask, extra: tuple[Check, ...], name: str
) -> Rejection | None:
    node = cluster.nodes.get(name)
    return NODE_NOT_FOUND if node is None else compiled.reject(cluster, node, extra)


def devices_on(cluster: Cluster, compiled: CompiledTask, name: str) -> tuple[DeviceGrant, ...]:
    """What the task would get on a node that fits."""
    if not (compiled.shape.devices or compiled.shape.claims):
        return ()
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
