"""Keeps the past use of queues that have a half-life."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from schedsvc.core.controller import Controller
from schedsvc.model.allocation import Allocation
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.model.past_use import Averages, PastUse
from schedsvc.model.workload import Queue
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.queue_use import NO_USE

MAX_USERS = 1000
"""Of one queue. Beyond these, those who have used least are forgotten."""
_UPDATES_PER_HALF_LIFE = 64
_SHORTEST_PERIOD_MS, _LONGEST_PERIOD_MS = 5000, 600_000
_NEGLIGIBLE = 0.01
_QUEUES = None
_EVERYONE = ""


class _Meter:
    """Adds up one queue's amounts over time, exactly, from its last update on."""

    def __init__(self, now_ms: int) -> None:
        self.since_ms = now_ms
        self.totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
        """By user: amounts times milliseconds."""
        self.readings: dict[str, tuple[int, Mapping[str, int]]] = {}

    def read(self, cluster: Cluster, queue: str, user: str, now_ms: int) -> None:
        then_ms, before = self.readings.pop(user, (now_ms, {}))
        for name, amount in before.items():
            self.totals[user][name] += amount * (now_ms - then_ms)
        use = cluster.queue_use.get(queue, NO_USE)
        if amounts := use.used if user == _EVERYONE else use.by_user.get(user):
            self.readings[user] = now_ms, amounts


class PastUses(Controller):
    """Each queue with use, present or past, has an alarm for its next update. A restart loses what
    was used since the last one, and the time without a server does not count."""

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        self._half_lives: dict[str, int] = {}
        self._meters: dict[str, _Meter] = {}
        if cluster.past_uses or any(each.usage_half_life_ms for each in cluster.queues.values()):
            self.alarms.ring(_QUEUES)

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        owners: set[tuple[str, str]] = set()
        for old, new in changes:
            if type(new or old) is Queue:
                if self._half_lives or (type(new) is Queue and new.usage_half_life_ms):
                    self.alarms.ring(_QUEUES)
            elif self._half_lives and type(new) is Allocation:
                both = (each.terms for each in (old, new) if type(each) is Allocation)
                owners.update((terms.queue, terms.user) for terms in both)
        for queue, user in sorted(owners):
            for name in filter(self._half_lives.__contains__, cluster.lineage(queue)):
                for each in {_EVERYONE, user}:
                    self._meter(name, now_ms).read(cluster, name, each, now_ms)

    def _meter(self, queue: str, now_ms: int) -> _Meter:
        if queue not in self._meters:
            self._meters[queue] = _Meter(now_ms)
            period_ms = self._half_lives[queue] // _UPDATES_PER_HALF_LIFE
            period_ms = min(max(period_ms, _SHORTEST_PERIOD_MS), _LONGEST_PERIOD_MS)
            # On the beat, so that queues with one half-life are updated in one commit.
            self.alarms.set(queue, now_ms - now_ms % period_ms + period_ms)
        return self._meters[queue]

    def run(self, draft: Draft) -> Steps[None]:
        for queue in self.alarms.take():
            yield from (
                self._review_queues(draft) if queue is _QUEUES else self._update(draft, queue)
            )

    def _review_queues(self, draft: Draft) -> Steps[None]:
        cluster, self._half_lives = draft.cluster, {}
        for name in sorted(cluster.queues):
            above = filter(None, map(cluster.queues.get, cluster.lineage(name)))
            if half_life_ms := next(filter(None, (e.usage_half_life_ms for e in above)), None):
                self._half_lives[name] = half_life_ms
                if name not in self._meters:
                    yield from self._start(draft, name)
            yield
        for name in sorted({*self._meters, *cluster.past_uses} - self._half_lives.keys()):
            self._meters.pop(name, None)
            self.alarms.set(name, None)
            draft.remove(PastUse(name, ()))
            yield

    def _start(self, draft: Draft, queue: str) -> Steps[None]:
        cluster = draft.cluster
        if queue in cluster.queue_use or queue in cluster.past_uses:
            for user in (_EVERYONE, *cluster.queue_use.get(queue, NO_USE).by_user):
                self._meter(queue, draft.now_ms).read(cluster, queue, user, draft.now_ms)
                yield

    def _update(self, draft: Draft, queue: str) -> Steps[None]:
        cluster, meter, now_ms = draft.cluster, self._meters.pop(queue), draft.now_ms
        for user in list(meter.readings):
            meter.read(cluster, queue, user, now_ms)
            yield
        old, span_ms = cluster.past_uses.get(queue) or PastUse(queue, ()), now_ms - meter.since_ms
        kept = 0.5 ** (span_ms / self._half_lives[queue])
        before, after = {_EVERYONE: old.used, **dict(old.by_user)}, {}
        for user in {*before, *meter.totals}:
            if averages := _blended(before.get(user, ()), kept, meter.totals[user], span_ms):
                after[user] = averages
            yield
        if used := after.pop(_EVERYONE, ()):
            draft.put(PastUse(queue, used, _largest(after, dict(used))))
        else:
            draft.remove(old)
        yield from self._start(draft, queue)


def _blended(old: Averages, kept: float, totals: Mapping[str, int], span_ms: int) -> Averages:
    """`kept` is what the old averages weigh beside the mean of the last span."""
    amounts = {
        name: kept * amount for name, amount in old if amount > _NEGLIGIBLE or totals.get(name)
    }
    for name, total in totals.items():
        if total:
            amounts[name] = amounts.get(name, 0) + (1 - kept) * total / span_ms
    return tuple(sorted(amounts.items()))


def _largest(
    by_user: Mapping[str, Averages], whole: Mapping[str, float]
) -> tuple[tuple[str, Averages], ...]:
    def part(user: str) -> tuple[float, str]:
        return max(amount / (whole.get(name) or 1) for name, amount in by_user[user]), user

    return tuple((user, by_user[user]) for user in sorted(heapq.nlargest(MAX_USERS, by_user, part)))
