"""The work that the service does by itself, a file each."""

from schedsvc.core.controller import Controller
from schedsvc.core.controllers.clearances import Clearances
from schedsvc.core.controllers.exit_deadlines import ExitDeadlines
from schedsvc.core.controllers.gangs import Gangs
from schedsvc.core.controllers.heartbeats import Heartbeats
from schedsvc.core.controllers.jobs import Jobs
from schedsvc.core.controllers.packing import PackingForecasts
from schedsvc.core.controllers.past_uses import PastUses
from schedsvc.core.controllers.pending import PendingQueue
from schedsvc.core.controllers.relocations import Relocations
from schedsvc.core.controllers.replacements import ReplacementSearches
from schedsvc.core.controllers.reservations import Nominations, Reservations
from schedsvc.core.controllers.retention import Retention
from schedsvc.core.controllers.run_histories import RunHistories
from schedsvc.core.controllers.time_limits import TimeLimits
from schedsvc.core.controllers.windows import Windows
from schedsvc.core.facts.inferred_devices import Guesses
from schedsvc.core.options import EngineOptions
from schedsvc.placement.rules import Rules


def standard_controllers(rules: Rules, options: EngineOptions) -> list[Controller]:
    """All of them, in the order in which they react."""
    searches = ReplacementSearches(rules, options)
    return [
        Guesses(),
        Nominations(rules),
        Reservations(),
        ExitDeadlines(options),
        Windows(),
        Clearances(),
        TimeLimits(),
        Relocations(rules, options),
        Jobs(rules, searches),
        searches,
        PendingQueue(rules, options),
        Gangs(options),
        RunHistories(),
        PastUses(),
        PackingForecasts(),
        Heartbeats(),
        Retention(options),
    ]
