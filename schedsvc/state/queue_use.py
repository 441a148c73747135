"""What a queue is charged."""

from collections.abc import Iterable, Mapping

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

    def charged(self, footprint: Footprint, times: int) -> "QueueUse":
        amounts, kept, by_user = footprint.quota_amounts, self.non_preemptible, self.by_user
        if footprint.non_preemptible:
            kept = added(kept, amounts, times)
        if footprint.user:
            by_user = _with_user(by_user, footprint.user, amounts, times)
        return QueueUse(added(self.used, amounts, times), kept, by_user)

    def plus(self, other: "QueueUse", sign: int) -> "QueueUse":
        kept = added(self.non_preemptible, other.non_preemptible.items(), sign)
        by_user = self.by_user
        for user, amounts in other.by_user.items():
            by_user = _with_user(by_user, user, amounts.items(), sign)
        return QueueUse(added(self.used, other.used.items(), sign), kept, by_user)


def _with_user(
    by_user: "Map[str, Mapping[str, int]]",
    user: str,
    amounts: Iterable[tuple[str, int]],
    times: int,
) -> "Map[str, Mapping[str, int]]":
    if total := added(by_user.get(user, _NOTHING), amounts, times):
        return by_user.set(user, total)
    return by_user.delete(user) if user in by_user else by_user


NO_USE = QueueUse(_NOTHING, _NOTHING, EMPTY)
