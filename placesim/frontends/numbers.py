"""Numbers as a spreadsheet writes them: with decimal commas, and with marks between thousands.

1,234 and 1.234 can each be read two ways. The table's other numbers say which is meant, or else
its delimiter does. Where neither does, the file is refused.
"""

import re
from collections.abc import Collection, Sequence

from placesim.errors import PlacesimError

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
                    f"{place}: '{text}' may be {_plain(text, _OTHER[mark])} or "
                    f"{_plain(text, mark)}, and no other number shows which. Save the table "
                    "with decimal points, commas between cells, and no marks between thousands"
                )
            cells[self.key] = _plain(text, point)

    def _read(self, cells: dict[str, str], text: str) -> None:
        if _SPACED.fullmatch(text):
            cells[self.key] = text = re.sub(r"[^-+\d.,]", "", text)
        points = [point for point, pattern in _WITH.items() if pattern.fullmatch(text)]
        if _EITHER.fullmatch(text):
            points = [_OTHER[text[-4]]]
        if len(points) == 1:
            self.shown.update(points)
            cells[self.key] = text = _plain(text, points[0])
        # 3.072E+03 is a whole number, but 1.28E+05 may have lost digits.
        power = self.is_whole and _POWER.fullmatch(text)
        if power and len(power[2]) >= int(power[3]) and not power[2][int(power[3]) :].strip("0"):
            cells[self.key] = power[1] + power[2][: int(power[3])]


def _plain(text: str, point: str) -> str:
    return text.replace(_OTHER[point], "").replace(point, ".")
