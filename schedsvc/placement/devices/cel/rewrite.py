"""Respells the few things that the runtime cannot take as Kubernetes writes them.

Every new name is as long as the old one, so that an error still points at the user's column.
"""

import re

_TOKEN = re.compile(
    r"""//.*|[rR]?\"\"\"(?s:.*?)\"\"\"|[rR]?\'\'\'(?s:.*?)\'\'\'"""
    r"""|[rR]"[^"]*"|[rR]'[^']*'|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
    r"|(?P<presence>(?<![\w.])has\s*\(\s*device(?=\s*\.\s*\w+\s*\)))"
    r"|(?P<lookup>(?<![\w.])device(?=\s*\.\s*(?:attributes|capacity)\s*\[(?!\?)))"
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
        if kind in ("open", "presence", "optional"):
            # Python cannot return an optional value, so these return a list of one or none.
            after_closing.append("[?0]" if kind == "optional" else "")
        elif kind == "close" and after_closing:
            return token + after_closing.pop()
        return token.replace(*_RESPELLED[kind]) if kind in _RESPELLED else token

    return _TOKEN.sub(respell, text)
