"""Finds what is surely a mistake in queues. They are put all the same: nodes may yet come."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from difflib import get_close_matches

from schedsvc.model import limits
from schedsvc.model.base import Amounts, Steps
from schedsvc.model.quota_key import amount_of, parts_of, promised
from schedsvc.model.workload import Queue
from schedsvc.placement.supply import fleet_totals, unit_of
from schedsvc.state.cluster import Cluster


def warnings_about(cluster: Cluster, queues: Sequence[Queue]) -> Steps[list[str]]:
    """The mistakes that these queues, which have just been put, have a part in."""
    warnings: dict[str, None] = {}
    for warning in _Review(cluster).findings(queues):
        if warning:
            warnings[warning] = None
            if len(warnings) == limits.MAX_WARNINGS:
                break
        yield
    return list(warnings)


class _Review:
    """Its methods yield a warning, or None for a check that found nothing."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._fleet = cluster, fleet_totals(cluster)
        self._children: defaultdict[str, list[Queue]] = defaultdict(list)

    def findings(self, queues: Sequence[Queue]) -> Iterator[str | None]:
        for queue in self._cluster.queues.values():
            if queue.quota:
                self._children[queue.parent].append(queue)
            yield None
        for queue in sorted(queues, key=lambda queue: queue.name):
            yield from self._unknown_keys(queue)
            yield from self._over_caps(queue.limit, "its limit", [queue])
        parents = {queue.name for queue in queues} | {q.parent for q in queues if q.quota}
        for parent in sorted(parents & self._children.keys()):
            yield from self._oversold(parent, sorted(self._children[parent], key=lambda q: q.name))

    def _unknown_keys(self, queue: Queue) -> Iterator[str | None]:
        """With no node registered, no key is more suspect than another."""
        for key, _ in (*queue.quota, *queue.limit, *queue.user_limit) if self._fleet else ():
            if self._is_known(key):
                yield None
                continue
            known = {name.casefold(): name for name in self._fleet}
            close = get_close_matches(key.casefold(), sorted(known), 1, 0.8)
            hint = f"; did you mean {known[close[0]]}?" if close else ""
            yield f"queue {queue.name}: no node has {key}{hint}"

    def _is_known(self, key: str) -> bool:
        return not self._fleet.keys().isdisjoint(parts_of(key))

    def _oversold(self, parent: str, children: Sequence[Queue]) -> Iterator[str | None]:
        if record := self._cluster.queues.get(parent):
            yield from self._over_caps(record.quota, f"the quota of queue {parent}", children)
            yield from self._over_caps(record.limit, f"the limit of queue {parent}", children)
        keys = sorted({key for child in children for key, _ in child.quota if self._is_known(key)})
        there = tuple((key, amount_of(key, self._fleet)) for key in keys)
        yield from self._over_caps(there, "what the fleet has", children)

    def _over_caps(self, caps: Amounts, what: str, queues: Sequence[Queue]) -> Iterator[str | None]:
        """Quotas that pass a cap: each that does so alone, or else all of them together."""
        for key, most in caps:
            total, alone = 0, False
            for queue in queues:
                total += (amount := promised(key, queue.quota))
                alone |= amount > most
                whose = f"queue {queue.name}: its quota of {key} is"
                yield self._excess(whose, key, amount, what, most)
            if not alone:
                among = f"below {queues[0].parent}" if queues[0].parent else "at the top"
                whose = f"the quotas of {key} of the queues {among} add up to"
                yield self._excess(whose, key, total, what, most)

    def _excess(self, whose: str, key: str, amount: int, what: str, most: int) -> str | None:
        if amount <= most:
            return None
        show = unit_of(self._cluster, key).format
        return f"{whose} {show(amount)}, more than {what}, {show(most)}"
