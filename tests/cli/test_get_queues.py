"""The queue methods of the client, and what `schedsvc get` shows of them."""

import pytest

from schedsvc_client import GPU, NotFoundError, disruption_budget, node, queue, task, workload
from tests.support.loop import wait_until


@pytest.fixture
def backlog(client):
    client.register_nodes(node("n", gpus=4))
    client.put_queues(
        [queue("research", quota={GPU: 1.5}, limit={GPU: 8}, weight=2), queue("idle")]
    )
    client.enqueue(workload("fits", task("fits", gpus=3), queue="research"))
    wait_until(client.list_allocations)
    client.enqueue(workload("waits", task("waits", gpus=2), queue="research", never_preempts=True))
    wait_until(lambda: client.get_workload("waits").reason.message)


def test_queues(on_server, backlog):
    table = on_server("get", "queues")
    research = table.row("research")
    assert research[:5] == ["research", "-", "2", "1", GPU]
    assert research[6:] == ["3/4", "5", "1.5", "8"]
    assert table.row("idle")[2:5] == ["1", "0", "-"]
    found = {each["name"]: each for each in on_server("get", "queues", "-o", "json").json()}
    assert found["research"]["used"][GPU] == 3000


def test_workloads(on_server, client, backlog):
    client.reprioritize("waits", 7)
    table = on_server("get", "workloads")
    assert table.row("fits")[1:6] == ["research", "0", "1", "0", "-"]
    assert table.row("waits")[1:6] == ["research", "7", "0", "1", "0/1"]
    [pending] = on_server("get", "workloads", "--pending", "-o", "json").json()
    assert (pending["name"], GPU in pending["reason"]["message"]) == ("waits", True)


def test_simulate_cancel_and_remove(client, backlog):
    supposed = client.simulate(task("t", gpus=5), nodes=[node("new", gpus=8)])
    assert [placement.node for placement in supposed.placements] == ["new"]
    client.cancel("waits")
    with pytest.raises(NotFoundError):
        client.get_workload("waits")
    client.remove_queues("idle")
    assert "idle" not in [status.queue.name for status in client.list_queues()]


def test_budgets(on_server, client):
    client.put_disruption_budgets(disruption_budget("web", min_available="50%", expected_count=3))
    row = on_server("get", "budgets").row("default")
    assert " ".join(row) == "default web min available 50% 3 0 2 0"
    assert on_server("get", "budgets", "-n", "other", "-o", "json").json() == []


def test_a_quota_by_model_or_of_joined_drivers_has_a_demand_and_a_share(on_server, client):
    h100, joined = f"{GPU}:H100", f"{GPU}+gpu.nvidia.com"
    client.register_nodes(node(model, gpus=8, gpu_model=model) for model in ("A10", "H100"))
    client.put_queues([queue("a", quota={h100: 6}), queue("b", quota={h100: 2, joined: 4})])
    tasks = [task(f"{name}{n}", gpus=1, gpu_models="H100") for name in "ab" for n in range(8)]
    client.enqueue(workload(each.name, each, queue=each.name[0]) for each in tasks)
    a, b = on_server("get", "queues", "a", "b", "-o", "json").json()
    assert (a["demand"][h100], a["fair_share"][h100], b["fair_share"][h100]) == (8000, 6000, 2000)
    assert b["demand"][joined] == b["fair_share"][joined] == 8000
