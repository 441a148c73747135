"""Routine writes that wait in a row share one commit, since a commit costs more than one task.

Each has its own revision, reply and receipt, as if it had been done alone. Controllers react to
them all at once, in the last of those revisions.
"""

from schedsvc.core.plan_queue import PlanQueue, Ticket
from schedsvc.core.write import Write
from schedsvc.model.base import finish
from schedsvc.model.bookkeeping import Receipt
from schedsvc.placement.rules import Rules
from schedsvc.placement.task_run import TaskRun
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft

_MAX_WRITES = 64
"""They are done in one step."""


class Bundle:
    """Takes writes from the front of the queue, for as long as they are routine."""

    def __init__(self, draft: Draft, rules: Rules) -> None:
        self.tickets: list[Ticket] = []
        self._draft, self._run, self._learner = draft, TaskRun(draft, rules), rules.learner(draft)

    def fill(self, queue: PlanQueue) -> None:
        while len(self.tickets) < _MAX_WRITES and queue.has_ready and self._take(queue):
            if self._learner.is_due():
                finish(self._run.let_learn(self._learner))
            self._draft.next_revision()
        self._draft.drop_empty_revision()
        self._run.end()

    def _take(self, queue: PlanQueue) -> bool:
        draft, ticket = self._draft, queue.peek()
        write, cluster = ticket.write, draft.cluster
        if write.routine is None or ticket.abandoned or not _is_straightforward(cluster, write):
            return False
        if (result := write.routine.act(self._run, cluster)) is None:
            return False
        self.tickets.append(queue.pop())
        ticket.begin()
        ticket.result, ticket.reply = result, write.reply(result, cluster)
        if write.request_id:
            draft.put(write.receipt(ticket.reply, draft.now_ms, cluster.revision))
        return True


def _is_straightforward(cluster: Cluster, write: Write) -> bool:
    """It is no retry, and its caller is neither out of date nor of a new generation."""
    caller = write.caller
    if caller.epoch and caller.epoch != cluster.epoch:
        return False
    if caller.generation is not None:
        known = cluster.managers.get(caller.manager)
        if known is None or known.generation != caller.generation:
            return False
    return Receipt.key_of(caller.manager, write.request_id) not in cluster.receipts
