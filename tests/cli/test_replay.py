import json
import subprocess
import sys
from pathlib import Path

import pytest

OPENB = Path(__file__).parents[3] / "shared" / "openb"
NODES = """sn,cpu_milli,memory_mib,gpu,model
t4,8000,8192,1,T4
v100,8000,8192,2,V100
"""
PODS = """name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time
pair,1000,1024,2,1000,,0,10
part,1000,1024,1,600,T4,0,20
too-much,1000,1024,1,500,T4,5,5
=rest,1000,1024,1,400,T4|A10,5,
late,1000,1024,2,1000,V100,10,20
"""


@pytest.fixture
def trace(tmp_path):
    (tmp_path / "nodes.csv").write_text(NODES)
    (tmp_path / "pods.csv").write_text(PODS)
    return "replay", tmp_path / "nodes.csv", tmp_path / "pods.csv"


def test_pods_are_placed_in_file_order(cli, trace, tmp_path):
    ran = cli(*trace, "--placements", tmp_path / "out.csv", "--batch", 2)
    assert (tmp_path / "out.csv").read_text().split() == [
        "name,node,gpus",
        "pair,v100,0|1",
        "part,t4,0",
        "too-much,,",
        "'=rest,t4,0",
        "late,,",
    ]
    assert (ran.row("unplaced")[1], ran.row("allocation_final")[1]) == ("2", "100.00%")
    assert "no node has: A10" in ran.err


def test_departures_make_room(on_server, trace, client):
    [summary] = on_server(*trace, "--timed", "-o", "json").json()
    assert (summary["unplaced"], summary["gpu_time_served"]) == (1, 100)
    assert summary["gpu_demand_placed"] == pytest.approx(100 * 5 / 5.5, abs=0.001)
    assert summary["allocation_mean"] == pytest.approx(100 * (2.6 * 5 + 3 * 15) / 60, abs=0.001)
    assert [each.task.name for each in client.list_allocations()] == ["=rest"]
    [hurried] = on_server(*trace, "--timed", "--speedup", 2, "-o", "json").json()
    assert hurried["unplaced"] == 2


def test_policies_side_by_side(on_server, trace, tmp_path, client):
    outputs = ("--placements", tmp_path / "out.csv", "--plot", tmp_path / "plot.svg")
    ran = on_server(*trace, "--policy", "binpack", "--policy", "spread", *outputs)
    assert ran.row("policy") == ["policy", "binpack", "spread"]
    assert {each.task.spec.node_policy for each in client.list_allocations()} == {"spread"}
    for policy in ("binpack", "spread"):
        assert policy in (tmp_path / "plot.svg").read_text()
        assert (tmp_path / f"out.{policy}.csv").exists()


def test_mistakes_are_found_before_anything_is_sent(on_server, trace, tmp_path, client):
    assert "choose from binpack" in on_server(*trace, "--policy", "best").err
    assert "overwrite" in on_server(*trace, "--placements", trace[2]).error()
    assert "no folder" in on_server(*trace, "--placements", tmp_path / "no" / "o.csv").error()
    assert ".png" in on_server(*trace, "--plot", tmp_path / "plot.doc").error()
    assert "--timed" in on_server(*trace, "--speedup", 2).error()
    assert "no column sn" in on_server("replay", trace[2], trace[1]).error()
    assert "No such file" in on_server("replay", trace[1], tmp_path / "none.csv").error()
    assert (client.get_status().node_count, trace[2].read_text()) == (0, PODS)


@pytest.mark.skipif(not OPENB.is_dir(), reason="the trace is not in ../shared/openb")
def test_an_independent_checker_accepts_a_slice_of_the_real_trace(on_server, tmp_path):
    def checker(*arguments):
        return subprocess.check_output([sys.executable, OPENB / "openb.py", *arguments], text=True)

    nodes, pods, out = (tmp_path / name for name in ("nodes.csv", "pods.csv", "out.csv"))
    nodes.write_text("\n".join((OPENB / "openb_node_list_gpu_node.csv").read_text().split()[::15]))
    pods.write_text(checker("arrivals", OPENB / "openb_pod_list_gpuspec33.csv", nodes, "--seed=1"))
    [summary] = on_server("replay", nodes, pods, "--placements", out, "-o", "json").json()
    verified = json.loads(checker("verify", nodes, pods, out))
    assert verified == {name: summary[name] for name in verified}
