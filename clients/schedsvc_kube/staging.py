"""Readies a service for questions about pods: with a dump loaded, or as it is."""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterator

from schedsvc.v1.common_pb2 import NamespacedName
from schedsvc.v1.device_pb2 import Claim
from schedsvc.v1.node_pb2 import Node
from schedsvc_client import Client
from schedsvc_kube import remembered
from schedsvc_kube.admission import Admission, pods_of
from schedsvc_kube.candidates import Candidate, candidate
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.loading import Inventory, Sourced, send_all
from schedsvc_kube.manifests import Manifests
from schedsvc_kube.objects import Pod, ResourceClaim


@dataclasses.dataclass(frozen=True)
class Stage:
    """A service, and the pods to ask it about."""

    client: Client
    candidates: list[Candidate]
    already_bound: dict[str, str]
    """The nodes of those pods asked about that already run in the cluster."""
    extra_nodes: list[Node]
    """Nodes that were given with the pods, and that the service does not have."""
    notes: list[str]


def stage_dump(client: Client, given: Manifests, dump: Manifests, *, all_replicas: bool) -> Stage:
    """Fills an empty service with a dump, and with all that was given beside the pods."""
    manifests = dump.overlaid(given)
    for claim in dump.of(ResourceClaim).values():
        if claim.status.allocation:
            manifests.put(claim)
    admission = Admission(manifests)
    running = {
        pod.key: pod for pod in dump.of(Pod).values() if pod.spec.node_name and not pod.finished
    }
    nodes = {key: pod.spec.node_name for key, pod in running.items() if not pod.terminating}
    asked = _asked_about(given, all_replicas)
    candidates, already_bound = _sort_out(asked, nodes, given, admission)
    inventory = Inventory(manifests, admission, running.values())
    inventory.imply_namespaces([*running.values(), *asked], set())
    # A dump has no queues, so priority alone decides.
    for each in candidates:
        each.terms.ClearField("queue")
    for report in inventory.reports:
        report.message.assignment.terms.ClearField("queue")
    inventory.send(client)
    notes = [*dump.notes, *given.notes, *inventory.notes]
    notes += (
        f"{pod.title} is nominated for {pod.status.nominated_node_name}; no room is kept for it"
        for pod in dump.of(Pod).values()
        if pod.status.nominated_node_name and not pod.spec.node_name
    )
    return Stage(client, candidates, already_bound, [], notes)


@contextlib.contextmanager
def stage_live(client: Client, given: Manifests, *, all_replicas: bool) -> Iterator[Stage]:
    """Leaves the service as it is, but for trial copies of the claims that it lacks."""
    manifests = remembered.recall(client).manifests.overlaid(given)
    admission = Admission(manifests)
    asked = _asked_about(given, all_replicas)
    nodes = {
        f"{namespace}/{each.task.name}": each.node
        for namespace in sorted({pod.metadata.namespace for pod in asked if pod.spec.node_name})
        for each in client.list_allocations(namespace=namespace)
    }
    candidates, already_bound = _sort_out(asked, nodes, given, admission)
    inventory = Inventory(manifests, admission, ())
    trials = _trial_claims(client, inventory, candidates)
    extra_nodes = [node.message for node in inventory.nodes]
    try:
        send_all(trials, client.put_claims)
        yield Stage(client, candidates, already_bound, extra_nodes, given.notes + inventory.notes)
    finally:
        if trials:
            client.remove_claims(
                NamespacedName(namespace=claim.namespace, name=claim.name) for _, claim in trials
            )


def _asked_about(given: Manifests, all_replicas: bool) -> list[Pod]:
    pods = list(pods_of(given, all_replicas=all_replicas))
    if not pods:
        raise ManifestError("; ".join(["the files given with -f hold no pod", *given.notes[:3]]))
    return pods


def _sort_out(
    asked: list[Pod], nodes: dict[str, str], given: Manifests, admission: Admission
) -> tuple[list[Candidate], dict[str, str]]:
    bound = {pod.key: nodes[pod.key] for pod in asked if nodes.get(pod.key) == pod.spec.node_name}
    return [candidate(pod, given, admission) for pod in asked if pod.key not in bound], bound


def _trial_claims(
    client: Client, inventory: Inventory, candidates: list[Candidate]
) -> list[Sourced[Claim]]:
    """Copies under names of their own, which the candidates' tasks are made to use."""
    specs = [each.task.spec for each in candidates]
    wanted = {(spec.namespace, name) for spec in specs for name in spec.claims}
    for namespace in sorted({namespace for namespace, _ in wanted}):
        wanted -= {(namespace, claim.name) for claim in client.list_claims(namespace=namespace)}
    trials = [c for c in inventory.claims if (c.message.namespace, c.message.name) in wanted]
    classes = {each.name: each.selectors for _, each in inventory.classes}
    suffix = f"(trial-{secrets.token_hex(4)})"
    renamed = {(claim.namespace, claim.name) for _, claim in trials}
    for spec in specs:
        spec.claims[:] = [n + suffix * ((spec.namespace, n) in renamed) for n in spec.claims]
    for _, claim in trials:
        claim.name += suffix
        # A trial must take no device from real work.
        claim.ClearField("node")
        claim.ClearField("devices")
        for request in claim.requests:
            for choice in request.first_available or [request]:
                if choice.device_class in classes:
                    choice.selectors[:0] = classes[choice.device_class]
                    choice.ClearField("device_class")
    return trials
