"""Why no room could be made."""

import heapq
from typing import NamedTuple

from msgspec.structs import replace

from schedsvc.model.rejection import Rejection, Remedy, Unit
from schedsvc.placement.entitlement import OWN_WORK
from schedsvc.placement.quota import over_quota
from schedsvc.planning.preemption.rights import Rights
from schedsvc.planning.shares import Division

_HOLDERS_NAMED = 3


def _finding(code: str, phrase: str) -> Rejection:
    return Rejection("preemption", code, phrase, remedy=Remedy.TIME)


NO_VICTIMS = _finding("no_victims", "no work may be evicted for it")
NOT_ENOUGH = _finding("not_enough_victims", "evicting all that may be evicted would not make room")
TOO_YOUNG = _finding("victims_protected", "the work in its way may not be evicted yet")
BUDGET_SPENT = _finding("search_budget_spent", "the search for victims ran out of steps")
DELAYED = _finding("preemption_delayed", "it waits for room before it evicts")
VICTIMS_OVERDUE = _finding(
    "victims_overdue", "its last victims have not left, so it evicts no more"
)
STALE = _finding("victims_changed", "the victims that were found may no longer be taken")
OVER_FAIR_SHARE = "over_fair_share"


class NoRoom(NamedTuple):
    """Why the work must go on waiting."""

    finding: Rejection
    retry_ms: int | None = None
    """A time at which the answer may change although the state has not."""


class Notes:
    """What a search has come across that could explain its failure."""

    def __init__(self) -> None:
        self.was_cut_short = False
        self.was_denied = False
        """Some set of victims was not allowed."""
        self.met_a_quota = False
        """Some set would have been allowed if it could cross a quota."""
        self.is_entitled = False
        """The work may be within its quota, against some queue that has work."""
        self.refusal: Rejection | None = None
        """By a disruption budget."""
        self.protected_until_ms: int | None = None
        """When the first of the victims that were passed over may be taken."""
        self.side_over_share: str | None = None
        """A side of the work's own that may not reclaim, as it would pass its share."""

    def protected(self, until_ms: int) -> None:
        self.protected_until_ms = min(self.protected_until_ms or until_ms, until_ms)


def explain(rights: Rights, notes: Notes, had_candidates: bool) -> NoRoom:
    if notes.was_cut_short:
        return NoRoom(BUDGET_SPENT, notes.protected_until_ms)
    if notes.refusal:
        return NoRoom(notes.refusal, notes.protected_until_ms)
    if notes.protected_until_ms is not None:
        finding = TOO_YOUNG
    else:
        finding = _over_share(rights, notes) or (NOT_ENOUGH if had_candidates else NO_VICTIMS)
    return NoRoom(finding.because(_holders(rights)), notes.protected_until_ms)


def _unit(division: Division) -> Unit:
    is_devices = division.pool is not None and division.pool.is_devices
    return Unit.DEVICES if is_devices else Unit.of_resource(division.name)


def _over_share(rights: Rights, notes: Notes) -> Rejection | None:
    side = notes.side_over_share
    if side is None or not (passed := rights.share_passed(side, rights.charge, {})):
        return None
    if at_limit := over_quota(rights.cluster, rights.work.terms, rights.least_charge):
        return at_limit
    name, needed, left = passed
    phrase = f"queue {side.removesuffix(OWN_WORK)} would pass its fair share of {name}"
    unit = next(_unit(each) for each in rights.contest.divisions if each.name == name)
    return replace(_finding(OVER_FAIR_SHARE, phrase), subject=name, unit=unit).short(needed, left)


def _holders(rights: Rights) -> str:
    """Who holds the most of what the work lacks, where it could run."""
    cluster, divisions = rights.cluster, rights.contest.divisions
    if not divisions:
        return ""
    division = max(divisions, key=lambda each: (each.is_scarce, _unit(each) is Unit.DEVICES))

    def describe() -> str:
        accounts = (each for each in division.share if each.endswith(OWN_WORK))
        holdings = [(-division.used(cluster, account), account) for account in accounts]
        holdings = [each for each in holdings if each[0]]
        show = _unit(division).format
        parts = [
            f"{account.removesuffix(OWN_WORK)} has {show(-used)} of a share of "
            f"{show(division.share[account])}"
            for used, account in heapq.nsmallest(_HOLDERS_NAMED, holdings)
        ]
        if (more := len(holdings) - len(parts)) > 0:
            parts.append(f"{more} more queues have the rest")
        return f"of the {division.name} that it can use, {', '.join(parts)}" if parts else ""

    return rights.shares.once(cluster, ("holders", division), describe)
