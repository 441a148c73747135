"""What the store's tests and the fault suite share."""

import asyncio
import socket
import threading
import time
from contextlib import suppress

import pytest

from schedsvc.store import LogRecord
from schedsvc_tools.local_postgres import LocalPostgres, find_postgres


@pytest.fixture(scope="session")
def postgres():
    if find_postgres() is None:
        pytest.skip("PostgreSQL is not installed")
    with LocalPostgres() as server:
        yield server


def record(first, last=None):
    return LogRecord(first, last or first, b"record %d \x00\xff'%%s\\" % first)


async def stream(*items):
    for item in items:
        yield item


async def contents(store, after=None):
    return [item async for item in store.load(after)]


async def lead(store, address="here:1"):
    async with asyncio.timeout(60):
        while not await store.acquire(address):
            await asyncio.sleep(0.05)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


class Proxy:
    """A loopback relay in front of a test's PostgreSQL, which can lose or delay traffic."""

    def __init__(self, upstream_port):
        self._upstream_port = upstream_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = []
        self._trap = None
        self.sprung = threading.Event()
        # While clear, nothing passes and nothing is closed, as in a network partition.
        self.flowing = threading.Event()
        self.flowing.set()
        self.deliver_held = threading.Event()
        self.held_answered = threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut_next_commit(self, when):
        """Cuts the next append's connection: `before` the statement arrives, `after` it has been
        committed, or `late`: at once, with the statement held until `deliver_held` is set."""
        self.sprung.clear()
        self._trap = when

    def _accept(self):
        while True:
            try:
                client, _ = self._listener.accept()
            except OSError:
                return
            try:
                server = socket.create_connection(("127.0.0.1", self._upstream_port))
            except OSError:
                client.close()
                continue
            self._sockets += [client, server]
            muted = threading.Event()
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for relay in (self._requests, self._replies):
                threading.Thread(target=relay, args=(client, server, muted), daemon=True).start()

    def _requests(self, client, server, muted):
        with suppress(OSError):
            while data := client.recv(1 << 20):
                self.flowing.wait()
                if self._trap and b"INSERT INTO schedsvc_log (" in data:
                    when, self._trap = self._trap, None
                    if when == "before":
                        self.sprung.set()
                        break
                    muted.set()
                    if when == "late":
                        _shut(client)
                        self.deliver_held.wait()
                        server.sendall(data)
                        self.held_answered.wait()
                        break
                server.sendall(data)
        _shut(client, server)

    def _replies(self, client, server, muted):
        with suppress(OSError):
            while data := server.recv(1 << 20):
                self.flowing.wait()
                if muted.is_set():
                    self.sprung.set()
                    self.held_answered.set()
                    break
                client.sendall(data)
        _shut(client, server)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for event in (self.flowing, self.deliver_held, self.held_answered):
            event.set()
        _shut(self._listener, *self._sockets)
        time.sleep(0.05)  # Lets the relays see the end before their descriptors can be reused.
        for end in (self._listener, *self._sockets):
            end.close()


def _shut(*sockets):
    for end in sockets:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
