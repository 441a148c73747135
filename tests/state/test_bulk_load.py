"""A state that is loaded in bulk equals the one that was built edit by edit."""

import msgspec
from immutables import Map

from schedsvc.engine.replay import BareLedger
from schedsvc.model.allocation import State
from schedsvc.model.base import finish
from schedsvc.state.audit import audit
from schedsvc.state.cluster import Cluster
from schedsvc.state.sorted_set import SortedSet
from tests.faults.simulation.run import simulate

NOT_CONTENT = ("trail", "edition", "table_cache")


def test_every_state_of_a_simulated_run_loads_the_same_in_bulk():
    seen = set()
    for records in list(simulate(0).history.values())[::3]:
        ledger, in_bulk, one_by_one = BareLedger(), Cluster(), Cluster()
        for record in records:
            ledger.apply(record)
        finish(ledger.fill(in_bulk, is_format_1=False))
        for record in in_bulk.records():
            one_by_one.apply(record)
        assert frozenset(in_bulk.records()) == records
        assert content(in_bulk) == content(one_by_one)
        seen |= {each.state for each in in_bulk.allocations.values()}
    assert finish(audit(in_bulk)).drift == []
    assert seen >= {State.WAITING, State.RUNNING, State.STOPPING}


def content(cluster):
    fields = msgspec.structs.asdict(cluster).items()
    return {name: plain(value) for name, value in fields if name not in NOT_CONTENT}


def plain(value):
    if isinstance(value, Map):
        return {key: plain(each) for key, each in value.items()}
    return list(value) if isinstance(value, SortedSet) else value
