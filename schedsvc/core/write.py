"""What the writer is asked to do."""

from collections.abc import Callable
from typing import Any

import msgspec

from schedsvc.model.base import Steps
from schedsvc.model.bookkeeping import Caller
from schedsvc.model.errors import FailedPreconditionError
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft

URGENT = 2**31
"""Above any plan's priority, and never refused for load: for writes that free room."""


class Write(msgspec.Struct):
    act: Callable[[Draft], Steps[Any]]
    """Changes a draft of the head. If it raises, the draft is dropped."""
    reply: Callable[[Any, Cluster], bytes] = lambda _result, _cluster: b""
    """Encodes what `act` returned, given the state that results."""
    caller: Caller = Caller()
    request_id: str = ""
    digest: bytes = b""
    priority: int = 0


def check_epoch(cluster: Cluster, epoch: str) -> None:
    if epoch and epoch != cluster.epoch:
        raise FailedPreconditionError(
            f"the epoch is {cluster.epoch}, not {epoch}: the store was created or restored since. "
            "Sync, and start from the revision that it returns"
        )


def check_caller(cluster: Cluster, caller: Caller) -> None:
    check_epoch(cluster, caller.epoch)
    if caller.generation is not None:
        known = cluster.managers.get(caller.manager)
        if known and caller.generation < known.generation:
            raise FailedPreconditionError(
                f"generation {caller.generation} of manager {caller.manager} "
                f"has been replaced by generation {known.generation}"
            )
