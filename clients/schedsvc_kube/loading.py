"""Loads the objects of files into a service."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from google.protobuf.message import Message

from schedsvc.v1.allocation_pb2 import AllocationReport
from schedsvc.v1.node_pb2 import Node
from schedsvc.v1.node_service_pb2 import DeviceUpdate
from schedsvc_client import Client, InvalidArgumentError
from schedsvc_kube import objects
from schedsvc_kube.admission import Admission
from schedsvc_kube.batches import batches
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.manifests import Manifests
from schedsvc_kube.objects import Object, Pod
from schedsvc_kube.translate import budgets, dra, nodes, pods
from schedsvc_kube.translate.amounts import PODS, whole_amount
from schedsvc_kube.translate.device_pools import DevicePools
from schedsvc_kube.translate.storage import pools

M = TypeVar("M", bound=Message)
R = TypeVar("R")
T = TypeVar("T", bound=Object)

_KUBELET_MAX_PODS = "110"


class Sourced(NamedTuple, Generic[M]):
    """A message, and the file and object that it came from."""

    origin: str
    message: M


def translated(
    manifests: Manifests, items: Iterable[T], translate: Callable[[T], M]
) -> list[Sourced[M]]:
    found = []
    for item in items:
        with manifests.about(item):
            found.append(Sourced(manifests.origin(item), translate(item)))
    return found


def _messages(items: Iterable[Sourced[M]]) -> list[M]:
    return [item.message for item in items]


def send_all(items: Sequence[Sourced[M]], send: Callable[[list[M]], object]) -> None:
    for batch in batches(items, lambda item: item.message.ByteSize()):
        try:
            send(_messages(batch))
        except InvalidArgumentError as error:
            raise blame(error, batch) from None


def blame(error: InvalidArgumentError, batch: Sequence[Sourced[M]]) -> Exception:
    """The service's refusal of a batch, with the origin of the item that it names."""
    index = re.match(r"[\w.]+\[(\d+)\]\.?", error.field)
    if index is None or int(index[1]) >= len(batch):
        return error
    return ManifestError(f"{batch[int(index[1])].origin}: {str(error).removeprefix(index[0])}")


def _unlisted_pod_count(node: objects.Node) -> int:
    return whole_amount(node.status.capacity.get(PODS, _KUBELET_MAX_PODS), "status.capacity.pods")


class Inventory:
    """A cluster as messages. All is translated before any is sent, so a fault changes nothing."""

    def __init__(self, manifests: Manifests, admission: Admission, bound: Iterable[Pod]) -> None:
        self.notes: list[str] = []
        self._manifests = manifests
        self._admission = admission
        self.reports = translated(manifests, bound, self._report)
        self._published = DevicePools(manifests.of(objects.ResourceSlice).values())
        self.notes += (note for pool in self._published for note in pool.notes)
        self.nodes = translated(manifests, manifests.of(objects.Node).values(), self._node)
        for each in manifests.of(objects.DeviceClass).values():
            self.notes += dra.class_notes(each)
        self.classes = translated(
            manifests, manifests.of(objects.DeviceClass).values(), dra.device_class
        )
        self.claims = translated(
            manifests, filter(dra.is_known_to_service, admission.claims.values()), dra.claim
        )
        self.volumes = [
            Sourced(manifests.origin(item), volume) for item, volume in admission.storage.volumes()
        ]
        offers = list(admission.storage.pools())
        self.pools = [Sourced(manifests.origin(item), pool) for item, pool in offers if pool]
        self._spent_pools = [pools.name_of(item) for item, pool in offers if pool is None]
        with_effect = filter(budgets.has_effect, manifests.of(objects.PodDisruptionBudget).values())
        self.budgets = translated(manifests, with_effect, budgets.budget)
        self.namespaces = translated(
            manifests,
            manifests.of(objects.Namespace).values(),
            lambda each: nodes.namespace(each.key, each.metadata.labels),
        )

    def imply_namespaces(self, used_by: Iterable[Pod], known: Iterable[str]) -> None:
        """Namespaces that are only used still have the label that carries their name."""
        given = {*known, *self._manifests.of(objects.Namespace)}
        for name in sorted({pod.metadata.namespace for pod in used_by} - given):
            self.namespaces.append(Sourced(f"Namespace {name}", nodes.namespace(name, {})))

    def send(self, client: Client) -> None:
        try:
            if self.classes:
                self._without_refused_classes(
                    lambda: client.put_device_classes(_messages(self.classes))
                )
        except InvalidArgumentError as error:
            raise blame(error, self.classes) from None
        send_all(self.namespaces, client.put_namespaces)
        send_all(self.budgets, client.put_disruption_budgets)
        send_all(self.nodes, client.register_nodes)
        self._reach_other_nodes(client)
        send_all(self.claims, client.put_claims)
        for names in batches(self._spent_pools, len):
            client.remove_storage_pools(names)
        send_all(self.pools, client.put_storage_pools)
        send_all(self.volumes, client.put_volumes)
        send_all(self.reports, lambda reports: self._send_reports(client, reports))

    def replace_all(self, client: Client) -> int:
        """Sends it as the manager's whole truth, in one commit. Returns how many records went."""
        return self._without_refused_classes(lambda: self._sync(client))

    def _sync(self, client: Client) -> int:
        reply = client.sync(
            nodes=_messages(self.nodes),
            allocations=[each for each in _messages(self.reports) if each.HasField("assignment")],
            claims=_messages(self.claims),
            device_classes=_messages(self.classes),
            namespaces=_messages(self.namespaces),
            volumes=_messages(self.volumes),
            storage_pools=_messages(self.pools),
            disruption_budgets=_messages(self.budgets),
        )
        return sum(len(difference.removed) for difference in reply.differences)

    def _without_refused_classes(self, send: Callable[[], R]) -> R:
        """A cluster's class that the service refuses costs only the pods that use it."""
        while True:
            try:
                return send()
            except InvalidArgumentError as error:
                index = re.match(r"device_classes\[(\d+)\]", error.field)
                refused = self.classes[int(index[1])] if index else None
                classes = self._manifests.of(objects.DeviceClass)
                if refused is None or not classes[refused.message.name].admitted:
                    raise
                self.notes.append(f"{blame(error, self.classes)}, so it is left out")
                self.classes.remove(refused)

    def _node(self, given: objects.Node) -> Node:
        published = self._published.lists_on(given.key, given.metadata.labels)
        node = nodes.node(given, published, self.notes)
        node.labels.update(self._admission.around.reader.node_labels(given))
        node.volume_limits.update(self._admission.storage.catalog.volume_limits(given.key))
        if PODS not in node.resources:
            # Every real node has a count, so a sketch that leaves it out stands for the usual one.
            count = node.resources[PODS] = 0 if given.admitted else _unlisted_pod_count(given)
            self.notes.append(f"{given.title} lists no status.allocatable.pods; {count} is assumed")
        return node

    def _report(self, given: Pod) -> AllocationReport:
        pod = self._admission.admit(given)
        allocation_id = f"{pod.key}/{pod.metadata.uid}".removesuffix("/")
        if pod.finished:
            return AllocationReport(id=allocation_id, event=AllocationReport.EVENT_EXITED)
        if missing := self._admission.missing_priority_class(pod):
            self.notes.append(f"{pod.title}: {missing}, so its priority is taken as 0")
        if not pod.admitted:
            pods.member(pod, self._admission.around)  # Raises the faults that a report passes over.
        return pods.report(pod, self._admission.around, allocation_id)

    def _reach_other_nodes(self, client: Client) -> None:
        """Slices and pods may name nodes that were registered earlier, or that do not exist."""
        given = self._manifests.of(objects.Node).keys()
        named = {item.message.assignment.node for item in self.reports} - {""}
        others = (named | self._published.named_nodes) - given
        is_wide = bool(self._published.near(""))
        if not (others or is_wide):
            return
        known = {status.node.name: status.node.labels for status in client.list_nodes()}
        self.notes += (
            f"node {name} is named but not found" for name in sorted(others - known.keys())
        )
        updates = [
            Sourced(f"the ResourceSlices of {name}", DeviceUpdate(node=name, device_list=devices))
            for name in sorted(known.keys() - given if is_wide else others & known.keys())
            for devices in self._published.lists_on(name, known[name]).values()
            if devices.devices
        ]
        send_all(updates, client.update_devices)

    def _send_reports(self, client: Client, reports: list[AllocationReport]) -> None:
        live = {report.id for report in reports if report.HasField("assignment")}
        self.notes += (
            f"Pod {each.id} was not recorded: {each.rejection.message}"
            for each in client.report_allocations(reports).ignored
            if each.id in live
        )
