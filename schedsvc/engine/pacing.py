"""Runs long work without holding up the event loop."""

import asyncio
import time
from typing import TypeVar

from schedsvc.model.base import Steps

T = TypeVar("T")

SLICE_SECONDS = 0.001
"""A call needs several turns of the loop, and waits this long at each while long work runs."""


perf_counter = time.perf_counter
"""Decides only where work is paused, never what is decided. A simulation puts its own here."""


async def drive(steps: Steps[T]) -> T:
    pause_at = perf_counter() + SLICE_SECONDS
    try:
        while True:
            next(steps)
            if perf_counter() > pause_at:
                await asyncio.sleep(0)
                pause_at = perf_counter() + SLICE_SECONDS
    except StopIteration as end:
        result: T = end.value
        return result
