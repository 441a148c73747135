"""Dynamic resource allocation, in the form of resource.k8s.io/v1."""

from typing import Any

from msgspec import field

from schedsvc_kube.objects.base import Int32, Int64, NodeSelector, Object, Part
from schedsvc_kube.objects.cluster import Taint
from schedsvc_kube.objects.older import V1BETA1

RESOURCE_VERSIONS = ("resource.k8s.io/v1", "resource.k8s.io/v1beta2", V1BETA1)


class Cel(Part):
    expression: str


class DeviceSelector(Part):
    cel: Cel


class DeviceClassSpec(Part):
    extended_resource_name: str = ""
    selectors: tuple[DeviceSelector, ...] = ()
    config: tuple[dict[str, Any], ...] = ()


class DeviceClass(Object):
    spec: DeviceClassSpec = field(default_factory=DeviceClassSpec)


class Attribute(Part):
    string: str | None = None
    integer: Int64 | None = field(default=None, name="int")
    boolean: bool | None = field(default=None, name="bool")
    version: str | None = None
    strings: tuple[str, ...] = ()
    ints: tuple[Int64, ...] = ()
    bools: tuple[bool, ...] = ()
    versions: tuple[str, ...] = ()

    @property
    def is_list(self) -> bool:
        return bool(self.strings or self.ints or self.bools or self.versions)


class ValidRange(Part):
    least: str = field(default="0", name="min")
    most: str | None = field(default=None, name="max")
    step: str = "0"


class RequestPolicy(Part):
    default: str | None = None
    valid_values: tuple[str, ...] = ()
    valid_range: ValidRange = field(default_factory=ValidRange)


class Capacity(Part):
    """A device's capacity, or a counter."""

    value: str
    request_policy: RequestPolicy | None = None


class CounterSet(Part):
    name: str
    counters: dict[str, Capacity] = {}


class CounterConsumption(Part):
    counter_set: str
    counters: dict[str, Capacity] = {}


class Device(Part):
    irrelevant = "bindingFailureConditions"
    name: str
    attributes: dict[str, Attribute] = {}
    capacity: dict[str, Capacity] = {}
    node_name: str = ""
    node_selector: NodeSelector | None = None
    all_nodes: bool = False
    binds_to_node: bool = False
    taints: tuple[Taint, ...] = ()
    consumes_counters: tuple[CounterConsumption, ...] = ()
    binding_conditions: tuple[str, ...] = ()
    allow_multiple_allocations: bool = False
    node_allocatable_resources: dict[str, Any] = {}


class Pool(Part):
    name: str
    generation: Int64 = 0
    resource_slice_count: Int64 = 0


class SliceSpec(Part):
    irrelevant = "perDeviceNodeSelection partitionTypeAttribute"
    driver: str
    pool: Pool
    node_name: str = ""
    node_selector: NodeSelector | None = None
    all_nodes: bool = False
    shared_counters: tuple[CounterSet, ...] = ()
    devices: tuple[Device, ...] = ()
    skip_node_operations: tuple[str, ...] = ()


class ResourceSlice(Object, kw_only=True):
    spec: SliceSpec


class DeviceToleration(Part, omit_defaults=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""
    toleration_seconds: Int64 | None = None


class CapacityRequests(Part):
    requests: dict[str, str] = {}


class ExactRequest(Part):
    """A request's `exactly`, or with a name one of its `firstAvailable`."""

    device_class_name: str
    name: str = ""
    selectors: tuple[DeviceSelector, ...] = ()
    allocation_mode: str = "ExactCount"
    count: Int32 = 0
    admin_access: bool = False
    tolerations: tuple[DeviceToleration, ...] = ()
    capacity: CapacityRequests = field(default_factory=CapacityRequests)
    derived_attributes: tuple[dict[str, Any], ...] = ()


class Request(Part):
    name: str
    exactly: ExactRequest | None = None
    first_available: tuple[ExactRequest, ...] = ()

    @property
    def choices(self) -> tuple[ExactRequest, ...]:
        return (self.exactly,) if self.exactly else self.first_available


class Constraint(Part):
    requests: tuple[str, ...] = ()
    match_attribute: str = ""
    distinct_attribute: str = ""


class DeviceClaim(Part):
    requests: tuple[Request, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    config: tuple[dict[str, Any], ...] = ()


class ClaimSpec(Part):
    devices: DeviceClaim = field(default_factory=DeviceClaim)


class Result(Part):
    irrelevant = None
    driver: str
    pool: str
    device: str
    request: str = ""
    admin_access: bool = False
    share_id: str = field(default="", name="shareID")
    consumed_capacity: dict[str, str] = {}


class AllocatedDevices(Part):
    irrelevant = "config"
    results: tuple[Result, ...] = ()


class ClaimAllocation(Part):
    irrelevant = "allocationTimestamp"
    devices: AllocatedDevices = field(default_factory=AllocatedDevices)
    node_selector: NodeSelector | None = None


class ClaimStatus(Part):
    irrelevant = "devices"
    allocation: ClaimAllocation | None = None
    reserved_for: tuple[dict[str, str], ...] = ()


class ResourceClaim(Object):
    namespaced = True
    spec: ClaimSpec = field(default_factory=ClaimSpec)
    status: ClaimStatus = field(default_factory=ClaimStatus)


class TemplateSpec(Part):
    irrelevant = "metadata"
    spec: ClaimSpec = field(default_factory=ClaimSpec)


class ResourceClaimTemplate(Object):
    namespaced = True
    spec: TemplateSpec = field(default_factory=TemplateSpec)
