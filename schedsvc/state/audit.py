"""Recounts everything that is derived, by plain sums that share no code with `apply`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import product
from operator import is_not
from typing import Any

import msgspec

from schedsvc.model.allocation import Allocation, Presence, State
from schedsvc.model.base import Steps
from schedsvc.model.device import ANY_NODE, DeviceUse
from schedsvc.model.job import ReplicaName
from schedsvc.model.node import Node
from schedsvc.model.nomination import age
from schedsvc.model.task import AffinityTerm
from schedsvc.state import volumes
from schedsvc.state.audit_gangs import gang_drift
from schedsvc.state.cluster import Cluster
from schedsvc.state.coverage_counts import Coverage
from schedsvc.state.load import Footprint, Load, allocation_footprint, claim_footprint, payer_rank
from schedsvc.state.maps import EMPTY
from schedsvc.state.node_state import NodeState
from schedsvc.state.queue_use import QueueUse
from schedsvc.state.sorted_set import SortedSet

MAX_FINDINGS = 1000


class Findings(msgspec.Struct):
    """What an audit found."""

    drift: list[str]
    """Faults in the service."""
    flags: list[str]
    """Reported facts that break a rule."""


def audit(cluster: Cluster) -> Steps[Findings]:
    """Compare all derived state with a recount. The cluster must not change meanwhile."""
    recount = _Recount(cluster)
    drift: list[str] = []
    flags: list[str] = []
    for allocation in cluster.allocations.values():
        recount.add_allocation(allocation)
        yield
    recount.add_the_rest()
    for name in {*cluster.node_records, *cluster.nodes, *cluster.absent_nodes, *recount.footprints}:
        drift += _node_drift(cluster, name, recount)
        flags += _node_flags(cluster, name) if name != ANY_NODE else ()
        yield
    for field, expected in recount.indexes.items():
        index = getattr(cluster, field)
        if len(index) != len(expected):
            drift.append(f"{field}: {len(index)} entries, recounted {len(expected)}")
        for key, entry in expected.items():
            if _plain(index.get(key)) != entry:
                drift.append(f"{field}: the entry for {key} differs from its recount")
            yield
    for key, namesakes in cluster.names.items():
        if len(namesakes) > 1 and any(len(cluster.holders(key, c)) > 1 for c in (False, True)):
            flags.append(f"the name {key} has more than one holder")
        yield
    drift += yield from gang_drift(cluster)
    drift += yield from _coverage_drift(cluster)
    drift += yield from _table_drift(cluster)
    return Findings(sorted(drift)[:MAX_FINDINGS], sorted(flags)[:MAX_FINDINGS])


def _plain(entry: object) -> object:
    """An index's entry in the form that the recount gives it."""
    if isinstance(entry, tuple):
        return {each.id: each for each in entry}
    if isinstance(entry, QueueUse):
        totals = {"used": entry.used, "non_preemptible": entry.non_preemptible}
        totals |= {f"user {user}": amounts for user, amounts in entry.by_user.items()}
        return {name: amounts for name, amounts in totals.items() if amounts}
    if isinstance(entry, SortedSet):
        return list(entry)
    if hasattr(entry, "items"):
        return {k: list(v) if isinstance(v, SortedSet) else v for k, v in entry.items()}
    return entry


class _Recount:
    """The indexes and footprints as they should be, summed from the records alone."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.on_node: defaultdict[str, dict[str, Allocation]] = defaultdict(dict)
        self.footprints: defaultdict[str, list[Footprint]] = defaultdict(list)
        fields = (
            "volume_users pool_draws pools_by_anchor pool_label_keys "
            "names members claim_users nominations reserved stopping queue_use pending_by_workload "
            "pending_shapes held_nodes residents shapes_by_tag repelling_terms replica_names "
            "device_claims "
            "claim_payers claim_users_now claim_footprints waiting_on obstacles watched_domains"
        )
        self.indexes: dict[str, dict[Any, Any]] = {f: defaultdict(dict) for f in fields.split()}

    def add_allocation(self, allocation: Allocation) -> None:
        indexes, shape = self.indexes, allocation.task.shape
        self.on_node[allocation.node][allocation.id] = allocation
        self._add_footprint(allocation_footprint(allocation))
        indexes["names"][allocation.task.key][allocation.id] = allocation
        self._add_replica_name(allocation.task.key)
        if allocation.workload:
            indexes["members"][allocation.workload][allocation.id] = allocation
        for key in shape.volume_keys:
            self._add_volume_user(key, allocation)
        for key in shape.claim_keys:
            indexes["claim_users"][key][allocation.id] = allocation
        if allocation.state is State.WAITING:
            indexes["nominations"][allocation.nomination][allocation.id] = allocation
            indexes["waiting_on"][allocation.node][allocation.id] = allocation
        elif allocation.state in (State.RESERVED, State.STOPPING):
            indexes[allocation.state.name.lower()][allocation.id] = allocation
        counts, place = indexes["residents"][shape], (allocation.node, allocation.presence)
        counts[place] = counts.get(place, 0) + 1

    def add_the_rest(self) -> None:
        cluster, indexes = self._cluster, self.indexes
        for key in {*cluster.claims, *indexes["claim_users"]}:
            self._add_claim(key)
        self._add_obstacles()
        self._add_storage_pools()
        for key, pending in cluster.pending.items():
            indexes["pending_by_workload"][pending.workload][key] = pending
            shapes = indexes["pending_shapes"][pending.queue]
            shapes[pending.task.shape] = shapes.get(pending.task.shape, 0) + 1
            self._add_replica_name(pending.task.key)
        for record in cluster.exits.values():
            self._add_replica_name(record.task_key)
        for hold in cluster.holds.values():
            for node in hold.nodes:
                indexes["held_nodes"][node][hold.workload] = hold
        for shape in indexes["residents"]:
            for tag in (*shape.labels, *shape.anti_affinity):
                indexes["shapes_by_tag"][tag][shape] = None
        for tag in indexes["shapes_by_tag"]:
            if isinstance(tag, AffinityTerm) and tag.selector:
                for anchor in tag.selector.anchors() or (None,):
                    indexes["repelling_terms"][anchor][tag] = None

    def _add_obstacles(self) -> None:
        for nomination in sorted(self._cluster.nomination_records, key=age):
            obstacle = self._cluster.nomination_records[nomination].obstacle
            line = self.indexes["obstacles"][obstacle.place].setdefault(obstacle, [])
            line.append((age(nomination), nomination))
            if obstacle.domain:
                self.indexes["watched_domains"][obstacle] = None

    def _add_claim(self, key: str) -> None:
        indexes, claim = self.indexes, self._cluster.claims.get(key)
        users = indexes["claim_users"].get(key, EMPTY)
        payers = sorted(filter(None, map(payer_rank, users.values())))
        now = sum(user.state is not State.WAITING for user in users.values())
        if payers:
            indexes["claim_payers"][key] = payers
        if now:
            indexes["claim_users_now"][key] = now
        if claim and claim.node:
            footprint = claim_footprint(claim, now > 0, users[payers[0][1]] if payers else None)
            indexes["claim_footprints"][key] = footprint
            for grant in claim.devices:
                indexes["device_claims"][grant.key][key] = None
            self._add_footprint(footprint)

    def _add_volume_user(self, key: str, user: Allocation) -> None:
        self.indexes["volume_users"][key][user.id] = user
        for pool, draw in volumes.draws_of(user, self._cluster.volumes.get(key)):
            counts = self.indexes["pool_draws"][pool]
            counts[draw] = counts.get(draw, 0) + 1

    def _add_storage_pools(self) -> None:
        for pool in self._cluster.storage_pools.values():
            for anchor in volumes.anchors_of(pool):
                self.indexes["pools_by_anchor"][anchor][pool.name] = pool
            for key in volumes.label_keys_of(pool):
                counts = self.indexes["pool_label_keys"][pool.storage_class]
                counts[key] = counts.get(key, 0) + 1

    def _add_replica_name(self, task_key: str) -> None:
        if name := ReplicaName.parse(task_key):
            counts = self.indexes["replica_names"][name.job]
            counts[name[1:]] = counts.get(name[1:], 0) + 1

    def _add_footprint(self, footprint: Footprint) -> None:
        self.footprints[footprint.node].append(footprint)
        if footprint.queue is None or not footprint.presence & Presence.LATER:
            return
        totals = ["used"]
        totals += ["non_preemptible"] if footprint.non_preemptible else []
        totals += [f"user {footprint.user}"] if footprint.user else []
        for queue, total in product(self._cluster.lineage(footprint.queue), totals):
            for name, amount in footprint.quota_amounts:
                if amount:
                    self.indexes["queue_use"][queue].setdefault(total, Counter())[name] += amount


def _sum(footprints: list[Footprint], when: Presence) -> Load:
    resources: Counter[str] = Counter()
    ports: Counter[Any] = Counter()
    uses = defaultdict(list)
    for footprint in footprints:
        if footprint.presence & when:
            resources.update(dict(footprint.resources))
            ports.update(footprint.ports)
            for key, use in footprint.devices.items():
                uses[key].append(use)
    devices = {key: _total_use(each) for key, each in uses.items()}
    return Load(dict(resources), devices, dict(ports))


def _total_use(uses: list[DeviceUse]) -> DeviceUse:
    *columns, capacities = zip(*uses, strict=True)
    taken = sum((Counter(dict(each)) for each in capacities), Counter[str]())
    return DeviceUse._make((*map(sum, columns), tuple(sorted(taken.items()))))


def _node_drift(cluster: Cluster, name: str, recount: _Recount) -> Iterator[str]:
    state = cluster.node_state(name) or NodeState.of(Node(name))
    record = cluster.node_records.get(name)
    if (name in cluster.nodes) != (record is not None):
        yield f"node {name}: its state does not match the ledger"
        return
    footprints = recount.footprints.get(name, [])
    now, later = _sum(footprints, Presence.NOW), _sum(footprints, Presence.LATER)
    fresh = NodeState.of(record or state.node)
    checks: Mapping[str, tuple[object, object]] = {
        "record": (
            (state.node, state.labels, state.capacity),
            (fresh.node, fresh.labels, fresh.capacity),
        ),
        "allocations": (dict(state.allocations), recount.on_node.get(name, {})),
        "load now": (state.now, now),
        "load later": (state.later, later),
        "peak load": (state.loads[0], now.peak(later)),
    }
    for what, (kept, recounted) in checks.items():
        if kept != recounted:
            yield f"node {name}: {what} is {kept!s:.200}, recounted {recounted!s:.200}"


def _node_flags(cluster: Cluster, name: str) -> Iterator[str]:
    if name in cluster.absent_nodes:
        yield f"node {name} has work and is not registered"
    elif name in cluster.nodes and (short := cluster.nodes[name].overcommitted()):
        yield f"node {name} is overcommitted in {', '.join(short)}"


def _coverage_drift(cluster: Cluster) -> Steps[list[str]]:
    """It tries every budget of a task's namespace, so it checks their index too."""
    budgets = defaultdict(list)
    for budget in cluster.disruption_budgets.values():
        budgets[budget.namespace].append(budget)
    totals = dict.fromkeys(cluster.disruption_budgets, Coverage())
    for ledger in (cluster.allocations, cluster.pending) if budgets else ():
        for record in ledger.values():
            shape = record.task.shape
            labels = dict(shape.labels)
            for budget in budgets.get(shape.namespace, ()):
                if budget.selector.matches(labels):
                    totals[budget.key] = totals[budget.key].plus(Coverage.of(record))
            yield
    keys = {*totals, *cluster.coverage}
    wrong = [key for key in keys if totals.get(key) != cluster.coverage.get(key)]
    return [f"coverage: the entry for {key} differs from its recount" for key in wrong]


def _table_drift(cluster: Cluster) -> Steps[list[str]]:
    table = cluster.table()
    drift = []
    in_order = table.names == sorted(cluster.nodes)
    if not in_order or any(map(is_not, map(cluster.nodes.get, table.names), table.states)):
        drift.append("the node table's rows are not the ledger's nodes")
    for key, view in table.views().items():
        table = cluster.table()
        kept = table.view(key, view.copy)
        fresh = kept.copy()
        fresh.build(table)
        if fresh.content() != kept.content():
            drift.append(f"the cached view {key!s:.200} differs from a fresh one")
        yield
    return drift
