"""Static MIG resources, and HAMi's MIG mode."""

import json

import msgspec

from schedsvc.v1.device_pb2 import DeviceGrant
from schedsvc_client import GPU, queue
from schedsvc_kube.objects import Pod
from schedsvc_kube.staging import stage_dump
from schedsvc_kube.translate.gpu_pods import placement_annotations
from tests.kube.conftest import manifests_of
from tests.kube.objects import card, gpu, hami_node, node, pod

SMALL = "nvidia.com/mig-1g.10gb"


def mig_card(uuid):
    def profile(name, mib, core, size, starts):
        placements = [{"start": start, "size": size} for start in starts]
        return {"name": name, "memoryMB": mib, "core": core, "placements": placements}

    profiles = [
        profile("1g.5gb", 4864, 14, 1, range(7)),
        profile("3g.20gb", 19968, 42, 4, (0, 4)),
        profile("7g.40gb", 40192, 100, 8, (0,)),
    ]
    return card(uuid, 40960, count=7, mode="mig", migProfiles=profiles)


def tasks_of(client, cluster, *pods):
    stage = stage_dump(client, manifests_of(pods), manifests_of(cluster), all_replicas=False)
    return [each.task for each in stage.candidates]


def test_static_instances_count_as_parts_of_a_gpu(client):
    pods = [pod(f"p{index}", {SMALL: "1"}) for index in range(16)]
    cluster = [node("n", more={SMALL: "16", "nvidia.com/mig-7g.80gb": "1"})]
    *tasks, whole = tasks_of(client, cluster, *pods, pod("whole", gpu()))
    assert not client.schedule(whole).placements
    client.put_queues(queue("default", limit={GPU: 2}))
    assert len(client.schedule(tasks).placements) == 14


def test_a_pod_gets_the_smallest_instance_and_hami_is_told_its_place(client):
    manifest = pod("p", gpu(mem=8000))
    [wanted] = tasks_of(client, [hami_node("n", mig_card("GPU-a"))], manifest)
    [placed] = client.schedule(wanted).placements
    told = placement_annotations(msgspec.convert(manifest, Pod), "n", placed.devices, 0)
    assert told["hami.io/vgpu-devices-allocated"] == "GPU-a,NVIDIA,19968,42:;"
    assert json.loads(told["hami.io/vgpu-mig-allocations"]) == [
        {
            "containerIndex": 0,
            "deviceIndex": 0,
            "gpuUUID": "GPU-a",
            "profile": "3g.20gb",
            "placement": {"start": 4, "size": 4},
        }
    ]


def test_bound_instances_modes_and_card_ids_limit_the_choice(feasible):
    held = DeviceGrant(device_id="GPU-a/1g.5gb/1+1", request="container-0", memory_bytes=2**32)
    told = placement_annotations(msgspec.convert(pod("old"), Pod), "mig", [held], 0)
    cluster = [
        hami_node("mig", mig_card("GPU-a")),
        hami_node("core", card("GPU-b", 40960)),
        pod("old", gpu(mem=4000), annotations=told, nodeName="mig"),
    ]
    assert feasible(
        cluster,
        pod("any", gpu(mem=8000)),
        pod("whole", gpu()),
        pod("only-mig", gpu(mem=8000), annotations={"nvidia.com/vgpu-mode": "mig"}),
        pod("two-halves", gpu(2, mem=8000), annotations={"nvidia.com/vgpu-mode": "mig"}),
        pod("only-core", gpu(mem=8000), annotations={"nvidia.com/vgpu-mode": "hami-core"}),
        pod("not-a", gpu(mem=8000), annotations={"nvidia.com/nouse-gpuuuid": "GPU-a"}),
    ) == {
        "any": ["core", "mig"],
        "whole": ["core"],
        "only-mig": ["mig"],
        "two-halves": [],
        "only-core": ["core"],
        "not-a": ["core"],
    }
