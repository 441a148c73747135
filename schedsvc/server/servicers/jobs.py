"""JobService."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from schedsvc.codec import fields
from schedsvc.codec.common import read_key
from schedsvc.codec.jobs import (
    difference_message,
    read_job,
    write_group_statuses,
    write_job,
    write_version,
)
from schedsvc.codec.replies import serialized
from schedsvc.core.facts.ownership import check_owner
from schedsvc.core.write import check_caller
from schedsvc.engine.pacing import drive
from schedsvc.model import limits
from schedsvc.model.base import Steps
from schedsvc.model.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from schedsvc.model.job import Job, JobVersion
from schedsvc.planning.jobs import commands
from schedsvc.planning.jobs.difference import GroupDifference, difference
from schedsvc.planning.jobs.reconcile import settle
from schedsvc.planning.jobs.status import job_status
from schedsvc.server.servicers.base import BaseServicer, caller_of, stamped
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.v1 import job_pb2
from schedsvc.v1 import job_service_pb2 as pb


class _Put(NamedTuple):
    job: Job
    differences: list[GroupDifference]
    changed: bool


class JobServicer(BaseServicer):
    service = pb.DESCRIPTOR.services_by_name["JobService"]

    async def put_job(self, request: pb.PutJobRequest) -> bytes:
        if not request.HasField("job"):
            raise InvalidArgumentError("job", "is required")
        spec = fields.inside("job", lambda job: read_job(job, self.tasks), request.job)
        expected = _optional(request, "expected_version")

        def act(draft: Draft, manager: str) -> Steps[_Put]:
            old = draft.cluster.jobs.get(spec.key)
            check_owner(old, manager)
            _check_version(spec.key, old, expected)
            commands.check_queues(draft.cluster, spec)
            new = yield from commands.put(draft, spec, manager)
            return (yield from self._compare(draft, old, new, request.dry_run))

        if not request.dry_run:
            return await self.write(request, (spec, expected), act, pb.PutJobResponse, _write_put)
        caller = caller_of(request)
        async with self.engine.what_if() as draft:
            cluster = self.engine.read()
            check_caller(cluster, caller)
            result = await drive(act(draft, caller.manager))
        reply = stamped(pb.PutJobResponse, cluster)
        _write_put(reply, result, cluster)
        return serialized(reply)

    def _compare(self, draft: Draft, old: Job | None, new: Job, dry_run: bool) -> Steps[_Put]:
        differences = yield from difference(draft, self.engine.rules, old, new, dry_run)
        return _Put(new, differences, new is not old)

    async def revert_job(self, request: pb.RevertJobRequest) -> bytes:
        version = _optional(request, "version")

        def revert(draft: Draft, job: Job) -> Steps[_Put]:
            new = yield from commands.revert(draft, job, version)
            return (yield from self._compare(draft, job, new, False))

        return await self._change(request, version, revert, pb.RevertJobResponse, _write_put)

    async def stop_job(self, request: pb.StopJobRequest) -> bytes:
        def stop(draft: Draft, job: Job) -> Steps[Job]:
            job = yield from settle(draft, self.engine.rules, commands.stop(draft, job))
            if request.purge:
                commands.purge(draft, job)
            return job

        return await self._change(request, request.purge, stop, pb.StopJobResponse, _write_job)

    async def promote_rollout(self, request: pb.PromoteRolloutRequest) -> bytes:
        groups = fields.names(request.groups, "groups", limits.MAX_JOB_GROUPS)

        def promote(draft: Draft, job: Job) -> Steps[Job]:
            job = yield from commands.promote(draft, job, groups)
            return (yield from settle(draft, self.engine.rules, job))

        return await self._change(request, groups, promote, pb.PromoteRolloutResponse, _write_job)

    async def pause_rollout(self, request: pb.PauseRolloutRequest) -> bytes:
        return await self._set_state(request, commands.pause, pb.PauseRolloutResponse)

    async def resume_rollout(self, request: pb.ResumeRolloutRequest) -> bytes:
        return await self._set_state(request, commands.resume, pb.ResumeRolloutResponse)

    async def fail_rollout(self, request: pb.FailRolloutRequest) -> bytes:
        return await self._set_state(request, commands.fail, pb.FailRolloutResponse)

    def _set_state(
        self, request: Any, command: Callable[[Draft, Job], Job], reply_type: type[Any]
    ) -> Awaitable[bytes]:
        def act(draft: Draft, job: Job) -> Steps[Job]:
            yield from ()
            return command(draft, job)

        return self._change(request, None, act, reply_type, _write_job)

    def _change(
        self,
        request: Any,
        body: object,
        change: Callable[[Draft, Job], Steps[Any]],
        reply_type: type[Any],
        fill: Callable[[Any, Any, Cluster], None],
    ) -> Awaitable[bytes]:
        """A write to a job that exists, is the caller's and has the version that it expects."""
        key = fields.inside("job", read_key, request.job)
        expected = _optional(request, "expected_version")

        def act(draft: Draft, manager: str) -> Steps[Any]:
            job = _find(draft.cluster, key)
            check_owner(job, manager)
            _check_version(key, job, expected)
            return change(draft, job)

        return self.write(request, (key, expected, body), act, reply_type, fill)

    async def get_job(self, request: pb.GetJobRequest) -> pb.GetJobResponse:
        key, cluster = fields.inside("job", read_key, request.job), self.engine.read()
        reply = stamped(pb.GetJobResponse, cluster)
        await drive(self._write_status(reply.job, cluster, _find(cluster, key)))
        return reply

    async def get_job_history(self, request: pb.GetJobHistoryRequest) -> pb.GetJobHistoryResponse:
        key, cluster = fields.inside("job", read_key, request.job), self.engine.read()

        def versions(cluster: Cluster) -> dict[str, JobVersion]:
            """By keys that sort the newest first."""
            kept = commands.history(cluster, _find(cluster, key))
            return {str(fields.INT64_MAX - each.version): each for each in kept}

        page = await self.pager.page(
            request, cluster, versions, lambda old, at: at in versions(old)
        )
        reply, found = stamped(pb.GetJobHistoryResponse, page.cluster), versions(page.cluster)
        # Callers of release 0.1 ask for no second page, so the first holds all that it can.
        reply.next_page_token = await page.fill(
            reply.versions, lambda out, at: write_version(out, found[at]), limits.MAX_REPLY_BYTES
        )
        return reply

    async def list_jobs(self, request: pb.ListJobsRequest) -> pb.ListJobsResponse:
        def wanted(cluster: Cluster, key: str) -> bool:
            job = cluster.jobs[key]
            in_namespace = request.namespace in ("", job.spec.namespace)
            return in_namespace and request.manager in ("", job.manager)

        page = await self.pager.page(
            request, self.engine.read(), lambda cluster: cluster.jobs, wanted
        )
        reply = stamped(pb.ListJobsResponse, page.cluster)
        reply.next_page_token = await page.fill(
            reply.jobs,
            lambda out, key: self._write_status(out, page.cluster, page.cluster.jobs[key]),
        )
        return reply

    def _write_status(self, out: job_pb2.JobStatus, cluster: Cluster, job: Job) -> Steps[None]:
        write_job(out, job)
        write_group_statuses(out, (yield from job_status(cluster, job, self.engine.now_ms())))


def _optional(request: Any, field: str) -> int | None:
    if not request.HasField(field):
        return None
    return fields.number(getattr(request, field), field, 0, fields.INT64_MAX)


def _find(cluster: Cluster, key: str) -> Job:
    if key not in cluster.jobs:
        raise NotFoundError(f"there is no job {key}")
    return cluster.jobs[key]


def _check_version(key: str, job: Job | None, expected: int | None) -> None:
    version = job.version if job else 0
    if expected is not None and expected != version:
        raise FailedPreconditionError(f"job {key} has version {version}, not {expected}")


def _write_job(reply: Any, job: Job, _: Cluster) -> None:
    write_job(reply.job, job)


def _write_put(reply: pb.PutJobResponse | pb.RevertJobResponse, put: _Put, _: Cluster) -> None:
    write_job(reply.job, put.job)
    reply.differences.extend(map(difference_message, put.differences))
    reply.changed = put.changed
