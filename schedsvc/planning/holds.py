"""Holds nodes for work that smaller work keeps overtaking.

A hold lasts as long as its workload has waited, so one that was too short is followed by a longer
one. In between, its nodes rest for half as long, and nobody may hold them.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from schedsvc.model.allocation import Allocation
from schedsvc.model.base import Steps
from schedsvc.model.budget import Budget
from schedsvc.model.device import WHOLE
from schedsvc.model.rejection import Remedy
from schedsvc.model.workload import Hold, Workload
from schedsvc.placement.compiled_task import UNFIT
from schedsvc.placement.rules import Rules
from schedsvc.planning import capacity_bounds, topology
from schedsvc.planning.gangs import Kind, kinds_of, place_together
from schedsvc.planning.placer import Barred, Placer
from schedsvc.planning.preemption.node import without
from schedsvc.planning.shares import Shares
from schedsvc.planning.work import Failure, Work
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Mask

MAX_HOLD_MS = 24 * 3600 * 1000
_NODES_ASKED_WHO_OVERTOOK = 8
_MAX_SPARE_NODES_CLEARED = 64


class HoldTimes(NamedTuple):
    after_ms: int
    """How long a workload waits before nodes are held for it."""
    least_ms: int
    """The shortest hold."""


def wants_hold(draft: Draft, workload: Workload, failure: Failure, times: HoldTimes) -> bool:
    """Whether it has waited long, for room, and no hold of its own or of an equal is in force."""
    cluster, terms = draft.cluster, workload.terms
    if draft.now_ms - workload.enqueue_ms < times.after_ms or not failure.reason.nodes:
        return False
    if failure.reason.remedy is not Remedy.EVICTION and workload.topology is None:
        return False
    return workload.name not in cluster.holds and not any(
        hold.queue == terms.queue
        and hold.priority >= terms.priority
        and draft.now_ms < hold.lapse_ms
        for hold in cluster.holds.values()
    )


def is_within_share(cluster: Cluster, shares: Shares, queue: str) -> bool:
    """A queue that has more than its due is not starving."""
    return all(
        account.used(cluster, name) <= account.share.get(name, 0)
        for account in shares.paths[queue]
        for name in shares.scarce
    )


def hold_nodes(
    draft: Draft, rules: Rules, workload: Workload, work: Work, times: HoldTimes
) -> Steps[None]:
    placer = Placer(rules, work.manager, Budget(20_000)).waiting(draft.next_id())
    kinds = yield from kinds_of(draft, placer, work.members)
    if not _is_overtaken(draft.cluster, workload, work, _suitable(draft, placer, kinds)):
        return
    placer = placer.inside(Barred(draft.cluster.table().named(draft.cluster.held_nodes)))
    domains: list[tuple[float, int, Placer, list[int]]] = []
    for domain in topology.bounds(draft.cluster, placer, work):
        rows = _emptiest_first(draft, domain, kinds)
        if _capacity(draft.cluster, kinds, rows) >= work.needed:
            domains.append((-_room_now(draft.cluster, kinds, rows), len(domains), domain, rows))
        yield
    for _, _, domain, rows in sorted(domains)[:3]:
        if nodes := (yield from _nodes_to_clear(draft, domain, kinds, work, rows)):
            draft.put(_hold(draft, workload, nodes, times))
            return


def drop_useless_hold(draft: Draft, rules: Rules, work: Work, failure: Failure) -> None:
    """Its nodes have gone or closed, or it is no longer room that the workload lacks."""
    cluster, hold = draft.cluster, draft.cluster.holds.get(work.name)
    if hold is None or draft.now_ms >= hold.lapse_ms:
        return
    compiled_tasks = [
        rules.compiled(s, Horizon.EMPTY) for s in {member.task.shape for member in work.members}
    ]
    nodes = map(cluster.nodes.get, hold.nodes)
    suitable = all(
        node and not all(each.reject(cluster, node) for each in compiled_tasks) for node in nodes
    )
    if not (suitable and failure.reason.nodes):
        draft.remove(hold)


def _suitable(draft: Draft, placer: Placer, kinds: Sequence[Kind]) -> Mask:
    rows = np.zeros(len(draft.cluster.nodes), np.bool_)
    for kind in kinds:
        compiled = placer.rules.compiled(kind[0].task.shape, Horizon.EMPTY)
        rows |= compiled.ranking(draft.cluster, placer.within) > UNFIT
    return rows


def _latest_start(node: NodeState) -> int:
    return max((each.start_ms for each in node.allocations.values()), default=0)


def _is_overtaken(cluster: Cluster, workload: Workload, work: Work, suitable: Mask) -> bool:
    """Whether smaller work has started, since it came, where it could run."""
    table, size = (
        cluster.table(),
        capacity_bounds.smallest(member.task.shape for member in work.members),
    )
    starts = np.where(suitable, table.column("latest start", _latest_start), -1)

    def is_smaller(other: Allocation) -> bool:
        theirs = dict(capacity_bounds.size_of(other.task.shape))
        smaller = any(theirs.get(name, 0) < amount * work.needed for name, amount in size)
        return smaller or _device_share(other) < _asked_share(work)

    return any(
        each.start_ms >= workload.enqueue_ms and each.workload != workload.name and is_smaller(each)
        for row in np.argsort(-starts, kind="stable")[:_NODES_ASKED_WHO_OVERTOOK].tolist()
        if suitable[row]
        for each in table.states[row].allocations.values()
    )


def _device_share(allocation: Allocation) -> int:
    return sum(grant.quota_milli for grant in allocation.devices)


def _asked_share(work: Work) -> int:
    """In thousandths, for what `size_of` leaves out. Bytes and claims count as whole devices."""
    shape = work.members[0].task.shape
    shares = [request.share for request in shape.devices if request.share]
    parts = (WHOLE if s.memory_bytes else max(s.memory_milli, s.compute_milli) for s in shares)
    return (sum(parts) + (WHOLE + 1) * len(shape.claims)) * work.needed


def _emptiest_first(draft: Draft, placer: Placer, kinds: Sequence[Kind]) -> list[int]:
    rows = np.flatnonzero(_suitable(draft, placer, kinds))
    spare = capacity_bounds.roominess(draft.cluster.table(), kinds[0][0].task.shape, Horizon.LATER)
    ordered: list[int] = rows[np.argsort(-spare[rows], kind="stable")].tolist()
    return ordered


def _capacity(cluster: Cluster, kinds: Sequence[Kind], rows: list[int]) -> int:
    slots = (
        capacity_bounds.slots(cluster.table(), kind[0].task.shape, Horizon.EMPTY) for kind in kinds
    )
    return sum(min(len(kind), int(n[rows].sum())) for kind, n in zip(kinds, slots, strict=True))


def _room_now(cluster: Cluster, kinds: Sequence[Kind], rows: list[int]) -> float:
    return float(
        capacity_bounds.roominess(cluster.table(), kinds[0][0].task.shape, Horizon.LATER)[
            rows
        ].sum()
    )


def _nodes_to_clear(
    draft: Draft, placer: Placer, kinds: Sequence[Kind], work: Work, rows: list[int]
) -> Steps[tuple[str, ...]]:
    """Where the minimum would go if the fewest nodes that could do emptied, or twice as many."""
    cluster = draft.cluster
    states = list(cluster.table().states)
    fewest = bisect_left(
        range(len(rows)), work.needed, key=lambda n: _capacity(cluster, kinds, rows[:n])
    )
    cleared, done = draft, 0
    while done < min(len(rows), 2 * work.needed + _MAX_SPARE_NODES_CLEARED):
        more = rows[done : max(2 * done, fewest, 1)]
        done += len(more)
        leaving = [each for row in more for _, each in sorted(states[row].allocations.items())]
        cleared = yield from without(cleared, [e for e in leaving if e.workload != work.name])
        placed = yield from place_together(cleared.trial(), placer, kinds, work.needed)
        if isinstance(placed, list):
            return tuple(sorted({each.node for each in placed}))
    return ()


def _hold(draft: Draft, workload: Workload, nodes: tuple[str, ...], times: HoldTimes) -> Hold:
    now_ms = draft.now_ms
    residents = [each for n in nodes for each in draft.cluster.nodes[n].allocations.values()]
    ends = (
        _expected_end(each, now_ms, times) for each in residents if each.workload != workload.name
    )
    backfill_ms = min(max(ends, default=now_ms) - now_ms, MAX_HOLD_MS // 2)
    length_ms = max(times.least_ms + backfill_ms, min(now_ms - workload.enqueue_ms, MAX_HOLD_MS))
    return Hold(
        workload.name,
        nodes,
        workload.terms.priority,
        backfill_until_ms=now_ms + backfill_ms,
        lapse_ms=now_ms + length_ms,
        rest_until_ms=now_ms + length_ms + length_ms // 2,
        queue=workload.terms.queue,
    )


def _expected_end(allocation: Allocation, now_ms: int, times: HoldTimes) -> int:
    """Work that has promised nothing is taken to be half way through."""
    runtime = allocation.terms.max_runtime_ms
    if runtime is None:
        return now_ms + min(max(now_ms - allocation.start_ms, 0), times.least_ms)
    return max(allocation.start_ms + runtime, now_ms)
