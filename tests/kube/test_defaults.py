"""A hand-written pod must translate as it does once a real API server has filled it in."""

import random

import pytest

from schedsvc_kube.admission import Admission
from schedsvc_kube.candidates import candidate
from schedsvc_kube.objects import Pod
from schedsvc_tools.control_plane import RequestError
from tests.kube.conftest import manifests_of
from tests.kube.objects import REQUIRED, pod, priority_class, thing

LIMITS = {"limits": [{"type": "Container", "defaultRequest": {"cpu": "7m"}}]}
SURROUNDINGS = {
    "/api/v1/namespaces": thing("v1", "Namespace", "limited"),
    "/api/v1/namespaces/limited/limitranges": thing(
        "v1", "LimitRange", "usual", {"namespace": "limited"}, spec=LIMITS
    ),
    "/apis/scheduling.k8s.io/v1/priorityclasses": priority_class(
        "polite", 70, preemptionPolicy="Never"
    ),
    "/apis/node.k8s.io/v1/runtimeclasses": thing(
        "node.k8s.io/v1",
        "RuntimeClass",
        "sandbox",
        handler="sandbox",
        overhead={"podFixed": {"cpu": "33m"}},
        scheduling={"nodeSelector": {"sandbox": "yes"}},
    ),
}


def some(rng, choices):
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.4}


def random_container(rng, name, init):
    requests = some(rng, {"cpu": ["0", "100m", "0.0004"], "memory": ["1500m", "1Mi"]})
    limits = some(rng, {"cpu": ["1", "25e-2"], "memory": ["5Mi"], "hugepages-2Mi": ["2Mi", "4Mi"]})
    port = {"containerPort": rng.randrange(1, 60000)} | some(rng, {"protocol": ["UDP"]})
    return {
        "name": name,
        "image": "app",
        "resources": {"requests": requests, "limits": limits},
        "ports": [port],
    } | some(rng, {"restartPolicy": ["Always"]} if init else {})


def random_pod(rng, name):
    term = {"topologyKey": "zone", "labelSelector": rng.choice([{}, {"matchLabels": {"a": "b"}}])}
    spread = term | {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    whole = {
        "requests": some(rng, {"cpu": ["6"], "memory": ["50Mi"]}),
        "limits": some(rng, {"cpu": ["8"], "memory": ["1Gi"], "hugepages-2Mi": ["64Mi"]}),
    }
    keys = {rng.choice(["matchLabelKeys", "mismatchLabelKeys"]): ["rev", "unset"]}
    options = {
        "resources": [whole],
        "hostNetwork": [True],
        "priorityClassName": ["polite", "system-node-critical"],
        "runtimeClassName": ["sandbox"],
        "affinity": [{"podAntiAffinity": {REQUIRED: [term | keys]}}],
        "topologySpreadConstraints": [[spread | {"matchLabelKeys": ["rev"]}]],
    }
    return pod(
        name,
        labels={"rev": "v1"},
        metadata={"namespace": rng.choice(["default", "limited"])},
        containers=[random_container(rng, f"c{i}", False) for i in range(rng.randint(1, 2))],
        initContainers=[random_container(rng, f"i{i}", True) for i in range(rng.randint(0, 3))],
        **some(rng, options),
    )


def translate(*objects):
    found = manifests_of(objects)
    (only,) = found.of(Pod).values()
    result = candidate(only, found, Admission(found))
    assert not found.notes
    result.task.spec.tolerations.sort(key=str)
    return result.task.spec, result.terms


@pytest.fixture(scope="module")
def api(plane):
    for path, item in SURROUNDINGS.items():
        plane.api.call("POST", path, item)
    return plane.api


def test_defaults_are_the_api_servers(api):
    rng, compared = random.Random(0), 0
    for index in range(300):
        written = random_pod(rng, f"pod-{index}")
        path = f"/api/v1/namespaces/{written['metadata']['namespace']}/pods?dryRun=All"
        try:
            admitted = api.call("POST", path, written)
        except RequestError as error:
            if error.status != 422:
                raise
            continue
        assert translate(written, *SURROUNDINGS.values()) == translate(admitted), written
        compared += 1
    assert compared > 100
