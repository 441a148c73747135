"""HAMi's shared GPUs and the plain device plugin's whole ones, from manifests."""

import pytest

from schedsvc_kube.errors import ManifestError
from schedsvc_kube.simulate import simulate
from schedsvc_kube.staging import stage_dump
from tests.kube.conftest import manifests_of
from tests.kube.objects import card, container, gpu, hami_node, node, pod

REGISTER = "hami.io/node-nvidia-register"
ALLOCATED = "hami.io/vgpu-devices-allocated"


def plain_node(name, count):
    return node(name, more={"nvidia.com/gpu": str(count)})


def test_hami_and_plain_nodes_in_one_cluster(feasible):
    cluster = [hami_node("hami", card("g0")), plain_node("plain", 2), node("none")]
    assert feasible(
        cluster,
        pod("one", gpu()),
        pod("two", gpu(2)),
        pod("zero", gpu(0)),
        pod("mib", gpu(mem=16384)),
        pod("too-much", gpu(mem=16385)),
        pod("percent", gpu(percent=50)),
        pod("cores", gpu(cores=30)),
        pod("only-memory", {"nvidia.com/gpumem": "3k"}),
    ) == {
        "one": ["hami", "plain"],
        "two": ["plain"],
        "zero": ["hami", "none", "plain"],
        "mib": ["hami"],
        "too-much": [],
        "percent": ["hami"],
        "cores": ["hami"],
        "only-memory": ["hami"],
    }


def test_plain_nodes_count_as_kube_scheduler_does(feasible):
    cluster = [plain_node("half", 4), plain_node("over", 2)]
    cluster += [pod("a", gpu(2), nodeName="half"), pod("b", gpu(3), nodeName="over")]
    assert feasible(
        cluster,
        pod("cpu"),
        pod("in-turn", gpu(2), initContainers=[container("init", gpu(2))]),
        pod("sidecar", gpu(2), initContainers=[container("s", gpu(), restartPolicy="Always")]),
    ) == {"cpu": ["half", "over"], "in-turn": ["half"], "sidecar": []}


@pytest.mark.parametrize(
    "registration",
    [
        '[{"id":"g0","count":10,"devmem":1000,"devcore":100,"type":"T4","health":true},'
        '{"id":"g1","index":1,"count":10,"devmem":9000,"devcore":100,"type":"T4"}]',
        "g0,10,1000,100,T4,0,true:g1,10,9000,100,T4,0,false:",
        "g0,10,1000,100,T4,0,true,0,hami-core:g1,10,9000,100,T4,0,false,1,hami-core:",
    ],
)
def test_both_registration_formats_and_a_missing_health(judge, registration):
    cluster = [node("a", annotations={REGISTER: registration})]
    verdicts = judge(cluster, pod("small", gpu(mem=1000)), pod("big", gpu(mem=1001)))
    assert (verdicts["small"].feasible, verdicts["big"].feasible) == (["a"], [])
    assert "health" in verdicts["big"].message


@pytest.mark.parametrize("registration", ["g0,10", "[{", '[{"id":"g","devmem":"x"}]', "[{}]"])
def test_a_damaged_registration_is_named(judge, registration):
    with pytest.raises(ManifestError, match=f"Node a: metadata.annotations.{REGISTER}"):
        judge([node("a", annotations={REGISTER: registration})], pod("p"))


def test_annotations_narrow_the_choice(feasible):
    def choosing(name, value, count=1):
        return pod(name, gpu(count, mem=1), annotations={f"nvidia.com/{name}": value})

    t4 = hami_node("t4", card("t0"), card("t1", numa=1))
    a100 = hami_node("a100", card("a0", type="NVIDIA-A100"), card("a1", type="NVIDIA-A100"))
    assert feasible(
        [t4, a100],
        choosing("use-gputype", "h100, a100"),
        choosing("nouse-gputype", "A100"),
        choosing("use-gpuuuid", "t1"),
        choosing("nouse-gpuuuid", "t1", 2),
        choosing("numa-bind", "true", 2),
    ) == {
        "use-gputype": ["a100"],
        "nouse-gputype": ["t4"],
        "use-gpuuuid": ["t4"],
        "nouse-gpuuuid": ["a100"],
        "numa-bind": ["a100"],
    }


@pytest.mark.parametrize(
    ("limits", "init", "recorded"),
    [
        (gpu(mem=6000, cores=100), [], "g1,NVIDIA,6000,100:;"),
        (gpu(mem=6000, cores=100), [container("init")], ";g1,NVIDIA,6000,100:;"),
        (gpu(mem=6000, cores=100), [container("init")], "g1,NVIDIA,6000,100:;"),
        (gpu(), [], "g1,NVIDIA,6000,100:;"),
        ({}, [], "g1,NVIDIA,6000,100:;"),
        (gpu(mem=6000, cores=100), [container("init")], ",,0,0:;g1,NVIDIA,6000,100:;"),
        (gpu(mem=6000, cores=100), [container("init")], "g1,NVIDIA,6000,100:;;,,0,0:;"),
    ],
)
def test_a_bound_pod_holds_what_its_annotation_says(client, feasible, limits, init, recorded):
    resident = pod(
        "r", limits, nodeName="a", initContainers=init, annotations={ALLOCATED: recorded}
    )
    on = {
        uuid: pod(uuid, gpu(mem=1), annotations={"nvidia.com/use-gpuuuid": uuid})
        for uuid in ("g0", "g1")
    }
    verdicts = feasible([hami_node("a", card("g0"), card("g1")), resident], *on.values())
    assert verdicts == {"g0": ["a"], "g1": []}
    used = [device.memory_bytes.now >> 20 for device in client.get_node("a").usage.devices]
    assert used == [0, 6000]


def test_init_containers_run_in_turn(feasible):
    def three(**fields):
        return [container(f"i{n}", gpu(mem=10240), **fields) for n in range(3)]

    assert feasible(
        [hami_node("a", card("g0"), card("g1"))],
        pod("init", initContainers=three()),
        pod("sidecars", initContainers=three(restartPolicy="Always")),
        pod("main", containers=three()),
    ) == {"init": ["a"], "sidecars": [], "main": []}


@pytest.mark.parametrize(("slots", "placed"), [(30, 23), (10, 10)])
def test_a_card_takes_as_many_shares_as_its_memory_and_slots_allow(client, slots, placed):
    pods = manifests_of([pod(f"p{n}", gpu(mem=2000)) for n in range(24)])
    cluster = manifests_of([hami_node("a", card("g", 46068, count=slots))])
    outcome = simulate(stage_dump(client, pods, cluster, all_replicas=True))
    assert (len(outcome.placements), len(outcome.unplaced)) == (placed, 24 - placed)


def test_cordoned_and_remote_cards_take_no_new_pod(feasible):
    cordoned = hami_node("a", card("g0"), card("g1"), card("g2"), card("g3", mode="remote"))
    cordoned["metadata"]["annotations"]["hami.io/device-cordon"] = "g0, ,g2 ,unknown"
    pods = (pod(f"g{n}", gpu(), annotations={"nvidia.com/use-gpuuuid": f"g{n}"}) for n in range(4))
    assert feasible([cordoned], *pods) == {"g0": [], "g1": ["a"], "g2": [], "g3": []}


@pytest.mark.parametrize("asked", [gpu(percent=0), gpu(percent=0, cores=10), gpu(mem=0, percent=0)])
def test_a_share_of_no_memory_means_all_of_it(feasible, asked):
    cluster = [hami_node("used", card("g0")), hami_node("idle", card("g1"))]
    cluster.append(pod("resident", gpu(mem=1), nodeName="used"))
    assert feasible(cluster, pod("p", asked)) == {"p": ["idle"]}


def test_memory_without_a_count_holds_no_card_once_the_webhook_has_passed(feasible):
    resident = pod("r", {"nvidia.com/gpumem": "16384"}, nodeName="a", metadata={"uid": "1"})
    assert feasible([hami_node("a", card("g0")), resident], pod("p", gpu())) == {"p": ["a"]}


def test_mutex_needs_an_unused_card_that_is_large_enough_and_keeps_only_its_share(feasible):
    mutex = {"hami.io/gpu-scheduler-policy": "binpack, mutex"}
    cluster = [hami_node("used", card("g0")), hami_node("idle", card("g1"))]
    cluster.append(hami_node("small", card("g2", 500)))
    cluster.append(pod("resident", gpu(mem=1), nodeName="used", annotations=mutex))
    alone, joins = pod("alone", gpu(mem=1000), annotations=mutex), pod("joins", gpu(mem=1000))
    assert feasible(cluster, alone, joins) == {"alone": ["idle"], "joins": ["idle", "used"]}


def test_mutex_evicts_every_user_of_one_card(client):
    mutex = {"hami.io/gpu-scheduler-policy": "mutex"}
    residents = [pod(name, gpu(mem=1), nodeName="a") for name in ("r", "s")]
    urgent = manifests_of([pod("p", gpu(mem=1), annotations=mutex, priority=9)])
    cluster = manifests_of([hami_node("a", card("g")), *residents])
    outcome = simulate(stage_dump(client, urgent, cluster, all_replicas=True))
    assert list(outcome.evictions) == ["default/r", "default/s"]
