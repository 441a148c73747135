import itertools
import json

import pytest
import yaml

from schedsvc.cli.main import main
from schedsvc_kube.explain import explain
from schedsvc_kube.manifests import Manifests
from schedsvc_kube.simulate import simulate
from schedsvc_kube.staging import stage_dump
from schedsvc_tools.control_plane import control_plane, missing_programs


def manifests_of(objects):
    found = Manifests()
    found.add_documents(json.loads(json.dumps(objects)), "test")
    return found


@pytest.fixture(scope="package")
def plane():
    if missing := missing_programs():
        pytest.skip(f"not on PATH: {', '.join(missing)}")
    with control_plane() as started:
        yield started


@pytest.fixture
def judge(client):
    """Loads a cluster, and gives each pod's verdict by its name."""

    def verdicts(cluster, *pods):
        stage = stage_dump(client, manifests_of(pods), manifests_of(cluster), all_replicas=False)
        return {key.partition("/")[2]: verdict for key, verdict in explain(stage).items()}

    return verdicts


@pytest.fixture
def feasible(judge):
    return lambda *objects: {name: each.feasible for name, each in judge(*objects).items()}


@pytest.fixture
def outcome(client):
    def simulated(cluster, *objects):
        stage = stage_dump(client, manifests_of(objects), manifests_of(cluster), all_replicas=True)
        found = simulate(stage)
        found.notes.extend(stage.notes)
        return found

    return simulated


@pytest.fixture
def saved(tmp_path):
    """Writes objects to a YAML file."""
    numbers = itertools.count()

    def save(*objects):
        path = tmp_path / f"{next(numbers)}.yaml"
        path.write_text(yaml.safe_dump_all(objects))
        return str(path)

    return save


@pytest.fixture
def run(capsys):
    """Runs the command, and gives its exit status, output and errors."""

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(list(arguments))
        return (ended.value.code, *capsys.readouterr())

    return run_command
