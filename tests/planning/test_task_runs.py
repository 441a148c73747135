"""A run of simple tasks leaves what placing each of them in turn leaves."""

import pytest

from schedsvc.model.base import DEFAULT, finish
from schedsvc.placement.rules import Rules
from schedsvc.placement.task_run import TaskRun
from schedsvc.planning.schedule import schedule
from schedsvc.state.audit import audit
from schedsvc.state.draft import Draft
from schedsvc_client import queue, task, workload
from tests.planning.generate import Generator, seeds
from tests.planning.plugins import clearance, one_zone
from tests.state.test_bulk_load import content

QUEUES = [
    queue("top"),
    queue("open", parent="top", max_runtime_ms=9000),
    queue("capped", limit={"cpu": 3}),
    queue("short", order="shortest"),
]


def lone_tasks(generator, count):
    pick = generator.random
    for index in range(count):
        spec = generator.spec() if pick.random() < 0.25 else {"cpu": pick.choice(["100m", "300m"])}
        if pick.random() < 0.1:
            spec["labels"] = {pick.choice(["clearance", "volume", "app"]): pick.choice("01")}
        name = pick.choice([f"t{index}"] * 8 + ["twin", f"web.main[{index}]"])
        yield workload(
            pick.choice(["", "", f"w{index}", f"new{index}", "shared"]),
            task(name, **spec),
            queue=pick.choice(["", "", "open", "open", "open", "capped", "short", "missing"]),
            user=pick.choice(["", "ada"]),
            non_preemptible=pick.random() < 0.1,
        )


@pytest.mark.parametrize("seed", seeds(40))
def test_runs_change_no_decision_and_no_index(seed, monkeypatch):
    generator = Generator(seed, QUEUES, [clearance, one_zone], node_count=6)
    world = generator.fill()
    specs = world.specs(list(lone_tasks(generator, 60)))
    rules = Rules([clearance, one_zone], default_policy=["spread", "expected-waste"][seed % 2])

    def play(place):
        monkeypatch.setattr(TaskRun, "_add", place)
        draft = Draft(world.cluster, world.now_ms)
        return draft, finish(schedule(draft, rules, specs, DEFAULT))

    in_runs, place = [], TaskRun._add
    fast, fast_outcome = play(lambda *given: in_runs.append(place(*given)) or in_runs[-1])
    plain, plain_outcome = play(lambda *_: None)
    assert any(in_runs)
    assert (fast_outcome, fast.changes) == (plain_outcome, plain.changes)
    assert content(fast.cluster) == content(plain.cluster)
    assert finish(audit(fast.cluster)).drift == []
