"""What holds for every command: odd bytes, `-o json` and completion."""

import pytest
import typer.main

from schedsvc.cli.main import build_app
from schedsvc_client import node, queue, task, workload

NOT_UTF_8 = "caf\udce9"
OWN_SERVER_OR_ENDLESS = {"demo", "replay", "loadtest", "dashboard", "kube-bridge"}
NEEDED = {"window put": ["--all"], "queue put": ["q"]}
VALID = {"start": "now", "length": "1h", "priority": "1"}


def commands(group, path=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, (*path, name))
        elif not command.hidden:
            yield " ".join((*path, name)), command


@pytest.fixture(scope="module")
def client_commands():
    found = commands(typer.main.get_command(build_app()))
    return {
        name: command
        for name, command in found
        if name not in OWN_SERVER_OR_ENDLESS and any(p.name == "server" for p in command.params)
    }


def words_for(parameter, value):
    return [value] if parameter.param_type_name == "argument" else [parameter.opts[0], value]


def test_no_argument_that_is_not_utf_8_gives_a_traceback(cli, server, client_commands):
    connection = {p.name for p in client_commands["health"].params}
    refused = set()
    for name, command in client_commands.items():
        for odd in command.params:
            is_shared = odd.name == "output" or (odd.name in connection and name != "submit")
            if is_shared or getattr(odd, "is_flag", False):
                continue
            words = [*name.split(), "--server", server.address, *NEEDED.get(name, ())]
            for each in command.params:
                if each is odd:
                    words += words_for(each, NOT_UTF_8)
                elif each.required:
                    words += words_for(each, VALID.get(each.name, "x"))
            if "caf\\udce9 is not UTF-8 text" in cli(*words).err:
                refused.add((name, odd.name))
    assert {("describe", "name"), ("history", "user"), ("submit", "user")} <= refused


def test_a_file_may_have_a_name_that_is_not_utf_8(on_server, tmp_path):
    (path := tmp_path / NOT_UTF_8).write_text("queues: [{name: q}]")
    assert on_server("queue", "put", "-f", path).out == "queue q created\n"


def test_every_command_but_apply_and_the_probe_prints_json(client_commands):
    without = {n for n, c in client_commands.items() if "output" not in [p.name for p in c.params]}
    assert without == {"apply", "health"}


@pytest.fixture
def complete(cli, monkeypatch):
    def offered(line):
        monkeypatch.setenv("_SCHEDSVC_COMPLETE", "complete_bash")
        monkeypatch.setenv("COMP_WORDS", f"schedsvc {line}")
        monkeypatch.setenv("COMP_CWORD", str(line.count(" ") + 1))
        return cli().out.split()

    return offered


def test_commands_flags_and_names_are_completed(complete, server, client, monkeypatch):
    client.register_nodes(node(name) for name in ("n1", "n2", "other"))
    client.put_queues(queue("research"))
    client.enqueue(workload("never", task("t", gpus=1)))
    assert complete("uncor") == ["uncordon"]
    assert complete("usage --sin") == ["--since"]
    assert complete(f"cordon --server {server.address} n") == ["n1", "n2"]
    monkeypatch.setenv("SCHEDSVC_SERVER", server.address)
    assert complete("describe n") == ["never", "n1", "n2"]
    assert complete("get workloads --queue r") == ["research"]
    server.stop()
    assert complete("cancel n") == []
