"""One shape's ranking of the nodes, kept up to date while a run of tasks is placed."""

from collections.abc import Mapping, Sequence

import numpy as np

from schedsvc.placement.compiled_task import UNFIT, CompiledTask
from schedsvc.placement.fences import Fence
from schedsvc.state.cluster import Cluster
from schedsvc.state.node_state import NodeState


class RunRanking:
    """It starts as a copy of the cached one, and rates only the nodes that the run changes."""

    def __init__(
        self,
        cluster: Cluster,
        compiled: CompiledTask,
        fences: Sequence[Fence],
        path: Sequence[str],
        nodes: Mapping[str, NodeState],
    ) -> None:
        """The run adds to `path` where each task goes, and keeps those nodes' states in `nodes`."""
        self._cluster, self._compiled, self._fences = cluster, compiled, fences
        self._path, self._nodes, self._seen = path, nodes, 0
        self._ratings = compiled.local_ranking(cluster).copy()
        table = cluster.table()
        self._rows, self._names = table.rows, table.names
        self._lasting = next((each for each in fences if not each.may_reopen), None)
        self._leader: int | None = None
        """The row with the best rating, if that is known. It is not kept beside fences."""

    def best(self) -> str:
        """The node with the highest score; of equals, the first by name. Empty if none fits."""
        self._catch_up()
        ratings = self._ratings
        for fence in self._fences:
            ratings = np.add(ratings, fence.penalties)
        row = int(ratings.argmax()) if self._leader is None else self._leader
        if not self._fences:
            self._leader = row
        return self._names[row] if ratings.item(row) > UNFIT else ""

    def _catch_up(self) -> None:
        """While the leader's rating does not fall, no look at the other rows is needed."""
        ratings, leader, lasting = self._ratings, self._leader, self._lasting
        changed = set(self._path[self._seen :]) if self._seen else self._nodes.keys()
        for name in changed:
            row = self._rows[name]
            if lasting and lasting.penalties.item(row) == UNFIT:
                continue
            rating = self._compiled.local_rating(self._cluster, self._nodes[name])
            if leader is not None:
                best = ratings.item(leader)
                if row == leader and rating < best:
                    leader = None
                elif rating > best or (rating == best and row < leader):
                    leader = row
            ratings[row] = rating
        self._leader, self._seen = leader, len(self._path)

    def hand_back(self) -> None:
        """Spares the cache from rating the same nodes again, once the ledger has the run."""
        if self._lasting is None:
            self._catch_up()
            self._cluster.table().renew(self._compiled, self._ratings)
