"""The benchmarks still run, at a size where their figures mean nothing."""

import json
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

from schedsvc_tools.bench import __main__ as bench
from schedsvc_tools.bench import throughput
from schedsvc_tools.bench.packing import arrivals
from schedsvc_tools.bench.peer import Peer
from schedsvc_tools.bench.rates import Rate
from schedsvc_tools.bench.suite import BENCHMARKS
from schedsvc_tools.errors import ToolError
from schedsvc_tools.replay.trace import gpu_capacity, read_nodes, read_pods

OPENB = Path(__file__).parents[3] / "shared" / "openb"


def test_every_benchmark_is_there():
    for target in BENCHMARKS.values():
        assert callable(pkgutil.resolve_name(f"schedsvc_tools.bench.{target}"))


@pytest.mark.bench
@pytest.mark.parametrize(
    ("name", "count"), [("loops", 1), ("enqueue", 1), ("cycle", 1), ("full", 4), ("tracing", 2)]
)
def test_a_small_run(capsys, name, count):
    assert bench.main([name, "--scale", "0.001", "--no-peer", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)) == count


def test_the_report_tells_met_missed_skipped_and_failed(capsys, monkeypatch):
    def rate(run, load, *_):
        if load.scenario == "anti-affinity":
            raise ToolError("drift")
        return Rate(3000, 250, 40)

    monkeypatch.setattr(throughput, "measure_rate", rate)
    monkeypatch.setattr(throughput, "kube_scheduler", lambda _: Peer({"plain": 31, "spread": 20}))
    assert bench.main(["plain", "spread", "anti-affinity", "packing"]) == 1
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    plain, spread, failed, skipped = ([c.strip() for c in row.split("|")[2:5]] for row in lines[2:])
    assert plain == [
        "3,000/s; kube-scheduler plain 31/s (96.8x); "
        "a task takes 250 µs in the server and 40 µs in the client",
        "100x",
        "MISSED",
    ]
    assert (spread[2], failed[0], skipped[0][:8]) == ("met", "failed: drift", "skipped:")


@pytest.mark.skipif(not OPENB.is_dir(), reason="the trace is not in ../shared/openb")
def test_arrivals_equal_those_of_an_independent_script(tmp_path):
    pods, nodes = OPENB / "openb_pod_list_default.csv", OPENB / "openb_node_list_gpu_node.csv"
    command = [sys.executable, OPENB / "openb.py", "arrivals", pods, nodes, "--seed=3"]
    (tmp_path / "theirs.csv").write_bytes(subprocess.check_output(command))
    ours = arrivals(read_pods(pods), gpu_capacity(read_nodes(nodes)), 3)
    theirs = read_pods(tmp_path / "theirs.csv")
    assert [p.name.split("-copy")[0] for p in ours] == [p.name.split("-tuned")[0] for p in theirs]
