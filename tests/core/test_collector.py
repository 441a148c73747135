import gc
import weakref

import pytest

from schedsvc.core.clock import SteppedClock
from schedsvc.core.core import Core
from schedsvc.core.options import EngineOptions
from schedsvc.engine.gc_tuning import Collector
from schedsvc.state.cluster import Cluster


class Knot:
    def __init__(self):
        self.itself = self


@pytest.fixture
def collector():
    threshold = gc.get_threshold()
    yield Collector()
    gc.set_threshold(*threshold)
    gc.unfreeze()


def test_a_cycle_that_was_frozen_while_in_use_goes_with_the_next_sweep(collector):
    clock, knot = SteppedClock(), Knot()
    core, watched = Core(Cluster(), [collector], EngineOptions(clock=clock)), weakref.ref(knot)
    for _ in range(2):
        collector.alarms.ring()
        core.run_due()
        knot = None
    assert watched() is not None
    clock.advance(core.next_due() - core.now_ms())
    core.run_due()
    assert watched() is None
