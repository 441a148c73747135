"""Planners work on forks: no write waits for a search, and a stale plan does no harm."""

import itertools

import pytest

from schedsvc.core import core, node_manager
from schedsvc.core.controller import Controller
from schedsvc.core.controller_set import RunawayError
from schedsvc.core.controllers.jobs import Jobs
from schedsvc.core.controllers.pending import PendingQueue
from schedsvc.core.core import Core
from schedsvc.core.options import EngineOptions
from schedsvc.core.plan_queue import Ticket
from schedsvc.core.schedule_planner import SchedulePlanner
from schedsvc.core.searches import Replay
from schedsvc.core.write import Write
from schedsvc.model.allocation import Event, State
from schedsvc.model.base import DEFAULT, finish
from schedsvc.model.bookkeeping import Watermark
from schedsvc.model.change import edit_of
from schedsvc.model.job import GroupSpec, JobSpec, Template
from schedsvc.model.task import Shape, Terms
from schedsvc.model.workload import Queue
from schedsvc.planning import schedule
from schedsvc.planning.jobs import commands
from schedsvc.planning.jobs.reconcile import Reconciler
from schedsvc.planning.proposal import Proposal
from schedsvc.planning.queues import put_queues
from schedsvc.planning.workloads import cancel
from schedsvc.state.audit import audit
from schedsvc.state.cluster import Cluster
from schedsvc_client import node, task, workload
from tests.planning.support import World, gang, lone, names, several


class PausingWorld(World):
    """A planner leaves the writer at its first pause, and its search waits for `resume`."""

    def take_turns(self):
        """Carries out the writes that may go now. Each is slow, as the clock sees it."""
        while self.core.queue.has_ready:
            for _ in self.core.write_next():
                self.clock.advance(20)

    def start(self, write):
        ticket = Ticket(write)
        self.core.submit(ticket)
        self.take_turns()
        return ticket

    def start_pass(self):
        self.core.wake()
        self.take_turns()
        assert self.core.searches

    def write(self, act):
        if not self.core.searches:
            return super().write(act)
        ticket = self.start(Write(act))
        assert ticket.error is None
        return ticket.result

    def overtake(self, work):
        """Places work in the writer, while the search has yet to commit."""
        while not self.core.searches[0].planner.is_searching:
            self.core.search_next()
        self.core.search_next()
        ticket = Ticket(self.scheduling(work))
        self.core.submit(ticket)
        while ticket.result is None and self.core.queue.has_ready:
            finish(self.core.write_next())
        return ticket

    def resume(self):
        self.core.work_off()


@pytest.fixture
def long_searches(monkeypatch):
    """Any planning for more than one task counts as a search."""
    is_long = property(lambda self: self.budget.units > Proposal().budget.units + 200)
    monkeypatch.setattr(Proposal, "is_searching", is_long)


@pytest.fixture(autouse=True)
def frequent_pauses(monkeypatch):
    monkeypatch.setattr(schedule, "_LONE_TASKS_PER_STEP", 1)


def two_nodes(**options):
    return PausingWorld([node("a", cpu=2), node("b", cpu=2)], **options)


def test_an_exit_goes_past_a_long_batch_and_other_placements_wait_for_it():
    world = two_nodes()
    [old] = world.schedule(lone("old", cpu=1)).placed
    batch = world.start(world.scheduling(several("t", 3, cpu=1)))
    rival = world.start(world.scheduling(lone("rival", cpu=2)))
    world.report([old])
    assert (world.allocations(), batch.result, rival.result) == ([], None, None)
    world.resume()
    assert (names(batch.result.placed), rival.result.placed) == (["t0", "t1", "t2"], [])
    assert {each.revision for each in batch.result.placed} == {world.cluster.revision}
    world.audit()


def test_a_placement_on_a_node_that_has_gone_is_made_elsewhere():
    world = two_nodes()
    batch = world.start(world.scheduling(several("t", 3, cpu=1)))
    world.write(lambda draft: node_manager.remove_all(draft, ["a"], DEFAULT))
    world.resume()
    assert [each.node for each in batch.result.placed] == ["b", "b"]
    assert [each.reason.code for each in batch.result.unplaced] == ["insufficient_resource"]
    world.audit()


@pytest.mark.usefixtures("long_searches")
def test_a_search_that_is_overtaken_gives_no_room_twice():
    world = two_nodes()
    search = world.start(world.scheduling(gang("g", 4, {"cpu": 1})))
    assert names(world.overtake(lone("quick", cpu=1)).result.placed) == ["quick"]
    world.resume()
    assert (search.result.placed, len(search.result.unplaced)) == ([], 4)
    assert names(world.allocations()) == ["quick"]


@pytest.mark.usefixtures("long_searches")
def test_a_search_that_is_overtaken_twice_gets_the_right_of_way():
    world = PausingWorld([node(f"n{index}", cpu=2) for index in range(8)])
    world.enqueue(gang("g", 2, {"cpu": 2}))
    overtook = []
    while not world.cluster.members.get("g"):
        world.start_pass()
        overtook.append(world.overtake(lone(f"quick{len(overtook)}", cpu=2)).result is not None)
        world.resume()
    assert overtook == [True, True, False]
    world.audit()


def test_a_workload_that_is_cancelled_during_its_pass_is_not_placed():
    world = two_nodes()
    world.enqueue([gang("g", 2, {"cpu": 2}), lone("next", cpu=2)])
    world.start_pass()
    world.write(lambda draft: cancel(draft, DEFAULT, ["g"]))
    world.resume()
    world.settle()
    assert names(world.allocations()) == ["next"]


def test_room_that_is_freed_during_a_pass_is_not_missed():
    world = PausingWorld([node("a", cpu=2)])
    running = world.schedule(lone("old", cpu=2)).placed
    world.enqueue(several("t", 2, cpu=1))
    world.start_pass()
    world.report(running)
    world.resume()
    world.settle()
    assert names(world.allocations()) == ["t0", "t1"]


def test_reasons_are_recorded_by_a_pass_that_was_overtaken():
    world = two_nodes()
    world.enqueue(lone("big", cpu=3))
    world.start_pass()
    world.write(lambda draft: node_manager.set_flag(draft, ["a"], DEFAULT, cordoned=True))
    world.resume()
    assert world.cluster.workloads["big"].reason.code == "insufficient_resource"


def test_nobody_is_evicted_for_room_that_came_free_during_the_search():
    world = two_nodes()
    kept, leaving = world.schedule([lone("kept", cpu=2), lone("leaving", priority=1, cpu=2)]).placed
    world.report([kept, leaving], Event.RUNNING)
    search = world.start(world.scheduling(lone("urgent", priority=9, cpu=2), preempt=True))
    world.report([leaving])
    world.resume()
    assert search.result.evicted == []
    assert names(world.allocations(State.RUNNING, State.ASSIGNED)) == ["kept", "urgent"]


def test_a_gang_that_is_committed_to_a_newer_state_keeps_its_topology():
    world = PausingWorld([node(n, cpu=2, labels={"rack": n}) for n in "ab"])
    [old] = world.schedule(lone("old")).placed
    batch = world.start(world.scheduling(gang("g", 2, {"cpu": 1}, required_level="rack")))
    world.report([old])
    assert batch.result is None
    world.resume()
    [third] = world.schedule(workload("g", task("g2", cpu=1))).unplaced
    assert "outside the workload's rack" in third.reason.message
    world.audit()


def put_job(world, name, cpu, priority=0):
    template = Template(Shape(resources=(("cpu", cpu),)), terms=Terms(priority=priority))
    spec = JobSpec(DEFAULT, name, (GroupSpec("app", 1, template),))
    world.write(lambda draft: commands.put(draft, spec, DEFAULT))


def test_a_replacement_that_must_preempt_searches_outside_its_jobs_pass():
    world = World([node("a", cpu=2)])
    put_job(world, "web", 1000, priority=5)
    world.settle()
    world.schedule(lone("victim", cpu=1))
    world.report(world.allocations(), Event.RUNNING)
    put_job(world, "web", 2000, priority=5)
    world.run(Jobs)
    assert not world.cluster.stopping
    world.settle()
    assert names(world.allocations(State.STOPPING)) == ["victim", "web.app[0]"]
    assert names(world.allocations(State.WAITING)) == ["web.app[0]"]


def test_a_job_that_raises_holds_up_no_other(monkeypatch):
    faults, reconcile = [], Reconciler.reconcile
    world = World([node("a", cpu=2)], on_fault=lambda culprit, _: faults.append(culprit))
    with monkeypatch.context() as patch:
        patch.setattr(
            Reconciler,
            "reconcile",
            lambda self, job, patient: 1 / 0 if "bad" in job.key else reconcile(self, job, patient),
        )
        put_job(world, "bad", 1000)
        put_job(world, "good", 1000)
        world.settle()
    assert (faults, names(world.allocations())) == (["job default/bad"], ["good.app[0]"])
    world.advance(60_000)
    assert len(world.allocations()) == 2


class Echo(Controller):
    def react(self, draft, changes):
        draft.put(Watermark("echo", len(draft.changes)))
        yield


def test_reactions_that_never_end_fail_their_write():
    core = Core(Cluster(), [Echo()], EngineOptions())
    with pytest.raises(RunawayError):
        core.commit(Write(lambda draft: Echo().react(draft, ())))
    assert core.head.revision == 0


def test_a_controller_that_keeps_failing_is_tried_less_and_less_often(monkeypatch):
    times = []
    world = World(on_fault=lambda *_: times.append(world.now_ms))
    monkeypatch.setattr(Jobs, "run", lambda *_: 1 / 0)
    put_job(world, "web", 1000)
    world.advance(7000)
    assert [time_ms - times[0] for time_ms in times] == [0, 1000, 3000, 7000]


@pytest.mark.parametrize("minimum", [4, 1])
def test_fewer_are_evicted_if_some_room_came_free_during_the_search(minimum):
    world = PausingWorld([node(f"n{index}", cpu=1) for index in range(7)])
    world.schedule(several("low", 4, cpu=1))
    leaving = world.schedule(several("high", 3, priority=20, cpu=1)).placed
    urgent = gang("g", 4, {"cpu": 1}, priority=9, min_tasks=minimum)
    search = world.start(world.scheduling(urgent, preempt=True))
    world.report(leaving)
    world.resume()
    assert (len(search.result.placed), len(search.result.evicted)) == (4, 1)


def test_later_work_of_a_pass_does_not_take_what_a_stale_decision_now_needs():
    world = PausingWorld([node(name, cpu=1) for name in "abcd"])
    terms = {"never_preempts": True}
    world.enqueue([gang(n, 2, {"cpu": 1}, priority=p, **terms) for n, p in [("hi", 9), ("lo", 1)]])
    world.start_pass()
    world.write(lambda draft: node_manager.set_flag(draft, ["a"], DEFAULT, cordoned=True))
    world.settle()
    assert names(world.allocations()) == ["hi0", "hi1"]


def replaying():
    """A large preempting batch that has been overtaken, and whose replay has just begun."""
    world = PausingWorld([node(f"n{index}", cpu=4) for index in range(4)])
    world.report(world.schedule(several("low", 16, cpu=1)).placed, Event.RUNNING)
    batch = world.start(world.scheduling(several("up", 6, priority=9, cpu=1), True))
    world.register([node("aside")])
    while not isinstance(world.core.searches[0], Replay):
        world.core.search_next()
        world.take_turns()
    victims = {e.id for each in batch.write.act.proposal.decisions for e in each.evicted}
    return world, batch, [each for each in world.allocations() if each.id in victims]


@pytest.fixture
def replays(monkeypatch):
    """Every plan counts as large. It lists each replay's revision."""
    revisions, replay = [], SchedulePlanner.replay

    def noted(self, draft, base):
        revisions.append(draft.revision)
        return replay(self, draft, base)

    monkeypatch.setattr(core, "_MAX_CHANGES_REPLAYED_IN_WRITER", 0)
    monkeypatch.setattr(SchedulePlanner, "replay", noted)
    return revisions


def assert_commits_add_up(world):
    """As a standby or a watcher would follow them."""
    follower = Cluster()
    for change in itertools.chain(*world.commits):
        assert follower.apply(edit_of(change))[0] == change[0]
    assert set(follower.records()) == set(world.cluster.records())
    world.audit()


def test_exits_go_past_the_replay_of_a_large_plan_which_is_still_one_commit(replays):
    world, batch, victims = replaying()
    beside = next(e for e in world.allocations() if e.node == victims[-1].node and e not in victims)
    rival = world.start(world.scheduling(lone("rival", cpu=1)))
    world.report([victims[0], beside])
    assert (len(world.allocations()), batch.result, rival.result) == (14, None, None)
    world.resume()
    assert {each.revision for each in batch.result.placed} == set(replays)
    assert names(batch.result.evicted) == names(world.allocations(State.STOPPING))
    assert names(batch.result.evicted) == names(victims[1:])
    assert (len(world.allocations(State.ASSIGNED)), len(world.allocations(State.WAITING))) == (2, 4)
    assert_commits_add_up(world)


FACTS = {
    "work found": lambda world, victim: world.adopt(task("x", cpu=4), victim.node),
    "name taken": lambda world, _: world.adopt(task("up0"), "aside"),
    "victim stopping": lambda world, victim: world.report([victim], Event.STOPPING),
    "node gone": lambda world, victim: world.write(
        lambda draft: node_manager.remove_all(draft, [victim.node], DEFAULT)
    ),
    "queue put": lambda world, _: world.write(lambda draft: put_queues(draft, [Queue("q")])),
    "enqueued": lambda world, _: world.enqueue(lone("up0", cpu=1)),
}


@pytest.mark.parametrize("fact", FACTS)
def test_a_plan_is_verified_again_after_a_fact_that_bears_on_it(replays, fact):
    world, batch, victims = replaying()
    FACTS[fact](world, victims[0])
    revision = world.cluster.revision
    world.resume()
    assert (batch.error, replays[1]) == (None, revision + 1)
    assert finish(audit(world.cluster)).drift == []


def test_a_replay_whose_revision_has_been_used_meanwhile_gets_another(replays):
    world, batch, _ = replaying()
    while world.cluster.revision < replays[0]:
        world.register([node(f"more{world.cluster.revision}")])
    world.resume()
    assert {each.revision for each in batch.result.placed} == {replays[0] + 1}
    assert_commits_add_up(world)


def test_urgent_new_work_waits_for_few_of_a_backlogs_preemptions():
    world = World([node(f"n{index}", cpu=8) for index in range(8)])
    world.schedule(several("low", 64, cpu=1))
    world.enqueue(several("high", 60, priority=5, cpu=1))
    world.run(PendingQueue)
    world.enqueue(lone("urgent", priority=9, cpu=1))
    world.run(PendingQueue)
    assert "urgent" in world.cluster.members
    assert len(world.cluster.pending) > 10
