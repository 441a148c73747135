"""The controller of the pending queue."""

from collections.abc import Sequence

import structlog

from schedsvc.engine.controller import Controller
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.placement.rules import Rules
from schedsvc.planning.backlog.serving import Pass
from schedsvc.planning.backlog.waking import Backlog
from schedsvc.planning.workloads import tidy
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft

log = structlog.get_logger()


class PendingQueue(Controller):
    def __init__(self, rules: Rules) -> None:
        self._rules = rules

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        self._backlog = Backlog(cluster)

    def react(self, draft: Draft, changes: Sequence[Change]) -> Steps[None]:
        if draft.cluster.workloads:
            yield from tidy(draft, changes)

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        self._backlog.observe(cluster, changes)

    def due_in_ms(self, cluster: Cluster, now_ms: int) -> int | None:
        return self._backlog.due_in_ms(now_ms)

    def run(self, draft: Draft) -> Steps[None]:
        return Pass(draft, self._rules, self._backlog, _log_fault).run()


def _log_fault(workload: str) -> None:
    log.exception("the attempt to place a workload failed", workload=workload)
