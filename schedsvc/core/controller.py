"""Work that the service does by itself."""

from collections.abc import Sequence

from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft


class Controller:
    """All its methods are called by the one writer. What it keeps in memory is only a hint of
    where there is work: `reset` must be able to find that again from the cluster alone."""

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        """Called when the state has been loaded, and after `run` has failed."""

    def react(self, draft: Draft, changes: Sequence[Change]) -> Steps[None]:
        """Add what must be in the same commit as these changes. It is shown every change once,
        its own too. The draft may yet be dropped, so it must remember nothing."""
        yield from ()

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        """These changes are now in the head. This is on the path of every write: keep it cheap."""

    def due_in_ms(self, cluster: Cluster, now_ms: int) -> int | None:
        """When `run` next has work, or None if only a change can bring any."""
        return None

    def run(self, draft: Draft) -> Steps[None]:
        """Do a bounded amount of work. Other writes wait meanwhile; reads do not."""
        yield from ()
