"""Runs a module of this package as a process beside a benchmark."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from schedsvc_tools.errors import ToolError


@contextmanager
def sidecar(module: str, address: str) -> Iterator["subprocess.Popen[str]"]:
    """The module prints "ready", and ends when its standard input does."""
    command = [sys.executable, "-P", "-m", f"{__package__}.{module}", address]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        assert child.stdout is not None
        if child.stdout.readline() != "ready\n":
            raise ToolError(f"the {module} process did not start")
        yield child
