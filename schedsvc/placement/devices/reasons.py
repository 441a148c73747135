"""Why devices cannot be given."""

from typing import NamedTuple

from schedsvc.model.memo import memo
from schedsvc.model.rejection import Rejection, Remedy

_PLUGIN = "devices"

BUDGET_SPENT = Rejection(
    _PLUGIN, "search_budget_spent", "the search for devices ran out of steps", remedy=Remedy.TIME
)
CLAIM_TOO_LARGE = Rejection(_PLUGIN, "claim_too_large", "a claim would hold too many devices")
NAMED_NOT_FOUND = Rejection(_PLUGIN, "device_not_found", "no such device")
NAMED_MISMATCH = Rejection(
    _PLUGIN, "named_devices_mismatch", "the named devices are not what the task asks for"
)


class Reasons(NamedTuple):
    """The reasons that name one driver or class."""

    too_few: Rejection
    mismatch: Rejection
    selector_failed: Rejection
    too_few_healthy: Rejection
    closed: Rejection
    idle_unhealthy: Rejection
    in_use: Rejection
    tainted: Rejection


@memo()
def reasons_about(subject: str) -> Reasons:
    def reason(code: str, phrase: str, remedy: Remedy) -> Rejection:
        return Rejection(_PLUGIN, code, phrase.format(subject), subject, remedy)

    return Reasons(
        reason("insufficient_devices", "insufficient {}", Remedy.NONE),
        reason("device_mismatch", "too few matching {}", Remedy.NONE),
        reason("selector_failed", "a selector fails on {}", Remedy.NONE),
        reason("device_unhealthy", "unhealthy {}", Remedy.TIME),
        reason("device_missing", "work on a missing {}", Remedy.EVICTION),
        reason("device_unhealthy", "unhealthy {}", Remedy.EVICTION),
        reason("insufficient_devices", "insufficient {}", Remedy.EVICTION),
        reason("device_tainted", "tainted {}", Remedy.NONE),
    )


def class_not_found(name: str) -> Rejection:
    phrase = f"device class {name} does not exist"
    return Rejection(_PLUGIN, "device_class_not_found", phrase, name, Remedy.TIME)


def about_claim(key: str, code: str, problem: str) -> Rejection:
    return Rejection(_PLUGIN, code, f"claim {key} {problem}", key, Remedy.TIME)
