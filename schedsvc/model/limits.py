"""The sizes that a request may have. Each is well above what real fleets bring."""

MAX_QUANTITY = 2**53
"""Of one resource or device capacity (8 PiB in bytes): exact as a float, and safe to add up."""

MAX_QUEUE_AMOUNT = 2**62
MAX_DURATION_MS = 100 * 365 * 24 * 3600 * 1000
MAX_TIME_UNIX_MS = 2**53

MAX_NAME_LENGTH = 512
MAX_TEXT_LENGTH = 4096
"""Of messages, references and label values."""

MAX_BATCH = 100_000
"""Nodes, tasks, operations or reports in one message."""

MAX_RECORD_BYTES = 16 * 2**20
"""Of a task's spec, a job, a node or any other record, as stored. So each fits in a reply."""

MAX_REPLY_BYTES = 64 * 2**20
MAX_SYNC_BYTES = 2**30
MAX_COMMIT_BYTES = 2**30
"""Of the records that one write changes, as they are stored, without the values that they share."""

MAX_SYNC_RECORDS = 2_000_000
MAX_LABELS = 1024
MAX_RESOURCES = 256
MAX_RULES = 256
"""Each list of taints, tolerations, terms, requirements, constraints or selectors."""

MAX_HOST_PORTS = 4096
MAX_VALUES = 50_000
"""In one requirement, or one list of node names, models or device ids."""

MAX_DRIVERS = 64
MAX_DEVICES = 4096
"""Of one driver on one node, and in one request or assignment."""

MAX_DEVICE_REQUESTS = 64
"""Requests of a task or claim, alternatives of a request, and claims of a task."""

MAX_VOLUMES = 256
"""Of one task."""

MAX_PARTITIONS = 1024
"""The devices that share counters, directly or through one another."""

MAX_ATTRIBUTES = 128
MAX_SELECTOR_LENGTH = 10_240
MAX_QUEUE_DEPTH = 16
MAX_WARNINGS = 100
MAX_WINDOWS = 1000
MAX_TOPOLOGY_LEVELS = 16
MAX_SUBGROUPS = 4096
MAX_SUBGROUP_DEPTH = 8

MAX_JOB_NAME_LENGTH = 200
"""Of a job and of a group, so that a replica's name is within `MAX_NAME_LENGTH`."""

MAX_JOB_GROUPS = 100
MAX_JOB_REPLICAS = 100_000
MAX_PAYLOAD_BYTES = 16_384
"""Of one group. Every replica carries a copy."""

MAX_CYCLE_SUPPOSITIONS = 1024
"""Each list of what a cycle supposes. Every Filter puts them on a fork again."""

MAX_NOTES = 100_000
MAX_NOTE_BYTES = 65_536

DEFAULT_PAGE_SIZE = 500
MAX_PAGE_SIZE = 5000
MAX_PAGE_BYTES = 4 * 2**20
"""What a gRPC client takes by default. A page passes it only if its one record does."""
