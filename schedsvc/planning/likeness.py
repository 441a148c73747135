"""Which tasks can stand in for each other, by what their rules declare."""

from collections import Counter
from collections.abc import Hashable, Iterable, Set

from msgspec.structs import replace

from schedsvc.model.base import Steps
from schedsvc.model.task import Shape
from schedsvc.placement.rules import Rules
from schedsvc.placement.traits import Traits, combined
from schedsvc.state.cluster import Cluster
from schedsvc.state.load import Horizon


def traits_of(cluster: Cluster, rules: Rules, shapes: Iterable[Shape]) -> Traits:
    """What holds for tasks of these shapes when they are placed together."""
    return combined(rules.compiled(shape, Horizon.NOW).traits(cluster) for shape in set(shapes))


def likeness(shape: Shape, traits: Traits) -> Hashable:
    """Equal for tasks that every rule treats alike. It is a key: place the task's own shape."""
    return shape if traits.reads_labels else (replace(shape, labels=()),)


class Likeness:
    """The same for some tasks that are placed together, down to the labels that are read and the
    names that are shared."""

    def __init__(self, traits: Traits, label_keys: frozenset[str] | None, shared: Set[str]) -> None:
        self.traits = traits
        self.shared = shared
        """The records that more than one of the tasks names."""
        self._label_keys = label_keys
        """Those that some rule reads. None means any."""
        self._anonymized: dict[Shape, Shape] = {}
        self._numbers: dict[Shape, int] = {}
        self._known: dict[Shape, int] = {}

    @staticmethod
    def among(cluster: Cluster, rules: Rules, shapes: Iterable[Shape]) -> Steps["Likeness"]:
        """A shape that several of the tasks have must be given at least twice."""
        all_traits, keys, reads_any = set(), set[str](), False
        users, naming = Counter[str](), []
        for shape, count in Counter(shapes).items():
            for check in rules.compiled(shape, Horizon.NOW).checks:
                all_traits.add(traits := check.planning_traits(cluster))
                if traits.reads_labels:
                    read = check.labels_read(cluster)
                    keys.update(read or ())
                    reads_any |= read is None
                if names := check.names_used():
                    users.update(dict.fromkeys(names, count))
                    naming.append((shape, check))
            yield
        shared = {name for name, count in users.items() if count > 1}
        found = Likeness(combined(all_traits), None if reads_any else frozenset(keys), shared)
        for shape, check in naming:
            seen = found._anonymized.get(shape, shape)
            found._anonymized[shape] = check.anonymized(cluster, seen, shared)
            yield
        return found

    def of(self, shape: Shape) -> int:
        """A number that is equal for shapes that are alike."""
        if shape not in self._known:
            keys, seen = self._label_keys, self._anonymized.get(shape, shape)
            if keys is not None and shape.labels:
                seen = replace(seen, labels=tuple(e for e in shape.labels if e[0] in keys))
            self._known[shape] = self._numbers.setdefault(seen, len(self._numbers))
        return self._known[shape]
