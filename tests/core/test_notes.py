"""Managers' notes."""

import pytest

from schedsvc.model import limits
from schedsvc.v1.cluster_service_pb2 import Note
from schedsvc_client import InvalidArgumentError, calls


def test_notes_are_each_managers_own_and_outlast_a_sync_and_a_restart(server, monkeypatch):
    monkeypatch.setattr(calls, "PAGE_SIZE", 1)
    one, other = server.client(manager="one"), server.client(manager="other")
    one.put_notes(Note(name=name, value=b"old") for name in ("a/1", "a/2", "a/3", "b/1"))
    one.put_notes(Note(name="a/1", value=b"\x00\xff", manager="other"))
    other.put_notes([Note(name="a/1", value=b"theirs"), Note(name="a/2")])
    other.remove_notes(["a/2", "unknown"])
    one.remove_notes("a/3")
    one.sync()
    server.restart()

    def listed(**filters):
        return [(n.manager, n.name, n.value) for n in server.client().list_notes(**filters)]

    theirs = ("other", "a/1", b"theirs")
    assert listed(prefix="a/") == [("one", "a/1", b"\x00\xff"), ("one", "a/2", b"old"), theirs]
    assert listed(manager="other") == [theirs]


def test_notes_are_bounded(client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_NOTES", 2)
    full = Note(name="full", value=bytes(limits.MAX_NOTE_BYTES))
    client.put_notes(full)
    for field, notes in {
        "notes[0].value": [Note(name="a", value=full.value + b"!")],
        "notes[0].name": [Note()],
        "notes[1].name": [Note(name="a"), Note(name="a")],
        "notes": [Note(name="a"), Note(name="b")],
    }.items():
        with pytest.raises(InvalidArgumentError) as refused:
            client.put_notes(notes)
        assert refused.value.field == field
    assert [note.name for note in client.list_notes()] == ["full"]
