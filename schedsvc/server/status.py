"""How an error looks on the wire: a status code, a message and `google.rpc` details."""

from typing import NamedTuple

from google.protobuf.message import Message
from google.rpc import error_details_pb2 as details
from google.rpc import status_pb2
from grpc import StatusCode

from schedsvc.model import errors
from schedsvc.server.errors import ExpiredError, UnauthenticatedError

# Clients drop a status whose trailers pass 8 KiB. The text is sent three times, once
# percent-encoded and twice in base64, and the field path once more.
_MAX_TEXT_BYTES = 900
_MAX_FIELD_BYTES = 400

_CODES: dict[type, StatusCode] = {
    errors.InvalidArgumentError: StatusCode.INVALID_ARGUMENT,
    errors.NotFoundError: StatusCode.NOT_FOUND,
    errors.FailedPreconditionError: StatusCode.FAILED_PRECONDITION,
    errors.PermissionDeniedError: StatusCode.PERMISSION_DENIED,
    errors.OutOfRangeError: StatusCode.OUT_OF_RANGE,
    errors.OverloadedError: StatusCode.RESOURCE_EXHAUSTED,
    errors.TooLargeError: StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: StatusCode.UNAVAILABLE,
    UnauthenticatedError: StatusCode.UNAUTHENTICATED,
    ExpiredError: StatusCode.DEADLINE_EXCEEDED,
}


class Status(NamedTuple):
    """The end of a call that failed."""

    code: StatusCode
    message: str
    trailers: tuple[tuple[str, bytes], ...] = ()


def status_of(error: Exception) -> Status | None:
    """The status for an error that callers are meant to see, and None for any other."""
    code = next((_CODES[kind] for kind in type(error).__mro__ if kind in _CODES), None)
    if code is None:
        return None
    message = _clip(str(error), _MAX_TEXT_BYTES)
    detail = _detail(error)
    if detail is None:
        return Status(code, message)
    status = status_pb2.Status(code=code.value[0], message=message)
    status.details.add().Pack(detail)
    return Status(code, message, (("grpc-status-details-bin", status.SerializeToString()),))


def _detail(error: Exception) -> Message | None:
    detail: Message | None = None
    if isinstance(error, errors.InvalidArgumentError):
        violation = details.BadRequest.FieldViolation(
            field=_clip(error.field, _MAX_FIELD_BYTES),
            description=_clip(error.problem, _MAX_TEXT_BYTES),
        )
        detail = details.BadRequest(field_violations=[violation])
    elif isinstance(error, errors.OverloadedError):
        detail = retry = details.RetryInfo()
        retry.retry_delay.FromMilliseconds(error.retry_after_ms)
    elif isinstance(error, errors.UnavailableError) and error.leader:
        leader = _clip(error.leader, _MAX_FIELD_BYTES)
        detail = details.ErrorInfo(
            reason="NOT_LEADER", domain="schedsvc", metadata={"leader": leader}
        )
    elif isinstance(error, errors.UnavailableError):
        # By this a client tells a server that is worth waiting for from a wrong address.
        detail = details.ErrorInfo(reason="NOT_SERVING", domain="schedsvc")
    return detail


def _clip(text: str, max_bytes: int) -> str:
    """Cuts out the middle: an error begins with the field and ends with what is wrong."""
    data = text.encode(errors="replace")
    if len(data) > max_bytes:
        half = (max_bytes - 3) // 2
        data = data[:half] + b"..." + data[-half:]
    return data.decode(errors="ignore")
