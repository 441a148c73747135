"""What `simulate` makes of disruption budgets, nominated pods and a gang's finished pods."""

import pytest

from schedsvc_kube.apply import apply
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.simulate import simulate
from schedsvc_kube.staging import stage_dump, stage_live
from tests.kube.conftest import manifests_of
from tests.kube.objects import GROUP, disruption_budget, node, pod, pod_group, thing

WEB = [pod(f"web-{n}", {"cpu": 1}, labels={"app": "web"}, nodeName="a") for n in range(4)]
NEEDS_TWO = pod("urgent", {"cpu": 2}, priority=9)


@pytest.fixture
def outcome(client):
    def of(cluster, *pods):
        given, dump = manifests_of(pods), manifests_of(cluster)
        return simulate(stage_dump(client, given, dump, all_replicas=True))

    return of


def from_a_cluster(budget, generation=1, **status):
    budget["metadata"] |= {"uid": "1", "generation": generation}
    return budget | {"status": {"observedGeneration": 1, **status}}


@pytest.mark.parametrize(
    ("budgets", "placed"),
    [
        ([disruption_budget("web", minAvailable=2)], True),
        ([disruption_budget("web", minAvailable=3)], False),
        ([disruption_budget("web", minAvailable="51%")], False),
        ([disruption_budget("web", maxUnavailable="26%")], True),
        ([disruption_budget("web", maxUnavailable=1)], False),
        ([disruption_budget("web")], False),
        ([disruption_budget("other", maxUnavailable=0)], True),
        ([disruption_budget("web", maxUnavailable=0, selector=None)], True),
        ([disruption_budget("web", maxUnavailable=0, selector={})], False),
        ([disruption_budget(name, minAvailable=0, selector={}) for name in "ab"], False),
        ([from_a_cluster(disruption_budget("web", maxUnavailable=2), expectedPods=4)], True),
        ([from_a_cluster(disruption_budget("web", maxUnavailable=2), expectedPods=5)], False),
        ([from_a_cluster(disruption_budget("web", minAvailable=0), generation=2)], False),
    ],
)
def test_victims_are_taken_only_if_the_eviction_api_would_let_all_go(outcome, budgets, placed):
    found = outcome([node("a"), *WEB, *budgets], NEEDS_TWO)
    assert (len(found.placements), len(found.evictions)) == ((1, 2) if placed else (0, 0))


@pytest.mark.parametrize(
    ("phase", "policy", "placed"),
    [("Pending", None, True), ("Running", None, False), ("Running", "AlwaysAllow", True)],
)
def test_a_pod_that_is_not_ready(outcome, phase, policy, placed):
    status = {"phase": phase, "conditions": [{"type": "Ready", "status": "False"}]}
    sick = pod("web", {"cpu": 4}, labels={"app": "web"}, nodeName="a", status=status)
    budget = disruption_budget("web", minAvailable=1, unhealthyPodEvictionPolicy=policy)
    assert bool(outcome([node("a"), sick, budget], NEEDS_TWO).placements) == placed


def test_a_budget_binds_a_live_server_whether_it_is_applied_or_only_given(client):
    def reason(*more):
        stage = stage_live(client, manifests_of([NEEDS_TWO, *more]), all_replicas=True)
        return simulate(stage).unplaced.get("default/urgent", "")

    budget = disruption_budget("web", maxUnavailable=1)
    apply(client, manifests_of([node("a"), *WEB]))
    assert "default/web" in reason(budget)
    assert not reason()
    apply(client, manifests_of([budget]))
    assert "default/web" in reason()


@pytest.mark.parametrize("bound", ["101%", "half", -1, 1.5, True])
def test_a_bound_that_is_no_number_or_percentage_is_refused(outcome, bound):
    with pytest.raises(ManifestError, match=r"default/web: spec\.minAvailable: expected a number"):
        outcome([disruption_budget("web", minAvailable=bound)], NEEDS_TWO)


@pytest.mark.parametrize(("priority", "placed"), [(5, False), (6, True)])
def test_a_nomination_binds_pods_of_no_higher_priority(outcome, priority, placed):
    nominee = pod("nominee", {"cpu": 4}, priority=5, status={"nominatedNodeName": "a"})
    found = outcome([node("a"), nominee], pod("p", {"cpu": 1}, priority=priority))
    assert (bool(found.placements), found.evictions) == (placed, {})


@pytest.mark.parametrize(("owner", "placed"), [("train", True), ("earlier-run", False)])
def test_a_retried_rank_needs_no_peer_that_has_succeeded(outcome, owner, placed):
    def rank(name, job, **more):
        owners = [{"kind": "Job", "name": job, "controller": True}]
        return pod(name, labels={GROUP: "g"}, metadata={"ownerReferences": owners}, **more)

    done = rank("done", owner, nodeName="a", status={"phase": "Succeeded"})
    cluster = [node("a"), pod_group("g", 3), done, rank("runs", "train", nodeName="a")]
    assert bool(outcome(cluster, rank("retry", "train")).placements) == placed


def test_replicas_are_spread_over_zones_and_nodes_but_keep_off_a_node_to_avoid(outcome):
    zone = "topology.kubernetes.io/zone"
    nodes = [node(name, labels={zone: name[0]}) for name in ("a1", "a2", "b1", "b2")]
    nodes.append(
        node("c1", labels={zone: "c"}, taints=[{"key": "k", "effect": "PreferNoSchedule"}])
    )
    template = pod("", {"cpu": "100m"}, labels={"app": "db"})
    spec = {"replicas": 12, "template": {part: template[part] for part in ("metadata", "spec")}}
    placed = outcome(nodes, thing("apps/v1", "StatefulSet", "db", spec=spec)).placements
    assert sorted(placed.values()) == sorted(["a1", "a2", "b1", "b2"] * 3)
