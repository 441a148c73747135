"""What a queue is charged."""

from collections.abc import Mapping

import msgspec
from immutables import Map

from schedsvc.state.load import Footprint
from schedsvc.state.maps import EMPTY, added

_NOTHING: Mapping[str, int] = {}


class QueueUse(msgspec.Struct, frozen=True, gc=False):
    """Amounts by base name: a resource, a driver, or a driver and a model. `amount_of` in
    `model/quota_key.py` reads a queue's key from them. Nothing that is unused has an entry."""

    used: Mapping[str, int]
    non_preemptible: Mapping[str, int]
    by_user: "Map[str, Mapping[str, int]]"
    """Work that names no user is not in it."""

    @staticmethod
    def of(footprint: Footprint) -> "QueueUse":
        used = added(_NOTHING, footprint.quota_amounts, 1)
        return QueueUse(
            used,
            used if footprint.non_preemptible else _NOTHING,
            Map({footprint.user: used}) if footprint.user and used else EMPTY,
        )

    def plus(self, other: "QueueUse", sign: int) -> "QueueUse":
        non_preemptible, by_user = self.non_preemptible, self.by_user
        if other.non_preemptible:
            non_preemptible = added(non_preemptible, other.non_preemptible.items(), sign)
        for user, amounts in other.by_user.items() if other.by_user else ():
            total = added(by_user.get(user, _NOTHING), amounts.items(), sign)
            by_user = by_user.set(user, total) if total else by_user.delete(user)
        return QueueUse(added(self.used, other.used.items(), sign), non_preemptible, by_user)


NO_USE = QueueUse(_NOTHING, _NOTHING, EMPTY)
