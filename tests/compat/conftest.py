import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.store.support import postgres  # noqa: F401

HERE = Path(__file__).parent


class Release:
    """Runs release 0.1 in other processes, on today's libraries."""

    def __init__(self, folder):
        with tarfile.open(HERE / "released.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        self.folder = folder
        self.env = {"PYTHONPATH": f"{folder}{os.pathsep}{folder}/clients"}

    def python(self, *arguments):
        command = [sys.executable, "-P", *map(str, arguments)]
        return subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True)

    def command(self, *arguments):
        return self.python("-m", "schedsvc", *arguments)


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("released"))
