"""Places a run of simple tasks in one step, with the result that placing each in turn would have.

A task is simple if only a node's own state decides whether it may go there. Then the next task
needs nothing but the node that the last one changed, and the cluster's totals and indexes can wait
until the run ends.
"""

import msgspec

from schedsvc.model.allocation import Allocation, State
from schedsvc.model.task import Shape, Task, Terms
from schedsvc.model.workload import PendingTask, WorkloadSpec
from schedsvc.placement.compiled_task import UNFIT, CompiledTask
from schedsvc.placement.gangs import is_plain, record_of
from schedsvc.placement.order import ordering_queue
from schedsvc.placement.quota import bounds_of, queue_refusal
from schedsvc.placement.rules import Rules
from schedsvc.placement.runtimes import recorded_stay_ms, time_limit_ms
from schedsvc.placement.verify import unused_id
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon
from schedsvc.state.table import Floats


class _Kind(msgspec.Struct):
    """What the tasks with one shape and the same terms have in common."""

    compiled: CompiledTask
    ratings: Floats
    """A private copy of the shape's ranking."""
    seen: int
    """How many of the run's placements those have taken in."""
    expected_ms: int
    time_limit_ms: int | None


class TaskRun:
    """Call `end` before anything else reads the draft. The next `place` then begins a new run."""

    def __init__(self, draft: Draft, rules: Rules, manager: str) -> None:
        self._draft, self._rules, self._manager = draft, rules, manager
        self._kinds: dict[tuple[Shape, Terms], _Kind] = {}
        self._placed: dict[str, Allocation] = {}
        self._rows: list[int] = []
        """Where each of those went."""
        self._workloads: set[str] = set()
        self._names: list[str] = []
        """Of the nodes, by row."""

    def place(self, spec: WorkloadSpec) -> Allocation | None:
        """None unless it is one simple task that fits somewhere."""
        draft, cluster = self._draft, self._draft.cluster
        name = spec.name
        is_known = name and (name in self._workloads or record_of(cluster, name, self._manager))
        if is_known or not is_plain(cluster, spec):
            return None
        task, terms = spec.tasks[0], spec.terms
        key = task.key
        if task.replica or key in self._placed or key in cluster.names:
            return None
        if cluster.pending and PendingTask.key_of(task) in cluster.pending:
            return None
        kind = self._kinds.get((task.shape, terms)) or self._new_kind(task, terms)
        if kind is None or (row := self._best_row(kind)) is None:
            return None
        allocation = self._placed[key] = Allocation(
            unused_id(draft),
            task,
            self._names[row],
            State.ASSIGNED,
            workload=name,
            terms=terms,
            manager=self._manager,
            start_ms=draft.now_ms,
            expected_ms=kind.expected_ms,
            time_limit_ms=kind.time_limit_ms,
            revision=cluster.revision,
        )
        cluster.begin_adding(allocation)
        draft.changes.append((None, allocation))
        self._rows.append(row)
        if name:
            self._workloads.add(name)
        return allocation

    def end(self) -> None:
        if self._placed:
            self._draft.cluster.finish_adding(self._placed)
        self._kinds, self._placed, self._rows, self._workloads = {}, {}, [], set()

    def _new_kind(self, task: Task, terms: Terms) -> _Kind | None:
        cluster, shape = self._draft.cluster, task.shape
        if shape.devices or shape.claims or shape.volumes or cluster.holds or cluster.windows:
            return None
        compiled = self._rules.compiled(shape, Horizon.NOW)
        if not (cluster.nodes and compiled.is_local(cluster)):
            return None
        if queue_refusal(cluster, terms) or bounds_of(cluster, terms):
            return None
        if ordering_queue(cluster, terms):
            return None
        self._names = cluster.table().names
        kind = self._kinds[shape, terms] = _Kind(
            compiled,
            compiled.ranking(cluster).copy(),
            len(self._rows),
            recorded_stay_ms(cluster, task, terms),
            time_limit_ms(cluster, task, terms),
        )
        return kind

    def _best_row(self, kind: _Kind) -> int | None:
        """The checks judge the chosen node itself, so a placement never rests on a cache."""
        cluster, ratings, rate = self._draft.cluster, kind.ratings, kind.compiled.local_rating
        nodes, names = cluster.nodes, self._names
        fresh, kind.seen = set(self._rows[kind.seen :]), len(self._rows)
        for row in fresh:
            ratings[row] = rate(cluster, nodes[names[row]])
        row = int(ratings.argmax())
        rating = ratings.item(row) if row in fresh else rate(cluster, nodes[names[row]])
        return row if rating > UNFIT else None
