"""Objects of resource.k8s.io/v1beta1, which is all that Kubernetes 1.32 has, in the form of v1.

v1beta2 has the form of v1 already.
"""

from typing import Any

V1BETA1 = "resource.k8s.io/v1beta1"


def from_v1beta1(document: dict[str, Any]) -> dict[str, Any]:
    """What is malformed is left as it is, for the reader to name."""
    spec = document.get("spec")
    if not isinstance(spec, dict):
        return document
    devices = spec.get("devices")
    if "spec" in spec:  # A claim's template.
        spec = from_v1beta1(spec)
    elif isinstance(devices, list):
        spec = spec | {"devices": [*map(_device, devices)]}
    elif isinstance(devices, dict) and isinstance(devices.get("requests"), list):
        spec = spec | {"devices": devices | {"requests": [*map(_request, devices["requests"])]}}
    return document | {"spec": spec}


def _device(given: Any) -> Any:
    if not isinstance(given, dict) or not isinstance(given.get("basic"), dict):
        return given
    return {key: value for key, value in given.items() if key != "basic"} | given["basic"]


def _request(given: Any) -> Any:
    if not isinstance(given, dict):
        return given
    if given.get("firstAvailable"):
        return {"name": given.get("name"), "firstAvailable": given["firstAvailable"]}
    exactly = {key: value for key, value in given.items() if key not in ("name", "firstAvailable")}
    return {"name": given.get("name"), "exactly": exactly}
