import re
from http.client import HTTPConnection
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from schedsvc.server import metrics
from schedsvc.server.errors import StartupError
from schedsvc_client import GPU, NotFoundError, node, place, queue, report, task, workload
from tests.support.loop import wait_until

pytestmark = pytest.mark.server(metrics_listen="127.0.0.1:0")


def scrape(server):
    """Values by the sample's name and its labels' values, in the order of the labels' names."""
    connection = HTTPConnection(server.metrics_address.host, server.metrics_address.port)
    connection.request("GET", "/metrics")
    text = connection.getresponse().read().decode()
    connection.close()
    return {
        (sample.name.removeprefix("schedsvc_"), *dict(sorted(sample.labels.items())).values()): (
            sample.value
        )
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_metrics_follow_what_happens(server, client):
    odd = 'odd"\\name'
    client.register_nodes([node("a", cpu=4, gpus=2), node("b", cpu=4, resources={odd: 3})])
    placed = client.schedule([task("half", cpu=1, gpus=0.5), task("huge", cpu=64)]).placements
    for _ in range(2):
        client.submit_plan(place(task("big", cpu=4), "a"), request_id="replayed")
    client.cordon_nodes("b")
    with pytest.raises(NotFoundError):
        client.get_node("c")
    with client.cycle(task(cpu=1)), client.watch():
        seen = scrape(server)
    expected = {
        ("leader",): 1,
        ("leadership_terms_total",): 1,
        ("revision",): client.get_status().revision.number,
        ("plan_queue_depth",): 0,
        ("cycles",): 1,
        ("calls_in_progress", "watchers"): 1,
        ("call_duration_seconds_count", "OK", "schedsvc.v1.SchedulerService/SubmitPlan"): 2,
        ("call_duration_seconds_count", "NOT_FOUND", "schedsvc.v1.NodeService/GetNode"): 1,
        ("commit_duration_seconds_count",): 4,
        ("rejections_total", "Schedule", "insufficient_resource"): 1,
        ("rejections_total", "SubmitPlan", "insufficient_resource"): 1,
        ("nodes", "registered"): 2,
        ("nodes", "cordoned"): 1,
        ("allocations",): 1,
        ("pending_tasks", "default"): 0,
        ("resource_capacity", "cpu"): 8000,
        ("resource_capacity", GPU): 2000,
        ("resource_capacity", odd): 3,
        ("resource_used", "cpu"): 1000,
        ("resource_used", GPU): 500,
        ("queue_used", "default", GPU): 500,
    }
    assert {key: seen.get(key) for key in expected} == expected

    client.report_allocations(report(placed[0], "exited"))
    client.remove_nodes("b")
    watch_ended = ("streams_total", "CANCELLED", "schedsvc.v1.ClusterService/Watch")
    wait_until(lambda: watch_ended in scrape(server))
    seen = scrape(server)
    assert (seen["cycles",], seen["resource_used", GPU]) == (0, 0)
    assert ("resource_capacity", odd) not in seen


def test_pending_work_is_counted_by_queue_and_reason(server, client):
    client.register_nodes(node("a", cpu=4))
    client.put_queues([queue("team", quota={"cpu": 2}), queue("idle")])
    client.enqueue(
        workload("w", [task(f"t{i}", cpu=3) for i in range(3)], queue="team", min_tasks=1)
    )
    wait_until(lambda: client.get_workload("w").reason.counts)
    seen = scrape(server)
    assert (seen["pending_tasks", "team"], seen["pending_tasks", "idle"]) == (2, 0)
    assert seen["pending_workloads", "insufficient_resource"] == 1
    assert (seen["queue_used", "team", "cpu"], seen["queue_quota", "team", "cpu"]) == (3000, 2000)


def test_the_manual_lists_every_metric():
    page = (Path(__file__).parents[2] / "docs" / "observability.md").read_text()
    listed = re.findall(r"^\| `schedsvc_(\w+?)(?:_total|_seconds)?` ", page, re.MULTILINE)
    recorded = {"call_duration", "streams", "commit_duration", "leadership_terms"}
    assert set(listed) == recorded | metrics._SAMPLED.keys()


def test_metrics_are_off_unless_they_have_an_address(start_server):
    assert start_server().metrics_address is None


def test_a_metrics_address_in_use_is_refused(server, start_server):
    with pytest.raises(StartupError, match="already in use"):
        start_server(metrics_listen=str(server.metrics_address))
