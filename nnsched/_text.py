"""Text for a terminal. Names come from files and from other programs, so none may steer it."""

import re
from collections.abc import Iterable, Sequence

# Control characters, and those that turn the direction of what follows.
_STEERING = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """One line, with those characters spelt out."""
    return _STEERING.sub(lambda found: ascii(found[0])[1:-1], text)


def printable_lines(lines: Iterable[str]) -> str:
    return "\n".join(map(printable, lines))


def printable_json(document: str) -> str:
    """JSON has to escape only some of them. It means the same with all escaped."""
    return _STEERING.sub(lambda found: found[0] if found[0] == "\n" else f"\\u{ord(found[0]):04x}", document)


def format_table(rows: Sequence[Sequence[str]]) -> str:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
