"""Records as tables: a DataFrame on request, and HTML in a notebook."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from itertools import islice
from typing import Any

from placesim.errors import missing_extra, unknown_name
from placesim.formatting import clip, format_number, pluralise, printable

Rows = Iterable[Any]
"""Dataclasses, or mappings from a column's name."""

_MOST_SHOWN = 20
_LONGEST_CELL = 90


class Table:
    """Gives `to_frame()`, and a table in Jupyter, to a class that says what its rows are."""

    __slots__ = ()

    def to_frame(self, table: str | None = None) -> Any:
        """A pandas DataFrame of its main table, or of another one by name."""
        try:
            import pandas
        except ImportError:
            raise missing_extra("to_frame()", "pandas") from None
        tables = self._tables()
        if table is not None and table not in tables:
            raise unknown_name("table", table, tables)
        return pandas.DataFrame(map(_as_mapping, tables[table or next(iter(tables))]))

    def _tables(self) -> dict[str, Rows]:
        """By name, the main one first."""
        raise NotImplementedError

    def _columns(self) -> tuple[str, ...]:
        """Those that a notebook shows, if not all."""
        return ()

    def _remarks(self) -> Iterable[str]:
        """What a notebook shows below the table."""
        return getattr(self, "warnings", ())

    def _repr_html_(self) -> str:
        rows = iter(next(iter(self._tables().values())))
        shown = [_as_mapping(row) for row in islice(rows, _MOST_SHOWN)]
        keys = self._columns() or tuple(shown[0] if shown else ())
        keys = tuple(key for key in keys if any(row[key] is not None for row in shown))
        head = "".join(f"<th style='text-align:left'>{_text(key)}</th>" for key in keys)
        body = "".join(f"<tr>{''.join(_cell(row[key]) for key in keys)}</tr>" for row in shown)
        more = sum(1 for _ in rows)
        remarks = [f"{pluralise(more, 'more row')} in to_frame()."] * bool(more)
        below = "".join(f"<p>{_text(each)}</p>" for each in (*remarks, *self._remarks()))
        return (
            f"<div class='tex2jax_ignore mathjax_ignore'><p><b>{_text(repr(self)[1:-1])}</b></p>"
            f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{below}</div>"
        )


def _as_mapping(row: Any) -> Mapping[str, Any]:
    if isinstance(row, Mapping):
        return row
    return {each.name: getattr(row, each.name) for each in fields(row)}


def _cell(value: Any) -> str:
    side = "right" if type(value) in (int, float) else "left"
    return f"<td style='text-align:{side}'>{_text(clip(_shown(value), _LONGEST_CELL))}</td>"


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_shown, value))}]"
    if isinstance(value, float):
        return format_number(value)
    return "" if value is None else str(value)


def _text(text: str) -> str:
    """A dollar sign gets an element of its own, so that no front end takes it for a formula's."""
    from html import escape

    return escape(printable(text)).replace("$", "<span>$</span>")
