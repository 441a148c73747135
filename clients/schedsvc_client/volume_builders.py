"""Short ways to write volumes and storage pools. Each returns the message, to change at will."""

from collections.abc import Iterable, Mapping
from typing import Any

from schedsvc.v1.common_pb2 import Requirement
from schedsvc.v1.task_pb2 import NodeTerm
from schedsvc.v1.volume_pb2 import StoragePool, StorageRequest, Volume
from schedsvc_client.calls import many
from schedsvc_client.quantity import Quantity, resource_amount


def volume(
    name: str,
    *,
    size: Quantity | None = None,
    storage_class: str = "",
    pool_selector: Mapping[str, str] | None = None,
    nodes: str | Iterable[str] = (),
    node_selector: Mapping[str, str] | None = None,
    access: str = "",
    **fields: Any,
) -> Volume:
    """A volume that exists, or with `size` one that is to be made. `fields` are those of `Volume`.

    `nodes` and `node_selector` say which nodes reach it. `access` is "one_node" or "one_task".
    """
    built = Volume(name=name, **fields)
    built.node_affinity.extend(_reach(nodes, node_selector))
    if access:
        built.access = Volume.Access.Value(f"ACCESS_{access.upper()}")
    if size is not None:
        size_bytes = resource_amount("size", size)
        built.request.CopyFrom(StorageRequest(storage_class=storage_class, size_bytes=size_bytes))
        if pool_selector:
            built.request.pool_selectors.add(labels=pool_selector)
    elif storage_class or pool_selector:
        raise ValueError("storage_class and pool_selector: they need a size")
    return built


def storage_pool(
    name: str,
    *,
    free: Quantity | None = None,
    max_volume: Quantity | None = None,
    nodes: str | Iterable[str] = (),
    node_selector: Mapping[str, str] | None = None,
    **fields: Any,
) -> StoragePool:
    """Storage that volumes can be made from. `fields` are those of `StoragePool`.

    `nodes` and `node_selector` say which nodes reach it.
    """
    built = StoragePool(name=name, **fields)
    built.node_affinity.extend(_reach(nodes, node_selector))
    if free is not None:
        built.free_bytes = resource_amount("free", free)
    if max_volume is not None:
        built.max_volume_bytes = resource_amount("max_volume", max_volume)
    return built


def _reach(nodes: str | Iterable[str], labels: Mapping[str, str] | None) -> list[NodeTerm]:
    requirements = [
        Requirement(key=key, operator=Requirement.OPERATOR_IN, values=[value])
        for key, value in (labels or {}).items()
    ]
    term = NodeTerm(names=many(nodes), labels=requirements)
    return [term] if term.names or term.labels else []
