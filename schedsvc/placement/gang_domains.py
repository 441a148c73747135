"""A gang's required topology levels. They bind every path that places one of its members."""

from collections.abc import Iterator
from functools import partial
from typing import TypeAlias

from schedsvc.model.gang import ROOT, GangTree, tree_of
from schedsvc.model.rejection import Rejection
from schedsvc.placement.gangs import record_of
from schedsvc.placement.plugin import Check, Failures
from schedsvc.state.cluster import Cluster
from schedsvc.state.gangs import NOBODY, GangKey
from schedsvc.state.maps import EMPTY
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Classes

Domain: TypeAlias = tuple[str, ...]
"""A label's value at each level down to its own: two zones may each have a rack 1."""


def domain_of(keys: tuple[str, ...], node: NodeState) -> Domain | None:
    if keys[-1] not in node.labels:
        return None
    return tuple(node.labels.get(key, "") for key in keys)


def domains(cluster: Cluster, keys: tuple[str, ...]) -> Classes[Domain | None]:
    return cluster.table().classes(("domains", keys), partial(domain_of, keys), static=True)


def outside_domain(key: str, subgroup: str = ROOT) -> Rejection:
    owner = "subgroup" if subgroup else "workload"
    return Rejection("topology", "outside_domain", f"outside the {owner}'s {key}", key)


def no_domain(key: str) -> Rejection:
    return Rejection("topology", "no_domain", f"in no {key} that the workload can use", key)


def member_nodes(cluster: Cluster, gang: GangKey, tree: GangTree, subgroup: str) -> Iterator[str]:
    """The nodes of the live members in a subgroup or below it, in no particular order."""
    cohorts = cluster.cohorts.get(gang, EMPTY)
    for name in cohorts if subgroup == ROOT else tree.leaves(subgroup):
        yield from cohorts.get(name, NOBODY).nodes


def domain_checks(
    cluster: Cluster, workload: str, manager: str, subgroup: str
) -> tuple[Check, ...]:
    """Not a plugin, because it depends on the task's gang and not on its shape."""
    record = record_of(cluster, workload, manager) if workload else None
    if record is None or not (record.topology or record.subgroups):
        return ()
    tree = tree_of(record.topology, record.subgroups)
    groups = (tree.groups[name] for name in reversed(tree.path(subgroup)))
    return tuple(
        _InDomain((workload, manager), tree, group.name, group.topology.required_keys)
        for group in groups
        if group.topology and group.topology.required_level
    )


def manager_of(cluster: Cluster, workload: str) -> str:
    """Whose gang a name means to a caller that does not say who it is."""
    if record := cluster.workloads.get(workload):
        return record.manager
    members = cluster.members.get(workload, EMPTY).values() if cluster.scheduled_gangs else ()
    return min((member.manager for member in members), default="")


class _InDomain(Check):
    """Keeps a task in a domain that has a member. Only facts can put members in several."""

    def __init__(self, gang: GangKey, tree: GangTree, subgroup: str, keys: tuple[str, ...]) -> None:
        self._gang, self._tree, self._subgroup, self._keys = gang, tree, subgroup, keys

    def _homes(self, cluster: Cluster) -> Iterator[Domain]:
        names = member_nodes(cluster, self._gang, self._tree, self._subgroup)
        nodes = filter(None, map(cluster.nodes.get, names))
        return filter(None, (domain_of(self._keys, node) for node in nodes))

    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        own = domain_of(self._keys, node)
        if own is None:
            return no_domain(self._keys[-1])
        if own in self._homes(cluster) or not any(self._homes(cluster)):
            return None
        return outside_domain(self._keys[-1], self._subgroup)

    def failures(self, cluster: Cluster) -> Failures:
        classes = domains(cluster, self._keys)
        yield no_domain(self._keys[-1]), classes.among([None])
        if homes := set(self._homes(cluster)):
            yield outside_domain(self._keys[-1], self._subgroup), ~classes.among(homes)
