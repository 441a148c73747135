"""A manager that makes every kind of write, and runs what it is told to."""

import asyncio
import itertools
from contextlib import suppress

from schedsvc.model.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from schedsvc.v1 import allocation_pb2 as pb
from schedsvc.v1.common_pb2 import Selector
from schedsvc.v1.device_pb2 import Claim, DeviceRequest
from schedsvc.v1.task_pb2 import AffinityTerm
from schedsvc_client import (
    GPU,
    assignment_of,
    evict,
    group,
    job,
    job_group,
    node,
    place,
    queue,
    report,
    task,
    workload,
)
from tests.faults.simulation.cell import CellClient

QUEUES = ("red", "green", "blue")
BLUE_CPU_LIMIT = 6


def queues(pick):
    return [
        queue("red", quota={GPU: pick.randint(0, 4)}, min_runtime_ms=pick.choice((0, 2000))),
        queue("green", quota={GPU: 2, "cpu": pick.randint(2, 12)}, movable=True),
        queue("blue", limit={"cpu": BLUE_CPU_LIMIT}, order="shortest", suspend_after_ms=1000),
    ]


class Manager:
    def __init__(self, name, cell, machines, checks):
        self.name, self.client = name, CellClient(cell, name)
        self._pick, self._machines, self._checks = cell.random, machines, checks
        self._numbers, self._nodes, self._enqueued = itertools.count(), [], []
        self.asked = {}
        """Every workload that it has enqueued."""

    async def start(self):
        for _ in range(3):
            await self.add_node()
        request = DeviceRequest(name="gpu", driver=GPU, count=1)
        await self.client.put_claims(Claim(name=f"{self.name}-claim", requests=[request]))

    def _name(self):
        return f"{self.name}{next(self._numbers)}"

    # One loop runs the machines: it launches, stops and reports, one thing at a time.

    async def tend(self):
        chores = [self.obey] * 8 + [self.lose_task] * 4 + [self.sync, self.replace_node]
        await self._pick.choice(chores)()
        await self.client.heartbeat(self._nodes)

    async def obey(self, willingly=False):
        reports, running = [], self._machines.running
        for each in await self.client.list_allocations(manager=self.name):
            luck = 1 if willingly else self._pick.random()
            if each.state == pb.ALLOCATION_STATE_STOPPING and luck > 0.3:
                running.pop(each.id, None)
                reports.append(report(each, "exited"))
            elif each.state == pb.ALLOCATION_STATE_STOPPING and each.evicted and luck < 0.05:
                reports += [report(each, "eviction_refused")] if each.id in running else []
            elif each.state == pb.ALLOCATION_STATE_RESERVED and luck > 0.6:
                reports.append(report(each, "confirmed"))
            elif each.state == pb.ALLOCATION_STATE_ASSIGNED:
                is_up = luck > 0.05 and self._machines.launch(each)
                reports.append(report(each, "running" if is_up else "declined", healthy=True))
        await self.client.report_allocations(reports)

    def _own(self):
        return [each for each in self._machines.running.values() if each.manager == self.name]

    async def lose_task(self):
        if own := self._own():
            await self._end([self._pick.choice(own)], self._pick.choice(("exited", "failed")))

    async def finish_all(self):
        await self._end(self._own(), "exited")

    async def _end(self, allocations, event):
        for each in allocations:
            del self._machines.running[each.id]
        await self.client.report_allocations([report(each, event) for each in allocations])

    async def sync(self):
        as_of = (await self.client.get_status()).revision
        claims = [c for c in await self.client.list_claims() if c.name.startswith(self.name)]
        known = {each.id: each for each in await self.client.list_allocations(manager=self.name)}
        facts = [
            report(each, "running", assignment_of(known[each.id]))
            for each in self._own()
            if each.id in known
        ]
        assert len(facts) == len(self._own()), "the service has lost running work"
        nodes = [self._machines.nodes[name] for name in self._nodes]
        await self.client.sync(nodes=nodes, allocations=facts, claims=claims, as_of=as_of)

    async def add_node(self):
        name, pick = self._name(), self._pick
        self._machines.nodes[name] = machine = node(
            name,
            cpu=pick.choice((4, 8)),
            gpus=pick.choice((0, 2, 2)),
            gpu_model=pick.choice(("A10", "H100")),
            gpu_memory="16Gi",
            labels={"host": name, "rack": pick.choice("xy")},
            heartbeat_timeout_ms=pick.choice((None, 20_000)),
        )
        self._nodes.append(name)
        await self.client.register_nodes(machine)

    async def replace_node(self):
        name = self._nodes.pop(self._pick.randrange(len(self._nodes)))
        self._machines.kill(name)
        await self.client.remove_nodes(name)
        await self.add_node()

    # Several loops ask for things at once.

    async def ask(self):
        asks = [self.schedule, self.enqueue, self.cycle] * 2 + [self.cancel] * 2
        asks += [self.simulate, self.evict, self.steer_job, self.close_node, self.change_policy]
        with suppress(FailedPreconditionError, NotFoundError):
            await self._pick.choice(asks)()

    def _spec(self):
        pick = self._pick
        spec = {"cpu": pick.randint(1, 3), "labels": {"app": pick.choice("pq")}}
        match pick.randrange(8):
            case 0 | 1 | 2:
                spec["gpus"] = pick.choice((0.25, 0.5, 1, 1, 2))
            case 3:
                spec["claims"] = [f"{self.name}-claim"]
            case 4:
                selector = Selector(labels={"app": pick.choice("pq")})
                spec["anti_affinity"] = [AffinityTerm(topology_key="host", selector=selector)]
        return spec

    def _workloads(self):
        pick, workloads = self._pick, []
        for _ in range(pick.randint(1, 3)):
            name, spec, size = self._name(), self._spec(), pick.choice((1, 1, 1, 2, 3))
            tasks = [task(f"{name}-{rank}", **spec) for rank in range(size)]
            terms = {"queue": pick.choice(QUEUES), "priority": pick.randrange(3)}
            terms |= pick.choice(
                (
                    *[{}] * 3,
                    {"min_tasks": max(size - 1, 1)},
                    {"required_level": "rack"},
                    {"non_preemptible": True, "queue": "green"},
                    {"max_runtime_ms": 5000},
                    {"requeue": True},
                    {"resume_cost_ms": 500, "queue": "blue"},
                )
            )
            workloads.append(workload(name, tasks, **terms))
        return workloads

    async def schedule(self):
        workloads = self._workloads()
        reply = await self.client.schedule(workloads, preempt=self._pick.random() < 0.6)
        self._checks.scheduled(workloads, reply)

    async def enqueue(self):
        workloads = self._workloads()
        await self.client.enqueue(workloads)
        self.asked |= {each.name: each for each in workloads}
        self._enqueued += [each.name for each in workloads]
        if self._pick.random() < 0.3:  # At once, while a pass may be placing it.
            await self.cancel(-1)

    async def cancel(self, index=0):
        if self._enqueued:
            name = self._enqueued.pop(index)
            reply = await self.client.cancel(name)
            self._checks.cancelled[name] = reply.revision.number

    async def cycle(self):
        wanted, pick = task(self._name(), **self._spec()), self._pick
        opened = await self.client.pre_filter(wanted)
        feasible = (await self.client.filter(opened.cycle_id)).feasible
        await asyncio.sleep(pick.random() / 10)
        if feasible:
            operation = place(wanted, pick.choice(feasible), queue=pick.choice(QUEUES))
            plan = group(operation, reserve_ms=pick.choice((None, None, 1000)))
            self._checks.answered((await self.client.submit_plan(plan)).placements)

    async def simulate(self):
        nodes = [node("supposed", cpu=4, gpus=1)] * self._pick.randrange(2)
        reply = await self.client.simulate(self._workloads(), preempt=True, nodes=nodes)
        if self._pick.random() < 0.5:
            self._checks.answered((await self.client.submit_plan(reply.plan)).placements)

    async def evict(self):
        if running := list(self._machines.running.values()):
            victim = self._pick.choice(running)
            successor = place(task(self._name(), cpu=1), victim.node)
            reply = await self.client.submit_plan(group(evict(victim), successor))
            self._checks.answered(reply.placements)

    async def steer_job(self):
        name, pick = f"{self.name}-web", self._pick
        if pick.random() < 0.3:
            commands = (self.client.promote_rollout, self.client.revert_job, self.client.stop_job)
            await pick.choice(commands)(name)
            return
        replicas = job_group(
            "app",
            pick.randint(1, 3),
            task(cpu=pick.randint(1, 3)),
            payload={"image": self._name()},
            terms={"priority": pick.randrange(4), "queue": pick.choice(QUEUES)},
            update={"canaries": pick.randrange(2)},
        )
        await self.client.put_job(job(name, replicas))

    async def close_node(self):
        close = self._pick.choice((self.client.cordon_nodes, self.client.drain_nodes))
        with suppress(InvalidArgumentError):  # The other loop may have removed it.
            await close(self._pick.choice(self._nodes), undo=self._pick.random() < 0.7)

    async def change_policy(self):
        await self.client.put_queues(queues(self._pick))
        if self._enqueued:
            with suppress(InvalidArgumentError):  # It may have ended.
                name, priority = self._pick.choice(self._enqueued), self._pick.randrange(3)
                await self.client.reprioritize(name, priority)

    async def wind_down(self):
        with suppress(NotFoundError):
            await self.client.stop_job(f"{self.name}-web")
        await self.client.heartbeat(self._nodes)
        await self.obey(willingly=True)
        await self.finish_all()
