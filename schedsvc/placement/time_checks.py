"""The checks that depend on how long a task would run, for every path that places work."""

from schedsvc.model.allocation import Assignment
from schedsvc.placement.plugin import Check
from schedsvc.placement.plugins.holds import hold_checks
from schedsvc.placement.plugins.windows import window_checks
from schedsvc.placement.rules import Rules
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon


def time_checks(
    cluster: Cluster, rules: Rules, horizon: Horizon, member: Assignment, now_ms: int
) -> tuple[Check, ...]:
    """Holds keep room, so they say nothing of empty nodes. Windows bind even there."""
    windows = window_checks(cluster, member, now_ms)
    if horizon is Horizon.EMPTY:
        return windows
    return windows + hold_checks(cluster, rules, horizon, member, now_ms)
