"""The policy and its baseline on a slice of the public trace, judged by the trace's own checker."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from schedsvc_tools.bench.fgd import place_by_fgd
from schedsvc_tools.bench.pod_lists import DERIVED
from schedsvc_tools.replay.run import replay
from schedsvc_tools.replay.trace import read_nodes, read_pods

OPENB = Path(__file__).parents[3] / "shared" / "openb"

pytestmark = pytest.mark.skipif(not OPENB.is_dir(), reason="the trace is not in ../shared/openb")


def openb(*arguments):
    return subprocess.check_output([sys.executable, OPENB / "openb.py", *arguments], text=True)


def test_the_default_policy_beats_fgd_and_both_place_validly(client, tmp_path):
    trace = OPENB / "openb_pod_list_gpushare100.csv"
    fleet, arriving, placed = (tmp_path / name for name in ("nodes", "pods", "placements"))
    header, *rows = (OPENB / "openb_node_list_gpu_node.csv").read_text().splitlines()
    fleet.write_text("\n".join([header, *rows[::10]]))
    arriving.write_text(openb("arrivals", trace, fleet, "--seed=0", "--load=1.05"))
    nodes, pods = read_nodes(fleet), read_pods(arriving)

    def verified(spots):
        lines = [
            f"{pod.name},{spot[0]},{'|'.join(map(str, spot[1]))}" if spot else f"{pod.name},,"
            for pod, spot in zip(pods, spots, strict=True)
        ]
        placed.write_text("\n".join(["name,node,gpus", *lines]))
        return json.loads(openb("verify", fleet, arriving, placed))["allocation_at_100"]

    ours = {
        name: (spot.node, spot.gpus) for name, spot in replay(client, nodes, pods).spots.items()
    }
    baseline = verified(place_by_fgd(nodes, read_pods(trace), pods))
    assert verified(ours.get(pod.name) for pod in pods) > baseline > 80


def test_a_derived_list_has_the_mix_that_its_title_says():
    source, derive = DERIVED["50% of demand multi-GPU"]
    pods = derive(read_pods(OPENB / f"openb_pod_list_{source}.csv"))
    large = sum(pod.demand for pod in pods if pod.gpus > 1)
    assert large / sum(pod.demand for pod in pods) == pytest.approx(0.5, abs=0.01)
    assert len({pod.name for pod in pods}) == len(pods)
