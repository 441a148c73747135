"""Which tasks can stand in for each other, by what their rules declare."""

from collections.abc import Hashable, Iterable

from msgspec.structs import replace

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
