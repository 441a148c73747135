"""Queues, fair shares and holds, through a real server."""

from collections import Counter

import pytest

from schedsvc.v1.device_pb2 import Claim, DeviceRequest, DeviceShare
from schedsvc_client import (
    GPU,
    FailedPreconditionError,
    InvalidArgumentError,
    node,
    place,
    queue,
)
from tests.planning.support import gang, lone, several


def amounts(client, field):
    return {each.queue.name: getattr(each, field)[GPU] for each in client.list_queues()}


def test_shares_are_quota_first_then_weight_with_leftovers_passed_on(site, client):
    client.put_queues(
        [
            queue("x", parent="team", weight=3),
            queue("y", parent="team"),
            queue("team", quota={GPU: 4}),
            queue("capped", limit={GPU: 2}, weight=100),
            queue("modest", weight=100),
            queue("rest"),
        ]
    )
    for name, count in {"x": 20, "y": 20, "capped": 20, "modest": 2, "rest": 20}.items():
        site.enqueue(several(name, count, queue=name, gpus=1))
    client.register_nodes(node("n", gpus=16))
    site.settle()
    due = {"team": 8000, "x": 6000, "y": 2000, "capped": 2000, "modest": 2000, "rest": 4000}
    assert amounts(client, "fair_share") == amounts(client, "used") == due
    assert amounts(client, "demand")["team"] == 40_000
    assert {q.queue.name: q.pending_workload_count for q in client.list_queues()}["team"] == 32
    assert site.names("stopping") == []


def test_elastic_workloads_take_turns(site, client):
    client.put_queues([queue("a"), queue("b")])
    client.register_nodes(node("n", gpus=8))
    site.enqueue([gang(name, 8, {"gpus": 1}, min_tasks=1, queue=name) for name in "ab"])
    assert Counter(name[0] for name in site.names()) == {"a": 4, "b": 4}


@pytest.mark.parametrize(("older", "younger"), ["ab", "ba"])
def test_fair_share_orders_work_and_is_no_cap(site, client, older, younger):
    client.put_queues([queue("a"), queue("b")])
    client.register_nodes(node("n", gpus=3))
    site.enqueue([lone("first", older, gpus=2), lone("second", younger, gpus=2)])
    assert amounts(client, "fair_share") == {"a": 1500, "b": 1500}
    assert site.names() == site.names("assigned") == ["first"]


def test_tasks_that_fit_no_node_hold_no_quota_and_block_nobody(site, client):
    client.put_queues(queue("q", limit={GPU: 9}))
    client.register_nodes([node("a", gpus=8), node("b", gpus=8)])
    site.enqueue([*several("huge", 3, queue="q", gpus=9), *several("w", 3, queue="q", gpus=4)])
    assert site.names() == ["w0", "w1"]
    assert amounts(client, "demand") == {"q": 12_000}
    assert site.reason("w2") == f"over the {GPU} limit of queue q: needs 4, 1 available"
    assert not client.get_workload("huge0").HasField("preemption")
    client.put_queues(queue("q"))
    site.settle()
    assert site.names() == ["w0", "w1", "w2"]


def test_fractions_of_two_cards_are_charged_together_against_the_quota(site, client):
    client.put_queues(queue("q", quota={GPU: 1}))
    client.register_nodes(node("n", gpus=2, gpu_memory="10Gi"))
    request = DeviceRequest(driver=GPU, count=2, share=DeviceShare(memory_milli=600))
    site.enqueue(lone("w", "q", terms={"non_preemptible": True}, devices=[request]))
    assert site.reason("w") == f"over the {GPU} quota of queue q: needs 1.2, 1 available"
    site.enqueue(lone("w", "q", devices=[request]))
    assert amounts(client, "used") == {"q": 1200}


def test_a_shared_claim_is_asked_for_and_charged_once(site, client):
    client.put_queues(queue("q", limit={GPU: 1}))
    client.register_nodes(node("n", gpus=2))
    client.put_claims(Claim(name="c", requests=[DeviceRequest(name="r", driver=GPU, count=1)]))
    site.enqueue(gang("g", 2, {"claims": ["c"]}, queue="q", min_tasks=3))
    assert amounts(client, "demand") == {"q": 1000}
    site.enqueue(gang("g", 3, {"claims": ["c"]}, queue="q"))
    assert (len(site.names()), amounts(client, "used")) == (3, {"q": 1000})


def test_the_limit_of_an_ancestor_binds_on_every_path(site, client):
    client.put_queues([queue("top", limit={"cpu": 1}), *(queue(n, parent="top") for n in "ab")])
    client.register_nodes(node("n", cpu=8))
    site.run(lone("first", "a", cpu=1, terms={"non_preemptible": True}))
    more = lone("more", "b", cpu=1)
    site.enqueue(more)
    causes = [
        client.get_workload("more").reason.cause,
        client.schedule(more, preempt=True).unplaced[0].reason.cause,
        client.simulate(more).unplaced[0].reason.cause,
        client.submit_plan(place(more.tasks[0], "n", queue="b")).rejected[0].rejection,
    ]
    assert {each.code for each in causes} == {"queue_limit_exceeded"}


def test_a_hierarchy_can_be_turned_upside_down_in_one_call(site, client):
    client.put_queues([queue("a"), queue("b", parent="a")])
    client.register_nodes(node("n", gpus=3))
    site.run([lone("in-a", "a", gpus=1), lone("in-b", "b", gpus=2)])
    client.put_queues([queue("a", parent="b"), queue("b")])
    site.server.restart()
    assert amounts(client, "used") == {"a": 1000, "b": 3000}


@pytest.mark.parametrize(
    ("queues", "field"),
    [
        ([queue("c"), queue("d", parent="unknown")], "queues[1].parent"),
        ([queue("c", parent="a"), queue("a", parent="b")], "queues[1].parent"),
        ([queue("c", parent="c")], "queues[0].parent"),
        ([queue("c", weight=-1)], "queues[0].weight"),
        ([queue("q" * n, parent="q" * (n - 1) or "b") for n in range(1, 16)], "queues[14].parent"),
    ],
)
def test_a_bad_hierarchy_is_refused_whole(client, queues, field):
    client.put_queues([queue("a"), queue("b", parent="a")])
    with pytest.raises(InvalidArgumentError) as caught:
        client.put_queues(queues)
    assert caught.value.field == field
    assert len(client.list_queues()) == 2


def test_only_an_empty_queue_can_be_removed(site, client):
    client.put_queues([queue("a"), queue("b", parent="a")])
    site.enqueue(lone("w", "b"))
    with pytest.raises(FailedPreconditionError, match="queue b lies below queue a"):
        client.remove_queues(["a"])
    with pytest.raises(FailedPreconditionError, match="queue b has work"):
        client.remove_queues(["a", "b"])
    client.cancel(["w"])
    client.remove_queues(["a", "b", "unknown"])
    assert client.list_queues() == []
