"""A page's Python examples run in order on a fresh server, and print what their `# -> ` says."""

import re
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from schedsvc.core.clock import SteppedClock
from schedsvc.model.allocation import State
from schedsvc.model.base import DEFAULT
from schedsvc.planning.workloads import cancel
from schedsvc_client import GPU, evict, node, queue, task
from tests.docs.pages import PAGES, blocks, rows, run_examples, text_of
from tests.planning.support import World, lone, several
from tests.support.loop import wait_until

WITH_EXAMPLES = [page for page in PAGES if blocks(page.read_text(), "py(?:thon)?")]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_print_what_they_say(start_server, page):
    clock = SteppedClock(round(time.time() * 1000))
    server = start_server(clock=clock)

    def sleep(seconds):
        server.settle()
        clock.advance(round(seconds * 1000))
        server.settle()

    examples = blocks(page.read_text(), "py(?:thon)?")
    assert run_examples(examples, server, sleep) == re.findall(r"# -> (.*)", "".join(examples))


def test_the_tutorials_manager_runs_alone_and_obeys_an_eviction(server, client):
    program, names = blocks(text_of("tutorial.md"), "python")[-1], {}
    run_examples([program.partition("\ngpus = ")[0]], server, names=names)
    manager = names["Manager"](server.client(manager="tutorial"))
    with ThreadPoolExecutor() as threads:
        run = threads.submit(manager.run, [(task("long", gpus=1), ["sleep", "30"])])
        wait_until(lambda: manager.processes, "the launch")
        ((allocation_id, process),) = manager.processes.items()
        client.submit_plan(evict(allocation_id))
        run.result()
    assert process.returncode == -signal.SIGTERM
    assert not client.list_allocations()


def test_the_two_teams_get_what_the_table_says():
    table = [tuple(row[1:3]) for row in rows(text_of("queues.md")) if row[1].isdigit()]
    teams = [queue("vision", quota={GPU: 16}), queue("speech", quota={GPU: 8})]
    world = World([node(f"n{index}", gpus=8) for index in range(4)], teams)
    speech, vision = (several(name, 8, queue=name, gpus=4) for name in ("speech", "vision"))
    steps = [
        lambda: world.enqueue(speech),
        lambda: world.enqueue(vision[:4]),
        lambda: world.enqueue(speech),
        lambda: world.enqueue(vision),
        lambda: world.enqueue(lone("urgent", "speech", 9, gpus=4)),
        lambda: world.write(lambda draft: cancel(draft, DEFAULT, [each.name for each in vision])),
    ]
    for step, row in zip(steps, table, strict=True):
        step()
        world.settle()
        world.report(world.allocations(State.STOPPING))
        if row == table[-1]:
            world.enqueue(speech)
        world.advance(1000)
        runs = Counter(each.terms.queue for each in world.allocations(State.ASSIGNED))
        assert (str(4 * runs["vision"]), str(4 * runs["speech"])) == row
