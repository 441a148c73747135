"""What the writer is asked to do."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import msgspec

from schedsvc.model.base import Steps
from schedsvc.model.bookkeeping import Caller, Receipt
from schedsvc.model.change import Change
from schedsvc.model.errors import FailedPreconditionError
from schedsvc.placement.rules import Rules
from schedsvc.placement.task_run import TaskRun
from schedsvc.planning.proposal import Proposal
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft

URGENT = 2**31
"""Above any plan's priority, and never refused for load: for writes that free room."""


_PLANNER_HOLDS_WRITER_MS = 10
_STALE_PLANS_BEFORE_INSISTING = 2

T = TypeVar("T")


class StalePlanError(Exception):
    """Too much has changed since the fork, and the planner is to start again."""


class Planner(Generic[T]):
    """An action that may search, and so works on a fork that can leave the writer."""

    proposal: Proposal
    """Of the present or the last `plan`."""
    stale_plans = 0
    """How many in a row were overtaken."""

    def plan(self, fork: Draft) -> Steps[T]:
        """Decides on the fork. If no other write came meanwhile, the fork is the commit."""
        raise NotImplementedError

    def replay(self, draft: Draft, base: Cluster) -> Steps[T]:
        """Commits to a draft of the present state what was planned on a fork of `base`.

        It may raise `StalePlanError`, unless it insists.
        """
        raise NotImplementedError

    @property
    def writer_ms(self) -> int:
        """How long it may stay in the writer, where every other write waits for it."""
        return _PLANNER_HOLDS_WRITER_MS

    @property
    def is_searching(self) -> bool:
        """Once it is, other writes that take room no longer wait for it."""
        return self.proposal.is_searching

    @property
    def insists(self) -> bool:
        """Whether they wait all the same, so that it cannot starve."""
        return self.stale_plans >= _STALE_PLANS_BEFORE_INSISTING


class AtomicPlanner(Planner[T]):
    """A planner whose plan is one commit however large, and is then replayed outside the writer."""

    def carry_over(self, draft: Draft, result: T, overtaking: Sequence[Change]) -> Steps[bool]:
        """Brings the draft and the result of its last `replay` up to date with these changes.

        If it cannot, the plan is replayed once more, in the writer.
        """
        raise NotImplementedError


class Routine(msgspec.Struct):
    """A way to do a write that places one task, together with others like it."""

    rules: Rules
    act: Callable[[TaskRun, Cluster], Any]
    """Returns what the write's action would. None says that it has changed nothing, and that the
    write is to be done alone."""


class Write(msgspec.Struct):
    """An action, who asks for it, and how it is answered."""

    act: Callable[[Draft], Steps[Any]] | Planner[Any]
    """Changes a draft of the head. If it raises, the draft is dropped."""
    reply: Callable[[Any, Cluster], bytes] = lambda _result, _cluster: b""
    """Encodes what `act` returned, given the state that results."""
    caller: Caller = Caller()
    request_id: str = ""
    digest: bytes = b""
    priority: int = 0
    places: bool = False
    """Its action may place work, although it is no planner."""
    routine: Routine | None = None

    @property
    def takes_room(self) -> bool:
        return self.places or isinstance(self.act, Planner)

    def receipt(self, reply: bytes, now_ms: int, revision: int) -> Receipt:
        manager = self.caller.manager
        return Receipt(manager, self.request_id, self.digest, reply, now_ms, revision=revision)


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
