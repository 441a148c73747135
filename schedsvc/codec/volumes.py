"""Volumes, storage pools and bindings."""

from collections.abc import Iterable

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from schedsvc.codec import common, fields
from schedsvc.codec.shapes import node_term_message, read_node_term
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.model.limits import MAX_RULES
from schedsvc.model.volume import Access, StoragePool, StorageRequest, Volume, VolumeBinding
from schedsvc.v1 import allocation_pb2
from schedsvc.v1 import volume_pb2 as pb


def _read_request(message: pb.StorageRequest) -> StorageRequest:
    return StorageRequest(
        fields.optional_name(message.storage_class, "storage_class"),
        fields.byte_count(message.size_bytes, "size_bytes"),
        fields.each(message.pool_selectors, "pool_selectors", common.read_selector, MAX_RULES),
    )


def read_volume(message: pb.Volume) -> Volume:
    if message.handle and not message.driver:
        raise InvalidArgumentError("handle", "needs a driver")
    request = None
    if message.HasField("request"):
        request = fields.inside("request", _read_request, message.request)
    return Volume(
        fields.namespace(message.namespace),
        fields.name(message.name, "name"),
        fields.each(message.node_affinity, "node_affinity", read_node_term, MAX_RULES),
        fields.member(Access, message.access, "access"),
        fields.optional_name(message.driver, "driver"),
        fields.text(message.handle, "handle"),
        request,
        fields.optional_name(message.unavailable_reason, "unavailable_reason"),
    )


def write_volume(out: pb.Volume, volume: Volume) -> None:
    out.namespace = volume.namespace
    out.name = volume.name
    out.node_affinity.extend(map(node_term_message, volume.node_affinity))
    out.access = pb.Volume.Access.ValueType(volume.access)
    out.driver = volume.driver
    out.handle = volume.handle
    out.unavailable_reason = volume.unavailable_reason
    if (request := volume.request) is not None:
        out.request.SetInParent()
        out.request.storage_class = request.storage_class
        out.request.size_bytes = request.size_bytes
        for selector in request.pool_selectors:
            out.request.pool_selectors.add(requirements=common.requirement_messages(selector))


def read_storage_pool(message: pb.StoragePool) -> StoragePool:
    free = largest = None
    if message.HasField("free_bytes"):
        free = fields.number(message.free_bytes, "free_bytes", 0, fields.INT64_MAX, "bytes")
    if message.HasField("max_volume_bytes"):
        largest = fields.number(
            message.max_volume_bytes, "max_volume_bytes", 0, fields.INT64_MAX, "bytes"
        )
    return StoragePool(
        fields.name(message.name, "name"),
        fields.optional_name(message.storage_class, "storage_class"),
        fields.labels(message.labels),
        fields.each(message.node_affinity, "node_affinity", read_node_term, MAX_RULES),
        free,
        largest,
        message.indivisible,
    )


def write_storage_pool(out: pb.StoragePool, pool: StoragePool) -> None:
    out.name = pool.name
    out.storage_class = pool.storage_class
    out.labels.update(pool.labels)
    out.node_affinity.extend(map(node_term_message, pool.node_affinity))
    out.indivisible = pool.indivisible
    if pool.free_bytes is not None:
        out.free_bytes = pool.free_bytes
    if pool.max_volume_bytes is not None:
        out.max_volume_bytes = pool.max_volume_bytes


def write_bindings(
    out: "RepeatedCompositeFieldContainer[allocation_pb2.VolumeBinding]",
    bindings: Iterable[VolumeBinding],
) -> None:
    for binding in bindings:
        out.add(volume=binding.volume, storage_pool=binding.pool)
