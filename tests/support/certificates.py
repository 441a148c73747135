"""A throwaway certificate authority, by the `openssl` program."""

import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

_NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-days", "2")


@dataclass(frozen=True)
class Pair:
    cert: Path
    key: Path


def authority(folder, name):
    return _make(folder, name)


def issue(issuer, name, alternative_names=None):
    options = ["-CA", issuer.cert, "-CAkey", issuer.key, "-addext", "basicConstraints=CA:FALSE"]
    if alternative_names:
        options += ["-addext", f"subjectAltName={alternative_names}"]
    return _make(issuer.cert.parent, name, *options)


def _make(folder, name, *options):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl on PATH")
    pair = Pair(folder / f"{name}.crt", folder / f"{name}.key")
    files = ["-subj", f"/CN={name}", "-out", pair.cert, "-keyout", pair.key]
    command = ["openssl", "req", "-x509", *_NEW_KEY, *files, *options]
    subprocess.run(command, check=True, capture_output=True)
    return pair
