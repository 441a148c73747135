"""Reads the manual's pages, and runs their Python examples."""

import functools
import io
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE_ADDRESS = "127.0.0.1:50051"


def text_of(name):
    return (ROOT / "docs" / name).read_text()


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def rows(text):
    """The cells of every table's rows, without their backquotes."""
    lines = (line for line in text.splitlines() if line.startswith("| "))
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines]


def run_examples(examples, server, sleep=None, names=None):
    """Runs them in order as one program against this server, and returns the lines printed.

    `sleep` stands in for `time.sleep`, so that an example can wait on a stepped clock. What the
    examples define is left in `names`.
    """
    printed = io.StringIO()
    names = {} if names is None else names
    names |= {"print": functools.partial(print, file=printed), "_sleep": sleep}
    for example in examples:
        assert "Client()" not in example, "an example names its server, so that a test can swap it"
        source = example.replace(EXAMPLE_ADDRESS, server.address).replace("time.sleep(", "_sleep(")
        exec(source, names)
    return printed.getvalue().splitlines()
