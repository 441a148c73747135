"""Gives consecutive ranks neighbouring places, as collective communication wants them."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from schedsvc.model.allocation import Allocation, Assignment
from schedsvc.model.base import Steps
from schedsvc.model.gang import rank_order
from schedsvc.planning.likeness import Likeness
from schedsvc.planning.placer import Placer
from schedsvc.planning.work import Work
from schedsvc.state.cluster import Cluster


def in_rank_order(
    cluster: Cluster, placer: Placer, work: Work, placed: Sequence[Allocation]
) -> Steps[list[Assignment]]:
    """The same places in the same order, dealt out again among members that are alike.

    Ranks fill one node before the next, and one domain before the next, at every level.
    Allocations of other workloads keep their places.
    """
    assignments = [Assignment(e.task, e.node, e.devices, e.workload, e.terms) for e in placed]
    own = [at for at, each in enumerate(placed) if each.workload == work.name]
    if len(own) < 3 or not work.name or any(placed[at].task.key in work.avoided for at in own):
        return assignments
    shapes = (placed[at].task.shape for at in own)
    likeness = yield from Likeness.among(cluster, placer.rules, shapes)
    ranks = {}
    for at in own:
        ranks[at] = rank_order(placed[at].task)
        yield
    kinds: defaultdict[Hashable, list[int]] = defaultdict(list)
    first_seen: dict[tuple[str, ...], int] = {}
    position = {}
    for at in sorted(own, key=ranks.__getitem__):
        task, node = placed[at].task, cluster.nodes[placed[at].node]
        kinds[task.subgroup, likeness.of(task.shape)].append(at)
        path = (*(node.labels.get(key, "") for key in work.levels_of(task.subgroup)), node.name)
        prefixes = (path[: depth + 1] for depth in range(len(path)))
        position[at] = [first_seen.setdefault(prefix, len(first_seen)) for prefix in prefixes]
        yield
    for members in kinds.values():
        for member, at in zip(members, sorted(members, key=position.__getitem__), strict=True):
            spot = placed[at]
            assignments[at] = Assignment(
                placed[member].task, spot.node, spot.devices, spot.workload, spot.terms
            )
    return assignments
