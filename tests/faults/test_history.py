"""The checker finds each kind of fault that it is there for."""

import pytest

from tests.faults.history import Exited, History, Placed, Watched


def sound_history():
    return History(
        capacity={"n": {"gpu-0": 1000}},
        placed=[Placed(1, "a", "x", "n", {"gpu-0": 600}), Placed(3, "b", "y", "n", {"gpu-0": 600})],
        exited=[Exited(2, "a")],
        watches=[Watched(1, {"a"}, 3, [(2, "a", "exited"), (3, "b", "placed")])],
        commits=[1, 2, 3],
        reads=[(2, 2)],
        replays=[("reply", "reply")],
        final={"b": ("y", "n")},
    )


@pytest.mark.parametrize(
    ("fault", "found"),
    [
        (lambda h: h.final.clear(), "is lost"),
        (lambda h: h.final.update(a=("x", "n")), "no client was told"),
        (lambda h: h.commits.append(3), "revision 3 given twice"),
        (lambda h: h.placed.append(Placed(4, "c", "y", "n", {})), "name y given twice"),
        (lambda h: h.replays.append(("reply", "other")), "answered anew"),
        (lambda h: h.exited.append(Exited(4, "b", ignored=True)), "applied twice"),
        (lambda h: h.exited.clear(), "gpu-0 of n is overbooked at revision 3"),
        (lambda h: h.reads.append((3, 2)), "stale"),
        (lambda h: h.watches[0].events.pop(0), "missed"),
        (lambda h: h.watches[0].events.append((3, "b", "placed")), "repeated"),
        (lambda h: h.watches[0].events.reverse(), "out of order"),
        (lambda h: h.watches[0].initial.clear(), "initial state"),
    ],
)
def test_a_fault_is_found(fault, found):
    history = sound_history()
    assert history.problems() == []
    fault(history)
    assert found in "\n".join(history.problems())
