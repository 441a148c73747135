"""Simulations leave nothing, and reasons are authoritative, through a real server."""

import random

import pytest

from schedsvc.core.simulation.suppositions import Suppositions, simulate
from schedsvc.model.base import DEFAULT
from schedsvc.model.bookkeeping import Receipt
from schedsvc.model.forecast import ArrivalCount, Forecast
from schedsvc.state.draft import Draft
from schedsvc.v1.device_pb2 import Claim, DeviceRequest
from schedsvc_client import GPU, InvalidArgumentError, node, queue
from tests.core.support import install
from tests.planning.support import World, evicted, gang, lone, several, where

BOOKS = (Receipt, ArrivalCount, Forecast)
"""A Schedule call is noted in these whatever comes of it."""

PLUGIN = """
    from schedsvc.model.rejection import Rejection, Remedy
    from schedsvc.placement.plugin import Check
    from schedsvc.state.load import Horizon

    calls = []

    class OnlyInTrials(Check):
        def reject(self, cluster, node):
            calls.append(node.name)
            return Rejection("mine", "licence", "no licence", remedy=Remedy.{remedy})

    def plugin(shape, horizon):
        return OnlyInTrials() if horizon is Horizon.LATER else None
"""


def ledger(site):
    return {
        repr(each) for each in site.server.engine.durable.records() if not isinstance(each, BOOKS)
    }


def test_the_plan_of_a_simulation_is_accepted_and_does_what_it_said(site, client):
    client.register_nodes(node(name, cpu=8, gpus=2) for name in "ab")
    site.run(several("low", 3, gpus=1))
    work = [lone("cpu", cpu=1), gang("g", 3, {"gpus": 1}, priority=1), lone("huge", cpu=9)]
    before = ledger(site)
    reply = client.simulate(work, preempt=True)
    assert ledger(site) == before
    assert {each.allocation_id for each in reply.placements} == {""}
    assert ([each.name for each in reply.unplaced], len(reply.evictions)) == (["huge"], 2)
    applied = client.submit_plan(reply.plan)
    assert not applied.rejected
    assert (where(applied), site.names("stopping")) == (where(reply), evicted(reply))
    site.finish_stopping()
    assert site.names("assigned") == ["cpu", "g0", "g1", "g2"]


def test_a_dropped_trial_leaves_a_claims_holder_its_very_device(site, client):
    client.register_nodes(node("n", gpus=4))
    client.put_claims(Claim(name="c", requests=[DeviceRequest(name="r", driver=GPU, count=1)]))
    (holder,) = site.run(lone("holder", claims=["c"]))
    before = ledger(site)
    assert evicted(client.simulate(gang("g", 4, {"gpus": 1}, priority=1), preempt=True))
    assert client.schedule(gang("g", 5, {"gpus": 1}, priority=1), preempt=True).unplaced
    assert ledger(site) == before
    placed = client.schedule(gang("g", 3, {"gpus": 1})).placements
    assert len({each.devices[0].device_id for each in (holder, *placed)}) == 4


def test_supposed_nodes_and_quotas_give_a_plan_for_when_they_are_true(site, client):
    client.put_queues(queue("q", limit={"cpu": 1}))
    work, machine, wider = lone("w", "q", cpu=2), node("new", cpu=2), queue("q", limit={"cpu": 2})
    assert client.simulate(work, nodes=[machine]).unplaced
    reply = client.simulate(work, nodes=[machine], queues=[wider])
    assert client.list_nodes() == []
    client.register_nodes(machine)
    client.put_queues(wider)
    assert where(client.submit_plan(reply.plan)) == {"w": "new"}


def test_a_supposed_drain_places_its_work_elsewhere_first(site, client):
    client.register_nodes(node("a", cpu=3))
    site.run([lone("first", priority=1, cpu=2), lone("second", cpu=1)])
    client.register_nodes(node("b", cpu=2))
    reply = client.simulate(lone("new", priority=5, cpu=1), drain_nodes=["a"])
    assert (evicted(reply), where(reply)) == (["first", "second"], {"first": "b"})
    assert [each.name for each in reply.unplaced] == ["second", "new"]
    assert not client.submit_plan(reply.plan).rejected
    with pytest.raises(InvalidArgumentError, match=r"drain_nodes\[1\]"):
        client.simulate(drain_nodes=["a", "unknown"])


def test_workloads_that_are_simulated_together_share_their_victims(site, client):
    client.register_nodes([node("a", cpu=2), node("b", cpu=4)])
    site.run([lone("small", cpu=2), lone("large", cpu=4)])
    reply = client.simulate(
        [lone("x", priority=2, cpu=2), lone("y", priority=1, cpu=2)], preempt=True
    )
    assert evicted(reply) == ["large"]
    assert where(client.submit_plan(reply.plan)) == {"x": "b", "y": "b"}


def test_a_victim_that_a_later_workload_makes_needless_is_spared(site, client):
    client.register_nodes([node("a", cpu=7), node("b", cpu=1)])
    site.run([lone("small", priority=-1, cpu=1, node_name="a"), lone("x-large", cpu=6)])
    site.run(lone("valued", priority=5, cpu=1))
    work = [
        lone("first", priority=9, cpu=1, node_name="b"),
        lone("second", priority=2, cpu=1, node_name="a"),
        lone("third", priority=1, cpu=4),
    ]
    reply = client.simulate(work, preempt=True)
    assert evicted(reply) == ["valued", "x-large"]
    assert len(client.submit_plan(reply.plan).placements) == 3


def test_workloads_that_are_simulated_together_all_fit_if_they_can(client):
    client.register_nodes([node("a", cpu=2, labels={"disk": "ssd"}), node("b", cpu=3)])
    work = [lone("any", cpu=2), lone("picky", cpu=2, node_selector={"disk": "ssd"})]
    assert where(client.simulate(work)) == {"any": "b", "picky": "a"}


@pytest.mark.parametrize("remedy", ["NONE", "EVICTION"])
@pytest.mark.parametrize("policy", ["preempt", "reclaim", "consolidate"])
def test_a_plugin_that_rejects_in_trials_changes_neither_state_nor_reason(
    tmp_path, monkeypatch, start_site, policy, remedy
):
    module = f"trials_{policy}_{remedy.lower()}"
    entry_points = {"schedsvc.plugins": {"mine": f"{module}:plugin"}}
    install(tmp_path, monkeypatch, module, PLUGIN.format(remedy=remedy), entry_points)
    site = start_site()
    client = site.client
    client.put_queues([queue("a", movable=policy == "consolidate"), queue("b", quota={GPU: 4})])
    client.register_nodes(node(name, gpus=2) for name in "xyz")
    site.run(several("low", 3, queue="a", gpus=1, node_policy="spread"))
    terms = {"queue": "b" if policy == "reclaim" else "a", "priority": int(policy == "preempt")}
    wanted = gang("g", 1 if policy == "consolidate" else 2, {"gpus": 2}, **terms)
    before, allocations = ledger(site), site.allocations()
    answers = [
        client.simulate(wanted, preempt=True).unplaced[0],
        client.schedule(wanted, preempt=True).unplaced[0],
    ]
    assert ledger(site) == before
    site.enqueue(wanted)
    assert site.allocations() == allocations
    assert __import__(module).calls
    for answer in (*answers, client.get_workload("g")):
        assert answer.reason.message.endswith(f"0/3 nodes fit: 3 insufficient {GPU}")
        assert answer.preemption.code == "not_enough_victims"


def test_a_fault_in_one_attempt_holds_up_no_other_workload(site, client, monkeypatch):
    from schedsvc.placement.compiled_task import CompiledTask

    real = CompiledTask.local_ranking
    monkeypatch.setattr(
        CompiledTask,
        "local_ranking",
        lambda self, cluster: 1 / 0 if self.shape.labels else real(self, cluster),
    )
    client.register_nodes(node("n", cpu=2))
    site.enqueue([lone("w0", cpu=1, labels={"cursed": "yes"}), lone("w1", cpu=1)])
    assert site.names() == ["w1"]
    assert client.get_workload("w0").reason.cause.code == "internal_error"
    assert {type(fault) for fault in site.server.faults} == {ZeroDivisionError}
    site.server.faults.clear()


def test_many_unlike_workloads_on_a_full_cluster_take_a_bounded_search():
    pick, world = random.Random(0), World([node(f"n{i}", cpu=16, memory="64Gi") for i in range(6)])

    def unlike(prefix, count, priorities, cpu):
        return [
            lone(
                f"{prefix}{index}",
                priority=pick.choice(priorities),
                cpu=pick.randint(1, cpu),
                memory=f"{pick.randint(1, 3 * cpu)}Gi",
            )
            for index in range(count)
        ]

    world.schedule(unlike("old", 42, [0, 0, 10, 50, 200], 4))
    draft = Draft(world.cluster, world.now_ms)
    specs = world.specs(unlike("new", 16, [100, 60, 20], 8))
    steps = simulate(draft, world.rules, Suppositions(), specs, DEFAULT, True)
    assert sum(1 for _ in steps) < 60_000
