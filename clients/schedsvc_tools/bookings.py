"""Which windows book a node."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from schedsvc.v1.common_pb2 import Requirement, Selector
from schedsvc.v1.node_pb2 import Node
from schedsvc.v1.window_pb2 import Window

_INTEGER = r"[+-]?[0-9]{1,19}"


class Bookings:
    """The windows that have not ended, at one time."""

    def __init__(self, windows: Iterable[Window], now_ms: int) -> None:
        self.now_ms = now_ms
        self._by_node: defaultdict[str, list[Window]] = defaultdict(list)
        self._by_selector: list[Window] = []
        for window in windows:
            for name in window.nodes:
                self._by_node[name].append(window)
            if not window.nodes:
                self._by_selector.append(window)

    def of(self, node: Node) -> list[Window]:
        """The earliest first."""
        found = [each for each in self._by_selector if _matches(each.selector, node.labels)]
        found += self._by_node.get(node.name, ())
        return sorted(found, key=lambda each: each.start_time_unix_ms)

    def has_begun(self, window: Window) -> bool:
        return window.start_time_unix_ms <= self.now_ms

    def is_booked(self, node: Node) -> bool:
        return any(map(self.has_begun, self.of(node)))

    def binds(self, window: Window) -> bool:
        """Whether it already keeps off work that would not end before its start."""
        ahead_ms = window.start_time_unix_ms - self.now_ms
        return not window.HasField("notice_ms") or ahead_ms <= window.notice_ms


def _matches(selector: Selector, labels: Mapping[str, str]) -> bool:
    return all(labels.get(key) == value for key, value in selector.labels.items()) and all(
        _accepts(each, labels.get(each.key)) for each in selector.requirements
    )


def _accepts(requirement: Requirement, value: str | None) -> bool:
    match requirement.operator:
        case Requirement.OPERATOR_IN:
            return value in list(requirement.values)
        case Requirement.OPERATOR_NOT_IN:
            return value not in list(requirement.values)
        case Requirement.OPERATOR_EXISTS:
            return value is not None
        case Requirement.OPERATOR_DOES_NOT_EXIST:
            return value is None
    numbers = [int(e) for e in (value or "", *requirement.values) if re.fullmatch(_INTEGER, e)]
    if len(numbers) != 2:
        return False
    number, bound = numbers
    is_above = requirement.operator == Requirement.OPERATOR_GREATER_THAN
    return number > bound if is_above else number < bound
