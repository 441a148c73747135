"""What the dialects have found out about one pod."""

from collections.abc import Sequence

from schedsvc_kube.dialects import values
from schedsvc_kube.dialects.known import K, Known
from schedsvc_kube.dialects.layout import SINGLY, Layout, Locality
from schedsvc_kube.objects import Object, Pod

GANG = "schedsvc.io/gang"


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
        self.holders: list[Object] = [pod]
        """The objects whose labels and annotations speak for the pod, the nearest first."""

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
        self.never_preempts = pod.spec.preemption_policy == "Never"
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
        found = self.beside(kind, name)
        if found is not None:
            self.join(found)
        else:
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
            self.add_owners([found])
        return found

    def join(self, group: Object) -> None:
        self.group = group
        self.holders.insert(1, group)

    def add_owners(self, owners: Sequence[Object]) -> None:
        self.owners += owners
        self.holders += owners

    def annotation(self, key: str) -> str | None:
        for holder in self.holders:
            if key in holder.metadata.annotations:
                return holder.metadata.annotations[key]
        return None

    def label(self, key: str) -> str | None:
        for holder in self.holders:
            if key in holder.metadata.labels:
                return holder.metadata.labels[key]
        return None

    def stated(self, key: str) -> str | None:
        """For a key that has one meaning, whether it is written as a label or an annotation."""
        for holder in self.holders:
            metadata = holder.metadata
            if (text := metadata.labels.get(key, metadata.annotations.get(key))) is not None:
                return text.strip()
        return None

    @property
    def may_be_a_gang(self) -> bool:
        """Pods may decline the gang that their owner would make of them."""
        return values.switch(self.stated(GANG) or "true", GANG)

    def gang_with_siblings(self, key: str) -> None:
        """Makes a gang of a controller's pods, if this key states their minimum."""
        text = self.stated(key)
        if text is None or text in ("0", "1") or self.group is not None:
            return
        if self.workload:
            self.warnings.append(f"{key} is not honoured: it is of the gang {self.workload}")
        elif siblings := siblings_name(self.pod):
            self.workload, self.layout = siblings, Layout(values.count(text, key, 2**31 - 1))
            if not self.pod.job_key:  # A rollout takes the old replicas under their minimum.
                self.gang_grace_ms = values.FOR_EVER_MS
        else:
            self.obstacles.append(f"it has {key}, but no controller whose pods could be its gang")
