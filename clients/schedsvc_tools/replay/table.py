"""Reads a CSV file as people really save it, or says on which line it cannot be trusted."""

import csv
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from schedsvc.text import decode_text
from schedsvc_tools.errors import ToolError

MAX_FILE_BYTES = 128 * 2**20
MAX_ROWS = 1_000_000
_MAX_LINES_ABOVE_HEADER = 50
_MAX_HEADER_LENGTH = 2**16
_MAX_NAME_LENGTH = 253
_TOTALS = {"total", "totals", "grand total", "subtotal", "sum"}
_SEPARATORS = ",;\t| "
_ARCHIVES = {b"PK\x03\x04": "a spreadsheet or zip file", b"\x1f\x8b": "compressed with gzip"}
# How data frames and databases write an empty cell.
_NOTHING = {"", "-", "na", "n/a", "#n/a", "nan", "<na>", "null", "none", "\\n"}
# Three zeros after the mark are left out: "64.000" is sixty-four thousand in much of the world.
_PLAIN = re.compile(r"\+?(\d{1,18})(?:[.,](?:0{1,2}|0{4,}))?", re.ASCII)
_GROUPED = re.compile(
    r"[1-9]\d{0,2}(?:(?:[ _'\u2019\xa0\u202f]\d{3}){1,5}|(?:,\d{3}){2,5}|(?:\.\d{3}){2,5})",
    re.ASCII,
)
_EXPONENT = re.compile(r"\d{1,18}(?:\.\d{1,18})?[eE][+-]?\d{1,2}", re.ASCII)
# A spreadsheet's error, such as #N/A, is a cell like any other.
_COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)")
_AMBIGUOUS = re.compile(r"\d{1,3}[.,]\d{3}", re.ASCII)


@dataclass(frozen=True, slots=True)
class Row:
    path: Path
    line: int
    cells: dict[str, str]

    def error(self, problem: str) -> ToolError:
        return ToolError(f"{self.path}, line {self.line}: {problem}")

    def text(self, column: str) -> str:
        """The cell, or "" if it holds nothing or the file has no such column."""
        cell = self.cells.get(column, "")
        return "" if cell.lower() in _NOTHING else cell

    def number(self, column: str, most: int) -> int:
        cell = self.cells[column]
        if plain := _PLAIN.fullmatch(cell):
            value = int(plain[1])
        elif _GROUPED.fullmatch(cell):
            value = int(re.sub(r"\D", "", cell))
        elif _EXPONENT.fullmatch(cell) and Fraction(cell).denominator == 1:
            value = int(Fraction(cell))
        elif _AMBIGUOUS.fullmatch(cell):
            raise self.error(f"{column} is {cell!r}, which can be read two ways: write digits only")
        else:
            raise self.error(
                f"{column} is {cell[:40]!r}, not a whole number of 0 or more in digits"
            )
        if value > most:
            raise self.error(f"{column} is {value}, above the limit of {most}")
        return value


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Row]:
    """The rows below the header, with the cells of the wanted columns."""
    lines = io.StringIO(read_text(path), newline="")
    header_line, separator, header = _find_header(path, lines, required)
    columns = {name: _key(name) for name in (*required, *optional) if _key(name) in header}
    if twice := [name for name, key in columns.items() if header.count(key) > 1]:
        raise ToolError(f"{path}, line {header_line}: there are two columns {twice[0]}")
    positions = {name: header.index(key) for name, key in columns.items()}
    fewest = max(positions.values()) + 1
    widths: dict[int, int] = {}
    for count, (line, cells) in enumerate(_records(path, lines, separator, header_line)):
        if count == MAX_ROWS:
            raise ToolError(f"{path} has more than {MAX_ROWS:,} rows")
        if _key(cells[0]) == header[0] and list(map(_key, cells)) == header:
            continue  # the header again, where files were joined
        # A separator may end every row. If it ends only some, their cells may have shifted.
        widths.setdefault(max(len(cells), len(header)), line)
        if len(cells) < fewest or any(cells[len(header) :]):
            raise _ragged(path, line, len(header), len(cells))
        if len(widths) > 1:
            raise _ragged(path, widths[max(widths)], len(header), max(widths))
        yield Row(path, line, {name: cells[at] for name, at in positions.items()})


def named_rows(path: Path, rows: Iterable[Row], column: str) -> Iterator[tuple[str, Row]]:
    """Each row with its name, which must be unique and fit to be shown."""
    lines: dict[str, int] = {}
    for row in rows:
        name = row.cells[column]
        if not 0 < len(name) <= _MAX_NAME_LENGTH:
            raise row.error(
                f"{column} must have 1 to {_MAX_NAME_LENGTH} characters, not {len(name)}"
            )
        if re.search(r"[\x00-\x1f\x7f-\x9f]", name):
            raise row.error(f"{column} has a control character: {name!r}")
        if name.lower().rstrip(":") in _TOTALS:
            raise row.error(f"{name!r} looks like a row of totals: remove it, or rename it")
        if lines.setdefault(name, row.line) != row.line:
            raise row.error(f"{name!r} is also on line {lines[name]}")
        yield name, row
    if not lines:
        raise ToolError(f"{path} has no rows below its header")


def is_reserved(cell: str) -> bool:
    """Whether it would be read as a comment, a row of totals or an empty cell."""
    word = cell.lower()
    return cell.startswith("#") or word.rstrip(":") in _TOTALS or word in _NOTHING


def _ragged(path: Path, line: int, expected: int, found: int) -> ToolError:
    return ToolError(f"{path}, line {line}: the header has {expected} cells, this row {found}")


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower()


def read_text(path: Path, gzipped: bool = False) -> str:
    with gzip.open(path) if gzipped else path.open("rb") as file:
        try:
            content = file.read(MAX_FILE_BYTES + 1)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ToolError(f"{path} is not a whole gzip file: {error}") from None
    if len(content) > MAX_FILE_BYTES:
        raise ToolError(f"{path} is larger than {MAX_FILE_BYTES // 2**20} MiB")
    if not content.strip():
        raise ToolError(f"{path} is empty")
    for magic, kind in _ARCHIVES.items():
        if content.startswith(magic):
            raise ToolError(f"{path} is {kind}: give it as plain CSV")
    text = decode_text(content)
    if "\0" in text:
        raise ToolError(f"{path} has NUL bytes or an unknown encoding: save it as UTF-8 text")
    return text.replace("\ufeff", "").removesuffix("\x1a")


def _find_header(
    path: Path, lines: Iterator[str], required: Sequence[str]
) -> tuple[int, str, list[str]]:
    """The first line that names every required column, with its separator and headings."""
    nearest = list(required)
    for number, line in enumerate(itertools.islice(lines, _MAX_LINES_ABOVE_HEADER + 1), 1):
        for separator in _SEPARATORS:
            [cells] = csv.reader(
                [line[:_MAX_HEADER_LENGTH]], delimiter=separator, skipinitialspace=True
            )
            header = [_key(cell) for cell in cells]
            missing = [name for name in required if _key(name) not in header]
            if not missing:
                return number, separator, header
            nearest = min(nearest, missing, key=len)
    raise ToolError(
        f"{path} has no column {', '.join(nearest)}: its header must name {', '.join(required)}"
    )


def _records(
    path: Path, lines: Iterator[str], separator: str, lines_above: int
) -> Iterator[tuple[int, list[str]]]:
    """Each record with the line that it starts on, without blank rows and comments."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        line = lines_above + reader.line_num + 1
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise ToolError(f"{path}, line {line}: {error}; check its quotes") from None
        if any(cells) and not _COMMENT.match(cells[0]):
            yield line, cells
