"""The work that could be taken for some waiting work, and in which order of preference."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from schedsvc.model.base import Steps
from schedsvc.model.device import WHOLE
from schedsvc.placement.quota import bounds_of
from schedsvc.planning import capacity_bounds
from schedsvc.planning.capacity_bounds import WHOLE_DEVICES
from schedsvc.planning.gangs import Kind
from schedsvc.planning.preemption.eligibility import Ground
from schedsvc.planning.preemption.findings import Notes
from schedsvc.planning.preemption.harm import CAPACITY_NAMES, Grade, harm_of
from schedsvc.planning.preemption.lenders import movable_queues, rank_queues
from schedsvc.planning.preemption.rights import Rights, token_charge
from schedsvc.planning.preemption.victims import Victim, VictimSet
from schedsvc.planning.residents import (
    ALL_DEVICES,
    NEVER_STARTED,
    Resident,
    Residents,
    Tier,
    residents_of,
)
from schedsvc.state.load import Horizon
from schedsvc.state.table import Floats, Ints, Mask

_NO_GRADE = 2**30
_GANGS_PER_STEP = 32
_NONE = np.zeros(0, np.int64)


class Columns(NamedTuple):
    """Candidates as arrays. They may flatter a candidate, but never wrong it."""

    positions: Ints
    """Into the residents."""
    standing: Ints
    """If it is evicted."""
    seniority: Ints
    is_movable: Mask
    in_gang: Mask
    gang: Ints
    """A number shared by those that can only go together, or 0."""

    def under(self, ceiling: Grade) -> "Columns":
        """Those that a search may take. One that may be moved is graded as moved."""
        senior_enough = self.seniority <= ceiling.seniority
        moved = self.is_movable if ceiling.standing else self.is_movable & senior_enough
        chosen = np.flatnonzero(moved | ((self.standing <= ceiling.standing) & senior_enough))
        under = Columns(*(column[chosen] for column in self))  # type: ignore[arg-type]
        return under._replace(standing=under.standing * ~under.is_movable)


class Candidates:
    """Make it with `candidates_for`. A *ceiling* is the highest grade that a search may take."""

    def __init__(self, rights: Rights, residents: Residents) -> None:
        self.rights, self.residents, self.notes = rights, residents, Notes()
        self.columns = Columns(_NONE, _NONE, _NONE, _NONE > 0, _NONE > 0, _NONE)
        self.lenders = 0
        """How many other queues it could take from."""
        self.credit_standing: int | None = None
        """From this standing up, the work may count on victims of its own to be within bounds."""
        self._standings: dict[str, int] = {}
        """By queue."""
        self._places: dict[tuple[str, int], int] = {}
        """By queue and priority: the place of that priority among the queue's candidates."""
        self._movable: set[Tier] = set()
        self._free_by_name: dict[str, Floats] = {}
        self._by_tier: Ints | None = None
        self._victims: dict[tuple[str, bool], Victim | None] = {}

    def standings(self) -> list[int]:
        """Those at which there is work to evict, lowest first."""
        standings = self.columns.standing
        present: list[int] = np.flatnonzero(np.bincount(standings[standings != _NO_GRADE])).tolist()
        return sorted({*present, self.credit_standing or present[0]}) if present else []

    def seniorities(self, standing: int) -> list[int]:
        columns = self.columns
        graded = columns.standing <= standing if standing else columns.is_movable
        present: list[int] = np.flatnonzero(np.bincount(columns.seniority[graded])).tolist()
        # A gang's minimum follows its extras.
        return sorted({*present, *(each | 1 for each in present)})

    def victims(self, resident: Resident, ceiling: Grade, after: VictimSet) -> Iterator[Victim]:
        """The ways in which it could be taken: moved, evicted, both or neither."""
        may_move = resident.tier in self._movable and all(
            resident.charge.get(name, 0) <= most for name, most in self._most_free.items()
        )
        for is_moved in (True, False) if may_move else (False,):
            if victim := self.victim(resident, is_moved, ceiling, after):
                yield victim

    def victim(
        self, resident: Resident, is_moved: bool, ceiling: Grade, after: VictimSet
    ) -> Victim | None:
        allocation = resident.allocation
        if (allocation.workload, allocation.manager) in after.by_gang:
            victim = self._graded(resident, is_moved, after)
        elif (key := (allocation.id, is_moved)) in self._victims:
            victim = self._victims[key]
        else:
            victim = self._victims[key] = self._graded(resident, is_moved, after)
            if victim and len(victim.members) > 1 and victim.of_minimum:
                self._victims.update(((e.allocation.id, is_moved), victim) for e in victim.members)
        if victim is None or victim.grade.standing > ceiling.standing:
            return None
        is_exempt = is_moved and ceiling.standing
        return victim if is_exempt or victim.grade.seniority <= ceiling.seniority else None

    def _graded(self, resident: Resident, is_moved: bool, after: VictimSet) -> Victim | None:
        rights = self.rights
        if not (is_moved or resident.tier.queue in self._standings):
            return None
        victim = rights.eligibility.victim(resident, is_moved, after)
        if victim is None:
            return None
        standing = place = until_ms = 0
        for each in victim.members:
            queue = each.tier.queue
            standing = 0 if is_moved else max(standing, self._standings.get(queue, _NO_GRADE))
            place = max(place, self._places.get((queue, each.tier.priority), 0))
            until_ms = max(until_ms, rights.eligibility.protected_until_ms(each))
            if rights.work.name in each.allocation.displaced and rights.only_borrows_from(
                each.tier
            ):
                return None
            if each.allocation.turn_until_ms > until_ms and rights.only_borrows_from(each.tier):
                until_ms = each.allocation.turn_until_ms
        if until_ms > rights.now_ms:
            self.notes.protected(until_ms)
            return None
        grade = Grade(standing, 2 * place + victim.of_minimum)
        harm = sum([harm_of(each, grade.rank, rights.now_ms) for each in victim.members])
        return Victim(victim.members, victim.of_minimum, is_moved, grade, harm)

    @property
    def last_lender(self) -> int:
        """The highest standing that comes before the work's own queue."""
        own = self._standings.get(self.rights.work.terms.queue, _NO_GRADE)
        return min(own - 1, max(self._standings.values()))

    @property
    def may_move(self) -> bool:
        return bool(self._movable)

    def grading(self) -> Hashable:
        """Equal for searches that give each tier the same grade."""
        return frozenset(self._standings.items()), frozenset(self._places.items())

    def grade(self, rows: Mask) -> Steps[None]:
        """Grades the tiers. `rows` are the nodes on which victims could be of use."""
        residents = self.residents
        self._standings, self.credit_standing = yield from rank_queues(
            self.rights, residents, self.notes
        )
        open_queues, rights = self._standings, self.rights
        self.lenders = len(open_queues.keys() - {rights.work.terms.queue})
        movable = movable_queues(rights.cluster, residents, rights.shares)
        if not (open_queues or movable):
            return
        codes = residents.tier_codes if rows.all() else residents.tier_codes[rows[residents.rows]]
        present = np.bincount(codes, minlength=len(residents.tiers)) > 0
        table = self._by_tier = np.zeros((6, len(present)), np.int64)
        for queue in {*open_queues, *movable}:
            for code, *values in self._grade_tiers(queue, present, queue in movable):
                table[:, code] = values
            yield

    def gather(self, rows: Mask) -> Steps[bool]:
        """Fills the columns with the candidates on these nodes, and says whether there are any."""
        residents, table = self.residents, self._by_tier
        if table is None:
            return False
        index = np.flatnonzero(rows[residents.rows])
        index = index[(table[0] | table[3]).astype(bool)[residents.tier_codes[index]]]
        yield from self._fill_columns(index, table.take(residents.tier_codes[index], axis=1))
        return len(self.columns.positions) > 0

    def _grade_tiers(self, queue: str, present: Mask, movable: bool) -> Iterator[tuple[int, ...]]:
        """Each tier's code, its standing or 0, and what `_fill_columns` unpacks after that."""
        rights, tiers = self.rights, self.residents.tiers
        standing, found = self._standings.get(queue, 0), []
        for code in self.residents.tiers_by_queue.get(queue, ()):
            ground = rights.eligibility.ground(tiers[code]) if standing else None
            may_move = movable and rights.eligibility.may_move(tiers[code])
            if present[code] and (ground or may_move):
                found.append((code, rights.eligibility.priority_of(tiers[code]), ground, may_move))
        places = {each: at for at, each in enumerate(sorted({entry[1] for entry in found}))}
        for code, priority, ground, may_move in found:
            tier = tiers[code]
            self._places[queue, tier.priority] = place = places[priority]
            if may_move:
                self._movable.add(tier)
            extras_only, by_itself = ground is Ground.EXTRA, ground and self._could_go_alone(tier)
            grade = (standing if ground else 0), 2 * place
            yield (
                code,
                *grade,
                extras_only,
                may_move,
                bool(by_itself),
                rights.eligibility.min_runtime_ms(queue),
            )

    def _could_go_alone(self, tier: Tier) -> bool:
        """Work within its quota can be a victim only as part of a gang that is not."""
        if self.rights.eligibility.ground(tier) not in (Ground.BORROWED, Ground.OUTRANKED):
            return True
        own_side, side = self.rights.sides(tier.queue)
        return self.rights.guarantee(side, own_side).leaves_borrowed(token_charge(tier.names))

    def _fill_columns(self, index: Ints, by_tier: Ints) -> Steps[None]:
        residents, rights = self.residents, self.rights
        standing, seniority, extras_only, may_move, by_itself, min_runtime_ms = by_tier
        gangs = residents.gang_codes[index]
        in_gang = residents.in_gang[index]
        is_elastic = yield from self._elastic(gangs, in_gang)
        has_ground = is_elastic | (extras_only == 0)
        if suspendable := rights.work.suspendable:
            ids = (residents.at(at).allocation.id for at in index.tolist())
            has_ground |= np.fromiter((each in suspendable for each in ids), np.bool_, len(index))
        evictable = (standing > 0) & (in_gang | (by_itself > 0)) & has_ground
        is_movable = (
            (may_move > 0) & self._fits_free_room(index) if may_move.any() else may_move > 0
        )
        kept = (evictable | is_movable) & (residents.revisions[index] != rights.cluster.revision)
        start_ms = residents.start_ms[index]
        until_ms = np.maximum(
            residents.protected_until_ms[index],
            (start_ms + min_runtime_ms) * ((min_runtime_ms > 0) & (start_ms != NEVER_STARTED)),
        )
        if (protected := kept & (until_ms > rights.now_ms)).any():
            self.notes.protected(int(until_ms[protected].min()))
        kept &= ~protected
        if self.credit_standing and self._needs_credit_on_its_node():
            rows, on_credit = residents.rows[index], standing > self.credit_standing
            kept &= ~on_credit | is_movable | np.isin(rows, rows[kept & ~on_credit])
        chosen = np.flatnonzero(kept)
        self.columns = Columns(
            index[chosen],
            np.where(evictable, standing, _NO_GRADE)[chosen],
            (seniority + ~is_elastic)[chosen],
            is_movable[chosen],
            in_gang[chosen],
            (gangs * (in_gang & ~is_elastic))[chosen],
        )

    def _needs_credit_on_its_node(self) -> bool:
        """One task needs the room of no victim elsewhere, unless a limit binds it."""
        work = self.rights.work
        return work.needed == 1 and not bounds_of(self.rights.cluster, work.terms)

    def _elastic(self, gangs: Ints, in_gang: Mask) -> Steps[Mask]:
        """Whose gang has extras."""
        rights, elastic = self.rights, np.zeros(len(self.residents.gangs), np.bool_)
        for count, code in enumerate(np.flatnonzero(np.bincount(gangs[in_gang])).tolist(), 1):
            elastic[code] = rights.eligibility.has_extras(*self.residents.gangs[code])
            if not count % _GANGS_PER_STEP:
                yield
        return elastic[gangs]

    def _fits_free_room(self, index: Ints) -> Mask:
        """Work that is larger than the free room of every node cannot be moved."""
        fits = np.ones(len(index), np.bool_)
        for name, most in self._most_free.items():
            fits &= self.residents.amounts(name, index) <= most
        return fits

    @cached_property
    def _most_free(self) -> dict[str, float]:
        return {name: self._free(name).max(initial=0) for name in CAPACITY_NAMES}

    def has_room_in_total(self, kinds: Sequence[Kind], freed: Mapping[str, int]) -> bool:
        """Whether the fleet would have enough free, were it all in one place."""
        for name, amount in capacity_bounds.smallest(kind[0].task.shape for kind in kinds):
            key, each = (ALL_DEVICES, amount * WHOLE) if name == WHOLE_DEVICES else (name, amount)
            if self._free(key).sum() + freed.get(key, 0) < each * self.rights.work.needed:
                return False
        return True

    def _free(self, name: str) -> Floats:
        """By row. Devices are in thousandths, wherever on the node they are free."""
        if name not in self._free_by_name:
            self._free_by_name[name] = self._count_free(name)
        return self._free_by_name[name]

    def _count_free(self, name: str) -> Floats:
        residents, table = self.residents, self.rights.cluster.table()
        if name != ALL_DEVICES:
            return capacity_bounds.free(table, name, Horizon.LATER).astype(np.float64)
        present = capacity_bounds.free(table, WHOLE_DEVICES, Horizon.EMPTY)
        used = np.bincount(residents.rows, residents.amounts(name, slice(None)), len(table))
        room: Floats = np.maximum(present * float(WHOLE) - used, 0)
        return room


def candidates_for(rights: Rights, rows: Mask) -> Steps[Candidates]:
    candidates = Candidates(rights, (yield from residents_of(rights.cluster)))
    yield from candidates.grade(rows)
    return candidates
