"""The whole engine from a seed: two managers write while replicas fail, and then all settles."""

import asyncio
from random import Random
from typing import NamedTuple
from unittest.mock import patch

from tests.faults.simulation.cell import Cell
from tests.faults.simulation.checks import Checks
from tests.faults.simulation.machines import Machines
from tests.faults.simulation.manager import Manager, queues
from tests.faults.simulation.virtual_time import VirtualLoop

_ROUNDS = 25


class Tally(NamedTuple):
    faults: int
    launches: int
    evictions: int
    history: dict


def simulate(seed):
    random = Random(seed)
    loop = VirtualLoop(random)
    try:
        with (
            patch("schedsvc.engine.pacing.perf_counter", loop.busy_time),
            asyncio.Runner(loop_factory=lambda: loop) as runner,
        ):
            return runner.run(_run(random))
    except Exception as error:
        error.add_note(f'Repeat it: SIMULATION_SEED={seed} make test ARGS="-k one_seed"')
        raise


async def _run(random):
    checks, machines = Checks(), Machines()
    cell = Cell(random, checks.state)
    managers = [Manager(name, cell, machines, checks) for name in "ab"]
    story = asyncio.ensure_future(_story(cell, managers, checks))
    try:
        await asyncio.wait([story, cell.failure], return_when=asyncio.FIRST_COMPLETED)
        (cell.failure if cell.failure.done() else story).result()
    finally:
        story.cancel()
        await cell.stop()
    return Tally(cell.faults, machines.launches, len(checks.evictions), checks.history)


async def _story(cell, managers, checks):
    await cell.add_replica()
    await cell.add_replica()
    await managers[0].client.put_queues(queues(cell.random))
    for manager in managers:
        await manager.start()
    await asyncio.gather(
        _repeat(cell.inject_fault, cell.random, 1.0),
        *(_repeat(each.tend, cell.random, 0.2, 2 * _ROUNDS) for each in managers),
        *(_repeat(each.ask, cell.random, 0.5) for each in 2 * managers),
    )
    await _wind_down(managers)
    checks.nothing_was_lost(cell.leader.engine.durable)


async def _repeat(step, random, seconds, rounds=_ROUNDS):
    for _ in range(rounds):
        await step()
        await asyncio.sleep(random.choice((0, 0.01, 2)) * random.random() * seconds)


async def _wind_down(managers):
    """Once all that runs has ended, no work waits that would fit."""
    client = managers[0].client
    for _ in range(100):
        for manager in managers:
            await manager.wind_down()
        asyncio.get_running_loop().seconds += 15
        await asyncio.sleep(1)
        if not await client.list_allocations() and not await _fitting(client, managers):
            return
    raise AssertionError(f"work waits beside room: {await _fitting(client, managers)}")


async def _fitting(client, managers):
    asked = {name: each for manager in managers for name, each in manager.asked.items()}
    return [
        (status.name, status.reason.message)
        for status in await client.list_workloads(pending_only=True)
        if len(status.pending_tasks) == len(asked[status.name].tasks)
        and (await client.simulate(asked[status.name])).placements
    ]
