"""Work that the service does by itself."""

from collections.abc import Callable, Sequence

from schedsvc.core.write import Write
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.model.deadlines import Alarms
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft


class Controller:
    """It watches commits, sets alarms, and is run when one rings.

    What it keeps in memory is only a hint of where there is work: `reset` must be able to find
    that again from the cluster alone.
    """

    alarms: Alarms
    """Its part of the core's deadline heap. It is run for as long as any of them is due."""
    report_fault: Callable[[str, Exception], None]
    """To call with an exception that it has contained, and what raised it."""
    minds_starts = True
    """If not, it is spared new ASSIGNED allocations, which are most of a busy server's changes."""

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        """Called with no alarm set: when the state has been loaded, and after `run` has failed."""

    def react(self, draft: Draft, changes: Sequence[Change]) -> Steps[None]:
        """Add what must be in the same commit as these changes. It is shown every change once,
        its own too. The draft may yet be dropped, so it must remember nothing."""
        yield from ()

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        """These changes have been committed. This is on the path of every write: keep it cheap.

        Commits that are made while it runs are shown to it afterwards.
        """

    def run(self, draft: Draft) -> Steps[None]:
        """Take due alarms, and do a bounded amount of work. Other writes wait meanwhile."""
        yield from ()

    def write(self) -> Write:
        """The write that runs it. A controller that searches gives a planner here instead."""
        return Write(self.run)
