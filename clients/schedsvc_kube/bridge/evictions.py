"""Evicts the victims of one decision: all of them, or none.

The Eviction API takes one pod at a time, and a budget or a webhook may refuse any of them. So it is
first asked about each in a dry run. A dry run uses up no budget, so the budgets are counted too.
"""

import asyncio
import collections
from collections.abc import Sequence
from typing import NamedTuple

import structlog

from schedsvc_kube.bridge import metrics
from schedsvc_kube.bridge.api import Api, ApiError, pod_path, read_again
from schedsvc_kube.bridge.cluster import Cluster
from schedsvc_kube.bridge.reporter import Reporter
from schedsvc_kube.objects import Pod

ATTEMPTS = 4
_log = structlog.get_logger()


class Victim(NamedTuple):
    """A pod to evict, and the service's reason."""

    pod: Pod
    why: str


class Evictions:
    """A budget's status lags behind its pods, so even its refusal is tried again for a moment."""

    def __init__(self, api: Api, cluster: Cluster, reporter: Reporter) -> None:
        self._api, self._budgets, self._reporter = api, cluster.budgets, reporter

    async def evict_together(self, victims: Sequence[Victim]) -> dict[str, str]:
        """Returns why those that stay do, by their keys."""
        obstacle = await self._obstacle(victims) if len(victims) > 1 else ""
        # A budget can still be used up by someone else. If it is, let that cost nobody else.
        covered = self._covered(victims)
        guarded = {pod.key for pods in covered.values() for pod in pods}
        refusals: dict[str, str] = {}
        for first in (True, False):
            turn = [victim for victim in victims if (victim.pod.key in guarded) is first]
            answers = [obstacle] * len(turn) if obstacle else await self._evict_each(turn)
            refusals |= {v.pod.key: why for v, why in zip(turn, answers, strict=True) if why}
            obstacle = obstacle or next(iter(refusals.values()), "")
        metrics.EVICTIONS.labels("evicted").inc(len(victims) - len(refusals))
        metrics.EVICTIONS.labels("refused").inc(len(refusals))
        if refusals:
            _log.info("an eviction was refused", pods=len(refusals), error=obstacle)
        return refusals

    async def _obstacle(self, victims: Sequence[Victim]) -> str:
        checks = [self._overdrawn(key, pods) for key, pods in self._covered(victims).items()]
        checks += (self._evict(victim, dry_run=True) for victim in victims)
        return next(filter(None, await asyncio.gather(*checks)), "")

    def _covered(self, victims: Sequence[Victim]) -> dict[str, list[Pod]]:
        """The victims by the key of the budget that covers them."""
        covered = collections.defaultdict(list)
        namespaces = {victim.pod.metadata.namespace for victim in victims}
        for key, budget in self._budgets.objects.items():
            if budget.metadata.namespace in namespaces:
                for pod, _ in victims:
                    if budget.covers(pod):
                        covered[key].append(pod)
        return covered

    async def _overdrawn(self, key: str, pods: Sequence[Pod]) -> str:
        needed = sum(bool(pod.ready) for pod in pods)
        for attempt in range(ATTEMPTS):
            await asyncio.sleep(attempt / 2)
            budget = self._budgets.objects.get(key)
            if budget is None or needed <= (allowed := budget.status.disruptions_allowed):
                return ""
        return f"the disruption budget {key} allows {allowed} of {needed} evictions"

    async def _evict_each(self, victims: Sequence[Victim]) -> list[str]:
        return await asyncio.gather(*map(self._evict, victims))

    async def _evict(self, victim: Victim, dry_run: bool = False) -> str:
        """Returns the reason if the eviction is refused."""
        pod, metadata = victim.pod, victim.pod.metadata
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": metadata.name, "namespace": metadata.namespace},
            "deleteOptions": {"preconditions": {"uid": metadata.uid}},
        }
        path = f"{pod_path(pod.key)}/eviction" + "?dryRun=All" * dry_run
        for attempt in range(ATTEMPTS):
            await asyncio.sleep(attempt / 2)
            try:
                await self._api.post(path, eviction)
            except ApiError as error:
                refusal = f"{pod.key}: {error}"
                current = await read_again(self._api, pod)
                if current is None or current.terminating:
                    return ""
                if not (error.transient or error.status == 409):
                    break
            else:
                if not dry_run:
                    self._reporter.event(pod, "Preempted", victim.why or "evicted for other work")
                return ""
        return refusal
