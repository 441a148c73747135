"""What planners may assume of a rule. They ask this, never a shape's fields or a plugin's name."""

import enum
from collections.abc import Iterable
from typing import NamedTuple


class ClusterEvent(enum.IntEnum):
    """A kind of change. Whatever one of these could make possible, those after it could too."""

    ARRIVAL = 1
    """Work was placed."""
    DEPARTURE = 2
    """Work has left or been told to, or what it holds has changed."""
    FACTS = 3
    """A node, queue or definition has changed."""


class Traits(NamedTuple):
    """The defaults assume nothing. Each other value lets planners skip work, and must be true."""

    reads_labels: bool = True
    """The verdict depends on tasks' labels. If not, tasks that differ only in those are alike."""
    reads_other_nodes: bool = True
    """Work that comes to or leaves one node can change the verdict on another."""
    relents_on: ClusterEvent = ClusterEvent.ARRIVAL
    """The least change that could turn a rejection into a pass."""

    @property
    def order_matters(self) -> bool:
        """Whether tasks that are alike may fit in one order of nodes and not in another."""
        return self.reads_other_nodes or self.relents_on is ClusterEvent.ARRIVAL


OF_NODE_FACTS = Traits(False, False, ClusterEvent.FACTS)
"""A rule that reads only what the node reports."""
OF_ROOM = Traits(False, False, ClusterEvent.DEPARTURE)
"""A rule that also reads what is taken of the node."""


def combined(traits: Iterable[Traits]) -> Traits:
    """What holds for several rules together."""
    labels, other_nodes, events = zip(OF_NODE_FACTS, *traits, strict=True)
    return Traits(any(labels), any(other_nodes), min(events))
