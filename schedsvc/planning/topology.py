"""The domains in which a workload with a topology may be placed."""

from collections.abc import Iterable, Iterator

import numpy as np

from schedsvc.model.gang import ROOT, Topology
from schedsvc.placement.gang_domains import domains, member_nodes, no_domain, outside_domain
from schedsvc.planning.placer import Barred, Placer
from schedsvc.planning.work import Work
from schedsvc.state.cluster import Cluster
from schedsvc.state.table import Ints


def keys_to_try(topology: Topology) -> list[tuple[str, ...]]:
    """The labels that name each level, from the preferred one up to the required one. If none is
    required, the last has no labels: it is the whole cluster."""
    keys = topology.levels
    narrowest = keys.index(topology.preferred_level or topology.required_level) + 1
    return [keys[:depth] for depth in range(narrowest, len(topology.required_keys) - 1, -1)]


class Level:
    """The domains of one level, numbered in the order of their names."""

    def __init__(self, cluster: Cluster, keys: tuple[str, ...]) -> None:
        classes = domains(cluster, keys)
        present = ((classes.distinct[code], code) for code in np.unique(classes.values).tolist())
        named = [code for _, code in sorted((name, code) for name, code in present if name)]
        numbers = np.full(len(classes.distinct), len(named))
        numbers[named] = np.arange(len(named))
        self.key, self.size = keys[-1], len(named)
        self.codes: Ints = numbers[classes.values]
        """Each node's domain, or `size` if it lacks the label."""

    def totals(self, values: Ints, fence: Barred | None) -> Ints:
        """Each domain's sum of a number, over the nodes within a fence."""
        weights = values * ~fence.rows if fence else values
        return np.bincount(self.codes, weights, self.size + 1)[:-1].astype(np.int64)

    def codes_within(self, fence: Barred | None) -> Ints:
        return np.flatnonzero(self.totals(np.ones_like(self.codes), fence))

    def fence(self, codes: Iterable[int], outer: Barred | None, subgroup: str) -> Barred:
        """Around some domains, within another fence."""
        outside = np.ones(self.size + 1, np.bool_)
        outside[list(codes)] = False
        rows = outside[self.codes] | outer.rows if outer else outside[self.codes]
        return Barred(rows, outside_domain(self.key, subgroup))


class Levels:
    """The levels of one state of a cluster, and where in them a gang's live members are."""

    def __init__(self, cluster: Cluster, work: Work) -> None:
        self._cluster, self._gang, self._tree = cluster.fork(), (work.name, work.manager), work.tree
        self._levels: dict[tuple[str, ...], Level] = {}

    def at(self, keys: tuple[str, ...]) -> Level:
        if keys not in self._levels:
            self._levels[keys] = Level(self._cluster, keys)
        return self._levels[keys]

    def homes(self, subgroup: str, keys: tuple[str, ...]) -> list[int]:
        """The domains that have members of a subgroup."""
        level = self.at(keys)
        nodes = list(member_nodes(self._cluster, self._gang, self._tree, subgroup))
        codes = np.unique(level.codes[self._cluster.table().named(nodes)]).tolist() if nodes else ()
        return [code for code in codes if code < level.size]

    def around(self, subgroup: str, keys: tuple[str, ...], outer: Barred | None) -> Barred | None:
        """A fence around those domains, if there are any."""
        homes = self.homes(subgroup, keys)
        return self.at(keys).fence(homes, outer, subgroup) if homes else None

    def allowed(self, subgroup: str, outer: Barred | None) -> Barred | None:
        """A fence around all that a subgroup's required level leaves open to its next member."""
        topology = self._tree.groups[subgroup].topology
        if not (topology and (keys := topology.required_keys)):
            return outer
        if home := self.around(subgroup, keys, outer):
            return home
        level = self.at(keys)
        return Barred(level.fence(range(level.size), outer, subgroup).rows, no_domain(level.key))

    def is_anchored(self, subgroup: str) -> bool:
        """Whether members have already chosen each domain that a new one here would lie in."""
        for name in self._tree.path(subgroup):
            if topology := self._tree.groups[name].topology:
                keys = topology.required_keys or keys_to_try(topology)[0]
                if not self.homes(name, keys):
                    return False
        return True

    def surroundings(self, subgroup: str) -> list[Barred | None]:
        """Fences for one more member: the nearest to the others first, the widest allowed last."""
        choices = []
        for name in reversed(self._tree.path(subgroup)):
            if topology := self._tree.groups[name].topology:
                near = (self.around(name, keys, None) for keys in keys_to_try(topology)[:-1])
                choices.append([*filter(None, near), self.allowed(name, None)])
        if not choices:
            return [None]
        # Give up the subgroup's own preference first, then those of the ones that hold it.
        widest = [each[-1] for each in choices]
        fences = []
        for depth in reversed(range(len(choices))):
            outer = [each[0] for each in choices[:depth]]
            own = choices[depth][:-1]
            fences += [Barred.joined([*widest, *outer, fence]) for fence in own]
        return [*fences, Barred.joined(widest)]


def bounds(cluster: Cluster, placer: Placer, work: Work) -> Iterator[Placer]:
    """A placer for each of the widest domains that the workload as a whole is allowed."""
    keys = work.topology.required_keys if work.topology else ()
    if not keys:
        return iter([placer])
    levels = Levels(cluster, work)
    if home := levels.around(ROOT, keys, None):
        return iter([placer.inside(home)])
    level = levels.at(keys)
    return (placer.inside(level.fence([code], None, ROOT)) for code in range(level.size))
