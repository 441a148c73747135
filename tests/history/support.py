"""A server on a stepped clock."""

from schedsvc.core.clock import SteppedClock
from schedsvc.v1 import history_service_pb2 as pb
from schedsvc_client import report

HOUR_MS, DAY_MS = 3_600_000, 86_400_000


class Fleet:
    def __init__(self, start_server, url, **options):
        self.clock = SteppedClock(20_000 * DAY_MS)
        self.server = start_server(store=url, clock=self.clock, **options)
        self.client = self.server.client()

    def wait(self, ms):
        self.server.settle()
        self.clock.advance(ms)

    def report(self, name, event):
        self.server.settle()
        members = self.client.list_allocations(workload=name)
        self.client.report_allocations(report(each, event) for each in members)
        self.server.settle()

    def story(self, name):
        events = self.client.list_history(workload=name)
        return [pb.HistoryEvent.Kind.Name(e.kind).removeprefix("KIND_").lower() for e in events]
