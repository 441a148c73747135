"""Errors that a caller is meant to see. Their text is safe to send; no other exception's is."""


class ServiceError(Exception):
    """A call failed and changed nothing."""


class InvalidArgumentError(ServiceError):
    """A field is wrong whatever the state."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}" if field else problem)
        self.field = field
        self.problem = problem

    def within(self, parent: str) -> "InvalidArgumentError":
        """The same error, with its field path seen from the enclosing message."""
        return InvalidArgumentError(
            f"{parent}.{self.field}" if self.field else parent, self.problem
        )


class NotFoundError(ServiceError):
    """The named record or cycle does not exist."""


class FailedPreconditionError(ServiceError):
    """The call does not suit the present state: a foreign epoch, an old generation."""


class PermissionDeniedError(ServiceError):
    """The record belongs to another manager, or the credential does not allow the call."""


class OutOfRangeError(ServiceError):
    """A cursor or revision is older than the history that is kept."""


class OverloadedError(ServiceError):
    """A limit on concurrent work is reached. The same call can succeed later."""

    def __init__(self, message: str, retry_after_ms: int = 100) -> None:
        super().__init__(message)
        self.retry_after_ms = retry_after_ms


class TooLargeError(ServiceError):
    """A commit or a reply would pass its limit in bytes. A smaller call can succeed."""

    def __init__(self, what: str, limit: int) -> None:
        super().__init__(
            f"{what} would take more than {limit >> 20} MiB, so nothing was changed: "
            "split the request, or ask for less"
        )


class UnavailableError(ServiceError):
    """This server is not serving. A write's outcome is unknown until it is retried."""

    def __init__(self, message: str, leader: str = "") -> None:
        super().__init__(message)
        self.leader = leader
