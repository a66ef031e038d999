"""A sweep's CSV file: always whole, safe to edit in a spreadsheet, and resumed by a later run."""

import csv
import io
import re
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from placesim import charsets, file_kinds, files
from placesim.api.sweep.outcomes import Outcome
from placesim.config.request import Request, format_flags, settings_of
from placesim.errors import PlacesimError, located
from placesim.file_kinds import FileKind
from placesim.formatting import printable
from placesim.frontends import plan
from placesim.hardware.loader import is_system
from placesim.hardware.system import load_system
from placesim.ir import Graph
from placesim.pipeline import Pipeline
from placesim.results.plain_data import as_dict
from placesim.version import __version__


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
    return Sheet(columns, rows, "utf_8_sig" if has_mark else encoding)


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


_LEAST_PAUSE_S = 0.5
_MEMBER_CHIP = re.compile(r"members\..+\.profile$")
# A spreadsheet takes a cell that starts with one of these for a formula.
_FORMULA_STARTS = tuple("=+-@")
_DECIMALS = ("latency_ms", "low_ms", "high_ms", "fallback_pct")
_READERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(_DECIMALS, float),
    **dict.fromkeys(
        ("fits", "complete"), lambda text: {"true": True, "false": False}[text.lower()]
    ),
    "basis": str,
    "peak_bytes": int,
    "warning": lambda text: text[1:] if _to_cell(text[1:]) == text else text,
}
_ID, _PARETO, _SCENARIO = Column("id"), Column("pareto"), Column("scenario")


class Journal:
    """The file of a sweep. It changes only its own cells, in the rows of its own scenarios.

    A row's `id` is a digest of the model, the chip, the settings and the release, then a hyphen
    and a checksum of the row's figures. Only a row whose figures match their checksum is resumed.
    """

    def __init__(
        self, path: str | Path, base: Request, points: Sequence[Mapping[str, Any]]
    ) -> None:
        files.check_writable(path, kind=FileKind.SWEEP)
        self.path, self.points = path, points
        earlier = base.timed_base
        timed = (base.total_ms, earlier and (earlier.total_ms, settings_of(earlier)))
        model = _digest(
            [*map(plan.write, filter(None, (base.graph, base.graph.anchor)))],
            timed,
            __version__,
        )
        chips: dict[str, str] = {}
        self._ids, self._labels = list[str](), list[str]()
        for point in points:
            scenario = base.set(point)
            members = [each for each in scenario.overrides.items() if _MEMBER_CHIP.match(each[0])]
            if (chip := repr((scenario.chip, scenario.kernels, members))) not in chips:
                chips[chip] = _digest_chip(scenario)
            self._ids.append(_digest(model, chips[chip], settings_of(scenario)))
            self._labels.append(
                f"{base.graph.name} on {scenario.chip} {format_flags(scenario)}".strip()
            )
        names = (*map(_to_cell, points[0]), *(each.name for each in fields(Outcome)))
        self._columns = [*map(Column, names), _PARETO, _SCENARIO, _ID]
        self._data = b""
        """The file as it was last read or written."""
        self._others = Sheet()
        """The file's columns, and its rows that are of no scenario here."""
        self._own: dict[int, Cells] = {}
        """The file's rows that are of a scenario here, by their place in the grid."""
        self._next_s = 0.0

    @property
    def other_rows(self) -> int:
        """Return how many rows the file keeps from other sweeps."""
        return sum(bool(row.get(_ID)) for row in self._others.rows)

    def read(self) -> dict[int, Outcome]:
        """Return an earlier run's finished rows by their place in the grid.

        Failed rows are left out.
        """
        self._load()
        return {at: done for at, row in self._own.items() if (done := _read_outcome(row))}

    def keep(self, outcomes: Mapping[int, Outcome]) -> None:
        """Write the rows so far, unless that was done a moment ago or the output is a pipe."""
        if (start_s := time.monotonic()) >= self._next_s and not files.is_stream(self.path):
            self.write(outcomes)
            end_s = time.monotonic()
            self._next_s = end_s + max(_LEAST_PAUSE_S, 10 * (end_s - start_s))

    def write(self, outcomes: Mapping[int, Outcome], front: Sequence[bool] = ()) -> None:
        """Replace the file in one step. What others wrote to it since the last time is kept."""
        own = {
            at: self._make_cells(at, each, front[at] if front else None)
            for at, each in outcomes.items()
        }
        self._load()
        places = sorted(own.keys() | self._own.keys())
        rows = [self._own.get(at, {}) | own.get(at, {}) for at in places]
        columns = merge_columns(self._others.columns, self._columns)
        data = replace(self._others, columns=columns, rows=self._others.rows + rows).encode()
        files.write_bytes(self.path, data)
        self._data = data

    def _make_cells(self, at: int, outcome: Outcome, pareto: bool | None) -> Cells:
        figures = as_dict(outcome)
        row_id = f"{self._ids[at]}-{_checksum(figures)}"
        values = (*self.points[at].values(), *figures.values(), pareto, self._labels[at], row_id)
        return dict(zip(self._columns, map(_to_cell, values), strict=True))

    def _load(self) -> None:
        """Read the file if it has changed, and set its rows of these scenarios apart."""
        if (data := files.read_output(self.path)) == self._data:
            return
        with located(str(self.path)):
            table = _rename_clashing_columns(parse(data))
        places = defaultdict[str, deque[int]](deque)
        for at, scenario_id in enumerate(self._ids):
            places[scenario_id].append(at)
        own, others = {}, []
        for row in map(_with_decimal_points, table.rows):
            if free := places.get(row.get(_ID, "").strip().partition("-")[0]):
                own[free.popleft()] = row
            else:
                others.append(row)
        self._data, self._own, self._others = data, own, replace(table, rows=others)


def _rename_clashing_columns(table: Sheet) -> Sheet:
    """Rename a user's `complete` or `scenario`, in a file from before sweeps had those columns."""
    if not table.rows or any(re.match(r"s\w{12}-", row.get(_ID, "")) for row in table.rows):
        return table
    names = {each: Column(f"{each.name} (yours)") for each in (Column("complete"), _SCENARIO)}
    rows = [{names.get(column, column): cell for column, cell in row.items()} for row in table.rows]
    return replace(table, columns=[names.get(each, each) for each in table.columns], rows=rows)


def _with_decimal_points(row: Cells) -> Cells:
    """Return the row with points for any decimal commas that a spreadsheet gave its figures."""
    return row | {
        column: row[column].replace(",", ".")
        for column in map(Column, _DECIMALS)
        if re.fullmatch(r"\d+,\d+([eE][-+]?\d+)?", row.get(column, ""))
    }


def _digest(*parts: object) -> str:
    """Return a short digest that starts with a letter, so that no spreadsheet reads a number."""
    return "s" + sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:12]


def _checksum(figures: Mapping[str, Any]) -> str:
    """Return a digest of an outcome that survives rounding to six digits, but no coarser one."""
    rounded = (
        f"{value:.6g}" if (value := figures.get(key)) is not None and key in _DECIMALS else value
        for key in _READERS
    )
    return _digest(*rounded)[-6:]


def _digest_chip(request: Request) -> str:
    """Return a digest of a chip's profile, or of a system's and those of all its members."""
    try:
        if not is_system(request.chip):
            return _digest_profile(request.graph, request.chip, request.kernels)
        chosen = {key: hw for key, hw in request.overrides.items() if _MEMBER_CHIP.match(key)}
        system = load_system(request.chip, chosen)
        first, *others = (each.profile for each in system.members.values())
        return _digest(
            system.model_dump_json(),
            _digest_profile(request.graph, first, request.kernels),
            *(_digest_profile(request.graph, each, None) for each in others),
        )
    except PlacesimError:
        return ""


def _digest_profile(graph: Graph, hw: str | Path, kernels: str | Path | None) -> str:
    setup = Pipeline().set_up(Request(graph, hw, kernels=kernels))
    return _digest(setup.profile.model_dump_json(), setup.kernels)


def _to_cell(value: Any) -> Any:
    if value is None or type(value) in (int, float):
        return value
    text = printable(str(value).lower() if isinstance(value, bool) else str(value))
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _read_outcome(row: Cells) -> Outcome | None:
    """Return a row's outcome, or None if it failed, or if its figures are not as they were."""
    try:
        known = {key: read(cell) for key, read in _READERS.items() if (cell := row[Column(key)])}
    except (KeyError, ValueError):
        return None
    is_unchanged = row[_ID].strip().endswith(f"-{_checksum(known)}")
    return Outcome(**known) if is_unchanged and "basis" in known else None
