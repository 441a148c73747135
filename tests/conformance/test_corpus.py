"""Every recorded verdict of kube-scheduler, by each of the three ways to get ours."""

import itertools
import json
import lzma
from pathlib import Path

import pytest

from schedsvc.v1.scheduler_service_pb2 import FilterRequest
from schedsvc_client import group, place, task
from schedsvc_kube.explain import explain
from schedsvc_kube.manifests import Manifests
from schedsvc_kube.staging import stage_dump

CASES = json.loads(lzma.decompress(Path(__file__).with_name("corpus.json.xz").read_bytes()))


def manifests(document):
    found = Manifests()
    found.add_documents([document], "corpus")
    assert not found.notes
    return found


def by_filter_on_each(client, tasks, nodes):
    """One stream serves all the cycles, which end with the server."""
    cycles = {key: client.pre_filter(each) for key, each in tasks.items()}
    pairs = list(itertools.product(tasks, nodes))
    replies = client.stream_filter(
        FilterRequest(cycle_id=cycles[key].cycle_id, nodes={"names": [node]}) for key, node in pairs
    )
    for (key, node), reply in zip(pairs, replies, strict=True):
        for name in reply.feasible:
            assert name == node
            assert cycles[key].HasField("all_nodes") or name in cycles[key].node_set.names
            assert not cycles[key].HasField("rejection")
            yield key, name


def by_verification(client, tasks, nodes):
    """Follows each placement with one that must fail, so that no group ever commits."""
    impossible = place(task("impossible"), "no-such-node")
    pairs = list(itertools.product(tasks, nodes))
    reply = client.submit_plan(group(place(tasks[key], node), impossible) for key, node in pairs)
    assert len(reply.rejected) == len(pairs)
    return [pairs[each.group_index] for each in reply.rejected if each.operation_index == 1]


def test_the_corpus_is_whole():
    assert sum(len(case["expected"]) for case in CASES.values()) == 1500


@pytest.mark.parametrize("name", CASES)
def test_verdicts_are_kube_schedulers(name, client):
    case = CASES[name]
    expected = {key: verdict["feasible"] for key, verdict in case["expected"].items()}
    nodes = sorted(i["metadata"]["name"] for i in case["cluster"]["items"] if i["kind"] == "Node")
    stage = stage_dump(
        client, manifests(case["pods"]), manifests(case["cluster"]), all_replicas=False
    )

    assert {key: verdict.feasible for key, verdict in explain(stage).items()} == expected
    tasks = {each.key: each.task for each in stage.candidates}
    for judge in (by_filter_on_each, by_verification):
        verdicts = {key: [] for key in tasks}
        for key, node in judge(client, tasks, nodes):
            verdicts[key].append(node)
        assert verdicts == expected, judge.__name__
