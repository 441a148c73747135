"""The gRPC services. Each method reads its request into model values and calls the engine."""

from dataclasses import dataclass

from schedsvc.codec.tasks import TaskReader
from schedsvc.engine.engine import Engine
from schedsvc.server.servicers.allocations import AllocationServicer
from schedsvc.server.servicers.base import BaseServicer, Shared
from schedsvc.server.servicers.claims import ClaimServicer
from schedsvc.server.servicers.cluster import ClusterServicer
from schedsvc.server.servicers.cycles import Cycles
from schedsvc.server.servicers.disruption import DisruptionServicer
from schedsvc.server.servicers.history import HistoryServicer
from schedsvc.server.servicers.jobs import JobServicer
from schedsvc.server.servicers.nodes import NodeServicer
from schedsvc.server.servicers.paging import Pager
from schedsvc.server.servicers.queues import QueueServicer
from schedsvc.server.servicers.scheduler import SchedulerServicer
from schedsvc.server.servicers.volumes import VolumeServicer
from schedsvc.server.servicers.windows import WindowServicer


@dataclass(frozen=True)
class ServicerOptions:
    max_cycles: int = 10_000
    cycle_ttl_ms: int = 60_000


def build_servicers(engine: Engine, options: ServicerOptions) -> list[BaseServicer]:
    shared = Shared(engine, TaskReader(engine.rules.policies), Pager())
    return [
        NodeServicer(shared),
        SchedulerServicer(shared, Cycles(options.max_cycles, options.cycle_ttl_ms)),
        AllocationServicer(shared),
        ClaimServicer(shared),
        VolumeServicer(shared),
        QueueServicer(shared),
        WindowServicer(shared),
        DisruptionServicer(shared),
        JobServicer(shared),
        ClusterServicer(shared),
        HistoryServicer(shared),
    ]
