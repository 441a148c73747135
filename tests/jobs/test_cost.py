"""The work of a rollout is counted, not timed."""

import json

import pytest

from schedsvc.codec import stored
from schedsvc.core import node_manager
from schedsvc.core.controllers.jobs import STEPS_PER_PASS
from schedsvc.core.controllers.jobs import Jobs as JobsController
from schedsvc.core.facts.reports import apply_reports
from schedsvc.model.allocation import Event, Report, State
from schedsvc.model.base import DEFAULT
from schedsvc.model.change import edit_of
from schedsvc.model.job import GroupSpec, JobSpec, Template, UpdatePolicy
from schedsvc.model.node import Node
from schedsvc.model.task import Shape
from schedsvc.planning.jobs import commands
from schedsvc.planning.jobs.replica_index import GroupIndex
from schedsvc_tools.bench import __main__ as bench
from tests.support.world import CoreWorld


def put(world, count, image):
    template = Template(Shape(), payload=(("image", image),))
    group = GroupSpec("app", count, template, UpdatePolicy(progress_deadline_ms=60_000))
    world.write(lambda draft: commands.put(draft, JobSpec(DEFAULT, "web", (group,)), DEFAULT))


def report_healthy(world):
    assigned = [each for each in world.cluster.allocations.values() if each.state is State.ASSIGNED]
    reports = [Report(each.id, Event.RUNNING, healthy=True) for each in assigned]
    world.write(lambda draft: apply_reports(draft, reports, DEFAULT))


def cost_of_one_health_report(count, monkeypatch):
    """The names that are judged, and the bytes that are stored, for the step that it allows."""
    world, surveyed = CoreWorld(), []
    world.write(lambda draft: node_manager.register(draft, Node("n"), DEFAULT))
    for image in ("old", "new"):
        put(world, count, image)
        world.settle()
        report_healthy(world)
        if image == "old":
            world.settle()
    survey = GroupIndex.survey
    with monkeypatch.context() as patch:
        patch.setattr(GroupIndex, "survey", lambda *a: surveyed.append(a) or survey(*a))
        changes = world.run(JobsController)
        world.settle()
    assert len(world.cluster.stopping) == 2
    return len(surveyed), sum(len(run.data) for run in stored.encode_runs(map(edit_of, changes)))


def test_a_health_report_costs_the_same_in_a_job_of_any_size(monkeypatch):
    (few, small), (many, large) = (cost_of_one_health_report(n, monkeypatch) for n in (5, 600))
    assert many == few
    assert large < 1.1 * small


def test_a_large_job_is_started_in_bounded_passes_that_take_turns_with_others():
    world = CoreWorld()
    put(world, 3 * STEPS_PER_PASS, "old")
    other = JobSpec(DEFAULT, "zoo", (GroupSpec("app", 1, Template(Shape())),))
    world.write(lambda draft: commands.put(draft, other, DEFAULT))
    world.run(JobsController)
    assert len(world.cluster.pending) == STEPS_PER_PASS
    world.run(JobsController)
    assert "default/zoo.app[0]" in world.cluster.pending


@pytest.mark.bench
def test_the_benchmark_runs(capsys):
    assert bench.main(["rollout", "--scale", "0.004", "--no-peer", "--json"]) == 0
    assert "40 replicas" in json.dumps(json.loads(capsys.readouterr().out))
