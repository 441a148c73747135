"""Puts the queues that files declare."""

from schedsvc.v1.queue_pb2 import Queue
from schedsvc_client import Client, FailedPreconditionError
from schedsvc_kube.dialects.base import QueueSource
from schedsvc_kube.dialects.queues import DeclaredQueues
from schedsvc_kube.dialects.registry import structs_of
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.loading import Sourced, send_all
from schedsvc_kube.manifests import Manifests


def names_in(manifests: Manifests) -> set[str]:
    kinds = map(manifests.of, structs_of(QueueSource))
    return {source.queue_name for found in kinds for source in found.values()} - {""}


class FileQueues:
    """Those of the declared queues that `manifests` has. A fault in one is raised at once."""

    def __init__(self, declared: DeclaredQueues, manifests: Manifests) -> None:
        names = names_in(manifests)
        origins = {name: manifests.origin(declared.sources[name]) for name in names}
        for name in sorted(names & declared.faults.keys()):
            raise ManifestError(f"{origins[name]}: {declared.faults[name]}")
        own = [rules for rules in declared.parents_first() if rules.queue.name in names]
        self.queues = [Sourced(origins[rules.queue.name], rules.queue) for rules in own]
        self.notes = [
            f"{origins[each.queue.name]}: {note}" for each in own for note in each.warnings
        ]

    def send(self, client: Client) -> None:
        def put(queues: list[Queue]) -> None:
            self.notes += client.put_queues(queues).warnings

        send_all(self.queues, put)

    def remove(self, client: Client, names: set[str]) -> None:
        """All of them go, or none does."""
        try:
            client.remove_queues(sorted(names))
        except FailedPreconditionError as error:
            self.notes.append(f"the queues {', '.join(sorted(names))} were not removed: {error}")
