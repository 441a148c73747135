"""`schedsvc apply`: adds the objects of files to a service, or updates them."""

import dataclasses

from schedsvc.v1.allocation_pb2 import AllocationReport
from schedsvc_client import Client
from schedsvc_kube import objects, remembered
from schedsvc_kube.admission import Admission
from schedsvc_kube.batches import batches
from schedsvc_kube.candidates import Candidate, candidate, warnings_of, workloads
from schedsvc_kube.expansion import pods_of
from schedsvc_kube.file_queues import FileQueues, names_in
from schedsvc_kube.loading import Inventory, send_all
from schedsvc_kube.manifests import Manifests
from schedsvc_kube.objects import storage

_COUNTED_AS_GIVEN: tuple[type[objects.Object], ...] = (
    objects.Namespace,
    objects.PodDisruptionBudget,
    objects.DeviceClass,
    objects.ResourceSlice,
    storage.PersistentVolume,
    storage.PersistentVolumeClaim,
    storage.CSIStorageCapacity,
    *remembered.KINDS,
)


@dataclasses.dataclass(frozen=True)
class Applied:
    counts: dict[str, int]
    """By what was loaded, such as "node"."""
    removed: int
    notes: list[str]


def apply(
    client: Client, given: Manifests, *, enqueue: bool = False, prune: bool = False
) -> Applied:
    """Bound pods are recorded as running. With `enqueue`, the others wait for a place.

    With `prune`, what the manager had and the files do not have is removed.
    """
    manifests = (Manifests() if prune else remembered.recall(client)).overlaid(given)
    admission = Admission(manifests, None if prune else client)
    pods = list(pods_of(manifests, all_replicas=True))
    admission.expect(pods)
    bound = [pod for pod in pods if pod.spec.node_name]
    unbound = [pod for pod in pods if not (pod.spec.node_name or pod.finished or pod.terminating)]
    notes = list(given.notes)
    ready = []
    if enqueue:
        ready = _placeable([candidate(pod, manifests, admission) for pod in unbound], notes)
    elif unbound:
        notes.append(f"pods with no node were left out ({len(unbound)}); --enqueue queues them")

    inventory = Inventory(manifests, admission, bound)
    inventory.imply_namespaces(pods, () if prune else remembered.namespaces(client))
    to_remember = remembered.as_notes(given)
    reader = admission.around.reader
    queues = FileQueues(reader.queues, given)
    queues.send(client)
    removed = 0
    if prune:
        removed = inventory.replace_all(client)
        if gone := names_in(remembered.recall(client, own_only=True)) - names_in(given):
            queues.remove(client, gone)
        removed += remembered.forget_all_but(client, {note.name for _, note in to_remember})
    else:
        inventory.send(client)
    send_all(to_remember, client.put_notes)
    _end_namesakes(client, bound, {report.id for _, report in inventory.reports})
    send_all(workloads(ready, reader), client.enqueue)

    counts = {
        "node": len(inventory.nodes),
        "running pod": sum(not pod.finished for pod in bound),
        "finished pod": sum(pod.finished for pod in bound),
        "enqueued pod": len(ready),
        "claim": len(inventory.claims),
    }
    counts |= {kind.__name__: len(given.of(kind)) for kind in _COUNTED_AS_GIVEN}
    notes += inventory.notes + queues.notes
    return Applied({what: n for what, n in counts.items() if n}, removed, notes)


def _end_namesakes(client: Client, bound: list[objects.Pod], current: set[str]) -> None:
    """A name has one pod. Another allocation of it is a predecessor, or its place in the queue."""
    if not bound:
        return
    keys = {pod.key for pod in bound}
    exits = [
        AllocationReport(id=each.id, event=AllocationReport.EVENT_EXITED)
        for each in client.list_allocations(manager=remembered.manager_of(client))
        if f"{each.task.spec.namespace}/{each.task.name}" in keys and each.id not in current
    ]
    for batch in batches(exits, AllocationReport.ByteSize):
        client.report_allocations(batch)


def _placeable(candidates: list[Candidate], notes: list[str]) -> list[Candidate]:
    notes += warnings_of(candidates)
    ready = []
    for each in candidates:
        unjudged = each.unjudged and f"cannot judge {', '.join(each.unjudged)}"
        if cause := each.fits_nowhere or each.held_back or unjudged:
            notes.append(f"{each.origin}: not enqueued: {cause}")
        else:
            ready.append(each)
    return ready
