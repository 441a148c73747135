import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from schedsvc_client import Client, node
from schedsvc_tools.local_server import LocalServer, LocalServerError
from tests.support.loop import wait_until


def test_it_ignores_settings_keeps_its_store_and_cleans_up(monkeypatch):
    monkeypatch.setenv("SCHEDSVC_LOG_LEVEL", "not a level")
    with LocalServer() as server, server.client() as client:
        client.register_nodes(node("n"))
        first = server.pid
        server.restart()
        last = server.pid
        assert (client.get_status().node_count, last != first) == (1, True)
    assert not server.directory.exists()
    with pytest.raises(ProcessLookupError):
        os.kill(last, 0)


def test_a_failed_start_shows_the_log():
    server = LocalServer(["--log-level", "loud"])
    with pytest.raises(LocalServerError, match="log-level"), server:
        pass
    assert not server.directory.exists()


def test_it_ends_with_a_parent_that_is_killed():
    script = (
        "from schedsvc_tools.local_server import LocalServer\n"
        "server = LocalServer().open(wait=False)\n"
        "print(server.pid, server.directory, flush=True)\n"
        "input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as parent:
        pid, directory = parent.stdout.readline().split()
        parent.kill()
    wait_until(lambda: not Path(directory).exists() and not is_running(pid))


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_a_frozen_server_is_noticed_without_a_deadline(spawn_server, server):
    frozen = spawn_server()
    with Client([frozen.address, server.address], timeout=3600) as client:
        client.register_nodes(node("n"))
        os.kill(frozen.pid, signal.SIGSTOP)
        assert client.get_status().node_count == 0
        assert client.address == server.address
