import gzip

import pytest

from schedsvc_tools.errors import ToolError
from schedsvc_tools.replay import table
from schedsvc_tools.replay.trace import Pod, read_pods

HEADER = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n"
CLEAN = HEADER + "café,12000,16384,1,460,T4|V100\nb,500,1024,0,0,\n"
PODS = [Pod("café", 12000, 16384, 1, 460, ("T4", "V100")), Pod("b", 500, 1024, 0, 0)]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "pods.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_pods(path, **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        *(
            CLEAN.encode(e)
            for e in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")
        ),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", ",,\n", "\n,,,,,\n")),
        *(CLEAN.replace(",", separator) for separator in (";", "\t", " , ")),
        *(CLEAN.replace("12000", n) for n in ("12000.0", "1.2e+04", "12 000", '"12000"')),
        "sep=,\nPods, December\n\n" + CLEAN + "# the end",
        CLEAN.replace(HEADER, "Name,CPU Milli,memory-mib,NUM_GPU,gpuMilli,GPU Spec\n"),
        CLEAN.replace("\nb,", f"\n{HEADER}b,"),
        CLEAN.replace("0,0,\n", "0,,NaN"),
        CLEAN.replace("0,0,\n", "0,0,A10"),
        HEADER + CLEAN.removeprefix(HEADER).replace("\n", ",\n"),
        CLEAN.replace("T4|V100", "V100 | T4|T4"),
    ],
    ids=lambda _: "",
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, content):
    assert read(content) == PODS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        (gzip.compress(CLEAN.encode()), "gzip"),
        (CLEAN + "\0", "NUL"),
        (CLEAN.replace("num_gpu", "gpus"), "no column num_gpu:"),
        (CLEAN.replace("gpu_spec", "NAME"), "two columns name"),
        (CLEAN.replace("12000", "12.000"), "line 2: cpu_milli .* two ways"),
        (CLEAN.replace("12000", "12,000"), "line 2: the header has 6 cells, this row 7"),
        (CLEAN.replace("1024,0,0", "1,024,1,500"), "line 3: the header has 6 cells, this row 7"),
        (CLEAN.replace("12000", "1.5"), "line 2: cpu_milli is '1.5'"),
        (CLEAN.replace("12000", "-1"), "line 2: cpu_milli is '-1'"),
        (CLEAN.replace("16384", "9" * 18), "memory_mib .* above the limit"),
        (CLEAN.replace("460", "1001"), "line 2: gpu_milli is 1001"),
        (CLEAN.replace("\nb,", "\ncafé,"), "line 3: 'café' is also on line 2"),
        (CLEAN.replace("\nb,", "\n\x1b[2J,"), "control character"),
        (CLEAN.replace("T4", '"T4'), "line 2: .* quotes"),
        (CLEAN + "c,500,10", "line 4: the header has 6 cells, this row 3"),
        (CLEAN + "Total,12500,17408,1,460,", "row of totals"),
        ("x" * 200_000 + "\n" + HEADER + "y" * 200_000, "line 3"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_a_doubtful_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(ToolError, match=message):
        read(content)


def test_times_are_needed_only_when_timed(read):
    with pytest.raises(ToolError, match="no column creation_time, deletion_time"):
        read(CLEAN, timed=True)
    backwards = HEADER.replace("gpu_spec", "creation_time,deletion_time") + "a,1,1,0,0,5,4"
    assert read(backwards) == [Pod("a", 1, 1, 0, 0)]
    with pytest.raises(ToolError, match="before creation_time"):
        read(backwards, timed=True)


@pytest.mark.parametrize(("limit", "message"), [("MAX_FILE_BYTES", "larger"), ("MAX_ROWS", "rows")])
def test_limits(read, monkeypatch, limit, message):
    monkeypatch.setattr(table, limit, 1)
    with pytest.raises(ToolError, match=message):
        read(CLEAN)
