"""The cells of a sweep's CSV file, as placesim wrote them or as a spreadsheet saved them again."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from placesim import charsets, file_kinds
from placesim.errors import PlacesimError


class Column(NamedTuple):
    """A column's heading. A user's headings may be empty or repeated, so repeats are numbered."""

    name: str
    repeat: int = 0


Cells = dict[Column, Any]


@dataclass(slots=True)
class Sheet:
    """A table that keeps every cell of its file."""

    columns: list[Column] = field(default_factory=list)
    rows: list[Cells] = field(default_factory=list)
    encoding: str = "utf_8"

    def encode(self) -> bytes:
        """Return the table as CSV. It keeps its code page, so a wrong guess harms no cell."""
        text = io.StringIO()
        table = csv.writer(text, lineterminator="\n")
        table.writerow(column.name for column in self.columns)
        table.writerows(map(row.get, self.columns) for row in self.rows)
        cells = text.getvalue()
        return cells.encode("ascii" if cells.isascii() else self.encoding, "backslashreplace")


def parse(data: bytes) -> Sheet:
    """Return the table in a sweep's file, with any delimiter and encoding. It may be empty."""
    text, encoding, has_mark = charsets.decode(data)
    if not text.strip():
        return Sheet()
    if not (delimiter := file_kinds.sweep_delimiter(text)):
        raise PlacesimError("it is no longer a sweep's CSV file")
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, strict=True)
    try:
        header, *lines = (line for line in reader if any(map(str.strip, line)))
    except csv.Error as error:
        raise PlacesimError(
            f"line {reader.line_num}: not valid CSV ({error}), so its rows cannot be kept"
        ) from None
    columns = _number_repeats(header + [""] * (max(map(len, lines), default=0) - len(header)))
    rows = [dict(zip(columns, line, strict=False)) for line in lines]
    # Without its mark, Excel would misread all but ASCII.
    return Sheet(columns, rows, "utf_8_sig" if has_mark else encoding.replace("ascii", "utf_8"))


def merge_columns(old: Sequence[Column], new: Sequence[Column]) -> list[Column]:
    """Return the old columns, with each missing new one before the one that follows it in `new`."""
    merged, at = list(old), len(old)
    for column in reversed(new):
        if column not in merged:
            merged.insert(at, column)
        at = merged.index(column)
    return merged


def _number_repeats(names: Iterable[str]) -> list[Column]:
    columns, seen = [], Counter[str]()
    for name in map(str.strip, names):
        columns.append(Column(name, seen[name]))
        seen[name] += 1
    return columns
