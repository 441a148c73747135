"""Booked windows."""

from bisect import bisect_left
from collections.abc import Mapping

from schedsvc.model.base import Record
from schedsvc.model.selector import Selector


class Window(Record, frozen=True, cache_hash=True):
    """Nodes that are kept from one time to another, for maintenance or for one queue."""

    name: str
    start_ms: int
    end_ms: int
    nodes: tuple[str, ...] = ()
    """Sorted. Empty if it has a selector."""
    selector: Selector | None = None
    queue: str = ""
    evict: bool = False
    require_max_runtime: bool = False
    notice_ms: int | None = None
    description: str = ""

    @property
    def key(self) -> str:
        return self.name

    def covers(self, node: str, labels: Mapping[str, str]) -> bool:
        if self.selector is not None:
            return self.selector.matches(labels)
        at = bisect_left(self.nodes, node)
        return self.nodes[at : at + 1] == (node,)
