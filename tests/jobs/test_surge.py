"""Successors that start first, scaling that spares healthy replicas, and drains under a budget."""

import pytest

from schedsvc_client import InvalidArgumentError, disruption_budget, task
from tests.jobs.support import HOUR, web

LABELLED = task(cpu=1, labels={"app": "web"})


@pytest.fixture
def fleet(bare_fleet):
    return bare_fleet


def test_an_update_stops_each_replica_only_once_its_successor_is_healthy(fleet):
    fleet.add_nodes(1)
    fleet.run(web(max_surge=2))
    fleet.client.put_job(web("v2", max_surge=2))
    assert fleet.replicas() == ["0:v1", "0:v2 canary", "1:v1", "1:v2 canary", "2:v1"]
    assert (fleet.counts().successors, fleet.counts().canaries) == (2, 0)
    successor = fleet.replica(1, canary=True)
    fleet.report(successor, "running")
    assert fleet.replicas("stopping") == []
    fleet.report(successor, "running", healthy=True)
    assert fleet.replicas("stopping") == ["1:v1"]
    assert fleet.replica(1).id == successor.id
    assert fleet.replicas() == ["0:v1", "0:v2 canary", "1:v2", "2:v1", "2:v2 canary"]
    fleet.converge()
    assert fleet.replicas() == ["0:v2", "1:v2", "2:v2"]


def test_a_successor_that_fails_backs_off_and_costs_no_replica(fleet):
    fleet.add_nodes(1)
    fleet.run(web(max_surge=1))
    fleet.client.put_job(web("bad", max_surge=1))
    fleet.report(fleet.replica(0, canary=True), "failed")
    assert fleet.replicas() == ["0:v1", "1:v1", "2:v1"]
    assert "successors failed" in fleet.status().groups[0].reason
    fleet.wait(HOUR)
    assert fleet.replicas("assigned") == ["0:bad canary"]
    fleet.client.put_job(web(max_surge=1))
    fleet.converge()
    assert fleet.replicas() == ["0:v1", "1:v1", "2:v1"]


def test_without_room_for_a_successor_the_replica_runs_on_and_the_reason_is_given(fleet):
    fleet.add_nodes(1, cpu=3)
    fleet.run(web(max_surge=1))
    planned = fleet.client.put_job(web("v2", max_surge=1), dry_run=True)
    assert planned.differences[0].unplaced_count == 3
    fleet.client.put_job(web("v2", max_surge=1))
    assert fleet.replicas() == ["0:v1", "1:v1", "2:v1"]
    assert "insufficient cpu" in fleet.status().groups[0].reason


@pytest.mark.parametrize("event", ["failed", "running"])
def test_a_successor_takes_over_at_once_from_a_replica_that_no_longer_serves(fleet, event):
    fleet.add_nodes(1)
    fleet.run(web(count=1, max_surge=1))
    fleet.client.put_job(web("v2", count=1, max_surge=1))
    successor = fleet.replica(0, canary=True)
    fleet.report(fleet.replica(0), event, healthy=False)
    assert [(each.id, each.task.canary) for each in fleet.allocations()] == [(successor.id, False)]


@pytest.mark.parametrize("healthy", [True, None])
def test_a_drain_keeps_a_sole_replica_until_its_successor_is_as_well_as_it(fleet, healthy):
    fleet.add_nodes(2)
    fleet.client.put_job(web(count=1, max_surge=1))
    fleet.converge(healthy)
    fleet.client.drain_nodes(fleet.replica(0).node)
    assert (fleet.replicas("running"), fleet.replicas("assigned")) == (["0:v1"], ["0:v1 canary"])
    fleet.restart()
    fleet.obey(healthy)
    [stopping] = fleet.allocations("stopping")
    assert stopping.message == f"node {stopping.node} is draining"
    assert fleet.replicas() == ["0:v1"]


def test_a_name_that_has_a_canary_waits_for_its_promotion(fleet):
    fleet.add_nodes(2, cpu=2)
    large = task(cpu=2)
    fleet.run(web(count=1, each=large, max_surge=1, canaries=1))
    fleet.run(web("v2", count=1, each=large, max_surge=1, canaries=1))
    fleet.client.drain_nodes(fleet.replica(0).node)
    assert fleet.replicas() == ["0:v1", "0:v2 canary"]
    assert "for a canary of the same name" in fleet.status().groups[0].reason
    fleet.client.promote_rollout("web")
    assert fleet.replicas() == ["0:v2"]


@pytest.mark.parametrize("max_surge", [0, 3])
def test_a_drain_obeys_a_disruption_budget_and_names_it(fleet, max_surge):
    fleet.add_nodes(1)
    fleet.run(web(each=LABELLED, max_parallel=3, max_surge=max_surge))
    fleet.add_nodes(2)
    fleet.client.put_disruption_budgets(disruption_budget("b", {"app": "web"}, min_available=6))
    fleet.client.drain_nodes("n0")
    fleet.obey()
    assert fleet.replicas("stopping") == []
    assert "disruption budget default/b" in fleet.status().groups[0].reason
    fleet.client.put_disruption_budgets(disruption_budget("b", min_available=2 + max_surge))
    fleet.wait(1)
    assert len(fleet.replicas("stopping")) == 1


def test_successors_let_a_drain_through_a_budget_that_allows_nothing_to_be_down(fleet):
    fleet.add_nodes(1)
    fleet.run(web(each=LABELLED, max_surge=1))
    fleet.add_nodes(2)
    fleet.client.put_disruption_budgets(disruption_budget("b", max_unavailable=0))
    fleet.client.drain_nodes("n0")
    while fleet.obey():
        fleet.wait(1)
        assert len(fleet.allocations("running")) >= 3
    assert [each.node for each in fleet.allocations()] == ["n1"] * 3


def test_scaling_down_spares_healthy_replicas_which_keep_their_indexes(fleet):
    fleet.add_nodes(1)
    fleet.run(web(count=4, stop_unhealthy_first=True))
    fleet.report(fleet.replica(0), "running", healthy=False)
    fleet.report(fleet.replica(1), "failed")
    spared = [fleet.replica(2).id, fleet.replica(3).id]
    fleet.run(web(count=2, stop_unhealthy_first=True))
    fleet.restart()
    assert [each.id for each in fleet.allocations()] == spared
    fleet.run(web("v2", count=3, stop_unhealthy_first=True))
    assert fleet.replicas() == ["0:v2", "2:v2", "3:v2"]
    fleet.run(web("v2", count=2))
    assert fleet.replicas() == ["0:v2", "2:v2"]
    assert fleet.counts().rolled_out == 2


@pytest.mark.parametrize("update", [{"max_surge": 1}, {"stop_unhealthy_first": True}])
def test_a_batch_job_has_neither(fleet, update):
    with pytest.raises(InvalidArgumentError, match="update"):
        fleet.client.put_job(web(batch=True, **update))
