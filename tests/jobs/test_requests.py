"""Dry runs, retries and refusals."""

import pytest

from schedsvc_client import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    job,
    job_group,
    task,
)
from tests.jobs.support import web


def test_a_dry_run_returns_the_difference_and_changes_nothing(fleet):
    fleet.run(job("web", [*web().groups, job_group("old", 2)]))
    before = fleet.server.engine.durable
    changed = web("v2", 5, task(cpu=5), canaries=1)
    reply = fleet.client.put_job(changed, dry_run=True)
    assert fleet.server.engine.durable is before
    app, old = reply.differences
    assert list(app.changed_fields) == ["count", "payload", "spec.resources", "update.canaries"]
    assert (app.create_count, app.replace_count, app.canary_count, app.unplaced_count) == (
        2,
        3,
        1,
        2,
    )
    assert "insufficient cpu" in app.unplaced_reason
    assert (old.name, old.stop_count) == ("old", 2)
    app.ClearField("unplaced_count")
    app.ClearField("unplaced_reason")
    real = fleet.client.put_job(changed)
    assert (real.job, real.differences) == (reply.job, reply.differences)


def test_an_equal_job_makes_no_version_and_a_retry_replays(fleet):
    first = fleet.client.put_job(web("v1"), request_id="a")
    again = fleet.client.put_job(first.job.job)
    assert (first.changed, again.changed, again.job.version) == (True, False, 1)
    fleet.client.put_job(web("v2"))
    assert fleet.client.put_job(web("v1"), request_id="a") == first
    assert fleet.status().version == 2


def test_jobs_of_one_name_in_two_namespaces_are_two_jobs(fleet):
    for namespace in "ab":
        fleet.client.put_job(job("web.v1", job_group("app", 1), namespace=namespace))
    fleet.settle()
    fleet.client.stop_job("web.v1", namespace="a")
    assert [each.task.spec.namespace for each in fleet.allocations()] == ["b"]
    assert [each.stopped for each in fleet.client.list_jobs()] == [True, False]
    assert len(fleet.client.list_jobs(namespace="b")) == 1


def test_calls_that_do_not_suit_the_job_are_refused(fleet):
    client, other = fleet.client, fleet.server.client(manager="other")
    fleet.run(web())
    refusals = [
        (NotFoundError, "no job default/nope", lambda: client.stop_job("nope")),
        (PermissionDeniedError, "belongs to", lambda: other.put_job(web("v2"))),
        (PermissionDeniedError, "belongs to", lambda: other.stop_job("web")),
        (FailedPreconditionError, "1, not 0", lambda: client.put_job(web(), expected_version=0)),
        (FailedPreconditionError, "1, not 2", lambda: client.stop_job("web", expected_version=2)),
        (FailedPreconditionError, "its type", lambda: client.put_job(web(batch=True))),
        (FailedPreconditionError, "has succeeded", lambda: client.pause_rollout("web")),
        (FailedPreconditionError, "has succeeded", lambda: client.fail_rollout("web")),
        (FailedPreconditionError, "no earlier version", lambda: client.revert_job("web")),
    ]
    for error, words, call in refusals:
        with pytest.raises(error, match=words):
            call()
    assert (fleet.status().version, fleet.counts().healthy) == (1, 3)


BAD_JOBS = {
    "job.name": job("", job_group("a", 1)),
    "job.groups": job("web", [job_group(name, 60_000) for name in "ab"]),
    "job.groups[1].name": job("web", [job_group("a", 1)] * 2),
    "job.groups[0].name": job("web", job_group("a.b", 1)),
    "job.groups[0].count": web(count=-1),
    "job.groups[0].payload": web("x" * 20_000),
    "job.groups[0].spec.namespace": web(each=task(namespace="other")),
    "job.groups[0].spec.node_policy": web(each=task(node_policy="nope")),
    "job.groups[0].terms.queue": web(terms={"queue": "nope"}),
    "job.groups[0].terms.min_tasks": web(terms={"min_tasks": 2}),
    "job.groups[0].update": web(batch=True, canaries=1),
    "job.groups[0].update.max_parallel": web(max_parallel=0),
    "job.groups[0].reschedule.max_delay_ms": web(retry={"max_delay_ms": 1}),
}


def test_a_bad_job_is_refused_with_its_field(client):
    for field, bad in BAD_JOBS.items():
        with pytest.raises(InvalidArgumentError) as refusal:
            client.put_job(bad)
        assert refusal.value.field == field
    assert client.list_jobs() == []
