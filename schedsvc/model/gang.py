"""What binds the members of a gang: subgroups with their minimums, a topology, and ranks."""

import re
from collections.abc import Iterator
from typing import TypeAlias

from schedsvc.model.base import DEFAULT, Record, Value
from schedsvc.model.memo import memo
from schedsvc.model.task import DEFAULT_TERMS, Task, Terms

ROOT = ""
"""In place of a subgroup's name: the gang as a whole."""

RankKey: TypeAlias = tuple[int, str, str, bool]

_DIGITS = re.compile(r"0*([0-9]+)")
_UNRANKED = 2**31


class Topology(Value, frozen=True):
    """Node labels whose values make domains, and the domains that tasks keep within."""

    levels: tuple[str, ...]
    """Widest first. It holds the required and the preferred level, in that order."""
    required_level: str = ""
    preferred_level: str = ""

    @property
    def required_keys(self) -> tuple[str, ...]:
        """The labels that name a domain of the required level: two zones may each have a rack 1."""
        level = self.required_level
        return self.levels[: self.levels.index(level) + 1] if level else ()


class Subgroup(Value, frozen=True):
    """A part of a gang. It holds either tasks or other subgroups."""

    name: str
    parent: str = ROOT
    min_tasks: int | None = None
    """Of the tasks in it or below it. On record, only one that holds subgroups can have None."""
    min_subgroups: int | None = None
    """None means all."""
    topology: Topology | None = None


class Subgroups(Value, frozen=True, cache_hash=True):
    """All the subgroups of one gang, in the order given."""

    groups: tuple[Subgroup, ...]
    min_subgroups: int | None = None
    """Of those without a parent. None means all."""


class ScheduledGang(Record, frozen=True):
    """What a `Workload` says of an enqueued gang, for one that Schedule or a plan began.

    It is kept while the gang has allocations.
    """

    name: str
    terms: Terms = DEFAULT_TERMS
    topology: Topology | None = None
    subgroups: Subgroups | None = None
    manager: str = DEFAULT
    enqueue_ms: int = 0
    ticket: int = 0

    @property
    def key(self) -> str:
        return self.key_of(self.name, self.manager)

    @staticmethod
    def key_of(name: str, manager: str) -> str:
        return f"{manager}\n{name}"  # No name holds a control character.


class SucceededTask(Record, frozen=True):
    """A member that has ended well. It counts towards the minimum while its gang lives."""

    task_key: str
    subgroup: str = ROOT
    workload: str = ""
    manager: str = DEFAULT

    @property
    def key(self) -> str:
        return self.key_of(self.task_key, self.workload, self.manager)

    @staticmethod
    def key_of(task_key: str, workload: str, manager: str) -> str:
        return f"{manager}\n{workload}\n{task_key}"


class GangTree:
    """A gang and its subgroups as one tree, whose root is a subgroup named `ROOT`.

    Get it with `tree_of`. The root's `min_tasks` is in the gang's terms, and not here.
    """

    def __init__(self, topology: Topology | None, subgroups: Subgroups | None) -> None:
        root = Subgroup(ROOT, ROOT, None, subgroups.min_subgroups if subgroups else None, topology)
        parts = subgroups.groups if subgroups else ()
        self.groups = {each.name: each for each in (root, *parts)}
        self.children: dict[str, list[str]] = {name: [] for name in self.groups}
        for each in parts:
            self.children[each.parent].append(each.name)
        self.has_topology = any(each.topology for each in self.groups.values())

    def path(self, name: str) -> list[str]:
        """A subgroup, then those that hold it. An unknown one lies directly in the root."""
        names = [name if name in self.groups else ROOT]
        while names[-1] != ROOT:
            names.append(self.groups[names[-1]].parent)
        return names

    def descendants(self, name: str) -> Iterator[str]:
        """Each comes before those below it."""
        for child in self.children[name]:
            yield child
            yield from self.descendants(child)

    def leaves(self, name: str) -> Iterator[str]:
        """The subgroups at or below this one that hold tasks."""
        if not self.children[name]:
            yield name
        for child in self.children[name]:
            yield from self.leaves(child)

    def min_subgroups(self, name: str) -> int:
        stated = self.groups[name].min_subgroups
        return len(self.children[name]) if stated is None else stated


tree_of = memo(16, lambda tree: 300 * len(tree.groups))(GangTree)


def rank_order(task: Task) -> RankKey:
    """Sorts tasks by rank, then by name with its numbers compared as numbers."""
    key = task.key
    natural = _DIGITS.sub(lambda digits: f"{len(digits[1]):03}{digits[1]}", key)
    return _UNRANKED if task.rank is None else task.rank, natural, key, task.canary
