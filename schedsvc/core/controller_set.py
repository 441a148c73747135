"""A core's controllers together: who is shown a commit, and who is due to run."""

from collections.abc import Callable, Hashable, Iterator, Sequence

from schedsvc.core.controller import Controller
from schedsvc.core.plan_queue import Ticket
from schedsvc.core.supervisor import Supervisor
from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.model.deadlines import Alarms, Deadlines
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft

_MAX_REACTION_ROUNDS = 100
_ASSIGNED = State.ASSIGNED


class RunawayError(Exception):
    """Controllers keep answering each other."""


class ControllerSet:
    """They share one heap of deadlines."""

    def __init__(
        self,
        cluster: Cluster,
        controllers: Sequence[Controller],
        now_ms: Callable[[], int],
        on_fault: Callable[[str, Exception], None],
    ) -> None:
        self._now_ms = now_ms
        self._deadlines: Deadlines[tuple[Alarms, Hashable]] = Deadlines()
        self._all = [Supervisor(each, self._deadlines, now_ms, on_fault) for each in controllers]
        self._reacting = [each for each in controllers if type(each).react is not Controller.react]
        self._observing = [
            each for each in self._all if type(each.controller).observe is not Controller.observe
        ]
        for supervisor in self._all:
            supervisor.revive(cluster)

    def next_due(self) -> int | None:
        if any(supervisor.is_due for supervisor in self._all):
            return self._now_ms()
        return self._deadlines.next_ms

    def due_runs(self, cluster: Cluster, only: Controller | None) -> Iterator[Ticket]:
        """Rings the alarms whose time has come, and gives a run of each due controller."""
        for alarms, key in self._deadlines.pop_due(self._now_ms()):
            alarms.ring(key)
        for supervisor in self._all:
            is_wanted = supervisor.is_due and only in (None, supervisor.controller)
            if is_wanted and (ticket := supervisor.next_run(cluster)):
                yield ticket

    def react(self, draft: Draft) -> Steps[None]:
        """Lets them add to a commit, until they have nothing more to add."""
        seen = 0
        for _ in range(_MAX_REACTION_ROUNDS):
            changes, seen = draft.changes[seen:], len(draft.changes)
            if not changes:
                return
            others = _without_starts(changes)
            for controller in self._reacting:
                if shown := changes if controller.minds_starts else others:
                    yield from controller.react(draft, shown)
        raise RunawayError(f"reactions went on for {_MAX_REACTION_ROUNDS} rounds")

    def observe(self, commit: Draft) -> None:
        others = _without_starts(commit.changes)
        for supervisor in self._observing:
            if shown := commit.changes if supervisor.controller.minds_starts else others:
                supervisor.observe(commit.cluster, shown, commit.now_ms)

    def close(self) -> None:
        self._deadlines.clear()
        for supervisor in self._all:
            supervisor.close()


def _without_starts(changes: Sequence[Change]) -> list[Change]:
    return [
        (old, new)
        for old, new in changes
        if old is not None or type(new) is not Allocation or new.state is not _ASSIGNED
    ]
