"""Managers' notes."""

from schedsvc.codec import fields
from schedsvc.model import limits
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.model.note import Note
from schedsvc.v1 import cluster_service_pb2 as pb


def read_note(message: pb.Note) -> Note:
    name, value = fields.name(message.name, "name"), message.value
    if len(value) > limits.MAX_NOTE_BYTES:
        raise InvalidArgumentError("value", f"is longer than {limits.MAX_NOTE_BYTES} bytes")
    return Note(name, value)


def write_note(out: pb.Note, note: Note) -> None:
    out.name, out.value, out.manager = note.name, note.value, note.manager
