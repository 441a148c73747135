"""The whole engine under faults, from a seed."""

import itertools
import os

import pytest

from schedsvc.core.controllers.pending import PendingQueue
from schedsvc.core.core import Core
from schedsvc.engine.journal import Journal
from tests.faults.simulation.run import simulate
from tests.faults.support import times


def test_no_fault_breaks_a_guarantee():
    faults = launches = evictions = 0
    for seed in itertools.count():
        tally = simulate(seed)
        faults, launches = faults + tally.faults, launches + tally.launches
        evictions += tally.evictions
        if faults >= times(60, 10_000):
            break
    print(f"{faults} faults, {launches} launches and {evictions} evictions in {seed + 1} seeds")
    assert launches > 20 * seed
    assert evictions > seed


def test_one_seed_always_tells_the_same_story():
    seed = int(os.environ.get("SIMULATION_SEED", "0"))
    assert simulate(seed) == simulate(seed)


def adopt_unverified(self, draft, _base):
    for decision in self.proposal.decisions:
        for allocation in decision.placed:
            draft.put(allocation)
            yield


PLANTED = {
    "a retry is carried out again": (Core, "_receipt", lambda *_: None),
    "a reply does not wait for the store": (Journal, "when_durable", lambda _, __, reply: reply()),
    "a stale plan is not verified": (PendingQueue, "replay", adopt_unverified),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught_with_its_seed(fault, monkeypatch):
    monkeypatch.setattr(*PLANTED[fault])
    with pytest.raises(AssertionError, match=r"SIMULATION_SEED=\d+"):
        list(map(simulate, range(30)))
