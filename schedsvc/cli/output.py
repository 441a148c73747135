"""Output for people and for programs. Users' text is never markup, nor a terminal's command."""

import csv
import io
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from schedsvc.cli.options import Format
from schedsvc.model.text import inert as inert

if TYPE_CHECKING:
    from google.protobuf.message import Message

_BAR_WIDTH = 10


def console(*, stderr: bool = False) -> Console:
    """Reads no markup, and breaks no line. Pass users' text through `inert` as well."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for what the locale cannot show
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(text: object = "", style: str = "") -> None:
    """Prints one line."""
    console().print(Text(inert(text), style))


def warn(text: object) -> None:
    console(stderr=True).print(Text(f"warning: {inert(text)}", "yellow"))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def confirm(kind: str, done: Mapping[str, str], output: Format) -> None:
    """Says what became of each named record."""
    if output is Format.JSON:
        print_json([{"kind": kind, "name": name, "result": what} for name, what in done.items()])
    else:
        for name, what in done.items():
            say(f"{kind} {name} {what}")


def as_csv_text(text: str) -> str:
    """Text that no spreadsheet takes for a formula, and no terminal for a command."""
    shown = inert(text)
    return "'" + shown if shown.lstrip().startswith(("=", "+", "-", "@")) else shown


def print_csv(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    writer = csv.writer(console().file, lineterminator="\n")
    writer.writerow(headers)
    writer.writerows([as_csv_text(c) if isinstance(c, str) else c for c in row] for row in rows)


def as_json(message: "Message") -> dict[str, Any]:
    """A message with the field names of the protos. Unset optional fields are left out.

    Protobuf's own JSON form would write every amount as a string.
    """
    return {
        field.name: _field_as_json(field, getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
    }


def _field_as_json(field: Any, value: Any) -> object:
    if isinstance(value, Mapping):
        values = field.message_type.fields_by_name["value"]
        return {key: _value_as_json(values, value[key]) for key in sorted(value)}
    if field.is_repeated:
        return [_value_as_json(field, item) for item in value]
    return _value_as_json(field, value)


def _value_as_json(field: Any, value: Any) -> object:
    if field.message_type:
        return as_json(value)
    if field.enum_type and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return value


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns, a row to a line, never cut short. A `Text` cell keeps its style.

    Rich's own tables take seconds for a few thousand rows.
    """
    lines = [[Text(header, "bold") for header in headers]]
    lines += [[c if isinstance(c, Text) else Text(inert(c)) for c in row] for row in rows]
    widths = [max(cell_len(cell.plain) for cell in column) for column in zip(*lines, strict=True)]
    out = console()
    for cells in lines:
        line = Text()
        for cell, width in zip(cells, widths, strict=True):
            line.append_text(cell).append(" " * (width - cell_len(cell.plain) + 2))
        line.rstrip()
        if out.is_terminal:
            out.print(line)
        else:
            print(line.plain)


def use_bar(used: int, capacity: int, show: Callable[[int], str] = str) -> Text:
    """Such as "████░░░░░░ 3/8". Only what is unused looks empty, and only what is full, full."""
    if not used and not capacity:
        return Text("-")
    filled = _BAR_WIDTH if used >= capacity else max(used > 0, _BAR_WIDTH * used // capacity)
    full, empty = "█░" if (sys.stdout.encoding or "").lower().startswith("utf") else "#."
    colour = "red" if used > capacity else "yellow" if filled >= _BAR_WIDTH - 1 else "green"
    return Text.assemble(
        (full * filled, colour),
        (empty * (_BAR_WIDTH - filled), "dim"),
        f" {show(used)}/{show(capacity)}",
    )


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on standard error, if that is a terminal. Yields the function that advances it."""
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    out = console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=out, transient=True, disable=not out.is_terminal, refresh_per_second=4
    ) as bar:
        bar_id = bar.add_task(escape(inert(label)), total=total)
        yield lambda steps: bar.advance(bar_id, steps)
