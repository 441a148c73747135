"""Teaches the default node policy which tasks to expect."""

from collections.abc import Sequence

from schedsvc.core.controller import Controller
from schedsvc.model.base import Steps
from schedsvc.model.change import Change
from schedsvc.placement.scorers.waste.learning import learn
from schedsvc.state.draft import Draft


class PackingForecasts(Controller):
    """Counts the tasks that a commit enqueues or places, by whatever call."""

    def react(self, draft: Draft, changes: Sequence[Change]) -> Steps[None]:
        return learn(draft, changes)
