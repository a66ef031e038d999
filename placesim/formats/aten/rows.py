"""The rows of an aten op table: an operator_inp_log, a web paste, CSV or JSON."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from placesim.formats.source import Source

OP = re.compile(r"(?:torch\.ops\.)?\b(?:aten|prims)(?:\.|::)\w+(?:\.\w+)?")
_OPERATOR_LINE = re.compile(r"^[ \t]*Operator:[ \t]*(\S*)", re.MULTILINE | re.IGNORECASE)
_COUNTED = re.compile(r"\s*cnt:\s*([^,]*),(.*)", re.DOTALL | re.IGNORECASE)
_LOOKS_LIKE_DATA = re.compile(r"aten(?:\.|::)|\bT\(\[|\{\}\)")
_RULE = re.compile(r"[\s|:+-]*")
_COUNT_COLUMN = re.compile(r"\s*(?:count|cnt|calls)\b", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Row:
    """One call. What could not be found is empty."""

    place: str
    op: str
    args: str
    model: str | None = None
    count: str = "1"


def is_log(source: Source) -> bool:
    """Whether the text is in the grammar of PyTorch's operator_inp_logs."""
    return _OPERATOR_LINE.search(source.text) is not None


def rows_of(source: Source) -> Iterator[Row]:
    """Each line or record that is meant as a row, whole or not."""
    if is_log(source):
        return _log_rows(source.text)
    if (records := source.records) is None:
        return _delimited_rows(source.text)
    return (
        _row(f"record {number}", list(record), [str(cell) for cell in record.values()])
        for number, record in enumerate(_flat(records), 1)
    )


def _log_rows(text: str) -> Iterator[Row]:
    op = None
    for number, line in enumerate(text.split("\n"), 1):
        if heading := _OPERATOR_LINE.match(line):
            op = heading[1]
        elif counted := _COUNTED.match(line):
            yield Row(f"line {number}", op or "", counted[2], count=counted[1])
        elif op is not None and line.strip():
            yield Row(f"line {number}", op, "")


def _flat(records: list[dict[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """tritonbench keeps a list of calls under each op's name."""
    for record in records:
        nested = {op: calls for op, calls in record.items() if OP.fullmatch(op)}
        if not nested:
            yield {key: cell for key, cell in record.items() if cell is not None}
        for op, calls in nested.items():
            for call in calls if isinstance(calls, list) else [calls]:
                yield {"op": op, **(call if isinstance(call, dict) else {"args": call})}


def _delimited_rows(text: str) -> Iterator[Row]:
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if not _RULE.fullmatch(line)]
    for _, line in lines:
        fitting = (each for each in "|\t;," if _row("", [], _cells(line, each)).args)
        if OP.search(line) and (delimiter := next(fitting, None)):
            break
    else:
        delimiter = ","
    data = [at for at, (_, line) in enumerate(lines) if _LOOKS_LIKE_DATA.search(line)]
    # Text that is not part of the table may come before its first row and after its last.
    first = next((at for at in data if delimiter in lines[at][1]), data[0])
    header = _cells(lines[first - 1][1], delimiter) if first else []
    for number, line in lines[first : data[-1] + 1]:
        if (cells := _cells(line, delimiter)) != header and any(cells):
            yield _row(f"line {number}", header, cells)


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == "|":
        return [cell.strip(" \t`") for cell in line.strip().strip("|").split("|")]
    try:
        rows = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        return [cell.strip() for cell in next(rows)]
    except csv.Error:
        return [line]


def _row(place: str, header: Sequence[str], cells: Sequence[str]) -> Row:
    """The op and its arguments are known by their looks, and the other cells by their heading."""
    op = next((cell for cell in cells if OP.fullmatch(cell)), "")
    args = next((cell for cell in cells if cell.startswith(("(", "cnt:")) and "{" in cell), "")
    named = list(zip(header, cells, strict=True)) if len(header) == len(cells) else []
    count = next((cell for name, cell in named if _COUNT_COLUMN.match(name) and cell), "1")
    models = [cell for name, cell in named if "model" in name.lower() and cell not in (op, args)]
    if not named and len(cells) == 3:
        models = [cell for cell in cells if cell not in (op, args) and not cell.isdigit()]
    if counted := _COUNTED.match(args):
        count, args = counted.groups()
    return Row(place, op, args if op else "", models[0] or None if models else None, count)
