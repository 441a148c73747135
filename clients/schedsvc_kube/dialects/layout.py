"""What a gang needs in order to start, and where it may lie."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from schedsvc.v1.task_pb2 import Topology, Workload
from schedsvc_kube.errors import ManifestError

MAX_SUBGROUP_DEPTH = 8
OTHERS = "(others)"
"""The subgroup of the pods whose role has no minimum."""


class Locality(NamedTuple):
    """The node labels whose value a gang's pods must share, or would like to."""

    required: str = ""
    preferred: str = ""
    levels: tuple[str, ...] = ()
    """From the widest domain to the narrowest."""

    def message(self) -> Topology:
        return Topology(
            levels=self.levels, required_level=self.required, preferred_level=self.preferred
        )


def locality(required: str, preferred: str, levels: Sequence[str] = ()) -> Locality | None:
    """None if nothing is asked. A preference for a level wider than the required one is met."""
    for level in filter(None, (required, preferred)):
        if levels and level not in levels:
            raise ManifestError(f"{level} is not among the topology's levels: {', '.join(levels)}")
    if levels and required and preferred and levels.index(preferred) < levels.index(required):
        preferred = ""
    return Locality(required, preferred, tuple(levels)) if required or preferred else None


class Section(NamedTuple):
    """A subgroup of a gang."""

    name: str
    minimum: int | None
    parent: str = ""
    min_sections: int | None = None
    locality: Locality | None = None


@dataclasses.dataclass(frozen=True)
class Layout:
    """A gang's minimum and subgroups. The default is that of pods which start one by one."""

    minimum: int = 1
    sections: tuple[Section, ...] = ()
    min_sections: int | None = None
    locality: Locality | None = None

    @classmethod
    def of_roles(cls, minimums: Mapping[str, int], total: int = 0) -> "Layout":
        """So many pods of each role, and at least `total` in all."""
        sections = [Section(name, max(count, 0)) for name, count in minimums.items() if name]
        return cls(total, (*sections, Section(OTHERS, 0)))

    @functools.cached_property
    def leaves(self) -> frozenset[str]:
        """The subgroups that hold pods."""
        return frozenset(each.name for each in self.sections) - self._children.keys()

    @functools.cached_property
    def min_tasks(self) -> int:
        """The fewest pods that meet it. A running pod is reported with no more than this."""
        return max(self._needed(Section("", self.minimum, "", self.min_sections), 0), 1)

    def write(self, out: Workload) -> None:
        if self.sections and self.min_sections is not None:
            out.min_subgroups = self.min_sections
        for each in self.sections:
            out.subgroups.add(
                name=each.name,
                parent=each.parent,
                min_tasks=each.minimum,
                min_subgroups=each.min_sections,
                topology=each.locality.message() if each.locality else None,
            )

    @functools.cached_property
    def _children(self) -> dict[str, list[Section]]:
        """A repeated or empty name is left for the service to refuse."""
        found: dict[str, list[Section]] = {}
        for each in {section.name: section for section in self.sections if section.name}.values():
            found.setdefault(each.parent, []).append(each)
        return found

    def _needed(self, section: Section, depth: int) -> int:
        children = self._children.get(section.name, []) if depth < MAX_SUBGROUP_DEPTH else []
        cheapest = sorted(self._needed(each, depth + 1) for each in children)
        return max(section.minimum or 0, sum(cheapest[: section.min_sections]))


SINGLY = Layout()
