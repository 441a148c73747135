"""The queues that a cluster's objects declare, and who may use them."""

import dataclasses
from collections.abc import Iterable, Iterator

from schedsvc_kube.dialects.base import QueueRules, QueueSource
from schedsvc_kube.dialects.reading import Reading
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.objects import Namespace

DEFAULT = "default"
MAX_DEPTH = 16


@dataclasses.dataclass
class DeclaredQueues:
    """By the queue's name. Of namesakes, the first counts."""

    sources: dict[str, QueueSource] = dataclasses.field(default_factory=dict, compare=False)
    rules: dict[str, QueueRules] = dataclasses.field(default_factory=dict)
    faults: dict[str, str] = dataclasses.field(default_factory=dict)
    """Why a source cannot be read."""
    defaults: dict[str, str] = dataclasses.field(default_factory=dict)
    """Each namespace's default queue."""
    deleted: frozenset[str] = frozenset()
    """Queues whose object has gone, and which the service keeps for the work that they have."""

    @classmethod
    def of(cls, sources: Iterable[QueueSource], before: "DeclaredQueues") -> "DeclaredQueues":
        """A source that cannot be read keeps the rules that it had `before`."""
        found = cls()
        for source in sources:
            name = source.queue_name
            if name and name not in found.sources:
                found._add(source, before.rules.get(name))
            elif name in found.rules:
                note = f"{source.title} is passed over, for {found.sources[name].title}"
                found.rules[name].warnings.append(note)
        return found

    def _add(self, source: QueueSource, earlier: QueueRules | None) -> None:
        name = source.queue_name
        self.sources[name] = source
        try:
            rules = source.rules()
        except ManifestError as error:
            self.faults[name] = str(error)
            if earlier is None:
                return
            rules = dataclasses.replace(earlier, warnings=[])
        self.rules[name] = rules
        for namespace in rules.default_for:
            if (first := self.defaults.setdefault(namespace, name)) != name:
                rules.warnings.append(f"namespace {namespace} has the default queue {first}")

    def parents_first(self) -> list[QueueRules]:
        names = sorted(self.rules, key=lambda name: (len([*self.lineage(name)]), name))
        return [self.rules[name] for name in names]

    def lineage(self, name: str) -> Iterator[QueueRules]:
        """The queue and those above it, as far as they are declared."""
        for _ in range(MAX_DEPTH):
            if name not in self.rules:
                return
            yield self.rules[name]
            name = self.rules[name].queue.parent

    def assign(self, reading: Reading) -> None:
        """Gives a pod its namespace's queue if it names none, and holds it back if it must wait."""
        namespace = reading.pod.metadata.namespace
        default = self.defaults.get(namespace, "")
        # Operators write "default" for a user who has named no queue.
        if reading.queue in ("", DEFAULT):
            reading.queue = default or reading.queue
        name = reading.queue or DEFAULT
        if name in self.deleted:
            reading.obstacles.append(f"its queue {name} has been deleted")
        elif name in self.faults and name not in self.rules:
            reading.obstacles.append(f"its queue {name} cannot be read: {self.faults[name]}")
        for rules in self.lineage(name):
            own = rules.queue.name
            if not _admits(rules, reading):
                reading.obstacles.append(f"queue {own} is not open to namespace {namespace}")
                reading.queue = default  # One that is bound all the same is not charged to it.
            if rules.obstacle:
                reading.obstacles.append(f"queue {own} {rules.obstacle}")
            reading.unjudged += (f"queue {own} ({each})" for each in rules.unjudged)
            reading.reclaimable &= rules.reclaimable


def _admits(rules: QueueRules, reading: Reading) -> bool:
    name, selector = reading.pod.metadata.namespace, rules.namespace_selector
    if rules.namespaces is None and selector is None:
        return True
    if name in (rules.namespaces or ()) or name in rules.default_for:
        return True
    found = reading.get(Namespace, name)
    labels = {**(found.metadata.labels if found else {}), "kubernetes.io/metadata.name": name}
    return selector is not None and selector.matches(labels)
