"""PreFilter, Filter and the scores."""

import time

import pytest

from schedsvc.v1.common_pb2 import Requirement, Selector
from schedsvc.v1.node_pb2 import TAINT_EFFECT_NO_SCHEDULE, TAINT_EFFECT_PREFER_NO_SCHEDULE, Taint
from schedsvc.v1.scheduler_service_pb2 import PHASE_RESERVE
from schedsvc.v1.task_pb2 import (
    AffinityTerm,
    NodeTerm,
    PreferredAffinityTerm,
    PreferredNodeTerm,
    SpreadConstraint,
    Toleration,
)
from schedsvc_client import NotFoundError, node, place, task
from tests.core.support import feasible, run

APP = Selector(labels={"app": "a"})


def test_all_nodes_and_no_nodes_differ(client):
    client.register_nodes(node("n"))
    assert client.pre_filter(task()).WhichOneof("candidates") == "all_nodes"
    nowhere = client.pre_filter(task(node_name="other"))
    assert (nowhere.WhichOneof("candidates"), nowhere.node_set.names) == ("node_set", [])
    with client.cycle(task()) as cycle:
        assert (cycle.filter().feasible, cycle.filter([]).feasible) == (["n"], [])


def test_filter_answers_for_the_cluster_as_it_is_now(client):
    client.register_nodes(node("a", cpu=1))
    with client.cycle(task(cpu=1)) as cycle:
        assert cycle.filter().feasible == ["a"]
        run(client, task("t", cpu=1))
        client.register_nodes(node("b", cpu=1))
        assert cycle.filter().feasible == ["b"]


def test_reserve_looks_at_capacity_and_a_task_too_big_for_any_node_is_rejected(client):
    client.register_nodes([node("full", cpu=2, gpus=1), node("small", cpu=1, gpus=1)])
    run(client, task("t", cpu=2, gpus=1))
    assert feasible(client, task(cpu=2, gpus=1)) == []
    assert feasible(client, task(cpu=2, gpus=1), phase=PHASE_RESERVE) == ["full"]
    assert not client.pre_filter(task(cpu=2)).HasField("rejection")
    assert client.pre_filter(task(cpu=3)).rejection.message == "0/2 nodes fit: 2 insufficient cpu"


def test_rejections_are_summed_and_the_nearest_misses_come_with_amounts(client):
    taints = [Taint(key="k", effect=TAINT_EFFECT_NO_SCHEDULE)]
    client.register_nodes(node(f"small-{i}", memory=f"{i}Gi") for i in range(1, 4))
    client.register_nodes([node("tainted", memory="9Gi", taints=taints), node("z", memory="5Gi")])
    run(client, task("t", memory="4Gi"))
    with client.cycle(task(memory="4Gi")) as cycle:
        reply = cycle.filter(max_rejections=2)
        stranger = cycle.filter(["stranger"], max_rejections=1)
    assert reply.summary.message == "0/5 nodes fit: 4 insufficient memory, 1 untolerated taint"
    assert [
        (each.node, each.rejection.message, each.rejection.eviction_could_help)
        for each in reply.rejections
    ] == [
        ("z", "insufficient memory: needs 4Gi, 1Gi available", True),
        ("small-3", "insufficient memory: needs 4Gi, 3Gi available", False),
    ]
    assert stranger.rejections[0].rejection.code == "node_not_found"


@pytest.mark.server(max_cycles=2)
def test_an_ended_or_displaced_cycle_is_not_found(server, client):
    used, displaced = (client.pre_filter(task()).cycle_id for _ in range(2))
    client.filter(used)
    ended = client.pre_filter(task()).cycle_id
    client.end_cycle([ended])
    client.filter(used)
    for cycle_id in (displaced, ended, "made-up"):
        with pytest.raises(NotFoundError):
            client.filter(cycle_id)
    server.restart()
    client.pre_filter(task())
    with pytest.raises(NotFoundError):
        client.filter(used)


@pytest.mark.server(cycle_ttl_ms=1)
def test_an_unused_cycle_expires(client):
    cycle_id = client.pre_filter(task()).cycle_id
    time.sleep(0.01)
    with pytest.raises(NotFoundError):
        client.filter(cycle_id)


def nodes_of(client, count, **spec):
    reply = client.schedule(task(f"t{index}", cpu=1, **spec) for index in range(count))
    return "".join(each.node for each in reply.placements)


@pytest.fixture
def fleet(client):
    zones = {"a": "x", "b": "x", "c": "y"}
    client.register_nodes(node(name, cpu=4, labels={"zone": zones[name]}) for name in "cba")


@pytest.mark.usefixtures("fleet")
@pytest.mark.parametrize(("policy", "order"), [("binpack", "aaaab"), ("spread", "abcab")])
def test_policies_rank_nodes_and_ties_break_by_name(client, policy, order):
    assert nodes_of(client, 5, node_policy=policy) == order


@pytest.mark.usefixtures("fleet")
def test_preferred_node_affinity_outweighs_the_policy_and_rejects_nothing(client):
    in_y = Requirement(key="zone", operator=Requirement.OPERATOR_IN, values=["y"])
    preferred = [PreferredNodeTerm(weight=1, term=NodeTerm(labels=[in_y]))]
    assert nodes_of(client, 5, node_policy="spread", preferred_node_affinity=preferred) == "cccca"


@pytest.mark.parametrize(
    ("tolerations", "order"), [([], "ba"), ([Toleration(key="k", any_value=True)], "ab")]
)
def test_a_node_with_a_soft_taint_is_used_last(client, tolerations, order):
    taints = [Taint(key="k", effect=TAINT_EFFECT_PREFER_NO_SCHEDULE)]
    client.register_nodes([node("a", cpu=1, taints=taints), node("b", cpu=1)])
    assert nodes_of(client, 2, tolerations=tolerations) == order


@pytest.mark.usefixtures("fleet")
def test_preferred_spread_evens_out_zones_until_one_is_full(client):
    soft = [SpreadConstraint(topology_key="zone", max_skew=1, selector=APP, preferred=True)]
    assert nodes_of(client, 11, labels={"app": "a"}, spread=soft) == "acacacacbbb"


@pytest.mark.usefixtures("fleet")
@pytest.mark.parametrize(
    ("weight", "policy", "order"), [(9, "spread", "cc"), (-9, "binpack", "aa")]
)
def test_preferred_task_affinity_attracts_or_repels(client, weight, policy, order):
    client.submit_plan(place(task("resident", cpu=1, labels={"app": "a"}), "c"))
    term = PreferredAffinityTerm(
        weight=weight, term=AffinityTerm(topology_key="zone", selector=APP)
    )
    assert nodes_of(client, 2, node_policy=policy, preferred_affinity=[term]) == order
