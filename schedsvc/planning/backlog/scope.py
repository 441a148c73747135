"""Tells when a waiting workload's chances depend on a few nodes alone."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from schedsvc.model.allocation import Allocation
from schedsvc.model.task import Shape, Terms
from schedsvc.placement.minimum import Standing
from schedsvc.placement.plugins.holds import has_quota
from schedsvc.placement.quota import bounds_of, effective_priority
from schedsvc.placement.traits import Traits
from schedsvc.planning.demand import bits_of, reach_of
from schedsvc.planning.shares import FairShares
from schedsvc.state.cluster import Cluster
from schedsvc.state.table import Mask

_MAX_NODES = 256


class Scope(NamedTuple):
    """All the nodes that some work could use. It can evict nothing that is on them."""

    nodes: frozenset[str]
    queue: str
    priority: int


def scope_of(
    cluster: Cluster, shares: FairShares, shapes: Iterable[Shape], terms: Terms, traits: Traits
) -> Scope | None:
    """None if the nodes are many, or if anything elsewhere could matter: a rule that reads other
    nodes, a limit, a quota, a fair share, or room to move victims to."""
    if traits.order_matters or terms.critical or bounds_of(cluster, terms):
        return None
    lineage = filter(None, map(cluster.queues.get, cluster.lineage(terms.queue)))
    if has_quota(cluster, terms.queue) or any(queue.movable for queue in lineage):
        return None
    rows = np.logical_or.reduce([reach_of(cluster, shares.rules, each).rows for each in shapes])
    if not 0 < np.count_nonzero(rows) <= _MAX_NODES:
        return None
    queue, priority = terms.queue, effective_priority(cluster, terms)
    key = "scope", bits_of(rows), queue, priority
    return shares.once(cluster, key, partial(_without_victims, cluster, rows, queue, priority))


def _without_victims(cluster: Cluster, rows: Mask, queue: str, priority: int) -> Scope | None:
    states = cluster.table().states
    nodes = [states[row] for row in np.flatnonzero(rows).tolist()]
    residents = {
        (each.workload, each.manager, each.terms, each.task.subgroup): each
        for node in nodes
        for each in node.allocations.values()
    }
    if any(could_evict(cluster, queue, priority, each) for each in residents.values()):
        return None
    return Scope(frozenset([node.name for node in nodes]), queue, priority)


def could_evict(cluster: Cluster, queue: str, priority: int, resident: Allocation) -> bool:
    """False if nothing but a suspension lets work of this queue and priority evict the resident."""
    terms = resident.terms
    if terms.queue != queue:
        return not terms.non_preemptible
    if terms.priority < priority or resident.task.subgroup:
        return True
    has_peers = len(cluster.members.get(resident.workload, ())) > 1 or cluster.succeeded
    return bool(has_peers) and Standing(cluster, resident.workload, resident.manager).spare > 0
