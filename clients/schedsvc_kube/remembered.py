"""Keeps in the service the objects that only the translation reads, such as PriorityClasses.

Each is a note, "kubernetes/KIND/KEY", that holds the object as JSON.
"""

from collections.abc import Container

import msgspec

from schedsvc.v1.cluster_service_pb2 import KIND_NAMESPACE, Namespace, Note
from schedsvc_client import Client
from schedsvc_kube import objects
from schedsvc_kube.batches import batches
from schedsvc_kube.dialects import registry
from schedsvc_kube.dialects.base import Operated
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.loading import Sourced, translated
from schedsvc_kube.manifests import Manifests
from schedsvc_kube.objects import storage
from schedsvc_kube.objects.base import Metadata

_DIALECT_KINDS = [each.struct for each in registry.KINDS if not issubclass(each.struct, Operated)]
KINDS: tuple[type[objects.Object], ...] = (
    objects.PriorityClass,
    *_DIALECT_KINDS,
    objects.ResourceClaimTemplate,
    objects.RuntimeClass,
    objects.LimitRange,
    storage.StorageClass,
    storage.CSIDriver,
    storage.CSINode,
)
_BY_NAME = {kind.__name__: kind for kind in KINDS}
_PREFIX = "kubernetes/"


def manager_of(client: Client) -> str:
    return client.caller.manager or "default"


def as_notes(manifests: Manifests) -> list[Sourced[Note]]:
    items = (item for kind in KINDS for item in manifests.of(kind).values())
    return translated(manifests, items, _note)


def _note(item: objects.Object) -> Note:
    metadata = Metadata(item.metadata.name, namespace=item.metadata.namespace)
    if isinstance(item, storage.StorageClass) and item.is_default:
        metadata.annotations = {storage.DEFAULT_CLASS: "true"}
    elif type(item) in (*_DIALECT_KINDS, objects.PriorityClass):
        marks = item.metadata.annotations.items()
        metadata.labels = item.metadata.labels
        metadata.annotations = {key: text for key, text in marks if not key.startswith("kubectl.")}
    value = msgspec.json.encode(msgspec.structs.replace(item, metadata=metadata))
    return Note(name=f"{_PREFIX}{type(item).__name__}/{item.key}", value=value)


def recall(client: Client, *, own_only: bool = False) -> Manifests:
    """What any manager has applied. Of namesakes, the client's own manager's wins."""
    found = Manifests()
    notes = client.list_notes(prefix=_PREFIX, manager=manager_of(client) if own_only else "")
    for note in sorted(notes, key=lambda note: note.manager == manager_of(client)):
        if kind := _BY_NAME.get(note.name.split("/")[1]):
            try:
                found.put(msgspec.json.decode(note.value, type=kind))
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise ManifestError(f"the server's note {note.name}: {error}") from None
    return found


def forget_all_but(client: Client, kept: Container[str]) -> int:
    """Returns how many of the manager's notes went."""
    notes = client.list_notes(prefix=_PREFIX, manager=manager_of(client))
    names = [note.name for note in notes if note.name not in kept]
    for batch in batches(names, len):
        client.remove_notes(batch)
    return len(names)


def namespaces(client: Client) -> dict[str, Namespace]:
    """Those that the service has labels for."""
    found: dict[str, Namespace] = {}
    with client.watch(initial_state=True, kinds=[KIND_NAMESPACE]) as watch:
        for message in watch:
            found |= {event.namespace.name: event.namespace for event in message.events}
            if message.cursor:
                break
    return found
