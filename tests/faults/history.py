"""What clients were told, and the check that one orderly service could have said all of it.

Every client repeats a write until it is answered, so the replies alone give each allocation's
life in revisions. The final state and the watch must agree with them exactly.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Placed:
    revision: int
    id: str
    name: str
    node: str
    # Amounts by "cpu" or device id.
    uses: dict


@dataclass(frozen=True)
class Exited:
    revision: int
    id: str
    ignored: bool = False


@dataclass
class Watched:
    """One unbroken watch: an initial state, then (revision, id, "placed" or "exited") in order."""

    start: int
    initial: set
    end: int
    events: list = field(default_factory=list)


@dataclass
class History:
    # By node, then as in `Placed.uses`.
    capacity: dict
    placed: list = field(default_factory=list)
    exited: list = field(default_factory=list)
    watches: list = field(default_factory=list)
    # The revision of each write that changed something.
    commits: list = field(default_factory=list)
    # (a revision that had been acknowledged before the call, the revision of its reply)
    reads: list = field(default_factory=list)
    # (a reply, the reply to the same request later on)
    replays: list = field(default_factory=list)
    refusals: int = 0
    # Allocation id -> (name, node)
    final: dict = field(default_factory=dict)

    def problems(self):
        checks = (self._twice, self._lost, self._overbooked, self._stale, self._gaps)
        return [problem for check in checks for problem in check()]

    def _twice(self):
        for what, values in (
            ("id", [each.id for each in self.placed]),
            ("name", [each.name for each in self.placed]),
            ("revision", self.commits),
        ):
            yield from (f"{what} {v} given twice" for v, n in Counter(values).items() if n > 1)
        for first, again in self.replays:
            if first != again:
                yield f"a repeated request was answered anew: {first} then {again}"
        for each in self.exited:
            if each.ignored:
                yield f"the exit of {each.id} was ignored: it was lost, or applied twice"

    def _lost(self):
        gone = {each.id for each in self.exited}
        live = {each.id: (each.name, each.node) for each in self.placed if each.id not in gone}
        for key in live.keys() | self.final.keys():
            if key not in live:
                yield f"{key} exists, though no client was told so"
            elif self.final.get(key) != live[key]:
                yield f"{key} was acknowledged as {live[key]} and is lost"

    def _overbooked(self):
        by_id = {each.id: each for each in self.placed}
        steps = [(each.revision, 1, each.id) for each in self.placed]
        steps += [(each.revision, -1, each.id) for each in self.exited]
        used = defaultdict(int)
        for revision, sign, key in sorted(steps):
            node = by_id[key].node
            for resource, amount in by_id[key].uses.items():
                used[node, resource] += sign * amount
                if used[node, resource] > self.capacity[node].get(resource, 0):
                    yield f"{resource} of {node} is overbooked at revision {revision}"

    def _stale(self):
        for known, answered in self.reads:
            if answered < known:
                yield f"a stale reply: revision {answered} after {known} was acknowledged"

    def _gaps(self):
        told = [(each.revision, each.id, "placed") for each in self.placed]
        told += [(each.revision, each.id, "exited") for each in self.exited]
        for watch in self.watches:
            before = [(key, kind) for revision, key, kind in told if revision <= watch.start]
            live = {key for key, _ in before} - {key for key, kind in before if kind == "exited"}
            if watch.initial != live:
                yield f"the initial state at {watch.start} is wrong in {watch.initial ^ live}"
            due = Counter(event for event in told if watch.start < event[0] <= watch.end)
            seen = Counter(watch.events)
            yield from (f"the watch missed {event}" for event in due - seen)
            yield from (f"the watch invented or repeated {event}" for event in seen - due)
            if watch.events != sorted(watch.events, key=lambda event: event[0]):
                yield f"the watch from {watch.start} is out of order"
