"""Apache YuniKorn: the queue, the application and its task groups are all marks on pods."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from schedsvc_kube.dialects import values
from schedsvc_kube.dialects.base import Dialect
from schedsvc_kube.dialects.layout import Layout
from schedsvc_kube.dialects.reading import Reading, source_name
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.objects import Pod, PriorityClass
from schedsvc_kube.objects.base import Int32

_DOMAIN = "yunikorn.apache.org"
_QUEUE = f"{_DOMAIN}/queue"
_APP = f"{_DOMAIN}/app-id"
_TASK_GROUPS = f"{_DOMAIN}/task-groups"
_TASK_GROUP = f"{_DOMAIN}/task-group-name"
_POLICY = f"{_DOMAIN}/schedulingPolicyParameters"
_PREEMPTION = f"{_DOMAIN}/allow-preemption"
_USERNAME = f"{_DOMAIN}/username"
_USER_INFO = f"{_DOMAIN}/user.info"
_SPARK_APP, _SPARK_EXECUTOR = "spark-app-selector", "spark-exec-id"
_FLINK = "flink-native-kubernetes"


class _TaskGroup(msgspec.Struct, rename="camel"):
    """Beside the minimum, it describes placeholders. The real pods are judged in their place."""

    name: str
    min_member: Int32
    node_selector: dict[str, str] | None = None
    affinity: Any = None
    topology_spread_constraints: Any = None


class _UserInfo(msgspec.Struct):
    """What YuniKorn's admission controller writes."""

    user: str = ""


class YuniKorn(Dialect):
    """An application is a gang if its pods name task groups."""

    gang_prefix = "yunikorn"
    domains = (_DOMAIN,)
    understood = frozenset({_QUEUE, _APP, _POLICY, _PREEMPTION, _USERNAME, _USER_INFO})
    pod_annotations = frozenset({_TASK_GROUPS, _TASK_GROUP})

    def gang_name(self, pod: Pod) -> str:
        annotations = pod.metadata.annotations
        in_gang = _TASK_GROUP in annotations or _TASK_GROUPS in annotations
        return _application(pod) if in_gang else ""

    def read_gang(self, reading: Reading, name: str) -> None:
        pod = reading.pod
        own = reading.subgroup = pod.metadata.annotations.get(_TASK_GROUP, "")
        members = reading.known.members.get(reading.workload, {}).values()
        # Often only an application's first pod lists the task groups, and names the queue.
        if first := next(filter(_lists_groups, itertools.chain([pod], members)), None):
            reading.queue = _path(_own_queue(first))
            groups = _task_groups(first.metadata.annotations[_TASK_GROUPS])
            minimums = {each.name: each.min_member for each in groups.values()}
            reading.warnings += _placeholder_rules(groups[own], pod) if own in groups else ()
        else:
            # That pod may have ended. The others keep their subgroups, which the service counts by.
            has_begun = any(each.spec.node_name for each in itertools.chain([pod], members))
            told = reading.warnings if has_begun else reading.obstacles
            told.append(f"no pod of application {name} has {_TASK_GROUPS}")
            reading.sources.append(source_name(Pod, reading.workload))
            named = {each.metadata.annotations.get(_TASK_GROUP, "") for each in members}
            minimums = dict.fromkeys(sorted(named | {own}), 0)
        if _SPARK_APP in pod.metadata.labels or pod.metadata.labels.get("type") == _FLINK:
            _split(reading, minimums.get(own) or 1)
        else:
            reading.layout = Layout.of_roles(minimums)

    def read(self, reading: Reading) -> None:
        pod = reading.pod
        if queue := reading.stated(_QUEUE) or _bare_queue(pod):
            reading.queue = _path(queue)
        for key in (_TASK_GROUPS, _TASK_GROUP):
            if key in pod.metadata.annotations and not _application(pod):
                reading.unjudged.append(f"annotation {key} (the pod has no {_APP})")
                break
        if reading.stated(_POLICY) not in (None, "", "gangSchedulingStyle=Hard"):
            reading.warnings.append(
                f"{_POLICY} is not honoured: a gang waits whole, with no timeout"
            )
        if text := reading.stated(_PREEMPTION) or _preemption_by_class(reading):
            reading.preemptible = values.switch(text, _PREEMPTION)
        user = _user(reading.annotation(_USER_INFO)) or reading.stated(_USERNAME)
        reading.user = user or reading.user


def _split(reading: Reading, minimum: int) -> None:
    """A driver makes its workers, so it cannot wait for them. It adds and drops them at will."""
    metadata = reading.pod.metadata
    number = metadata.labels.get(_SPARK_EXECUTOR, "")
    if number.isdecimal() and int(number) > minimum:
        reading.workload += "/added"
    else:
        reading.workload += f"/{reading.subgroup}"
        reading.layout = Layout(minimum)
    reading.gang_grace_ms = values.FOR_EVER_MS
    if _TASK_GROUPS in metadata.annotations:
        reading.warnings.append(
            "each task group of a Spark or Flink application is a gang of its own: "
            "no room is kept for pods that do not exist yet"
        )


def _application(pod: Pod) -> str:
    labels = pod.metadata.labels
    named = labels.get(_APP) or pod.metadata.annotations.get(_APP) or labels.get("applicationId")
    return (named or labels.get(_SPARK_APP, "")).replace("/", "_")


def _lists_groups(pod: Pod) -> bool:
    return _TASK_GROUPS in pod.metadata.annotations


def _own_queue(pod: Pod) -> str:
    metadata = pod.metadata
    return metadata.labels.get(_QUEUE) or metadata.annotations.get(_QUEUE) or _bare_queue(pod)


def _bare_queue(pod: Pod) -> str:
    """Other pods have a label "queue" too, which means something else."""
    queue = pod.metadata.labels.get("queue", "")
    return queue if queue.startswith("root.") or (queue and _application(pod)) else ""


def _path(queue: str) -> str:
    """Empty for the default queue."""
    name = queue.lower().removeprefix("root.")
    return "" if name in ("", "default") else f"root.{name}"


def _preemption_by_class(reading: Reading) -> str | None:
    name = reading.pod.spec.priority_class_name
    found = reading.get(PriorityClass, name) if name else None
    return found.metadata.annotations.get(_PREEMPTION) if found else None


@functools.lru_cache(maxsize=16)
def _task_groups(text: str) -> Mapping[str, _TaskGroup]:
    try:
        groups = msgspec.json.decode(text, type=list[_TaskGroup])
    except (msgspec.DecodeError, RecursionError) as error:
        raise ManifestError(f"annotation {_TASK_GROUPS}: {error}") from None
    found = {each.name: each for each in groups}
    if found.keys() >= {"headgroup", "submitter"}:
        found["submitter"].min_member = 0  # A RayJob's is made only once its cluster runs.
    return found


def _placeholder_rules(group: _TaskGroup, pod: Pod) -> Iterator[str]:
    """In YuniKorn they steer the pod, which takes its placeholder's node."""
    spec = pod.spec
    lacking = {
        "nodeSelector": (group.node_selector or {}).items() - spec.node_selector.items(),
        "affinity": group.affinity and not spec.affinity,
        "topologySpreadConstraints": (
            group.topology_spread_constraints and not spec.topology_spread_constraints
        ),
    }
    for field in filter(lacking.get, lacking):
        yield f"the {field} of task group {group.name} is not honoured: give it to the pod"


def _user(text: str | None) -> str:
    try:
        return msgspec.json.decode(text, type=_UserInfo).user if text else ""
    except (msgspec.DecodeError, RecursionError) as error:
        raise ManifestError(f"annotation {_USER_INFO}: {error}") from None
