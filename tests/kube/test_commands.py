"""`apply`, `explain` and `simulate`, as a user runs them."""

import json

import pytest

from tests.kube.objects import (
    GROUP,
    REQUIRED,
    claim,
    claim_template,
    container,
    device_class,
    node,
    pod,
    pod_group,
    priority_class,
    resource_slice,
    selectors,
    thing,
    using,
)
from tests.support.loop import wait_until


@pytest.fixture
def call(run, saved, server):
    """Runs a command on these objects against the server, and gives its JSON or its errors."""

    def call_command(command, *objects, flags=(), status=0):
        flags = [*flags, *(["-o", "json"] if command != "apply" else [])]
        code, out, err = run(command, "-f", saved(*objects), "--server", server.address, *flags)
        assert code == status, err
        return json.loads(out) if command != "apply" and not code else out + err

    return call_command


def test_explain_a_dump(run, saved, server):
    running = pod("running", {"cpu": "3"}, nodeName="a")
    cluster = saved(node("a"), node("b", "2"), running, thing("v1", "Service", "s"))
    volume = [{"name": "\x1b[2J", "persistentVolumeClaim": {}}]
    pods = saved(pod("big", {"cpu": "2500m"}), pod("small", {"cpu": 1}, volumes=volume), running)

    code, out, err = run("explain", "-f", pods, "--cluster", cluster, "-o", "json")
    assert code == 0
    assert "1 Service" in err
    verdicts = json.loads(out)
    assert verdicts["default/big"] == {
        "feasible": [],
        "message": "0/2 nodes fit: 2 insufficient cpu",
    }
    assert verdicts["default/small"]["feasible"] == ["a", "b"]
    assert "not judged: volume" in verdicts["default/small"]["message"]
    assert verdicts["default/running"]["feasible"] == ["a"]

    run("apply", "-f", cluster, "--server", server.address)
    code, out, _ = run("explain", "-f", pods, "--server", server.address)
    assert code == 0
    assert "nearest misses:\n    a: insufficient cpu: needs 2500m, 1 available" in out
    assert "\x1b" not in out


def test_simulate_a_dump_preempts_by_priority_whatever_the_queues(run, saved):
    def resident(name, node_name, **spec):
        return pod(name, {"cpu": 4}, nodeName=node_name, labels={"schedsvc.io/queue": name}, **spec)

    cluster = saved(
        *(node(name) for name in "abc"),
        priority_class("usual", 50, globalDefault=True),
        priority_class("high", 40),
        priority_class("polite", 1000, preemptionPolicy="Never"),
        resident("low", "a", priority=1),
        resident("lower-than-high", "b", priority=30),
        resident("by-default", "c"),
    )
    pods = saved(
        pod("urgent", {"cpu": 4}, priorityClassName="high"),
        pod("polite", {"cpu": 4}, priorityClassName="polite"),
        pod("unknown", priorityClassName="nope"),
        pod("gated", schedulingGates=[{"name": "example.com/quota"}]),
    )
    code, out, err = run("simulate", "-f", pods, "--cluster", cluster, "-o", "json")
    assert code == 0, err
    outcome = json.loads(out)
    unplaced = outcome.pop("unplaced")
    assert outcome == {"placements": {"default/urgent": "a"}, "evictions": ["default/low"]}
    assert "insufficient cpu" in unplaced.pop("default/polite")
    assert "PriorityClass nope" in unplaced.pop("default/unknown")
    assert "example.com/quota" in unplaced.pop("default/gated")
    assert not unplaced


def test_apply_twice_then_finish_a_pod(call, client):
    cluster = [node("a"), pod("r", {"cpu": 3}, nodeName="a"), pod("waiting")]
    for _ in range(2):
        printed = call("apply", *cluster)
        assert "applied 1 node, 1 running pod" in printed
        assert "--enqueue" in printed
    assert len(client.list_allocations()) == 1
    assert call("explain", pod("p", {"cpu": 2}))["default/p"]["feasible"] == []
    call("apply", pod("r", nodeName="a", status={"phase": "Succeeded"}))
    assert call("explain", pod("p", {"cpu": 2}))["default/p"]["feasible"] == ["a"]


def test_prune_removes_what_a_newer_dump_lacks(call, client):
    call("apply", node("a"), node("b"), pod("old", nodeName="a"), pod("kept", nodeName="a"))
    printed = call("apply", node("a"), pod("kept", nodeName="a"), flags=["--prune"])
    assert "removed 2 records" in printed
    assert [each.task.name for each in client.list_allocations()] == ["kept"]
    assert [each.node.name for each in client.list_nodes()] == ["a"]


def test_apply_can_enqueue(call, client):
    assert "1 enqueued pod" in call("apply", pod("waiting"), flags=["--enqueue"])
    assert [each.name for each in client.list_workloads()] == ["default/waiting"]


def test_a_faulty_file_changes_nothing(call, client):
    broken = device_class(selectors=selectors("device.driver =="))
    assert "DeviceClass gpu" in call("apply", node("a"), broken, status=1)
    assert "Pod default/r" in call(
        "apply", node("a"), pod("r", {"cpu": "x"}, nodeName="a"), status=1
    )
    assert client.list_nodes() == []


def test_claims_beside_the_pods_leave_no_trace(call, client):
    call("apply", node("a"), node("b"))
    call("apply", resource_slice("b", "x"))
    asked = [pod("p", resourceClaims=using("mine")), claim("mine"), device_class()]
    assert call("explain", *asked)["default/p"]["feasible"] == ["b"]
    assert call("simulate", *asked)["placements"] == {"default/p": "b"}
    assert client.list_claims() == client.list_device_classes() == client.list_allocations() == []


def test_questions_need_no_right_to_write(run, saved, start_server, tmp_path):
    tokens = {"writer": "writer-0123456789abcdef", "reader": "reader-0123456789abcdef"}
    (tmp_path / "tokens").write_text("{writer}\n{reader} role=read-only\n".format(**tokens))
    server = start_server(auth_token_file=tmp_path / "tokens")

    def call(who, command, *objects, flags=("-o", "json")):
        (tmp_path / who).write_text(tokens[who])
        login = ["--server", server.address, "--token-file", str(tmp_path / who)]
        code, out, err = run(command, "-f", saved(*objects), *login, *flags)
        assert code == 0, err
        return out

    cluster = [node("a"), node("b"), resource_slice("b", "x"), claim_template("one")]
    call("writer", "apply", *cluster, flags=())
    made = [{"name": "c", "resourceClaimTemplateName": "one"}]
    asked = [pod("p", resourceClaims=made), device_class()]
    assert json.loads(call("reader", "explain", *asked))["default/p"]["feasible"] == ["b"]
    assert json.loads(call("reader", "simulate", *asked))["placements"] == {"default/p": "b"}


def test_objects_beside_the_pods_hide_the_servers(call):
    def labelled(team):
        return thing("v1", "Namespace", "data", {"labels": {"team": team}})

    db = pod("db", nodeName="b", metadata={"namespace": "data"})
    devices = [resource_slice("b", "x"), device_class(), claim("mine", 2)]
    call("apply", node("a"), node("b"), labelled("old"), db, *devices)
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {}}
    term["namespaceSelector"] = {"matchLabels": {"team": "new"}}
    near = pod("near", affinity={"podAffinity": {REQUIRED: [term]}})
    pods = [near, pod("user", resourceClaims=using("mine"))]
    for beside, expected in (([labelled("new"), claim("mine")], ["b"]), ([], [])):
        verdicts = call("explain", *pods, *beside)
        assert [each["feasible"] for each in verdicts.values()] == [expected, expected]


@pytest.mark.parametrize("command", ["explain", "simulate"])
def test_a_fault_beside_the_pods_is_blamed_on_its_object(call, command):
    asked = [pod("p", resourceClaims=using("a", "b")), claim("a")]
    broken = claim("b", selectors=selectors("=="))
    assert "ResourceClaim default/b: " in call(command, *asked, broken, status=1)


def test_prune_forgets_only_its_own_managers_priority_classes(call, client):
    call("apply", priority_class("theirs", 1), flags=["--manager", "other"])
    call("apply", priority_class("old", 1), priority_class("kept", 1))
    assert "removed 1 record" in call("apply", priority_class("kept", 2), flags=["--prune"])
    assert [each.name.split("/")[-1] for each in client.list_notes()] == ["kept", "theirs"]


def test_a_pod_takes_the_place_of_its_namesake(call, client):
    call("apply", node("a"), pod("p"), flags=["--enqueue"])
    wait_until(client.list_allocations)
    for uid in "12":
        call("apply", pod("p", nodeName="a", metadata={"uid": uid}))
        assert [each.task.reference for each in client.list_allocations()] == [uid]


@pytest.mark.parametrize(
    ("version", "kind", "selection"),
    [
        ("batch/v1", "Job", {"labelSelector": {"matchLabels": {"job-name": "w"}}}),
        ("apps/v1", "Deployment", {"labelSelector": {}, "matchLabelKeys": ["pod-template-hash"]}),
    ],
)
def test_replicas_have_the_labels_that_their_controller_adds(call, version, kind, selection):
    apart = {"podAntiAffinity": {REQUIRED: [{"topologyKey": "kubernetes.io/hostname"} | selection]}}
    spec = {"parallelism" if kind == "Job" else "replicas": 3}
    spec["template"] = {"spec": {"containers": [container()], "affinity": apart}}
    call("apply", node("a"), node("b"), pod("old", nodeName="a"))
    outcome = call("simulate", thing(version, kind, "w", spec=spec))
    assert sorted(outcome["placements"].values()) == ["a", "b"]


def test_the_server_remembers_priority_classes(call):
    call("apply", node("a"), pod("r", {"cpu": 4}, nodeName="a"), priority_class("high", 9))
    assert call("simulate", pod("p", {"cpu": 1}))["evictions"] == []
    outcome = call("simulate", pod("p", {"cpu": 1}, priorityClassName="high"))
    assert outcome == {"placements": {"default/p": "a"}, "evictions": ["default/r"], "unplaced": {}}


def test_pods_of_equal_priority_are_never_moved_to_make_room(call):
    call("apply", node("a"), node("b"), *(pod(n, {"cpu": 2}, nodeName=n) for n in "ab"))
    outcome = call("simulate", pod("p", {"cpu": 4}))
    assert (outcome["placements"], outcome["evictions"]) == ({}, [])


def test_a_pod_whose_name_is_taken_is_accounted_for(call):
    call("apply", node("a"), pod("twin", nodeName="a"))
    outcome = call("simulate", pod("twin"))
    assert (outcome["placements"], list(outcome["unplaced"])) == ({}, ["default/twin"])


@pytest.mark.parametrize(
    ("minimum", "new", "running", "placed"),
    [(3, 3, 0, 3), (4, 4, 0, 0), (2, 5, 0, 3), (3, 2, 0, 0), (3, 2, 1, 2), (None, 1, 0, 0)],
)
def test_gangs(call, minimum, new, running, placed):
    def member(name, **spec):
        return pod(name, {"cpu": 4}, labels={GROUP: "g"}, **spec)

    group = [pod_group("g", minimum)] if minimum else []
    call("apply", *map(node, "abc"), *group, *[member("old", nodeName="a")] * running)
    outcome = call("simulate", *(member(f"m{n}") for n in range(new)))
    assert (len(outcome["placements"]), len(outcome["unplaced"])) == (placed, new - placed)


def test_simulate_replicas_on_nodes_that_are_only_supposed(call, client, run, saved, server):
    template = {"spec": {"containers": [container(limits={"cpu": 2})]}}
    asked = [thing("apps/v1", "Deployment", "web", spec={"replicas": 3, "template": template})]
    outcome = call("simulate", *asked, node("new"))
    assert list(outcome["placements"].values()) == ["new", "new"]
    assert client.list_nodes() == []
    _, out, _ = run("simulate", "-f", saved(*asked, node("new")), "--server", server.address)
    assert out.endswith("2 placed, 0 evicted, 1 unplaced; nothing was changed\n")


def test_files_that_give_nothing_to_judge(call, run):
    assert "hold no pod" in call("explain", node("a"), status=1)
    assert run("explain", "-f", "-", "--cluster", "-")[0] == 1
    assert "absent.yaml: No such file" in run("apply", "-f", "absent.yaml")[2]
