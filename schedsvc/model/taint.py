"""Taints of nodes and devices, and tolerations of them."""

import enum

from schedsvc.model.base import Value


class TaintEffect(enum.IntEnum):
    """What a taint does to tasks that do not tolerate it."""

    NO_SCHEDULE = 1
    PREFER_NO_SCHEDULE = 2
    NO_EXECUTE = 3


class Taint(Value, frozen=True):
    """A mark on a node or device that keeps tasks away."""

    key: str
    effect: TaintEffect
    value: str = ""


class Toleration(Value, frozen=True):
    """The taints that a task or a device request puts up with."""

    key: str = ""
    value: str = ""
    any_value: bool = False
    effect: TaintEffect | None = None

    def tolerates(self, taint: Taint) -> bool:
        return (
            self.effect in (None, taint.effect)
            and self.key in ("", taint.key)
            and (self.any_value or self.value == taint.value)
        )
