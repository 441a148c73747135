"""The benchmarks of queues, at a size where their figures mean nothing."""

import json

import pytest

from schedsvc_tools.bench import __main__ as bench
from schedsvc_tools.bench import queues


@pytest.mark.bench
def test_the_benchmarks_run(capsys, monkeypatch):
    monkeypatch.setattr(queues, "_ROUNDS", 1)
    monkeypatch.setattr(queues, "_IDLE_SECONDS", 0.1)
    assert bench.main(["reclaim", "backlog", "--scale", "0.001", "--no-peer", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)) == 11
