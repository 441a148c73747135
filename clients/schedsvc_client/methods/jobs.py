"""JobService. With `expected_version`, a write fails unless the job has that version."""

from collections.abc import Iterable

from schedsvc.v1 import job_service_pb2 as pb
from schedsvc.v1.common_pb2 import NamespacedName
from schedsvc.v1.job_pb2 import Job, JobStatus, JobVersion
from schedsvc_client.base import BaseClient
from schedsvc_client.calls import Steps, many, method, pages, send


def _named(name: str, namespace: str) -> NamespacedName:
    """A job may also be named as it is printed: "namespace/name"."""
    if not namespace and "/" in name:
        namespace, _, name = name.partition("/")
    return NamespacedName(namespace=namespace, name=name)


class JobMethods(BaseClient):
    @method
    def put_job(
        self,
        job: Job,
        *,
        dry_run: bool = False,
        expected_version: int | None = None,
        request_id: str = "",
    ) -> Steps[pb.PutJobResponse]:
        """Adds or changes a job, and returns the difference. `watch` tells of its replicas."""
        request = pb.PutJobRequest(job=job, dry_run=dry_run, expected_version=expected_version)
        return self._write(request, request_id, pb.PutJobResponse)

    @method
    def stop_job(
        self,
        name: str,
        *,
        namespace: str = "",
        purge: bool = False,
        expected_version: int | None = None,
        request_id: str = "",
    ) -> Steps[pb.StopJobResponse]:
        """Tells a job's replicas to stop. With `purge`, the job is forgotten too."""
        job = _named(name, namespace)
        request = pb.StopJobRequest(job=job, purge=purge, expected_version=expected_version)
        return self._write(request, request_id, pb.StopJobResponse)

    @method
    def get_job(self, name: str, *, namespace: str = "") -> Steps[JobStatus]:
        """One job with its counts, or `NotFoundError`."""
        request = pb.GetJobRequest(job=_named(name, namespace))
        return (yield from send(request, pb.GetJobResponse)).job

    @method
    def list_jobs(self, *, manager: str = "", namespace: str = "") -> Steps[list[JobStatus]]:
        """Jobs by namespace and name."""
        request = pb.ListJobsRequest(manager=manager, namespace=namespace)
        return pages(request, pb.ListJobsResponse, lambda page: page.jobs)

    @method
    def get_job_history(self, name: str, *, namespace: str = "") -> Steps[list[JobVersion]]:
        """The versions that are kept, newest first."""
        request = pb.GetJobHistoryRequest(job=_named(name, namespace))
        # A server of release 0.1 would refuse a page size here.
        return pages(request, pb.GetJobHistoryResponse, lambda page: page.versions, size=0)

    @method
    def revert_job(
        self,
        name: str,
        version: int | None = None,
        *,
        namespace: str = "",
        expected_version: int | None = None,
        request_id: str = "",
    ) -> Steps[pb.RevertJobResponse]:
        """Puts an earlier version again: by default the latest stable one that differs."""
        job = _named(name, namespace)
        request = pb.RevertJobRequest(job=job, version=version, expected_version=expected_version)
        return self._write(request, request_id, pb.RevertJobResponse)

    @method
    def promote_rollout(
        self,
        name: str,
        groups: Iterable[str] = (),
        *,
        namespace: str = "",
        expected_version: int | None = None,
        request_id: str = "",
    ) -> Steps[pb.PromoteRolloutResponse]:
        """Promotes healthy canaries: by default those of every group."""
        request = pb.PromoteRolloutRequest(
            job=_named(name, namespace), groups=many(groups), expected_version=expected_version
        )
        return self._write(request, request_id, pb.PromoteRolloutResponse)

    @method
    def pause_rollout(
        self,
        name: str,
        *,
        namespace: str = "",
        expected_version: int | None = None,
        request_id: str = "",
    ) -> Steps[pb.PauseRolloutResponse]:
        """Holds a rollout where it is."""
        job = _named(name, namespace)
        request = pb.PauseRolloutRequest(job=job, expected_version=expected_version)
        return self._write(request, request_id, pb.PauseRolloutResponse)

    @method
    def resume_rollout(
        self,
        name: str,
        *,
        namespace: str = "",
        expected_version: int | None = None,
        request_id: str = "",
    ) -> Steps[pb.ResumeRolloutResponse]:
        """Lets a paused or failed rollout go on."""
        job = _named(name, namespace)
        request = pb.ResumeRolloutRequest(job=job, expected_version=expected_version)
        return self._write(request, request_id, pb.ResumeRolloutResponse)

    @method
    def fail_rollout(
        self,
        name: str,
        *,
        namespace: str = "",
        expected_version: int | None = None,
        request_id: str = "",
    ) -> Steps[pb.FailRolloutResponse]:
        """Gives a rollout up, and reverts a job that has `auto_revert`."""
        job = _named(name, namespace)
        request = pb.FailRolloutRequest(job=job, expected_version=expected_version)
        return self._write(request, request_id, pb.FailRolloutResponse)
