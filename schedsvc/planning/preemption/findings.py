"""Why no room could be made."""

import heapq
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from schedsvc.model.rejection import Rejection, Remedy, Unit
from schedsvc.placement.entitlement import OWN_WORK
from schedsvc.placement.quota import over_quota
from schedsvc.planning.preemption.eligibility import Ground
from schedsvc.planning.preemption.rights import Rights, token_charge
from schedsvc.planning.residents import Residents, Tier, resident_of
from schedsvc.planning.shares import Division
from schedsvc.state.queue_use import NO_USE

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
        self.could_meet_limits = False
        """Enough may be evicted to bring the work within the limits of its queues and user."""
        self.refusal: Rejection | None = None
        """By a disruption budget."""
        self.protected_until_ms: int | None = None
        """When the first of the victims that were passed over may be taken."""
        self.side_over_share: str | None = None
        """A side of the work's own that may not reclaim, as it would pass its share."""

    def protected(self, until_ms: int) -> None:
        self.protected_until_ms = min(self.protected_until_ms or until_ms, until_ms)


def explain(rights: Rights, residents: Residents, notes: Notes, had_candidates: bool) -> NoRoom:
    if notes.was_cut_short:
        return NoRoom(BUDGET_SPENT, notes.protected_until_ms)
    if notes.refusal:
        return NoRoom(notes.refusal, notes.protected_until_ms)
    if notes.protected_until_ms is not None:
        finding = TOO_YOUNG
    elif at_limit := _at_limit(rights, notes):
        return NoRoom(at_limit)
    else:
        finding = _over_share(rights, notes) or (NOT_ENOUGH if had_candidates else NO_VICTIMS)
    return NoRoom(finding.because(_holders(rights, residents)), notes.protected_until_ms)


def _at_limit(rights: Rights, notes: Notes) -> Rejection | None:
    """A limit that no eviction gets it under is the obstacle, whoever has the room."""
    if notes.could_meet_limits:
        return None
    passed = over_quota(rights.cluster, rights.work.terms, rights.least_charge)
    return passed and passed.because("too little of what counts against it may be evicted")


def _unit(division: Division) -> Unit:
    is_devices = division.pool is not None and division.pool.is_devices
    return Unit.DEVICES if is_devices else Unit.of_resource(division.name)


def _over_share(rights: Rights, notes: Notes) -> Rejection | None:
    side = notes.side_over_share
    if side is None or not (passed := rights.share_passed(side, rights.charge, {})):
        return None
    if over_quota(rights.cluster, rights.work.terms, rights.least_charge):
        return None  # It would first evict its own work, and the share counts without that.
    name, needed, left = passed
    division = next(each for each in rights.contest.divisions if each.name == name)
    largest, _, _ = _holdings_once(rights, division)
    if [account for account, _ in largest] == [rights.work.terms.queue + OWN_WORK]:
        return None  # Nobody else has any of it, so no share would help.
    phrase = f"queue {side.removesuffix(OWN_WORK)} would pass its fair share of {name}"
    finding = replace(_finding(OVER_FAIR_SHARE, phrase), subject=name, unit=_unit(division))
    return finding.short(needed, left)


def _holders(rights: Rights, residents: Residents) -> str:
    """Who holds the most of what the work lacks, where it could run, and what protects them."""
    divisions = rights.contest.divisions
    if not divisions:
        return ""
    division = max(divisions, key=lambda each: (each.is_scarce, _unit(each) is Unit.DEVICES))
    largest, others, overdue = _holdings_once(rights, division)
    show, parts = _unit(division).format, []
    for account, used in largest:
        queue = account.removesuffix(OWN_WORK)
        why = _protections(rights, residents, queue, division.name)
        parts.append(f"{queue} has {show(used)} of a share of {show(division.share[account])}{why}")
    if others:
        parts.append(f"{others} more queues have the rest")
    if overdue:
        parts.append(f"overdue tasks still hold {show(overdue)}")
    return f"of the {division.name} that it can use, {', '.join(parts)}" if parts else ""


def _holdings_once(rights: Rights, division: Division) -> tuple[list[tuple[str, int]], int, int]:
    count = partial(_holdings, rights, division)
    return rights.shares.once(rights.cluster, ("holders", division), count)


def _holdings(rights: Rights, division: Division) -> tuple[list[tuple[str, int]], int, int]:
    """The largest accounts with their use, how many others have any, and what is overdue."""
    cluster = rights.cluster
    accounts = (each for each in division.share if each.endswith(OWN_WORK))
    holdings = [(each, used) for each in accounts if (used := division.used(cluster, each))]
    largest = heapq.nsmallest(_HOLDERS_NAMED, holdings, key=lambda each: (-each[1], each[0]))
    overdue = [resident_of(cluster, each) for each in cluster.stopping.values() if each.overdue]
    held = rights.contest.held_by(overdue).get(division.name, 0) if overdue else 0
    return largest, len(holdings) - len(largest), held


def _protections(rights: Rights, residents: Residents, queue: str, name: str) -> str:
    """In brackets, if any of a queue's work that uses this resource or driver has one."""
    tiers = (residents.tiers[code] for code in residents.tiers_by_queue.get(queue, ()))
    using = [tier for tier in tiers if name in tier.names and tier.is_evictable]
    found = {_protection(rights, tier) for tier in using}
    if name in rights.cluster.queue_use.get(queue, NO_USE).non_preemptible:
        found.add("non-preemptible")
    named = " or ".join(sorted(found - {""}))
    return named and f" ({'partly ' if '' in found else ''}{named})"


def _protection(rights: Rights, tier: Tier) -> str:
    """Of preemptible work. Its share is left out, as the figures show that."""
    ground = rights.eligibility.ground(tier)
    if ground is Ground.PRIORITY:
        return ""
    if tier.critical:
        return "critical"
    if tier.never_reclaimed and ground is None:
        return "never reclaimed"
    if tier.queue == rights.work.terms.queue:
        return "no lower priority"
    own_side, side = rights.sides(tier.queue)
    if rights.guarantee(side, own_side).leaves_borrowed(token_charge(tier.names)):
        return ""
    is_own_quota = side == tier.queue
    return "within its quota" if is_own_quota else f"within the quota of {side}"
