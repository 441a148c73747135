"""Places a run of simple tasks in one step, with the result that placing each in turn would have.

A task is simple if all that decides where it may go is a node's own state, and counts by topology
domain. The run keeps those itself, so the ledger and its node table can wait until the run ends.
For any other task, and for one that does not fit, it answers None: `verify.place` then decides.
"""

from collections.abc import Hashable

import msgspec
from msgspec.structs import replace

from schedsvc.model.allocation import Allocation, Assignment
from schedsvc.model.base import Steps
from schedsvc.model.device import DeviceGrant
from schedsvc.model.task import Shape, Task, Terms
from schedsvc.model.workload import PendingTask, WorkloadSpec
from schedsvc.placement.compiled_task import CompiledTask
from schedsvc.placement.fences import Fence
from schedsvc.placement.gang_domains import domain_checks
from schedsvc.placement.gangs import is_plain, record_of
from schedsvc.placement.model_choice import has_choice_of_models
from schedsvc.placement.order import ordering_queue
from schedsvc.placement.quota import bounds_of, queue_refusal
from schedsvc.placement.rules import Rules
from schedsvc.placement.run_ranking import RunRanking
from schedsvc.placement.runtimes import recorded_stay_ms, time_limit_ms
from schedsvc.placement.scorers.waste.learning import Learner
from schedsvc.placement.topology_counts import DomainLimit
from schedsvc.placement.verify import first_state, unused_id
from schedsvc.state.draft import Draft
from schedsvc.state.load import Charge, Horizon, allocation_footprint
from schedsvc.state.node_state import NodeState

SHORTEST_RUN = 4
"""Fewer tasks are placed sooner one by one."""
_LONGEST_RUN = 500
"""Ending a run is one step, which no other call can interrupt."""


class _Form(msgspec.Struct):
    """What the tasks of one shape have in common."""

    compiled: CompiledTask
    fences: list[Fence]
    ranking: RunRanking | None = None
    """Made when the first of them has its node chosen."""


class _Kind(msgspec.Struct):
    """What those that also have the same terms have in common."""

    form: _Form
    template: Allocation
    goes_by_score: bool
    charges: dict[tuple[DeviceGrant, ...], list[Charge]] = {}
    """By the devices that one gets."""


class TaskRun:
    """Call `end` before anything else reads the draft. The next task then begins a new run."""

    def __init__(self, draft: Draft, rules: Rules, nomination: str = "") -> None:
        self._draft, self._rules, self._nomination = draft, rules, nomination
        self._state = first_state(nomination)
        self._horizon = Horizon.LATER if nomination else Horizon.NOW
        self._begin()

    def _begin(self) -> None:
        self._forms: dict[Shape, _Form | None] = {}
        self._kinds: dict[tuple[Shape, Terms], _Kind] = {}
        self._fences: dict[Hashable, Fence] = {}
        self._placed: list[Allocation] = []
        self._path: list[str] = []
        """Where each of those went."""
        self._nodes: dict[str, NodeState] = {}
        """Those that it has changed."""
        self._task_keys: set[str] = set()
        self._workloads: set[str] = set()
        self._has_devices = False

    def end(self) -> None:
        if self._placed:
            self._draft.cluster.apply_all([(None, each) for each in self._placed])
        for form in self._forms.values() if self._has_devices else ():
            if form and form.ranking:  # Only devices are slow enough to rate for this to pay.
                form.ranking.hand_back()
        if self._forms:
            self._begin()

    def let_learn(self, learner: Learner) -> Steps[None]:
        """For a learner that is due. Where there are devices, ratings may change."""
        if self._has_devices or self._draft.cluster.forecasts:
            self.end()
        return learner.catch_up()

    def schedule(self, spec: WorkloadSpec, manager: str) -> Allocation | None:
        """Puts a workload on its best node, if it is one task that joins nothing."""
        cluster, name = self._draft.cluster, spec.name
        is_known = name and (name in self._workloads or record_of(cluster, name, manager))
        if is_known or not is_plain(cluster, spec):
            return None
        return self._add(spec.tasks[0], "", (), name, spec.terms, manager)

    def put(self, wanted: Assignment, manager: str) -> Allocation | None:
        """Puts a task on the node that is named, or else on its best."""
        task, workload = wanted.task, wanted.workload
        if workload and domain_checks(self._draft.cluster, workload, manager, task.subgroup):
            return None
        return self._add(task, wanted.node, wanted.devices, workload, wanted.terms, manager)

    def _add(
        self,
        task: Task,
        name: str,
        named: tuple[DeviceGrant, ...],
        workload: str,
        terms: Terms,
        manager: str,
    ) -> Allocation | None:
        if len(self._placed) == _LONGEST_RUN:
            self.end()
        draft, cluster, key = self._draft, self._draft.cluster, task.key
        if task.replica or key in self._task_keys or key in cluster.names:
            return None
        pending = cluster.pending.get(PendingTask.key_of(task)) if cluster.pending else None
        if pending and not self._has_only_waited(pending, workload, manager):
            return None
        kind = self._kinds.get((task.shape, terms)) or self._new_kind(task, terms)
        if kind is None:
            return None
        form = kind.form
        if not name:
            name = self._best(form) if kind.goes_by_score else ""
        elif form.fences and any(fence.closes(name) for fence in form.fences):
            return None
        # The checks judge the node itself, so room never rests on a cache.
        node = self._nodes.get(name) or cluster.nodes.get(name)
        if node is None or (grants := form.compiled.local_fit(cluster, node, named)) is None:
            return None
        if pending:
            draft.remove(pending)
        allocation = replace(
            kind.template,
            id=unused_id(draft),
            task=task,
            node=node.node.name,
            devices=grants,
            workload=workload,
            manager=manager,
            revision=cluster.revision,
        )
        self._task_keys.add(key)
        self._note(kind, node, allocation)
        return allocation

    def _has_only_waited(self, pending: PendingTask, workload: str, manager: str) -> bool:
        """Whether a pending task is this very one, and brings no past with it."""
        owner = self._draft.cluster.workloads[pending.workload].manager
        is_same = pending.workload == workload and owner == manager
        return is_same and not (pending.served_ms or pending.declined_on)

    def _note(self, kind: _Kind, node: NodeState, allocation: Allocation) -> None:
        name, grants = allocation.node, allocation.devices
        if (charge := kind.charges.get(grants)) is None:
            charge = kind.charges[grants] = [(allocation_footprint(allocation), 1)]
            self._has_devices |= bool(grants)
        self._nodes[name] = node.charged(charge, node.allocations.set(allocation.id, allocation))
        self._placed.append(allocation)
        self._path.append(name)
        self._draft.changes.append((None, allocation))
        self._workloads.add(allocation.workload)
        for fence in self._fences.values():
            fence.add(allocation.task.shape, name)

    def _new_kind(self, task: Task, terms: Terms) -> _Kind | None:
        draft, cluster, shape = self._draft, self._draft.cluster, task.shape
        if shape not in self._forms:
            self._forms[shape] = self._new_form(shape)
        form = self._forms[shape]
        if form is None or queue_refusal(cluster, terms) or bounds_of(cluster, terms):
            return None
        if shape.devices and has_choice_of_models(cluster, form.compiled, terms):
            return None
        template = Allocation(
            "",
            task,
            "",
            self._state,
            terms=terms,
            start_ms=draft.now_ms,
            nomination=self._nomination,
            expected_ms=recorded_stay_ms(cluster, task, terms),
            time_limit_ms=time_limit_ms(cluster, task, terms),
        )
        goes_by_score = form.compiled.has_only_local_scores and not ordering_queue(cluster, terms)
        kind = self._kinds[shape, terms] = _Kind(form, template, goes_by_score)
        return kind

    def _new_form(self, shape: Shape) -> _Form | None:
        cluster = self._draft.cluster
        if shape.claims or shape.volumes or cluster.holds or cluster.windows or not cluster.nodes:
            return None
        if any(term not in cluster.shapes_by_tag for term in shape.anti_affinity):
            return None  # It would bring new limits for other shapes.
        compiled = self._rules.compiled(shape, self._horizon)
        limits = compiled.domain_limits(cluster)
        return None if limits is None else _Form(compiled, [self._fence(each) for each in limits])

    def _fence(self, limit: DomainLimit) -> Fence:
        key = limit.count_key.identity, limit.slack, limit.min_domains
        if key not in self._fences:
            fence = self._fences[key] = Fence(self._draft.cluster, limit)
            for each in self._placed:
                fence.add(each.task.shape, each.node)
        return self._fences[key]

    def _best(self, form: _Form) -> str:
        if form.ranking is None:
            cluster = self._draft.cluster
            form.ranking = RunRanking(cluster, form.compiled, form.fences, self._path, self._nodes)
        return form.ranking.best()
