"""Keeps enqueued work from waiting for victims while there is room for it."""

from collections.abc import Sequence
from itertools import chain

from schedsvc.core.controller import Controller
from schedsvc.core.options import EngineOptions
from schedsvc.core.plan_applier import ProposalApplier
from schedsvc.core.write import Planner, Write
from schedsvc.model.allocation import Allocation, State
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.model.device import Claim
from schedsvc.model.node import Node
from schedsvc.model.nomination import age
from schedsvc.model.window import Window
from schedsvc.model.workload import Hold
from schedsvc.placement.nominations import is_enqueued, members_of_nomination
from schedsvc.placement.rules import Rules
from schedsvc.planning.proposal import Decision, Proposal
from schedsvc.planning.relocation import WaitingShapes, relocate, withdraw
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft
from schedsvc.state.maps import EMPTY

_PAUSE_MS_PER_UNIT = 1
_CREDIT_MS = 2000
"""Attempts that fail put off the next run, once they have cost more than this allows."""


class Relocations(Controller, Planner[None]):
    """It runs before the pending queue, so waiting work has the first claim on freed room."""

    minds_starts = False

    def __init__(self, rules: Rules, options: EngineOptions) -> None:
        self._rules, self._search_units = rules, options.search_units

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        self._waiting = WaitingShapes(self._rules)
        self._not_before_ms = 0
        for nomination in sorted(cluster.nominations, key=age):
            for member in members_of_nomination(cluster, nomination):
                self._note(cluster, member)
        self._freed = set(cluster.nodes) if self._waiting else set()
        if self._freed:
            self.alarms.ring()

    def _note(self, cluster: Cluster, member: Allocation) -> None:
        if not member.moved and is_enqueued(cluster, [member]):
            self._waiting.add(cluster, member)

    def observe(self, cluster: Cluster, changes: Sequence[Change], now_ms: int) -> None:
        if not (self._waiting or cluster.nominations):
            return
        for old, new in changes:
            if type(old) is Allocation and old.state is State.WAITING:
                self._waiting.discard(old)
            if type(new) is Allocation and new.state is State.WAITING:
                self._note(cluster, new)
            elif type(new) is Allocation and new.state is State.ENDED:
                self._freed.add(new.node)
            elif type(new) is Node:
                self._freed.add(new.name)
            elif type(old) is Claim:
                self._freed.add(old.node)
            elif type(old) is Hold:
                self._freed.update(old.nodes)
            elif type(old) is Window:
                self._freed.update(cluster.nodes)
        if not self._waiting:
            self._freed.clear()
        elif self._freed:
            self.alarms.by(None, max(self._not_before_ms, now_ms))

    def write(self) -> Write:
        return Write(self)

    def plan(self, fork: Draft) -> Steps[None]:
        self.alarms.set(None, None)
        self.proposal = Proposal(self._search_units)
        self._planned: dict[str, list[Decision]] = {}
        freed, self._freed = self._freed, set()
        # Room that is promised to a group looks taken, but is free to that group itself.
        waiting_on = fork.cluster.waiting_on
        here = {e.nomination for node in freed for e in waiting_on.get(node, EMPTY).values()}
        tried, in_vain = set(), 0
        for nomination in chain(self._waiting.helped_by(fork, freed), sorted(here, key=age)):
            if nomination is not None and nomination not in tried:
                tried.add(nomination)
                spent = self.proposal.budget.spent
                if decisions := (yield from relocate(fork, self._rules, nomination, self.proposal)):
                    self._planned[nomination] = decisions
                else:
                    in_vain += self.proposal.budget.spent - spent
            yield
        start_ms = max(self._not_before_ms, fork.now_ms - _CREDIT_MS)
        self._not_before_ms = start_ms + in_vain * _PAUSE_MS_PER_UNIT

    def replay(self, draft: Draft, base: Cluster) -> Steps[None]:
        """A group that has changed, or whose new room has gone, keeps its nomination."""
        for nomination, decisions in self._planned.items():
            members = members_of_nomination(draft.cluster, nomination)
            if members != members_of_nomination(base, nomination):
                continue
            trial = draft.trial()
            applier = ProposalApplier(trial, self._rules, base, insists=True)
            yield from withdraw(trial, [each for each in members if not each.moved])
            for decision in decisions:
                if (yield from applier.apply(decision)) is None:
                    self._freed.update(draft.cluster.nodes)
                    self.alarms.by(None, max(self._not_before_ms, draft.now_ms))
                    break
            else:
                draft.adopt(trial)
