import gc
import weakref

import pytest

from schedsvc.engine.gc_tuning import Collector
from schedsvc.model.base import finish
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft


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
    cluster, knot = Cluster(), Knot()
    watched = weakref.ref(knot)
    collector.reset(cluster, 0)
    finish(collector.run(Draft(cluster, 0)))
    del knot
    finish(collector.run(Draft(cluster, 1000)))
    assert watched() is not None
    finish(collector.run(Draft(cluster, 1000 + collector.due_in_ms(cluster, 1000))))
    assert watched() is None
