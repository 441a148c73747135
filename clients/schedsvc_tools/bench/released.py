"""A figure of today's server beside the same figure of the last release's."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from schedsvc_tools.bench.suite import Row, Run
from schedsvc_tools.release import Release

Environment = Mapping[str, str]

# Both servers start from cached bytecode, as installed ones do.
TODAY: Environment = {"PYTHONDONTWRITEBYTECODE": ""}


def beside_release(
    run: Run,
    title: str,
    seconds: float,
    measure: Callable[[Environment], float],
    *,
    share: float,
    note: str,
) -> Row:
    """`measure` gives the seconds of a server with that environment. Ours may take `share`."""
    target = f"{share:.0%} of the release's"
    if not run.with_peer or not run.released.is_file():
        why = f"skipped: there is no {run.released}" if run.with_peer else "left out"
        return Row(title, f"{seconds:.2f} s; the release {why}", target, note=note)
    with tempfile.TemporaryDirectory(prefix="schedsvc-release-") as folder:
        theirs = measure({**TODAY, **Release(run.released, Path(folder)).env})
    measured = f"{seconds:.2f} s; the release {theirs:.2f} s ({seconds / theirs:.0%})"
    return Row(title, measured, target, seconds <= share * theirs, note)
