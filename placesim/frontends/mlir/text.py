"""MLIR text without what a reader never needs: page text, comments, locations and weights."""

import re
from collections.abc import Iterator

from placesim.errors import PlacesimError
from placesim.frontends import cells

STRING = re.compile(r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"?')
_BRACKET = re.compile(rf"{STRING.pattern}|->|[()<>\[\]{{}}]")
_COMMENT = re.compile(rf"({STRING.pattern})|//.*")
_LONGEST_LITERAL = 400
_LOCATION = re.compile(r"\s?\bloc\(")
_OUTLINE = re.compile(r'\s*"?(?:(?:builtin\.)?module\b.*\{|(?:func|util)\.(?:func|global)\b)')
_QUANTISED = re.compile(r"!quant\.uniform<(\w++)(?:<[^<>]*>)?[^<>]*>")


def read_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line that holds code, with its number."""
    lines = _strip_weights(text).split("\n")
    if any(line.startswith("|") and _is_wrapped_code(line) for line in lines):
        lines = [cells.strip_gist_bars(line) or "" for line in lines]
    for number, line in enumerate(lines, 1):
        if "//" in line:
            line = _COMMENT.sub(lambda match: match[1] or "", line)
        if (line := line.strip()).startswith("{-#"):
            return
        if line and not line.startswith("#loc"):
            if "!quant." in line:
                line = _QUANTISED.sub(r"\1", line)
            yield number, _strip_locations(line) if "loc(" in line else line


def find_closing(text: str, opening: int) -> int:
    """Return the index just past the bracket that closes the one at `opening`."""
    depth = 0
    for mark in _BRACKET.finditer(text, opening):
        if len(mark[0]) == 1:
            depth += 1 if mark[0] in "(<[{" else -1
            if depth == 0:
                return mark.end()
    raise PlacesimError(f"a '{text[opening]}' is never closed")


def count_open_brackets(line: str) -> int:
    """Return how many more brackets a line opens than it closes."""
    if '"' in line:
        line = STRING.sub("", line)
    opened = line.count("(") + line.count("{") + line.count("[")
    return opened - line.count(")") - line.count("}") - line.count("]")


def _is_wrapped_code(line: str) -> bool:
    """Return whether a line is MLIR in a table's cell, as a gist's page shows it."""
    return _OUTLINE.match(cells.strip_gist_bars(line) or "") is not None


def _strip_weights(text: str) -> str:
    """Return the text with its long dense literals elided.

    Inline weights can be nearly all of a file, so they are never copied.
    """
    end = text.find("\n{-#") % (len(text) + 1)
    kept, start, place = [], 0, 0
    while (opening := text.find("dense<", place, end)) >= 0:
        if (place := text.find(">", opening, end)) < 0:
            break
        if place - opening > _LONGEST_LITERAL and text.find("\n", opening, place) < 0:
            kept.append(text[start:opening] + "dense<[...]")
            start = place
    return "".join([*kept, text[start:end]])


def _strip_locations(line: str) -> str:
    kept, start = [], 0
    while found := _LOCATION.search(line, start):
        try:
            end = find_closing(line, found.end() - 1)
        except PlacesimError:
            break
        kept.append(line[start : found.start()])
        start = end
    return "".join(kept) + line[start:]
