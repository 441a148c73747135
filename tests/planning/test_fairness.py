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
    task,
    workload,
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


def test_fair_share_orders_work_and_is_no_cap(site, client):
    client.put_queues([queue("a"), queue("b")])
    client.register_nodes(node("n", gpus=3))
    site.enqueue([lone("first", "b", gpus=2), lone("second", "a", gpus=2)])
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


class Stream:
    """Keeps an 8-GPU node full of small tasks, which come by Schedule."""

    def __init__(self, site, **terms):
        self._site, self._terms, self._count = site, terms, 0
        site.client.register_nodes(node("n", gpus=8))
        self._top_up()

    def _top_up(self):
        names = [f"small{self._count + index:03}" for index in range(8)]
        self._count += 8
        self._site.client.schedule([lone(name, gpus=1, terms=self._terms) for name in names])

    def tick(self, seconds=2, spare=0):
        self._site.advance(seconds)
        self._site.report("exited", *[n for n in self._site.names() if n != "big"][spare:][:1])
        self._top_up()


def test_a_hold_starts_a_big_task_among_an_endless_stream_of_small_ones(site, client):
    stream = Stream(site)
    site.enqueue(lone("big", gpus=8))
    for _ in range(6):
        stream.tick()
    assert client.get_workload("big").held_nodes == ["n"]
    small = task("other", gpus=1)
    site.enqueue(small)
    assert site.reason("default/other") == "0/1 nodes fit: 1 held for waiting work"
    assert client.submit_plan(place(small, "n")).rejected[0].rejection.code == "node_held"
    site.server.restart()
    for _ in range(6):
        stream.tick()
    assert site.names() == ["big"]
    assert not site.server.engine.durable.holds


def test_a_hold_lapses_and_rests_if_its_node_never_empties(site, client):
    stream = Stream(site)
    site.enqueue([lone("big", gpus=8), lone("also-big", gpus=8, labels={"another": "shape"})])
    for _ in range(12):
        stream.tick(spare=1)
    site.enqueue(lone("other", gpus=1))
    assert site.names() == ["small000"]
    site.advance(700)
    assert site.names() == ["other", "small000"]
    for _ in range(3):
        stream.tick(spare=2)
    assert len(site.names()) == 8
    site.advance(400)
    stream.tick(spare=2)
    assert client.get_workload("big").held_nodes == ["n"]


def test_only_work_that_will_end_in_time_backfills_a_held_node(site, client):
    stream = Stream(site, max_runtime_ms=100_000)
    site.enqueue(lone("big", gpus=8))
    for _ in range(6):
        stream.tick()
    site.enqueue(lone("endless", gpus=1))
    site.enqueue(lone("long", gpus=1, terms={"max_runtime_ms": 200_000}))
    site.enqueue(lone("short", gpus=1, terms={"max_runtime_ms": 50_000}))
    waiting = [each.name for each in client.list_workloads(pending_only=True)]
    assert waiting == ["big", "endless", "long"]


def test_a_gang_holds_all_the_nodes_that_it_needs_and_no_more(site, client):
    client.register_nodes(node(name, gpus=2) for name in "abc")
    site.enqueue([lone(f"old{index}", gpus=1, node_name="abc"[index // 2]) for index in range(6)])
    site.enqueue([workload("g", [task(name, gpus=2) for name in "xy"]), *several("new", 9, gpus=1)])
    site.report("exited", "old0")
    site.advance(10)
    site.report("exited", "old4")
    assert client.get_workload("g").held_nodes == ["a", "c"]
    site.report("exited", "old1", "new0", "old5", "old2")
    assert site.nodes() == {"x": "a", "y": "c", "new1": "b", "old3": "b"}
