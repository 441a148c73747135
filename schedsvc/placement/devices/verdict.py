"""Whether a demand fits a node and, if not, which obstacle to name."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial

from schedsvc.model.cards import DeviceLists, partitions_of
from schedsvc.model.device import DeviceKey
from schedsvc.model.rejection import Rejection
from schedsvc.placement.devices.asks import Ask, Offer, offer_of
from schedsvc.placement.devices.choice import DeviceOrder
from schedsvc.placement.devices.demand import Demand
from schedsvc.placement.devices.kinds import device_kinds, needed_for
from schedsvc.placement.devices.named import Named
from schedsvc.placement.devices.reasons import BUDGET_SPENT, CLAIM_TOO_LARGE, NAMED_MISMATCH
from schedsvc.placement.devices.search import BudgetSpentError, DeviceSearch, Pick, Shortfall
from schedsvc.state.device_room import Uses, closed_drivers, inventory

_MAX_REMEMBERED = 4096
_verdicts: dict[Hashable, Rejection | None] = {}


class DeviceFit:
    """One demand on one node. `fixed` is the part of `uses` that the task itself keeps there."""

    def __init__(
        self, demand: Demand, lists: DeviceLists, uses: Uses, fixed: Uses, any_health: bool
    ) -> None:
        self._demand, self._lists, self._uses, self._fixed = demand, lists, uses, fixed
        self._any_health = any_health
        self._closed = frozenset[str]() if any_health else closed_drivers(lists, uses)

    def rejection(self) -> Rejection | None:
        """Nodes that differ only in their devices' ids are searched once."""
        demand, lists = self._demand, self._lists
        offers = [offer_of(option.ask, lists) for option in demand.options]
        kinds = device_kinds(demand, lists)
        key = (
            (demand, self._closed, self._any_health),
            tuple((each.of_driver, each.matching, each.error, each.tainted) for each in offers),
            self._cards(kinds),
            tuple((kind, self._uses.get(key), self._fixed.get(key)) for key, kind in kinds.items()),
        )
        if key not in _verdicts:
            if len(_verdicts) >= _MAX_REMEMBERED:
                _verdicts.clear()
            result = self._solve(None, None)
            _verdicts[key] = result if isinstance(result, Rejection) else None
        return _verdicts[key]

    def _cards(self, keys: Iterable[DeviceKey]) -> Hashable:
        """How the cards are cut, and where on them these devices are."""
        if not (partitions := partitions_of(self._lists)):
            return None
        geometries = tuple(card.geometry for card in partitions.cards)
        used = partitions.used(self._uses), partitions.used(self._fixed)
        return geometries, used, tuple(map(partitions.places.get, keys))

    def picks(self, named: Named | None, order: DeviceOrder) -> tuple[Pick, ...] | Rejection:
        if named:
            return self._solve(named, None)
        if rejection := self.rejection():
            return rejection
        # The preferred order may run out of steps where the plain one did not.
        best = self._solve(None, order)
        return self._solve(None, None) if isinstance(best, Rejection) else best

    def every_way(self, order: DeviceOrder, rivals: Sequence[Demand]) -> Iterator[tuple[Pick, ...]]:
        """The choices that could make a difference to the rivals, or to a queue's charge."""
        kinds = [device_kinds(rival, self._lists) for rival in rivals]
        told_apart = {
            key: (device.model, *(each.get(key) for each in kinds))
            for key, device in inventory(self._lists).items()
        }
        search = DeviceSearch(
            self._demand, self._lists, self._uses, closed=self._closed, order=order
        )
        return search.every_way(told_apart)

    def _solve(
        self, named: Named | None, order: DeviceOrder | None
    ) -> tuple[Pick, ...] | Rejection:
        if rejection := self._too_large():
            return rejection
        search = partial(DeviceSearch, self._demand, self._lists, named=named)
        try:
            result = search(
                self._uses, closed=self._closed, any_health=self._any_health, order=order
            ).run()
        except BudgetSpentError:
            return BUDGET_SPENT
        return self._explain(result, named) if isinstance(result, Shortfall) else result

    def _too_large(self) -> Rejection | None:
        totals: Counter[int] = Counter()
        for options in self._demand.requests:
            if most := options[0].max_devices:
                totals[options[0].claim] += min(needed_for(each, self._lists) for each in options)
                if (total := totals[options[0].claim]) > most:
                    return CLAIM_TOO_LARGE.because(f"{total}, and the limit is {most}")
        return None

    def _explain(self, found: Shortfall, named: Named | None) -> Rejection:
        """Takes away one obstacle at a time, to see which of them matter."""

        def shortfall(uses: Uses, any_health: bool) -> Shortfall | None:
            search = DeviceSearch(
                self._demand, self._lists, uses, any_health=any_health, named=named
            )
            try:
                result = search.run()
            except BudgetSpentError:
                return None if uses is self._fixed else found
            return result if isinstance(result, Shortfall) else None

        if never := shortfall(self._fixed, any_health=True):
            ask = never.option.ask
            reason = never_fits(ask, offer_of(ask, self._lists), never.needed)
            constrained = (
                never.option.bindings or never.option.distinct or ask.request.same_numa_node
            )
            if constrained and never.available >= never.needed:
                reason = ask.reasons.mismatch
            return _with_amounts(NAMED_MISMATCH if named else reason, never)
        if sick := shortfall(self._fixed, any_health=False):
            return _with_amounts(sick.option.ask.reasons.too_few_healthy, sick)
        reasons = found.option.ask.reasons
        if self._closed and not shortfall(self._uses, any_health=False):
            return _with_amounts(reasons.closed, found)
        if not shortfall(self._uses, any_health=True):
            return _with_amounts(reasons.idle_unhealthy, found)
        reason = reasons.in_use.because("a named device is taken") if named else reasons.in_use
        return _with_amounts(reason, found)


def never_fits(ask: Ask, offer: Offer, needed: int) -> Rejection:
    """Why an ask is not met even with every device idle and healthy."""
    if offer.error:
        return ask.reasons.selector_failed.because(offer.error)
    if len(offer.candidates) < needed <= len(offer.candidates) + offer.tainted:
        return ask.reasons.tainted
    if offer.matching < needed <= offer.of_driver:
        return ask.reasons.mismatch
    return ask.reasons.too_few


def _with_amounts(reason: Rejection, shortfall: Shortfall) -> Rejection:
    if shortfall.available < shortfall.needed:
        return reason.short(shortfall.needed, shortfall.available)
    if reason is NAMED_MISMATCH:
        return reason.because("it does not need them all, or they break a constraint")
    label = shortfall.option.ask.label
    detail = f"request {label} cannot be met together with the other requests and constraints"
    return reason if reason.detail else reason.because(detail)
