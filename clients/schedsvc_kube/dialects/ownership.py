"""Finds the controllers above an object."""

from collections.abc import Callable
from typing import Any

from schedsvc_kube import objects
from schedsvc_kube.dialects.base import Operated
from schedsvc_kube.dialects.registry import KINDS
from schedsvc_kube.objects import Object
from schedsvc_kube.objects.base import Owner

_MAX_OWNERS = 4
_BUILT_IN: dict[str, type[Object]] = {
    "Job": objects.Job,
    "Deployment": objects.Deployment,
    "ReplicaSet": objects.ReplicaSet,
    "StatefulSet": objects.StatefulSet,
}
_OPERATED = {
    (kind.api_version.partition("/")[0], kind.name): kind.struct
    for kind in KINDS
    if issubclass(kind.struct, Operated)
}

_Get = Callable[[type[Any], str], Object | None]


def owners_of(item: Object, get: _Get) -> list[Object]:
    """Its controller, that one's controller and so on, as far as `get` finds them."""
    found: list[Object] = []
    while item.owner and len(found) < _MAX_OWNERS:
        owner = _find(item.owner, item.metadata.namespace, get)
        if owner is None:
            break
        found.append(item := owner)
    return found


def _find(owner: Owner, namespace: str, get: _Get) -> Object | None:
    key = f"{namespace}/{owner.name}"
    if operated := _OPERATED.get((owner.api_version.partition("/")[0], owner.kind)):
        return get(operated, key)
    if owner.kind not in _BUILT_IN:
        return None
    found = get(_BUILT_IN[owner.kind], key) or get(objects.Controller, f"{owner.kind} {key}")
    if found is None and owner.kind == "ReplicaSet" and not owner.uid:
        return get(objects.Controller, f"Deployment {key}")  # One from a file has no ReplicaSet.
    return found
