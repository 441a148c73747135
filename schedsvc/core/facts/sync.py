"""Applies a manager's whole truth as of a revision. Whatever changed after that revision wins."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from schedsvc.core import node_manager
from schedsvc.core.facts import definitions
from schedsvc.core.facts.ownership import check_owner
from schedsvc.core.facts.reports import record_fact
from schedsvc.core.write import check_epoch
from schedsvc.model.allocation import Allocation, EndReason, Event, Report
from schedsvc.model.base import Record, Steps
from schedsvc.model.bookkeeping import FORGOTTEN_DELETIONS, Tombstone
from schedsvc.model.device import Claim, DeviceClass
from schedsvc.model.disruption import DisruptionBudget
from schedsvc.model.errors import InvalidArgumentError, OutOfRangeError
from schedsvc.model.node import Namespace, Node
from schedsvc.model.plan import Revision
from schedsvc.model.volume import StoragePool, Volume
from schedsvc.placement import lifecycle
from schedsvc.state.draft import Draft


@dataclass
class Truth:
    """Each kind of record by key."""

    nodes: dict[str, Node] = field(default_factory=dict)
    allocations: dict[str, Report] = field(default_factory=dict)
    claims: dict[str, Claim] = field(default_factory=dict)
    device_classes: dict[str, DeviceClass] = field(default_factory=dict)
    volumes: dict[str, Volume] = field(default_factory=dict)
    storage_pools: dict[str, StoragePool] = field(default_factory=dict)
    namespaces: dict[str, Namespace] = field(default_factory=dict)
    disruption_budgets: dict[str, DisruptionBudget] = field(default_factory=dict)


@dataclass
class Difference:
    added: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    superseded: list[str] = field(default_factory=list)


@dataclass
class SyncResult:
    differences: defaultdict[type[Record], Difference] = field(
        default_factory=lambda: defaultdict(Difference)
    )
    unacknowledged: list[Allocation] = field(default_factory=list)
    stopping: list[Allocation] = field(default_factory=list)


def sync(draft: Draft, truth: Truth, as_of: Revision, manager: str) -> Steps[SyncResult]:
    cluster = draft.cluster
    check_epoch(cluster, as_of.epoch)
    if as_of.number >= draft.revision:
        raise InvalidArgumentError("header.as_of.number", "is later than the service's revision")
    forgotten = cluster.watermarks.get(FORGOTTEN_DELETIONS)
    if forgotten and as_of.number < forgotten.number:
        raise OutOfRangeError(
            f"deletions up to revision {forgotten.number} are forgotten: "
            "gather the truth again, as of a later revision"
        )
    return (yield from _Sync(draft, truth, as_of.number, manager).run())


class _Sync:
    def __init__(self, draft: Draft, truth: Truth, as_of: int, manager: str) -> None:
        self._draft, self._truth, self._as_of, self._manager = draft, truth, as_of, manager
        self._before = draft.cluster.fork()
        self._result = SyncResult()

    def run(self) -> Steps[SyncResult]:
        """What is absent goes first and what others refer to next, so that work which names no
        devices finds the right ones free."""
        draft, truth = self._draft, self._truth
        yield from self._end_absent_allocations()
        yield from self._remove_absent(Node, truth.nodes, self._remove_node)
        yield from self._put(Node, truth.nodes, self._put_node)
        put = partial(definitions.put, draft, manager=self._manager)
        kinds: dict[type[Record], Mapping[str, Any]] = {
            Namespace: truth.namespaces,
            DeviceClass: truth.device_classes,
            Claim: truth.claims,
            StoragePool: truth.storage_pools,
            Volume: truth.volumes,
            DisruptionBudget: truth.disruption_budgets,
        }
        for kind, records in kinds.items():
            yield from self._put(kind, records, put)
        put_fact = partial(record_fact, draft, manager=self._manager)
        for named in (True, False):
            facts = {key: f for key, f in truth.allocations.items() if _names_devices(f) is named}
            yield from self._put(Allocation, facts, put_fact)
        for kind, records in kinds.items():
            yield from self._remove_absent(kind, records, partial(definitions.remove, draft))
        self._list_open_ends()
        return self._result

    def _is_newer(self, kind: type[Record], key: str) -> bool:
        record = self._before.ledger(kind).get(key)
        if record is not None:
            return record.revision > self._as_of
        tombstone = self._before.tombstones.get(Tombstone.key_of(kind.__name__, key))
        # An id names one attempt, so a reported exit is newer than any sight of it running.
        return tombstone is not None and (tombstone.reported or tombstone.revision > self._as_of)

    def _put(
        self, kind: type[Record], records: Mapping[str, Any], put: Callable[[Any], bool]
    ) -> Steps[None]:
        for key in sorted(records):
            known: Any = self._before.ledger(kind).get(key)
            check_owner(known, self._manager)
            if self._is_newer(kind, key):
                self._result.differences[kind].superseded.append(key)
            elif put(records[key]):
                difference = self._result.differences[kind]
                (difference.updated if known else difference.added).append(key)
            yield

    def _absent(self, kind: type[Record], listed: Mapping[str, object]) -> Steps[list[Any]]:
        absent = []
        ledger: Mapping[str, Any] = self._before.ledger(kind)
        for key, record in ledger.items():
            if record.manager == self._manager and key not in listed:
                absent.append(record)
            yield
        return sorted(absent, key=lambda record: record.key)

    def _remove_absent(
        self, kind: type[Record], listed: Mapping[str, object], remove: Callable[[Any], None]
    ) -> Steps[None]:
        for record in (yield from self._absent(kind, listed)):
            if record.revision > self._as_of:
                self._result.differences[kind].superseded.append(record.key)
            elif current := self._draft.cluster.ledger(kind).get(record.key):
                remove(current)
                self._result.differences[kind].removed.append(record.key)
            yield

    def _end_absent_allocations(self) -> Steps[None]:
        for allocation in (yield from self._absent(Allocation, self._truth.allocations)):
            if not 0 < allocation.acknowledged <= self._as_of:
                self._result.unacknowledged.append(allocation)
            elif allocation.revision > self._as_of:
                self._result.differences[Allocation].superseded.append(allocation.id)
            else:
                lifecycle.end(self._draft, allocation, EndReason.LOST, "a sync did not list it")
                self._result.differences[Allocation].removed.append(allocation.id)
            yield

    def _remove_node(self, node: Node) -> None:
        """Work that is listed as running there, or was reported since, stays on record."""
        running = frozenset(
            each.id
            for each in self._draft.cluster.nodes[node.name].allocations.values()
            if each.id in self._truth.allocations or each.acknowledged > self._as_of
        )
        if lost := node_manager.remove(self._draft, node, spare=running):
            self._result.differences[Allocation].removed += lost

    def _put_node(self, node: Node) -> bool:
        old = self._draft.cluster.node_records.get(node.name)
        if old and node_manager.is_another_machine(old, node):
            self._remove_node(old)
        return node_manager.register(self._draft, node, self._manager, all_drivers=True)

    def _list_open_ends(self) -> None:
        cluster, result = self._draft.cluster, self._result
        live = cluster.allocations
        result.unacknowledged = [each for each in result.unacknowledged if each.id in live]
        for identifier in sorted(cluster.stopping):
            report = self._truth.allocations.get(identifier)
            if report and report.event is Event.RUNNING:
                result.stopping.append(cluster.stopping[identifier])


def _names_devices(report: Report) -> bool:
    return bool(report.assignment and report.assignment.devices)
