"""Partitions, consumable capacity and networked devices, as the API server stores them."""

from tests.kube.objects import claim, device_class, node, pod, resource_slice, selectors, using


def users(*claims):
    return [pod(name, resourceClaims=using(name)) for name in claims]


def allocation(cluster, name):
    return cluster.claim(name)["status"]["allocation"]


def test_partitions_are_allocated_within_their_counters(cluster, bridge):
    def counters(slices):
        return {f"slice-{each}": {"value": "1"} for each in slices}

    def partition(slices):
        consumed = [{"counterSet": "card", "counters": counters(slices)}]
        size = {"size": {"int": len(slices)}}
        return {"name": f"at-{slices}", "attributes": size, "consumesCounters": consumed}

    def sized(name, size):
        return claim(name, selectors=selectors(f"device.attributes[device.driver].size == {size}"))

    card = [{"name": "card", "counters": counters("012")}]
    partitions = resource_slice("a", *map(partition, ["0", "1", "2", "01"]), sharedCounters=card)
    cluster.create(node("a"), device_class(), partitions)
    cluster.create(sized("small", 1), sized("large", 2), sized("late", 1))
    with bridge():
        for name, device in (("small", "at-2"), ("large", "at-01")):
            cluster.create(*users(name))
            cluster.await_node(name)
            assert allocation(cluster, name)["devices"]["results"][0]["device"] == device
        cluster.create(*users("late"))
        cluster.await_reason("late", "insufficient gpu")


def test_a_tainted_networked_device_is_shared_by_capacity(cluster, bridge):
    rack = [{"matchExpressions": [{"key": "rack", "operator": "In", "values": ["r1"]}]}]
    policy = {"default": "10G", "validValues": ["10G", "20G"]}
    link = {
        "name": "link",
        "allowMultipleAllocations": True,
        "capacity": {"speed": {"value": "40G", "requestPolicy": policy}},
        "taints": [{"key": "beta", "effect": "NoExecute"}],
    }
    fabric = resource_slice(
        None, link, name="s", pool="r1", nodeSelector={"nodeSelectorTerms": rack}
    )
    tolerations = [{"key": "beta", "operator": "Exists"}]
    asked = {"capacity": {"requests": {"speed": "11G"}}, "tolerations": tolerations}
    cluster.create(node("a"), node("b", labels={"rack": "r1"}), device_class(), fabric)
    cluster.create(*(claim(name, **asked) for name in "pqr"), *users("p", "q"))
    with bridge():
        assert cluster.await_node("p") == cluster.await_node("q") == "b"
        cluster.create(*users("r"))
        cluster.await_reason("r", "insufficient gpu")
    written = allocation(cluster, "p")
    [result] = written["devices"]["results"]
    assert written["nodeSelector"] == {"nodeSelectorTerms": rack}
    assert (result["consumedCapacity"], result["tolerations"]) == ({"speed": "20G"}, tolerations)
