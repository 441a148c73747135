"""The promises of docs/queues.md, written out again from the ledger's records alone.

Nothing here comes from the planners: orders are tried one by one, and shares are exact fractions.
It knows one driver, nodes with one model each, flat gangs, and budgets by `max_unavailable`.
"""

import itertools
import math
from collections import Counter
from fractions import Fraction
from functools import cache, cached_property
from typing import NamedTuple

from schedsvc.model.allocation import Allocation, State
from schedsvc.model.change import Removal
from schedsvc.model.workload import Queue
from schedsvc_client import GPU

OWN = " (own work)"
VERBS = ("moved", "reclaimed", "preempted")


def charge(*allocations):
    total = Counter()
    for each in allocations:
        for name, amount in each.task.shape.resources:
            total[name] += amount
        for grant in each.devices:
            total[GPU] += grant.quota_milli
            total[f"{GPU}:{grant.model}"] += grant.quota_milli
    return total


@cache
def asked(shape):
    wanted = Counter(dict(shape.resources))
    for request in shape.devices:
        wanted[GPU] += request.count * (request.share.memory_milli if request.share else 1000)
    return wanted


def gpus_of(node):
    return [device for each in node.device_lists for device in each.devices]


@cache
def capacity(node):
    return Counter(dict(node.resources)) + Counter({GPU: 1000 * len(gpus_of(node))})


@cache
def suits(node, shape):
    """If it were empty. The label `clearance` is that of the plugin in plugins.py."""
    models = {model for request in shape.devices for model in request.models}
    labels = dict(node.labels)
    return (
        asked(shape) <= capacity(node)
        and all(device.model in models for device in gpus_of(node) if models)
        and shape.node_selector.matches(labels)
        and int(dict(shape.labels).get("clearance", 0)) <= int(labels.get("clearance", 0))
    )


def fill(total, wants, weights):
    """Pours into all at once, and pours again what the satisfied leave."""
    got = dict.fromkeys(wants, Fraction(0))
    while total and (
        thirsty := [each for each in wants if weights[each] and got[each] < wants[each]]
    ):
        unit = total / sum(weights[each] for each in thirsty)
        for each in thirsty:
            more = min(unit * weights[each], wants[each] - got[each])
            got[each], total = got[each] + more, total - more
    return got


class Fleet:
    """One state. `waiting` is work that is not enqueued, as pairs of queue and shape."""

    def __init__(self, cluster, waiting=(), running=None):
        self.cluster, self.nodes = cluster, cluster.node_records
        everyone = cluster.allocations.values()
        self.running = (
            [e for e in everyone if e.state is not State.STOPPING] if running is None else running
        )
        self._waiting = waiting
        self.path, self.used, self.shares = map(cache, (self._path, self._used, self._shares))

    @cached_property
    def waiting(self):
        cluster = self.cluster
        leaving = [
            (each.terms.queue, each.task.shape)
            for each in cluster.stopping.values()
            if each.evicted and each.task.key not in cluster.pending
            if all(other.state is State.STOPPING for other in cluster.names[each.task.key])
        ]
        pending = [(each.queue, each.task.shape) for each in cluster.pending.values()]
        return [*self._waiting, *pending, *leaving]

    @cached_property
    def _residents(self):
        residents = {}
        for each in self.running:
            residents.setdefault(each.node, []).append(each)
        return residents

    def queue(self, account):
        return self.cluster.queues.get(account) or Queue(account)

    def _path(self, queue):
        parent = self.queue(queue).parent
        return (*self.path(parent)[:-1], queue, queue + OWN) if parent else (queue, queue + OWN)

    def sides(self, queue, other):
        return next(
            (a, b) for a, b in zip(self.path(queue), self.path(other), strict=False) if a != b
        )

    def under(self, account, allocations):
        return [each for each in allocations if account in self.path(each.terms.queue)]

    def _used(self, account, pool=None):
        return charge(
            *(e for e in self.under(account, self.running) if pool is None or e.node in pool)
        )

    def priority(self, terms):
        caps = (self.queue(each).max_priority for each in self.path(terms.queue))
        return min([terms.priority, *(cap for cap in caps if cap is not None)])

    def named_keys(self, side, other, amounts):
        """The keys that decide whether work is entitled. None of them if it cannot be."""
        quota, theirs = dict(self.queue(side).quota), dict(self.queue(other).quota)
        for model in (name for name in +amounts if name.startswith(f"{GPU}:")):
            if {GPU, model} & theirs.keys() and not {GPU, model} & quota.keys():
                return []
        return [key for key in quota if amounts[key]]

    def pool(self, shapes, name):
        users = {shape for shape in shapes if asked(shape)[name]}
        return frozenset(
            key for key, node in self.nodes.items() if any(suits(node, s) for s in users)
        )

    def slots(self, node, shape, name):
        """How many such tasks the node has room for, going by one resource."""
        here = self._residents.get(node.name, ())
        if name != GPU:
            return max(capacity(node)[name] - charge(*here)[name], 0) // asked(shape)[name]
        taken = Counter()
        for grant in (grant for each in here for grant in each.devices):
            taken[grant.device_id] += grant.quota_milli
        [request] = shape.devices
        part = asked(shape)[GPU] // request.count
        return sum((1000 - taken[device.id]) // part for device in gpus_of(node)) // request.count

    def lacking(self, shapes):
        everywhere, somewhere = set(), set()
        for shape, count in Counter(shapes).items():
            for name in asked(shape):
                slots = [self.slots(n, shape, name) for n in self.nodes.values() if suits(n, shape)]
                is_share = name == GPU and asked(shape)[GPU] % 1000
                everywhere |= {name} if sum(slots) < (1 if is_share else count) else set()
                somewhere |= set() if all(slots) else {name}
        return everywhere or somewhere or {name for shape in shapes for name in asked(shape)}

    def contest(self, shapes, lacking=None):
        """By resource: the pool, and each account's share of it."""
        contest = {}
        for name in lacking or self.lacking(shapes):
            whole = name == GPU and not any(asked(shape)[GPU] % 1000 for shape in shapes)
            pool = self.pool(shapes, name)
            contest[name] = pool, self.shares(name, pool, 1000 if whole else 1)
        return contest

    def _shares(self, name, pool, step):
        demand = Counter()
        for queue in {each.terms.queue for each in self.running}:
            demand[queue] = self.used(queue + OWN, pool)[name]
        for (queue, shape), count in Counter(self.waiting).items():
            demand[queue] += (
                count * asked(shape)[name] * any(suits(self.nodes[n], shape) for n in pool)
            )
        models = {f"{GPU}:{device.model}" for node in pool for device in gpus_of(self.nodes[node])}
        paths = [("", *self.path(queue)) for queue in +demand]

        @cache
        def children(account):
            return sorted({p[p.index(account) + 1] for p in paths if account in p[:-1]})

        @cache
        def want(account):
            below, limit = children(account), dict(self.queue(account).limit)
            total = sum(map(want, below)) if below else demand[account.removesuffix(OWN)]
            outside = self.used(account)[name] - self.used(account, pool)[name]
            return max(min(total, limit.get(name, math.inf) - outside), 0)

        def quota(account):
            keys = dict(self.queue(account).quota)
            parts = [keys[model] for model in models if name == GPU and model in keys]
            whole = [keys[name]] if name in keys else []
            return min(whole + parts * (len(models) == 1), default=sum(parts))

        def divide(parent, total):
            shares[parent], accounts = total, children(parent)
            wants, quotas = ({a: f(a) for a in accounts} for f in (want, quota))
            got = fill(Fraction(total), {a: min(wants[a], quotas[a]) for a in accounts}, quotas)
            is_oversold = sum(min(wants[a], quotas[a]) for a in accounts) > total
            unmet = accounts if is_oversold else []
            ranks = {a: (self.queue(a).priority, self.queue(a).weight > 0) for a in accounts}
            for level in sorted(set(ranks.values()), reverse=True):
                band = {a: wants[a] - got[a] for a in accounts if ranks[a] == level}
                outranks = level[0] > min(ranks.values())[0]
                weights = {a: self.queue(a).weight or outranks for a in band}
                for account, more in fill(total - sum(got.values()), band, weights).items():
                    got[account] += more
                if not unmet and any(weights[a] and got[a] < wants[a] for a in band):
                    unmet = [a for a in band if weights[a]]
            down = {a: got[a] // step * step for a in unmet if got[a] < wants[a]}
            order = sorted(
                down, key=lambda a: (down[a] - got[a], self.used(a, pool)[name] <= down[a])
            )
            for account in order[: sum(got[a] - down[a] for a in down) // step]:
                down[account] = min(down[account] + step, wants[account])
            for account in accounts:
                divide(account, int(down.get(account, got[account])))

        shares = Counter()
        divide("", sum(capacity(self.nodes[node])[name] for node in pool))
        return shares

    def gang(self, member):
        """Its live members, and how many of them it can lose."""
        if not member.workload:
            return [member], 0
        live = [each for each in self.running if each.workload == member.workload]
        return live, max(len(live) - (member.terms.min_tasks or len(live)), 0)

    def losses(self, victims):
        """The victims as they go: extras one by one, and a minimum as one. None breaks a gang."""
        losses, seen = [], set()
        for victim in victims:
            live, spare = self.gang(victim)
            gone = [each for each in live if each in victims]
            if victim.id not in seen:
                if spare < len(gone) < len(live):
                    return None
                losses += [Loss((each,), False) for each in gone[:spare]]
                losses += [Loss(tuple(gone[spare:]), True)] * (len(gone) > spare)
                seen.update(each.id for each in gone)
        return losses


class Loss(NamedTuple):
    members: tuple
    of_minimum: bool


def has_an_order(losses, amounts_of, keys_of, excess):
    """Whether they can go one after another, each while its side is over on something it uses."""

    sizes, dead_ends = Counter(each.members[0].workload for each in losses), set()

    def kind(loss):
        workload = loss.members[0].workload
        return (sizes[workload] > 1 and workload, loss.of_minimum, *amounts_of(loss).items())

    def goes_on(left, excess):
        if (state := frozenset(Counter(map(kind, left)).items())) in dead_ends:
            return False
        for loss in {kind(each): each for each in left}.values():
            rest = [each for each in left if each is not loss]
            workload = loss.members[0].workload
            if (
                loss.of_minimum
                and workload
                and any(e.members[0].workload == workload for e in rest)
            ):
                continue
            if any(excess[key] > 0 for key in keys_of(loss) or excess):
                after = {key: over - amounts_of(loss)[key] for key, over in excess.items()}
                if goes_on(rest, after):
                    return True
        dead_ends.add(state)
        return not left

    total = sum(map(amounts_of, losses), Counter())
    stays_over = all(any(excess[k] >= total[k] > 0 for k in keys_of(each)) for each in losses)
    return stays_over or goes_on(losses, excess)


class Eviction:
    """Victims that go for some placements. `breach` names a promise that this breaks."""

    def __init__(self, fleet, members, victims, moved=(), is_extra=False, contest=None):
        self.fleet, self.members, self.terms = fleet, members, members[0].terms
        self.victims, self.moved, self.is_extra = victims, moved, is_extra
        self._contest = contest
        self.crosses_quota = self.needs_credit = self.drains_a_share = False

    @cached_property
    def contest(self):
        return self._contest or self.fleet.contest([each.task.shape for each in self.members])

    def held(self, *allocations):
        pools = {name: pool for name, (pool, _) in self.contest.items()}
        return Counter(
            {n: charge(*(e for e in allocations if e.node in pools[n]))[n] for n in pools}
        )

    def over_share(self, account):
        return {
            n: self.fleet.used(account, pool)[n] - share[account]
            for n, (pool, share) in self.contest.items()
        }

    def saturation(self, account):
        return max(
            self.fleet.used(account, pool)[name] / (share[account] or 1e-9)
            for name, (pool, share) in self.contest.items()
        )

    def breach(self, looks_back=True):
        fleet, everyone = self.fleet, [*self.victims, *self.moved]
        if fleet.losses(everyone) is None:
            return "a gang is left under its minimum"
        for budget in fleet.cluster.disruption_budgets.values():
            covered = [e for e in everyone if budget.selector.matches(dict(e.task.shape.labels))]
            if len(covered) > sum(
                budget.selector.matches(dict(e.task.shape.labels)) for e in fleet.running
            ) - budget.required(fleet.cluster.coverage[budget.key].tasks):
                return "a disruption budget is passed"
        if any(each.terms.non_preemptible for each in everyone):
            return "non-preemptible work goes"
        if looks_back and any(map(self._swaps_quota_for_borrowing, fleet.path(self.terms.queue))):
            return "work over its share preempts entitled work"
        by_sides = {}
        for loss in fleet.losses(self.victims) or [Loss((each,), False) for each in self.victims]:
            terms = loss.members[0].terms
            lead = fleet.priority(self.terms) - fleet.priority(terms)
            if lead > 0 and (self.terms.critical or terms.queue == self.terms.queue):
                continue
            if terms.critical:
                return "critical work is reclaimed"
            if terms.queue != self.terms.queue:
                by_sides.setdefault(fleet.sides(self.terms.queue, terms.queue), []).append(loss)
            elif lead < 0 or loss.of_minimum or self.is_extra:
                return "work of no lower priority is preempted"
        breaches = (self._reclaim(*sides, losses, looks_back) for sides, losses in by_sides.items())
        return next(filter(None, breaches), None)

    def _swaps_quota_for_borrowing(self, side):
        fleet, own = self.fleet, [e for e in self.victims if e.terms.queue == self.terms.queue]
        if self.terms.critical or self.terms.non_preemptible or not own:
            return False
        freed, quota = fleet.under(side, self.victims), dict(fleet.queue(side).quota)
        if all(self._stance(side, other, freed) for other in ("", *fleet.cluster.queues)):
            return False
        after = fleet.used(side) + charge(*self.members) - charge(*freed)
        returns = [charge(*loss.members) for loss in fleet.losses(own) or ()]
        named = ([(after + back)[k] <= quota[k] for k in quota if back[k]] for back in returns)
        return any(each and all(each) for each in named)

    def _stance(self, own, side, own_victims):
        fleet, wanted = self.fleet, charge(*self.members)
        after, quota = fleet.used(own) + wanted - charge(*own_victims), dict(fleet.queue(own).quota)
        keys = fleet.named_keys(own, side, wanted)
        if keys and all(after[key] <= quota[key] for key in keys):
            return "entitled"
        held, freed = self.held(*self.members), self.held(*own_victims)
        within = all(
            over + held[n] - freed[n] <= 0 for n, over in self.over_share(own).items() if held[n]
        )
        return "borrower" if within else None

    def _reclaim(self, own, side, losses, looks_back):
        fleet = self.fleet
        stance = self._stance(own, side, fleet.under(own, self.victims))
        self.needs_credit |= stance != self._stance(own, side, [])
        if stance is None:
            return "work that is neither entitled nor within its share reclaims"

        def amounts(loss):
            return charge(*loss.members)

        def keys(loss):
            return fleet.named_keys(side, own, amounts(loss))

        covered = list(filter(keys, losses))
        excess = {key: fleet.used(side)[key] - most for key, most in fleet.queue(side).quota}
        if not has_an_order(covered, amounts, keys, excess):
            return "work within its quota is reclaimed"
        taken = sum(map(amounts, covered), Counter())
        if any(0 < over < taken[key] for key, over in excess.items()):
            self.crosses_quota = True
            if stance == "borrower":
                return "a borrower takes a queue under its quota"

        def contested(loss):
            return [name for name in self.contest if amounts(loss)[name]]

        if not has_an_order(
            losses, lambda loss: self.held(*loss.members), contested, self.over_share(side)
        ):
            self.drains_a_share = True
            if stance == "borrower":
                return "a borrower takes from a queue within its share"
        if stance == "borrower" and looks_back and self._is_undone_by_any(losses):
            return "a victim could evict it back"
        return None

    def _is_undone_by_any(self, losses):
        fleet = self.fleet
        gone = {each.id for each in self.victims}
        stays = [each for each in fleet.running if each.id not in gone]
        after = Fleet(fleet.cluster, running=[*stays, *self.members])
        alike = Counter(
            (e.members[0].terms, e.members[0].task.shape, len(e.members)) for e in losses
        )
        for loss in {
            (e.members[0].terms, e.members[0].task.shape, len(e.members)): e for e in losses
        }.values():
            first, shapes = loss.members[0], [each.task.shape for each in loss.members]
            count = alike[first.terms, shapes[0], len(shapes)] * len(shapes)
            nodes = [node for node in fleet.nodes.values() if suits(node, shapes[0])]
            room = sum(
                min(after.slots(n, shapes[0], name) for name in asked(shapes[0])) for n in nodes
            )
            if room < count and not first.terms.never_preempts:
                contest = fleet.contest(shapes, after.lacking(shapes))
                back = Eviction(after, loss.members, self.members, contest=contest)
                if back.held(*self.members).total() and not back.breach(looks_back=False):
                    return True
        return False


def subsets(items):
    return (list(s) for n in range(len(items) + 1) for s in itertools.combinations(items, n))


class EvictionWatch:
    """Judges every eviction of a run. Call it with each commit's state and changes."""

    def __init__(self, cluster):
        self._cluster, self.judged, self.breaches = cluster, Counter(), []

    def __call__(self, cluster, changes):
        state, self._cluster = self._cluster.fork(), cluster
        if not any(_is_eviction(*change) for change in changes):
            return
        before, victims, placed = None, [], []
        for old, new in changes:
            if _is_eviction(old, new):
                if placed or before is None:
                    self._judge(before, victims, placed)
                    before, victims, placed = state.fork(), [], []
                victims.append((old, new.message.split()[0]))
            elif before is not None and old is None and isinstance(new, Allocation):
                placed.append(new)
            state.apply(new or Removal(type(old).__name__, old.key))
        self._judge(before, victims, placed)

    def _judge(self, before, victims, placed):
        """The placements that follow some victims begin with the work that they went for."""
        if not victims:
            return
        moved = [each for each, verb in victims if verb == "moved"]
        first, keys = placed[0], {each.task.key for each in moved}
        members = [e for e in placed if e.workload == first.workload and e.task.key not in keys]
        live = len([each for each in Fleet(before).gang(first)[0] if each is not first])
        needed = (first.terms.min_tasks or 1) - live
        members = members[: max(needed, 1)]
        waiting = [
            (e.terms.queue, e.task.shape) for e in members if e.task.key not in before.pending
        ]
        evicted = [each for each, verb in victims if verb != "moved"]
        eviction = Eviction(Fleet(before, waiting), members, evicted, moved, is_extra=needed < 1)
        self.judged.update(verb for _, verb in victims)
        if breach := eviction.breach():
            self.breaches.append(
                f"{breach}: {[e.task.name for e in evicted]} for {first.task.name}"
            )


def _is_eviction(old, new):
    if not (isinstance(old, Allocation) and new.message.startswith(VERBS)):
        return False
    return old.state < State.STOPPING <= new.state
