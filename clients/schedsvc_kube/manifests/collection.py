"""The objects of one or more files, by kind and key."""

import collections
import contextlib
import difflib
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from schedsvc_kube import objects
from schedsvc_kube.dialects import native
from schedsvc_kube.dialects.registry import KINDS
from schedsvc_kube.errors import ManifestError, shown, within
from schedsvc_kube.manifests.conform import conform
from schedsvc_kube.manifests.documents import MAX_DEPTH, read_documents
from schedsvc_kube.objects import Object, storage
from schedsvc_kube.objects.older import V1BETA1, from_v1beta1
from schedsvc_kube.objects.resource import RESOURCE_VERSIONS

T = TypeVar("T", bound=Object)

_STORAGE_VERSIONS = ("storage.k8s.io/v1",)
_KINDS: dict[str, tuple[type[Object], tuple[str, ...]]] = {
    "Node": (objects.Node, ("v1",)),
    "Pod": (objects.Pod, ("v1",)),
    "Namespace": (objects.Namespace, ("v1",)),
    "LimitRange": (objects.LimitRange, ("v1",)),
    "PriorityClass": (objects.PriorityClass, ("scheduling.k8s.io/v1",)),
    "RuntimeClass": (objects.RuntimeClass, ("node.k8s.io/v1",)),
    "PodDisruptionBudget": (objects.PodDisruptionBudget, ("policy/v1",)),
    "DeviceClass": (objects.DeviceClass, RESOURCE_VERSIONS),
    "ResourceSlice": (objects.ResourceSlice, RESOURCE_VERSIONS),
    "ResourceClaim": (objects.ResourceClaim, RESOURCE_VERSIONS),
    "ResourceClaimTemplate": (objects.ResourceClaimTemplate, RESOURCE_VERSIONS),
    "PersistentVolume": (storage.PersistentVolume, ("v1",)),
    "PersistentVolumeClaim": (storage.PersistentVolumeClaim, ("v1",)),
    "StorageClass": (storage.StorageClass, _STORAGE_VERSIONS),
    "CSIDriver": (storage.CSIDriver, _STORAGE_VERSIONS),
    "CSINode": (storage.CSINode, _STORAGE_VERSIONS),
    "CSIStorageCapacity": (storage.CSIStorageCapacity, _STORAGE_VERSIONS),
    "VolumeAttachment": (storage.VolumeAttachment, _STORAGE_VERSIONS),
    "Deployment": (objects.Controller, ("apps/v1",)),
    "ReplicaSet": (objects.Controller, ("apps/v1",)),
    "StatefulSet": (objects.Controller, ("apps/v1",)),
    "Job": (objects.Controller, ("batch/v1",)),
}
_DIALECT_STRUCTS = {kind.struct for kind in KINDS}
_SUFFIXES = (".yaml", ".yml", ".json")
_NAME = re.compile(r"[^\s/\x00-\x1f\x7f]{1,253}")


class Manifests:
    """Objects in the order read. `notes` says what was passed over."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self._objects: dict[type[Object], dict[str, Any]] = collections.defaultdict(dict)
        self._sources: dict[str, str] = {}
        self._unknown_fields: dict[str, list[str]] = {}
        self._skipped: collections.Counter[str] = collections.Counter()

    def of(self, kind: type[T]) -> dict[str, T]:
        return self._objects[kind]

    def unknown_fields(self, item: Object) -> list[str]:
        return self._unknown_fields.get(item.title, [])

    def about(self, item: Object) -> contextlib.AbstractContextManager[None]:
        """Names the object and its file in the errors raised inside."""
        return within(self.origin(item))

    def origin(self, item: Object) -> str:
        source = self._sources.get(item.title)
        return f"{source}: {item.title}" if source else item.title

    def derive(self, item: Object, parent: Object) -> None:
        """Notes that an object was made from another, which is then to blame for its faults."""
        self._sources[item.title] = self.origin(parent)
        self._unknown_fields[item.title] = self.unknown_fields(parent)

    def put(self, item: Object) -> None:
        self._objects[type(item)][item.key] = item

    def overlaid(self, other: "Manifests") -> "Manifests":
        """These objects and the other's, which win."""
        both = Manifests()
        for part in (self, other):
            for kind, items in part._objects.items():
                both._objects[kind].update(items)
            both._sources.update(part._sources)
            both._unknown_fields.update(part._unknown_fields)
        return both

    def add_documents(self, documents: Iterable[Any], source: str) -> None:
        with within(source):
            for number, document in enumerate(documents, 1):
                for place, item in _flatten(document, f"document {number}", 0):
                    self._add(item, place, source)
        if self._skipped:
            counts = ", ".join(f"{count} {kind}" for kind, count in sorted(self._skipped.items()))
            self.notes.append(f"{source}: passed over kinds that are not read: {counts}")
            self._skipped.clear()

    def _add(self, document: dict[str, Any], place: str, source: str) -> None:
        with within(_title(document, place)):
            kind = _type_of(document)
            if kind is None:
                self._skipped[f"{document['kind']} ({document.get('apiVersion')})"[:100]] += 1
                return
            if document.get("apiVersion") == V1BETA1:
                document = from_v1beta1(document)
            item, unknown = conform(document, kind)
            if unknown and kind is native.Queue:  # Ours has no fields that we do not know of.
                raise ManifestError(f"{shown(unknown[0])} is not a field")
            self._name(item)
            if self._objects[kind].setdefault(item.key, item) != item:
                raise ManifestError(f"differs from its namesake in {self._sources[item.title]}")
        self._sources[item.title] = source
        if unknown:
            self._unknown_fields[item.title] = unknown
            fields = ", ".join(path[:100] for path in unknown[:5])
            what = "not honoured" if kind in _DIALECT_STRUCTS else "not in Kubernetes 1.37"
            self.notes.append(f"{source}: {item.title}: {what}: {fields}")

    def _name(self, item: Object) -> None:
        metadata = item.metadata
        metadata.namespace = metadata.namespace or "default"
        if not metadata.name and metadata.generate_name:
            metadata.name = f"{metadata.generate_name}{len(self._objects[type(item)])}"
        if not metadata.name:
            raise ManifestError("metadata.name: is required")
        for field, name in (("name", metadata.name), ("namespace", metadata.namespace)):
            if not _NAME.fullmatch(name):
                raise ManifestError(f"metadata.{field}: {shown(name)} is not a valid name")


def read_manifests(paths: Iterable[str]) -> Manifests:
    """Reads files, the manifests directly inside folders, and "-" for standard input."""
    manifests = Manifests()
    for path in _files(paths):
        source = "standard input" if path == "-" else path
        with within(source):
            documents = read_documents(path)
            if all(document is None for document in documents):
                raise ManifestError("it is empty")
        manifests.add_documents(documents, source)
    return manifests


def _files(paths: Iterable[str]) -> Iterator[str]:
    for path in paths:
        if path == "-" or not Path(path).is_dir():
            yield path
            continue
        inside = sorted(each for each in Path(path).iterdir() if each.suffix.lower() in _SUFFIXES)
        if not inside:
            raise ManifestError(f"{path}: the folder has no .yaml, .yml or .json file")
        yield from map(str, inside)


def _flatten(document: Any, place: str, depth: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a document, each with where it stands."""
    if document is None:
        return
    if depth > MAX_DEPTH:
        raise ManifestError(f"nested deeper than the limit of {MAX_DEPTH} levels")
    if isinstance(document, list):
        for number, item in enumerate(document, 1):
            yield from _flatten(item, f"{place}, item {number}" if depth < 2 else place, depth + 1)
    elif not isinstance(document, dict):
        raise ManifestError(f"{place}: expected a Kubernetes object, not {shown(document)}")
    elif str(document.get("kind")).endswith("List") and "spec" not in document:
        yield from _flatten(_items(document, place), place, depth + 1)
    else:
        yield place, document


def _items(document: dict[str, Any], place: str) -> list[Any]:
    items = document.get("items", "nothing") or []
    if not isinstance(items, list):
        raise ManifestError(f"{place}: items: expected a list, not {shown(items)}")
    if document["kind"] == "List":
        return items
    # The items of a PodList, as the API server sends it, do not repeat their kind.
    implied = {"kind": document["kind"][:-4], "apiVersion": document.get("apiVersion")}
    return [implied | item if isinstance(item, dict) else item for item in items]


def _title(document: dict[str, Any], place: str) -> str:
    kind, metadata = document.get("kind"), document.get("metadata")
    name = metadata.get("name") if isinstance(metadata, dict) else None
    if isinstance(kind, str) and isinstance(name, str) and name:
        return f"{kind[:60]} {name[:253]}"
    return place


def _type_of(document: dict[str, Any]) -> type[Object] | None:
    """None for a kind that has nothing to do with scheduling."""
    kind, version = document.get("kind"), document.get("apiVersion")
    if kind is None:
        keys = ", ".join(map(shown, list(document)[:6])) or "none"
        raise ManifestError(f"kind: is required (the keys here are: {keys})")
    if not isinstance(kind, str) or not isinstance(version, str | None):
        raise ManifestError("kind and apiVersion: expected text")
    for each in KINDS:
        if each.name == kind and (version == each.api_version or not (version or kind in _KINDS)):
            return each.struct
    if kind not in _KINDS:
        _refuse_misspelt_kind(kind, version)
        return None
    struct, versions = _KINDS[kind]
    if version is None or version in versions:
        return struct
    if "." in _group(version) and _group(version) != _group(versions[0]):
        return None  # Another project's kind of the same name.
    raise ManifestError(f"apiVersion: expected {versions[0]}, not {shown(version)}")


def _refuse_misspelt_kind(kind: str, version: str | None) -> None:
    ours = {name.lower(): name for name, (_, known) in _KINDS.items() if version in (None, *known)}
    ours |= {each.name.lower(): each.name for each in KINDS if version == each.api_version}
    plain = unicodedata.normalize("NFKC", kind[:1000]).strip().lower()
    for near in difflib.get_close_matches(plain, [*ours, "list"], n=1, cutoff=0.85):
        meant = ours.get(near, "List")
        raise ManifestError(f"kind: {shown(kind)} is not a kind; did you mean {meant}?")


def _group(version: str) -> str:
    return version.rpartition("/")[0]
