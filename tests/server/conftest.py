import io
import json
import logging
from contextlib import ExitStack

import pytest
import structlog

from schedsvc.server.logs import configure_logs
from tests.server.scripted import ScriptedServer


@pytest.fixture
def scripted():
    """Starts the transport, with these settings, in front of scripted servicers."""
    with ExitStack() as stack:

        def start(**settings):
            server = ScriptedServer(**{"listen": "127.0.0.1:0", **settings})
            stack.callback(server.close)
            return server

        yield start


class Log(io.StringIO):
    def lines(self, event):
        lines = map(json.loads, self.getvalue().splitlines())
        return [line for line in lines if line["event"] == event]


@pytest.fixture
def log():
    """The server's log, as JSON."""
    before, root = structlog.get_config().copy(), logging.getLogger()
    handlers, level = root.handlers[:], root.level
    stream = Log()
    configure_logs("debug", stream=stream)
    yield stream
    structlog.configure(**before)
    logging.captureWarnings(False)
    root.handlers[:] = handlers
    root.setLevel(level)
