"""Files as people save them, and files that must be refused."""

import io
import json

import pytest
import yaml

from schedsvc_kube.admission import Admission
from schedsvc_kube.candidates import candidate
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.expansion import pods_of
from schedsvc_kube.manifests import documents, read_manifests
from tests.kube.objects import REQUIRED, container, pod, thing

TEXT = """\
# A comment, and an empty document.
---
---
apiVersion: v1
kind: Pod
metadata:
  name: web
  creationTimestamp: null
  labels: {version: 07, canary: no, size: 1e3, empty: }
spec:
  hostNetwork: yes
  nodeSelector:
  containers:
    - &main
      name: a
      resources: {limits: {cpu: 0.1, memory: 1e3}}
      ports: [{containerPort: 80}]
    - <<: *main
      name: b
      ports: []
"""


@pytest.fixture
def read(tmp_path):
    def candidates(content):
        path = tmp_path / "in.yaml"
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        found = read_manifests([str(path)])
        admission = Admission(found)
        return [candidate(each, found, admission) for each in pods_of(found, all_replicas=True)]

    return candidates


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
        f"# café\n{TEXT}".encode("cp1252"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        "# joined\n".encode("utf-8-sig") + TEXT.encode("utf-8-sig"),
    ],
    ids=lambda data: data[:4].hex(),
)
def test_yaml_is_read_by_the_types_of_its_fields(read, data):
    (web,) = read(data)
    spec = web.task.spec
    assert web.key == "default/web"
    assert dict(spec.labels) == {"version": "07", "canary": "no", "size": "1e3", "empty": ""}
    assert dict(spec.resources) == {"cpu": 200, "memory": 2000, "pods": 1}
    assert [port.port for port in spec.host_ports] == [80]


A, B = pod("a"), pod("b")
BARE = [{"metadata": each["metadata"], "spec": each["spec"]} for each in (A, B)]


@pytest.mark.parametrize(
    "content",
    [
        yaml.safe_dump_all([A, B, A]),
        yaml.safe_dump({"kind": "List", "items": [A, B]}, default_flow_style=True),
        json.dumps(A, indent="\t") + "\n" + json.dumps(B),
        json.dumps(A) + "\n---\n" + json.dumps(B),
        [A, B],
        {"kind": "List", "items": [{"kind": "List", "items": [A]}, B, thing("v1", "Secret", "s")]},
        {"kind": "PodList", "apiVersion": "v1", "items": BARE},
        [A, B, thing("batch.volcano.sh/v1alpha1", "Job", "theirs")],
    ],
    ids=range(8),
)
def test_every_way_to_hold_several_objects(read, content):
    assert [each.key for each in read(content)] == ["default/a", "default/b"]


def test_standard_input_and_folders(tmp_path, monkeypatch):
    (tmp_path / "a.JSON").write_text(json.dumps(A))
    (tmp_path / "notes.txt").write_text("not: [a manifest")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(json.dumps(B).encode())))
    found = read_manifests([str(tmp_path), "-"])
    assert [each.key for each in pods_of(found, all_replicas=True)] == ["default/a", "default/b"]


def bomb():
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 30)]
    return "\n".join(["a0: &a0 [x]", *levels])


def affinity(operator, *values):
    term = {"matchExpressions": [{"key": "k", "operator": operator, "values": values}]}
    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [term]}}}


REFUSALS = [
    ("", "it is empty"),
    (bomb(), "aliases expand to more than"),
    (f"a: &a {'x' * 2**20}\nb: [{'*a, ' * 1000}]", "aliases expand to more than"),
    ("a: &a [*a]", "names no finished anchor"),
    ("[" * 200_000, "nested deeper"),
    ("a: " + "[" * 200_000, "nest"),
    ("- " * 200_000, "nested deeper"),
    ("[" * 500 + "]" * 500, "nested deeper"),
    ("kind: Pod\nmetadata:\n\tname: a", "line 3: not valid YAML.*tab"),
    ('{"kind": "Pod",\n "a" 1}', "line 2: not valid JSON"),
    ('{"kind": "Pod", "kind": "Node"}', "'kind' is given twice"),
    (yaml.safe_dump(A) + yaml.safe_dump(B), "`---` missing"),
    ("kind: Pod\nmetadata:\n  name: {{ .Name }}", "template"),
    ("kind: Pod\x00", "not valid YAML"),
    ("apiVersion:\xa0v1\nkind: Pod", "no-break space"),
    ("```yaml\nkind: Pod\n```", "Markdown fences"),
    (A | {"kind": " \uff30od "}, "did you mean Pod"),
    ("just words", "expected a Kubernetes object"),
    ({"Kind": "Pod"}, "kind: is required.*'Kind'"),
    (A | {"kind": "pod"}, "did you mean Pod"),
    (A | {"apiVersion": "v2"}, "Pod a: apiVersion: expected v1"),
    (thing("resource.k8s.io/v1alpha3", "ResourceClaim", "c"), "expected resource.k8s.io/v1"),
    ({"kind": "List", "items": {"a": 1}}, "items: expected a list"),
    ([A, pod("a", {"cpu": "1"})], "Pod a: differs from its namesake"),
    (pod("a/b"), "metadata.name: 'a/b' is not a valid name"),
    (pod(""), "document 1: metadata.name: is required"),
    (pod("a", containers={}), "Pod a: spec.containers: expected a list, not a mapping"),
    (pod("a", containers=[]), "spec.containers: is required"),
    (pod("a", labels={"app": ["x"]}), "metadata.labels.app: expected text, not a list"),
    (pod("a", labels={"app": "\u201cweb\u201d"}), "labels.app: expected text without curly"),
    (pod("a", priority="high"), "spec.priority: expected a whole number, not 'high'"),
    (pod("a", priority=2**40), "spec.priority: expected a number from"),
    (pod("a", hostNetwork=2), "spec.hostNetwork: expected true or false"),
    (pod("a", nodeselector={}), "did you mean nodeSelector"),
    (pod("a", toleration=[]), "did you mean tolerations"),
    (pod("a", {"cpu": "1,5"}), r"containers\[0\].resources.limits.cpu: '1,5' is not a quantity"),
    (pod("a", {"memory": "1GB"}), "limits.memory: '1GB' is not a quantity"),
    (pod("a", {"cpu": "-1"}), "limits.cpu: -1 is negative"),
    (pod("a", {"CPU": "1"}), "'CPU' is not a resource"),
    (pod("a", containers=[container(n, {"memory": "5Ei"}) for n in "ab"]), r"memory .* bytes"),
    (pod("a", {"nvidia.com/gpumem": "9e18"}), r"nvidia.com/gpumem: 9e18 is more than \d+ MiB"),
    (pod("a", affinity=affinity("in", "v")), "operator: expected one of In, NotIn"),
    (pod("a", affinity=affinity("In")), "In needs at least one value"),
    (pod("a", tolerations=[{"key": "k", "effect": "noschedule"}]), r"tolerations\[0\].effect"),
    (pod("a", topologySpreadConstraints=[{"maxSkew": 1}]), "topologyKey: is required"),
    (thing("apps/v1", "Deployment", "d", spec={"replicas": 10**9}), "1000000000 replicas"),
]


@pytest.mark.parametrize(("content", "message"), REFUSALS, ids=[m for _, m in REFUSALS])
def test_refusals_name_the_file_and_the_cause(read, content, message):
    with pytest.raises(ManifestError, match=f"in.yaml: .*{message}"):
        read(content)


def test_oversized_files_are_refused(tmp_path, read, monkeypatch):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(documents.MAX_JSON_BYTES + 1)
    with pytest.raises(ManifestError, match="larger than the limit of 512 MiB"):
        read_manifests([str(tmp_path / "huge")])
    monkeypatch.setattr(documents, "MAX_YAML_BYTES", 100)
    with pytest.raises(ManifestError, match="for YAML"):
        read(TEXT)


def test_what_cannot_be_judged_is_named(read):
    volumes = [{"name": "data", "persistentVolumeClaim": {}}, {"name": "tmp", "emptyDir": {}}]
    (found,) = read(pod("a", volumes=volumes, gravity={}, runtimeClassName="kata"))
    assert found.unjudged[:2] == [
        "volume data (no PersistentVolume or StorageClass was given)",
        "unknown field spec.gravity",
    ]
    assert found.unjudged[2].startswith("RuntimeClass kata")
