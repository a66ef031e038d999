"""The cells and the numbers of a table that was pasted, written as Markdown or saved as CSV.

A spreadsheet may write decimal commas and marks between thousands, so 1,234 and 1.234 can each be
read two ways. The table's other numbers say which is meant, or else its delimiter does. Where
neither does, the file is refused.
"""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from placesim.errors import PlacesimError
from placesim.formatting import pluralise
from placesim.ir.graph import MAX_OPS

DELIMITERS = "|\t;,"
NO_ROWS = "the table has a header and no rows"

_MOST_LINES_OF_A_ROW = 50
_LONGEST_HEADER = 2**16
_TOTAL = re.compile(r"(?:(?:grand |sub)?totals?|sum):?", re.IGNORECASE)
_PROSE = re.compile(r"#.*|(?!.*(?:\dx\d|[;,|\t\[{<]))[^\W\d].* .*")
_OP_HEADING = re.compile(r"(?:op|operator|aten|name)(?:_\w+)?")
_OPERANDS_HEADING = re.compile(r"(?:\w+_)?(?:args|arguments|inputs|shapes)")

_OTHER = {".": ",", ",": "."}
# Spreadsheets put semicolons between cells where the comma is the decimal mark.
_USUAL: dict[str | None, str] = {";": ",", ",": ".", "\t": ".", "|": "."}
_MANY = 4
_LONGEST = 64
_SPACED = re.compile(r"[-+]?\d{1,3}(?:[ '\u2009\u2019\u202f]\d{3})+(?:[.,]\d*)?", re.ASCII)
# By decimal mark. India puts the other mark after each two digits above the thousands.
_WITH = {
    point: re.compile(
        rf"[-+]?(?:[1-9]\d{{0,2}}(?:[{other}]\d{{2,3}})*[{other}]\d{{3}}|\d*)"
        rf"(?:[{point}]\d*)?(?<![-+{point}])(?:[eE][-+]?\d+)?",
        re.ASCII,
    )
    for point, other in _OTHER.items()
}
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_POWER = re.compile(r"(\d)\.(\d+)[eE]\+?(\d\d?)", re.ASCII)

PlacedRow = tuple[str, dict[str, str]]
"""A row's place, and its cells by column."""


def split(line: str, delimiter: str, strict: bool = False) -> list[str]:
    """Return a line's stripped cells. A line that is not valid CSV is a single cell."""
    if delimiter == "|":
        return [cell.strip(" \t`") for cell in line.strip().strip("|").split("|")]
    try:
        rows = csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=strict)
        return [cell.strip() for cell in next(rows)]
    except csv.Error:
        return [line]


def heading(cell: str) -> str:
    """Normalise a column's name, so that 'Time (µs)' becomes 'time_us'."""
    return "_".join(re.findall("[a-z0-9]+", re.sub("[\xb5\u03bc]", "u", cell.lower())))


def records(lines: Sequence[str], delimiter: str, header: Sequence[str]) -> Iterator[list[str]]:
    """Yield the cells of each row below a header.

    Blank rows, rules and the header again are no rows. A quoted cell may go on over several lines,
    but a stray quote takes no other row with it.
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


def is_remark(row: Sequence[str]) -> bool:
    """Return whether a row is a title, a comment or a total, and so stands for no work."""
    filled = [cell for cell in row if cell]
    if len(filled) == 1 and _PROSE.fullmatch(filled[0]):
        return True
    labels = [cell for cell in filled if re.search(r"[^\W\deE]", cell)]
    return len(labels) == 1 and _TOTAL.fullmatch(labels[0]) is not None


def has_open_bracket(text: str) -> bool:
    """Return whether the text opens more brackets than it closes."""
    return sum(map(text.count, "([{")) > sum(map(text.count, ")]}"))


def is_cut(
    text: str, rows: Sequence[Sequence[str]], delimiter: str, width: int, *, by_hand: bool = False
) -> bool:
    """Return whether the text ends within the last of its rows.

    Args:
        text: The table, up to the end of the file.
        rows: The cells of its rows.
        delimiter: What separates the cells.
        width: The number of cells in a full row.
        by_hand: Whether people write such tables, and may leave out a row's last cells.
    """
    if not rows:
        return False
    *earlier, last = rows
    body = text.rstrip()
    above, _, line = body.rpartition("\n")
    line_above, has_newline = above.rpartition("\n")[2].strip(), "\n" in text[len(body) :]
    if is_remark(last) and (has_newline or not line_above or len(last) > 1):
        return False
    if delimiter == "|" and line_above.endswith("|") and not line.endswith("|"):
        return True
    has_open_quote = line.count('"') % 2 and split(line, delimiter, strict=True) == [line]
    if has_open_quote and not any("\n" in cell for cell in last):
        return True
    if has_open_bracket(last[-1]):
        return True
    if len(last) >= width:
        return False
    if any(len(row) >= width and not row[-1] for row in earlier):
        return True
    # No row keeps an empty cell at its end, so a spreadsheet may have dropped them all.
    if trimmed := [len(row) for row in earlier if len(row) < width and not is_remark(row)]:
        return not has_newline and len(last) < min(trimmed)
    return not (by_hand and has_newline)


def ends_with_header(text: str) -> bool:
    """Return whether the last line that holds anything is the header of a table of ops."""
    line = text.rstrip(" \t\n,;|:-").rpartition("\n")[2][:_LONGEST_HEADER]
    for delimiter in DELIMITERS:
        names = [heading(cell) for cell in split(line, delimiter)]
        has_op = any(map(_OP_HEADING.fullmatch, names))
        if len(names) > 1 and has_op and any(map(_OPERANDS_HEADING.fullmatch, names)):
            return True
    return False


class ProfilerTable:
    """A profiler's CSV from its header on. Columns are in capitals, with a space between words."""

    def __init__(self, text: str, header: re.Match[str]) -> None:
        self.delimiter = max(",;\t|", key=header[0].count)
        self._header = split(header[0], self.delimiter)
        self.columns = [heading(cell).upper().replace("_", " ") for cell in self._header]
        body = text[header.end() :]
        rows = list(number_rows(records(body.split("\n"), self.delimiter, self._header)))
        width = len(self.columns)
        ends_early = is_cut(text, [row for _, row in rows], self.delimiter, width)
        self.cut_row = len(rows) if ends_early else None
        """The number of the last row, if the file ends within it."""
        self.rows = [(n, row) for n, row in rows if n == self.cut_row or not is_remark(row)]
        """Each row with its number from 1. A cut row lacks its last cell, which may be partial."""
        if not self.rows:
            raise PlacesimError(NO_ROWS)
        if ends_early:
            self.rows[-1][1].pop()
        self.notes = list(note_remarks(len(rows) - len(self.rows)))


def note_remarks(count: int) -> Iterator[str]:
    """Yield a note of how many rows were taken for titles or totals, if any were."""
    if count:
        yield f"Taken for titles or totals, and not for work: {pluralise(count, 'row')}."


def number_rows(rows: Iterable[list[str]]) -> Iterator[tuple[int, list[str]]]:
    """Yield each row with its number from 1, and raise beyond the limit of rows."""
    for number, row in enumerate(rows, 1):
        if number > MAX_OPS:
            raise PlacesimError(f"it has more than the limit of {MAX_OPS:,} rows")
        yield number, row


def strip_gist_bars(line: str) -> str | None:
    """Return a line of code without the bars that a gist's page shows round it, or None."""
    line = line.rstrip()
    return line[1:].rstrip("| ") if len(line) > 1 and line[0] == line[-1] == "|" else None


def normalise_numbers(
    records: Sequence[PlacedRow],
    delimiter: str | None,
    decimal: Collection[str] = (),
    whole: Collection[str] = (),
) -> None:
    """Rewrite the numbers of some columns as Python reads them. Any other text stays as it is."""
    columns = [_Column(records, key, key in whole) for key in (*decimal, *whole)]
    shown = {point for column in columns for point in column.shown}
    for column in columns:
        column.settle(column.shown or shown, delimiter)


class _Column:
    """One column of numbers. Clear ones are rewritten at once, and ambiguous ones by `settle`."""

    def __init__(self, records: Sequence[PlacedRow], key: str, is_whole: bool) -> None:
        self.key, self.is_whole, self.bare = key, is_whole, 0
        self.shown: set[str] = set()
        """The decimal marks that its numbers show."""
        self.unsettled: list[PlacedRow] = []
        for record in records:
            if (text := record[1].get(key, "")).isdecimal():
                self.bare += 1
            elif _EITHER.fullmatch(text) and (text.endswith("000") or not is_whole):
                self.unsettled.append(record)
            elif 0 < len(text) <= _LONGEST:
                self._read(record[1], text)

    def settle(self, shown: Collection[str], delimiter: str | None) -> None:
        texts = [cells[self.key] for _, cells in self.unsettled]
        # Beside a bare 850, the zeros of 12,500 are no decimals. Nor has one number among many.
        ends_in_zero = any(text.endswith("0") for text in texts)
        looks_whole = self.bare >= _MANY or (self.bare > 0 and ends_in_zero)
        for (place, cells), text in zip(self.unsettled, texts, strict=True):
            mark = text[-4]
            if len(shown) == 1:
                [point] = shown
            elif mark == _USUAL.get(delimiter) and (delimiter == "," or self.bare < _MANY):
                point = mark
            elif mark != _USUAL.get(delimiter) and (looks_whole or (self.is_whole and delimiter)):
                point = _OTHER[mark]
            else:
                raise PlacesimError(
                    f"{place}: '{text}' may be {_normalise_number(text, _OTHER[mark])} or "
                    f"{_normalise_number(text, mark)}, and no other number shows which. "
                    "Save the table with decimal points, commas between cells, and no marks "
                    "between thousands"
                )
            cells[self.key] = _normalise_number(text, point)

    def _read(self, cells: dict[str, str], text: str) -> None:
        if _SPACED.fullmatch(text):
            cells[self.key] = text = re.sub(r"[^-+\d.,]", "", text)
        points = [point for point, pattern in _WITH.items() if pattern.fullmatch(text)]
        if _EITHER.fullmatch(text):
            points = [_OTHER[text[-4]]]
        if len(points) == 1:
            self.shown.update(points)
            cells[self.key] = text = _normalise_number(text, points[0])
        # 3.072E+03 is a whole number, but 1.28E+05 may have lost digits.
        power = self.is_whole and _POWER.fullmatch(text)
        if power and len(power[2]) >= int(power[3]) and not power[2][int(power[3]) :].strip("0"):
            cells[self.key] = power[1] + power[2][: int(power[3])]


def _normalise_number(text: str, point: str) -> str:
    return text.replace(_OTHER[point], "").replace(point, ".")
