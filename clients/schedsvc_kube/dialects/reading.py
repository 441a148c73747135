"""What the dialects have found out about one pod."""

from collections.abc import Iterator

from schedsvc_kube.dialects.known import K, Known
from schedsvc_kube.dialects.layout import SINGLY, Layout, Locality
from schedsvc_kube.objects import Object, Pod


def source_name(kind: type[Object], key: str = "") -> str:
    """Without a key, it stands for all of a kind. It has a space, unlike a lone pod's workload."""
    return f"{kind.__name__} {key}"


def siblings_name(pod: Pod) -> str:
    """The workload of a controller's pods that name no gang. Empty if it has no controller."""
    owner = pod.owner
    return f"together/{pod.metadata.namespace}/{owner.kind.lower()}.{owner.name}" if owner else ""


class Reading:
    """Dialects look objects up through it, and write their findings to its fields."""

    def __init__(self, pod: Pod, known: Known) -> None:
        self.pod, self.known = pod, known
        self.sources: list[str] = []
        """The objects that were looked for. If one changes, the pod must be read again."""
        self.owners: list[Object] = []
        """Its controller, that one's controller and so on, as far as they are known."""

        self.workload = ""
        """Empty for a pod that is on its own."""
        self.group: Object | None = None
        """Its PodGroup, in whichever dialect."""
        self.layout: Layout = SINGLY
        self.subgroup = ""
        self.locality: Locality | None = None
        self.gang_grace_ms: int | None = None

        self.queue = ""
        self.user = ""
        self.priority = pod.spec.priority or 0
        self.preemptible = True
        self.reclaimable = True
        self.max_runtime_ms: int | None = None
        self.resume_cost_ms: int | None = None
        self.with_shares = pod
        """The pod, with the GPU shares that its annotations ask for among its resources."""

        self.faults: list[str] = []
        """Values that cannot be read."""
        self.obstacles: list[str] = []
        """Why it must not be placed yet."""
        self.unjudged: list[str] = []
        """Wishes that are not honoured, and that it would do harm to ignore."""
        self.warnings: list[str] = []
        """Wishes that are not honoured, though the pod is placed."""

    def get(self, kind: type[K], key: str) -> K | None:
        self.sources.append(source_name(kind, key))
        return self.known.of(kind).get(key)

    def beside(self, kind: type[K], name: str) -> K | None:
        """An object in the pod's namespace."""
        return self.get(kind, f"{self.pod.metadata.namespace}/{name}")

    def find_group(self, kind: type[K], name: str) -> K | None:
        """A pod waits for its PodGroup, lest it start without the others."""
        found = self.group = self.beside(kind, name)
        if found is None:
            self.obstacles.append(
                f"its PodGroup {self.pod.metadata.namespace}/{name} was not found"
            )
        return found

    def find_owner(self, kind: type[K], name: str) -> K | None:
        """The same for a controller that makes gangs, unless its kind cannot be seen."""
        found = self.beside(kind, name)
        title = f"{kind.__name__} {self.pod.metadata.namespace}/{name}"
        if found is None and self.known.is_complete(kind):
            self.obstacles.append(f"its {title} was not found")
        elif found is None:
            self.warnings.append(f"its {title} cannot be seen, so it is placed without its gang")
        elif not any(found is each for each in self.owners):
            self.owners.append(found)
        return found

    def holders(self) -> Iterator[Object]:
        """The objects whose labels and annotations speak for the pod, the nearest first."""
        yield self.pod
        if self.group is not None:
            yield self.group
        yield from self.owners

    def annotation(self, key: str) -> str | None:
        for holder in self.holders():
            if key in holder.metadata.annotations:
                return holder.metadata.annotations[key]
        return None

    def label(self, key: str) -> str | None:
        for holder in self.holders():
            if key in holder.metadata.labels:
                return holder.metadata.labels[key]
        return None
