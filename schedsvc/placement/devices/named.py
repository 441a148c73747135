"""The devices that a caller names, and which requests they may go to."""

from collections.abc import Iterable, Sequence

from schedsvc.model.cards import DeviceLists
from schedsvc.model.device import DeviceGrant, DeviceKey
from schedsvc.placement.devices.asks import offer_of
from schedsvc.placement.devices.demand import OWN, Demand, Option


class Named:
    """A naming is a claim and a request, of which either or both may be empty."""

    def __init__(
        self,
        named: Iterable[DeviceGrant],
        demand: Demand,
        claim_names: Sequence[str],
        held: Sequence[DeviceGrant],
    ) -> None:
        """`claim_names` are the demand's claims, and `held` the grants of allocated ones."""
        self._claim_names = claim_names
        own = [option for option in demand.options if option.claim == OWN]
        self._own_requests = {name for each in own for name in (each.request_name, each.ask.label)}
        self.labels: dict[DeviceKey, frozenset[tuple[str, str]]] = {}
        for grant in named:
            known = self.labels.get(grant.key, frozenset())
            self.labels[grant.key] = known | {(grant.claim, grant.request)}
        self.owed = dict(self.labels)
        """The namings that the allocated claims do not answer."""
        for grant in held:
            if grant.key in self.owed:
                names = (grant.request, grant.request.partition("/")[0])
                self.owed[grant.key] = frozenset(
                    each for each in self.owed[grant.key] if not self._fit(each, grant.claim, names)
                )

    def _fit(self, naming: tuple[str, str], claim: str, request_names: tuple[str, str]) -> bool:
        named_claim, request = naming
        if request and request not in request_names:
            return False
        return named_claim == claim or not (named_claim or request in self._own_requests)

    def answers(self, option: Option, naming: tuple[str, str]) -> bool:
        claim = "" if option.claim == OWN else self._claim_names[option.claim]
        return self._fit(naming, claim, (option.ask.label, option.request_name))

    def allows(self, option: Option, key: DeviceKey) -> bool:
        return any(self.answers(option, naming) for naming in self.labels.get(key, ()))

    def has_taker(self, demand: Demand, key: DeviceKey, lists: DeviceLists) -> bool:
        return any(
            self.allows(option, key) and key in offer_of(option.ask, lists).candidates
            for option in demand.options
        )
