"""Which tasks can stand in for each other, by what their rules declare."""

from collections.abc import Hashable, Iterable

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
    """The same for some tasks that are placed together, down to the labels that are read."""

    def __init__(self, traits: Traits, label_keys: frozenset[str] | None) -> None:
        self.traits = traits
        self._label_keys = label_keys
        """Those that some rule reads. None means any."""
        self._numbers: dict[Shape, int] = {}
        self._known: dict[Shape, int] = {}

    @staticmethod
    def among(cluster: Cluster, rules: Rules, shapes: Iterable[Shape]) -> Steps["Likeness"]:
        all_traits, keys, reads_any = set(), set[str](), False
        for shape in set(shapes):
            for check in rules.compiled(shape, Horizon.NOW).checks:
                all_traits.add(traits := check.planning_traits(cluster))
                if traits.reads_labels:
                    read = check.labels_read(cluster)
                    keys.update(read or ())
                    reads_any |= read is None
            yield
        return Likeness(combined(all_traits), None if reads_any else frozenset(keys))

    def of(self, shape: Shape) -> int:
        """A number that is equal for shapes that are alike."""
        if shape not in self._known:
            keys, seen = self._label_keys, shape
            if keys is not None and shape.labels:
                seen = replace(shape, labels=tuple(e for e in shape.labels if e[0] in keys))
            self._known[shape] = self._numbers.setdefault(seen, len(self._numbers))
        return self._known[shape]
