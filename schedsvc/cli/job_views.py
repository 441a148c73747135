"""Jobs as `schedsvc job` and `schedsvc drain` print them."""

from collections.abc import Sequence
from datetime import UTC, datetime

from schedsvc.cli.options import Format
from schedsvc.cli.output import as_json, print_json, print_table, say, use_bar, warn
from schedsvc.v1 import job_pb2 as pb
from schedsvc.v1.allocation_pb2 import ALLOCATION_STATE_STOPPING, Allocation
from schedsvc.v1.job_service_pb2 import PutJobResponse, RevertJobResponse

_JOB_HEADERS = ["NAMESPACE", "NAME", "TYPE", "VERSION", "STATE", "DESIRED", "PLACED", "HEALTHY"]
VERSION_HEADERS = ["VERSION", "STABLE", "CREATED", "GROUPS"]
_DIFFERENCE_HEADERS = [
    "GROUP",
    "CREATE",
    "REPLACE",
    "IN PLACE",
    "STOP",
    "UNCHANGED",
    "CANARIES",
    "CHANGES",
]
_MOST_LISTED = 20


def _is_batch(status: pb.JobStatus) -> bool:
    return status.job.type == pb.JOB_TYPE_BATCH


def _state(status: pb.JobStatus) -> str:
    counts = [group.counts for group in status.groups if group.HasField("counts")]
    if status.stopped:
        return "stopped"
    if _is_batch(status):
        if not counts or any(each.finished + each.failed < each.desired for each in counts):
            return "running"
        return "failed" if any(each.failed for each in counts) else "finished"
    state = pb.RolloutState.Name(status.rollout).removeprefix("ROLLOUT_STATE_").lower()
    return f"rollout {state}"


def headline(status: pb.JobStatus) -> str:
    why = f" ({status.message})" if status.message else ""
    job = status.job
    return f"Job {job.namespace}/{job.name}, version {status.version}: {_state(status)}{why}"


def _time(unix_ms: int) -> str:
    return f"{datetime.fromtimestamp(unix_ms / 1000, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _as_object(status: pb.JobStatus) -> dict[str, object]:
    return {"name": status.job.name, **as_json(status)}


def print_jobs(jobs: Sequence[pb.JobStatus], output: Format) -> None:
    if output is Format.JSON:
        print_json([_as_object(each) for each in jobs])
    else:
        print_table(_JOB_HEADERS, map(_job_row, jobs))


def _job_row(status: pb.JobStatus) -> list[object]:
    job, counts = status.job, [group.counts for group in status.groups]
    totals = [sum(getattr(c, name) for c in counts) for name in ("desired", "placed", "healthy")]
    kind = "batch" if _is_batch(status) else "service"
    return [job.namespace, job.name, kind, status.version, _state(status), *totals]


def version_row(version: pb.JobVersion) -> list[object]:
    groups = ", ".join(f"{group.name} x{group.count}" for group in version.job.groups)
    stable = "yes" if version.stable else "no"
    return [version.version, stable, _time(version.create_time_unix_ms), groups]


def print_put(
    reply: PutJobResponse | RevertJobResponse, output: Format, dry_run: bool = False
) -> None:
    if output is Format.JSON:
        print_json(as_json(reply))
        return
    job, version = reply.job.job, reply.job.version
    if not reply.changed:
        say(f"Job {job.namespace}/{job.name} is unchanged, at version {version}.")
    elif dry_run:
        say(f"Job {job.namespace}/{job.name} would have version {version}. Nothing was changed.")
    else:
        say(headline(reply.job))
    rows = [
        [
            *(each.name, each.create_count, each.replace_count, each.in_place_count),
            *(each.stop_count, each.unchanged_count, each.canary_count),
            ", ".join(each.changed_fields) or "-",
        ]
        for each in reply.differences
    ]
    print_table(_DIFFERENCE_HEADERS, rows)
    for each in reply.differences:
        if each.unplaced_count:
            warn(f"{each.name}: no room now for {each.unplaced_count}: {each.unplaced_reason}")


def print_status(status: pb.JobStatus, output: Format) -> None:
    if output is Format.JSON:
        print_json(_as_object(status))
        return
    say(headline(status))
    if _is_batch(status):
        done, columns = "finished", ["desired", "placed", "pending"]
    else:
        done, columns = "rolled_out", ["desired", "placed", "up_to_date", "healthy", "pending"]
    columns += ["backing_off", "failed"]
    headers = [name.replace("_", " ").upper() for name in ("group", "version", *columns, done)]
    rows = [
        [
            group.name,
            group.version,
            *(getattr(group.counts, name) for name in columns),
            use_bar(getattr(group.counts, done), group.counts.desired),
        ]
        for group in status.groups
    ]
    print_table(headers, rows)
    for group in status.groups:
        for note in _notes(status, group):
            say(f"{group.name}: {note}")


def _notes(status: pb.JobStatus, group: pb.JobGroupStatus) -> list[str]:
    counts, notes = group.counts, []
    if group.needs_promotion and status.rollout != pb.ROLLOUT_STATE_FAILED:
        ready = 0 < counts.canaries == counts.healthy_canaries
        hint = "; `schedsvc job promote` lets the rollout go on" if ready else ""
        notes.append(f"{counts.healthy_canaries} of {counts.canaries} canaries are healthy{hint}")
    if counts.successors:
        notes.append(f"successors that are not yet healthy: {counts.successors}")
    if group.reason:
        notes.append(group.reason)
    if counts.placed > counts.healthy and not _is_batch(status):
        waiting = counts.placed - counts.healthy
        notes.append(f"{waiting} placed, and not reported healthy by manager {status.manager}")
    if group.HasField("progress_deadline_unix_ms"):
        notes.append(f"fails without progress by {_time(group.progress_deadline_unix_ms)}")
    return notes


def print_drain(node: str, allocations: Sequence[Allocation], jobs: Sequence[pb.JobStatus]) -> None:
    batch = {(each.job.namespace, each.job.name): _is_batch(each) for each in jobs}
    moving = 0
    staying: list[list[object]] = []
    for each in sorted(allocations, key=lambda each: (each.task.spec.namespace, each.task.name)):
        namespace, replica = each.task.spec.namespace, each.task.replica
        if each.state == ALLOCATION_STATE_STOPPING:
            why = "stopping; its exit is not yet reported"
        elif (namespace, replica.job) not in batch:
            why = "not of a job: its manager must move or stop it"
        elif batch[namespace, replica.job]:
            why = "batch work is left to finish"
        else:
            moving += 1
            continue
        staying.append([namespace, each.task.name, each.id, why])
    say(f"Node {node} is draining. Replicas to move: {moving}. Other allocations: {len(staying)}.")
    if staying:
        print_table(["NAMESPACE", "NAME", "ID", "WHY IT REMAINS"], staying[:_MOST_LISTED])
    if len(staying) > _MOST_LISTED:
        say(f"... and {len(staying) - _MOST_LISTED} more: schedsvc get allocations --node {node}")
