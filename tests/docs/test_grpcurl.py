import re
import shutil
import subprocess

import pytest

from tests.docs.pages import text_of


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl on PATH")
@pytest.mark.parametrize("options", [{"listen": "127.0.0.1:0"}, {}], ids=["tcp", "unix"])
def test_the_pages_commands_print_what_it_shows(start_server, options):
    server = start_server(**options)
    blocks = re.findall(r"```(\w+)\n(.*?)```", text_of("grpcurl.md"), re.DOTALL)
    assert blocks[0] == ("sh", "ADDR=127.0.0.1:50051\n")
    script = [f"ADDR={server.address}\n"]
    script += [
        f"{text}\necho ====\n" if kind == "sh" else "echo ====\n" for kind, text in blocks[1:]
    ]
    shell = ["bash", "-euo", "pipefail", "-c", "".join(script)]
    result = subprocess.run(shell, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    outputs = result.stdout.split("====\n")
    assert "schedsvc.v1.SchedulerService" in outputs[0]
    shown = [(text, outputs[i - 1]) for i, (kind, text) in enumerate(blocks[1:]) if kind == "text"]
    assert len(shown) == 3
    for text, output in shown:
        assert set(text.splitlines()) <= set(output.splitlines()), output
    (allocation,) = server.client().list_allocations()
    assert (allocation.task.name, allocation.node) == ("train", "gpu-1")
