"""Apache YuniKorn: the queue, the application and its task groups are all marks on pods."""

import functools

import msgspec

from schedsvc_kube.dialects import values
from schedsvc_kube.dialects.base import Dialect
from schedsvc_kube.dialects.layout import Layout
from schedsvc_kube.dialects.reading import Reading
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.objects import Pod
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
_SPARK_APP = "spark-app-selector"


class _TaskGroup(msgspec.Struct, rename="camel"):
    """Its other fields describe placeholders. The real pods are judged in their place."""

    name: str
    min_member: Int32


class _UserInfo(msgspec.Struct):
    """What YuniKorn's admission controller writes."""

    user: str = ""


class YuniKorn(Dialect):
    """An application is a gang if its pods name task groups."""

    gang_prefix = "yunikorn"
    domains = (_DOMAIN,)
    understood = frozenset(
        {_QUEUE, _APP, _TASK_GROUPS, _TASK_GROUP, _POLICY, _PREEMPTION, _USERNAME, _USER_INFO}
    )

    def gang_name(self, pod: Pod) -> str:
        annotations = pod.metadata.annotations
        in_gang = _TASK_GROUP in annotations or _TASK_GROUPS in annotations
        return _application(pod) if in_gang else ""

    def read_gang(self, reading: Reading, name: str) -> None:
        pod = reading.pod
        own = reading.subgroup = pod.metadata.annotations.get(_TASK_GROUP, "")
        text = _definition(reading)
        if _SPARK_APP in pod.metadata.labels:
            # The driver makes the executors, so it cannot wait for them.
            reading.workload += f"/{own}"
            minimums = {each.name: each.minimum for each in _layout(text).sections} if text else {}
            reading.layout = Layout(minimums.get(own) or 1)
            if _TASK_GROUPS in pod.metadata.annotations:
                reading.warnings.append(
                    "each task group of a Spark application is a gang of its own: "
                    "no room is kept for executors that do not exist yet"
                )
        elif text:
            reading.layout = _layout(text)
        if not text:
            reading.warnings.append(f"no pod of application {name} has {_TASK_GROUPS}")

    def read(self, reading: Reading) -> None:
        pod = reading.pod
        labels, annotations = pod.metadata.labels, pod.metadata.annotations
        if queue := _queue(pod):
            path = queue.lower() if queue.lower().startswith("root.") else f"root.{queue.lower()}"
            reading.queue = "" if path == "root.default" else path
        if _TASK_GROUPS in annotations and not _application(pod):
            reading.unjudged.append(f"annotation {_TASK_GROUPS} (the pod has no {_APP})")
        if annotations.get(_POLICY, "").strip() not in ("", "gangSchedulingStyle=Hard"):
            reading.warnings.append(
                f"{_POLICY} is not honoured: a gang waits whole, with no timeout"
            )
        if text := annotations.get(_PREEMPTION):
            reading.preemptible = values.switch(text, _PREEMPTION)
        reading.user = _user(annotations.get(_USER_INFO)) or labels.get(_USERNAME) or reading.user


def _application(pod: Pod) -> str:
    labels = pod.metadata.labels
    named = labels.get(_APP) or pod.metadata.annotations.get(_APP) or labels.get("applicationId")
    return (named or labels.get(_SPARK_APP, "")).replace("/", "_")


def _queue(pod: Pod) -> str:
    """Other pods have a label "queue" too, which means something else."""
    labels = pod.metadata.labels
    bare = labels.get("queue", "")
    if not (bare.startswith("root.") or (bare and _application(pod))):
        bare = ""
    return labels.get(_QUEUE) or pod.metadata.annotations.get(_QUEUE) or bare


def _definition(reading: Reading) -> str:
    """Often only an application's first pod lists the task groups."""
    if own := reading.pod.metadata.annotations.get(_TASK_GROUPS):
        return own
    members = reading.known.members.get(reading.workload, {}).values()
    return next(filter(None, (pod.metadata.annotations.get(_TASK_GROUPS) for pod in members)), "")


@functools.lru_cache(maxsize=16)
def _layout(text: str) -> Layout:
    try:
        groups = msgspec.json.decode(text, type=list[_TaskGroup])
    except (msgspec.DecodeError, RecursionError) as error:
        raise ManifestError(f"annotation {_TASK_GROUPS}: {error}") from None
    return Layout.of_roles({each.name: each.min_member for each in groups})


def _user(text: str | None) -> str:
    try:
        return msgspec.json.decode(text, type=_UserInfo).user if text else ""
    except (msgspec.DecodeError, RecursionError) as error:
        raise ManifestError(f"annotation {_USER_INFO}: {error}") from None
