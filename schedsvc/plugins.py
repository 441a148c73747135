"""All that a plugin or a scorer needs to import. These names are stable across releases."""

from schedsvc.model.rejection import Rejection, Remedy
from schedsvc.model.task import Shape
from schedsvc.placement.plugin import Check, Score
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState

__all__ = ["Check", "Cluster", "Horizon", "NodeState", "Rejection", "Remedy", "Score", "Shape"]
