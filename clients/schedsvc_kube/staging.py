"""Readies a service for questions about pods: with a dump loaded, or as it is."""

import dataclasses
from collections.abc import Iterable, Sequence

from schedsvc.v1.cluster_service_pb2 import Namespace
from schedsvc.v1.device_pb2 import Claim, DeviceClass
from schedsvc.v1.disruption_pb2 import DisruptionBudget
from schedsvc.v1.node_pb2 import Node
from schedsvc.v1.scheduler_service_pb2 import Definitions
from schedsvc.v1.volume_pb2 import StoragePool, Volume
from schedsvc_client import Client, InvalidArgumentError
from schedsvc_kube import remembered
from schedsvc_kube.admission import Admission
from schedsvc_kube.candidates import Candidate, candidate, warnings_of
from schedsvc_kube.dialects.queues import DEFAULT
from schedsvc_kube.dialects.reader import Reader
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.expansion import pods_of
from schedsvc_kube.file_queues import FileQueues
from schedsvc_kube.loading import Inventory, Sourced, blame
from schedsvc_kube.manifests import Manifests
from schedsvc_kube.objects import Pod, ResourceClaim
from schedsvc_kube.objects.storage import PersistentVolumeClaim
from schedsvc_kube.translate.pods import as_nominee


@dataclasses.dataclass(frozen=True)
class Supposed:
    """What was given with the pods, and goes with each question in place of being stored."""

    claims: dict[tuple[str, str], Sourced[Claim]] = dataclasses.field(default_factory=dict)
    device_classes: Sequence[Sourced[DeviceClass]] = ()
    namespaces: Sequence[Sourced[Namespace]] = ()
    volumes: Sequence[Sourced[Volume]] = ()
    storage_pools: Sequence[Sourced[StoragePool]] = ()
    budgets: Sequence[Sourced[DisruptionBudget]] = ()

    def for_pods(self, candidates: Sequence[Candidate]) -> Definitions:
        return Definitions(
            claims=[claim for _, claim in self._claims_of(candidates)],
            device_classes=[each.message for each in self.device_classes],
            namespaces=[each.message for each in self.namespaces],
            volumes=[each.message for each in self._volumes_of(candidates)],
            storage_pools=[each.message for each in self.storage_pools],
            disruption_budgets=[each.message for each in self.budgets],
        )

    def blame(self, error: InvalidArgumentError, candidates: Sequence[Candidate]) -> Exception:
        """For the refusal of a field in what `for_pods` gave."""
        if error.field.startswith("supposed.claims"):
            return blame(error, self._claims_of(candidates))
        if error.field.startswith("supposed.device_classes"):
            return blame(error, self.device_classes)
        if error.field.startswith("supposed.volumes"):
            return blame(error, self._volumes_of(candidates))
        if error.field.startswith("supposed.storage_pools"):
            return blame(error, self.storage_pools)
        if error.field.startswith("supposed.disruption_budgets"):
            return blame(error, self.budgets)
        return blame(error, self.namespaces)

    def _volumes_of(self, candidates: Sequence[Candidate]) -> list[Sourced[Volume]]:
        specs = (each.task.spec for each in candidates)
        mounted = {(spec.namespace, name) for spec in specs for name in spec.volumes}
        return [e for e in self.volumes if (e.message.namespace, e.message.name) in mounted]

    def _claims_of(self, candidates: Sequence[Candidate]) -> list[Sourced[Claim]]:
        return [self.claims[key] for key in sorted(_claim_keys(candidates)) if key in self.claims]


@dataclasses.dataclass(frozen=True)
class Stage:
    """A service, and the pods to ask it about."""

    client: Client
    candidates: list[Candidate]
    already_bound: dict[str, str]
    """The nodes of those pods asked about that already run in the cluster."""
    extra_nodes: list[Sourced[Node]]
    """Nodes that were given with the pods, and that the service does not have."""
    supposed: Supposed
    notes: list[str]
    reader: Reader
    """It has all that is known of the cluster, with what was given."""


def stage_dump(client: Client, given: Manifests, dump: Manifests, *, all_replicas: bool) -> Stage:
    """Fills an empty service with a dump, and with all that was given beside the pods."""
    manifests = dump.overlaid(given)
    for claim in dump.of(ResourceClaim).values():
        if claim.status.allocation:
            manifests.put(claim)
    for volume_claim in dump.of(PersistentVolumeClaim).values():
        if volume_claim.admitted:
            manifests.put(volume_claim)
    admission = Admission(manifests)
    running = {
        pod.key: pod for pod in dump.of(Pod).values() if pod.spec.node_name and not pod.finished
    }
    nodes = {key: pod.spec.node_name for key, pod in running.items() if not pod.terminating}
    asked = _asked_about(given, all_replicas)
    candidates, already_bound = _sort_out(asked, nodes, given, admission)
    nominees = _nominees(dump, asked, candidates)
    inventory = Inventory(manifests, admission, [*running.values(), *nominees])
    inventory.imply_namespaces([*running.values(), *nominees, *asked], ())
    reader = admission.around.reader
    queues = FileQueues(reader.queues, manifests)
    notes = warnings_of(candidates) + ([] if queues.queues else _drop_queues(candidates, inventory))
    queues.send(client)
    inventory.send(client)
    notes += [*dump.notes, *given.notes, *inventory.notes, *queues.notes]
    notes += (
        f"room is kept on {pod.spec.node_name} for the nominated {pod.title}" for pod in nominees
    )
    return Stage(client, candidates, already_bound, [], Supposed(), notes, reader)


def _drop_queues(candidates: list[Candidate], inventory: Inventory) -> list[str]:
    """With no Queue to go by, priority alone decides. Returns the warnings."""
    named = {each.terms.queue for each in candidates} - {"", DEFAULT}
    for each in candidates:
        each.terms.ClearField("queue")
    for report in inventory.reports:
        report.message.assignment.terms.ClearField("queue")
    return [f"queue {name} is not judged, as no Queue was given" for name in sorted(named)]


def _nominees(dump: Manifests, asked: list[Pod], candidates: list[Candidate]) -> list[Pod]:
    """As in kube-scheduler, a nomination binds only the pods of no higher priority."""
    keys = {pod.key for pod in asked}
    lowest = min((each.terms.priority for each in candidates), default=0)
    others = (pod for pod in dump.of(Pod).values() if pod.key not in keys)
    return [
        pod for pod in filter(None, map(as_nominee, others)) if (pod.spec.priority or 0) >= lowest
    ]


def stage_live(client: Client, given: Manifests, *, all_replicas: bool) -> Stage:
    """Only reads from the service."""
    manifests = remembered.recall(client).overlaid(given)
    admission = Admission(manifests, client)
    asked = _asked_about(given, all_replicas)
    nodes = {
        f"{namespace}/{each.task.name}": each.node
        for namespace in sorted({pod.metadata.namespace for pod in asked if pod.spec.node_name})
        for each in client.list_allocations(namespace=namespace)
    }
    candidates, already_bound = _sort_out(asked, nodes, given, admission)
    inventory = Inventory(manifests, admission, ())
    known = remembered.namespaces(client)
    inventory.imply_namespaces(asked, known)
    supposed = Supposed(
        _claims_to_suppose(client, inventory, candidates),
        inventory.classes,
        [each for each in inventory.namespaces if known.get(each.message.name) != each.message],
        volumes=inventory.volumes,
        storage_pools=inventory.pools,
        budgets=inventory.budgets,
    )
    notes, reader = warnings_of(candidates) + given.notes + inventory.notes, admission.around.reader
    if FileQueues(reader.queues, given).queues:
        notes.append("the amounts of queues given with -f are not judged; apply them first")
    return Stage(client, candidates, already_bound, inventory.nodes, supposed, notes, reader)


def _claims_to_suppose(
    client: Client, inventory: Inventory, candidates: list[Candidate]
) -> dict[tuple[str, str], Sourced[Claim]]:
    """Those that the pods use. As in a dump, one that holds devices wins over its manifest."""
    given = {(each.message.namespace, each.message.name): each for each in inventory.claims}
    wanted = given.keys() & _claim_keys(candidates)
    for namespace in sorted({namespace for namespace, _ in wanted}):
        stored = client.list_claims(namespace=namespace)
        wanted -= {(namespace, claim.name) for claim in stored if claim.node}
    return {key: given[key] for key in wanted}


def _claim_keys(candidates: Iterable[Candidate]) -> set[tuple[str, str]]:
    specs = (each.task.spec for each in candidates)
    return {(spec.namespace, name) for spec in specs for name in spec.claims}


def _asked_about(given: Manifests, all_replicas: bool) -> list[Pod]:
    # A controller from a cluster speaks for its pods, unless the cluster's pods came with it.
    alone = not any(pod.admitted for pod in given.of(Pod).values())
    pods = list(pods_of(given, all_replicas=all_replicas, of_admitted_controllers=alone))
    if not pods:
        raise ManifestError("; ".join(["the files given with -f hold no pod", *given.notes[:3]]))
    return pods


def _sort_out(
    asked: list[Pod], nodes: dict[str, str], given: Manifests, admission: Admission
) -> tuple[list[Candidate], dict[str, str]]:
    admission.expect(asked)
    bound = {pod.key: nodes[pod.key] for pod in asked if nodes.get(pod.key) == pod.spec.node_name}
    return [candidate(pod, given, admission) for pod in asked if pod.key not in bound], bound
