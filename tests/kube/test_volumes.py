"""Volumes in files, beyond what kube-scheduler's recorded verdicts cover."""

import json

from tests.kube.bridge.cluster import controller
from tests.kube.objects import node, pod, thing
from tests.kube.storage_objects import (
    CSI,
    ZONE,
    claim_templates,
    csi_driver,
    csi_node,
    ephemeral,
    local_class,
    local_volume,
    mounting,
    persistent_volume,
    storage_capacity,
    storage_class,
    volume_claim,
)

NODES = [node("a", labels={ZONE: "east"}), node("b", labels={ZONE: "west"})]
EBS = "ebs.csi.aws.com"


def stateful_set(count, *claim):
    templates = claim_templates(*claim)
    return controller("StatefulSet", "db", count, pod(""), volumeClaimTemplates=templates)


def test_hand_written_claims_get_what_a_control_plane_would_give_them(feasible):
    cluster = [
        *NODES,
        storage_class("usual", default=True, zones=["west"]),
        storage_class("at-once", zones=["east"], volumeBindingMode="Immediate"),
        persistent_volume("named", where=(ZONE, "east")),
    ]
    assert feasible(
        cluster,
        volume_claim("plain"),
        volume_claim("immediate", "at-once"),
        volume_claim("naming", "", volumeName="named"),
        volume_claim("rival", ""),
        *(pod(name, volumes=mounting(name)) for name in ("plain", "immediate", "naming", "rival")),
        pod("scratch", volumes=ephemeral()),
        stateful_set(3, "at-once"),
    ) == {
        "plain": ["b"],
        "immediate": ["a"],
        "naming": ["a"],
        "rival": [],
        "scratch": ["b"],
        "db": ["a"],
    }


def test_the_claims_of_one_pod_must_fit_a_capacity_together(feasible):
    capacities = [storage_capacity("lvm", "a", "10Gi"), storage_capacity("lvm", "b", "12Gi")]
    cluster = [*NODES, storage_class("lvm"), csi_driver(storageCapacity=True), *capacities]
    claims = [volume_claim(name, "lvm", "6Gi") for name in "xy"]
    assert feasible(cluster, *claims, pod("p", volumes=mounting("x", "y"))) == {"p": ["b"]}


def test_in_tree_disks_and_slow_detaches_count_towards_a_drivers_limit(feasible):
    def ebs(name):
        return [{"name": "disk", "awsElasticBlockStore": {"volumeID": name}}]

    detaching = thing(
        "storage.k8s.io/v1",
        "VolumeAttachment",
        "stuck",
        {"deletionTimestamp": "2026-01-01T00:00:00Z"},
        spec={"attacher": EBS, "nodeName": "b"},
    )
    old_zone = ("failure-domain.beta.kubernetes.io/zone", "east")
    cluster = [
        *NODES,
        node("c", labels={ZONE: "east"}),
        *(csi_node(name, 1, EBS) for name in "abc"),
        detaching,
        pod("running", nodeName="a", volumes=ebs("first")),
        persistent_volume("old", where=old_zone, awsElasticBlockStore={"volumeID": "old"}),
        volume_claim("old", volumeName="old"),
    ]
    pods = pod("inline", volumes=ebs("second")), pod("claimed", volumes=mounting("old"))
    assert feasible(cluster, *pods) == {"inline": ["c"], "claimed": ["c"]}


def test_an_inline_disk_is_shared_on_a_node_only_by_readers(feasible):
    def iscsi(iqn, read_only):
        return [{"name": "disk", "iscsi": {"iqn": iqn, "readOnly": read_only}}]

    cluster = [
        *NODES,
        pod("reader", nodeName="a", volumes=iscsi("x", True), metadata={"namespace": "other"}),
        pod("writer", nodeName="b", volumes=iscsi("x", False)),
    ]
    assert feasible(
        cluster,
        pod("reads", volumes=iscsi("x", True)),
        pod("writes", volumes=iscsi("x", False)),
        pod("another", volumes=iscsi("y", False)),
    ) == {"reads": ["a"], "writes": [], "another": ["a", "b"]}


def test_a_dump_without_storage_leaves_claims_unjudged(judge):
    verdict = judge(NODES, pod("p", volumes=mounting("data")))["p"]
    assert verdict.feasible == ["a", "b"]
    assert "not judged: volume v0 (no PersistentVolume or StorageClass" in verdict.message


def test_simulate_gives_each_replica_a_disk_of_its_own(run, saved):
    disks = [
        local_volume("a1", "a"),
        local_volume("b1", "b", "5Gi"),
        local_volume("b2", "b", "5Gi"),
    ]
    dump, given = saved(*NODES, local_class(), *disks), saved(stateful_set(3, "local", "2Gi"))
    _, output, _ = run("simulate", "--cluster", dump, "-f", given, "-o", "json")
    outcome = json.loads(output)
    assert list(outcome["placements"].values()) == ["b", "b"]
    assert "2 insufficient storage of class local" in outcome["unplaced"]["default/db-2"]


def test_applied_storage_serves_later_questions_and_is_not_changed_by_them(run, saved, server):
    def ask(*objects):
        _, output, _ = run(
            "explain", "--server", server.address, "-f", saved(*objects), "-o", "json"
        )
        return {key: each["feasible"] for key, each in json.loads(output).items()}

    def apply(*objects):
        assert run("apply", "--server", server.address, "-f", saved(*objects))[0] == 0

    apply(storage_class("usual", default=True), csi_node("a", 0), local_volume("b1", "b"))
    apply(*NODES)
    assert ask(pod("p", volumes=ephemeral())) == {"default/p": ["b"]}, f"a attaches no {CSI}"
    assert ask(pod("p", volumes=ephemeral("local"))) == {"default/p": ["b"]}
    assert server.client().list_volumes() == []
    apply(local_volume("b1", "b"), volume_claim("data", "local", volumeName="b1"))
    assert ask(pod("p", volumes=ephemeral("local"))) == {"default/p": []}
    again = volume_claim("data", "local"), pod("p", volumes=mounting("data"))
    assert ask(*again) == {"default/p": ["b"]}


def test_a_bad_template_names_its_pod_and_field(run, saved):
    given = saved(pod("p", volumes=ephemeral("local", "lots")))
    status, _, errors = run("explain", "--cluster", saved(*NODES, local_class()), "-f", given)
    assert status == 1
    assert "Pod default/p: PersistentVolumeClaim default/p-tmp: spec.resources.requests" in errors
