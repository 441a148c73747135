"""Fixtures that give a test a real server.

`server` and `client` suit most tests. To set options, mark the test or its module with
`pytest.mark.server(max_watchers=1)`, or call `start_server(max_watchers=1)`.
"""

import functools
import gc
import itertools
import logging
import os
import sys
import tempfile
from contextlib import ExitStack
from importlib.metadata import entry_points

import pytest
import structlog
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
    print_blob=True,
)
settings.load_profile("seeded")

# A developer's own settings must not steer a test to their server, store or collector.
for _name in [name for name in os.environ if name.upper().startswith(("SCHEDSVC_", "OTEL_"))]:
    del os.environ[_name]

structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.INFO))


def pytest_addoption(parser):
    parser.addoption(
        "--fail-on-skip",
        action="store_true",
        help="fail tests that would skip for want of a program or a data set",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "server(**options): options of the `server` fixture")
    config.addinivalue_line("markers", "install: installs packages, so it needs their index")
    config.addinivalue_line("markers", "bench: runs a benchmark at a small size")


@pytest.fixture(scope="session", autouse=True)
def _entry_points_read_once():
    """Every server reads all packages' metadata. It changes only when a test adds to the path."""
    from schedsvc.engine import extensions

    read = functools.cache(lambda group, _path: entry_points(group=group))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(extensions, "entry_points", lambda group: read(group, tuple(sys.path)))
        yield


def pytest_collection_finish():
    # Modules and test items last the whole run, and would slow every full collection.
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _failed_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _failed_if_skipped((yield), collector.config)


def _failed_if_skipped(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("fail_on_skip"):
        report.outcome = "failed"
        report.longrepr = f"--fail-on-skip: {report.longrepr[2]}"
    return report


@pytest.fixture
def socket_folder():
    """A folder with a path short enough for Unix sockets, which `tmp_path` may not be."""
    with tempfile.TemporaryDirectory(prefix="schedsvc-", dir="/tmp") as folder:
        yield folder


@pytest.fixture
def start_server(tmp_path, socket_folder):
    """Starts in-process servers, each on its own socket and store. Each ends with an audit."""
    from tests.support.server import RunningServer

    numbers = itertools.count()
    with ExitStack() as stack:

        def start(**options):
            number = next(numbers)
            options.setdefault("listen", f"unix://{socket_folder}/{number}.sock")
            options.setdefault("store", f"sqlite:///{tmp_path}/server-{number}.db")
            server = RunningServer(**options)
            stack.callback(server.close)
            stack.callback(server.audit)
            return server.start()

        yield start


@pytest.fixture
def server(request, start_server):
    options = {}
    for marker in reversed(list(request.node.iter_markers("server"))):
        options |= marker.kwargs
    return start_server(**options)


@pytest.fixture
def client(server):
    return server.client()


@pytest.fixture
def spawn_server():
    """Runs `schedsvc serve` with these flags, in another process, until the test ends."""
    from schedsvc_tools.local_server import LocalServer

    with ExitStack() as stack:

        def spawn(*flags, wait=True, **options):
            server = LocalServer(flags, **options).open(wait=wait)
            stack.callback(server.close)
            return server

        yield spawn
