"""Every link of the manual, and every page that the code names, leads somewhere."""

import functools
import re

import pytest

from tests.docs.pages import PAGES, ROOT

SOURCE_FOLDERS = ["schedsvc", "clients", "protos", "tests", ".github", "docs/kubernetes"]
SOURCE_SUFFIXES = {".py", ".proto", ".html", ".yaml", ".yml", ".md"}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


@functools.cache
def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


def exists(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_exist(page):
    assert [link for link in links(page) if not exists(link, page)] == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link for link in links(ROOT / "README.md")}
    assert [page.name for page in PAGES[1:] if page not in listed] == []


def test_pages_that_the_code_names_exist():
    sources = [ROOT / "Makefile", ROOT / "Dockerfile", ROOT / "pyproject.toml"]
    for folder in SOURCE_FOLDERS:
        sources += (each for each in (ROOT / folder).rglob("*") if each.suffix in SOURCE_SUFFIXES)
    named = [
        (str(source.relative_to(ROOT)), link)
        for source in sources
        for link in re.findall(r"(?<![\w/])docs/[\w/-]+\.\w+(?:#[\w-]+)?", source.read_text())
    ]
    assert named
    assert [(source, link) for source, link in named if not exists(link, ROOT / "README.md")] == []
