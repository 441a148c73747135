"""The words of other schedulers and of operators, in files."""

import pytest

from schedsvc_kube.admission import Admission
from schedsvc_kube.apply import apply
from schedsvc_kube.candidates import candidate
from schedsvc_kube.dialects.base import Progress
from schedsvc_kube.dialects.upstream import UpstreamPodGroup
from schedsvc_kube.dialects.values import FOR_EVER_MS
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.expansion import pods_of
from tests.kube import dialect_objects as theirs
from tests.kube.conftest import manifests_of
from tests.kube.dialect_objects import GPU, KAI, members, queue, rack
from tests.kube.objects import GROUP, card, hami_node, node, pod, pod_group, priority_class, thing

GANGS = {
    "coscheduling": theirs.coscheduling_gang,
    "upstream": theirs.upstream_gang,
    "volcano": theirs.volcano_gang,
    "kai": theirs.kai_gang,
    "yunikorn": theirs.yunikorn_gang,
} | {
    make.__name__: lambda make=make: [queue("team"), make()]
    for make in (
        theirs.jobset,
        theirs.leader_worker_set,
        theirs.ray_cluster,
        theirs.pytorch_job,
        theirs.volcano_job,
    )
}


def candidates(*objects):
    manifests = manifests_of(objects)
    admission, pods = Admission(manifests), list(pods_of(manifests, all_replicas=True))
    admission.expect(pods)
    return {each.metadata.name: candidate(each, manifests, admission) for each in pods}


def job(size, annotations):
    spec = {"parallelism": size, "template": theirs.template()}
    return thing("batch/v1", "Job", "j", {"annotations": annotations}, spec=spec)


def minimums(*objects):
    """Of each workload."""
    return {each.workload: each.terms.min_tasks for each in candidates(*objects).values()}


@pytest.mark.parametrize("name", GANGS)
def test_a_gang_is_placed_whole_or_not_at_all_in_its_rack_and_queue(outcome, name):
    objects = GANGS[name]()
    small = outcome(rack("a", 1, 1) + rack("b", 2), *objects)
    assert not small.placements
    assert ["rack" in why or "tier-1" in why for why in small.unplaced.values()] == [True] * 3
    large = outcome(rack("c", 1, 2), *objects)
    assert sorted(large.placements.values()) == ["c0", "c1", "c1"]
    assert not large.notes
    assert {each.terms.queue.removeprefix("root.") for each in candidates(*objects).values()} == {
        "team"
    }


@pytest.mark.parametrize("make", [theirs.volcano_gang, theirs.kai_gang, theirs.yunikorn_gang])
def test_workers_do_not_make_up_for_a_leader_that_does_not_fit(outcome, make):
    *objects, leader, first, second = make()
    leader["spec"]["containers"][0]["resources"]["limits"][GPU] = 9
    third = second | {"metadata": second["metadata"] | {"name": "third"}}
    assert not outcome(rack("a", 8), *objects, leader, first, second, third).placements


def test_kai_subgroups_each_keep_to_a_rack_and_two_of_three_will_do(outcome):
    near = {"topology": "fabric", "requiredTopologyLevel": "rack"}
    parts = [{"name": name, "minMember": 2, "topologyConstraint": near} for name in "xyz"]
    group = thing(KAI, "PodGroup", "g", spec={"minSubGroup": 2, "subGroups": parts})
    marks = {"pod-group-name": "g"}
    pods = [p for n in "xyz" for p in members(2, {"kai.scheduler/subgroup-name": n}, marks, n)]
    cluster = rack("a", 1, 1, 1) + rack("b", 1, 1, 1)
    found = outcome(cluster, theirs.kai_topology(), group, *pods, pod("stray", annotations=marks))
    racks = {(name[-2], on[0]) for name, on in found.placements.items()}
    assert (len(found.placements), len(racks)) == (4, 2)
    assert "must name a leaf" in found.unplaced["default/stray"]


@pytest.mark.parametrize(
    ("wish", "racks"),
    [
        ({"highestTierAllowed": 2}, "aab"),
        ({"highestTierAllowed": 0}, ""),
        ({"highestTierName": "row"}, ""),
        ({"mode": "soft"}, "aab"),
    ],
)
def test_a_volcano_gang_reaches_as_high_as_it_may(outcome, wish, racks):
    objects = theirs.volcano_gang()
    objects[1]["spec"]["networkTopology"] = wish
    found = outcome(rack("a", 1, 1) + rack("b", 1) + rack("c", 2), *objects)
    assert "".join(sorted(on[0] for on in found.placements.values())) == racks


def test_a_hypernode_with_a_wrong_pattern_is_named():
    wrong = theirs.hypernode("d", 1, {"regexMatch": {"pattern": "("}})
    with pytest.raises(ManifestError, match="HyperNode d: regexMatch"):
        candidates(wrong, *theirs.volcano_gang())


def test_pods_that_are_made_only_after_others_start_are_not_one_gang_with_those():
    later = theirs.replicated_job("train", 2, 2, dependsOn=[{"name": "load", "status": "Complete"}])
    assert minimums(theirs.jobset(theirs.replicated_job("load", 1), later)) == {
        "jobset/default/g": 1,
        "jobset/default/g/train": 4,
    }
    assert minimums(theirs.leader_worker_set(startupPolicy="LeaderReady")) == {
        "leaderworkerset/default/g-0": 1,
        "leaderworkerset/default/g-0/workers": 2,
    }
    exclusive = theirs.jobset()
    exclusive["metadata"]["annotations"]["alpha.jobset.sigs.k8s.io/exclusive-topology"] = "rack"
    assert set(minimums(exclusive).values()) == {1}
    spark, groups = {"spark-app-selector": "s"}, theirs.task_groups(driver=1, executor=2)
    assert minimums(
        *members(1, spark, theirs.in_task_group("driver") | groups, "d"),
        *members(2, spark, theirs.in_task_group("executor")),
    ) == {"yunikorn/default/s/driver": 1, "yunikorn/default/s/executor": 2}


@pytest.mark.parametrize(
    ("owner", "expected"),
    [
        (theirs.ray_cluster(enableInTreeAutoscaling=True), [2]),
        (theirs.pytorch_job(elasticPolicy={"minReplicas": 1}), [2]),
        (theirs.pytorch_job(runPolicy={"schedulingPolicy": {"minAvailable": 2}}), [2]),
        (theirs.volcano_job(minAvailable=2), [2]),
        (theirs.leader_worker_set(replicas=2), [3, 3]),
    ],
)
def test_an_owner_says_how_few_pods_will_do(owner, expected):
    assert list(minimums(owner).values()) == expected


def test_an_owners_pods_may_name_a_podgroup_or_decline_to_be_a_gang():
    owner = theirs.leader_worker_set()
    metadata = owner["spec"]["leaderWorkerTemplate"]["workerTemplate"]["metadata"]
    metadata["annotations"]["schedsvc.io/gang"] = "false"
    assert set(minimums(owner).values()) == {1}
    metadata["labels"][GROUP] = "named"
    assert minimums(owner, pod_group("named", 2)) == {"podgroup/default/named": 2}


def test_explain_takes_one_pod_of_each_template(feasible):
    found = feasible([*rack("a", 1), node("plain")], theirs.jobset(), theirs.pytorch_job())
    assert found == {name: ["a0"] for name in ("g-leader-0", "g-worker-0", "g-master", "g-worker")}


def test_an_owner_with_too_many_pods_is_refused():
    with pytest.raises(ManifestError, match=r"JobSet default/g: .*0 to 100,000"):
        candidates(theirs.jobset(theirs.replicated_job("w", 2**31 - 1, 2**31 - 1)))


def test_a_plain_job_keeps_to_the_topology_that_it_asks_for(outcome):
    spec = {"parallelism": 3, "template": theirs.template(annotations=theirs.IN_ONE_RACK)}
    found = outcome(rack("a", 1, 1) + rack("b", 1), thing("batch/v1", "Job", "j", spec=spec))
    assert len({on[0] for on in found.placements.values()}) == 1


@pytest.mark.parametrize(
    "key", ["scheduling.volcano.sh/group-min-member", "kai.scheduler/batch-min-member"]
)
def test_a_minimum_that_an_owner_states_makes_a_gang_of_its_pods(outcome, key):
    assert not outcome(rack("a", 2), job(4, {key: "3"})).placements
    assert len(outcome(rack("b", 1), job(4, {key: "3"})).placements) == 3
    spec = {"replicas": 2, "template": theirs.template()}
    web = thing("apps/v1", "Deployment", "web", {"annotations": {key: "2"}}, spec=spec)
    assert candidates(web)["web-0"].terms.gang_grace_ms == FOR_EVER_MS


def test_volcanos_topology_may_be_written_as_annotations(outcome):
    fabric = [each for each in theirs.volcano_gang() if each["kind"] == "HyperNode"]
    wish = {
        "scheduling.volcano.sh/group-min-member": "3",
        "volcano.sh/network-topology-highest-tier": "1",
    }
    assert not outcome(rack("a", 1, 1) + rack("b", 1) + fabric, job(3, wish)).placements
    with pytest.raises(ManifestError, match="expected hard or soft, not 'firm'"):
        candidates(*fabric, job(3, {"volcano.sh/network-topology-mode": "firm"}))


def test_a_gang_that_only_kais_grouper_would_make_does_not_start_in_part():
    owner = {"apiVersion": "kubeflow.org/v1", "kind": "TFJob", "name": "t", "controller": True}
    labels, metadata = {"kai.scheduler/queue": "a"}, {"ownerReferences": [owner]}
    found = candidates(
        pod("rank", labels=labels, metadata=metadata),
        pod("loner", labels=labels | {"schedsvc.io/gang": "false"}, metadata=metadata),
    )
    assert "has not made a gang of its TFJob" in found["rank"].held_back
    assert not found["loner"].held_back


def test_a_rayjobs_cluster_does_not_wait_for_its_submitter():
    groups = theirs.task_groups(headgroup=1, gpu=2, submitter=1)
    head = members(1, {"applicationId": "r"}, theirs.in_task_group("headgroup") | groups)
    assert minimums(*head) == {"yunikorn/default/r": 3}


def test_sparks_executors_come_and_go_in_their_drivers_queue():
    app, groups = {"spark-app-selector": "s"}, theirs.task_groups(driver=1, executor=2)
    found = candidates(
        pod("d", labels=app | {"queue": "a"}, annotations=theirs.in_task_group("driver") | groups),
        *(
            pod(n, labels=app | {"spark-exec-id": n}, annotations=theirs.in_task_group("executor"))
            for n in "123"
        ),
    )
    assert [each.terms.min_tasks for each in found.values()] == [1, 2, 2, 1]
    assert found["3"].workload != found["2"].workload
    assert {(e.terms.queue, e.terms.gang_grace_ms) for e in found.values()} == {
        ("root.a", FOR_EVER_MS)
    }


def test_a_priority_class_may_opt_out_of_yunikorns_preemption(client):
    kept = priority_class("kept", 1)
    kept["metadata"]["annotations"] = {"yunikorn.apache.org/allow-preemption": "false"}
    apply(client, manifests_of([kept]))
    apply(client, manifests_of([pod("p", priorityClassName="kept")]), enqueue=True)
    assert client.get_workload("default/p").terms.non_preemptible


def test_a_restarted_jobset_owes_nothing_to_the_ranks_that_succeeded_before(outcome):
    def rank(name, attempt, **fields):
        marks = {"jobset-name": "g", "replicatedjob-name": "w", "restart-attempt": attempt}
        labels = {f"jobset.sigs.k8s.io/{key}": value for key, value in marks.items()}
        owners = [{"apiVersion": "v1", "kind": "Other", "name": "o", "controller": True}]
        return pod(name, {GPU: 1}, labels=labels, metadata={"ownerReferences": owners}, **fields)

    owner = theirs.jobset(theirs.replicated_job("w", 2))
    done = rank("old", "0", nodeName="a0", status={"phase": "Succeeded"})
    assert not outcome([*rack("a", 1), owner, done], rank("x", "1"), rank("y", "1")).placements
    assert outcome([*rack("a", 1), owner, done], rank("x", "0")).placements


def test_the_template_of_a_jobsets_job_speaks_for_its_pods():
    replicated = theirs.replicated_job("w", 1)
    replicated["template"]["metadata"] = {"labels": {"schedsvc.io/queue": "nearer"}}
    assert candidates(theirs.jobset(replicated))["g-w-0-0"].terms.queue == "nearer"


def test_a_ray_cluster_has_its_labels_terms_and_outlives_its_workers_in_any_dialect():
    owner = theirs.ray_cluster()
    owner["metadata"]["labels"] = {
        "yunikorn.apache.org/queue": "root.a",
        "ray.io/priority-class-name": "high",
    }
    terms = candidates(owner, priority_class("high", 7))["g-head-0"].terms
    assert (terms.queue, terms.priority) == ("root.a", 7)
    owner["spec"]["headGroupSpec"]["template"]["metadata"]["labels"][GROUP] = "named"
    assert candidates(owner, pod_group("named", 2))["g-head-0"].terms.gang_grace_ms == FOR_EVER_MS


def test_a_kai_fraction_is_placed_only_where_hami_will_give_it(outcome):
    def half(name, limits):
        return pod(name, limits, annotations={"gpu-fraction": "0.5"})

    cluster = [node("cpu"), *rack("plain", 8), hami_node("hami", card("A"))]
    small = pod("small", {GPU: 1}, annotations={"gpu-memory": "4096"})
    found = outcome(cluster, half("bare", {}), half("a", {GPU: 1}), small, half("z", {GPU: 1}))
    assert list(found.placements.values()) == ["hami", "hami"]
    assert "default/small" in found.placements
    assert (
        "add `nvidia.com/gpu: 1` to the limits of container main" in found.unplaced["default/bare"]
    )


def test_a_fraction_that_kai_has_bound_is_counted_in_its_reservation_pod(outcome):
    running = pod("half", annotations={"gpu-fraction": "0.5"}, nodeName="a0")
    cluster = [*rack("a", 2), running, pod("reservation", {GPU: 1}, nodeName="a0")]
    assert list(outcome(cluster, *members(2)).placements.values()) == ["a0"]


@pytest.mark.parametrize(
    ("labels", "annotations", "terms"),
    [
        ({"kai.scheduler/queue": "a"}, {}, {"queue": "a", "non_preemptible": False}),
        ({"project": "p"}, {}, {"queue": "p"}),
        ({"project": "other", "queue": "mail", "priorityClassName": "build"}, {}, {"queue": ""}),
        (
            {"kai.scheduler/queue": "a", "priorityClassName": "build"},
            {},
            {"priority": 100, "non_preemptible": True},
        ),
        ({"kai.scheduler/preemptibility": "non-preemptible"}, {}, {"non_preemptible": True}),
        ({"kai.scheduler/queue": "a", "priorityClassName": "system"}, {}, {"priority": 0}),
        ({"kai.scheduler/queue": "a", "schedsvc.io/queue": "b"}, {}, {"queue": "b"}),
        ({}, {"scheduling.volcano.sh/queue-name": "v"}, {"queue": "v"}),
        ({"volcano.sh/queue-name": "v"}, {}, {"queue": "v"}),
        ({"runai/queue": "a"}, {}, {"queue": "a"}),
        ({}, {"kai.scheduler/queue": "a"}, {"queue": "a"}),
        ({"kai.scheduler/queue": "a", "priorityClassName": "meek"}, {}, {"never_preempts": True}),
        ({}, {"volcano.sh/preemptable": "false"}, {"non_preemptible": True}),
        ({"yunikorn.apache.org/queue": "Team.A"}, {}, {"queue": "root.team.a"}),
        ({"queue": "root.default"}, {}, {"queue": ""}),
        ({}, {"yunikorn.apache.org/user.info": '{"user": "ada"}'}, {"user": "ada"}),
        ({}, {"yunikorn.apache.org/allow-preemption": "false"}, {"non_preemptible": True}),
        (
            {"schedsvc.io/user": "ada"},
            {"schedsvc.io/max-runtime": "1h30m", "schedsvc.io/resume-cost": "90s"},
            {"user": "ada", "max_runtime_ms": 5_400_000, "resume_cost_ms": 90_000},
        ),
    ],
)
def test_terms(labels, annotations, terms):
    classes = [priority_class("build", 100), priority_class("system", 2_000_000_000)]
    classes.append(priority_class("meek", 5, preemptionPolicy="Never"))
    given = pod("p", labels=labels, annotations=annotations)
    found = candidates(*classes, thing("scheduling.run.ai/v2", "Queue", "p"), given)["p"].terms
    assert {name: getattr(found, name) for name in terms} == terms


@pytest.mark.parametrize(
    ("key", "is_held"),
    [
        ("nvidia.com/gpumem", False),
        ("hami.io/device-scoring-weights", False),
        ("hami.io/gpu-scheduler-policy", False),
        ("sla-waiting-time", False),
        ("volcano.sh/cooldown-time", False),
        ("kai.scheduler/segment-size", False),
        ("yunikorn.apache.org/schedulingPolicyParameters", False),
        ("schedsvc.io/max-runtim", False),
        ("kueue.x-k8s.io/podset-preferred-topology", False),
        ("kueue.x-k8s.io/priority-class", False),
        ("scheduling.x-k8s.io/pod-group", False),
        ("kai.scheduler/subgroup-name", False),
        ("kai.scheduler/batch-min-member", True),
        ("kueue.x-k8s.io/podset-required-topology", True),
        ("kueue.x-k8s.io/pod-group-name", True),
        ("kai.scheduler/segment-topology-required-placement", True),
        ("scheduling.volcano.sh/group-min-member", True),
    ],
)
def test_what_is_not_honoured_is_named(client, key, is_held):
    applied = apply(client, manifests_of([pod("p", annotations={key: "2"})]), enqueue=True)
    assert [key in note for note in applied.notes] == [True]
    assert len(client.list_workloads()) == (not is_held)


@pytest.mark.parametrize(
    "key",
    [
        "scheduling.k8s.io/group-name",
        "pod-group-name",
        "gpu-fraction",
        "yunikorn.apache.org/task-groups",
        "nvidia.com/use-gputype",
        "nvidia.com/gpumem",
    ],
)
def test_a_key_that_counts_only_on_a_pod_is_named_if_its_owner_has_it(key):
    (warning,) = candidates(job(1, {key: "1"}))["j-0"].warnings
    assert key in warning


def test_a_queue_that_is_written_on_a_namespace_or_was_not_given_is_named(outcome):
    marked = thing("v1", "Namespace", "default", {"labels": {"kai.scheduler/queue": "a"}})
    first, second = outcome([node("n"), marked], pod("p", labels={"schedsvc.io/queue": "b"})).notes
    assert "label kai.scheduler/queue of Namespace default is not honoured" in first
    assert second == "queue b is not judged, as no Queue was given"


def test_a_task_groups_own_node_selector_is_named_unless_the_pod_has_it():
    group = '[{"name": "w", "minMember": 1, "nodeSelector": {"pool": "gpu"}, "affinity": {}}]'
    marks = theirs.in_task_group("w") | {"yunikorn.apache.org/task-groups": group}
    found = candidates(
        *members(1, {"applicationId": "a"}, marks, "bare"),
        *members(1, {"applicationId": "a"}, marks, "same", nodeSelector={"pool": "gpu"}),
    )
    assert ["nodeSelector of task group w" in each for each in found["bare0"].warnings] == [True]
    assert not found["same0"].warnings


def test_a_task_group_without_an_application_is_not_judged():
    (found,) = candidates(*members(1, annotations=theirs.in_task_group("w"))).values()
    assert "task-group-name (the pod has no" in found.unjudged[0]


def test_a_node_policy_that_is_not_ours_is_named():
    found = candidates(pod("p", {GPU: 1}, annotations={"hami.io/node-scheduler-policy": "numa"}))
    assert "node-scheduler-policy: 'numa' is not honoured" in found["p"].warnings[0]


def test_what_an_operator_would_add_to_its_pods_is_named():
    exclusive = theirs.leader_worker_set()
    exclusive["metadata"]["annotations"]["leaderworkerset.sigs.k8s.io/exclusive-topology"] = "rack"
    assert "exclusive-topology" in candidates(exclusive)["g-0"].unjudged[0]
    with_claims = theirs.leader_worker_set()
    with_claims["spec"]["leaderWorkerTemplate"]["volumeClaimTemplates"] = [{"spec": {}}]
    assert "volumeClaimTemplates" in candidates(with_claims)["g-0"].unjudged[0]
    with_volumes = theirs.volcano_job(volumes=[{"volumeClaimName": "data"}])
    with_volumes["spec"]["tasks"][0]["topologyPolicy"] = "single-numa-node"
    found = candidates(with_volumes)["g-ps-0"]
    assert found.unjudged == ["the spec.volumes of its Job"]
    assert "numa-topology-policy" in found.warnings[0]


def test_a_controllers_pods_share_one_warning(outcome):
    owner = theirs.volcano_job()
    owner["metadata"]["annotations"]["volcano.sh/jdb-min-available"] = "1"
    notes = outcome([*rack("a", 3), queue("team")], owner).notes
    assert ["jdb-min-available of VolcanoJob default/g" in note for note in notes] == [True]


def test_kueues_topology_is_left_to_kueue_where_it_has_admitted_the_pod():
    marks = {"kueue.x-k8s.io/podset-required-topology": "rack", "kueue.x-k8s.io/workload": "w"}
    assert not candidates(pod("p", annotations=marks))["p"].unjudged


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("gpu-fraction", "1.5"),
        ("gpu-fraction", "half"),
        ("gpu-memory", "-3"),
        ("schedsvc.io/max-runtime", "90"),
        ("volcano.sh/preemptable", "perhaps"),
        ("yunikorn.apache.org/task-groups", '[{"name": "w"}]'),
    ],
)
def test_a_wrong_value_is_refused_by_name(key, value):
    with pytest.raises(ManifestError, match=f"Pod default/p: .*{key}"):
        candidates(pod("p", labels={"applicationId": "a"}, annotations={key: value}))


def test_upstreams_condition_tells_of_the_first_placement():
    group = manifests_of(theirs.upstream_gang()).of(UpstreamPodGroup)["default/g"]
    group.status = group.wanted_status(Progress(waiting=3, bound=0, running=0, succeeded=0))
    assert [each["status"] for each in group.status["conditions"]] == ["False"]
    group.status = group.wanted_status(Progress(waiting=0, bound=3, running=0, succeeded=0))
    assert [each["status"] for each in group.status["conditions"]] == ["True"]
    assert not group.wanted_status(Progress(waiting=1, bound=2, running=2, succeeded=0))
