from schedsvc.core.clock import Clock
from schedsvc.v1 import allocation_pb2
from schedsvc_client import job, job_group, node, report, task

HOUR = 3600


def web(image="v1", count=3, each=None, batch=False, terms=None, retry=None, **update):
    """Its back-off is an hour, so that only a test's clock ends it."""
    group = job_group(
        "app",
        count,
        each or task(cpu=1),
        payload={"image": image},
        terms=terms,
        update=update,
        reschedule={"delay_ms": HOUR * 1000, "max_delay_ms": 4 * HOUR * 1000, **(retry or {})},
    )
    return job("web", group, batch=batch)


def ids(allocations):
    return [each.id for each in allocations]


class FastClock(Clock):
    """It runs, and can be put forward as if more time had passed."""

    ahead_ms = 0

    def wall_ms(self):
        return super().wall_ms() + self.ahead_ms

    def steady_ms(self):
        return super().steady_ms() + self.ahead_ms


class Fleet:
    """A real server with a clock that can be put forward, and the manager of its nodes.

    Each method waits for the service to come to rest, so a test can assert what did not happen.
    """

    def __init__(self, start_server):
        self._clock = FastClock()
        self.server = start_server(clock=self._clock)
        self.settle = self.server.settle
        self.client = self.server.client()

    def add_nodes(self, count, cpu=8, **fields):
        self.client.register_nodes([node(f"n{i}", cpu=cpu, **fields) for i in range(count)])

    def wait(self, seconds):
        self.settle()
        self._clock.ahead_ms += seconds * 1000
        self.settle()

    def restart(self, after_seconds=0):
        self.settle()
        self.server.stop()
        self._clock.ahead_ms += after_seconds * 1000
        self.server.start()

    def allocations(self, *states):
        self.settle()
        states = states or ("waiting", "assigned", "running")
        numbers = [getattr(allocation_pb2, f"ALLOCATION_STATE_{each.upper()}") for each in states]
        found = self.client.list_allocations(states=numbers)
        return sorted(found, key=lambda each: (each.task.name, each.task.canary))

    def replicas(self, *states):
        """Such as ["0:v1", "0:v2 canary"]: the index and the image of each."""
        return [
            f"{each.task.replica.index}:{each.task.replica.payload.get('image')}"
            + " canary" * each.task.canary
            for each in self.allocations(*states)
        ]

    def replica(self, index, canary=False):
        [found] = [
            each
            for each in self.allocations()
            if each.task.name.endswith(f"[{index}]") and each.task.canary == canary
        ]
        return found

    def report(self, allocations, event, **fields):
        allocations = allocations if isinstance(allocations, list) else [allocations]
        reply = self.client.report_allocations([report(a, event, **fields) for a in allocations])
        assert not reply.ignored
        self.settle()

    def obey(self, healthy=True):
        """Stops and launches what it is told to, once. Says whether there was anything."""
        stopping = self.allocations("stopping")
        self.report(stopping, "exited")
        assigned = self.allocations("assigned")
        self.report(assigned, "running", healthy=healthy)
        return bool(stopping or assigned)

    def converge(self, healthy=True):
        while self.obey(healthy):
            pass

    def run(self, job):
        self.client.put_job(job)
        self.converge()

    def status(self, name="web"):
        self.settle()
        return self.client.get_job(name)

    def counts(self, name="web"):
        return self.status(name).groups[0].counts
