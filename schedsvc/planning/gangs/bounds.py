"""A queue's bounds, held against a whole gang and not against the member that met them."""

from collections import Counter
from collections.abc import Sequence

from schedsvc.model.base import Steps
from schedsvc.model.rejection import Rejection
from schedsvc.placement.quota import bounds_of, first_passed, quota_charge
from schedsvc.planning.gangs.kinds import Kind, Part
from schedsvc.planning.placer import Placer
from schedsvc.state.draft import Draft
from schedsvc.state.load import Horizon


def passed_bound(draft: Draft, placer: Placer, parts: Sequence[Part]) -> Steps[Rejection | None]:
    """A bound that these parts would pass even with their cheapest members."""
    terms = {kind[0].terms for part in parts for kind in part.kinds}
    bounds = bounds_of(draft.cluster, terms.pop()) if len(terms) == 1 else ()
    if not bounds:
        return None
    claims: set[str] = set()
    priced = []
    for part in parts:
        prices = []
        for kind in part.kinds:
            prices += _prices(draft, part.placer(placer), kind, claims)
            yield
        priced.append((part.needed, prices))
    for bound in bounds:
        total: Counter[str] = Counter()
        for needed, prices in priced:
            left = needed
            for charge, count in sorted(prices, key=lambda price: bound.needed(price[0])):
                total.update({name: amount * min(count, left) for name, amount in charge.items()})
                left = max(left - count, 0)
        if rejection := first_passed(draft.cluster, [bound], total):
            return rejection
    return None


def _prices(
    draft: Draft, placer: Placer, kind: Kind, claims: set[str]
) -> list[tuple[dict[str, int], int]]:
    """What members would be charged on the node that suits them best, each with how many.

    A claim is paid for once: `claims` are those that another kind has counted.
    """
    cluster, shape = draft.cluster, kind[0].task.shape
    compiled = placer.rules.compiled(shape, Horizon.EMPTY)
    node = compiled.best(cluster, placer.checks(draft, kind[0])) or compiled.best(cluster)
    fit = compiled.fit(cluster, node) if node else ()
    grants = () if isinstance(fit, Rejection) else fit
    paid = {name for name, key in zip(shape.claims, shape.claim_keys, strict=True) if key in claims}
    claims.update(shape.claim_keys)
    first = quota_charge(cluster, shape, [each for each in grants if each.claim not in paid])
    others = quota_charge(cluster, shape, [each for each in grants if not each.claim])
    return [(first, 1), (others, len(kind) - 1)]
