"""A job trace and its fleet, read from CSV or from the Standard Workload Format."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from schedsvc_tools.errors import ToolError
from schedsvc_tools.replay.table import MAX_ROWS, Row, named_rows, read_table, read_text
from schedsvc_tools.replay.trace import MAX_GPUS

MAX_NODES = 100_000
_MAX_SUBMIT_S = 10**11
_MAX_RUNTIME_S = 10**9
_REQUIRED = ("job", "submit_s", "runtime_s", "gpus_per_task")
_OPTIONAL = ("requested_s", "tasks", "queue", "user")
_NAME = r"^[^\x00-\x1f\x7f-\x9f]{1,200}\Z"

# The fields of the Standard Workload Format that are used, by position.
_SWF_FIELDS = {"job": 0, "submit_s": 1, "runtime_s": 3, "allocated": 4, "asked": 7}
_SWF_FIELDS |= {"requested_s": 8, "status": 10, "user": 11, "queue": 14}
_SWF_WIDTH = 18
_SWF_PARTS_OF_A_JOB = ("2", "3", "4")
_SWF_SIZE = re.compile(r"^\s*;\s*Max(Procs|Nodes)\s*:\s*(\d{1,9})\b", re.IGNORECASE | re.MULTILINE)
_SWF_NUMBER = re.compile(r"-?\d{1,18}(\.\d*)?", re.ASCII)


class Fleet(msgspec.Struct, frozen=True):
    """Equal nodes, each of which belongs to one queue."""

    gpus_per_node: Annotated[int, msgspec.Meta(ge=1, le=MAX_GPUS)]
    nodes_by_queue: Annotated[
        dict[Annotated[str, msgspec.Meta(pattern=_NAME)], Annotated[int, msgspec.Meta(ge=0)]],
        msgspec.Meta(min_length=1),
    ]

    @property
    def nodes(self) -> int:
        return sum(self.nodes_by_queue.values())

    def nodes_of(self, queue: str) -> list[str]:
        return [f"{queue}-{index}" for index in range(self.nodes_by_queue[queue])]


@dataclass(frozen=True, slots=True, eq=False)
class TraceJob:
    """A gang of equal tasks. Times are in seconds."""

    name: str
    submit_s: int
    runtime_s: int
    requested_s: int | None
    tasks: int
    gpus_per_task: int
    queue: str
    user: str

    @property
    def gpus(self) -> int:
        return self.tasks * self.gpus_per_task


@dataclass(frozen=True)
class JobTrace:
    """Jobs in the order of submission, and where they may run."""

    fleet: Fleet
    jobs: list[TraceJob]
    pooled: bool
    """Whether a job may run on any node, and not only on its queue's."""
    skipped: int = 0
    """Records of a standard workload file that describe no whole job that ran."""


def fleet_file(path: Path) -> Path:
    return path.with_name(Path(path.name.removesuffix(".gz")).stem + ".json")


def read_trace(path: Path, first: int | None = None, pooled: bool = False) -> JobTrace:
    """With `first`, the rest of the file is not looked at."""
    tally: Counter[str] = Counter()
    if ".swf" in map(str.lower, path.suffixes[-2:]):
        text = read_text(path, gzipped=path.suffix.lower() == ".gz")
        beside = fleet_file(path)
        fleet = _read_fleet(beside) if beside.exists() else _swf_fleet(path, text)
        rows = _swf_rows(path, text, fleet, tally)
    else:
        rows = read_table(path, _REQUIRED, _OPTIONAL)
        rows = itertools.chain(list(itertools.islice(rows, 1)), rows)  # Its faults come first.
        fleet = _read_fleet(fleet_file(path))
    named = itertools.islice(named_rows(path, rows, "job"), first)
    jobs = [_job(name, row, fleet, pooled) for name, row in named]
    return JobTrace(fleet, sorted(jobs, key=lambda job: job.submit_s), pooled, tally["skipped"])


def _read_fleet(path: Path) -> Fleet:
    if not path.exists():
        example = '{"gpus_per_node": 8, "nodes_by_queue": {"research": 20}}'
        raise ToolError(f"there is no {path}, which must describe the fleet: {example}")
    try:
        fleet = msgspec.json.decode(read_text(path), type=Fleet)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ToolError(f"{path}: {error}") from None
    return _bounded(path, fleet)


def _bounded(path: Path, fleet: Fleet) -> Fleet:
    if not 0 < fleet.nodes <= MAX_NODES:
        raise ToolError(f"{path} gives {fleet.nodes:,} nodes: there must be 1 to {MAX_NODES:,}")
    return fleet


def _job(name: str, row: Row, fleet: Fleet, pooled: bool) -> TraceJob:
    queue, user, queues = row.text("queue"), row.text("user"), fleet.nodes_by_queue
    if row.cells.get("queue") in queues:  # A queue may be called "NA".
        queue = row.cells["queue"]
    elif not queue and len(queues) == 1:
        [queue] = queues
    else:
        raise row.error(f"queue {queue[:40]!r} is not in {fleet_file(row.path).name}")
    if user and not re.match(_NAME, user):
        raise row.error("user must have at most 200 characters, and no control character")
    tasks = row.number("tasks", MAX_NODES) if "tasks" in row.cells else 1
    gpus = row.number("gpus_per_task", MAX_GPUS)
    if not (tasks and gpus):
        raise row.error("tasks and gpus_per_task must be at least 1")
    nodes = fleet.nodes if pooled else queues[queue]
    if tasks > nodes * (fleet.gpus_per_node // gpus):
        size = f"{nodes} nodes of {fleet.gpus_per_node}"
        raise row.error(f"{tasks} tasks of {gpus} GPUs can never run on {size}")
    requested_s = row.number("requested_s", _MAX_RUNTIME_S) if row.text("requested_s") else 0
    times = row.number("submit_s", _MAX_SUBMIT_S), row.number("runtime_s", _MAX_RUNTIME_S)
    return TraceJob(name, *times, requested_s or None, tasks, gpus, queue, user)


def _swf_fleet(path: Path, text: str) -> Fleet:
    """A processor is a node with one GPU."""
    sizes = {kind.lower(): int(count) for kind, count in _SWF_SIZE.findall(text)}
    if not sizes:
        beside = fleet_file(path).name
        raise ToolError(f"{path} has no '; MaxProcs:' line: add one, or describe it in {beside}")
    return _bounded(path, Fleet(1, {"default": sizes.get("procs") or sizes.get("nodes", 0)}))


def _swf_rows(path: Path, text: str, fleet: Fleet, tally: Counter[str]) -> Iterator[Row]:
    """The jobs as the rows of a CSV trace. A job is spread evenly over the fewest nodes."""
    records = (line.partition(";")[0].split() for line in re.split(r"\r\n?|\n", text))
    numbered = ((line, cells) for line, cells in enumerate(records, 1) if cells)
    for count, (line, cells) in enumerate(numbered):
        if count == MAX_ROWS:
            raise ToolError(f"{path} has more than {MAX_ROWS:,} jobs")
        row = _swf_row(path, line, cells)
        known = row.cells
        processors = int(known["allocated"] or 0) or int(known["asked"] or 0)
        has_run = processors and known["submit_s"] and known["runtime_s"]
        if not has_run or known["status"] in _SWF_PARTS_OF_A_JOB:
            tally["skipped"] += 1
            continue
        tasks = math.ceil(processors / fleet.gpus_per_node)
        known.update(tasks=str(tasks), gpus_per_task=str(math.ceil(processors / tasks)))
        if len(fleet.nodes_by_queue) == 1:
            known["queue"] = ""
        yield row


def _swf_row(path: Path, line: int, cells: list[str]) -> Row:
    """A negative number, which means "unknown", becomes an empty cell."""
    row = Row(path, line, {})
    if len(cells) < _SWF_WIDTH:
        raise row.error(f"a job has {_SWF_WIDTH} fields with spaces between, not {len(cells)}")
    for name, position in _SWF_FIELDS.items():
        cell = cells[position]
        if _SWF_NUMBER.fullmatch(cell):
            cell = "" if cell.startswith("-") else str(round(float(cell)))
        elif name not in ("user", "queue"):
            raise row.error(f"field {position + 1} is {cell[:40]!r}, not a number")
        row.cells[name] = cell
    return row
