"""Respells the few things that the runtime cannot take as Kubernetes writes them.

Every new name is as long as the old one, so that an error still points at the user's column.
"""

import re

_LITERALS = re.compile(
    r"""//.*|[rR]?\"\"\"(?s:.*?)\"\"\"|[rR]?\'\'\'(?s:.*?)\'\'\'"""
    r"""|[rR]"[^"]*"|[rR]'[^']*'|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
)
_TOKEN = re.compile(
    _LITERALS.pattern + r"|(?P<presence>(?<![\w.])has\s*\(\s*device(?=\s*\.\s*\w+\s*\)))"
    r"|(?P<lookup>(?<![\w.])device(?=\s*\.\s*(?:attributes|capacity)\s*\[(?!\?)))"
    r"|(?P<alias>\(\s*(?P<name>\w+)\s*,\s*device(?=\s*\.\s*(?:attributes|capacity)\s*,))"
    r"|(?P<whole>(?<![\w.])device\b(?!\s*\.\s*\w))"
    r"|(?P<substring>\.\s*substring(?=\s*\())"
    r"|(?P<search>\.\s*(?:indexOf|lastIndexOf)(?=\s*\())"
    r"|(?P<optional>(?:\.\s*validate|\bformat\s*\.\s*named)\s*\()"
    r"|(?P<open>\()|(?P<close>\))"
)
_RESPELLED = {
    # Indexing by an unknown domain gives an empty map, although `in` does not find that domain.
    # The runtime has no such map, so indexing goes to a padded twin.
    "lookup": ("device", "lookup"),
    # Each field is a variable of its own, so that a misspelt one does not compile.
    "whole": ("device", "entire"),
    "presence": ("device", "entire"),
    # The runtime's own fails on a range that ends where the text does.
    "substring": ("substring", "subString"),
    # The runtime has these for texts, and lets nobody add them for lists.
    "search": ("Of", "OF"),
}


def rewritten(text: str) -> str:
    after_closing: list[str] = []

    def respell(match: re.Match[str]) -> str:
        kind, token = match.lastgroup, match[0]
        if kind in ("open", "presence", "optional", "alias"):
            # Python cannot return an optional value, so these return a list of one or none.
            after_closing.append("[?0]" if kind == "optional" else "")
        elif kind == "close" and after_closing:
            return token + after_closing.pop()
        if kind == "alias" and _is_only_indexed(match["name"], text[match.end() :]):
            return token.removesuffix("device") + "lookup"
        return token.replace(*_RESPELLED[kind]) if kind in _RESPELLED else token

    return _TOKEN.sub(respell, text)


def _is_only_indexed(name: str, text: str) -> bool:
    """Whether a variable of `cel.bind` may stand for the padded twin."""
    other_use = re.compile(rf"(?<![\w.]){name}\b(?!\s*\[(?!\?))")
    return not other_use.search(_LITERALS.sub("", text))
