"""Which of the nodes that pass a task gets. Its scores decide, but for quotas and time."""

from collections.abc import Callable
from functools import partial

import numpy as np

from schedsvc.model.allocation import Assignment
from schedsvc.model.runtimes import NEVER_MS
from schedsvc.placement.compiled_task import UNFIT, CompiledTask
from schedsvc.placement.model_choice import preferred_node
from schedsvc.placement.order import ordering_queue
from schedsvc.placement.plugin import Check
from schedsvc.placement.plugins.holds import HoldCheck
from schedsvc.placement.runtimes import end_of
from schedsvc.placement.timeline import staying
from schedsvc.state.cluster import Cluster
from schedsvc.state.node_state import NodeState

_POLICY_RANGE = 1
"""A node policy rates from 0 to 1. Greater differences come from what the task prefers."""


def best_node(
    cluster: Cluster,
    compiled: CompiledTask,
    checks: tuple[Check, ...],
    member: Assignment,
    now_ms: int,
) -> NodeState | None:
    """The best node that passes the checks, with a model of device that quotas prefer."""
    return preferred_node(
        cluster,
        compiled,
        member.terms,
        lambda more: _best_in_time(cluster, compiled, checks + more, member, now_ms),
    )


def _best_in_time(
    cluster: Cluster,
    compiled: CompiledTask,
    checks: tuple[Check, ...],
    member: Assignment,
    now_ms: int,
) -> NodeState | None:
    """Work that a hold yields to takes its room last."""
    best: Callable[[Cluster, tuple[Check, ...]], NodeState | None] = compiled.best
    if cluster.queues and _minds_ends(cluster, member):
        best = partial(_beside_longest, compiled, now_ms)
    node = best(cluster, checks)
    if node is not None and node.name in cluster.held_nodes:
        for check in checks:
            if isinstance(check, HoldCheck) and (strict := check.strict()).reject(cluster, node):
                return best(cluster, (*checks, strict)) or node
    return node


def _minds_ends(cluster: Cluster, member: Assignment) -> bool:
    """A queue that serves the shortest first puts work beside the work that stays longest, so
    that the other nodes empty. For a share of a device, close packing matters more."""
    shape = member.task.shape
    if not ordering_queue(cluster, member.terms) or shape.node_policy:
        return False
    return not any(request.share for request in shape.devices)


def _beside_longest(
    compiled: CompiledTask, now_ms: int, cluster: Cluster, checks: tuple[Check, ...]
) -> NodeState | None:
    """Of the nodes that pass, and that the task likes as well as any, the last to be empty."""
    ratings = compiled.ranking(cluster, checks)
    if (best := ratings.max(initial=UNFIT)) == UNFIT:
        return None
    table, rows = cluster.table(), (ratings > best - _POLICY_RANGE).nonzero()[0]
    due_ms = table.column("latest due", _latest_due_ms, node_only=True)[rows]
    since_ms = table.column("earliest since", _earliest_since_ms, node_only=True)[rows]
    ends = np.maximum(due_ms, 2 * now_ms - since_ms)
    rows = rows[ends == ends.max()]
    return table.states[int(rows[ratings[rows].argmax()])]


def _latest_due_ms(node: NodeState) -> int:
    return max([end_of(each)[0] for each in staying(node)], default=0)


def _earliest_since_ms(node: NodeState) -> int:
    return min([end_of(each)[1] for each in staying(node)], default=NEVER_MS)
