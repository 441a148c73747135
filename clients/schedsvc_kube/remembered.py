"""Keeps in the service the objects that only the translation reads, such as PriorityClasses.

The service knows nothing of Kubernetes, but it stores the labels of any namespace. Each object is
kept as JSON in the labels of a namespace that no cluster can have, "kube:KIND:NAME".
"""

import dataclasses
from collections.abc import Iterator

import msgspec

from schedsvc.v1.cluster_service_pb2 import KIND_NAMESPACE, Namespace
from schedsvc_client import Client
from schedsvc_kube import objects
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.manifests import Manifests
from schedsvc_kube.objects.base import Metadata

KINDS: tuple[type[objects.Object], ...] = (
    objects.PriorityClass,
    objects.PodGroup,
    objects.ResourceClaimTemplate,
    objects.RuntimeClass,
    objects.LimitRange,
)
_BY_PREFIX = {f"kube:{kind.__name__}": kind for kind in KINDS}
_CHUNK = 1000


@dataclasses.dataclass
class Remembered:
    manifests: Manifests = dataclasses.field(default_factory=Manifests)
    namespaces: set[str] = dataclasses.field(default_factory=set)


def as_namespaces(manifests: Manifests) -> Iterator[tuple[objects.Object, Namespace]]:
    for prefix, kind in _BY_PREFIX.items():
        for item in manifests.of(kind).values():
            metadata = Metadata(item.metadata.name, namespace=item.metadata.namespace)
            text = msgspec.json.encode(msgspec.structs.replace(item, metadata=metadata)).decode()
            starts = range(0, len(text), _CHUNK)
            labels = {f"json-{start:09}": text[start : start + _CHUNK] for start in starts}
            yield item, Namespace(name=f"{prefix}:{item.key}".replace("/", ":"), labels=labels)


def recall(client: Client) -> Remembered:
    found = Remembered()
    for namespace in _namespaces(client):
        found.namespaces.add(namespace.name)
        if kind := _BY_PREFIX.get(":".join(namespace.name.split(":")[:2])):
            text = "".join(namespace.labels[key] for key in sorted(namespace.labels))
            try:
                found.manifests.put(msgspec.json.decode(text, type=kind))
            except msgspec.DecodeError as error:
                raise ManifestError(f"the server's namespace {namespace.name}: {error}") from None
    return found


def _namespaces(client: Client) -> Iterator[Namespace]:
    with client.watch(initial_state=True, kinds=[KIND_NAMESPACE]) as watch:
        for message in watch:
            yield from (event.namespace for event in message.events)
            if message.cursor:
                return
