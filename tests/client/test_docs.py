"""Runs the Python examples of a page, in order, against one server."""

import functools
import io
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["README.md", "docs/client.md", "docs/volumes.md"])
def test_the_examples_print_what_they_say(server, page):
    text = (ROOT / page).read_text()
    examples = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert examples
    printed = io.StringIO()
    names = {"print": functools.partial(print, file=printed)}
    for example in examples:
        exec(example.replace("127.0.0.1:50051", server.address), names)
    assert printed.getvalue().splitlines() == re.findall(r"# -> (.*)", "".join(examples))
