"""Runs the Dockerfile's install, entry point and health check, outside any container."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from schedsvc_client import Client, node, task
from tests.support.loop import wait_until

ROOT = Path(__file__).parents[1]


def stages():
    """Each stage of the Dockerfile, as its instructions with their arguments."""
    found = []
    for line in (ROOT / "Dockerfile").read_text().splitlines():
        if line and not line.startswith("#"):
            instruction, _, argument = line.partition(" ")
            if instruction == "FROM":
                found.append({})
            found[-1].setdefault(instruction, []).append(argument)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def install(build, root, environment):
    source = root / "src"
    source.mkdir()
    allowed = (ROOT / ".dockerignore").read_text().splitlines()
    for copy in build["COPY"]:
        *names, target = copy.split()
        for name in names:
            assert f"!{name}" in allowed
            if (ROOT / name).is_dir():
                ignore = shutil.ignore_patterns("__pycache__")
                shutil.copytree(ROOT / name, source / target, ignore=ignore)
            else:
                shutil.copy(ROOT / name, source / target)
    for command in build["RUN"]:
        command = re.sub(
            r"^python ", f"{sys.executable} ", command.replace("/opt/", f"{root}/opt/")
        )
        result = subprocess.run(
            command, shell=True, cwd=source, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr[-2000:]
    shutil.rmtree(source)


def test_the_image_does_not_run_as_root():
    _, final = stages()
    assert re.fullmatch(r"[1-9]\d*:[1-9]\d*", final["USER"][-1])


@pytest.mark.install
@pytest.mark.timeout(1200)
def test_the_images_commands_install_serve_and_pass_the_health_check(tmp_path):
    build, final = stages()
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    install(build, tmp_path, environment | {"PIP_COMPILE": "false"})

    (tmp_path / "data").mkdir()
    for assignment in final["ENV"]:
        name, _, value = assignment.replace("$PATH", os.defpath).partition("=")
        value = re.sub(r"/(opt|data)/", rf"{tmp_path}/\1/", value)
        environment[name] = value.replace(":50052", f":{free_port()}")
    environment["SCHEDSVC_LISTEN"] = address = f"127.0.0.1:{free_port()}"
    inside = {"cwd": tmp_path / "data", "env": environment}
    health_check = json.loads(final["HEALTHCHECK"][0].partition("CMD ")[2])
    entry_point = json.loads(final["ENTRYPOINT"][0]) + json.loads(final["CMD"][0])

    def healthy():
        return subprocess.run(health_check, capture_output=True, **inside).returncode == 0

    assert not healthy()
    with subprocess.Popen(entry_point, **inside) as server:
        try:
            wait_until(healthy)
            with Client(address) as client:
                client.register_nodes(node("n", cpu=1, gpus=1))
                assert client.schedule(task("t", gpus=1)).placements[0].node == "n"
        finally:
            server.terminate()
    assert server.returncode == 0
    assert (tmp_path / "data" / "schedsvc.db").exists()
    # Help imports every command, so it shows whatever the wheel lacks.
    subprocess.run([*entry_point[:1], "--help"], check=True, capture_output=True, **inside)
