"""A cluster with the real planners and controllers, and no server."""

from schedsvc.codec.devices import read_claim
from schedsvc.codec.nodes import read_node
from schedsvc.codec.queues import read_queue
from schedsvc.codec.tasks import TaskReader
from schedsvc.core import node_manager
from schedsvc.core.controllers.pending import Overdue, PendingQueue
from schedsvc.core.controllers.reservations import Nominations
from schedsvc.core.facts import definitions
from schedsvc.core.facts.reports import apply_reports
from schedsvc.core.options import EngineOptions
from schedsvc.core.simulation.suppositions import Suppositions, simulate
from schedsvc.model.allocation import Event, Report, State
from schedsvc.model.base import DEFAULT, finish
from schedsvc.placement.rules import Rules
from schedsvc.planning.queues import put_queues
from schedsvc.planning.schedule import schedule
from schedsvc.planning.workloads import enqueue
from schedsvc.state.audit import audit
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc_client import task, workload
from schedsvc_client.methods.scheduler import as_workloads

HOUR_MS = 3_600_000


class World:
    """It takes the contract's messages, as a server would."""

    def __init__(self, machines=(), queues=(), plugins=(), **options):
        self.cluster, self.now_ms = Cluster("epoch"), 1000 * HOUR_MS
        self.rules = Rules(plugins, default_policy="binpack")
        self._reader = TaskReader(self.rules.policies)
        options = EngineOptions(**options)
        self._controllers = [
            Nominations(self.rules),
            PendingQueue(self.rules, options),
            Overdue(options),
        ]
        self.restart()
        self.register(machines)
        self.write(lambda draft: put_queues(draft, [read_queue(each) for each in queues]))

    def restart(self):
        for controller in self._controllers:
            controller.reset(self.cluster, self.now_ms)

    def write(self, act):
        draft, seen = Draft(self.cluster, self.now_ms), 0
        result = finish(act(draft))
        while seen < len(draft.changes):
            changes, seen = draft.changes[seen:], len(draft.changes)
            for controller in self._controllers:
                finish(controller.react(draft, changes))
        if draft.changes:
            self.cluster = draft.cluster
            for controller in self._controllers:
                controller.observe(self.cluster, draft.changes, self.now_ms)
        return result

    def due_in_ms(self):
        times = [each.due_in_ms(self.cluster, self.now_ms) for each in self._controllers]
        return min((time for time in times if time is not None), default=None)

    def settle(self, within_ms=0):
        """Runs the controllers until they have nothing to do for so long."""
        for _ in range(1000):
            due_in_ms = self.due_in_ms()
            if due_in_ms is None or due_in_ms > within_ms:
                return
            self.now_ms += max(due_in_ms, 0)
            for controller in self._controllers:
                due_in_ms = controller.due_in_ms(self.cluster, self.now_ms)
                if due_in_ms is not None and due_in_ms <= 0:
                    self.write(controller.run)
        raise AssertionError("the controllers never rest")

    def register(self, machines):
        records = [read_node(each) for each in machines]
        self.write(lambda draft: node_manager.register_all(draft, records, DEFAULT))

    def put_claims(self, claims):
        records = [read_claim(each) for each in claims]
        self.write(lambda draft: definitions.put_all(draft, records, DEFAULT))

    def specs(self, work):
        return [self._reader.workload(each) for each in as_workloads(work)]

    def schedule(self, work, preempt=False):
        specs = self.specs(work)
        return self.write(lambda draft: schedule(draft, self.rules, specs, DEFAULT, preempt))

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

    def allocations(self, *states):
        live = sorted(self.cluster.allocations.values(), key=lambda each: each.task.name)
        return [each for each in live if each.state in (states or State)]

    def audit(self):
        findings = finish(audit(self.cluster))
        assert findings.drift == []
        assert findings.flags == []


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
