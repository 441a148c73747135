"""What must hold of every durable state, counted from its records."""

from collections import Counter

from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import finish
from schedsvc.state.audit import audit
from tests.faults.simulation.manager import BLUE_CPU_LIMIT

_STATES_PER_AUDIT = 8


class Checks:
    def __init__(self):
        self.cancelled = {}
        """The revision at which each workload was."""
        self.evictions = set()
        self.history = {}
        """The records of each revision that some replica has shown."""
        self._answered = []

    def scheduled(self, workloads, reply):
        placed = Counter(each.name.rpartition("-")[0] for each in reply.placements)
        for each in workloads:
            least = each.terms.min_tasks or len(each.tasks)
            assert not 0 < placed[each.name] < least, f"gang {each.name} was placed in part"
        self.answered(reply.placements)

    def answered(self, placements):
        self._answered += [each.allocation_id for each in placements]

    def state(self, cluster):
        records = frozenset(cluster.records())
        known = self.history.setdefault(cluster.revision, records)
        assert known == records, f"replicas differ at revision {cluster.revision}"
        if len(self.history) % _STATES_PER_AUDIT == 0:
            self.audit(cluster)
        staying = [e for e in cluster.allocations.values() if e.state is not State.STOPPING]
        blue = sum(dict(e.task.shape.resources)["cpu"] for e in staying if _is_bound_by_blue(e))
        assert blue <= 1000 * BLUE_CPU_LIMIT, "a queue is over its limit"
        for each in staying:
            is_cancelled = self.cancelled.get(each.workload, cluster.revision) < cluster.revision
            assert not is_cancelled, f"{each.task.name} lives though its workload was cancelled"
        for each in cluster.stopping.values():
            if each.evicted:
                assert not each.terms.non_preemptible, f"{each.task.name} may not be evicted"
                self.evictions.add(each.id)

    def audit(self, cluster):
        assert finish(audit(cluster)).drift == []

    def nothing_was_lost(self, cluster):
        self.audit(cluster)
        for identifier in self._answered:
            has_ended = cluster.deleted_at(Allocation, identifier) is not None
            assert has_ended or identifier in cluster.allocations, f"{identifier} was lost"


def _is_bound_by_blue(allocation):
    """One whose eviction was refused is a fact, which no limit can refuse."""
    return allocation.terms.queue == "blue" and not allocation.protected_until_ms
