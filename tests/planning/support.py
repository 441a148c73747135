"""The real core, driven with the contract's messages."""

from schedsvc.codec.claims import read_claim
from schedsvc.codec.nodes import read_node
from schedsvc.codec.queues import read_queue
from schedsvc.codec.tasks import TaskReader
from schedsvc.core import node_manager
from schedsvc.core.facts import definitions
from schedsvc.core.facts.reports import apply_reports
from schedsvc.core.schedule_planner import SchedulePlanner
from schedsvc.core.simulation.suppositions import Suppositions, simulate
from schedsvc.core.write import Write
from schedsvc.model.allocation import Event, Report, State
from schedsvc.model.base import DEFAULT, finish
from schedsvc.placement.rules import Rules
from schedsvc.planning.queues import put_queues
from schedsvc.planning.workloads import enqueue
from schedsvc.state.draft import Draft
from schedsvc_client import assignment, report, task, workload
from schedsvc_client.methods.scheduler import as_workloads
from tests.support.world import CoreWorld

HOUR_MS = 3_600_000


class World(CoreWorld):
    """It takes the contract's messages, as a server would."""

    def __init__(self, machines=(), queues=(), plugins=(), **options):
        super().__init__(Rules(plugins, default_policy="binpack"), **options)
        self._reader = TaskReader(self.rules.policies)
        self.register(machines)
        self.write(lambda draft: put_queues(draft, [read_queue(each) for each in queues]))

    def register(self, machines):
        records = [read_node(each) for each in machines]
        self.write(lambda draft: node_manager.register_all(draft, records, DEFAULT))

    def put_claims(self, claims):
        records = [read_claim(each) for each in claims]
        self.write(lambda draft: definitions.put_all(draft, records, DEFAULT))

    def specs(self, work):
        return [self._reader.workload(each) for each in as_workloads(work)]

    def schedule(self, work, preempt=False):
        return self.core.commit(self.scheduling(work, preempt))

    def scheduling(self, work, preempt=False):
        units = self.options.search_units
        return Write(SchedulePlanner(self.rules, units, self.specs(work), DEFAULT, preempt))

    def simulate(self, work, suppositions=None):
        draft, specs = Draft(self.cluster, self.now_ms), self.specs(work)
        supposed = suppositions or Suppositions()
        return finish(simulate(draft, self.rules, supposed, specs, DEFAULT, preempt=True))

    def enqueue(self, work):
        specs = self.specs(work)
        self.write(lambda draft: enqueue(draft, specs, DEFAULT))

    def report(self, allocations, event=Event.EXITED):
        reports = [Report(each.id, event) for each in allocations]
        self.write(lambda draft: apply_reports(draft, reports, DEFAULT))

    def adopt(self, work, node, **fields):
        """Reports a task that something else has placed."""
        fact = self._reader.report(report(work.name, "running", assignment(work, node, **fields)))
        self.write(lambda draft: apply_reports(draft, [fact], DEFAULT))

    def allocations(self, *states):
        live = sorted(self.cluster.allocations.values(), key=lambda each: each.task.name)
        return [each for each in live if each.state in (states or State)]


def names(records):
    return sorted(each.task.name for each in records)


def lone(name, queue="", priority=0, terms=None, **spec):
    """A workload of one task, both with this name."""
    return workload(name, task(name, **spec), queue=queue, priority=priority, **terms or {})


def several(prefix, count, **options):
    return [lone(f"{prefix}{index}", **options) for index in range(count)]


def gang(name, count, spec, **options):
    return workload(name, [task(f"{name}{index}", **spec) for index in range(count)], **options)


def evicted(reply):
    return sorted(each.name for each in reply.evictions)


def where(reply):
    return {each.name: each.node for each in reply.placements}
