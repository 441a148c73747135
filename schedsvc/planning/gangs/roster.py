"""The members that one search may use, by subgroup, and what counting says of their chances."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from schedsvc.model.base import Steps
from schedsvc.model.gang import ROOT
from schedsvc.placement.minimum import Tally
from schedsvc.planning.gangs.kinds import Kind, Part
from schedsvc.planning.gangs.relaxation import Relaxation
from schedsvc.planning.likeness import Likeness
from schedsvc.planning.placer import Barred
from schedsvc.planning.topology import Levels
from schedsvc.state.table import Ints


class Roster:
    """`tally` is the gang before the search, and `levels` are those of the cluster then."""

    def __init__(
        self, tally: Tally, kinds: Sequence[Kind], likeness: Likeness, levels: Levels
    ) -> None:
        self.tally, self.tree, self.likeness, self.levels = tally, tally.tree, likeness, levels
        self._below: dict[str, list[Kind]] = {}
        self._sizes: Counter[str] = Counter()
        for kind in kinds:
            for name in self.tree.path(kind[0].task.subgroup):
                self._below.setdefault(name, []).append(kind)
                self._sizes[name] += len(kind)
        leaves = {name: self._sizes[name] for name in self.tree.leaves(ROOT)}
        self._with_all = tally.plus_all(leaves)
        self._signatures: dict[str, Hashable] = {}

    def kinds(self, name: str) -> list[Kind]:
        """In a subgroup or below it, the hardest to place first."""
        return self._below.get(name, [])

    def size(self, name: str) -> int:
        return self._sizes[name]

    def can_be_met(self, name: str) -> bool:
        """Whether it has enough tasks."""
        return self._with_all.is_met(name)

    def unmet_children(self, name: str) -> list[str]:
        """Those that can be met."""
        children = self.tree.children[name]
        return [c for c in children if not self.tally.is_met(c) and self.can_be_met(c)]

    def signature(self, name: str) -> Hashable:
        """Equal for subgroups that can stand in for each other."""
        if name not in self._signatures:
            group, children = self.tree.groups[name], self.tree.children[name]
            if self.tally.count(name):
                return name
            kinds = () if children else self.kinds(name)
            self._signatures[name] = (
                (group.min_tasks, group.min_subgroups, group.topology),
                tuple((self.likeness.of(kind[0].task.shape), len(kind)) for kind in kinds),
                tuple(map(self.signature, children)),
            )
        return self._signatures[name]

    def least_parts(self, name: str, needed: int, fence: Barred | None = None) -> list[Part]:
        """What every way to meet a subgroup must at least place, whatever its topologies are."""
        unmet = self.unmet_children(name)
        needs = [self.tally.needed(child) for child in unmet]
        if not unmet or len(unmet) > self.tally.subgroups_lacking(name) or sum(needs) < needed:
            return [Part(self.kinds(name), needed, fence)]
        parts: dict[Hashable, Part] = {}
        for child, need in zip(unmet, needs, strict=True):
            for part in self.least_parts(child, need, fence):
                alike = frozenset(self.likeness.of(kind[0].task.shape) for kind in part.kinds)
                known = parts.get(alike, Part([], 0))
                parts[alike] = Part([*known.kinds, *part.kinds], known.needed + part.needed, fence)
        return list(parts.values())

    def slots_by_domain(
        self, relaxation: Relaxation, name: str, keys: tuple[str, ...], fence: Barred | None
    ) -> Steps[tuple[Ints, Ints]]:
        """For each sort of member in a subgroup: its slots in each domain, and how many it has."""
        sorts: dict[Hashable, Kind] = {}
        counts: Counter[Hashable] = Counter()
        for kind in self.kinds(name):
            alike = self.likeness.of(kind[0].task.shape)
            sorts.setdefault(alike, kind)
            counts[alike] += len(kind)
        level = self.levels.at(keys)
        slots = np.zeros((len(sorts), level.size), np.int64)
        for line, kind in enumerate(sorts.values()):
            slots[line] = level.totals(relaxation.slots(kind), fence)
            yield
        return slots, np.array(list(counts.values()), np.int64).reshape(-1, 1)

    def could_meet(
        self, relaxation: Relaxation, name: str, needed: int, fence: Barred | None
    ) -> Steps[bool]:
        """False is certain."""
        if (
            needed
            and (yield from relaxation.problem(self.least_parts(name, needed, fence))) is None
        ):
            return False
        return (yield from self.has_domains(relaxation, name, fence))

    def has_domains(self, relaxation: Relaxation, name: str, fence: Barred | None) -> Steps[bool]:
        """Whether enough of its subgroups could each find the domain that they require."""
        alike: dict[Hashable, list[str]] = {}
        for child in self.unmet_children(name):
            alike.setdefault(self.signature(child), []).append(child)
        possible = 0
        for children in alike.values():
            child, most = children[0], len(children)
            topology = self.tree.groups[child].topology
            if topology and topology.required_level:
                keys = topology.required_keys
                slots, _ = yield from self.slots_by_domain(relaxation, child, keys, fence)
                most = min(most, int((slots.sum(0) // self.tally.needed(child)).sum()))
            possible += most * (yield from self.has_domains(relaxation, child, fence))
        return possible >= self.tally.subgroups_lacking(name)
