"""The plugins and scorers that are in force."""

from collections.abc import Mapping, Sequence

import numpy as np

from schedsvc.model.memo import memo, weight
from schedsvc.model.task import Shape
from schedsvc.placement.compiled_task import CompiledTask
from schedsvc.placement.devices import devices
from schedsvc.placement.plugin import Plugin, Scorer
from schedsvc.placement.plugins.availability import Availability
from schedsvc.placement.plugins.host_ports import host_ports
from schedsvc.placement.plugins.node_affinity import node_affinity
from schedsvc.placement.plugins.node_name import node_name
from schedsvc.placement.plugins.resources import resources
from schedsvc.placement.plugins.taints import Taints
from schedsvc.placement.plugins.task_affinity import affinity, anti_affinity
from schedsvc.placement.plugins.topology_spread import topology_spread
from schedsvc.placement.scorers import fullness, preferences
from schedsvc.placement.scorers.waste.learning import Learner
from schedsvc.placement.scorers.waste.score import expected_waste
from schedsvc.placement.volumes import volumes
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon

DEFAULT_POLICY = "expected-waste"

# A node is rejected for the first check that fails, so those that no eviction can mend come first.
_FIXED_FACTS: tuple[Plugin, ...] = (Availability, node_name, node_affinity, Taints)
_ROOM: tuple[Plugin, ...] = (volumes, devices, resources, host_ports)
_NEIGHBOURS: tuple[Plugin, ...] = (affinity, topology_spread, anti_affinity)

_POLICIES: Mapping[str, Scorer] = {
    "binpack": fullness.binpack,
    "spread": fullness.spread,
    "expected-waste": expected_waste,
}
_PREFERENCES: tuple[Scorer, ...] = (
    preferences.preferred_nodes,
    preferences.AvoidedTaints,
    preferences.preferred_neighbours,
    preferences.preferred_spread,
)
_COMPILED_MIB = 48
_BYTES_PER_COMPILED_TASK = 4096


def _size_of_compiled(task: CompiledTask) -> int:
    return _BYTES_PER_COMPILED_TASK + weight(task.shape)


class Rules:
    """Compiles a task's shape into the checks and scores that apply to it."""

    def __init__(
        self,
        plugins: Sequence[Plugin] = (),
        policies: Mapping[str, Scorer] | None = None,
        default_policy: str = DEFAULT_POLICY,
    ) -> None:
        """Users' plugins run after the built-in ones; their scorers are policies to choose from."""
        self._plugins = (*_FIXED_FACTS, *_ROOM, *_NEIGHBOURS, *plugins)
        self.policies = {**_POLICIES, **(policies or {})}
        if default_policy not in self.policies:
            known = ", ".join(sorted(self.policies))
            raise ValueError(f"unknown node policy {default_policy!r}; there are {known}")
        self._default = self.policies[default_policy]
        self.compiled = memo(_COMPILED_MIB, _size_of_compiled)(self._compile)
        """The `CompiledTask` of a shape at a horizon."""

    def learner(self, draft: Draft) -> Learner:
        """Node policies learn from each commit. This lets them learn during a long one too."""
        return Learner(draft)

    def has_preferences(self, cluster: Cluster, shape: Shape) -> bool:
        """Whether a task could like one node better than another, whatever the node policy says."""
        scores = filter(None, (scorer(shape, Horizon.NOW) for scorer in _PREFERENCES))
        every = np.ones(len(cluster.nodes), np.bool_)
        return any(not each.local or each.rate_all(cluster, every).any() for each in scores)

    def _compile(self, shape: Shape, horizon: Horizon) -> CompiledTask:
        # A stored task may name a policy that has since been uninstalled.
        scorers = (self.policies.get(shape.node_policy, self._default), *_PREFERENCES)
        checks = [check for plugin in self._plugins if (check := plugin(shape, horizon))]
        return CompiledTask(shape, horizon, checks, scorers)
