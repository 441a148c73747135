"""Objects of other schedulers and of operators, as people would write them."""

import json

from tests.kube.objects import GROUP, node, pod, pod_group, thing

GPU = "nvidia.com/gpu"
IN_ONE_RACK = {"schedsvc.io/required-topology": "rack"}
VOLCANO, KAI = "scheduling.volcano.sh/v1beta1", "scheduling.run.ai/v2alpha2"


def rack(name, *gpus):
    """A node for each count of GPUs."""
    return [
        node(f"{name}{at}", "64", labels={"rack": name, "zone": "z"}, more={GPU: str(count)})
        for at, count in enumerate(gpus)
    ]


def queue(name, **spec):
    return thing("schedsvc.io/v1alpha1", "Queue", name, spec=spec)


def template(gpus=1, labels=None, annotations=None):
    made = pod("", {GPU: gpus}, schedulerName="schedsvc")
    metadata = {"labels": labels or {}, "annotations": annotations or {}}
    return {"metadata": metadata, "spec": made["spec"]}


def members(count, labels=None, annotations=None, prefix="m", **spec):
    return [
        pod(f"{prefix}{n}", {GPU: 1}, labels=labels, annotations=annotations, **spec)
        for n in range(count)
    ]


def kai_topology():
    levels = [{"nodeLabel": "zone"}, {"nodeLabel": "rack"}]
    return thing("kai.scheduler/v1alpha1", "Topology", "fabric", spec={"levels": levels})


def hypernode(name, tier, *selectors):
    members = [{"type": "Node" if tier == 1 else "HyperNode", "selector": e} for e in selectors]
    spec = {"tier": tier, "tierName": "rack" if tier == 1 else "spine", "members": members}
    return thing("topology.volcano.sh/v1alpha1", "HyperNode", name, spec=spec)


def task_groups(**minimums):
    groups = [{"name": name, "minMember": count} for name, count in minimums.items()]
    return {"yunikorn.apache.org/task-groups": json.dumps(groups)}


def in_task_group(name):
    return {"yunikorn.apache.org/task-group-name": name}


# Each of these is a queue "team", and a gang of three pods in it that needs one rack.


def coscheduling_gang():
    group = pod_group("g", 3)
    group["metadata"]["annotations"] = IN_ONE_RACK | {"schedsvc.io/queue": "team"}
    return [queue("team"), group, *members(3, {GROUP: "g"})]


def upstream_gang():
    spec = {
        "schedulingPolicy": {"gang": {"minCount": 3}},
        "schedulingConstraints": {"topology": [{"key": "rack"}]},
    }
    group = thing("scheduling.k8s.io/v1alpha2", "PodGroup", "g", spec=spec)
    pods = members(3, {"schedsvc.io/queue": "team"}, schedulingGroup={"podGroupName": "g"})
    return [queue("team"), group, *pods]


def volcano_gang():
    spec = {"minMember": 3, "minTaskMember": {"ps": 1, "worker": 2}, "queue": "team"}
    spec["networkTopology"] = {"mode": "hard", "highestTierName": "rack"}

    def task(name, count):
        marks = {"scheduling.k8s.io/group-name": "g", "volcano.sh/task-spec": name}
        return members(count, annotations=marks, prefix=name)

    return [
        thing(VOLCANO, "Queue", "team", spec={"parent": "root", "deserved": {GPU: 3}}),
        thing(VOLCANO, "PodGroup", "g", spec=spec),
        hypernode("a", 1, {"regexMatch": {"pattern": "^a[0-9]$"}}),
        hypernode("b", 1, {"exactMatch": {"name": "b0"}}),
        hypernode("c", 1, {"labelMatch": {"matchLabels": {"rack": "c"}}}),
        hypernode("ab", 2, {"exactMatch": {"name": "a"}}, {"exactMatch": {"name": "b"}}),
        *task("ps", 1),
        *task("worker", 2),
    ]


def kai_gang():
    spec = {
        "queue": "team",
        "topologyConstraint": {"topology": "fabric", "requiredTopologyLevel": "rack"},
        "subGroups": [{"name": "leader", "minMember": 1}, {"name": "worker", "minMember": 2}],
    }

    def part(name, count):
        return members(count, {"kai.scheduler/subgroup-name": name}, {"pod-group-name": "g"}, name)

    resources = {"gpu": {"quota": 3, "limit": -1, "overQuotaWeight": 1}}
    return [
        thing("scheduling.run.ai/v2", "Queue", "team", spec={"resources": resources}),
        kai_topology(),
        thing(KAI, "PodGroup", "g", spec=spec),
        *part("leader", 1),
        *part("worker", 2),
    ]


def yunikorn_gang():
    """Only the first pod lists the task groups, and states the topology."""
    labels = {"applicationId": "g", "queue": "root.team"}
    first = in_task_group("leader") | task_groups(leader=1, worker=2) | IN_ONE_RACK
    return [
        queue("root.team"),
        *members(1, labels, first, "leader"),
        *members(2, labels, in_task_group("worker"), "worker"),
    ]


# Each of these makes a gang of three pods, which goes to "team" and needs one rack.


def _operated(version, kind, **spec):
    metadata = {"annotations": dict(IN_ONE_RACK), "labels": {"schedsvc.io/queue": "team"}}
    return thing(version, kind, "g", metadata, spec=spec)


def replicated_job(name, size, replicas=1, **fields):
    spec = {"parallelism": size, "completions": size, "template": template()}
    return {"name": name, "replicas": replicas, "template": {"spec": spec}} | fields


def jobset(*jobs, **spec):
    jobs = jobs or [replicated_job("leader", 1), replicated_job("worker", 1, replicas=2)]
    return _operated("jobset.x-k8s.io/v1alpha2", "JobSet", replicatedJobs=list(jobs), **spec)


def leader_worker_set(**spec):
    group = {"size": 3, "workerTemplate": template()}
    version = "leaderworkerset.x-k8s.io/v1"
    return _operated(version, "LeaderWorkerSet", leaderWorkerTemplate=group, **spec)


def ray_cluster(**spec):
    workers = [{"groupName": "gpu", "replicas": 2, "minReplicas": 1, "template": template()}]
    head = {"template": template()}
    return _operated(
        "ray.io/v1", "RayCluster", headGroupSpec=head, workerGroupSpecs=workers, **spec
    )


def pytorch_job(**spec):
    kinds = {"Master": {"template": template()}, "Worker": {"replicas": 2, "template": template()}}
    return _operated("kubeflow.org/v1", "PyTorchJob", pytorchReplicaSpecs=kinds, **spec)


def volcano_job(**spec):
    tasks = [
        {"name": "ps", "replicas": 1, "template": template()},
        {"name": "worker", "replicas": 2, "template": template()},
    ]
    return _operated("batch.volcano.sh/v1alpha1", "Job", tasks=tasks, **spec)
