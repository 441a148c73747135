"""`schedsvc simulate`: what it would take to place pods together."""

import dataclasses

from schedsvc.v1.allocation_pb2 import Eviction
from schedsvc.v1.scheduler_service_pb2 import Unplaced
from schedsvc_client import InvalidArgumentError
from schedsvc_kube.candidates import workloads
from schedsvc_kube.loading import blame
from schedsvc_kube.staging import Stage


@dataclasses.dataclass(frozen=True)
class Outcome:
    """All by "namespace/name"."""

    placements: dict[str, str]
    evictions: dict[str, Eviction]
    unplaced: dict[str, str]
    notes: list[str]


def simulate(stage: Stage) -> Outcome:
    notes = [
        f"{each.origin}: not judged: {', '.join(each.unjudged)}"
        for each in stage.candidates
        if each.unjudged
    ]
    unplaced = {
        each.key: cause
        for each in stage.candidates
        if (cause := each.fits_nowhere or each.held_back)
    }
    ready = [each for each in stage.candidates if each.key not in unplaced]
    work = workloads(ready, stage.reader)
    try:
        reply = stage.client.simulate(
            [workload for _, workload in work],
            preempt=True,
            nodes=[node for _, node in stage.extra_nodes],
            supposed=stage.supposed.for_pods(ready),
        )
    except InvalidArgumentError as error:
        if error.field.startswith("supposed."):
            raise stage.supposed.blame(error, ready) from None
        if error.field.startswith("nodes"):
            raise blame(error, stage.extra_nodes) from None
        raise blame(error, work if error.field.startswith("workloads") else ()) from None
    unplaced |= {f"{each.namespace}/{each.name}": _reason(each) for each in reply.unplaced}
    placements = {f"{each.namespace}/{each.name}": each.node for each in reply.placements}
    evictions = {f"{each.namespace}/{each.name}": each for each in reply.evictions}
    return Outcome(
        dict(sorted((stage.already_bound | placements).items())),
        dict(sorted(evictions.items())),
        dict(sorted(unplaced.items())),
        notes,
    )


def _reason(unplaced: Unplaced) -> str:
    found = unplaced.preemption.message
    return unplaced.reason.message + (f"; preemption: {found}" if found else "")
