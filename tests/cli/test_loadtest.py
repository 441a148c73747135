"""`schedsvc loadtest` and `schedsvc demo`."""

import pytest

from schedsvc_client import node, task


def test_plain_places_what_it_counts(on_server, client):
    result = on_server("loadtest", "--nodes", 12, "--batch", 5, "-o", "json").json()
    assert result["placed"] == result["tasks"] == len(client.list_allocations()) == 48
    assert result["placements_per_second"] == pytest.approx(48 / result["seconds"], rel=0.05)
    assert 0 < result["latency_ms"]["p50"] <= result["latency_ms"]["max"]
    assert result["server_rss_mib"] > 0
    assert result["audit"] == {"drift": [], "flags": []}


@pytest.mark.parametrize("mode", [(), ("--loops", 6)])
def test_the_constraints_are_in_force(on_server, mode):
    common = ("loadtest", "--nodes", 20, "-o", "json", *mode)
    spread = on_server(*common, "--scenario", "spread", "--tasks", 35).json()
    assert (spread["placed"], spread["zone_skew"]) == (35, 1)
    apart = on_server(*common, "--scenario", "anti-affinity", "--tasks", 25).json()
    assert (apart["placed"], apart["unplaced"], apart["max_tasks_per_node"]) == (20, 5, 1)
    assert (apart["conflicts"] > 0) == bool(mode)


@pytest.mark.parametrize("scenario", ["plain", "spread", "anti-affinity"])
def test_one_node_is_enough(on_server, scenario):
    ran = on_server("loadtest", "--nodes", 1, "--batch", 1, "--scenario", scenario)
    assert ran.row("unplaced") == ["unplaced", "0"]


def test_shapes_and_fractions(on_server, client):
    options = ("--nodes", 30, "--shapes", 9, "--fractional-gpus", "-o", "json")
    assert on_server("loadtest", *options).json()["shapes"] == 9
    assert {each.devices[0].exclusive for each in client.list_allocations()} == {False}


def test_real_nodes_and_made_up_ones_are_kept_apart(on_server, client):
    client.register_nodes(node("real", cpu=1, memory="1Ti", resources={"pods": 110}))
    client.schedule(task("pod-0"))
    assert on_server("loadtest", "--nodes", 3, "-o", "json").json()["placed"] == 12
    assert len(client.list_allocations(node="real")) == 1
    assert not client.schedule(task("t", cpu=2)).placements

    client.register_nodes(node("node-7", cpu=1))
    assert "already has a node 'node-7'" in on_server("loadtest", "--nodes", 8).error()
    assert client.get_status().node_count == 5


def test_demo_starts_its_own_server_whatever_the_environment(cli, server, client, monkeypatch):
    monkeypatch.setenv("SCHEDSVC_SERVER", server.address)
    ran = cli("demo")
    assert ran.status == 0, ran.err
    for line in ("demo-a100: fits", "train placed on demo-a100", "rival refused", "no drift"):
        assert line in ran.out
    assert client.get_status().node_count == 0


def test_demo_can_run_twice_on_a_server(on_server):
    assert ["train placed" in on_server("demo").out for _ in range(2)] == [True, True]
