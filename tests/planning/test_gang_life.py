"""What becomes of a gang once it has started: successes, replacements, requeues and grace."""

import pytest

from schedsvc.v1.common_pb2 import NamespacedName
from schedsvc_client import (
    InvalidArgumentError,
    assignment,
    assignment_of,
    evict,
    group,
    node,
    place,
    queue,
    report,
    task,
    workload,
)
from tests.planning.support import gang, lone, where

CORE = {"cpu": 1}


@pytest.fixture
def machines(client):
    """Two racks of three one-core nodes: a0 to a2, and b0 to b2."""
    nodes = [node(f"{r}{i}", cpu=1, labels={"rack": r}) for r in "ab" for i in range(3)]
    client.register_nodes(nodes)
    client.put_queues([queue("team")])
    return nodes


pytestmark = pytest.mark.usefixtures("machines")


def one(name, **options):
    return workload("g", task(name, cpu=1), **options)


def test_a_success_counts_after_a_replacement_has_joined(site, client):
    site.enqueue(gang("g", 3, CORE, min_tasks=3))
    site.report("exited", "g0")
    site.report("failed", "g1")
    site.enqueue(one("retry", min_tasks=3))
    site.advance(600)
    assert site.names("assigned") == ["g2", "retry"]
    assert client.get_workload("g").succeeded_count == 1


def test_a_success_counts_for_a_gang_that_was_scheduled(site, client):
    site.run(gang("g", 3, CORE, min_tasks=3))
    site.report("exited", "g0")
    site.report("failed", "g1")
    assert list(where(client.schedule(one("retry", min_tasks=3)))) == ["retry"]


def test_a_last_wave_starts_on_successes_that_the_manager_names_however_often(site, client):
    done = [task("done")]
    site.enqueue(one("last", min_tasks=3, succeeded=done))
    site.enqueue(workload("g", [], min_tasks=3, succeeded=done))
    assert site.reason("g").endswith("2 of 3 are here")
    site.enqueue(workload("g", [], min_tasks=3, succeeded=task("also")))
    assert site.names() == ["last"]
    site.report("exited", "last")
    site.enqueue(one("again", min_tasks=3))
    assert site.reason("g").endswith("1 of 3 are here")


@pytest.mark.parametrize(("event", "stopping"), [("exited", []), ("failed", ["g1"])])
def test_a_member_that_a_sync_left_out_counts_once_its_exit_is_reported(
    site, client, machines, event, stopping
):
    site.enqueue(gang("g", 2, CORE))
    site.report("running", "g0", "g1")
    gone, stays = site.allocations()
    client.sync(nodes=machines, allocations=[report(stays, "running", assignment_of(stays))])
    client.report_allocations(report(gone, event))
    site.advance(60)
    assert site.names("stopping") == stopping


@pytest.mark.parametrize("begin", ["enqueue", "schedule", "plan"])
@pytest.mark.parametrize("mend", ["enqueue", "schedule"])
def test_a_replacement_inherits_terms_and_topology_on_every_path(site, client, begin, mend):
    work = gang("g", 2, CORE, queue="team", priority=5, required_level="rack")
    site.run(lone("filler", cpu=1, node_name="b0"))
    if begin == "plan":
        assert not client.submit_plan(client.simulate(work).plan).rejected
    else:
        getattr(client, begin)(work)
    site.settle()
    site.report("failed", "g0")
    refused = client.submit_plan(place(task("g0", cpu=1), "a0", workload="g")).rejected
    assert [each.rejection.code for each in refused] == ["outside_domain"]
    with client.cycle(task("g0", cpu=1), workload="g") as cycle:
        assert list(cycle.filter().feasible) == ["b1"]
    getattr(client, mend)(one("g0", user="ada"))
    site.settle()
    mended = site.allocations()[1]
    terms = mended.terms
    assert (mended.node, terms.queue, terms.priority, terms.user) == ("b1", "team", 5, "ada")


def test_a_replacement_goes_before_older_work(site, client):
    site.enqueue(lone("older", cpu=1, node_name="spare", terms={"never_preempts": True}))
    site.enqueue(gang("g", 6, CORE, queue="team"))
    client.remove_nodes(["a0"])
    site.settle()
    client.register_nodes(node("spare", cpu=1))
    site.settle()
    assert site.nodes()["g0"] == "spare"


def test_a_plan_that_begins_a_gang_is_bound_by_its_topology(client):
    members = [place(task(name, cpu=1), name, workload="g") for name in ("a0", "b0")]
    split = group(*members, gangs=workload("g", [], required_level="rack"))
    [refusal] = client.submit_plan(split).rejected
    assert (refusal.operation_index, refusal.rejection.code) == (1, "outside_domain")
    assert not client.submit_plan(group(*members)).rejected


def test_a_plan_s_placements_take_the_terms_of_the_gang_that_it_begins(client):
    client.put_queues(queue("small", limit={"cpu": 1}))
    members = [place(task(name, cpu=1), name, workload="g", priority=9) for name in ("a0", "b0")]
    declared = workload("g", [], queue="small", priority=7, non_preemptible=True)
    [refusal] = client.submit_plan(group(*members, gangs=declared)).rejected
    assert (refusal.operation_index, refusal.rejection.code) == (1, "queue_limit_exceeded")
    stranger = place(task("stranger", cpu=1), "b0")
    member, other = client.submit_plan(group(members[0], stranger, gangs=declared)).placements
    terms = [client.get_allocation(each.allocation_id).terms for each in (member, other)]
    assert [(each.queue, each.priority) for each in terms] == [("small", 9), ("default", 0)]
    assert client.submit_plan(evict(member)).rejected[0].rejection.code == "not_preemptible"


def test_a_workload_that_has_not_started_takes_the_terms_that_it_is_given(site, client):
    site.enqueue(gang("g", 7, CORE, queue="team", priority=5, required_level="rack"))
    site.enqueue(gang("g", 7, CORE))
    status = client.get_workload("g")
    assert (status.terms.queue, status.terms.priority) == ("default", 0)
    assert not status.HasField("topology")


def test_a_requeued_gang_waits_whole_and_keeps_its_place_in_the_queue(site, client):
    site.enqueue(gang("g", 6, CORE, requeue=True))
    site.advance(1)
    site.enqueue(gang("later", 6, CORE))
    since = client.get_workload("g").enqueue_time_unix_ms
    client.submit_plan(group(*map(evict, site.allocations())))
    site.report("exited", "g0")
    assert site.names("assigned") == []
    site.finish_stopping()
    assert site.names("assigned") == [f"g{index}" for index in range(6)]
    assert client.get_workload("g").enqueue_time_unix_ms == since


def test_only_an_eviction_requeues(site, client):
    site.enqueue(gang("g", 4, CORE, min_tasks=1, requeue=True))
    site.report("exited", "g0")
    site.report("failed", "g1")
    client.submit_plan(group(*map(evict, site.allocations())))
    client.cancel(tasks=NamespacedName(name="g2"))
    site.finish_stopping()
    assert site.names() == ["g3"]


def test_each_gang_has_its_own_grace_and_only_an_enqueued_one_has_the_servers(site, client):
    site.enqueue(gang("patient", 2, {}, gang_grace_ms=300_000))
    site.run([gang("hasty", 2, {}, gang_grace_ms=0), gang("unwatched", 2, {})])
    fact = assignment(task("told"), "a0", workload="told", min_tasks=2, gang_grace_ms=5000)
    client.report_allocations(report("id", "running", fact))
    site.report("failed", "patient0", "hasty0", "unwatched0")
    assert site.names("stopping") == ["hasty1"]
    site.advance(299)
    assert site.names("stopping") == ["hasty1", "told"]
    site.advance(1)
    assert site.names("stopping") == ["hasty1", "patient1", "told"]


def test_a_task_cannot_both_run_and_have_succeeded(client):
    with pytest.raises(InvalidArgumentError, match=r"succeeded_tasks\[0\].name"):
        client.enqueue(one("t", succeeded=task("t")))
