"""The bridge's Prometheus metrics. The library adds those of the process."""

import functools

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

LEADER = Gauge("schedsvc_bridge_leader", "1 while this bridge is the one that schedules")
SYNCED = Gauge("schedsvc_bridge_synced", "1 while the service has the cluster's state")
RESTARTS = Counter("schedsvc_bridge_session_failures", "Faults that made it list and sync again")
_REQUESTS = Counter(
    "schedsvc_bridge_api_requests",
    "Requests to the API server, by HTTP status; 0 is no reply",
    ["method", "code"],
)
OBJECTS = Gauge("schedsvc_bridge_objects", "Objects in the bridge's view", ["kind"])
LEFT_OUT = Counter(
    "schedsvc_bridge_objects_left_out", "Times that an object could not be read, or was refused"
)
PENDING = Gauge("schedsvc_bridge_pending_pods", "Pods of this scheduler that have no node")
_BINDS = Histogram(
    "schedsvc_bridge_bind_duration_seconds",
    "From a placement to its outcome: bound, declined or withdrawn",
    ["outcome"],
    buckets=(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300),
)
EVICTIONS = Counter("schedsvc_bridge_evictions", "Pods that were evicted or refused", ["outcome"])

# These count for every pod, and looking up a series costs more than counting in it.
requests = functools.cache(_REQUESTS.labels)
binds = functools.cache(_BINDS.labels)
