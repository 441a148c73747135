"""`schedsvc explain`: where each pod, on its own, could run."""

import dataclasses
from collections.abc import Sequence

from schedsvc.v1.scheduler_service_pb2 import FilterResponse, NodeRejection
from schedsvc_client import InvalidArgumentError
from schedsvc_kube.candidates import Candidate
from schedsvc_kube.errors import ManifestError
from schedsvc_kube.staging import Stage

NEAREST_MISSES = 5


@dataclasses.dataclass(frozen=True)
class Verdict:
    feasible: list[str]
    summary: str
    best: str = ""
    misses: Sequence[NodeRejection] = ()
    caveats: Sequence[str] = ()

    @property
    def message(self) -> str:
        return "; ".join([self.summary, *self.caveats])


def explain(stage: Stage) -> dict[str, Verdict]:
    """By "namespace/name"."""
    verdicts = {each.key: _verdict(stage, each) for each in stage.candidates}
    for key, node in stage.already_bound.items():
        verdicts[key] = Verdict([node], f"it is already bound to {node}")
    return verdicts


def _verdict(stage: Stage, candidate: Candidate) -> Verdict:
    caveats = [f"not judged: {each}" for each in candidate.unjudged]
    if candidate.held_back:
        caveats.append(f"it would not be placed yet: {candidate.held_back}")
    if candidate.fits_nowhere:
        return Verdict([], f"no node fits: {candidate.fits_nowhere}", caveats=caveats)
    reply = _filter(stage, candidate)
    count = len(reply.feasible)
    return Verdict(
        sorted(reply.feasible),
        reply.summary.message or f"{count}/{count} nodes fit",
        reply.fits[0].node if reply.fits else "",
        list(reply.rejections),
        caveats,
    )


def _filter(stage: Stage, candidate: Candidate) -> FilterResponse:
    workload, supposed = candidate.workload, stage.supposed.for_pods([candidate])
    try:
        with stage.client.cycle(
            candidate.task, workload=workload, terms=candidate.terms, supposed=supposed
        ) as cycle:
            return cycle.filter(max_fits=1, max_rejections=NEAREST_MISSES)
    except InvalidArgumentError as error:
        if error.field.startswith("supposed."):
            raise stage.supposed.blame(error, [candidate]) from None
        raise ManifestError(f"{candidate.origin}: {error}") from None
