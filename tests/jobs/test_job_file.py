import re
from pathlib import Path

import pytest

from schedsvc.v1.task_pb2 import HostPort
from schedsvc_client import job, job_group, task
from schedsvc_kube.errors import ManifestError
from schedsvc_tools.job_file import MAX_FILE_BYTES, parse_job

SMALLEST = "{name: web, groups: [{name: app, count: 3, resources: {cpu: 500m}}]}"
BLOCK = "name: web\ngroups:\n  - name: app\n    count: 3\n    resources:\n      cpu: 0.5\n"
PAGE = Path(__file__).parents[2] / "docs" / "jobs.md"


def group(text):
    return parse_job(f"name: web\ngroups: [{{name: app, {text}}}]".encode()).groups[0]


@pytest.mark.parametrize(
    "data",
    [
        SMALLEST.encode(),
        BLOCK.encode("utf-8-sig"),
        BLOCK.replace("\n", "\r\n").encode("utf-16"),
        f"# A title\n---\n{BLOCK}type: Service\n---\n".encode(),
        b'{"name": "web", "groups": [{"name": "app", "count": 3.0, "resources": {"cpu": 0.5}}]}',
    ],
)
def test_a_job_reads_the_same_however_it_was_saved(data):
    expected = job_group("app", 3, task(cpu="500m"), terms={}, update={}, reschedule={})
    assert parse_job(data) == job("web", expected)


def test_values_keep_their_meaning():
    payload = group("payload: {tag: 1.10, on: no, command: [run, --n, 07]}").payload
    assert dict(payload) == {"tag": "1.10", "on": "no", "command": '["run", "--n", "07"]'}
    assert group("update: {progress_deadline: 1h30m}").update.progress_deadline_ms == 5_400_000
    assert group("reschedule: {delay: 0.25s}").reschedule.delay_ms == 250
    assert group("resources: {nvidia.com/gpu: 2}").spec == task(gpus=2).spec
    assert group("gpus: 0.5, gpu_models: [A]").spec == task(gpus=0.5, gpu_models="A").spec
    assert list(group("host_ports: [80, 53/UDP]").spec.host_ports) == [
        HostPort(port=80, protocol=HostPort.PROTOCOL_TCP),
        HostPort(port=53, protocol=HostPort.PROTOCOL_UDP),
    ]
    assert group("tolerations: [{key: a}]").spec.tolerations[0].any_value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cuont: 3", "'groups[0].cuont' is not a field"),
        ("Count: 3", "did you mean count?"),
        ("update: {maxParallel: 2}", "did you mean max_parallel?"),
        ("update: {canary: 2}", "groups[0].update.canary"),
        ("count: three", "groups[0].count: expected a whole number"),
        ("count: -1", "groups[0].count: expected a number from 0"),
        ("count: 99999999999", "groups[0].count: expected a number from 0"),
        ("count: 1, count: 2", "line 2"),
        ("resources: {cpu: lots}", "groups[0].resources.cpu: 'lots' is not a quantity"),
        ("resources: {cpu: -1}", "groups[0].resources.cpu: -1 is negative"),
        ("resources: {CPU: 1}", "did you mean cpu?"),
        ("resources: {memory: 512m}", "did you mean Mi?"),
        ("resources: {gpu: 1}", "asked for with `gpus`"),
        ("gpus: 1.5", "groups[0].gpus: 1.5 is neither"),
        ("gpus: 99999999999", "groups[0].gpus"),
        ("gpu_memory: big", "groups[0].gpu_memory"),
        ("update: {progress_deadline: 600}", "update.progress_deadline: expected a time with"),
        ("host_ports: [0]", "groups[0].host_ports"),
        ("payload: {env: {a: b}}", "groups[0].payload.env: expected text"),
    ],
)
def test_a_bad_group_is_refused_with_its_field(text, message):
    with pytest.raises(ManifestError, match=re.escape(message)):
        group(text)


def explosion():
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    return "\n".join(["a0: &a0 x", *levels])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("", "found 0 documents", id="empty"),
        pytest.param(f"{BLOCK}---\n{BLOCK}", "found 2 documents", id="two"),
        pytest.param("- a", "expected a mapping", id="list"),
        pytest.param("name: web", "groups: is required", id="no groups"),
        pytest.param(BLOCK + "type: cron", "type: expected service or batch", id="type"),
        pytest.param("apiVersion: batch/v1\nkind: Job", "Kubernetes manifest", id="manifest"),
        pytest.param(BLOCK.replace("    count", "\tcount"), "line 4", id="tab"),
        pytest.param("a: " + "[" * 100_000, "line 1: .*nest", id="deep"),
        pytest.param(explosion(), "aliases expand", id="aliases"),
        pytest.param("#" * (MAX_FILE_BYTES + 1), "larger than the limit of 4 MiB", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(text, message):
    with pytest.raises(ManifestError, match=message):
        parse_job(text.encode())


def test_the_manuals_examples_are_accepted(client):
    examples = re.findall(r"^```yaml\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    assert len(examples) >= 2
    for example in examples:
        assert client.put_job(parse_job(example.encode())).changed
