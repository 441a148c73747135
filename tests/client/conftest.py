"""`connect` makes either client, so that one test covers both."""

from collections.abc import AsyncIterator
from contextlib import ExitStack

import pytest

from schedsvc_client import AsyncClient, AsyncCycle, Client
from tests.client.scripted import ScriptedServer
from tests.support.loop import LoopThread


class Awaited:
    """An asyncio object, driven from a plain function."""

    def __init__(self, target, loop):
        self._target, self._loop = target, loop

    def __getattr__(self, name):
        value = getattr(self._target, name)
        if not callable(value):
            return value
        return lambda *args, **kwargs: self._wrap(self._loop.call(lambda: value(*args, **kwargs)))

    def _wrap(self, value):
        needs_loop = isinstance(value, AsyncIterator | AsyncCycle) or hasattr(value, "__aenter__")
        return Awaited(value, self._loop) if needs_loop else value

    def __enter__(self):
        return self.__aenter__()

    def __exit__(self, *failure):
        return self.__aexit__(*failure)

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self.__anext__()
        except StopAsyncIteration:
            raise StopIteration from None


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request):
    with ExitStack() as stack:
        if request.param == "blocking":
            yield lambda *args, **options: stack.enter_context(Client(*args, **options))
            return
        loop = LoopThread()
        stack.callback(loop.close)
        yield lambda *args, **options: stack.enter_context(
            Awaited(AsyncClient(*args, **options), loop)
        )


@pytest.fixture
def scripted():
    with ExitStack() as stack:
        yield lambda *script: stack.enter_context(ScriptedServer(script))
