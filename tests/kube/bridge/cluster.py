"""A real API server as the bridge's tests use it."""

import collections
import contextlib
import json
import re
import time
from pathlib import Path

import yaml

from schedsvc_client.quantity import to_milli
from schedsvc_tools.control_plane import RequestError
from tests.kube.objects import thing

SHIPPED = Path(__file__).parents[3] / "docs" / "kubernetes"
PODS = "/api/v1/namespaces/default/pods"
CLAIMS = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims"
_CONTROLLERS = {"Deployment", "ReplicaSet", "StatefulSet", "DaemonSet", "Job"}
_NAMESPACED = _CONTROLLERS | {
    "PersistentVolumeClaim",
    "Pod",
    "PodDisruptionBudget",
    "PodGroup",
    "ResourceClaim",
    "ResourceClaimTemplate",
    "ServiceAccount",
}


def _plural(kind):
    return re.sub("y$", "ie", re.sub("s$", "se", kind.lower())) + "s"


def crd(api_version, kind, namespaced=True, has_status=True):
    """One that takes any fields."""
    group, _, version = api_version.partition("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = {"name": version, "served": True, "storage": True, "schema": schema}
    spec = {
        "group": group,
        "scope": "Namespaced" if namespaced else "Cluster",
        "names": {"kind": kind, "plural": _plural(kind)},
        "versions": [served | {"subresources": {"status": {}} if has_status else {}}],
    }
    metadata = {"annotations": {"api-approved.kubernetes.io": "unapproved, for tests"}}
    name = f"{_plural(kind)}.{group}"
    return thing("apiextensions.k8s.io/v1", "CustomResourceDefinition", name, metadata, spec=spec)


POD_GROUP_CRD = crd("scheduling.x-k8s.io/v1alpha1", "PodGroup")


def shipped(name):
    return list(yaml.safe_load_all((SHIPPED / name).read_text()))


def eventually(look, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.1)
    return found


def controller(kind, name, count, template, **spec):
    """A Deployment, StatefulSet, DaemonSet or Indexed Job of pods like `template`: app=`name`."""
    labels = template["metadata"]["labels"] | {"app": name}
    metadata = {"labels": labels, "annotations": template["metadata"]["annotations"]}
    pod_spec = {"schedulerName": "schedsvc"} | template["spec"]
    if kind == "Job":
        usual = {"completionMode": "Indexed", "completions": count, "parallelism": count}
        pod_spec["restartPolicy"] = "Never"
    else:
        usual = {"selector": {"matchLabels": {"app": name}}}
        usual |= {} if kind == "DaemonSet" else {"replicas": count}
    spec = usual | {"template": {"metadata": metadata, "spec": pod_spec}} | spec
    return thing("batch/v1" if kind == "Job" else "apps/v1", kind, name, spec=spec)


def collection_of(item):
    kind, version = item["kind"], item["apiVersion"]
    namespace = item["metadata"].get("namespace", "default" * (kind in _NAMESPACED))
    scope = f"/namespaces/{namespace}" if namespace else ""
    return f"/{'api' if version == 'v1' else 'apis'}/{version}{scope}/{_plural(kind)}"


def install(api, *items):
    """Keeps those that are there: a worker may come back to a module whose tests it has left."""
    for item in items:
        try:
            api.call("POST", f"{collection_of(item)}?fieldValidation=Strict", item)
        except RequestError as error:
            if error.status != 409:
                raise


class Cluster:
    def __init__(self, api):
        self.api = api
        self._collections = set()

    def create(self, *items):
        """Pods are the bridge's, unless they name another scheduler."""
        for item in items:
            if item["kind"] == "Pod":
                item["spec"].setdefault("schedulerName", "schedsvc")
            self._collections.add(collection_of(item))
            self.api.call("POST", f"{collection_of(item)}?fieldValidation=Strict", item)

    def clears(self, path):
        """Names a collection that controllers fill, so that `clear` empties it too."""
        self._collections.add(path)

    def clear(self):
        """Removes what the test made, and what controllers made of that. Owners go first."""
        apps = "/apis/apps/v1/namespaces/default"
        made = [f"{apps}/deployments", f"{apps}/replicasets", *sorted(self._collections), PODS]
        eventually(lambda: not [path for path in made if self._remove_all(path)])
        self._remove_all("/api/v1/namespaces/default/events")

    def _remove_all(self, path):
        options = {"gracePeriodSeconds": 0, "propagationPolicy": "Background"}
        spared = "?fieldSelector=metadata.name!=system-node-critical,"
        spared += "metadata.name!=system-cluster-critical"
        found = self.api.call("DELETE", path + spared, options).get("items") or []
        for metadata in (item["metadata"] for item in found if item["metadata"].get("finalizers")):
            with contextlib.suppress(RequestError):
                patch = {"metadata": {"finalizers": None}}
                self.api.call("PATCH", f"{path}/{metadata['name']}", patch)
        return found

    def pod(self, name):
        return self.api.call("GET", f"{PODS}/{name}")

    def pods(self):
        return self.api.call("GET", PODS)["items"]

    def node(self, name):
        return self.api.call("GET", f"/api/v1/nodes/{name}")

    def claim(self, name):
        return self.api.call("GET", f"{CLAIMS}/{name}")

    def remove_pod(self, name):
        self.api.call("DELETE", f"{PODS}/{name}?gracePeriodSeconds=0")

    def bound(self):
        pods = (pod for pod in self.pods() if "nodeName" in pod["spec"])
        return {pod["metadata"]["name"]: pod["spec"]["nodeName"] for pod in pods}

    def terminating(self):
        found = (pod["metadata"] for pod in self.pods())
        return {each["name"] for each in found if "deletionTimestamp" in each}

    def running(self, app):
        """The node of each pod of `app` that runs, and is not terminating."""
        pods = self.api.call("GET", f"{PODS}?labelSelector=app={app}")["items"]
        return {
            pod["metadata"]["name"]: pod["spec"]["nodeName"]
            for pod in pods
            if pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]
        }

    def await_running(self, app, count):
        return eventually(lambda: len(found := self.running(app)) == count and found)

    def end_pod(self, name, phase):
        self.api.call("PATCH", f"{PODS}/{name}/status", {"status": {"phase": phase}})

    def await_node(self, name):
        return eventually(lambda: self.pod(name)["spec"].get("nodeName"))

    def reason(self, name):
        conditions = self.pod(name)["status"].get("conditions", [])
        return "".join(c.get("message", "") for c in conditions if c["status"] == "False")

    def await_reason(self, name, text):
        eventually(lambda: text in self.reason(name))
        assert "nodeName" not in self.pod(name)["spec"]

    def await_event(self, name, reason, text):
        """A pod may have several events of one reason, which are listed in no useful order."""
        query = f"fieldSelector=involvedObject.name={name},reason={reason}"
        path = f"/api/v1/namespaces/default/events?{query}"
        eventually(lambda: any(text in e["message"] for e in self.api.call("GET", path)["items"]))

    def lock(self, name):
        return self.node(name)["metadata"].get("annotations", {}).get("hami.io/mutex.lock")

    def serve_device_plugins(self):
        """Releases the lock of each node whose holder has been bound there."""
        bound = self.bound()
        for node in self.api.call("GET", "/api/v1/nodes")["items"]:
            metadata = node["metadata"]
            lock = metadata.get("annotations", {}).get("hami.io/mutex.lock", "")
            if bound.get(lock.split(",")[-1]) == metadata["name"]:
                release = {
                    "resourceVersion": metadata["resourceVersion"],
                    "annotations": {"hami.io/mutex.lock": None},
                }
                with contextlib.suppress(RequestError):
                    self.api.call(
                        "PATCH", f"/api/v1/nodes/{metadata['name']}", {"metadata": release}
                    )

    def assert_nothing_is_overbooked(self):
        """Counted from the API server's objects alone."""
        left = collections.Counter()
        for node in self.api.call("GET", "/api/v1/nodes")["items"]:
            left[node["metadata"]["name"]] = to_milli(node["status"]["allocatable"]["cpu"])
            cards = node["metadata"].get("annotations", {}).get("hami.io/node-nvidia-register")
            left.update({card["id"]: card["devmem"] for card in json.loads(cards or "[]")})
        for pod in self.pods():
            finished = pod["status"]["phase"] in ("Succeeded", "Failed")
            if (name := pod["spec"].get("nodeName")) and not finished:
                requests = pod["spec"]["containers"][0]["resources"].get("requests", {})
                left[name] -= to_milli(requests.get("cpu", 0))
                shares = (
                    pod["metadata"].get("annotations", {}).get("hami.io/vgpu-devices-allocated")
                )
                for share in filter(None, (shares or "").replace(";", "").split(":")):
                    left[share.split(",")[0]] -= int(share.split(",")[2])
        assert min(left.values(), default=0) >= 0, left
        held = [
            (result["pool"], result["device"], result.get("shareID"))
            for claim in self.api.call("GET", CLAIMS)["items"]
            if "allocation" in claim["status"]
            for result in claim["status"]["allocation"]["devices"].get("results", [])
        ]
        assert len(held) == len(set(held))
