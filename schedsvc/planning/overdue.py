"""Holds that have lapsed."""

from schedsvc.model.workload import Hold
from schedsvc.state.draft import Draft


def next_change_ms(hold: Hold) -> int:
    return hold.rest_until_ms if hold.resting else hold.lapse_ms


def age_holds(draft: Draft) -> None:
    for _, hold in sorted(draft.cluster.holds.items()):
        if hold.rest_until_ms <= draft.now_ms:
            draft.remove(hold)
        elif next_change_ms(hold) <= draft.now_ms:
            draft.put(hold, resting=True)
