"""Work that is reported without its devices is charged free ones, which is a guess.

Once a guess is seen to be wrong it must move: or the device that the work really has looks free.
"""

from collections.abc import Sequence

from schedsvc.engine.controller import Controller
from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.model.device import Claim
from schedsvc.model.node import Node
from schedsvc.placement.devices import reported_grants
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.node_state import exceeds


class Guesses(Controller):
    def react(self, draft: Draft, changes: Sequence[Change]) -> Steps[None]:
        for name in sorted(_nodes_with_news(changes)):
            state = draft.cluster.nodes.get(name)
            if state and state.now.devices:
                guesses = [each for each in state.allocations.values() if each.devices_guessed]
                for allocation in sorted(guesses, key=lambda each: each.id):
                    _guess_again(draft, allocation)
                yield


def _nodes_with_news(changes: Sequence[Change]) -> set[str]:
    names = set()
    for old, new in changes:
        if type(new) is Allocation:
            if new.devices and (new.acknowledged or new.state is State.ENDED):
                names.add(new.node)
        elif type(new) is Node:
            names.add(new.name)
        elif type(old) is Claim or type(new) is Claim:
            names.update(each.node for each in (old, new) if isinstance(each, Claim))
    return names


def _guess_again(draft: Draft, allocation: Allocation) -> None:
    if _is_possible(draft.cluster, allocation):
        return
    trial = draft.trial()
    trial.remove(allocation)
    grants = reported_grants(trial.cluster, allocation.node, allocation.task.shape, ())
    better = trial.put(allocation, devices=grants)
    if _is_possible(trial.cluster, better):
        draft.put(better)


def _is_possible(cluster: Cluster, allocation: Allocation) -> bool:
    """Whether its own devices exist, and have room for all that is charged to them."""
    node = cluster.nodes[allocation.node]
    devices, uses = node.devices(), node.now.devices
    own = [grant.key for grant in allocation.devices if not grant.claim]
    return not any(exceeds(uses[key], devices.get(key)) for key in own if key in uses)
