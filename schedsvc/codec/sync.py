"""The reply of Sync. A sync cannot be split, so its reply is cut to fit and is never refused."""

from typing import Any

from schedsvc.codec.allocations import write_live_allocation
from schedsvc.codec.events import WATCHED, Cursor, cursor_text
from schedsvc.codec.replies import bytes_in_list
from schedsvc.core.facts.sync import SyncResult
from schedsvc.model import limits
from schedsvc.state.cluster import Cluster
from schedsvc.v1 import cluster_service_pb2 as pb

_BYTES_BESIDE_LISTS = 2**16
# In the order in which they get room: a manager must act on the first, and knows the last.
_DIFFERENCES = ("superseded", "removed", "updated", "added")


def write_sync_result(reply: pb.SyncResponse, result: SyncResult, cluster: Cluster) -> None:
    """The ids of the open allocations get room first, then the differences, then the rest."""
    reply.cursor = cursor_text(Cursor(cluster.epoch, cluster.revision))
    # The same commit may have promoted or withdrawn some of these.
    live = [each.id for each in result.unacknowledged if each.id in cluster.allocations]
    stopping = [each.id for each in result.stopping if each.id in cluster.allocations]
    room = limits.MAX_REPLY_BYTES - _BYTES_BESIDE_LISTS
    room -= sum(map(bytes_in_list, (*live, *stopping)))
    room = _write_differences(reply, result, room)
    room = _write_allocations(reply.stopping, stopping, cluster, room)
    _write_allocations(reply.unacknowledged, live, cluster, room)
    reply.omitted_stopping_ids.extend(stopping[len(reply.stopping) :])
    reply.omitted_unacknowledged_ids.extend(live[len(reply.unacknowledged) :])


def _write_differences(reply: pb.SyncResponse, result: SyncResult, room: int) -> int:
    kinds = [
        (reply.differences.add(kind=watched.kind), difference)
        for kind, watched in WATCHED.items()
        if (difference := result.differences.get(kind))
    ]
    for name in _DIFFERENCES:
        for out, difference in kinds:
            keys, count = sorted(getattr(difference, name)), 0
            while count < len(keys) and (size := bytes_in_list(keys[count])) <= room:
                room, count = room - size, count + 1
            getattr(out, name).extend(keys[:count])
            out.omitted_count += len(keys) - count
    return room


def _write_allocations(out: Any, ids: list[str], cluster: Cluster, room: int) -> int:
    """Writes them until one does not fit. Each frees the room that was kept for its id."""
    for identifier in ids:
        write_live_allocation(message := out.add(), cluster.allocations[identifier], cluster)
        if (size := bytes_in_list(message) - bytes_in_list(identifier)) > room:
            del out[-1]
            break
        room -= size
    return room
