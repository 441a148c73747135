"""Every recorded verdict of kube-scheduler, by each of the three ways to get ours."""

import json
import lzma
from pathlib import Path

import pytest

from schedsvc.v1.allocation_pb2 import Assignment
from schedsvc.v1.scheduler_service_pb2 import Group, Operation
from schedsvc_kube.explain import explain
from schedsvc_kube.manifests import Manifests
from schedsvc_kube.staging import stage_dump

CASES = json.loads(lzma.decompress(Path(__file__).with_name("corpus.json.xz").read_bytes()))


def manifests(document):
    found = Manifests()
    found.add_documents([document], "corpus")
    assert not found.notes
    return found


def by_filter_on_each(client, task, nodes):
    with client.cycle(task) as cycle:
        feasible = [name for reply in cycle.stream_filter(nodes) for name in reply.feasible]
        assert cycle.candidates is None or set(feasible) <= set(cycle.candidates)
        assert cycle.rejection is None or not feasible
        return feasible


def by_verification(client, task, nodes):
    """Follows each placement with one that must fail, so that no group ever commits."""
    impossible = Operation(place=Assignment(task=task, node="no-such-node"))
    impossible.place.task.name = "impossible"
    reply = client.submit_plan(
        Group(operations=[Operation(place=Assignment(task=task, node=node)), impossible])
        for node in nodes
    )
    assert len(reply.rejected) == len(nodes)
    return [nodes[each.group_index] for each in reply.rejected if each.operation_index == 1]


def test_the_corpus_is_whole():
    assert sum(len(case["expected"]) for case in CASES.values()) == 1200


@pytest.mark.parametrize("name", CASES)
def test_verdicts_are_kube_schedulers(name, client):
    case = CASES[name]
    expected = {key: verdict["feasible"] for key, verdict in case["expected"].items()}
    nodes = sorted(i["metadata"]["name"] for i in case["cluster"]["items"] if i["kind"] == "Node")
    stage = stage_dump(
        client, manifests(case["pods"]), manifests(case["cluster"]), all_replicas=False
    )

    assert {key: verdict.feasible for key, verdict in explain(stage).items()} == expected
    for judge in (by_filter_on_each, by_verification):
        verdicts = {each.key: judge(client, each.task, nodes) for each in stage.candidates}
        assert verdicts == expected, judge.__name__
