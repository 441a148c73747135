"""What a timer ends: holds that have lapsed, and gangs that stay under their minimum."""

from schedsvc.model.allocation import Allocation
from schedsvc.model.base import Steps
from schedsvc.model.workload import Hold
from schedsvc.placement import lifecycle
from schedsvc.planning.preemption.pool import gang_minimum
from schedsvc.planning.workloads import members_of
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft


def next_change_ms(hold: Hold) -> int:
    return hold.rest_until_ms if hold.resting else hold.lapse_ms


def age_holds(draft: Draft) -> None:
    for _, hold in sorted(draft.cluster.holds.items()):
        if hold.rest_until_ms <= draft.now_ms:
            draft.remove(hold)
        elif next_change_ms(hold) <= draft.now_ms:
            draft.put(hold, resting=True)


def stranded_members(cluster: Cluster, name: str) -> list[Allocation]:
    """The members of an enqueued gang that is under its minimum, as far as they may be evicted."""
    workload = cluster.workloads.get(name)
    live = members_of(cluster, name, workload.manager) if workload else []
    if not (workload and live) or len(live) + workload.finished >= gang_minimum(cluster, live):
        return []
    return sorted((m for m in live if not m.terms.non_preemptible), key=lambda member: member.id)


def evict_stranded(draft: Draft, name: str) -> Steps[None]:
    for member in stranded_members(draft.cluster, name):
        lifecycle.stop(draft, member, f"gang {name} has stayed under its minimum", evict=True)
        yield
