"""A real server whose clock moves only when a test moves it."""

import pytest

from schedsvc.core.clock import SteppedClock
from schedsvc.v1 import allocation_pb2
from schedsvc_client import report

_STATES = {n: s.split("_")[-1].lower() for s, n in allocation_pb2.AllocationState.items()}


class Site:
    def __init__(self, start_server, **options):
        self.clock = SteppedClock()
        self.server = start_server(clock=self.clock, **options)
        self.client = self.server.client()
        self.settle = self.server.settle

    @property
    def now_ms(self):
        return self.clock.wall_ms()

    def advance(self, seconds):
        self.settle()
        self.clock.advance(round(seconds * 1000))
        self.settle()

    def enqueue(self, work):
        self.client.enqueue(work)
        self.settle()

    def run(self, work):
        """Schedules work, and reports it running."""
        reply = self.client.schedule(work)
        assert not reply.unplaced, reply.unplaced[0].reason.message
        self.client.report_allocations(report(each, "running") for each in reply.placements)
        return reply.placements

    def allocations(self, state=None):
        everyone = sorted(self.client.list_allocations(), key=lambda each: each.task.name)
        return [each for each in everyone if state in (None, _STATES[each.state])]

    def names(self, state=None):
        return [each.task.name for each in self.allocations(state)]

    def nodes(self):
        staying = (each for each in self.allocations() if _STATES[each.state] != "stopping")
        return {each.task.name: each.node for each in staying}

    def report(self, event, *names):
        chosen = [each for each in self.allocations() if each.task.name in names]
        assert len(chosen) >= len(names)
        self.client.report_allocations(report(each, event) for each in chosen)
        self.settle()

    def finish_stopping(self):
        stopping = self.allocations("stopping")
        self.client.report_allocations(report(each, "exited") for each in stopping)
        self.settle()
        return stopping

    def reason(self, name):
        return self.client.get_workload(name).reason.message

    def finding(self, name):
        return self.client.get_workload(name).preemption.code


@pytest.fixture
def start_site(start_server):
    return lambda **options: Site(start_server, **options)


@pytest.fixture
def site(start_site):
    return start_site()


@pytest.fixture
def client(site):
    return site.client
