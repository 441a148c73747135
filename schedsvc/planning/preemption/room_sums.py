"""Tells by arithmetic alone that some of a few victims would not make room for a gang."""

from collections.abc import Sequence

import numpy as np

from schedsvc.model.allocation import Allocation
from schedsvc.planning import capacity_bounds
from schedsvc.planning.capacity_bounds import WHOLE_DEVICES
from schedsvc.planning.preemption.bounds import Prospect
from schedsvc.planning.preemption.rights import charge_of
from schedsvc.planning.preemption.victims import Victim
from schedsvc.planning.preemption.way import SearchContext, allocations_of
from schedsvc.planning.residents import resident_of
from schedsvc.state.load import Horizon

_ROUNDING = 1e-12


class RoomSums:
    """Each victim is credited with the most that it could free. `prospects` are by kind."""

    def __init__(
        self, context: SearchContext, prospects: Sequence[Prospect], victims: Sequence[Victim]
    ) -> None:
        self._context, self._victims = context, victims
        kinds, table = context.request.kinds, context.rights.cluster.table()
        sizes = [dict(capacity_bounds.size_of(kind[0].task.shape)) for kind in kinds]
        names = sorted({name for size in sizes for name in size})
        self._goers = [self._with_its_gang(each) for each in victims]
        touched = sorted({table.rows.get(e.node, -1) for each in self._goers for e in each} - {-1})
        free = np.zeros((len(table), len(names)))
        for axis, name in enumerate(names):
            free[:, axis] = capacity_bounds.free(table, name, Horizon.LATER)
        self._free, self._gives = free[touched], np.zeros((len(victims), len(touched), len(names)))
        places = {table.names[row]: at for at, row in enumerate(touched)}
        for gives, goers in zip(self._gives, self._goers, strict=True):
            for each in (each for each in goers if each.node in places):
                amounts = {**dict(each.task.shape.resources), WHOLE_DEVICES: len(each.devices)}
                gives[places[each.node]] += [amounts.get(name, 0) for name in names]
        self._kinds = []
        for kind, size, prospect in zip(kinds, sizes, prospects, strict=True):
            slots = capacity_bounds.slots(table, kind[0].task.shape, Horizon.LATER)
            slots = np.minimum(slots, prospect.most)
            amounts_asked = np.array([size.get(name, 0) for name in names], np.float64)
            elsewhere = int(slots.sum() - slots[touched].sum())
            self._kinds.append((len(kind), amounts_asked, prospect.most[touched], elsewhere))

    def _with_its_gang(self, victim: Victim) -> list[Allocation]:
        """Extras could take their whole gang along, if it has few to spare."""
        lead = victim.members[0].allocation
        gang = (
            None
            if victim.of_minimum
            else self._context.rights.eligibility.gang_of(lead.workload, lead.manager)
        )
        peers = (each.members[0].allocation.workload == lead.workload for each in self._victims)
        return gang.members if gang and sum(peers) > gang.spare else allocations_of([victim])

    def could_do(self, chosen: Sequence[int]) -> bool:
        """With the victims at these positions gone. False is certain."""
        room, most = (self._free + self._gives[list(chosen)].sum(axis=0)) * (1 + _ROUNDING), 0
        for count, asked, ceiling, elsewhere in self._kinds:
            slots = (room[:, asked > 0] // asked[asked > 0]).min(axis=1, initial=count)
            most += min(count, elsewhere + int(np.minimum(slots, ceiling).sum()))
        return most >= self._context.request.work.needed and self._frees_enough(chosen)

    def _frees_enough(self, chosen: Sequence[int]) -> bool:
        """In the whole fleet, where a move frees nothing."""
        context = self._context
        if not context.candidates.may_move:
            return True
        evicted = {
            e.id: e for at in chosen if not self._victims[at].is_moved for e in self._goers[at]
        }
        freed = charge_of([resident_of(context.rights.cluster, each) for each in evicted.values()])
        return context.candidates.has_room_in_total(context.request.kinds, freed)
