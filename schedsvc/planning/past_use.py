"""Fair share over time: what a queue has borrowed lowers its weight."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from schedsvc.state.cluster import Cluster

_HALVINGS = 20
"""A weight is halved at most so often."""


def past_amount(cluster: Cluster, queue: str, names: Collection[str]) -> float:
    """What a queue and those below it have used of these base names."""
    record = cluster.past_uses.get(queue)
    return sum(amount for name, amount in record.used if name in names) if record else 0.0


def past_by_user(cluster: Cluster, queue: str) -> Mapping[str, Counter[str]]:
    """The user "" stands for work that names none."""
    if (record := cluster.past_uses.get(queue)) is None:
        return {}
    users = {
        user: Counter({name: round(amount) for name, amount in averages})
        for user, averages in (("", record.used), *record.by_user)
    }
    for user, _ in record.by_user:
        users[""] -= users[user]
    return users


def lowered(weights: Sequence[int], borrowed: Sequence[float], surplus: int) -> list[int]:
    """Siblings' weights, on another scale. Each is halved for every time that its queue has
    borrowed its part of the surplus, so queues that have each had their part keep their ratio."""
    per_weight = max(surplus, sum(borrowed), 1) / max(sum(weights), 1)
    return [
        weight and weight * round(2 ** max(_HALVINGS - amount / (weight * per_weight), 0))
        for weight, amount in zip(weights, borrowed, strict=True)
    ]
