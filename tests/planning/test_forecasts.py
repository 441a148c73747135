"""Start forecasts, through a real server and against what the core then does."""

import gc
import random
from contextlib import closing

import pytest

from schedsvc.cli.trace_forecasts import ForecastSample
from schedsvc.cli.trace_player import TracePlayer, TracePolicy
from schedsvc.core.searches import TablePool
from schedsvc.core.simulation.forecaster import Forecaster
from schedsvc.engine import start_forecasts
from schedsvc.model.base import finish
from schedsvc.state.cluster import Cluster
from schedsvc.state.table import NodeTable
from schedsvc_client import job, job_group, node, queue, task
from schedsvc_tools.job_traces.trace import read_trace
from tests.planning.support import HOUR_MS, World, gang, lone


def timed(name, hours, gpus=8, **options):
    return lone(name, gpus=gpus, terms={"max_runtime_ms": round(hours * HOUR_MS)}, **options)


def in_hours(site, forecast):
    start = forecast.unknown.code or (forecast.start_time_unix_ms - site.now_ms) / HOUR_MS
    return forecast.position, start


def forecasts(site):
    listed = site.client.list_workloads(forecast=True)
    return {e.name: in_hours(site, e.forecast) for e in listed if e.HasField("forecast")}


@pytest.fixture
def busy(site, client):
    client.register_nodes(node("n", gpus=8))
    site.enqueue(timed("running", 2))
    site.enqueue([timed("a", 3), timed("b", 1)])
    return site


def test_each_pending_workload_has_its_place_and_start(busy, client):
    client.enqueue([lone("urgent", gpus=8, priority=1, terms={"never_preempts": True})])
    busy.enqueue(lone("huge", gpus=16))
    expected = {"urgent": (1, 2), "a": (2, 3), "b": (3, 6), "huge": (4, "never_fits")}
    assert forecasts(busy) == expected
    assert in_hours(busy, client.get_workload("b", forecast=True).forecast) == (3, 6)
    assert busy.names() == ["running"]


def test_a_future_is_played_only_on_request_and_once_for_a_revision(busy, client, monkeypatch):
    played = []
    monkeypatch.setattr(
        start_forecasts, "Forecaster", lambda *given: played.append(1) or Forecaster(*given)
    )
    assert not client.get_workload("a").HasField("forecast")
    assert not any(each.HasField("forecast") for each in client.list_workloads())
    assert not client.get_workload("running", forecast=True).HasField("forecast")
    assert not played
    client.get_workload("a", forecast=True)
    assert forecasts(busy) == {"a": (1, 2), "b": (2, 5)}
    assert len(played) == 1
    client.cancel("a")
    assert forecasts(busy) == {"b": (1, 2)}


def test_work_behind_a_service_is_blocked(site, client):
    client.register_nodes(node("n", gpus=8))
    client.put_job(job("web", job_group("main", 1, task(gpus=8))))
    site.settle()
    site.enqueue(timed("late", 1))
    unknown = client.get_workload("late", forecast=True).forecast.unknown
    assert unknown.code == "blocked"
    assert "0/1 nodes fit" in unknown.message


def test_the_work_is_bounded(start_site):
    site = start_site(forecast_steps=500)
    site.client.register_nodes(node("n", gpus=8))
    site.enqueue([timed(f"w{index:02}", 1) for index in range(60)])
    found = forecasts(site)
    assert (found["w01"], found["w59"]) == ((1, 1), (59, "forecast_budget_spent"))


def test_past_runs_count_for_more_than_a_statement(site, client):
    client.register_nodes(node("n", gpus=8))
    for index in range(5):
        site.enqueue(timed(f"past{index}", 10))
        site.advance(3600)
        site.report("exited", f"past{index}")
    site.enqueue([timed("running", 10), timed("next", 10)])
    assert 1 <= forecasts(site)["next"][1] < 1.2


def test_simulate_says_what_more_nodes_would_do(busy, client):
    busy.clock.step_wall(HOUR_MS)
    client.register_nodes(node("cpu-only", cpu=1))
    reply = client.simulate(timed("new", 1), nodes=node("m", gpus=8), include_backlog=True)
    found = {name: in_hours(busy, each) for name, each in reply.forecasts.items()}
    assert found == {"a": (1, 0), "b": (2, 2), "new": (3, 3)}
    assert [(each.name, each.node) for each in reply.placements] == [("a", "m")]
    assert not reply.HasField("plan")
    assert forecasts(busy) == {"a": (1, 2), "b": (2, 5)}


@pytest.mark.parametrize("seed", range(4))
def test_with_true_runtimes_the_forecast_comes_true(seed):
    rng = random.Random(seed)
    world = World([node(f"n{i}", gpus=4) for i in range(3)], [queue("x"), queue("y")])
    for index in range(14):
        terms = {"queue": rng.choice("xy"), "max_runtime_ms": rng.randint(10**5, 10**7)}
        size = {"gpus": rng.choice([1, 2, 4])}
        world.enqueue(gang(f"g{index}-", rng.randint(1, 3), size, never_preempts=True, **terms))
        world.advance(1000)
    world.advance(1)
    world.restart()  # As in the forecast, every line is tried afresh.
    ahead = Forecaster(world.cluster, world.now_ms, world.rules, world.options, TablePool())
    with closing(ahead):
        found = finish(ahead.of(world.cluster.pending_by_workload))
    starts = {}
    while running := world.allocations():
        starts |= {each.workload: each.start_ms for each in running}
        ends = {each: each.start_ms + each.terms.max_runtime_ms for each in running}
        world.advance(min(ends.values()) - 1 - world.now_ms)
        world.now_ms += 1
        world.report([each for each, end_ms in ends.items() if end_ms == world.now_ms])
        world.settle()
    assert len(found) > 5
    assert {name: each.start for name, each in found.items()} == {n: starts[n] for n in found}


def test_a_closed_forecast_leaves_no_node_table_to_the_collector():
    world, tables = World([node("n", gpus=8)]), TablePool()
    world.enqueue([timed(name, 1) for name in "abc"])
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        for _ in range(3):
            ahead = Forecaster(world.cluster, world.now_ms, world.rules, world.options, tables)
            with closing(ahead):
                finish(ahead.of("b"))
        gc.collect()
        assert not [each for each in gc.garbage if isinstance(each, NodeTable | Cluster)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_simulate_trace_judges_forecasts(tmp_path):
    rows = [
        "job,submit_s,runtime_s,requested_s,gpus_per_task",
        "a,0,1000,1000,1",
        "b,1,1000,90000,1",
        "c,1001,1,1,1",
    ]
    (tmp_path / "t.csv").write_text("\n".join(rows))
    (tmp_path / "t.json").write_text('{"gpus_per_node": 1, "nodes_by_queue": {"q": 1}}')
    player = TracePlayer(read_trace(tmp_path / "t.csv"), TracePolicy())
    sample = ForecastSample(player.core, every=1)
    counts = sample.figures(player.play(waits=sample.note))
    assert counts == {"waiting": 2, "made": 2, "close": 1, "unknown": 0}  # b states far too much.
