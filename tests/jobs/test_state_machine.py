"""Any mix of events keeps names unique and the budget whole, and then the job converges.

JOB_EXAMPLES=3000 searches for longer.
"""

import os
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from msgspec.structs import replace

from schedsvc.core import node_manager
from schedsvc.core.controllers.jobs import Jobs as JobsController
from schedsvc.core.controllers.pending import PendingQueue
from schedsvc.core.facts.reports import apply_reports
from schedsvc.model.allocation import Allocation, Assignment, Event, Report, State
from schedsvc.model.base import DEFAULT, finish
from schedsvc.model.errors import FailedPreconditionError
from schedsvc.model.job import GroupSpec, JobSpec, RolloutState, Template, UpdatePolicy
from schedsvc.model.node import Node
from schedsvc.model.task import Shape, Task, Terms, intern_shape
from schedsvc.placement import lifecycle
from schedsvc.planning.jobs import commands, desired, replica_diff
from schedsvc.planning.jobs.reconcile import settle
from schedsvc.planning.jobs.replica_index import ReplicaIndex
from schedsvc.state.audit import audit
from tests.support.world import CoreWorld

KEY = "default/web"
NODES = [f"n{number}" for number in range(4)]
ROOMY = 64_000

picks = st.integers(0, 30)
policies = st.builds(
    UpdatePolicy,
    max_parallel=st.integers(1, 2),
    canaries=st.integers(0, 2),
    auto_promote=st.booleans(),
    progress_deadline_ms=st.sampled_from([None, 60_000]),
    auto_revert=st.booleans(),
    healthy_when_running=st.just(False),
    max_surge=st.sampled_from([0, 0, 1, 2]),
    stop_unhealthy_first=st.booleans(),
)
templates = st.builds(
    lambda image, cpu, priority: Template(
        intern_shape(Shape(resources=(("cpu", cpu),))),
        Terms(priority=priority),
        (("image", image),),
    ),
    st.sampled_from("abc"),
    st.sampled_from([1000, 1000, 2000]),
    st.sampled_from([0, 0, 1]),
)


class Jobs(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = CoreWorld()
        self.reported = 0
        self.may_have_duplicates = False

    @property
    def job(self):
        return self.world.cluster.jobs[KEY]

    def allocations(self, *states):
        found = [each for each in self.world.cluster.allocations.values() if each.state in states]
        return sorted(found, key=lambda each: (each.task.name, each.id))

    def pick(self, number, *states):
        found = self.allocations(*states)
        return [found[number % len(found)]] if found else []

    def report(self, allocations, event, **fields):
        reports = [Report(each.id, event, **fields) for each in allocations]
        self.world.write(lambda draft: apply_reports(draft, reports, DEFAULT))

    def put(self, **changes):
        group = replace(self.job.spec.groups[0], **changes)
        self.put_spec(replace(self.job.spec, groups=(group, *self.job.spec.groups[1:])))

    def put_spec(self, spec):
        self.world.write(lambda draft: commands.put(draft, spec, DEFAULT))

    def command(self, function, *arguments):
        with suppress(FailedPreconditionError):
            self.world.write(lambda draft: function(draft, self.job, *arguments))

    def register(self, name, cpu):
        node = Node(name, resources=(("cpu", cpu),), heartbeat_timeout_ms=10**12)
        self.world.write(lambda draft: node_manager.register(draft, node, DEFAULT))

    def flag(self, name, **flag):
        if name in self.world.cluster.nodes:
            self.world.write(lambda draft: node_manager.set_flag(draft, [name], DEFAULT, **flag))

    @initialize(
        count=st.integers(1, 5),
        template=templates,
        update=policies,
        cpu=st.sampled_from([2000, 8000]),
    )
    def start(self, count, template, update, cpu):
        self.cpu = cpu
        for name in NODES:
            self.register(name, cpu)
        groups = (GroupSpec("app", count, template, update), GroupSpec("db", 1, template))
        self.put_spec(JobSpec(DEFAULT, "web", groups))
        self.all_goes_well()

    # What callers do. Unless `at_once`, the next event comes before the service has reacted.

    def then(self, at_once):
        if at_once:
            self.settle()

    @rule(template=templates, count=st.none() | st.integers(0, 6), at_once=st.booleans())
    def update(self, template, count, at_once):
        self.put(template=template, count=self.job.spec.groups[0].count if count is None else count)
        self.then(at_once)

    @rule(count=st.integers(0, 6), at_once=st.booleans())
    def scale(self, count, at_once):
        serving = self.serving()
        self.put(count=count)
        group, rollout = self.job.spec.groups[0], self.job.rollouts[0]
        if group.update.stop_unhealthy_first and serving:
            assert len(serving & {*indexes(group, rollout)}) == min(count, len(serving))
        self.then(at_once)

    @rule(update=policies)
    def change_policy(self, update):
        self.put(update=update)

    @precondition(lambda self: self.job.rollouts[0].gated)
    @rule()
    def promote(self):
        def promote(draft, job):
            job = yield from commands.promote(draft, job, ())
            yield from settle(draft, self.world.rules, job)

        self.command(promote)

    @rule(at_once=st.booleans())
    def revert(self, at_once):
        self.command(commands.revert, None)
        self.then(at_once)

    @rule(command=st.sampled_from([commands.pause, commands.resume, commands.fail, commands.stop]))
    def steer(self, command):
        self.command(command)

    # What happens to replicas and nodes.

    @rule()
    def all_goes_well(self):
        self.settle()
        self.report(self.allocations(State.STOPPING), Event.EXITED)
        self.report(self.allocations(State.ASSIGNED, State.RUNNING), Event.RUNNING, healthy=True)
        self.settle()

    @rule(number=picks, healthy=st.sampled_from([True, True, False, None]), at_once=st.booleans())
    def health(self, number, healthy, at_once):
        found = self.pick(number, State.ASSIGNED) or self.pick(number, State.RUNNING)
        self.report(found, Event.RUNNING, healthy=healthy)
        self.then(at_once)

    @rule(
        number=picks,
        event=st.sampled_from([Event.FAILED, Event.EXITED, Event.STOPPING, Event.DECLINED]),
        at_once=st.booleans(),
    )
    def crash(self, number, event, at_once):
        self.report(self.pick(number, State.ASSIGNED, State.RUNNING), event)
        self.then(at_once)

    @rule(number=picks)
    def evict(self, number):
        for victim in self.pick(number, State.ASSIGNED, State.RUNNING, State.WAITING):
            self.world.write(lambda draft, each=victim: lifecycle.stop(draft, each, evict=True))

    @rule(number=picks, event=st.sampled_from([Event.EXITED, Event.EVICTION_REFUSED]))
    def answer_a_stop(self, number, event):
        self.may_have_duplicates |= event is Event.EVICTION_REFUSED
        self.report(self.pick(number, State.STOPPING), event)

    @rule(
        index=st.integers(0, 6),
        node=st.sampled_from(NODES),
        template=templates,
        canary=st.booleans(),
    )
    def report_a_namesake(self, index, node, template, canary):
        self.reported += 1
        self.may_have_duplicates = True
        fact = Assignment(Task(f"web.app[{index}]", template.shape, canary), node)
        report = Report(f"stray-{self.reported}", Event.RUNNING, fact)
        self.world.write(lambda draft: apply_reports(draft, [report], DEFAULT))

    @rule(name=st.sampled_from(NODES), on=st.booleans(), at_once=st.booleans())
    def drain(self, name, on, at_once):
        self.flag(name, draining=on)
        self.then(at_once)

    @rule(name=st.sampled_from(NODES), on=st.booleans(), at_once=st.booleans())
    def fall_silent(self, name, on, at_once):
        self.flag(name, unreachable=on)
        self.then(at_once)

    @rule(name=st.sampled_from(NODES))
    def replace_node(self, name):
        self.world.write(lambda draft: node_manager.remove_all(draft, [name], DEFAULT))
        self.register(name, self.cpu)

    @rule(ms=st.sampled_from([1000, 70_000]))
    def wait(self, ms):
        self.world.now_ms += ms
        self.settle()

    @rule()
    def restart(self):
        self.world.restart()

    @rule(queue_first=st.booleans())
    def one_pass(self, queue_first):
        self.run(PendingQueue if queue_first else JobsController)

    def serving(self):
        """The indexes that are wanted, and whose replicas are healthy."""
        job, cluster = self.job, self.world.cluster
        wanted = [] if job.stopped else indexes(job.spec.groups[0], job.rollouts[0])
        return {index for index in wanted if serves(cluster, f"{KEY}.app[{index}]")}

    # What must hold. It is counted here from the allocations, and not with the reconciler's marks.

    def settle(self):
        for _ in range(10_000):
            if self.world.core.idle:
                return
            for controller in self.world.controllers:
                self.run(type(controller))
        raise AssertionError("the controllers never come to rest")

    def run(self, controller):
        before, job = self.world.cluster, self.job
        changes = self.world.run(controller)
        if controller is JobsController:
            self.check_budget(before, job, changes)
            self.check_roster()
            self.may_have_duplicates = False
        self.names_are_unique()

    def check_budget(self, before, job, changes):
        after, group, rollout = self.world.cluster, job.spec.groups[0], job.rollouts[0]
        keys = [f"{KEY}.app[{index}]" for index in ([] if job.stopped else indexes(group, rollout))]

        taken_down = [key for key in keys if serves(before, key) and not serves(after, key)]
        if any(type(new) is Allocation and new.evicted for _, new in changes):
            return  # Preemption has no budget.
        for key in taken_down:
            assert after.holders(key, False), f"{key} was stopped without its replacement"
            assert not group.update.max_surge, f"{key} was stopped before its successor served"
        new_and_unhealthy = [
            key
            for key in keys
            for each in after.holders(key, False)
            if desired.version_of(each.task) == rollout.version and not serves(after, key)
        ]
        if taken_down:
            assert len({*taken_down, *new_and_unhealthy}) <= group.update.max_parallel
        if rollout.gated or job.state in (RolloutState.PAUSED, RolloutState.FAILED):
            for key in taken_down:
                drained = (before.node_records[e.node].draining for e in before.holders(key, False))
                assert any(drained), f"{key} was updated while the rollout was held back"
        allowed = (group.update.canaries if rollout.gated else 0) + group.update.max_surge
        # A successor that has begun may finish, whatever the policy has become since.
        begun = canary_names(before) if group.update.max_surge else set()
        assert len(canary_names(after)) <= allowed + len(begun)
        if not rollout.gated and canary_names(after) - begun:
            assert len(canary_names(after)) <= allowed

    def check_roster(self):
        """What was kept up to date name by name equals what is built afresh."""
        world, kept = self.world, self.world.controller(JobsController).indexes.get(KEY)
        if kept is None or kept.job is not self.job:
            return
        finish(kept.refresh(world.cluster, world.now_ms))
        fresh = finish(ReplicaIndex.build(world.cluster, self.job, world.now_ms))
        for name, group in fresh.groups.items():
            assert kept.groups[name].verdicts == group.verdicts
            assert +kept.groups[name].counts == +group.counts
            refused = [why for why in kept.groups[name].blocked.values() if "is taken" in why]
            assert not refused, "the reconciler asked for a name that is held"

    @invariant()
    def names_are_unique(self):
        """Only a report can make a duplicate, and the next pass heals it."""
        cluster = self.world.cluster
        holders = [each for each in cluster.allocations.values() if not_stopping(each)]
        if not self.may_have_duplicates:
            tasks = [each.task for each in (*holders, *cluster.pending.values())]
            names = Counter((task.name, task.canary) for task in tasks)
            assert max(names.values(), default=1) == 1, f"a name is given out twice: {names}"

    def teardown(self):
        if KEY not in self.world.cluster.jobs:
            return
        assert finish(audit(self.world.cluster)).drift == []
        for name in NODES:
            self.flag(name, draining=False, unreachable=False)
            self.register(name, ROOMY)
        self.put()
        for _ in range(40):
            self.command(commands.resume)
            self.all_goes_well()
            if self.job.rollouts[0].gated:
                self.promote()
            self.world.now_ms += 40_000
            if self.is_done():
                break
        self.check_converged()

    def is_done(self):
        states = {(each.state, each.healthy) for each in self.world.cluster.allocations.values()}
        return (
            self.job.state is RolloutState.SUCCEEDED
            and states <= {(State.RUNNING, True)}
            and len(self.world.cluster.allocations) == sum(g.count for g in self.job.spec.groups)
        )

    def check_converged(self):
        world, job = self.world, self.job
        assert job.state is RolloutState.SUCCEEDED
        expected = [
            (f"web.{group.name}[{index}]", False, rollout.version, group.template)
            for group, rollout in zip(job.spec.groups, job.rollouts, strict=True)
            for index in indexes(group, rollout)
        ]
        assert expected == [
            (t.name, t.canary, t.replica.version, Template(t.shape, each.terms, t.replica.payload))
            for each in self.allocations(*State)
            for t in [each.task]
        ]
        assert not world.cluster.pending
        world.restart()
        world.now_ms += 10**9
        assert world.run(JobsController) == []
        assert not world.controller(JobsController).alarms.due
        assert finish(audit(world.cluster)).drift == []


def serves(cluster, key):
    return any(
        each.state is State.RUNNING
        and each.healthy
        and not cluster.node_records[each.node].unreachable
        for each in cluster.holders(key, False)
    )


def indexes(group, rollout):
    found = sorted({*range(group.count), *rollout.extras} - {*rollout.gaps})
    assert len(found) == group.count
    return found


def canary_names(cluster):
    records = (*filter(not_stopping, cluster.allocations.values()), *cluster.pending.values())
    return {each.task.name for each in records if each.task.canary}


def not_stopping(allocation):
    return allocation.state is not State.STOPPING


def test_names_stay_unique_the_budget_holds_and_the_job_converges():
    examples = int(os.environ.get("JOB_EXAMPLES", "100"))
    run_state_machine_as_test(
        Jobs, settings=settings(max_examples=examples, stateful_step_count=40)
    )


def overlook_waiting_holders(monkeypatch):
    holders = replica_diff.ReplicaSlot.holders
    monkeypatch.setattr(
        replica_diff.ReplicaSlot,
        "holders",
        lambda self, canary: [e for e in holders(self, canary) if e.state is not State.WAITING],
    )


def count_one_holder_at_most(monkeypatch):
    holders = replica_diff.ReplicaSlot.holders
    monkeypatch.setattr(
        replica_diff.ReplicaSlot, "holders", lambda self, canary: holders(self, canary)[:1]
    )


def lose_names_beyond_the_count(monkeypatch):
    monkeypatch.setattr("schedsvc.state.derive.count_replica_name", lambda *_: None)
    monkeypatch.setattr("schedsvc.state.allocation_indexes.count_replica_name", lambda *_: None)
    monkeypatch.setattr("schedsvc.state.audit._Recount._add_replica_name", lambda *_: None)


def ignore_the_budget(monkeypatch):
    monkeypatch.setattr("schedsvc.planning.jobs.reconcile.has_budget", lambda *_: True)


@pytest.mark.parametrize(
    "fault",
    [
        overlook_waiting_holders,
        count_one_holder_at_most,
        lose_names_beyond_the_count,
        ignore_the_budget,
    ],
)
def test_the_machine_catches_a_broken_reconciler(fault, monkeypatch):
    fault(monkeypatch)
    quick = settings(
        max_examples=500,
        stateful_step_count=40,
        phases=[Phase.generate],
        report_multiple_bugs=False,
    )
    with pytest.raises(AssertionError):
        run_state_machine_as_test(Jobs, settings=quick)
