"""An event loop on which time passes only as a seed says, and waiting costs nothing."""

import asyncio
import selectors

from schedsvc.core.clock import Clock

_MAX_TURNS = 300_000


class _SkippingSelector(selectors.DefaultSelector):
    def __init__(self, loop):
        super().__init__()
        self._loop, self._turns = loop, 0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for another"
        self._loop.seconds += timeout
        self._turns += 1
        assert self._turns % _MAX_TURNS, "the story never ends"
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, random):
        self.seconds, self._random = 0.0, random
        super().__init__(_SkippingSelector(self))

    def time(self):
        return self.seconds

    def busy_time(self):
        """Stands in for the processor's timer: each step of work takes a while, now and then long,
        so that work is paused and planners leave the writer at any point."""
        self.seconds += self._random.choice((0, 0, 0, 0, 0.001, 0.001, 0.02))
        return self.seconds


class MachineClock(Clock):
    """Both clocks of one machine, from the loop's time."""

    def __init__(self, loop):
        self._loop, self.lead_ms = loop, 1_800_000_000_000

    def steady_ms(self):
        return int(self._loop.seconds * 1000)

    def wall_ms(self):
        return self.steady_ms() + self.lead_ms
