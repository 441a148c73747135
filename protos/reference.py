"""Writes the API reference from the protos and their comments: `reference.py OUTPUT.md`."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from google.protobuf import descriptor_pb2 as pb

PROTOS = Path(__file__).parent
PACKAGE = ".schedsvc.v1."
# Readers need this one first. The others follow by name.
FIRST_FILE = "schedsvc/v1/scheduler_service.proto"
INTRODUCTION = """\
# API reference

<!-- Generated from protos/ by `make docs`. Change the protos, not this page. -->

The package is `schedsvc.v1`. The server also has the standard health and reflection services.
[grpcurl.md](grpcurl.md) shows calls, and [settings.md](settings.md#limits) the limits.

## Errors

"Does not fit" is an answer, never an error. A call that fails has changed nothing, except that a
write which ends in `UNAVAILABLE`, `DEADLINE_EXCEEDED`, `CANCELLED` or `INTERNAL` may have been
committed: retry it with the same `request_id`.

| Code | Meaning | `google.rpc` detail |
|---|---|---|
| `INVALID_ARGUMENT` | A field is wrong or unknown | `BadRequest`, with the field's path |
| `NOT_FOUND` | No such record or cycle | |
| `FAILED_PRECONDITION` | It does not suit the state: a foreign epoch, an old generation | |
| `OUT_OF_RANGE` | A cursor or revision is older than the history that is kept | |
| `UNAUTHENTICATED` | The credential is missing or unknown | |
| `PERMISSION_DENIED` | The record is another manager's, or the credential is too weak | |
| `RESOURCE_EXHAUSTED` | The server is overloaded, or the message is too large | `RetryInfo`, \
if it is overloaded |
| `UNAVAILABLE` | It is stopping, a standby, or without its store | `ErrorInfo`: reason \
`NOT_LEADER` and `metadata["leader"]` if it knows a leader, else `NOT_SERVING` |
| `INTERNAL` | A fault in the service. The message has the trace id to look for in the log | |
"""

Location = tuple[int, ...]


class File:
    """Renders one proto file. A location is a path of field numbers in its descriptor."""

    def __init__(self, proto: pb.FileDescriptorProto) -> None:
        self.proto = proto
        self._comments = {
            tuple(location.path): " ".join(location.leading_comments.split())
            for location in proto.source_code_info.location
            if location.leading_comments
        }

    def comment(self, location: Location) -> str:
        """As Markdown that is safe in a table's cell."""
        parts = self._comments.get(location, "").replace("|", r"\|").split("`")
        parts[::2] = [re.sub(r"([*<\[])", r"\\\1", part) for part in parts[::2]]
        return "`".join(parts)

    def services(self) -> Iterator[str]:
        for index, service in enumerate(self.proto.service):
            location = (self.proto.SERVICE_FIELD_NUMBER, index)
            yield from (f"## {service.name}", "", self.comment(location), "")
            yield from ("| RPC | Request | Reply | What it does |", "|---|---|---|---|")
            for number, rpc in enumerate(service.method):
                request = "stream " * rpc.client_streaming + link(rpc.input_type)
                reply = "stream " * rpc.server_streaming + link(rpc.output_type)
                comment = self.comment((*location, service.METHOD_FIELD_NUMBER, number))
                yield f"| `{rpc.name}` | {request} | {reply} | {comment} |"
            yield ""

    def types(self) -> Iterator[str]:
        yield from (f"## Types of {Path(self.proto.name).name}", "")
        for index, message in enumerate(self.proto.message_type):
            yield from self._message(message, "", (self.proto.MESSAGE_TYPE_FIELD_NUMBER, index))
        for index, enum in enumerate(self.proto.enum_type):
            yield from self._enum(enum, "", (self.proto.ENUM_TYPE_FIELD_NUMBER, index))

    def _message(self, message: pb.DescriptorProto, outer: str, at: Location) -> Iterator[str]:
        name = outer + message.name
        yield from (f"### {name}", "", self.comment(at), "")
        if message.field:
            yield from ("| Field | Type | Meaning |", "|---|---|---|")
            for index, field in enumerate(message.field):
                comment = self.comment((*at, message.FIELD_FIELD_NUMBER, index))
                yield f"| `{field.name}` | {field_type(message, field)} | {comment} |"
            yield ""
        for index, oneof in enumerate(message.oneof_decl):
            if comment := self.comment((*at, message.ONEOF_DECL_FIELD_NUMBER, index)):
                yield from (f"Oneof `{oneof.name}`: {comment}", "")
        for index, nested in enumerate(message.nested_type):
            if not nested.options.map_entry:
                location = (*at, message.NESTED_TYPE_FIELD_NUMBER, index)
                yield from self._message(nested, f"{name}.", location)
        for index, enum in enumerate(message.enum_type):
            yield from self._enum(enum, f"{name}.", (*at, message.ENUM_TYPE_FIELD_NUMBER, index))

    def _enum(self, enum: pb.EnumDescriptorProto, outer: str, at: Location) -> Iterator[str]:
        yield from (f"### {outer}{enum.name}", "", self.comment(at), "")
        yield from ("| Value | Meaning |", "|---|---|")
        for index, value in enumerate(enum.value):
            yield f"| `{value.name}` | {self.comment((*at, enum.VALUE_FIELD_NUMBER, index))} |"
        yield ""


def link(type_name: str) -> str:
    name = type_name.removeprefix(PACKAGE)
    return f"[{name}](#{name.replace('.', '').lower()})"


def value_type(field: pb.FieldDescriptorProto) -> str:
    if field.type_name:
        return link(field.type_name)
    return field.Type.Name(field.type).removeprefix("TYPE_").lower()


def field_type(message: pb.DescriptorProto, field: pb.FieldDescriptorProto) -> str:
    for nested in message.nested_type:
        if nested.options.map_entry and field.type_name.endswith(f".{nested.name}"):
            return "map of {} to {}".format(*map(value_type, nested.field))
    if field.label == field.LABEL_REPEATED:
        return f"repeated {value_type(field)}"
    if field.proto3_optional:
        return f"optional {value_type(field)}"
    if field.HasField("oneof_index"):
        return f"{value_type(field)}, in oneof `{message.oneof_decl[field.oneof_index].name}`"
    return value_type(field)


def compile_protos() -> list[File]:
    names = [path.relative_to(PROTOS).as_posix() for path in PROTOS.rglob("*.proto")]
    with tempfile.NamedTemporaryFile() as output:
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--include_source_info"]
        subprocess.run([*protoc, f"-o{output.name}", *names], cwd=PROTOS, check=True)
        protos = pb.FileDescriptorSet.FromString(output.read()).file
    return [File(proto) for proto in sorted(protos, key=lambda p: (p.name != FIRST_FILE, p.name))]


def main(output: str) -> None:
    files = compile_protos()
    lines = [INTRODUCTION]
    lines += [line for file in files for line in file.services()]
    lines += [line for file in files for line in file.types()]
    Path(output).write_text("\n".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
