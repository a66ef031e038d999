"""The cells of a line of a table, whether it was pasted, written as Markdown or saved as CSV."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence

from placesim.errors import PlacesimError
from placesim.graph.graph import MAX_OPS

DELIMITERS = "|\t;,"
_MOST_LINES_OF_A_ROW = 50


def split(line: str, delimiter: str, strict: bool = False) -> list[str]:
    """A line's cells, stripped. One that is no valid CSV is a single cell."""
    if delimiter == "|":
        return [cell.strip(" \t`") for cell in line.strip().strip("|").split("|")]
    try:
        rows = csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=strict)
        return [cell.strip() for cell in next(rows)]
    except csv.Error:
        return [line]


def heading(cell: str) -> str:
    """A column's name, whatever its case and spacing: 'Time (µs)' is 'time_us'."""
    return "_".join(re.findall("[a-z0-9]+", re.sub("[\xb5\u03bc]", "u", cell.lower())))


def records(lines: Sequence[str], delimiter: str, header: Sequence[str]) -> Iterator[list[str]]:
    """The cells of each row below a header. Blank rows, rules and the header again are no rows.

    A quoted cell may go on over several lines, but a stray quote takes no other row with it.
    """
    at = 0
    while at < len(lines):
        row, at = split(line := lines[at], delimiter), at + 1
        if line.count('"') % 2 and delimiter != "|":
            ahead = range(at, min(at + _MOST_LINES_OF_A_ROW, len(lines)))
            last = next((each for each in ahead if lines[each].count('"') % 2), at)
            whole = split("\n".join(lines[at - 1 : last + 1]), delimiter, strict=True)
            if len(whole) == len(header):
                row, at = whole, last + 1
        if row != header and any(cell.strip(" \t,;|-:`") for cell in row):
            yield row


class Export:
    """A profiler's CSV from its header on. Columns are in capitals, with a space between words."""

    def __init__(self, text: str, header: re.Match[str]) -> None:
        self.delimiter = max(",;\t|", key=header[0].count)
        self._header = split(header[0], self.delimiter)
        self.columns = [heading(cell).upper().replace("_", " ") for cell in self._header]
        self._lines = text[header.end() :].split("\n")

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row, with its number from 1."""
        return numbered(records(self._lines, self.delimiter, self._header))


def numbered(rows: Iterable[list[str]]) -> Iterator[tuple[int, list[str]]]:
    """Rows from 1, up to the limit."""
    for number, row in enumerate(rows, 1):
        if number > MAX_OPS:
            raise PlacesimError(f"it has more than the limit of {MAX_OPS:,} rows")
        yield number, row


def unwrapped(line: str) -> str | None:
    """A line of code out of the cell that a gist's page shows it in, or None if it is in none."""
    line = line.rstrip()
    return line[1:].rstrip("| ") if len(line) > 1 and line[0] == line[-1] == "|" else None
