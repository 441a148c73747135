"""Kubernetes objects, as people would write them."""

import json

GROUP = "scheduling.x-k8s.io/pod-group"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
DRIVER = "gpu.example.com"


def thing(version, kind, name, metadata=None, **rest):
    return {
        "apiVersion": version,
        "kind": kind,
        "metadata": {"name": name, **(metadata or {})},
    } | rest


def node(name, cpu="4", *, labels=None, annotations=None, more=None, **spec):
    resources = {"cpu": cpu, "memory": "16Gi", "pods": "110", **(more or {})}
    labels = {"kubernetes.io/hostname": name, **(labels or {})}
    metadata = {"labels": labels, "annotations": annotations or {}}
    status = {"capacity": resources, "allocatable": resources}
    return thing("v1", "Node", name, metadata, spec=spec, status=status)


def card(uuid, mib=16384, **fields):
    usual = {"count": 10, "devcore": 100, "type": "NVIDIA-Tesla T4", "health": True}
    return {"id": uuid, "devmem": mib} | usual | fields


def hami_node(name, *cards):
    slots = str(sum(each["count"] for each in cards))
    annotations = {"hami.io/node-nvidia-register": json.dumps(cards)}
    return node(name, "64", annotations=annotations, more={"nvidia.com/gpu": slots})


def gpu(count=1, **amounts):
    names = {"mem": "gpumem", "percent": "gpumem-percentage", "cores": "gpucores"}
    limits = {f"nvidia.com/{names[name]}": str(value) for name, value in amounts.items()}
    return {"nvidia.com/gpu": str(count)} | limits


def container(name="main", limits=None, **fields):
    return {"name": name, "image": "app", "resources": {"limits": limits or {}}} | fields


def pod(name, limits=None, *, labels=None, annotations=None, metadata=None, status=None, **spec):
    metadata = {"labels": labels or {}, "annotations": annotations or {}, **(metadata or {})}
    spec = {"containers": [container(limits=limits)]} | spec
    return thing("v1", "Pod", name, metadata, spec=spec, status=status or {})


def priority_class(name, value, **fields):
    return thing("scheduling.k8s.io/v1", "PriorityClass", name, value=value, **fields)


def pod_group(name, minimum):
    return thing("scheduling.x-k8s.io/v1alpha1", "PodGroup", name, spec={"minMember": minimum})


def resource(kind, name, **rest):
    return thing("resource.k8s.io/v1", kind, name, **rest)


def selectors(*expressions):
    return [{"cel": {"expression": expression}} for expression in expressions]


def device_class(name="gpu", **spec):
    spec = {"selectors": selectors(f'device.driver == "{DRIVER}"')} | spec
    return resource("DeviceClass", name, spec=spec)


def resource_slice(node_name, *devices, name=None, pool=None, generation=1, **spec):
    pool = {"name": pool or node_name, "generation": generation, "resourceSliceCount": 1}
    listed = [{"name": each} if isinstance(each, str) else each for each in devices]
    spec = {"driver": DRIVER, "nodeName": node_name, "pool": pool, "devices": listed} | spec
    return resource("ResourceSlice", name or f"{node_name}-{pool['name']}-{generation}", spec=spec)


def claim(name, count=1, class_name="gpu", **exactly):
    exactly = {"deviceClassName": class_name, "count": count} | exactly
    requests = [{"name": "gpus", "exactly": exactly}]
    return resource("ResourceClaim", name, spec={"devices": {"requests": requests}})


def claim_template(name, count=1):
    return resource("ResourceClaimTemplate", name, spec={"spec": claim(name, count)["spec"]})


def using(*claims):
    return [{"name": f"c{i}", "resourceClaimName": name} for i, name in enumerate(claims)]


def disruption_budget(app, **spec):
    spec = {"selector": {"matchLabels": {"app": app}}} | spec
    return thing("policy/v1", "PodDisruptionBudget", app, spec=spec)
