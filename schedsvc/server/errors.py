"""Errors that arise in the server itself, beside those of `schedsvc.model.errors`."""

from schedsvc.model.errors import ServiceError


class StartupError(ServiceError):
    """The server cannot start, or cannot go on. The text says why, and holds no secret."""


class UnauthenticatedError(ServiceError):
    """The call carries no credential that the server knows."""


class ExpiredError(ServiceError):
    """The call's deadline passed before its turn came."""
