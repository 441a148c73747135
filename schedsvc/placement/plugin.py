"""What a plugin and a scorer are.

A plugin compiles a task's shape once, into a check. The check then judges nodes any number of
times, for any cluster, so it keeps nothing of a cluster and changes nothing.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from typing import TypeAlias

import numpy as np

from schedsvc.model.allocation import Allocation
from schedsvc.model.nomination import ANYTHING, Obstacle, scrambled
from schedsvc.model.rejection import Rejection
from schedsvc.model.task import Shape
from schedsvc.placement.shortfall import Lack
from schedsvc.placement.topology_counts import DomainLimit
from schedsvc.placement.traits import OF_NODE_FACTS, OF_ROOM, Traits
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Floats, Ints, Mask

Failures: TypeAlias = Iterable[tuple[Rejection, Mask]]


class Check(ABC):
    """One plugin's test of nodes for one shape."""

    local = False
    """The verdict on a node depends on that node's state alone, so it is cached until the node
    changes. Namespace labels and device classes may be read too."""
    may_look_node_up = True
    """A local check might read its node through the cluster, and not as it is given. A run of tasks
    lets the cluster lag, so such a check's tasks are placed one by one."""

    def inputs(self, cluster: Cluster) -> object:
        """The definitions that a local check reads. Its cached verdicts go when this changes."""
        return cluster.definitions()

    @abstractmethod
    def reject(self, cluster: Cluster, node: NodeState) -> Rejection | None:
        """Why the task cannot go on this node, or None if it can."""

    def passes(self, cluster: Cluster, node: NodeState) -> bool:
        """Whether `reject` gives None. Override it where wording the reason is the costly part."""
        return self.reject(cluster, node) is None

    def failures(self, cluster: Cluster) -> Failures:
        """The same verdicts for all the table's rows: each reason with the rows that it rejects.

        Masks may overlap; the first that has a row must give the reason that `reject` gives.
        Override this to be fast.
        """
        table = cluster.table()
        masks: defaultdict[Rejection, Mask] = defaultdict(lambda: np.zeros(len(table), np.bool_))
        for row, node in enumerate(table.states):
            if rejection := self.reject(cluster, node):
                masks[rejection.general()][row] = True
        return masks.items()

    def rejected_rows(self, cluster: Cluster) -> Iterable[Mask]:
        """The rows of `failures`, without reasons. Override it if fewer masks can say as much."""
        return [mask for _, mask in self.failures(cluster)]

    def domain_limits(self, cluster: Cluster) -> Iterable[DomainLimit] | None:
        """For a check that is not local: limits that give all its verdicts, or None if none could.

        They must hold while work arrives that brings no new anti-affinity term.
        """
        return None

    def precheck(self, cluster: Cluster) -> Rejection | None:
        """A cause that rules out every node. `reject` must give it too."""
        return None

    def candidates(self, cluster: Cluster) -> frozenset[str] | None:
        """The only nodes that could pass, or None if that is not known. It is a hint to callers:
        `reject` must refuse the others too."""
        return None

    def planning_traits(self, cluster: Cluster) -> Traits:
        """What planners may assume of this check. The default is safe for any check."""
        return Traits(reads_other_nodes=not self.local)

    def labels_read(self, cluster: Cluster) -> Iterable[str] | None:
        """If it reads tasks' labels: the only keys that it looks at, or None for any."""
        return None

    def exclusive_levels(self, cluster: Cluster) -> Iterable[str]:
        """Node labels in each of whose domains it lets at most one task of this shape run."""
        return ()

    def names_used(self) -> Iterable[str]:
        """The records that the task names, and that others placed with it could name too."""
        return ()

    def anonymized(self, cluster: Cluster, shape: Shape, shared: Container[str]) -> Shape:
        """A key under which tasks are alike if they differ only in the names of records that each
        has to itself. `shared` are the `names_used` by more than one of the tasks."""
        return shape

    def most_per_node(self, cluster: Cluster, shared: Container[str]) -> Iterable[Ints]:
        """Upper bounds, by row, on how many tasks with one `anonymized` shape a node could take."""
        return ()

    def shortfalls(self, cluster: Cluster, node: NodeState, count: int) -> Iterable[Lack]:
        """What must leave before the node could pass for so many tasks. It only saves trials."""
        return ()

    def in_the_way(self, cluster: Cluster, node: NodeState) -> Iterable[Allocation]:
        """The work whose eviction could help, once the node is rejected with `Remedy.EVICTION`.

        It may name too many, at the cost of a longer search, but never too few.
        """
        return (node.allocations if self.local else cluster.allocations).values()

    def obstacle(self, cluster: Cluster, node: NodeState) -> Obstacle:
        """What must change before a node that is rejected can pass. A WAITING task is not verified
        again until then. The default follows from `planning_traits`."""
        anywhere = self.planning_traits(cluster).reads_other_nodes
        return ANYTHING if anywhere else Obstacle(node=node.name)


def one_of(conflicts: Iterable[Allocation]) -> Obstacle:
    """The obstacle where each of these allocations alone rules a node out."""
    return Obstacle(allocation=min((each.id for each in conflicts), key=scrambled))


class NodeFactCheck(Check):
    """A check that reads only what the node reports."""

    local = True
    may_look_node_up = False

    def inputs(self, cluster: Cluster) -> object:
        return None

    def planning_traits(self, cluster: Cluster) -> Traits:
        return OF_NODE_FACTS


class RoomCheck(Check):
    """A check that reads what the node has, and what is taken of it."""

    local = True
    may_look_node_up = False

    def inputs(self, cluster: Cluster) -> object:
        return None

    def planning_traits(self, cluster: Cluster) -> Traits:
        return OF_ROOM


class Score(ABC):
    """One scorer's rating of nodes for one shape. Higher is better, and a node's ratings add up.

    A node policy rates from 0 to 1. A preference that a task states is worth more than that.
    """

    local = False
    may_look_node_up = True
    """Both are as for a check."""

    def inputs(self, cluster: Cluster) -> object:
        """As for a check."""
        return cluster.definitions()

    @abstractmethod
    def rate(self, cluster: Cluster, node: NodeState) -> float:
        """A finite rating. It is asked only about nodes that passed the local checks."""

    def rate_all(self, cluster: Cluster, feasible: Mask) -> Floats:
        """The same ratings, to the last bit, for the table's rows. Rows that are not feasible may
        hold any finite number. Override this to be fast."""
        states = cluster.table().states
        ratings = np.zeros(len(states))
        for row in np.flatnonzero(feasible).tolist():
            ratings[row] = self.rate(cluster, states[row])
        return ratings


Plugin: TypeAlias = Callable[[Shape, Horizon], Check | None]
"""Returns None if it has nothing to check, and is then skipped."""

Scorer: TypeAlias = Callable[[Shape, Horizon], Score | None]
