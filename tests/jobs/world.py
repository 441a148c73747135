"""The engine's own controllers on a bare cluster, run one commit at a time."""

from schedsvc.codec import stored
from schedsvc.core.controllers.jobs import Jobs
from schedsvc.core.controllers.pending import PendingQueue
from schedsvc.core.controllers.reservations import Nominations
from schedsvc.core.options import EngineOptions
from schedsvc.model.base import finish
from schedsvc.placement.rules import Rules
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft


class World:
    def __init__(self):
        self.rules = Rules()
        self.cluster = Cluster("epoch")
        self.now_ms = 1_000_000
        self._start()

    def _start(self):
        self.jobs, self.queue = Jobs(self.rules), PendingQueue(self.rules, EngineOptions())
        self._controllers = [Nominations(self.rules), self.jobs, self.queue]
        for controller in self._controllers:
            controller.reset(self.cluster, self.now_ms)

    def restart(self):
        """Keeps only what the store would."""
        data = stored.pack([(0, stored.encode_edits(list(self.cluster.records())))])
        self.cluster = Cluster(self.cluster.epoch, self.cluster.revision)
        for _, edits in stored.unpack(data):
            for edit in edits:
                self.cluster.apply(edit)
        self._start()

    def commit(self, act):
        """Runs `act` on a draft, as the writer does, and returns the changes."""
        draft = Draft(self.cluster, self.now_ms)
        result = act(draft)
        if hasattr(result, "send"):
            finish(result)
        seen = 0
        while seen < len(draft.changes):
            changes, seen = draft.changes[seen:], len(draft.changes)
            for controller in self._controllers:
                finish(controller.react(draft, changes))
        if draft.changes:
            self.cluster = draft.cluster
            for controller in self._controllers:
                controller.observe(self.cluster, draft.changes, self.now_ms)
        return draft.changes

    def is_due(self, controller):
        due_in_ms = controller.due_in_ms(self.cluster, self.now_ms)
        return due_in_ms is not None and due_in_ms <= 0

    def settle(self, run=None):
        for _ in range(10_000):
            due = [each for each in self._controllers if self.is_due(each)]
            if not due:
                return
            for controller in due:
                run(controller) if run else self.commit(controller.run)
        raise AssertionError("the controllers never come to rest")
