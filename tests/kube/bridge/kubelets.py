"""Stands in for all kubelets: bound pods become ready, and terminating pods go."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from schedsvc_tools.control_plane import RequestError
from tests.kube.bridge.cluster import PODS

SLOW_TO_STOP = "test/slow-to-stop"
"""A pod with this annotation stays terminating until the test removes it."""


@contextlib.contextmanager
def running_kubelets(cluster):
    stopped = threading.Event()

    def run():
        while not stopped.wait(0.2):
            for pod in cluster.pods():
                if "nodeName" in pod["spec"]:
                    with contextlib.suppress(RequestError):  # It has changed or gone meanwhile.
                        _tend(cluster.api, pod)

    with ThreadPoolExecutor(1) as pool:
        thread = pool.submit(run)
        try:
            yield
        finally:
            stopped.set()
            thread.result()


def _tend(api, pod):
    metadata, phase = pod["metadata"], pod["status"]["phase"]
    path = f"{PODS}/{metadata['name']}"

    def set_phase(new, ready):
        others = [each for each in pod["status"].get("conditions", []) if each["type"] != "Ready"]
        status = {"phase": new, "conditions": [*others, {"type": "Ready", "status": str(ready)}]}
        version = {"resourceVersion": metadata["resourceVersion"]}
        api.call("PATCH", f"{path}/status", {"metadata": version, "status": status})

    if "deletionTimestamp" not in metadata:
        if phase == "Pending":
            set_phase("Running", ready=True)
    elif SLOW_TO_STOP not in metadata.get("annotations", {}):
        if phase in ("Pending", "Running"):
            set_phase("Failed", ready=False)
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": metadata["uid"]}}
        api.call("DELETE", path, options)
