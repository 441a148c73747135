"""The real core on a stepped clock, with no server."""

import inspect

from schedsvc.codec import stored
from schedsvc.core.clock import SteppedClock
from schedsvc.core.controllers import standard_controllers
from schedsvc.core.core import Core
from schedsvc.core.options import EngineOptions
from schedsvc.core.write import Write
from schedsvc.model.base import finish
from schedsvc.placement.rules import Rules
from schedsvc.state.audit import audit
from schedsvc.state.cluster import Cluster


def fail_on_fault(culprit, error):
    error.add_note(f"raised by {culprit}")
    raise error


class CoreWorld:
    """Controllers run only in `settle` and `run`. Their faults are raised."""

    def __init__(self, rules=None, **options):
        self.rules, self.clock = rules or Rules(), SteppedClock()
        self.options = EngineOptions(**{"clock": self.clock, "on_fault": fail_on_fault} | options)
        self.commits = []
        """The changes of each commit so far."""
        self.watchers = []
        """Each is called with the state after a commit, and its changes."""
        self._start(Cluster("epoch"))

    def _start(self, cluster):
        self.controllers = standard_controllers(self.rules, self.options)
        self.core = Core(cluster, self.controllers, self.options, self._record)

    def _record(self, commit):
        self.commits.append(commit.changes)
        for watcher in self.watchers:
            watcher(commit.cluster, commit.changes)
        yield

    def restart(self):
        """Keeps only what the store would."""
        data = stored.Packer().pack((0, run) for run in stored.encode_runs(self.cluster.records()))
        cluster = Cluster(self.cluster.epoch, self.cluster.revision)
        for _, edits in stored.Packer().unpack(data):
            for edit in edits:
                cluster.apply(edit)
        self._start(cluster)

    @property
    def cluster(self):
        return self.core.head

    @property
    def now_ms(self):
        return self.core.now_ms()

    @now_ms.setter
    def now_ms(self, time_ms):
        self.clock.advance(time_ms - self.now_ms)

    def controller(self, kind):
        return next(each for each in self.controllers if isinstance(each, kind))

    def write(self, act):
        """Commits what `act` does to a draft, whether or not it is a generator."""

        def steps(draft):
            result = act(draft)
            return (yield from result) if inspect.isgenerator(result) else result

        return self.core.commit(Write(steps))

    def run(self, kind):
        """Runs one controller once if it is due, and returns the changes."""
        count = len(self.commits)
        self.core.wake(only=self.controller(kind))
        self.core.work_off()
        return [change for commit in self.commits[count:] for change in commit]

    def settle(self, within_ms=0):
        """Runs the controllers until they have nothing to do for so long."""
        for _ in range(1000):
            self.core.run_due()
            due_ms = self.core.next_due()
            if due_ms is None or due_ms > self.now_ms + within_ms:
                return
            self.now_ms = due_ms
        raise AssertionError("the controllers never rest")

    def advance(self, ms):
        """Lets time pass, and runs each controller when it falls due."""
        end_ms = self.now_ms + ms
        self.core.run_due()
        while self.now_ms < end_ms:
            self.now_ms = min(self.core.next_due() or end_ms, end_ms)
            self.core.run_due()

    def audit(self):
        findings = finish(audit(self.cluster))
        assert findings.drift == []
        assert findings.flags == []
