"""Users' plugins and scorers, found by their entry points."""

from importlib.metadata import entry_points
from typing import Any

from schedsvc.model.errors import FailedPreconditionError
from schedsvc.placement.rules import Rules

PLUGINS = "schedsvc.plugins"
SCORERS = "schedsvc.scorers"


def installed_rules(default_policy: str) -> Rules:
    try:
        return Rules(list(_load(PLUGINS).values()), _load(SCORERS), default_policy)
    except ValueError as error:
        raise FailedPreconditionError(str(error)) from None


def _load(group: str) -> dict[str, Any]:
    """One that does not load stops the server: to skip it would ignore a constraint."""
    loaded = {}
    for entry in sorted(entry_points(group=group), key=lambda each: (each.name, each.value)):
        if entry.name in loaded:
            raise ValueError(f"two entry points of {group} are named {entry.name}")
        try:
            loaded[entry.name] = entry.load()
        except Exception as error:
            raise ValueError(f"cannot load {entry.name} of {group}: {error!r}") from error
    return loaded
