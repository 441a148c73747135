"""Bounds the calls in progress. Each kind has its own slots, so one cannot starve another."""

from schedsvc.model.errors import OverloadedError
from schedsvc.server.load_shedding import LoadShedder
from schedsvc.server.methods import Method
from schedsvc.server.settings import Settings

MAX_PUBLIC_CALLS = 1024


class Slots:
    """Counts the calls of one kind."""

    __slots__ = ("kind", "limit", "retry_after_ms", "used")

    def __init__(self, kind: str, limit: int, retry_after_ms: int) -> None:
        self.kind = kind
        self.limit = limit
        self.retry_after_ms = retry_after_ms
        self.used = 0

    def take(self) -> None:
        """Takes a slot, to be given back by lowering `used`."""
        if self.used >= self.limit:
            raise OverloadedError(
                f"the limit of {self.limit} {self.kind} at once is reached", self.retry_after_ms
            )
        self.used += 1


class Admission:
    """All the slots of a server."""

    def __init__(self, settings: Settings) -> None:
        self.shedder = LoadShedder()
        self.calls = Slots("calls", settings.max_calls, 100)
        self.reports = Slots("reports", settings.max_reports, 100)
        self.streams = Slots("streams", settings.max_streams, 500)
        self.watchers = Slots("watchers", settings.max_watchers, 1000)
        self.batch_streams = Slots("batch streams", settings.max_batch_streams, 1000)
        self.limited = (self.calls, self.reports, self.streams, self.watchers, self.batch_streams)
        self.health_checks = Slots("health checks", MAX_PUBLIC_CALLS, 100)
        self.public_streams = Slots("public streams", MAX_PUBLIC_CALLS, 1000)

    def slots_for(self, method: Method) -> Slots:
        """The slots of which a call of this method needs one."""
        if method.public:
            return self.public_streams if method.streams_replies else self.health_checks
        if method.carries_calls:
            return self.batch_streams
        if method.streams_requests:
            return self.streams
        if method.streams_replies:
            return self.watchers
        return self.reports if method.urgent else self.calls
