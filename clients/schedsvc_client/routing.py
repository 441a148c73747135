"""Which server to try, whether to try again, and when. Shared by both clients."""

import random
import time
from collections.abc import Sequence
from types import TracebackType
from typing import Any

import grpc
from tenacity import RetryCallState

from schedsvc_client.channels import MAX_DEADLINE_SECONDS, is_address
from schedsvc_client.errors import SchedsvcError, UnavailableError, from_rpc_error

# A server that stops cancels the calls that it still has.
_SERVER_LOST = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
}
_CAUSES = {
    "Connection refused": "connection refused",
    "No such file": "no such socket",
    "CERTIFICATE_VERIFY_FAILED": "its certificate has expired or is not from a trusted authority",
    "Hostname Verification": "its certificate is for another name than the one in the address",
    "WRONG_VERSION_NUMBER": "it does not speak TLS",
    "Socket closed": "it closed the connection, perhaps for want of TLS or a client certificate",
}
_FIRST_BACKOFF_SECONDS = 0.02
_MAX_BACKOFF_SECONDS = 1.0


def is_transient(error: BaseException) -> bool:
    """Whether the same request could succeed later, or elsewhere."""
    return isinstance(error, SchedsvcError) and (
        error.code in _SERVER_LOST or error.retry_after is not None
    )


class Router:
    """Remembers which server leads."""

    def __init__(self, addresses: Sequence[str], *, follow_unlisted: bool) -> None:
        self.addresses = addresses
        self.current = addresses[0]
        self.has_answered = False
        self._follow_unlisted = follow_unlisted
        self._turn = 0

    def move_on(self, failed: str, leader: str) -> None:
        """Goes to the leader that was named, or else to the next listed address."""
        if failed != self.current:
            return  # a concurrent call has moved on already
        if leader != failed and self.may_follow(leader):
            self.current = leader
            return
        # The turn is kept apart from `current`, so that a standby that names a dead leader
        # cannot keep the client from the rest of the list.
        for _ in self.addresses:
            self._turn = (self._turn + 1) % len(self.addresses)
            if self.addresses[self._turn] != failed:
                break
        self.current = self.addresses[self._turn]

    def may_follow(self, leader: str) -> bool:
        return leader in self.addresses or (self._follow_unlisted and is_address(leader))


class Attempts:
    """The attempts of one call. Each runs in a `with` block, which makes its error a typed one."""

    def __init__(
        self, router: Router, timeout: float, attempt_timeout: float, connect_timeout: float
    ) -> None:
        self._router = router
        self._started = time.monotonic()
        self._timeout = timeout
        self._attempt_timeout = attempt_timeout
        self._connect_timeout = connect_timeout
        self._failure: SchedsvcError | None = None
        self._unjudged: SchedsvcError | None = None
        self.address = router.current

    def __enter__(self) -> float:
        """Picks `address`, and returns the seconds that this attempt may take."""
        if (error := self._unjudged) is not None:
            self._unjudged = None
            raise error
        self.address = self._router.current
        return min(self._attempt_timeout, self._timeout - self._elapsed(), MAX_DEADLINE_SECONDS)

    def __exit__(
        self, _: object, failure: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if failure is None:
            self._router.has_answered = True
        elif isinstance(failure, grpc.RpcError):
            self._failure = self._note(from_rpc_error(failure))
            raise self._failure from None

    def policy(self) -> dict[str, Any]:
        """The arguments of tenacity's `Retrying` and `AsyncRetrying`.

        Tenacity costs a good part of a whole call, so the first attempt may be made without it.
        Its failure is then raised again, as tenacity's first.
        """
        self._unjudged = self._failure
        return {"retry": _should_retry, "wait": self._wait, "stop": self._stop, "reraise": True}

    def _note(self, error: SchedsvcError) -> SchedsvcError:
        if error.code not in _SERVER_LOST or error.reason:
            self._router.has_answered = True
        if error.code in _SERVER_LOST:
            self._router.move_on(self.address, error.leader)
            error.args = (self._explain(error),)
        return error

    def _explain(self, error: SchedsvcError) -> str:
        if is_address(error.leader) and not self._router.may_follow(error.leader):
            return (
                f"{self.address} is a standby, and the token is not sent in the clear to its "
                f"leader {error.leader}: list that address too, or use TLS"
            )
        if isinstance(error, UnavailableError) and not self._router.has_answered:
            addresses = ", ".join(self._router.addresses)
            return f"no server answers at {addresses}: {plain_cause(str(error))}"
        return f"{self.address}: {error}"

    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    def _wait(self, state: RetryCallState) -> float:
        rounds = min((state.attempt_number - 1) // len(self._router.addresses), 10)
        backoff = min(_FIRST_BACKOFF_SECONDS * (1 << rounds), _MAX_BACKOFF_SECONDS)
        error = state.outcome.exception() if state.outcome else None
        asked = error.retry_after if isinstance(error, SchedsvcError) else None
        return (asked or 0.0) + backoff * random.uniform(0.5, 1.0)

    def _stop(self, state: RetryCallState) -> bool:
        nobody_there = not self._router.has_answered and state.attempt_number >= len(
            self._router.addresses
        )
        limit = min(self._timeout, self._connect_timeout) if nobody_there else self._timeout
        # An attempt with no time to run would replace the real cause with "deadline exceeded".
        return self._elapsed() + state.upcoming_sleep + _FIRST_BACKOFF_SECONDS * 5 >= limit


def plain_cause(details: str) -> str:
    """What gRPC says of a failed connection, in short where it is a common case."""
    known = (plain for sign, plain in _CAUSES.items() if sign in details)
    return next(known, details.rpartition("last error: ")[2])


def _should_retry(state: RetryCallState) -> bool:
    error = state.outcome.exception() if state.outcome else None
    return error is not None and is_transient(error)
