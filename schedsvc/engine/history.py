"""The history's way into the store, and out again."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from schedsvc.codec.history import Account, account_of, encode_event, name_hash, tags_of
from schedsvc.core.history.stories import run_of
from schedsvc.engine.accounting import HourlySums, Periods, PeriodUse, use_by_period
from schedsvc.model.allocation import Allocation
from schedsvc.model.base import Steps
from schedsvc.model.history import HistoryEvent
from schedsvc.placement.lifecycle import NOT_LAUNCHED
from schedsvc.state.cluster import Cluster
from schedsvc.store.history import EventRow, HistoryRows, UsageRow


def rows_of(events: Iterable[HistoryEvent]) -> Steps[HistoryRows]:
    rows, sums = [], HourlySums()
    for event in events:
        keys = name_hash(event.workload), tags_of(event.queue, event.queues_above, event.user)
        rows.append(EventRow(event.time_ms, int(event.kind), *keys, encode_event(event)))
        sums.add(event)
        yield
    return HistoryRows(rows, sums.rows())


def live_usage(cluster: Cluster, stored: set[str], now_ms: int) -> Steps[list[UsageRow]]:
    """As if every assigned allocation ended now, except those whose end is `stored` already."""
    sums, paid_claims = HourlySums(), set[str]()
    for each in _oldest_claim_users_first(cluster):
        if each.state not in NOT_LAUNCHED and each.id not in stored:
            run = replace(run_of(each, now_ms, paid_claims), evicted=False, lost_its_work=False)
            queue, *above = cluster.lineage(each.terms.queue)
            sums.add_run(Account(queue, each.terms.user, "", tuple(above)), run, now_ms)
        yield
    return sums.rows()


def _oldest_claim_users_first(cluster: Cluster) -> Iterator[Allocation]:
    """A shared claim counts for the first of its users that is met."""
    users = {each.id: each for users in cluster.claim_users.values() for each in users.values()}
    yield from sorted(users.values(), key=lambda each: (each.start_ms, each.id))
    yield from (each for each in cluster.allocations.values() if each.id not in users)


def use_by_account(
    rows: Iterable[UsageRow], periods: Periods
) -> Steps[list[tuple[Account, PeriodUse]]]:
    by_label: defaultdict[str, list[UsageRow]] = defaultdict(list)
    for row in rows:
        by_label[row.label].append(row)
    found = []
    for label, own in by_label.items():
        account = account_of(label)
        found += [(account, use) for use in use_by_period(own, periods)]
        yield
    return found
