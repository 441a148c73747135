"""All the dialects."""

from typing import TypeVar

from schedsvc_kube.dialects.base import Dialect
from schedsvc_kube.dialects.coscheduling import Coscheduling
from schedsvc_kube.dialects.gpu_wishes import GpuWishes
from schedsvc_kube.dialects.kai import Kai
from schedsvc_kube.dialects.kueue import Kueue
from schedsvc_kube.dialects.native import Native
from schedsvc_kube.dialects.owners.jobset import JobSets
from schedsvc_kube.dialects.owners.leader_worker_set import LeaderWorkerSets
from schedsvc_kube.dialects.owners.pytorch import PyTorchJobs
from schedsvc_kube.dialects.owners.ray import RayClusters
from schedsvc_kube.dialects.upstream import Upstream
from schedsvc_kube.dialects.volcano import Volcano
from schedsvc_kube.dialects.yunikorn import YuniKorn
from schedsvc_kube.objects import Object

K = TypeVar("K", bound=Object)

SCHEDULERS: tuple[Dialect, ...] = (
    Native(),
    Coscheduling(),
    Upstream(),
    Volcano(),
    Kai(),
    YuniKorn(),
    Kueue(),
    GpuWishes(),
)
"""Where two disagree about a gang, a queue or a term, the earlier one wins."""
OWNERS: tuple[Dialect, ...] = (JobSets(), LeaderWorkerSets(), RayClusters(), PyTorchJobs())
"""These make a gang of pods that name none."""
DIALECTS = SCHEDULERS + OWNERS
KINDS = tuple(kind for dialect in DIALECTS for kind in dialect.kinds)
GANG_PREFIXES = {kind.struct: dialect.gang_prefix for dialect in DIALECTS for kind in dialect.kinds}
"""An object of one of these kinds may describe the gang "PREFIX/NAMESPACE/NAME"."""


def structs_of(base: type[K]) -> list[type[K]]:
    """The dialects' kinds that are a `Group`, a `QueueSource` or an `Operated`."""
    return [kind.struct for kind in KINDS if issubclass(kind.struct, base)]
