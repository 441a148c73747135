"""The manual's example, and the benchmarks at a size where their figures mean nothing."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

from schedsvc.model.allocation import State
from schedsvc.model.base import DEFAULT
from schedsvc.planning.workloads import cancel
from schedsvc_client import GPU, node, queue
from schedsvc_tools.bench import __main__ as bench
from schedsvc_tools.bench import queues
from tests.planning.support import World, lone, several

PAGE = (Path(__file__).parents[2] / "docs" / "queues.md").read_text()


def test_the_example_places_its_gang_in_one_rack(site, client):
    client.register_nodes(node(f"n{i}", gpus=8, labels={"rack": "ab"[i > 2]}) for i in range(7))
    source = re.search(r"```python\n(.*?)```", PAGE, re.S)[1]
    exec(source.replace("127.0.0.1:50051", site.server.address), {})
    site.settle()
    assert set(site.nodes().values()) == {"n3", "n4", "n5", "n6"}


def test_the_two_teams_get_what_the_table_says():
    table = re.findall(r"^\| [SV][^|]+\| (\d+) \| (\d+) \|", PAGE, re.M)
    teams = [queue("vision", quota={GPU: 16}), queue("speech", quota={GPU: 8})]
    world = World([node(f"n{index}", gpus=8) for index in range(4)], teams)
    speech, vision = (several(name, 8, queue=name, gpus=4) for name in ("speech", "vision"))
    steps = [
        lambda: world.enqueue(speech),
        lambda: world.enqueue(vision[:4]),
        lambda: world.enqueue(speech),
        lambda: world.enqueue(vision),
        lambda: world.enqueue(lone("urgent", "speech", 9, gpus=4)),
        lambda: world.write(lambda draft: cancel(draft, DEFAULT, [each.name for each in vision])),
    ]
    for step, row in zip(steps, table, strict=True):
        step()
        world.settle()
        world.report(world.allocations(State.STOPPING))
        if row == table[-1]:
            world.enqueue(speech)
        world.advance(1000)
        runs = Counter(each.terms.queue for each in world.allocations(State.ASSIGNED))
        assert (str(4 * runs["vision"]), str(4 * runs["speech"])) == row


def test_the_benchmarks_run(capsys, monkeypatch):
    monkeypatch.setattr(queues, "_ROUNDS", 1)
    monkeypatch.setattr(queues, "_IDLE_SECONDS", 0.1)
    assert bench.main(["reclaim", "backlog", "--scale", "0.001", "--no-peer", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)) == 11


@pytest.mark.parametrize(
    ("page", "printed"), [("quotas", "[]\n"), ("disruption", "0\n"), ("time", "[]\n")]
)
def test_the_examples_of_quotas_and_budgets_run(site, capsys, page, printed):
    text = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text()
    source = re.search(r"```python\n(.*?)```", text, re.S)[1]
    exec(source.replace("127.0.0.1:50051", site.server.address), {})
    assert printed in capsys.readouterr().out.splitlines(keepends=True)
