"""Fair share over time."""

import random

import pytest

from schedsvc.core.controllers import past_uses
from schedsvc.model.allocation import State
from schedsvc_client import GPU, InvalidArgumentError, node, queue
from tests.planning.support import HOUR_MS, World, lone, names, several

HALF_LIFE = {"usage_half_life_ms": HOUR_MS}


def shares(client):
    return {each.queue.name: round(each.fair_share[GPU] / 1000) for each in client.list_queues()}


def hog(site, count, hours=8, **options):
    site.run(several("hog", count, gpus=1, **options))
    site.advance(hours * 3600)
    site.report("exited", *site.names())


def test_past_use_lowers_a_share_until_it_is_forgotten(site, client):
    client.register_nodes(node("n", gpus=10))
    client.put_queues([queue("a", **HALF_LIFE), queue("b", **HALF_LIFE)])
    hog(site, 10, queue="a")
    site.advance(60)
    assert client.list_queues()[0].past_use[GPU] == pytest.approx(9850, abs=150)
    site.enqueue(several("a", 10, queue="a", gpus=1) + several("b", 10, queue="b", gpus=1))
    assert shares(client) == {"a": 2, "b": 8}
    assert [name[0] for name in site.names()].count("b") == 8
    client.put_queues([queue("a"), queue("b")])
    site.settle()
    assert shares(client) == {"a": 5, "b": 5}
    assert not client.list_queues()[0].past_use


def test_past_use_never_lowers_a_quota(site, client):
    client.register_nodes(node("n", gpus=10))
    client.put_queues(
        [
            queue("top", **HALF_LIFE),
            queue("a", parent="top", quota={GPU: 6}),
            queue("b", parent="top"),
        ]
    )
    hog(site, 10, queue="a")
    site.run(several("b", 10, queue="b", gpus=1))
    site.enqueue(several("a", 10, queue="a", gpus=1))
    assert shares(client) == {"a": 7, "b": 3, "top": 10}
    assert len(site.names("stopping")) == 7  # Without its past it would take 8.


def test_past_use_is_no_ground_for_an_eviction(site, client):
    client.register_nodes(node("n", gpus=10))
    client.put_queues([queue("a", **HALF_LIFE), queue("b", **HALF_LIFE)])
    site.run(several("a", 10, queue="a", gpus=1))
    site.advance(8 * 3600)
    site.enqueue(several("b", 10, queue="b", gpus=1))
    assert (shares(client)["b"], len(site.names("stopping"))) == (8, 5)


def test_the_user_who_has_had_less_goes_first():
    world = World([node("n", gpus=1)], [queue("q", **HALF_LIFE)])
    world.schedule(lone("old", "q", gpus=1, terms={"user": "ann"}))
    world.advance(HOUR_MS)
    world.enqueue([lone(user, "q", gpus=1, terms={"user": user}) for user in ("ann", "bob")])
    world.restart()
    world.report(world.allocations())
    world.settle()
    assert names(world.allocations()) == ["bob"]


def test_what_is_remembered_is_exact_bounded_and_fades(monkeypatch):
    monkeypatch.setattr(past_uses, "MAX_USERS", 2)
    world = World([node("n", cpu=10)], [queue("q", usage_half_life_ms=640_000)])
    world.advance(1000)
    world.schedule([lone(f"u{n}", "q", cpu=n, terms={"user": f"u{n}"}) for n in (1, 2, 3)])
    world.advance(1000)  # It comes and goes between two updates.
    world.report(world.allocations())
    world.advance(8000)
    [record] = world.cluster.past_uses.values()
    assert dict(record.used)["cpu"] == pytest.approx(6000 * (1 - 0.5 ** (1 / 640)), rel=0.01)
    assert [user for user, _ in record.by_user] == ["u2", "u3"]
    world.advance(11 * 640_000)
    assert not world.cluster.past_uses
    assert world.core.next_due() is None


def test_a_half_life_is_at_least_a_minute(client):
    with pytest.raises(InvalidArgumentError, match="usage_half_life_ms"):
        client.put_queues(queue("q", usage_half_life_ms=7))


def evictions_by_half_life(seed, half_lives):
    """Three teams come one after another, with work that never ends and is requeued."""
    rng = random.Random(seed)
    machines = [node(f"n{i}", gpus=rng.choice([2, 3]), gpu_model="AB"[i % 2]) for i in range(3)]
    terms = [{"weight": rng.randint(1, 3), "quota": {GPU: rng.randint(0, 1)}} for _ in "xyz"]
    teams = [queue(name, **each, **HALF_LIFE) for name, each in zip("xyz", terms, strict=True)]
    world, evictions = World(machines, teams), [0] * half_lives
    for at in range(half_lives):
        for index in range(6 if at < 3 else 0):
            spec = {"gpus": rng.choice([1, 1, 2]), "gpu_models": rng.choice(["A", "B", (), ()])}
            world.enqueue(lone(f"w{at}-{index}", "xyz"[at], terms={"requeue": True}, **spec))
        world.settle()
        while victims := world.allocations(State.STOPPING):
            evictions[at] += len(victims)
            assert evictions[at] < 50
            world.report(victims)
            world.settle()
        world.now_ms += HOUR_MS
    world.audit()
    return evictions


@pytest.mark.parametrize("seed", range(6))
def test_under_fixed_demand_evictions_stop(seed):
    evictions = evictions_by_half_life(seed, 30)
    assert any(evictions)
    assert not any(evictions[15:])
