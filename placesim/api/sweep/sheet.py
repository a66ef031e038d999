"""The cells of a sweep's CSV file, as placesim wrote them or as a spreadsheet saved them again."""

import codecs
import csv
import io
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from placesim import file_kinds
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
    has_byte_order_mark: bool = False

    def encode(self) -> bytes:
        """Return the table as CSV in UTF-8. Bytes that `parse` could not decode are unchanged."""
        text = io.StringIO()
        table = csv.writer(text, lineterminator="\n")
        table.writerow(column.name for column in self.columns)
        table.writerows(map(row.get, self.columns) for row in self.rows)
        data = text.getvalue().encode(errors="surrogateescape")
        # Without its mark, Excel would misread all but ASCII.
        return codecs.BOM_UTF8 + data if self.has_byte_order_mark and not data.isascii() else data


def parse(data: bytes) -> Sheet:
    """Return the table in a sweep's file, with any delimiter and encoding. It may be empty."""
    encoding = file_kinds.encoding_of(data)
    try:
        text = data.decode(encoding, errors="surrogateescape")
    except UnicodeDecodeError as error:
        raise PlacesimError(f"byte {error.start}: not valid {encoding} text") from None
    has_mark, text = encoding != "utf-8" or text.startswith("\ufeff"), text.lstrip("\ufeff")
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
    return Sheet(columns, [dict(zip(columns, line, strict=False)) for line in lines], has_mark)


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
