"""A real server in the test's own process."""

import dataclasses

from schedsvc.model.base import finish
from schedsvc.server.server import Server
from schedsvc.server.settings import Settings, load_settings
from schedsvc.state.audit import audit
from schedsvc_client import AsyncClient, Client
from tests.support.loop import LoopThread, wait_until


class RunningServer:
    """Takes any setting by name. Other names are fields of the engine's or servicers' options."""

    def __init__(self, **options):
        self.faults = []
        """Of background work. Any that a test has not taken away fails it."""
        self._options = {"on_fault": lambda _, error: self.faults.append(error)} | options
        self._loop = LoopThread()
        self._server = None
        self._clients = []
        self.call = self._loop.call
        """Runs a function on the server's loop: the only safe way to touch the engine."""

    @property
    def running(self):
        return self._server is not None

    @property
    def engine(self):
        return self._server.engine

    @property
    def transport(self):
        return self._server.transport

    @property
    def metrics_address(self):
        return self._server.metrics_address

    def start(self, **changes):
        self._options |= changes
        given = {k: v for k, v in self._options.items() if k in Settings.model_fields}
        tuning = {k: v for k, v in self._options.items() if k not in given}
        self.settings = load_settings(**given)
        self._server = self.call(_TunedServer, self.settings, tuning)
        try:
            self.call(self._server.start)
        except BaseException:
            self.stop()
            raise
        self.address = self._options["listen"] = str(self.transport.address)
        return self

    def stop(self):
        server, self._server = self._server, None
        if server:
            self.call(server.stop)

    def restart(self, **changes):
        """Stops gracefully, and starts on the same store and address. Clients reconnect."""
        self.stop()
        self.start(**changes)

    def settle(self):
        """Waits until the service has done all that it will do before time passes."""
        self.call(self.engine.writer.wake)
        wait_until(lambda: self.call(lambda: self.engine.writer.idle), "the service to idle")

    def client(self, **options):
        """A client that is closed with the server."""
        self._clients.append(Client(self.address, **options))
        return self._clients[-1]

    def async_client(self, **options):
        return AsyncClient(self.address, **options)

    def audit(self):
        """Recounts the durable state, whatever credentials the server asks for."""
        if self.faults:
            raise self.faults[0]
        if self.running:
            drift = self.call(lambda: finish(audit(self.engine.durable))).drift
            assert not drift, "\n".join(drift)

    def close(self):
        for client in self._clients:
            client.close()
        try:
            self.stop()
        finally:
            self._loop.close()


class _TunedServer(Server):
    def __init__(self, settings, tuning):
        super().__init__(settings)
        self._tuning = tuning

    def options(self):
        untaken = dict(self._tuning)
        tuned = []
        for options in super().options():
            names = untaken.keys() & {field.name for field in dataclasses.fields(options)}
            tuned.append(dataclasses.replace(options, **{n: untaken.pop(n) for n in names}))
        assert not untaken, f"no such setting or option: {sorted(untaken)}"
        return tuple(tuned)
