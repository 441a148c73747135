"""Objects as the releases of Kubernetes before and after 1.34 write them."""

from tests.kube.conftest import manifests_of
from tests.kube.objects import (
    DRIVER,
    claim,
    container,
    device_class,
    node,
    pod,
    resource,
    resource_slice,
    selectors,
    using,
)

V1BETA1 = {"apiVersion": "resource.k8s.io/v1beta1"}


def test_devices_claims_and_templates_of_v1beta1(feasible):
    def device(speed):
        return {"name": "d", "basic": {"attributes": {"speed": {"int": speed}}}}

    fast = selectors(f'device.attributes["{DRIVER}"].speed > 5')
    request = {"name": "r", "deviceClassName": "gpu", "selectors": fast}
    either = {"name": "r", "deviceClassName": "", "firstAvailable": [request]}
    devices = [
        device_class(),
        resource_slice("slow", device(1)),
        resource_slice("fast", device(9)),
        resource("ResourceClaim", "c", spec={"devices": {"requests": [request]}}),
        resource("ResourceClaimTemplate", "t", spec={"spec": {"devices": {"requests": [either]}}}),
    ]
    cluster = [node("slow"), node("fast"), *(each | V1BETA1 for each in devices)]
    templated = pod("q", resourceClaims=[{"name": "c", "resourceClaimTemplateName": "t"}])
    assert manifests_of(cluster).notes == []
    assert feasible(cluster, pod("p", resourceClaims=using("c")), templated) == {
        "p": ["fast"],
        "q": ["fast"],
    }


def test_a_pod_goes_only_where_the_kubelet_declares_the_feature_that_it_needs(feasible):
    new = node("new")
    new["status"]["declaredFeatures"] = ["RestartAllContainersOnContainerExits", "Other"]
    rules = [{"action": "RestartAllContainers", "exitCodes": {"operator": "In", "values": [1]}}]
    assert manifests_of([new]).notes == []
    assert feasible(
        [node("old"), new],
        pod("plain", hostUsers=False),
        pod("restarts", initContainers=[container("i", restartPolicyRules=rules)]),
        pod("host", hostUsers=False, hostNetwork=True),
    ) == {"plain": ["new", "old"], "restarts": ["new"], "host": []}


def test_a_pod_holds_its_old_size_while_it_shrinks_and_what_comes_with_its_claims(feasible):
    claimed = {
        "containers": ["a", "b"],
        "mapping": [{"name": "cpu", "quantity": "2"}],
        "overhead": [{"name": "cpu", "perPod": "500m", "perContainer": "250m"}],
    }
    old_size = {"resources": {"requests": {"cpu": "3"}}}
    cluster = [
        node("a"),
        node("b"),
        pod("shrinks", nodeName="a", resources={"requests": {"cpu": "1"}}, status=old_size),
        pod("claims", nodeName="b", status={"nodeAllocatableResourceClaimStatuses": [claimed]}),
    ]
    found = feasible(cluster, pod("one", {"cpu": 1}), pod("more", {"cpu": "1001m"}))
    assert found == {"one": ["a", "b"], "more": []}


def test_newer_constraints_that_are_not_judged_are_named(judge):
    derived = claim("c", derivedAttributes=[{"name": "a/b", "expression": "1"}])
    tolerations = [{"key": "tier", "operator": "Gt", "value": "5"}]
    verdicts = judge(
        [node("a"), device_class(), derived],
        pod("p", tolerations=tolerations),
        pod("q", resourceClaims=using("c")),
        pod("r", workloadRef={"name": "w", "podGroup": "g"}),
    )
    assert [list(verdicts[name].caveats) for name in "pqr"] == [
        ["not judged: toleration of tier (the operator Gt)"],
        ["not judged: claim default/c (derived attributes)"],
        ["not judged: its workloadRef"],
    ]
