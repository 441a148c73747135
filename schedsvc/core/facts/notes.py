"""Managers' notes. Each manager has names of its own."""

from collections.abc import Sequence

from msgspec.structs import replace

from schedsvc.model import limits
from schedsvc.model.base import Steps
from schedsvc.model.errors import InvalidArgumentError
from schedsvc.model.note import Note
from schedsvc.state.draft import Draft


def put_all(draft: Draft, notes: Sequence[Note], manager: str) -> Steps[None]:
    for note in notes:
        draft.put_if_changed(replace(note, manager=manager))
        yield
    if len(draft.cluster.notes) > limits.MAX_NOTES:
        raise InvalidArgumentError("notes", f"would pass the limit of {limits.MAX_NOTES} in all")


def remove_all(draft: Draft, names: Sequence[str], manager: str) -> Steps[None]:
    for name in names:
        if note := draft.cluster.notes.get(Note.key_of(manager, name)):
            draft.remove(note)
        yield
