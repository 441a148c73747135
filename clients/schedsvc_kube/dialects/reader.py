"""Asks all the dialects about a pod."""

from collections.abc import Callable
from typing import Any

from schedsvc_kube.dialects import native
from schedsvc_kube.dialects.base import Dialect, QueueSource
from schedsvc_kube.dialects.known import Known
from schedsvc_kube.dialects.layout import OTHERS
from schedsvc_kube.dialects.ownership import owners_of
from schedsvc_kube.dialects.queues import DeclaredQueues
from schedsvc_kube.dialects.reading import Reading, siblings_name
from schedsvc_kube.dialects.registry import DIALECTS, OWNERS, structs_of
from schedsvc_kube.dialects.unread import unread_keys
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.objects import Node, Object, Pod

_WITH_GANGS = tuple(dialect for dialect in DIALECTS if dialect.gang_prefix)
_READS = tuple(each.read for each in reversed(DIALECTS) if type(each).read is not Dialect.read)


def gang_of(pod: Pod) -> str:
    """The gang that the pod itself names, as "PREFIX/NAMESPACE/NAME". Empty if there is none."""
    for dialect in _WITH_GANGS:
        if name := dialect.gang_name(pod):
            return f"{dialect.gang_prefix}/{pod.metadata.namespace}/{name}"
    return ""


def kin_of(pod: Pod) -> str:
    """Its gang, or else the one that its Job's pods would form: some of those may have ended."""
    return gang_of(pod) or (siblings_name(pod) if pod.job_key else "")


def gang_of_workload(workload: str) -> str:
    """A dialect may split a gang into several workloads."""
    return "/".join(workload.split("/")[:3])


class Reader:
    """Reads pods against the objects that are known. Whoever changes those calls `changed`."""

    def __init__(self, known: Known) -> None:
        self.known = known
        self.queues = DeclaredQueues()
        self._last: Reading | None = None

    def changed(self, kind: type[Object]) -> None:
        self.known.changed(kind)
        self._last = None

    def declared_queues(self) -> DeclaredQueues:
        """As the objects have them now."""
        kinds = (self.known.of(kind) for kind in structs_of(QueueSource))
        sources = (found[key] for found in kinds for key in sorted(found))
        return DeclaredQueues.of(sources, self.queues)

    def use_queues(self, queues: DeclaredQueues) -> None:
        self.queues, self._last = queues, None

    def node_labels(self, node: Node) -> dict[str, str]:
        added = (dialect.node_labels(node, self.known) for dialect in DIALECTS)
        return {key: value for labels in added for key, value in labels.items()}

    def read(self, pod: Pod) -> Reading:
        """It never raises: a bound pod must be counted, whatever is wrong with it."""
        if self._last is None or self._last.pod is not pod:
            self._last = self._read(pod)
        return self._last

    def _read(self, pod: Pod) -> Reading:
        reading = Reading(pod, self.known)
        reading.add_owners(owners_of(pod, reading.get))
        _attempt(_read_gang, reading)
        _settle_subgroup(reading)
        for read in _READS:
            _attempt(read, reading)
        _settle_locality(reading)
        if pod.spec.node_name:
            reading.queue = pod.metadata.annotations.get(native.CHARGED_QUEUE, reading.queue)
        else:
            reading.warnings += unread_keys(reading)
        self.queues.assign(reading)
        return reading


def _attempt(read: Callable[[Reading], Any], reading: Reading) -> None:
    try:
        read(reading)
    except ManifestError as error:
        reading.faults.append(str(error))


def _read_gang(reading: Reading) -> None:
    pod = reading.pod
    named = [(dialect, name) for dialect in _WITH_GANGS if (name := dialect.gang_name(pod))]
    if not named:
        return
    dialect, name = named[0]
    if dialect in OWNERS and not reading.may_be_a_gang:
        return
    reading.workload = gang_of(pod)
    reading.warnings += (_second_gang(*each) for each in named[1:] if each[0] not in OWNERS)
    dialect.read_gang(reading, name)


def _second_gang(dialect: Dialect, name: str) -> str:
    return f"it names two gangs, and {name} ({type(dialect).__name__}) is passed over"


def _settle_subgroup(reading: Reading) -> None:
    """A bound pod keeps the one that it names, for a PodGroup that may be seen only later."""
    leaves = reading.layout.leaves
    if reading.subgroup in leaves or (reading.pod.spec.node_name and reading.obstacles):
        return
    if OTHERS in leaves or not leaves:
        reading.subgroup = OTHERS if leaves else ""
    else:
        named = f"the subgroup {reading.subgroup}" if reading.subgroup else "no subgroup"
        reading.obstacles.append(f"it names {named}, and must name a leaf of its PodGroup")


def _settle_locality(reading: Reading) -> None:
    """A controller's pods that are no gang still keep together, if they ask to."""
    reading.locality = reading.locality or reading.layout.locality
    if reading.locality and not reading.workload:
        reading.workload = siblings_name(reading.pod)
