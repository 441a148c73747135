"""Counting work, in place of timing it."""

import sys


def calls_made(action):
    """A measure of work that does not depend on the machine."""
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return count
