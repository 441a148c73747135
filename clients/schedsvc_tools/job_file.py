"""Reads a job from YAML or JSON. The format is described in docs/jobs.md."""

import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import field

from schedsvc.v1 import job_pb2, node_pb2, task_pb2
from schedsvc_client import GPU, job, job_group, task
from schedsvc_client.quantity import parse_quantity
from schedsvc_kube.durations import duration_ms
from schedsvc_kube.errors import ManifestError, shown, within
from schedsvc_kube.manifests.conform import conform
from schedsvc_kube.manifests.documents import parse_documents
from schedsvc_kube.objects.base import Int32, Part
from schedsvc_tools.errors import ToolError

T = TypeVar("T")

MAX_FILE_BYTES = 4 * 2**20
GROUP_LABEL = "schedsvc/job-group"
"""What `spread` and `one_per` know a group's replicas by."""

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
_TYPES = {"service": False, "batch": True}
_PROTOCOLS = {
    "tcp": task_pb2.HostPort.PROTOCOL_TCP,
    "udp": task_pb2.HostPort.PROTOCOL_UDP,
    "sctp": task_pb2.HostPort.PROTOCOL_SCTP,
}
_EFFECTS = {
    "NoSchedule": node_pb2.TAINT_EFFECT_NO_SCHEDULE,
    "PreferNoSchedule": node_pb2.TAINT_EFFECT_PREFER_NO_SCHEDULE,
    "NoExecute": node_pb2.TAINT_EFFECT_NO_EXECUTE,
}


class _Part(Part, rename=None):
    pass


class _Update(_Part):
    max_parallel: _Count | None = None
    canaries: _Count = 0
    auto_promote: bool = False
    progress_deadline: str | None = None
    auto_revert: bool = False
    healthy_when_running: bool = False
    max_surge: _Count = 0
    stop_unhealthy_first: bool = False


class _Reschedule(_Part):
    delay: str | None = None
    max_delay: str | None = None
    max_failures: _Count | None = None


class _Toleration(_Part):
    key: str = ""
    value: str | None = None
    effect: str | None = None


class _Spread(_Part):
    topology_key: str
    max_skew: _Count = 1
    preferred: bool = False


class _Group(_Part):
    name: str
    count: _Count = 1
    resources: dict[str, str] = field(default_factory=dict)
    gpus: str | None = None
    gpu_memory: str | None = None
    gpu_models: tuple[str, ...] = ()
    claims: tuple[str, ...] = ()
    volumes: tuple[str, ...] = ()
    host_ports: tuple[str, ...] = ()
    payload: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    node_selector: dict[str, str] = field(default_factory=dict)
    tolerations: tuple[_Toleration, ...] = ()
    spread: tuple[_Spread, ...] = ()
    one_per: str = ""
    node_policy: str = ""
    queue: str = ""
    priority: Int32 = 0
    non_preemptible: bool = False
    never_preempts: bool = False
    max_runtime: str | None = None
    user: str = ""
    critical: bool = False
    preemption_delay: str | None = None
    exit_deadline: str | None = None
    update: _Update = field(default_factory=_Update)
    reschedule: _Reschedule = field(default_factory=_Reschedule)


class _Job(_Part):
    name: str
    groups: tuple[_Group, ...]
    namespace: str = ""
    type: str = "service"


def read_job_file(path: str) -> job_pb2.Job:
    """The job in a file, or with "-" in standard input."""
    if path == "-":
        data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
    else:
        with Path(path).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    try:
        return parse_job(data)
    except ManifestError as error:
        raise ToolError(f"{path}: {error}") from None


def parse_job(data: bytes) -> job_pb2.Job:
    if len(data) > MAX_FILE_BYTES:
        raise ManifestError(f"the file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    documents = [each for each in parse_documents(data) if each is not None]
    if len(documents) != 1:
        raise ManifestError(f"expected one job, and found {len(documents)} documents")
    [document] = documents
    if not isinstance(document, dict):
        raise ManifestError(f"expected a mapping with name and groups, not {shown(document)}")
    if "apiVersion" in document:
        raise ManifestError("this is a Kubernetes manifest; a job has the keys name and groups")
    given, unknown = conform(document, _Job)
    if unknown:
        raise ManifestError(f"{shown(unknown[0])} is not a field")
    groups = []
    for index, group in enumerate(given.groups):
        try:
            groups.append(_group(group, given.name))
        except ManifestError as error:
            raise ManifestError(f"groups[{index}].{error}") from None
    batch = _choice(given.type, _TYPES, "type")
    return job(given.name, groups, namespace=given.namespace, batch=batch)


def _group(group: _Group, job_name: str) -> job_pb2.JobGroup:
    update, retry = group.update, group.reschedule
    return job_group(
        group.name,
        group.count,
        _task(group, {GROUP_LABEL: f"{job_name}.{group.name}"}),
        payload={key: _payload_text(key, value) for key, value in group.payload.items()},
        terms=task_pb2.Terms(
            queue=group.queue,
            priority=group.priority,
            non_preemptible=group.non_preemptible,
            never_preempts=group.never_preempts,
            max_runtime_ms=duration_ms(group.max_runtime, "max_runtime"),
            user=group.user,
            critical=group.critical,
            preemption_delay_ms=duration_ms(group.preemption_delay, "preemption_delay") or 0,
            exit_deadline_ms=duration_ms(group.exit_deadline, "exit_deadline"),
        ),
        update=job_pb2.UpdatePolicy(
            max_parallel=update.max_parallel,
            canaries=update.canaries,
            auto_promote=update.auto_promote,
            progress_deadline_ms=duration_ms(update.progress_deadline, "update.progress_deadline"),
            auto_revert=update.auto_revert,
            healthy_when_running=update.healthy_when_running,
            max_surge=update.max_surge,
            stop_unhealthy_first=update.stop_unhealthy_first,
        ),
        reschedule=job_pb2.ReschedulePolicy(
            delay_ms=duration_ms(retry.delay, "reschedule.delay"),
            max_delay_ms=duration_ms(retry.max_delay, "reschedule.max_delay"),
            max_failures=retry.max_failures,
        ),
    )


def _task(group: _Group, own_label: dict[str, str]) -> task_pb2.Task:
    resources = dict(group.resources)
    if GPU in resources and group.gpus is not None:
        raise ManifestError(f"gpus: is also given as resources.{GPU}")
    gpus = resources.pop(GPU, "0" if group.gpus is None else group.gpus)
    for name, amount in resources.items():
        _check_resource(name, amount)
    try:
        devices = task(gpus=gpus, gpu_memory=group.gpu_memory, gpu_models=group.gpu_models)
    except ValueError as error:
        raise ManifestError(
            str(error) if str(error).startswith("gpu") else f"gpus: {error}"
        ) from None
    peers = {"labels": own_label}
    try:
        return task(
            resources=resources,
            devices=devices.spec.devices,
            claims=group.claims,
            volumes=group.volumes,
            host_ports=[_host_port(each) for each in group.host_ports],
            labels=group.labels | (own_label if group.spread or group.one_per else {}),
            node_selector=group.node_selector,
            tolerations=[_toleration(each) for each in group.tolerations],
            spread=[{**msgspec.structs.asdict(each), "selector": peers} for each in group.spread],
            anti_affinity=[{"topology_key": group.one_per, "selector": peers}]
            * bool(group.one_per),
            node_policy=group.node_policy,
        )
    except ManifestError:
        raise
    except ValueError as error:
        raise ManifestError(f"resources.{error}") from None


def _check_resource(name: str, amount: str) -> None:
    """Refuses what would be read, but not as it was meant."""
    with within(f"resources.{name[:100]}"):
        if name != name.lower() and name.lower() in ("cpu", "memory"):
            raise ManifestError(f"did you mean {name.lower()}?")
        if name.lower() in ("gpu", "gpus"):
            raise ManifestError("GPUs are asked for with `gpus`, beside `resources`")
        if name == "memory" and amount.strip().endswith("m"):
            raise ManifestError(f"{shown(amount)} is thousandths of a byte; did you mean Mi?")
        try:
            parse_quantity(amount)
        except ValueError as error:
            raise ManifestError(str(error)) from None


def _payload_text(key: str, value: Any) -> str:
    """A list, such as a command with its arguments, is passed on as a JSON array."""

    def text(item: Any) -> str:
        if isinstance(item, dict | list):
            raise ManifestError(
                f"payload.{key}: expected text or a list of text, not {shown(item)}"
            )
        return "" if item is None else str(item).lower() if isinstance(item, bool) else str(item)

    plain = json.dumps([text(each) for each in value]) if isinstance(value, list) else text(value)
    return plain.encode(errors="replace").decode()


def _host_port(text: str) -> task_pb2.HostPort:
    port, _, protocol = text.partition("/")
    if not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 2**16):
        raise ManifestError(f"host_ports: expected a port such as 80 or 53/udp, not {shown(text)}")
    return task_pb2.HostPort(
        port=int(port), protocol=_choice(protocol or "tcp", _PROTOCOLS, "host_ports")
    )


def _toleration(given: _Toleration) -> task_pb2.Toleration:
    built = task_pb2.Toleration(
        key=given.key, value=given.value or "", any_value=given.value is None
    )
    if given.effect:
        built.effect = _choice(given.effect, _EFFECTS, "tolerations.effect")
    return built


def _choice(text: str, choices: dict[str, T], field_name: str) -> T:
    for name, value in choices.items():
        if name.lower() == text.strip().lower():
            return value
    raise ManifestError(f"{field_name}: expected {' or '.join(choices)}, not {shown(text)}")
