import re
import tomllib
from pathlib import Path

import pytest

from schedsvc.server.errors import StartupError
from schedsvc_client import node, place, task
from tests.core.support import codes, feasible, install

PAGE = (Path(__file__).parents[2] / "docs" / "plugins.md").read_text()


@pytest.fixture
def client(tmp_path, monkeypatch, start_server):
    source = re.search(r"```python\n(.*?)```", PAGE, re.S)[1]
    project = tomllib.loads(re.search(r"```toml\n(.*?)```", PAGE, re.S)[1])["project"]
    install(tmp_path, monkeypatch, "site_rules", source, project["entry-points"])
    client = start_server().client()
    client.register_nodes(
        [
            node("a", cpu=4, labels={"clearance": "1", "price": "9"}),
            node("b", cpu=4, labels={"clearance": "3", "price": "5"}),
            node("c", cpu=4, labels={"clearance": "5", "price": "7"}),
        ]
    )
    return client


def test_the_documented_plugin_binds_filter_schedule_and_the_applier(client):
    secret = task("t", cpu=1, labels={"clearance": "4"})
    with client.cycle(secret) as cycle:
        reply = cycle.filter(max_rejections=1)
    assert reply.feasible == ["c"]
    assert reply.summary.message == "1/3 nodes fit: 2 clearance too low"
    assert reply.rejections[0].rejection.message == "clearance too low: needs 4, 3 available"
    assert codes(client.submit_plan(place(secret, "a"))) == ["clearance_too_low"]
    assert client.schedule(secret).placements[0].node == "c"


def test_the_documented_scorer_is_a_policy(client):
    assert client.schedule(task("t", cpu=1, node_policy="cheapest")).placements[0].node == "b"


def test_a_check_that_raises_rejects_only_that_node(client):
    client.register_nodes(node("d", cpu=4, labels={"clearance": "top"}))
    careful = task("t", cpu=1, labels={"clearance": "4"})
    assert feasible(client, careful) == ["c"]
    assert codes(client.submit_plan(place(careful, "d"))) == ["plugin_failed"]


def test_a_plugin_that_cannot_compile_a_task_rejects_it(client):
    reply = client.schedule(task("t", labels={"clearance": "top"}))
    assert reply.unplaced[0].reason.message == "0/3 nodes fit: 3 clearance failed"


def test_a_scorer_that_gives_no_number_rates_the_node_lowest(client):
    client.register_nodes(node("0", cpu=4, labels={"price": "nan"}))
    assert client.schedule(task("t", cpu=1, node_policy="cheapest")).placements[0].node == "b"


def test_an_entry_point_that_does_not_load_stops_the_server(tmp_path, monkeypatch, start_server):
    install(tmp_path, monkeypatch, "broken", "", {"schedsvc.plugins": {"gone": "broken:missing"}})
    with pytest.raises(StartupError, match="cannot load gone"):
        start_server()
