"""kube-scheduler's figures. Its control plane is gone again before schedsvc is measured."""

from dataclasses import dataclass, field

from schedsvc_tools.bench.kubernetes import SCENARIOS, fleet
from schedsvc_tools.bench.suite import CannotRunError, Run


@dataclass
class Peer:
    bound_per_second: dict[str, float] = field(default_factory=dict)
    """By scenario."""
    decision_ms: dict[int, float] = field(default_factory=dict)
    """By the percentage of nodes to score; 0 is its own adaptive sample."""
    absence: str = ""
    """Why there are no figures, if there are none."""


def kube_scheduler(run: Run) -> Peer:
    """All that the selected benchmarks need, measured on one control plane."""
    return run.once(_measure)


def _measure(run: Run) -> Peer:
    if not run.with_peer:
        return Peer(absence="left out")
    peer = Peer()
    try:
        with fleet(run.nodes, run.pods) as cluster:
            for scenario in SCENARIOS:
                if scenario == "plain" or scenario in run.selected:
                    binding = cluster.kube_scheduler_binding(scenario)
                    peer.bound_per_second[scenario] = binding.pods_per_second
            if "decision" in run.selected:
                peer.decision_ms = {p: cluster.kube_scheduler_decision_ms(p) for p in (0, 100)}
    except CannotRunError as reason:
        peer.absence = str(reason)
    return peer
