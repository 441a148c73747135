"""Volumes of each kind, beside the real kube-controller-manager."""

import collections

import pytest

from tests.kube.bridge.cluster import controller, eventually
from tests.kube.bridge.provisioner import SELECTED_NODE, VOLUME_CLAIMS, provisioning
from tests.kube.objects import GROUP, node, pod, pod_group, priority_class
from tests.kube.storage_objects import (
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

ZONES = {"a": "east", "b": "east", "c": "west"}
NFS = {"server": "nfs.invalid", "path": "/"}


@pytest.fixture
def zoned(live_cluster):
    """At the end, every bound pod must have bound claims, whose volumes its node reaches."""
    cluster = live_cluster
    cluster.create(*(node(name, labels={ZONE: zone}) for name, zone in ZONES.items()))
    cluster.clears(VOLUME_CLAIMS)
    yield cluster
    bound = volumes_of(cluster)
    for each in (each for each in cluster.pods() if "nodeName" in each["spec"]):
        labels = cluster.node(each["spec"]["nodeName"])["metadata"]["labels"]
        for mounted in each["spec"]["volumes"]:
            made = "ephemeral" in mounted and f"{each['metadata']['name']}-{mounted['name']}"
            if claim := made or mounted.get("persistentVolumeClaim", {}).get("claimName"):
                spec = cluster.api.call("GET", f"/api/v1/persistentvolumes/{bound[claim]}")["spec"]
                assert spec["claimRef"]["name"] == claim
                if "nodeAffinity" in spec:
                    (term,) = spec["nodeAffinity"]["required"]["nodeSelectorTerms"]
                    assert all(labels[e["key"]] in e["values"] for e in term["matchExpressions"])


def volumes_of(cluster):
    claims = cluster.api.call("GET", VOLUME_CLAIMS)["items"]
    return {
        c["metadata"]["name"]: c["spec"]["volumeName"] for c in claims if "volumeName" in c["spec"]
    }


def stateful_set(name, count, *claim, template=None):
    return controller(
        "StatefulSet",
        name,
        count,
        template or pod(""),
        podManagementPolicy="Parallel",
        volumeClaimTemplates=claim_templates(*claim) if claim else [],
    )


def await_one_pending(cluster, app, count, text):
    """Returns the nodes of the others."""
    running = cluster.await_running(app, count - 1)
    (left,) = {f"{app}-{index}" for index in range(count)} - running.keys()
    cluster.await_reason(left, text)
    return sorted(running.values())


def test_stateful_sets_get_volumes_of_each_kind(zoned, bridge):
    zoned.create(
        local_class(),
        *(local_volume(name, name[0]) for name in ("a1", "c1", "c2")),
        stateful_set("local", 4, "local"),
        persistent_volume("static", "premade", labels={ZONE: "west"}),
        stateful_set("static", 1, "premade"),
        storage_class("zonal", default=True, zones=["west"]),
        stateful_set("zonal", 2, None),
        stateful_set("scratch", 2, template=pod("", volumes=ephemeral("zonal"))),
    )
    with provisioning(zoned), bridge():
        full = "insufficient storage of class local"
        assert await_one_pending(zoned, "local", 4, full) == ["a", "c", "c"]
        for app, count in (("static", 1), ("zonal", 2), ("scratch", 2)):
            assert set(zoned.await_running(app, count).values()) == {"c"}
        zoned.create(local_volume("b1", "b"))
        before = zoned.await_running("local", 4)
        name = next(name for name, host in before.items() if host == "b")
        uid = zoned.pod(name)["metadata"]["uid"]
        zoned.remove_pod(name)
        assert zoned.await_running("local", 4) == before
        assert zoned.pod(name)["metadata"]["uid"] != uid


def test_capacity_and_attach_limits_hold_while_volumes_are_being_made(zoned, bridge):
    zoned.create(
        csi_driver(storageCapacity=True),
        storage_class("lvm"),
        *(storage_capacity("lvm", *each) for each in (("a", "5Gi"), ("b", "1Gi"), ("c", "9Gi"))),
        csi_node("c", 1),
        stateful_set("db", 4, "lvm", "2Gi"),
    )

    def selected():
        claims = zoned.api.call("GET", VOLUME_CLAIMS)["items"]
        nodes = (claim["metadata"].get("annotations", {}).get(SELECTED_NODE) for claim in claims)
        return collections.Counter(nodes) == {"a": 2, "c": 1, None: 1}

    with bridge():
        eventually(selected)
        assert zoned.bound() == {}
    # A bridge that starts afresh takes up the wait.
    with provisioning(zoned), bridge():
        assert await_one_pending(zoned, "db", 4, "1 volume limit of") == ["a", "a", "c"]


def test_a_pod_moves_on_from_a_node_for_which_provisioning_fails(zoned, bridge):
    zoned.create(storage_class("zonal", zones=["east"]), stateful_set("db", 1, "zonal"))
    with provisioning(zoned, broken_nodes=["a"]) as provisioner, bridge():
        assert zoned.await_running("db", 1) == {"db-0": "b"}
        assert provisioner.refusals == 1
        zoned.await_event("db-0", "FailedScheduling", "provisioning for claim default/data-db-0")


def test_a_gang_takes_no_disk_until_each_member_can_have_one(zoned, bridge):
    member = pod("", {"cpu": 3}, labels={GROUP: "ranks"}, volumes=mounting("shared"))
    zoned.create(
        local_class(),
        storage_class("files", "kubernetes.io/no-provisioner"),
        persistent_volume("nfs", "files", accessModes=["ReadWriteMany"], nfs=NFS),
        volume_claim("shared", "files", mode="ReadWriteMany"),
        local_volume("a1", "a"),
        local_volume("b1", "b"),
        pod_group("ranks", 3),
        stateful_set("rank", 3, "local", template=member),
    )
    with bridge():
        eventually(lambda: len(zoned.pods()) == 3)
        zoned.await_reason("rank-2", "2 of 3 tasks found a place")
        assert volumes_of(zoned) == {}
        zoned.create(local_volume("c1", "c"))
        assert sorted(zoned.await_running("rank", 3).values()) == ["a", "b", "c"]
        assert sorted(volumes_of(zoned).values()) == ["a1", "b1", "c1", "nfs"]


def test_a_read_write_once_pod_claim_goes_to_the_higher_priority(zoned, bridge):
    mode = "ReadWriteOncePod"
    user = pod("", volumes=mounting("data"))
    zoned.create(
        persistent_volume("only", accessModes=[mode]),
        volume_claim("data", "", mode=mode),
        priority_class("urgent", 100),
        stateful_set("low", 2, template=user),
    )
    with bridge():
        await_one_pending(zoned, "low", 2, "volume default/data in use by another task")
        zoned.create(pod("high", volumes=mounting("data"), priorityClassName="urgent"))
        zoned.await_node("high")
        assert list(zoned.bound()) == ["high"]
