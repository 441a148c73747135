"""Places a gang's minimum together, or none of it.

`layout` walks the gang's subgroups, and chooses a domain for each that has a topology. For the
tasks themselves it calls `search`, which puts each on its best node. If that fails, `relaxation`
and `packing` decide most cases by arithmetic, and `backtracking` tries real placements.
"""

from schedsvc.planning.gangs.extras import Extras
from schedsvc.planning.gangs.fit import place_minimum
from schedsvc.planning.gangs.kinds import Kind, kinds_of
from schedsvc.planning.gangs.ranks import in_rank_order
from schedsvc.planning.gangs.reasons import BUDGET_SPENT
from schedsvc.planning.gangs.relaxation import could_fit

__all__ = [
    "BUDGET_SPENT",
    "Extras",
    "Kind",
    "could_fit",
    "in_rank_order",
    "kinds_of",
    "place_minimum",
]
