"""Whole devices, shares and claims: one mechanism with one allocator."""

from collections.abc import Sequence

from schedsvc.model.device import Claim, DeviceGrant
from schedsvc.model.rejection import Rejection
from schedsvc.model.task import Shape
from schedsvc.placement.plugin import Check, Score
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon
from schedsvc.state.node_state import NodeState


class DeviceCheck(Check):
    def choose(
        self,
        cluster: Cluster,
        node: NodeState,
        named: tuple[DeviceGrant, ...],
        scores: Sequence[Score],
    ) -> tuple[DeviceGrant, ...] | Rejection:
        """The grants for the task and all its claims; exactly the `named` devices, if any."""
        raise NotImplementedError


def devices(shape: Shape, horizon: Horizon) -> DeviceCheck | None:
    if shape.devices or shape.claims:
        raise NotImplementedError
    return None


def reported_grants(
    cluster: Cluster, node: str, shape: Shape, named: tuple[DeviceGrant, ...]
) -> tuple[DeviceGrant, ...]:
    """The grants to record for work that is reported as running. It never refuses."""
    raise NotImplementedError


def reported_claim_grants(cluster: Cluster, claim: Claim) -> tuple[DeviceGrant, ...]:
    """The grants to record for a claim that is reported as allocated. It never refuses."""
    raise NotImplementedError


def selector_problem(expression: str) -> str | None:
    """Why a CEL selector does not compile, if it does not."""
    raise NotImplementedError
