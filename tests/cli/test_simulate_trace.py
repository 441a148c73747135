"""simulate-trace, on small traces whose right schedules are plain."""

import gzip
import json
import random
from pathlib import Path

import pytest

from schedsvc.cli import trace_parts
from schedsvc_tools.bench.easy import easy_schedule
from schedsvc_tools.errors import ToolError
from schedsvc_tools.job_traces.schedule import figures
from schedsvc_tools.job_traces.trace import read_trace
from schedsvc_tools.job_traces.verify import read_verified

QUEUEING = Path(__file__).parents[3] / "shared" / "queueing"
HEADER = "job,submit_s,runtime_s,requested_s,tasks,gpus_per_task,queue,user\n"
BACKFILL = "a,0,1000,1000,1,4,q,ada\nbig,10,100,100,1,8,q,ada\nlong,30,50,2000,1,1,q,bo\n"
BACKFILL += "short,40,50,500,1,1,q,bo\n"
SWF = """; MaxNodes: 2
; MaxProcs: 4
1 0 5 100 3 -1 -1 3 200 -1 1 7 1 -1 1 -1 -1 -1
2 10 0 50.0 -1 -1 -1 2 -1 -1 1 8 1 -1 2 -1 -1 -1
3 20 0 -1 -1 -1 -1 2 60 -1 5 8 1 -1 1 -1 -1 -1
"""


@pytest.fixture
def write(tmp_path):
    def write(rows, nodes=None, header=HEADER, encoding="utf-8"):
        fleet = {"gpus_per_node": 8, "nodes_by_queue": nodes or {"q": 1}}
        (tmp_path / "trace.json").write_text(json.dumps(fleet), encoding)
        (tmp_path / "trace.csv").write_text(header + rows, encoding)
        return tmp_path / "trace.csv"

    return write


@pytest.fixture
def play(cli, tmp_path):
    """Each job's spans, once the schedule has been verified."""

    def play(path, *options, resume_s=None):
        out = tmp_path / "out.csv"
        options += ("--resume-seconds", resume_s) if resume_s else ()
        summary = cli("simulate-trace", path, "--schedule", out, "-o", "json", *options).json()
        trace = read_trace(path, pooled="--pooled" in options)
        timetable = read_verified(out, trace, resume_s)
        assert figures(trace, timetable).items() <= summary.items()
        return {job.name: [stint[:2] for stint in stints] for job, stints in timetable.items()}

    return play


def test_it_plays_holds_and_backfill_and_reports_the_waits(cli, write, play, tmp_path):
    path = write(BACKFILL)
    spans = {"a": (0, 1000), "short": (40, 90), "big": (1000, 1100), "long": (1100, 1150)}
    assert play(path) == {name: [span] for name, span in spans.items()}
    ran = cli("simulate-trace", path, "--plot", tmp_path / "plot.svg")
    assert ran.row("(all)") == ["(all)", "4", "515", "s", "1,070", "s", "1,070", "s"]
    assert "Jobs waiting" in (tmp_path / "plot.svg").read_text()
    assert cli("simulate-trace", path, "--first", 1, "-o", "json").json()["jobs"] == 1


def test_pooled_queues_borrow_and_are_reclaimed(write, play):
    path = write("wide,0,500,,2,8,a,\nown,100,50,,1,8,b,\n", {"a": 1, "b": 1})
    assert play(path, "--pooled") == {"wide": [(0, 100), (150, 650)], "own": [(100, 150)]}
    assert play(path, "--pooled", resume_s=10)["wide"] == [(0, 100), (150, 560)]


def test_queues_that_share_no_nodes_give_the_same_in_several_processes(write, play, monkeypatch):
    path = write(BACKFILL + "other,5,10,,1,8,r,\n", {"q": 1, "r": 1})
    alone = play(path)
    monkeypatch.setattr(trace_parts, "_JOBS_WORTH_A_PROCESS", 1)
    assert play(path) == alone
    assert alone["other"] == [(5, 15)]


def test_shortest_first_and_suspension(write, play):
    path = write("a,0,9000,90000,1,8,q,\nlong,10,100,90000,1,8,q,\nshort,20,100,100,1,8,q,\n")
    assert play(path)["short"] == [(9100, 9200)]
    assert play(path, "--order", "shortest")["short"] == [(9000, 9100)]
    suspending = play(path, "--order", "shortest", resume_s=60)
    assert (suspending["short"], suspending["a"][0]) == ([(300, 400)], (0, 300))


@pytest.mark.parametrize("seed", range(2))
def test_with_stated_runtimes_it_is_easy_backfill(write, play, tmp_path, seed):
    rng, rows = random.Random(seed), ""
    for number in range(40):
        runtime = rng.randrange(20, 900)
        stated = runtime * rng.randint(1, 3)
        rows += f"{number},{60 * number},{runtime},{stated},{rng.choice([1, 1, 2, 3, 6])},8,q,u\n"
    path = write(rows, {"q": 6})
    easy = {
        job.name: [s[:2] for s in each] for job, each in easy_schedule(read_trace(path)).items()
    }
    assert play(path) == easy


def test_a_file_as_a_spreadsheet_saves_it_reads_like_a_clean_one(write, play):
    clean = play(write(BACKFILL))
    rows = "".join(reversed(BACKFILL.replace(",", ";").splitlines(keepends=True)))
    header = "My jobs\n\n" + HEADER.upper().replace(",", ";")
    assert play(write(rows, header=header, encoding="utf-16")) == clean


@pytest.mark.parametrize("name", ["log.swf", "log.SWF.gz"])
def test_the_standard_workload_format(cli, play, tmp_path, name):
    data = SWF.replace("\n", "\r\n").encode()
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    assert play(tmp_path / name) == {"1": [(0, 100)], "2": [(100, 150)]}
    assert "1 records were skipped" in cli("simulate-trace", tmp_path / name).err


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        ("a,0,1,,1,1,other,\n", "line 2: queue 'other' is not in trace.json"),
        ("a,0,1,,2,8,q,\n", "line 2: 2 tasks of 8 GPUs can never run on 1 nodes of 8"),
        ("a,0,1,,0,8,q,\n", "line 2: tasks and gpus_per_task must be at least 1"),
        ("a,0,1,,1,1,q,\na,0,1,,1,1,q,\n", "line 3: 'a' is also on line 2"),
        ("a,0,soon,,1,1,q,\n", "line 2: runtime_s is 'soon'"),
        ("", "has no rows below its header"),
    ],
)
def test_a_bad_trace_is_named_by_its_line(cli, write, rows, problem):
    assert problem in cli("simulate-trace", write(rows)).error()


def test_no_input_is_overwritten_and_a_missing_fleet_is_named(cli, write):
    path = write(BACKFILL)
    fleet = path.with_suffix(".json")
    assert "would overwrite" in cli("simulate-trace", path, "--schedule", fleet).error()
    fleet.write_text('{"gpus_per_node": 0, "nodes_by_queue": {"q": 1}}')
    assert "gpus_per_node" in cli("simulate-trace", path).error()
    fleet.unlink()
    assert "must describe the fleet" in cli("simulate-trace", path).error()


@pytest.mark.parametrize(
    ("rows", "fault"),
    [
        ("a,0,q-0,0,10\nb,0,q-0,9,19", "overbooked"),
        ("a,0,q-0,0,10\nb,0,q-0,10,19", "completes 9 s"),
        ("a,0,q-0,10,20\nb,0,q-0,0,10", "starts before"),
        ("a,0,q-0,0,10\nb,0,r-0,10,20", "may not run on"),
        ("a,0,q-0,0,10", "never ran"),
    ],
)
def test_the_verifier_finds_what_is_wrong(write, tmp_path, rows, fault):
    trace = read_trace(write("a,0,10,,1,8,q,\nb,1,10,,1,8,q,\n", {"q": 1, "r": 1}))
    (tmp_path / "bad.csv").write_text("job,task,node,start_s,end_s\n" + rows)
    with pytest.raises(ToolError, match=fault):
        read_verified(tmp_path / "bad.csv", trace)


@pytest.mark.skipif(not QUEUEING.is_dir(), reason="the traces are not in ../shared/queueing")
def test_easy_gives_the_waits_of_an_independent_simulator():
    trace = read_trace(QUEUEING / "kth-sp2.csv", 1000)
    measured = figures(trace, easy_schedule(trace))
    assert (measured["mean_wait_s"], measured["p99_wait_s"]) == (2575, 41830)


def test_jobs_that_all_come_at_once_use_the_fleet_until_they_end(cli, write):
    summary = cli("simulate-trace", write(BACKFILL), "--first", 1, "-o", "json").json()
    assert summary["utilisation"] == 0.5
