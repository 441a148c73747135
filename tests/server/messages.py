"""Random requests for any RPC, made from its descriptor.

Most values come from a few names and small numbers, so that requests refer to each other and get
past validation into the engine. `wildness` is the chance of a hostile value instead.
"""

from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message_factory import GetMessageClass

NODES = ["n0", "n1", "n2", "n3"]
DEVICES = ["gpu-0", "gpu-1", "gpu-2"]
DRIVERS = ["nvidia.com/gpu"] * 4 + ["example.com/nic"]
LABEL_KEYS = ["zone", "rack", "app"]
LABEL_VALUES = ["a", "b", "1"]
QUEUES = ["default", "q0", "q1"]
WORKLOADS = ["w0", "w1", "w2", "w3"]
TASKS = [f"t{number}" for number in range(30)]
CLAIMS = ["c0", "c1"]
CLASSES = ["k0", "k1"]
JOBS = ["j0", "j1"]
NAMESPACES = ["default", "default", "ns1"]
SELECTORS = ['device.driver == "nvidia.com/gpu"', "true", 'device.attributes["x.com"].a == 1']

# By "Message.field", or else by the field's name. A map's entry here is for its keys.
TEXTS = {
    **dict.fromkeys(["Node.name", "GetNodeRequest.name", "node", "nodes", "node_name"], NODES),
    **dict.fromkeys(["NodeSet.names", "NodeTerm.names", "excluded_names", "drain_nodes"], NODES),
    **dict.fromkeys(["Device.id", "device_id", "device_ids", "excluded_device_ids"], DEVICES),
    **dict.fromkeys(["key", "topology_key", "labels", "node_selector", "levels"], LABEL_KEYS),
    **dict.fromkeys(["required_level", "preferred_level"], LABEL_KEYS),
    **dict.fromkeys(["Queue.name", "queue", "parent", "RemoveQueuesRequest.names"], QUEUES),
    **dict.fromkeys(["Workload.name", "workload", "workloads"], WORKLOADS),
    **dict.fromkeys(["Claim.name", "claim", "claims"], CLAIMS),
    **dict.fromkeys(["DeviceClass.name", "device_class"], CLASSES),
    **dict.fromkeys(["Namespace.name", "namespace", "namespaces"], NAMESPACES),
    **dict.fromkeys(["resources", "quota", "limit"], ("cpu", "memory", "cpu", "widgets")),
    **dict.fromkeys(["node_policy", "device_policy"], ("binpack", "spread")),
    **dict.fromkeys(["attribute", "attributes", "capacities"], ("x.com/a", "x.com/b")),
    "GetWorkloadRequest.name": WORKLOADS,
    "RemoveDeviceClassesRequest.names": CLASSES,
    "RemoveNotesRequest.names": CLAIMS,
    "Note.name": CLAIMS,
    "RemoveNamespacesRequest.names": NAMESPACES,
    "NamespacedName.name": TASKS[:4] + CLAIMS,
    **dict.fromkeys(["Volume.name", "volumes", "handle"], CLAIMS),
    **dict.fromkeys(["StoragePool.name", "RemoveStoragePoolsRequest.names"], CLAIMS),
    "storage_class": CLASSES,
    "volume_limits": DRIVERS,
    "Task.name": TASKS,
    "driver": DRIVERS,
    "link_scores": DEVICES,
    "manager": ["default"] * 9 + ["other"],
    "request_id": [f"r{number}" for number in range(2000)],
    "selectors": SELECTORS,
    "version_value": ["1.2.3"],
    "ip": ["0.0.0.0", "127.0.0.1"],
    "request": ["0"],
    "requests": ["0"],
    "service": ["", "liveness"],
}
# Ids that only the server can make. They are learned from its replies.
LEARNED = {
    **dict.fromkeys(["id", "allocation_id"], "allocation"),
    **dict.fromkeys(["cycle_id", "cycle_ids"], "cycle"),
    **dict.fromkeys(["page_token", "next_page_token"], "page"),
    "cursor": "cursor",
    "epoch": "epoch",
}
# Fields without which a message is seldom valid.
NEEDED = {
    *("name", "id", "node", "nodes", "key", "operator", "effect", "driver", "device_id", "event"),
    *("task", "spec", "tasks", "workloads", "plan", "groups", "operations", "reports", "updates"),
    *("weight", "term", "topology_key", "max_skew", "port", "cycle_id", "allocation_id", "names"),
    *("resources", "device_list", "attribute", "assignment", "queues", "device_classes", "job"),
    "JobGroup.count",
    *("DeviceList.devices", "Claim.requests", "PutClaimsRequest.claims", "Requirement.values"),
    *(
        "Revision.epoch",
        "SyncRequest.allocations",
        "StreamFilterRequest.request",
        "PutNamespacesRequest.namespaces",
    ),
}
HOSTILE_TEXTS = [
    *("", " ", "\0", "a/b", "a.b[0]", "../..", "\x1b[2J", "'; DROP TABLE log; --", "%s{}", "-1"),
    *("\N{SNOWMAN}\U0001f600", "\N{SUPERSCRIPT TWO}", "9" * 500, "x" * 5000, "(" * 400, "1/0"),
    *("cpu", "default", "nvidia.com/gpu", "n0"),
]
HOSTILE_NUMBERS = [0, -1, 1000, 1001, 65536, 2**31 - 1, -(2**31), 2**53, 2**62, 2**63 - 1, -(2**63)]


class Generator:
    def __init__(self, random):
        self.random = random
        self.wildness = 0.0
        self.richness = 0.1
        self._learned = {kind: [] for kind in LEARNED.values()}

    def request(self, descriptor):
        message = GetMessageClass(descriptor)()
        self._fill(message, depth=0)
        return message

    def learn(self, reply):
        for field, value in reply.ListFields():
            if _is_map(field):
                continue
            for item in value if field.is_repeated else [value]:
                if field.message_type:
                    self.learn(item)
                elif (
                    field.name in LEARNED
                    and field.containing_type.name != "Device"
                    and field.type == Field.TYPE_STRING
                ):
                    known = self._learned[LEARNED[field.name]]
                    known[:] = [*(each for each in known[-7:] if each != item), item]

    def damage(self, data):
        """The bytes with a cut, some flipped bits, junk, or a part repeated."""
        random, at = self.random, self.random.randrange(len(data) + 1)
        junk = random.randbytes(random.randint(1, 8))
        return random.choice(
            [
                data[:at],
                data[:at] + junk + data[at:],
                data[:at] + junk[:1] + data[at + 1 :],
                data + data[at:],
                data * 2,
                junk,
            ]
        )

    def _wild(self):
        return self.random.random() < self.wildness

    def _fill(self, message, depth):
        message.SetInParent()
        descriptor = message.DESCRIPTOR
        chosen = [self.random.choice(o.fields) for o in descriptor.oneofs if len(o.fields) > 1]
        for field in descriptor.fields:
            needed = field in chosen or not NEEDED.isdisjoint(_names(field))
            in_choice = field.containing_oneof and len(field.containing_oneof.fields) > 1
            wanted = needed or (not in_choice and self.random.random() < self._chance(field))
            if wanted != self._wild() and depth < 10:
                self._set(message, field, depth)
        if not self._wild():
            _tidy(message)

    def _chance(self, field):
        if field.name in (
            "first_available",
            "startup_step",
            "keeps_running",
            "node_name",
            "replica",
        ):
            return self.richness / 3
        if field.name in ("devices", "device_lists", "labels", "terms", "preempt", "request_id"):
            return 0.05 if field.message_type and field.message_type.name == "DeviceGrant" else 0.5
        return self.richness

    def _set(self, message, field, depth):
        target = getattr(message, field.name)
        count = self.random.choice([1, 1, 1, 2, 3])
        if _is_map(field):
            value = field.message_type.fields_by_name["value"]
            for key in [self._text(field) for _ in range(count)]:
                if value.message_type:
                    self._fill(target[key], depth + 1)
                else:
                    target[key] = self._scalar(value)
        elif field.is_repeated and field.message_type:
            for _ in range(count):
                self._fill(target.add(), depth + 1)
                if _identity(target[-1]) in map(_identity, target[:-1]) and not self._wild():
                    del target[-1]
        elif field.is_repeated:
            target.extend(self._scalar(field) for _ in range(count))
        elif field.message_type:
            self._fill(target, depth + 1)
            if field.name == "job" and not self._wild():
                target.name = self.random.choice(JOBS)
        else:
            setattr(message, field.name, self._scalar(field))

    def _scalar(self, field):
        random = self.random
        if field.type == Field.TYPE_STRING:
            return self._text(field)
        if field.type == Field.TYPE_BYTES:
            return random.randbytes(4)
        if field.type == Field.TYPE_BOOL:
            return random.random() < 0.8
        if field.enum_type:
            values = [value.number for value in field.enum_type.values[1:]]
            return random.choice([0, -1, 99] if self._wild() else values)
        if self._wild():
            limit = 2**63 if field.cpp_type == Field.CPPTYPE_INT64 else 2**31
            least = 0 if field.cpp_type == Field.CPPTYPE_UINT64 else -limit
            numbers = [n for n in HOSTILE_NUMBERS if least <= n < limit]
            if field.name.endswith("_ms") or "Job" in field.containing_type.name:
                # These are valid, and would start a timer or thousands of replicas.
                numbers = [n for n in numbers if not 0 < n < 2**20]
            return random.choice(numbers)
        if field.name.endswith("_ms"):
            # No timer may fire during the run: a refused call is checked to change nothing.
            return random.choice([3_600_000, 7_200_000])
        if field.containing_type.full_name.startswith("schedsvc.v1.Node."):
            return random.choice([2, 8, 16])
        return random.choice([1, 1, 1, 2, 2, 3, 4])

    def _text(self, field):
        if self._wild():
            return self.random.choice(HOSTILE_TEXTS)
        for name in _names(field):
            if name in TEXTS:
                return self.random.choice(TEXTS[name])
        if field.name == "epoch" and self._learned["epoch"]:
            return self._learned["epoch"][-1]
        if field.name in LEARNED:
            return self.random.choice([*self._learned[LEARNED[field.name]] * 3, "x0", "x1"])
        return self.random.choice(LABEL_VALUES)


def _identity(message):
    for name in ("name", "id", "device_id", "driver"):
        if name in message.DESCRIPTOR.fields_by_name:
            return getattr(message, name)
    return object()


def _tidy(message):
    """Obeys the commonest rules that tie one field to another."""
    kind = message.DESCRIPTOR.name
    if kind == "AllocationReport" and message.event > message.EVENT_STOPPING:
        message.ClearField("assignment")
    elif kind == "Requirement" and message.operator > message.OPERATOR_NOT_IN:
        message.values[:] = ["1"] if message.operator > message.OPERATOR_DOES_NOT_EXIST else []
    elif kind == "DeviceRequest" and message.first_available:
        for field, _ in message.ListFields():
            if field.name not in ("name", "first_available"):
                message.ClearField(field.name)
        for alternative in message.first_available:
            alternative.ClearField("first_available")
    elif kind == "PromoteRolloutRequest":
        message.ClearField("groups")
    elif kind == "SyncRequest":
        for index in reversed(range(len(message.allocations))):
            if not message.allocations[index].HasField("assignment"):
                del message.allocations[index]


def _names(field):
    return f"{field.containing_type.name}.{field.name}", field.name


def _is_map(field):
    return field.message_type is not None and field.message_type.GetOptions().map_entry
