"""The methods of both clients, a module for each service.

A write returns its reply, and takes a `request_id` for callers that retry across their own
restarts. A get returns the record, and a list all the records. One item may stand for a batch.
"""

from schedsvc_client.methods.allocations import AllocationMethods
from schedsvc_client.methods.claims import ClaimMethods
from schedsvc_client.methods.cluster import ClusterMethods
from schedsvc_client.methods.disruption import DisruptionMethods
from schedsvc_client.methods.history import HistoryMethods
from schedsvc_client.methods.jobs import JobMethods
from schedsvc_client.methods.nodes import NodeMethods
from schedsvc_client.methods.queues import QueueMethods
from schedsvc_client.methods.scheduler import SchedulerMethods
from schedsvc_client.methods.volumes import VolumeMethods
from schedsvc_client.methods.windows import WindowMethods


class Methods(
    AllocationMethods,
    ClaimMethods,
    DisruptionMethods,
    ClusterMethods,
    HistoryMethods,
    JobMethods,
    NodeMethods,
    QueueMethods,
    SchedulerMethods,
    VolumeMethods,
    WindowMethods,
):
    """Every call that has one reply."""
