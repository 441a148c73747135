"""Writes the service's choice of devices into ResourceClaims, and reserves them for their pods."""

import asyncio
import functools
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from schedsvc.v1.device_pb2 import DeviceGrant
from schedsvc_kube.bridge.api import Api, ApiError, decode, insist
from schedsvc_kube.bridge.cluster import Cluster
from schedsvc_kube.objects import Pod, ResourceClaim
from schedsvc_kube.objects.base import NodeSelectorTerm
from schedsvc_kube.objects.resource import ExactRequest
from schedsvc_kube.translate import dra
from schedsvc_kube.translate.pods import claim_keys

FINALIZER = "resource.kubernetes.io/delete-protection"
DEALLOCATION_SECONDS = 10
_ATTEMPTS = 20

_Device = tuple[str, str]


class ClaimError(Exception):
    """A claim cannot be given to the pod on this node."""


class Claims:
    """Never writes a device into one claim while another still holds it, or an overlapping one."""

    def __init__(self, api: Api, cluster: Cluster) -> None:
        self._api, self._cluster = api, cluster
        self._holders: dict[_Device, set[str]] = {}
        # The claim that each device was last written into, which the watch may not show yet.
        self._last_given: dict[_Device, str] = {}
        cluster.claims.listeners.append(self._claim_changed)

    async def reserve(self, pod: Pod, node: str, grants: Sequence[DeviceGrant]) -> None:
        for key in claim_keys(pod):
            name = key.partition("/")[2]
            own = [grant for grant in grants if grant.claim in (name, key)]
            await self._take(key, {(each.driver, each.device_id) for each in own if each.exclusive})
            await self._update(key, functools.partial(self._reserving, pod, node, own))

    async def unreserve(self, pod: Pod) -> None:
        """For a pod that was not bound after all. A claim that nobody else uses is freed."""
        for key in claim_keys(pod):
            await self._update(key, lambda claim: _unreserving(claim, pod))

    def _claim_changed(self, old: ResourceClaim | None, new: ResourceClaim | None) -> None:
        if old:
            for device in _held(old):
                self._holders[device].discard(old.key)
                if not self._holders[device]:
                    del self._holders[device]
        if new:
            for device in _held(new):
                self._holders.setdefault(device, set()).add(new.key)

    async def _take(self, key: str, devices: set[_Device]) -> None:
        """The service frees devices when their pod exits, and Kubernetes a moment later."""
        contested = set(devices)
        for driver, device in devices:
            if pool := self._cluster.device_pools.pool_of(driver, device):
                contested.update((driver, rival) for rival in pool.rivals(device))
        for _ in range(DEALLOCATION_SECONDS * 10):
            other = await self._other_holder(key, contested)
            if other is None:
                self._last_given |= dict.fromkeys(devices, key)
                return
            await asyncio.sleep(0.1)
        raise ClaimError(f"claim {other} still holds a device that was meant for {key}")

    async def _other_holder(self, key: str, devices: set[_Device]) -> str | None:
        if seen := {each for device in devices for each in self._holders.get(device, ())} - {key}:
            return min(seen)
        for other in sorted({self._last_given.get(device, key) for device in devices} - {key}):
            claim = await self._read(other)
            if claim and _held(claim) & devices:
                return other
        return None

    async def _read(self, key: str) -> ResourceClaim | None:
        return await insist(
            lambda: self._api.read(self._cluster.claims.path_of(key), ResourceClaim)
        )

    async def _update(
        self, key: str, next_patch: Callable[[ResourceClaim | None], dict[str, Any] | None]
    ) -> None:
        """Applies patches, each conditional on the version that it was made for, until none."""
        path = self._cluster.claims.path_of(key)
        claim: ResourceClaim | None = None
        for attempt in range(_ATTEMPTS):
            if claim is None:
                claim = await self._read(key)
            patch = next_patch(claim)
            if claim is None or patch is None:
                return
            patch.setdefault("metadata", {})["resourceVersion"] = claim.metadata.resource_version
            try:
                target = f"{path}/status" if "status" in patch else path
                claim = decode(await self._api.patch(target, patch), ResourceClaim, path)
            except ApiError as error:
                if error.status not in (404, 409) and not error.transient:
                    raise
                claim = None
                await asyncio.sleep(0.05 * attempt)
        raise ClaimError(f"claim {key} could not be written")

    def _reserving(
        self, pod: Pod, node: str, grants: Sequence[DeviceGrant], claim: ResourceClaim | None
    ) -> dict[str, Any] | None:
        if claim is None or claim.metadata.deletion_timestamp:
            raise ClaimError("one of its claims has been deleted")
        status: dict[str, Any] = {}
        if claim.status.allocation is None:
            if not grants and not dra.asks_for_nothing(claim):
                raise ClaimError(f"no devices were chosen for claim {claim.key}")
            if FINALIZER not in claim.metadata.finalizers:
                return {"metadata": {"finalizers": [*claim.metadata.finalizers, FINALIZER]}}
            status["allocation"] = self._allocation(claim, node, grants)
        elif _held(claim) != {(grant.driver, grant.device_id) for grant in grants}:
            raise ClaimError(f"claim {claim.key} has been allocated other devices")
        users = claim.status.reserved_for
        if all(user.get("uid") != pod.metadata.uid for user in users):
            user = {"resource": "pods", "name": pod.metadata.name, "uid": pod.metadata.uid}
            status["reservedFor"] = [*users, user]
        return {"status": status} if status else None

    def _allocation(
        self, claim: ResourceClaim, node: str, grants: Sequence[DeviceGrant]
    ) -> dict[str, Any]:
        results = [_result(claim, grant) for grant in grants]
        config = list(self._config(claim, {grant.request for grant in grants}))
        allocation: dict[str, Any] = {"devices": {"results": results, "config": config}}
        if term := self._node_term(node, grants):
            allocation["nodeSelector"] = {"nodeSelectorTerms": [term]}
        return allocation

    def _node_term(self, node: str, grants: Sequence[DeviceGrant]) -> dict[str, Any]:
        """For the nodes that reach all of these devices. It is empty if every node does."""
        terms: list[NodeSelectorTerm] = []
        for grant in grants:
            pool = self._cluster.device_pools.pool_of(grant.driver, grant.device_id)
            found = pool.devices.get(grant.device_id) if pool else None
            if found is None or found.node or found.device.binds_to_node:
                return {
                    "matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]
                }
            terms += found.selector.node_selector_terms if found.selector else ()
        rules = {
            "matchExpressions": [rule for term in terms for rule in term.match_expressions],
            "matchFields": [rule for term in terms for rule in term.match_fields],
        }
        return {
            name: msgspec.to_builtins(
                [rule for at, rule in enumerate(each) if rule not in each[:at]]
            )
            for name, each in rules.items()
            if each
        }

    def _config(self, claim: ResourceClaim, met: set[str]) -> Iterator[dict[str, Any]]:
        """Drivers read their settings from the allocation: the classes' first, then the claim's."""
        for name, choice in _choices(claim):
            found = self._cluster.classes.objects.get(choice.device_class_name)
            if found and name in met:
                for config in found.spec.config:
                    yield config | {"source": "FromClass", "requests": [name]}
        met = met | {name.partition("/")[0] for name in met}
        for config in claim.spec.devices.config:
            if not config.get("requests") or met.intersection(config["requests"]):
                yield config | {"source": "FromClaim"}


def _result(claim: ResourceClaim, grant: DeviceGrant) -> dict[str, Any]:
    pool, _, device = grant.device_id.rpartition("/")
    result: dict[str, Any] = {
        "request": grant.request,
        "driver": grant.driver,
        "pool": pool,
        "device": device,
    }
    if not grant.exclusive:
        result["shareID"] = str(uuid.uuid4())
        result["consumedCapacity"] = {name: str(n) for name, n in grant.capacities.items()}
    # The controller that evicts pods from tainted devices reads these.
    if (choice := dict(_choices(claim)).get(grant.request)) and choice.tolerations:
        result["tolerations"] = msgspec.to_builtins(choice.tolerations)
    return result


def _choices(claim: ResourceClaim) -> Iterator[tuple[str, ExactRequest]]:
    """Each by the name that a result gives it."""
    for request in claim.spec.devices.requests:
        for choice in request.choices:
            yield request.name if request.exactly else f"{request.name}/{choice.name}", choice


def _held(claim: ResourceClaim) -> set[_Device]:
    return {(result.driver, dra.device_id(result)) for result in dra.held_devices(claim)}


def _unreserving(claim: ResourceClaim | None, pod: Pod) -> dict[str, Any] | None:
    if claim is None:
        return None
    others = [user for user in claim.status.reserved_for if user.get("uid") != pod.metadata.uid]
    if len(others) < len(claim.status.reserved_for):
        return {"status": {"reservedFor": others} | ({} if others else {"allocation": None})}
    if claim.status.allocation is None and FINALIZER in claim.metadata.finalizers:
        kept = [name for name in claim.metadata.finalizers if name != FINALIZER]
        return {"metadata": {"finalizers": kept}}
    return None
