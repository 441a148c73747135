"""The last release, run from an archive of its source, for comparing with today's code."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path


class Release:
    """Unpacks the release into `folder`. It runs in other processes, on today's libraries."""

    def __init__(self, archive: Path, folder: Path) -> None:
        with tarfile.open(archive) as source:
            source.extractall(folder, filter="data")
        self.folder = folder
        self.env = {"PYTHONPATH": f"{folder}{os.pathsep}{folder}/clients"}
        """With this as its `env`, a `LocalServer` is the release's."""

    def python(self, *arguments: object) -> subprocess.CompletedProcess[str]:
        command = [sys.executable, "-P", *map(str, arguments)]
        environment = os.environ | self.env
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    def command(self, *arguments: object) -> subprocess.CompletedProcess[str]:
        return self.python("-m", "schedsvc", *arguments)
