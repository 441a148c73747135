import json
from dataclasses import dataclass

import pytest
from structlog.testing import capture_logs

from schedsvc.cli.main import main


@dataclass
class Ran:
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def error(self):
        """The one line of a failed command."""
        assert self.status == 1
        [line] = self.err.splitlines()
        return line.removeprefix("error: ")

    def row(self, name):
        """The words of the table's row that holds `name`."""
        assert self.status == 0, self.err
        return next(words for line in self.out.splitlines() if name in (words := line.split()))


@pytest.fixture
def cli(capsys):
    """Runs `schedsvc` with these arguments."""

    def run(*arguments):
        capsys.readouterr()
        # An in-process server's log lines are not the command's output.
        with capture_logs(), pytest.raises(SystemExit) as end:
            main([str(argument) for argument in arguments])
        return Ran(end.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def on_server(cli, server):
    """Runs a command against the `server` fixture."""
    return lambda *arguments: cli(*arguments, "--server", server.address)
