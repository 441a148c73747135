"""All that a plugin or a scorer needs to import.

These names are stable across releases, with the members that docs/plugins.md lists.
"""

from schedsvc.model.allocation import Allocation, State
from schedsvc.model.rejection import Rejection, Remedy, Unit
from schedsvc.model.task import Shape
from schedsvc.placement.plugin import Check, Failures, Score
from schedsvc.placement.traits import ClusterEvent, Traits
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState
from schedsvc.state.table import Floats, Ints, Mask, NodeTable

__all__ = [
    "Allocation",
    "Check",
    "Cluster",
    "ClusterEvent",
    "Failures",
    "Floats",
    "Horizon",
    "Ints",
    "Mask",
    "NodeState",
    "NodeTable",
    "Rejection",
    "Remedy",
    "Score",
    "Shape",
    "State",
    "Traits",
    "Unit",
]
