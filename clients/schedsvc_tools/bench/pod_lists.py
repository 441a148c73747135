"""Pod lists with other mixes, drawn from the published ones, to show that a policy generalises."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from schedsvc_tools.replay.trace import WHOLE_GPU, Pod


def _drawn(pods: Sequence[Pod], weigh: Callable[[Pod], int], amount: float) -> list[Pod]:
    """Copies of random pods, which weigh `amount` together."""
    rng, copies = random.Random(0), list[Pod]()
    while amount > 0:
        pod = rng.choice(pods)
        copies.append(replace(pod, name=f"{pod.name}-drawn-{len(copies)}"))
        amount -= weigh(pod)
    return copies


def _reweighted(
    chosen: Callable[[Pod], bool], weigh: Callable[[Pod], int], share: float, pods: Sequence[Pod]
) -> list[Pod]:
    """The chosen kind of pod makes up `share` of the total weight."""
    others = [pod for pod in pods if not chosen(pod)]
    amount = sum(map(weigh, others)) * share / (1 - share)
    return others + _drawn([pod for pod in pods if chosen(pod)], weigh, amount)


_multi_gpu = partial(_reweighted, lambda pod: pod.gpus > 1, lambda pod: pod.demand)
_sharing = partial(_reweighted, lambda pod: 0 < pod.gpu_milli < WHOLE_GPU, lambda pod: pod.demand)
_cpu_only = partial(_reweighted, lambda pod: not pod.gpus, lambda pod: 1)
_constrained = partial(_reweighted, lambda pod: bool(pod.models), lambda pod: min(pod.gpus, 1))

DERIVED: dict[str, tuple[str, Callable[[Sequence[Pod]], list[Pod]]]] = {
    "20% of demand multi-GPU": ("default", partial(_multi_gpu, 0.2)),
    "50% of demand multi-GPU": ("default", partial(_multi_gpu, 0.5)),
    "5% of pods CPU-only": ("default", partial(_cpu_only, 0.05)),
    "25% of pods CPU-only": ("default", partial(_cpu_only, 0.25)),
    "40% of demand shared": ("default", partial(_sharing, 0.4)),
    "80% of demand shared": ("default", partial(_sharing, 0.8)),
    "10% of GPU pods name models": ("gpuspec33", partial(_constrained, 0.1)),
    "25% of GPU pods name models": ("gpuspec33", partial(_constrained, 0.25)),
}
"""Each list's title, the published list that it is drawn from, and how."""
