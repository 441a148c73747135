"""A pod's NVIDIA GPUs: HAMi's resource names, and its annotations both ways.

Each container that asks for GPUs is one request, named for its position among all containers,
init containers first. HAMi's annotations go by the same positions.
"""

import re
from collections.abc import Sequence

from schedsvc.v1.device_pb2 import DeviceGrant, DeviceRequest, DeviceShare
from schedsvc.v1.task_pb2 import TaskSpec
from schedsvc_client.quantity import INT64_MAX
from schedsvc_kube.errors import ManifestError, shown
from schedsvc_kube.objects import Pod
from schedsvc_kube.objects.pod import Container
from schedsvc_kube.translate import hami_mig
from schedsvc_kube.translate.amounts import whole_amount
from schedsvc_kube.translate.gpu_nodes import GPU, MAX_GPUS, MIB, STATIC_MIG, UNSHARED_MODEL

MEMORY = "nvidia.com/gpumem"
MEMORY_PERCENT = "nvidia.com/gpumem-percentage"
CORES = "nvidia.com/gpucores"
# They become device requests, or mean something only inside the container.
RESOURCE_NAMES = frozenset({GPU, MEMORY, MEMORY_PERCENT, CORES, "nvidia.com/priority"})
ALLOCATED = "hami.io/vgpu-devices-allocated"
ASSIGNED_NODE = "hami.io/vgpu-node"
"""Both an annotation and a label. HAMi's monitor finds a node's pods by the label."""

_GPU_POLICY = "hami.io/gpu-scheduler-policy"
_POLICIES = ("binpack", "spread")
_TRUE = ("1", "t", "true")
# Some releases give a container without GPUs a blank device.
_NO_DEVICE = ("", ",,0,0")
# A MIG instance adds "[template-slot]" to its card's id.
_GRANT = re.compile(r"([^,\[]+)(?:\[[^,]*\])?,[^,]*,([0-9]{1,10}),([0-9]{1,6})(?:,.*)?")


def add_gpu_requests(spec: TaskSpec, pod: Pod) -> None:
    for position, container in enumerate(_containers(pod)):
        if request := _request(container, pod):
            _limit_choice(request, pod.metadata.annotations)
            _limit_mode(request, pod.metadata.annotations.get(hami_mig.MODE, ""))
            spec.devices.append(_positioned(request, position, pod))
    if spec.devices:
        annotations = pod.metadata.annotations
        spec.node_policy = _policy(annotations.get("hami.io/node-scheduler-policy", ""))
        spec.device_policy = _policy(annotations.get(_GPU_POLICY, ""))
    # These stay resources too, so that a queue may bound them by either name.
    for name, count in sorted(spec.resources.items()):
        if match := STATIC_MIG.fullmatch(name):
            profile = match["profile"]
            spec.devices.add(
                name=f"mig-{profile}",
                driver=GPU,
                count=count,
                profiles=[profile],
                models=[UNSHARED_MODEL],
            )


def is_from_hami(grant: DeviceGrant) -> bool:
    """Of a grant on a node that HAMi has registered."""
    return grant.driver == GPU and not grant.claim and not grant.request.startswith("mig-")


def count_obstacle(pod: Pod) -> str:
    """Says so if a container would run without the share that it asks for.

    The kubelet calls the device plugin only for a count of GPUs. HAMi's webhook adds a missing
    count, but passes over the pods of other schedulers.
    """
    for container in _containers(pod) if pod.admitted else ():
        given = container.resources.requests | container.resources.limits
        for name in (MEMORY, MEMORY_PERCENT, CORES):
            if name in given and GPU not in given:
                return f"container {container.name} asks for {name}, so it must ask for {GPU} too"
    return ""


def adopt_recorded_gpus(spec: TaskSpec, pod: Pod) -> list[DeviceGrant]:
    """The GPUs that a bound pod's annotation says it has. Its requests are made to agree."""
    text = pod.metadata.annotations.get(ALLOCATED, "").strip()
    if not text:
        return []
    entries = [
        [each for each in map(str.strip, entry.split(":")) if each not in _NO_DEVICE]
        for entry in text.removesuffix(";").split(";")
    ]
    requests = {request.name: request for request in spec.devices}
    grants, instances = [], hami_mig.reserved_instances(pod.metadata.annotations)
    listed = (at for at, entry in enumerate(entries) if entry)
    for position, at in zip(_positions(entries, spec, pod), listed, strict=True):
        name = _request_name(position)
        held = [_grant(each, name) for each in entries[at]]
        for index, grant in enumerate(held):
            grant.device_id = instances.get((at, index), grant.device_id)
        if name not in requests:
            spec.devices.append(_positioned(DeviceRequest(driver=GPU), position, pod))
            requests[name] = spec.devices[-1]
        _match_request(requests[name], held)
        grants += held
    return grants


def placement_annotations(
    pod: Pod, node: str, grants: Sequence[DeviceGrant], now: int
) -> dict[str, str]:
    """What HAMi's device plugin reads from a pod. `now` is in seconds since 1970."""
    names = map(_request_name, range(len(_containers(pod))))
    containers = [[grant for grant in grants if grant.request == name] for name in names]
    devices = "".join(f"{''.join(map(_entry, held))};" for held in containers)
    return {
        ASSIGNED_NODE: node,
        "hami.io/vgpu-time": str(now),
        "hami.io/vgpu-devices-to-allocate": devices,
        ALLOCATED: devices,
        "hami.io/bind-phase": "allocating",
        "hami.io/bind-time": str(now),
        **hami_mig.annotation(containers),
    }


def _entry(grant: DeviceGrant) -> str:
    cores = min(grant.compute_milli // 10, 100)
    return f"{hami_mig.card_of(grant.device_id)},NVIDIA,{grant.memory_bytes // MIB},{cores}:"


def _containers(pod: Pod) -> tuple[Container, ...]:
    return pod.spec.init_containers + pod.spec.containers


def _request_name(position: int) -> str:
    return f"container-{position}"


def _positioned(request: DeviceRequest, position: int, pod: Pod) -> DeviceRequest:
    request.name = _request_name(position)
    if position < len(pod.spec.init_containers):
        request.startup_step = position + 1
        request.keeps_running = pod.spec.init_containers[position].is_sidecar
    return request


def _request(container: Container, pod: Pod) -> DeviceRequest | None:
    given = container.resources.requests | container.resources.limits
    if RESOURCE_NAMES.isdisjoint(given):
        return None
    path = f"container {container.name}: resources"
    amounts = {
        name: whole_amount(given[name], f"{path}.{name}")
        for name in (GPU, MEMORY, MEMORY_PERCENT, CORES)
        if name in given
    }
    # A hand-written pod has yet to meet HAMi's webhook, which makes a missing count 1.
    count = amounts.get(GPU, 1 if amounts and not pod.admitted else 0)
    if count == 0:
        return None
    for name, most, unit in (
        (GPU, MAX_GPUS, "devices"),
        (MEMORY, INT64_MAX // MIB // count, "MiB"),
        (MEMORY_PERCENT, 100, "percent"),
    ):
        if amounts.get(name, 0) > most:
            raise ManifestError(f"{path}.{name}: {given[name]} is more than {most} {unit}")
    return DeviceRequest(driver=GPU, count=count, share=_share(amounts))


def _share(amounts: dict[str, int]) -> DeviceShare | None:
    """As in HAMi, 0 MiB or 0 percent is no amount at all: a grant of 0 MiB would be unlimited."""
    compute = min(amounts.get(CORES, 0), 100) * 10
    if amounts.get(MEMORY):
        return DeviceShare(memory_bytes=amounts[MEMORY] * MIB, compute_milli=compute)
    if amounts.get(MEMORY_PERCENT) or compute:
        percent = amounts.get(MEMORY_PERCENT) or 100
        return DeviceShare(memory_milli=percent * 10, compute_milli=compute)
    return None


def _limit_choice(request: DeviceRequest, annotations: dict[str, str]) -> None:
    def listed(name: str) -> list[str]:
        return [*filter(None, map(str.strip, annotations.get(f"nvidia.com/{name}", "").split(",")))]

    request.models.extend(listed("use-gputype"))
    request.excluded_models.extend(listed("nouse-gputype"))
    request.match_model_substrings = bool(request.models or request.excluded_models)
    request.device_ids.extend(listed("use-gpuuuid"))
    request.excluded_device_ids.extend(listed("nouse-gpuuuid"))
    request.same_numa_node = annotations.get("nvidia.com/numa-bind", "").lower() in _TRUE
    if request.HasField("share") and "mutex" in _names(annotations.get(_GPU_POLICY, "")):
        request.share.needs_unused_device = True
    if request.share.WhichOneof("memory") == "memory_milli":
        # A percentage of no memory would fit, but the plain device plugin cannot share.
        request.excluded_models.append(UNSHARED_MODEL)


def _limit_mode(request: DeviceRequest, modes: str) -> None:
    """The annotation lists the modes that a card may be in."""
    if not modes or ("mig" in modes and "hami-core" in modes):
        return
    if "mig" not in modes:
        request.selectors.append(f"!({hami_mig.IS_INSTANCE})")
        request.excluded_models.append(UNSHARED_MODEL)  # The plain plugin's are in no mode.
        return
    request.selectors.append(hami_mig.IS_INSTANCE)
    if not request.HasField("share"):
        request.share.memory_milli = 1000  # A selector alone would take an instance of any size.


def _policy(text: str) -> str:
    return next((name for name in _names(text) if name in _POLICIES), "")


def _names(text: str) -> list[str]:
    return [name.strip().lower() for name in text.split(",")]


def _positions(entries: list[list[str]], spec: TaskSpec, pod: Pod) -> list[int]:
    """The containers of the entries that have devices.

    Some HAMi releases misplace the empty entries, and older ones leave out the init containers.
    """
    used = [position for position, entry in enumerate(entries) if entry]
    names = {request.name for request in spec.devices if not request.profiles}
    if len(used) == len(names):
        return [at for at in range(len(_containers(pod))) if _request_name(at) in names]
    skipped = 0 if len(entries) > len(pod.spec.containers) else len(pod.spec.init_containers)
    return [position + skipped for position in used]


def _grant(text: str, request: str) -> DeviceGrant:
    match = _GRANT.fullmatch(text.strip())
    if match is None:
        raise ManifestError(
            f"metadata.annotations.{ALLOCATED}: expected uuid,NVIDIA,memMiB,cores, "
            f"not {shown(text)}"
        )
    return DeviceGrant(
        driver=GPU,
        device_id=match[1],
        request=request,
        memory_bytes=int(match[2]) * MIB,
        compute_milli=min(int(match[3]), 100) * 10,
    )


def _match_request(request: DeviceRequest, held: list[DeviceGrant]) -> None:
    """HAMi's own defaults may have given the pod something else than it seems to ask for."""
    request.count = len(held)
    if len({(grant.memory_bytes, grant.compute_milli) for grant in held}) == 1:
        first = held[0]
        share = DeviceShare(memory_bytes=first.memory_bytes, compute_milli=first.compute_milli)
        request.share.CopyFrom(share)
