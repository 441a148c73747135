"""Puts and removes queues."""

from collections.abc import Mapping, Sequence

from schedsvc.model import limits
from schedsvc.model.base import DEFAULT, Steps
from schedsvc.model.errors import FailedPreconditionError, InvalidArgumentError
from schedsvc.model.workload import Queue
from schedsvc.state.draft import Draft


def put_queues(draft: Draft, queues: Sequence[Queue]) -> Steps[None]:
    tree = dict(draft.cluster.queues.items()) | {queue.name: queue for queue in queues}
    tree.setdefault(DEFAULT, Queue(DEFAULT))
    positions = {queue.name: index for index, queue in enumerate(queues)}
    depths = {}
    for name in sorted(tree):
        depths[name] = _depth(tree, name, positions)
        yield
    # Parents go first, so that no state on the way has a cycle.
    for queue in sorted(queues, key=lambda queue: (depths[queue.name], queue.name)):
        draft.put_if_changed(queue)
        yield


def _depth(tree: Mapping[str, Queue], name: str, positions: Mapping[str, int]) -> int:
    path = [name]
    while parent := tree[path[-1]].parent:
        if parent not in tree:
            problem, suspects = f"queue {parent} does not exist", path[-1:]
        elif parent in path:
            problem, suspects = f"queue {parent} would lie below itself", path[path.index(parent) :]
        elif len(path) == limits.MAX_QUEUE_DEPTH:
            problem = f"queue {name} would lie more than {limits.MAX_QUEUE_DEPTH} levels deep"
            suspects = path
        else:
            path.append(parent)
            continue
        culprit = next(positions[each] for each in suspects if each in positions)
        raise InvalidArgumentError(f"queues[{culprit}].parent", problem)
    return len(path)


def remove_queues(draft: Draft, names: Sequence[str]) -> Steps[None]:
    """The default queue outlives its record, so it may have work and queues below it."""
    cluster = draft.cluster.fork()
    going = {name for name in names if name in cluster.queues}
    vanishing = going - {DEFAULT}
    for name, queue in sorted(cluster.queues.items()):
        if queue.parent in vanishing and name not in going:
            raise FailedPreconditionError(f"queue {name} lies below queue {queue.parent}")
    for name, window in sorted(cluster.windows.items()):
        if window.queue in vanishing:
            raise FailedPreconditionError(f"window {name} is booked for queue {window.queue}")
    busy = set()
    for ledger in (cluster.allocations, cluster.workloads) if vanishing else ():
        for record in ledger.values():
            if record.terms.queue in vanishing:
                busy.add(record.terms.queue)
            yield
    if busy:
        raise FailedPreconditionError(f"queue {min(busy)} has work")
    for name in sorted(going, key=lambda name: (-len(cluster.lineage(name)), name)):
        draft.remove(cluster.queues[name])
        yield
