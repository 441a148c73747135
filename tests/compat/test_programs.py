"""A program written against release 0.1 keeps working."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

import schedsvc
from schedsvc_client import node, task
from tests.compat import program
from tests.compat.names import public_names

ROOT = Path(__file__).parents[2]
RELEASED = json.loads((Path(__file__).parent / "released_names.json").read_text())


def test_the_released_client_makes_every_released_call_on_todays_server(released, start_server):
    server = start_server(metrics_listen="127.0.0.1:0")
    ran = released.python(program.__file__, server.address, "leave_work", "finish_work")
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.startswith(str(released.folder))
    with build_opener(ProxyHandler({})).open(f"http://{server.metrics_address}/metrics") as metrics:
        called = set(re.findall(r'method="[^"]*?(\w+)"', metrics.read().decode()))
    contract = FileDescriptorSet.FromString((ROOT / "protos/released.binpb").read_bytes())
    assert {rpc.name for f in contract.file for s in f.service for rpc in s.method} <= called


def breaks(old, new):
    """Whether a call that suits the old parameters may not suit the new, or mean something else."""
    if not (isinstance(old, list) and isinstance(new, list)):
        return old != new
    positional = [each for each in old if not each.startswith("*")]
    keywords = {each.removeprefix("*, ") for each in old}
    added = {each.removeprefix("*, ") for each in new} - keywords
    return (
        new[: len(positional)] != positional
        or not keywords <= {each.removeprefix("*, ") for each in new}
        or any("=" not in each and not each.startswith("*") for each in added)
    )


@pytest.mark.parametrize(
    ("new", "is_broken"),
    [
        (["a", "b=1", "d=0", "c=2", "**more"], False),
        (["a", "d=0", "b=1", "*, c=2"], True),
        (["a", "*, b=1", "*, c=2"], True),
        (["a", "b=1", "*, c=3"], True),
        (["a", "b=1", "*, c=2", "*, d"], True),
        (["a", "b=1"], True),
        (None, True),
    ],
)
def test_what_counts_as_a_break(new, is_broken):
    assert breaks(["a", "b=1", "*, c=2"], new) == is_broken


def test_every_released_name_parameter_command_and_flag_holds():
    today = public_names()
    changed = {
        name: {"released": old, "today": today.get(name)}
        for name, old in RELEASED["names"].items()
        if breaks(old, today.get(name))
    }
    assert changed == {}


def test_no_released_command_has_gained_a_required_flag():
    required = [name for name, kind in public_names().items() if kind == "required"]
    of_old_commands = [name for name in required if name.split(" -")[0] in RELEASED["names"]]
    assert of_old_commands
    assert [name for name in of_old_commands if name not in RELEASED["names"]] == []


def test_every_released_rejection_code_is_still_in_the_source():
    source = "".join(path.read_text() for path in Path(schedsvc.__file__).parent.rglob("*.py"))
    assert [code for code in RELEASED["rejection codes"] if f'"{code}"' not in source] == []


def test_todays_client_makes_its_calls_alone_to_a_released_server(released, spawn_server):
    with spawn_server(env=released.env).client() as client, ThreadPoolExecutor(8) as pool:
        client.register_nodes(node("n"))
        replies = pool.map(lambda index: client.schedule(task(f"t{index}")), range(50))
        assert [len(reply.placements) for reply in replies] == [1] * 50
