"""The bridge as it is deployed: its probes, its metrics, its twin and its manifests."""

import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from schedsvc_tools.control_plane import free_ports
from tests.kube.bridge.cluster import collection_of, eventually, shipped
from tests.kube.objects import node, pod

LEASES = "/apis/coordination.k8s.io/v1/namespaces/schedsvc/leases"


class Probes:
    """The HTTP endpoint of one bridge."""

    def __init__(self):
        (self.port,) = free_ports(1)
        self.flag = f"--health-listen=127.0.0.1:{self.port}"

    def get(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://127.0.0.1:{self.port}{path}") as reply:
                return reply.read().decode()
        except urllib.error.HTTPError as error:
            return f"{error.code} {error.read().decode()}"
        except OSError:
            return ""

    def await_ready(self):
        eventually(lambda: self.get("/readyz") == "ok\n")

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics"))
        wanted = (f"schedsvc_bridge_{name}", labels)
        return sum(each.value for f in families for each in f.samples if each[:2] == wanted)


def test_probes_metrics_and_a_graceful_stop(cluster, server, spawn_bridge, proxy):
    cluster.create(node("a"), pod("p"), pod("big", {"cpu": 9}))
    server.stop()
    probes = Probes()
    process = spawn_bridge(server.address, probes.flag, config=proxy.kubeconfig)
    eventually(lambda: probes.get("/livez") == "ok\n")
    assert probes.get("/readyz") == "503 not synced\n"
    server.start()
    probes.await_ready()
    eventually(lambda: probes.metric("bind_duration_seconds_count", outcome="bound") == 1)
    eventually(lambda: probes.metric("pending_pods") == 1)
    assert probes.metric("objects", kind="Pod") == 2
    assert probes.metric("api_requests_total", method="POST", code="201") >= 1

    proxy.intercept = lambda request: True
    assert probes.get("/readyz").startswith("503 cannot reach the API server")
    proxy.intercept = lambda request: "/nodes" in request.path and request.answer(403, {})
    proxy.watches_cut += 1
    cluster.create(node("b"))
    eventually(lambda: probes.get("/readyz").startswith("503 cannot follow Node objects"))
    assert probes.get("/livez") == "ok\n"
    proxy.intercept = lambda request: False
    probes.await_ready()
    process.terminate()
    assert process.wait(60) == 0


def test_a_leader_that_cannot_renew_stops_and_one_that_is_stopped_hands_over(
    cluster, server, spawn_bridge, proxy
):
    cluster.create(node("a"))
    first, second = Probes(), Probes()
    lease = "--lease=schedsvc/cut-off"
    spawn_bridge(server.address, first.flag, lease, "--lease-seconds=9", config=proxy.kubeconfig)
    eventually(lambda: first.metric("synced"))
    # As if the leader's clock were a day ahead of its twin's.
    ahead = cluster.api.call("GET", f"{LEASES}/cut-off")["metadata"]["annotations"]
    ahead = {name: str(int(value) + 86_400_000_000) for name, value in ahead.items()}
    cluster.api.call("PATCH", f"{LEASES}/cut-off", {"metadata": {"annotations": ahead}})
    twin = spawn_bridge(server.address, second.flag, lease, "--lease-seconds=3600")
    second.await_ready()

    proxy.intercept = lambda request: "/leases" in request.path
    eventually(lambda: second.metric("leader"))
    assert not first.metric("leader")
    eventually(lambda: first.get("/readyz").startswith("503 cannot take the Lease"))
    cluster.create(pod("p"))
    cluster.await_node("p")

    proxy.intercept = lambda request: False
    first.await_ready()
    assert not first.metric("leader")
    twin.terminate()
    cluster.create(pod("q"))
    cluster.await_node("q")
    eventually(lambda: first.metric("synced"))
    assert twin.wait(60) == 0


def test_the_api_server_accepts_the_shipped_workload_and_its_pod(plane, kubeconfig):
    quota, workload = shipped("bridge.yaml")
    template = workload["spec"]["template"]
    (scope,) = quota["spec"]["scopeSelector"]["matchExpressions"]
    assert scope["values"] == [template["spec"]["priorityClassName"]]
    for item in (quota, workload):
        plane.api.call("POST", f"{collection_of(item)}?dryRun=All&fieldValidation=Strict", item)
    template["spec"]["volumes"].append({"name": "data", "emptyDir": {}})
    made = {"apiVersion": "v1", "kind": "Pod", "spec": template["spec"]}
    made["metadata"] = {"name": "schedsvc-0", "namespace": "schedsvc"}
    # Its namespace enforces the restricted Pod Security Standard.
    assert plane.api.call("POST", f"{collection_of(made)}?dryRun=All", made)["metadata"]["uid"]


def test_the_shipped_role_may_bind_claims_as_kubernetes_1_36_demands(plane, kubeconfig):
    asked = {"group": "resource.k8s.io", "resource": "resourceclaims", "subresource": "binding"}
    user = "system:serviceaccount:schedsvc:schedsvc"
    review = {"spec": {"user": user, "resourceAttributes": asked | {"verb": "patch"}}}
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    assert plane.api.call("POST", path, review)["status"]["allowed"]
