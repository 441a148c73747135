"""The manual's example, and the benchmarks at a size where their figures mean nothing."""

import json
import re
from pathlib import Path

import pytest

from schedsvc_client import node
from schedsvc_tools.bench import __main__ as bench
from schedsvc_tools.bench import queues

PAGE = (Path(__file__).parents[2] / "docs" / "queues.md").read_text()


def test_the_example_places_its_gang_in_one_rack(site, client):
    client.register_nodes(node(f"n{i}", gpus=8, labels={"rack": "ab"[i > 2]}) for i in range(7))
    source = re.search(r"```python\n(.*?)```", PAGE, re.S)[1]
    exec(source.replace("127.0.0.1:50051", site.server.address), {})
    site.settle()
    assert set(site.nodes().values()) == {"n3", "n4", "n5", "n6"}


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
