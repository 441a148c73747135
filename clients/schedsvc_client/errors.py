"""A failed call, as an exception class for each gRPC status code."""

from typing import Any, ClassVar

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2

_DETAILS_KEY = "grpc-status-details-bin"


class SchedsvcError(Exception):
    """A call failed. "Does not fit" is an answer, and never raises."""

    code: grpc.StatusCode = grpc.StatusCode.UNKNOWN
    _by_code: ClassVar[dict[grpc.StatusCode, type["SchedsvcError"]]] = {}

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.field = ""
        """The path of the request's field that is at fault, if the server named one."""
        self.reason = ""
        """A stable cause, such as "NOT_LEADER", if the server gave one."""
        self.leader = ""
        """The address that a standby pointed to."""
        self.retry_after: float | None = None
        """The seconds that an overloaded server asked the caller to wait."""

    def __init_subclass__(cls) -> None:
        cls._by_code.setdefault(cls.code, cls)


class InvalidArgumentError(SchedsvcError):
    """The request is wrong whatever the state. `field` says where."""

    code = grpc.StatusCode.INVALID_ARGUMENT


class NotFoundError(SchedsvcError):
    """The record or cycle does not exist."""

    code = grpc.StatusCode.NOT_FOUND


class FailedPreconditionError(SchedsvcError):
    """The call does not suit the present state: a foreign epoch, an old generation."""

    code = grpc.StatusCode.FAILED_PRECONDITION


class PermissionDeniedError(SchedsvcError):
    """The record is another manager's, or the credential does not allow the call."""

    code = grpc.StatusCode.PERMISSION_DENIED


class UnauthenticatedError(SchedsvcError):
    """The credential is missing or unknown."""

    code = grpc.StatusCode.UNAUTHENTICATED


class OutOfRangeError(SchedsvcError):
    """The cursor or revision is older than the history that is kept. Sync again."""

    code = grpc.StatusCode.OUT_OF_RANGE


class ResourceExhaustedError(SchedsvcError):
    """The server stayed overloaded, or the message is too large."""

    code = grpc.StatusCode.RESOURCE_EXHAUSTED


class UnavailableError(SchedsvcError):
    """No server served the call in time. A write may have been committed all the same."""

    code = grpc.StatusCode.UNAVAILABLE


class DeadlineExceededError(SchedsvcError):
    """No reply came in time. A write may have been committed all the same."""

    code = grpc.StatusCode.DEADLINE_EXCEEDED


def from_rpc_error(failure: grpc.RpcError) -> SchedsvcError:
    """The typed form of a gRPC error, with what its `google.rpc` details say."""
    code = failure.code()
    error = SchedsvcError._by_code.get(code, SchedsvcError)(failure.details() or code.name)
    error.code = code
    trailers: Any = failure.trailing_metadata() or ()
    for key, value in trailers:
        if key == _DETAILS_KEY:
            try:
                _read_details(status_pb2.Status.FromString(value), error)
            except DecodeError:
                break  # the code and the message still stand
    return error


def _read_details(status: status_pb2.Status, error: SchedsvcError) -> None:
    bad_request = error_details_pb2.BadRequest()
    retry = error_details_pb2.RetryInfo()
    info = error_details_pb2.ErrorInfo()
    for detail in status.details:
        if detail.Unpack(bad_request) and bad_request.field_violations:
            error.field = bad_request.field_violations[0].field
        elif detail.Unpack(retry):
            error.retry_after = max(0.0, retry.retry_delay.ToNanoseconds() / 1e9)
        elif detail.Unpack(info):
            error.reason = info.reason
            if info.reason == "NOT_LEADER":
                error.leader = info.metadata.get("leader", "")
