"""Searches for victims on behalf of jobs, whose own steps are taken in the writer."""

from typing import NamedTuple

from schedsvc.core.controller import Controller
from schedsvc.core.options import EngineOptions
from schedsvc.core.plan_applier import ProposalApplier
from schedsvc.core.write import Planner, Write
from schedsvc.model.base import Steps
from schedsvc.model.deadlines import Alarms
from schedsvc.placement import lifecycle
from schedsvc.placement.rules import Rules
from schedsvc.planning.jobs.steps import Replacement
from schedsvc.planning.proposal import Decision, Proposal
from schedsvc.planning.schedule import schedule
from schedsvc.state.cluster import Cluster
from schedsvc.state.draft import Draft


class _Answer(NamedTuple):
    """How a search for a replacement's room ended, and on which state."""

    replacement: Replacement
    base: Cluster
    decision: Decision


class ReplacementSearches(Controller, Planner[None]):
    """A job whose next step must preempt asks here, and is woken when the answer is in. The
    search commits nothing: the step does, with its predecessor's stop, through the applier."""

    def __init__(self, rules: Rules, options: EngineOptions) -> None:
        self._rules, self._search_units = rules, options.search_units
        self._asked: dict[str, tuple[Replacement, Alarms]] = {}
        self._answers: dict[str, _Answer] = {}

    def reset(self, cluster: Cluster, now_ms: int) -> None:
        for job in self._asked:
            self.alarms.ring(job)

    def preempt(
        self, job: str, asker: Alarms, draft: Draft, replacement: Replacement
    ) -> Steps[bool | None]:
        """A `Preemptor` for one job. The asker's alarm for that job rings when it may go on."""
        answer = self._answers.pop(job, None)
        if answer and answer.replacement == replacement:
            applier = ProposalApplier(draft, self._rules, answer.base, insists=True)
            decision = yield from applier.apply(answer.decision)
            return bool(decision and decision.placed)
        if job not in self._asked:
            self._asked[job] = replacement, asker
            self.alarms.ring(job)
        return None

    def discard_answer(self, job: str) -> None:
        self._answers.pop(job, None)

    def write(self) -> Write:
        return Write(self)

    def plan(self, fork: Draft) -> Steps[None]:
        self.proposal = Proposal(self._search_units)
        job, trial = next(self.alarms.take()), fork.trial()
        replacement, asker = self._asked[job]
        spec, manager, predecessor_id = replacement
        decision = Decision(spec.name, ())
        try:
            if predecessor := trial.cluster.allocations.get(predecessor_id):
                lifecycle.stop(trial, predecessor)
            yield from schedule(trial, self._rules, [spec], manager, True, self.proposal)
            [decision] = self.proposal.decisions
        except Exception as error:
            self.report_fault(f"the search for {spec.name}", error)
        del self._asked[job]
        self._answers[job] = _Answer(replacement, fork.cluster, decision)
        asker.ring(job)

    def replay(self, draft: Draft, base: Cluster) -> Steps[None]:
        yield from ()
