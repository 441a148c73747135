"""The domains in which a workload with a topology may be placed."""

from collections.abc import Iterator, Sequence

import numpy as np

from schedsvc.model.allocation import Allocation
from schedsvc.model.base import Steps
from schedsvc.model.gang import Topology
from schedsvc.model.rejection import Rejection
from schedsvc.planning.gangs import Kind, slots_of
from schedsvc.planning.placer import Barred, Placer
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.node_state import NodeState

Domain = tuple[str, ...]
"""A label's value at each level down to its own: two zones may each have a rack 1."""


class Level:
    def __init__(self, cluster: Cluster, keys: tuple[str, ...]) -> None:
        self._keys = keys
        classes = cluster.table().classes(("domains", keys), self._domain_of, static=True)
        self.codes, self._domains = classes.values.copy(), list(classes.distinct)
        phrase = f"outside the workload's {keys[-1]}"
        self._outside = Rejection("topology", "outside_domain", phrase, keys[-1])

    def _domain_of(self, node: NodeState) -> Domain | None:
        if self._keys[-1] not in node.labels:
            return None
        return tuple(node.labels.get(key, "") for key in self._keys)

    def open_to(self, cluster: Cluster, members: Sequence[Allocation]) -> list[int]:
        """The codes of the domains that hold all these members, in the order of their names."""
        nodes = filter(None, (cluster.nodes.get(member.node) for member in members))
        homes = {self._domain_of(node) for node in nodes}
        live = ((self._domains[code], code) for code in np.unique(self.codes).tolist())
        return [code for _, code in sorted(e for e in live if e[0] and homes <= {e[0]})]

    def fence(self, code: int) -> Barred:
        return Barred(self.codes != code, self._outside)

    def nowhere(self) -> Barred:
        key = self._keys[-1]
        reason = Rejection("topology", "no_domain", f"in no {key} that the workload can use", key)
        return Barred(np.ones(len(self.codes), np.bool_), reason)

    def capacities(
        self, draft: Draft, placer: Placer, kinds: Sequence[Kind]
    ) -> Steps[list[tuple[int, int]]]:
        """By code: at most how many of the members a domain could take, and its room for more."""
        most, spare = np.zeros((2, len(self._domains)))
        for kind in kinds:
            slots = np.bincount(self.codes, slots_of(draft, placer, kind), len(self._domains))
            most += np.minimum(slots, len(kind))
            spare += slots
            yield
        return [(int(one), int(other)) for one, other in zip(most, spare, strict=True)]


def levels_of(cluster: Cluster, topology: Topology) -> Iterator[Level]:
    """From the preferred level up to the required one."""
    keys = topology.levels
    narrowest = keys.index(topology.preferred_level or topology.required_level)
    widest = keys.index(topology.required_level) if topology.required_level else 0
    return (Level(cluster, keys[: depth + 1]) for depth in range(narrowest, widest - 1, -1))


def required_level(cluster: Cluster, topology: Topology | None) -> Level | None:
    if topology is None or not topology.required_level:
        return None
    return Level(cluster, topology.levels[: topology.levels.index(topology.required_level) + 1])


def bounds(
    cluster: Cluster, placer: Placer, topology: Topology | None, members: Sequence[Allocation]
) -> Iterator[Placer]:
    """A placer for each of the widest domains that are allowed."""
    level = required_level(cluster, topology)
    if level is None:
        return iter([placer])
    return (placer.inside(level.fence(code)) for code in level.open_to(cluster, members))


def surroundings(
    cluster: Cluster, placer: Placer, topology: Topology | None, members: Sequence[Allocation]
) -> list[Placer]:
    """Placers for further members: the nearest to these first, the widest allowed last."""
    if topology is None:
        return [placer]
    placers = [
        placer.inside(level.fence(code))
        for level in levels_of(cluster, topology)
        for code in level.open_to(cluster, members)[:1]
    ]
    required = required_level(cluster, topology)
    if required is None:
        return [*placers, placer]
    return placers or [placer.inside(required.nowhere())]
