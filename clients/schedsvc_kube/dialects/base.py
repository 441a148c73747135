"""The interface of a dialect."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from schedsvc.v1.queue_pb2 import Queue
from schedsvc_kube.dialects.known import Known
from schedsvc_kube.dialects.reading import Reading
from schedsvc_kube.objects import Node, Object, Pod
from schedsvc_kube.objects.base import LabelSelector
from schedsvc_kube.objects.cluster import PodTemplate


class Kind(NamedTuple):
    """A kind of object that a dialect reads."""

    struct: type[Object]
    api_version: str
    name: str

    @property
    def path(self) -> str:
        plural = self.name.lower().removesuffix("y") + ("ies" if self.name[-1] == "y" else "s")
        return f"/apis/{self.api_version}/{plural}"


class Progress(NamedTuple):
    """How many of a gang's pods have come how far."""

    waiting: int
    bound: int
    """Those that run are among them."""
    running: int
    succeeded: int


class Group(Object):
    """A PodGroup of some dialect. Its key is the name that its pods give."""

    namespaced = True
    usual_scheduler: ClassVar[str] = ""
    """The name that an operator which makes such a group gives to pods that name no scheduler."""
    status: dict[str, Any] = {}

    def wanted_status(self, progress: Progress) -> dict[str, Any]:
        """The fields that its scheduler is expected to write."""
        raise NotImplementedError


@dataclasses.dataclass
class QueueRules:
    """A queue for the service, and what only the translation enforces."""

    queue: Queue
    namespaces: tuple[str, ...] | None = None
    namespace_selector: LabelSelector | None = None
    """With `namespaces`, who may use it. If both are None, all may."""
    default_for: tuple[str, ...] = ()
    obstacle: str = ""
    """Why it takes no new pods."""
    reclaimable: bool = True
    warnings: list[str] = dataclasses.field(default_factory=list)
    unjudged: list[str] = dataclasses.field(default_factory=list)


class QueueSource(Object):
    """An object that declares a queue."""

    @property
    def queue_name(self) -> str:
        """Empty if it stands for the whole cluster."""
        return self.metadata.name

    def rules(self) -> QueueRules:
        raise NotImplementedError


class Role(NamedTuple):
    """Pods that a controller makes from one template."""

    name: str
    """What their names begin with."""
    template: PodTemplate
    size: int
    labels: Mapping[str, str] = {}
    annotations: Mapping[str, str] = {}
    first: int = 0
    """The index of the first."""


class Operated(Object):
    """An object whose operator makes the pods of one or more gangs."""

    namespaced = True

    def roles(self) -> Iterator[Role]:
        raise NotImplementedError

    def scheduler_names(self) -> set[str]:
        return {role.template.spec.scheduler_name for role in self.roles()}


class Dialect:
    """One project's words. Every member has a default that says nothing.

    Its kinds may be a `Group`, a `QueueSource` or an `Operated`, and are then used as such.
    """

    gang_prefix: ClassVar[str] = ""
    """Its gangs are the workloads "PREFIX/NAMESPACE/NAME"."""
    kinds: ClassVar[tuple[Kind, ...]] = ()
    domains: ClassVar[tuple[str, ...]] = ()
    """A label or annotation that ends in one of these before its slash is the dialect's. The user
    is told of each that is not among the `understood`."""
    understood: ClassVar[frozenset[str]] = frozenset()
    """Honoured, named by `read`, or without a bearing on placement, wherever they are written."""
    pod_labels: ClassVar[frozenset[str]] = frozenset()
    """These count only as labels of the pod itself. The user is told of any that is elsewhere."""
    pod_annotations: ClassVar[frozenset[str]] = frozenset()
    """The same, for annotations."""
    namespace_annotations: ClassVar[frozenset[str]] = frozenset()
    """Those of its keys that count on a namespace."""
    node_sources: ClassVar[tuple[type[Object], ...]] = ()
    """The kinds that `node_labels` reads."""

    def node_labels(self, node: Node, known: Known) -> dict[str, str]:
        """Labels that the service's node gets beside its own."""
        return {}

    def gang_name(self, pod: Pod) -> str:
        """Empty if the pod names no gang in this dialect."""
        return ""

    def read_gang(self, reading: Reading, name: str) -> None:
        """Sets the layout and the subgroup. It may add "/PART" to the workload, to split it."""

    def read(self, reading: Reading) -> None:
        """Called for every pod, once its gang is read. It overrides what is set already."""
