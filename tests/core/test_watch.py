"""Watch, and paged lists."""

import grpc
import pytest

from schedsvc.v1 import cluster_service_pb2 as pb
from schedsvc.v1 import node_service_pb2 as node_pb
from schedsvc.v1.allocation_pb2 import END_REASON_FAILED
from schedsvc.v1.cluster_service_pb2_grpc import ClusterServiceStub
from schedsvc_client import InvalidArgumentError, node, report, task
from tests.core.support import run


@pytest.fixture
def watch(server):
    with grpc.insecure_channel(server.address) as channel:
        stub = ClusterServiceStub(channel)
        yield lambda **fields: stub.Watch(
            pb.WatchRequest(**fields), timeout=60, wait_for_ready=True
        )


def next_commit(stream):
    messages = []
    for message in stream:
        messages += [message] if message.events else []
        if messages and message.end_of_commit:
            return messages
    raise AssertionError("the stream ended")


def node_names(messages):
    return [event.node.node.name for message in messages for event in message.events]


def test_an_allocations_whole_life_is_seen_in_order(client, watch):
    client.register_nodes(node("n"))
    stream = watch(kinds=[pb.KIND_ALLOCATION])
    assert not next(stream).events
    placed = run(client, task("t"))
    client.report_allocations(report(placed, "failed", message="out of memory"))
    events = [next_commit(stream)[0].events[0] for _ in range(3)]
    assert [(each.allocation.state, each.removed) for each in events] == [
        (3, False),
        (4, False),
        (6, True),
    ]
    last = events[-1].allocation
    assert (last.end_reason, last.message) == (END_REASON_FAILED, "out of memory")


def test_a_large_commit_spans_messages_and_resumes_in_the_middle(server, client, watch):
    start = client.sync().cursor
    names = [f"n{index}" for index in range(600)]
    client.register_nodes(map(node, names))
    messages = next_commit(watch(cursor=start))
    assert [each.end_of_commit for each in messages] == [False, False, True]
    assert node_names(messages) == names
    server.restart()
    assert node_names(messages[:1] + next_commit(watch(cursor=messages[0].cursor))) == names
    client.register_nodes(node("next"))
    assert node_names(next_commit(watch(cursor=messages[-1].cursor))) == ["next"]


def test_the_initial_state_runs_into_the_changes(server, client, watch):
    client.register_nodes(node("old"))
    other = server.client(manager="other")
    other.register_nodes(node("theirs"))
    stream = watch(send_initial_state=True, manager="default")
    initial = next_commit(stream)
    other.register_nodes(node("theirs-too"))
    client.remove_nodes("old")
    (removal,) = next_commit(stream)
    assert (node_names(initial), initial[0].initial_state) == (["old"], True)
    assert (node_names([removal]), removal.events[0].removed) == (["old"], True)


@pytest.mark.server(max_watch_events=4)
def test_a_cursor_that_is_too_old_is_an_error_and_not_a_gap(client, watch):
    start = client.sync().cursor
    for index in range(8):
        client.register_nodes(node(f"n{index}"))
    with pytest.raises(grpc.RpcError) as caught:
        next(watch(cursor=start))
    assert caught.value.code() == grpc.StatusCode.OUT_OF_RANGE


def test_a_made_up_cursor_is_refused(watch):
    with pytest.raises(grpc.RpcError) as caught:
        next(watch(cursor="no such cursor"))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def page(client, token=""):
    request = node_pb.ListNodesRequest(page_size=2, page_token=token)
    reply = client.call(request, node_pb.ListNodesResponse)
    return "".join(each.node.name for each in reply.nodes), reply.next_page_token


def test_the_pages_of_a_list_come_from_one_state(server, client):
    client.register_nodes(map(node, "edcba"))
    first, token = page(client)
    client.remove_nodes("c")
    second, last_token = page(client, token)
    assert (first, second, page(client, last_token)) == ("ab", "cd", ("e", ""))
    server.restart()
    assert page(client, token) == ("de", "")
    with pytest.raises(InvalidArgumentError, match="page_token"):
        page(client, "???")
