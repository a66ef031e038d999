"""Records as tables: a DataFrame on request, and HTML in a notebook."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from itertools import islice
from typing import Any

from placesim.errors import missing_extra, unknown_name
from placesim.formatting import clip, format_number, pluralise, printable

Rows = Iterable[Any]
"""A table's rows, as dataclasses or as mappings by column name."""

_MOST_SHOWN = 20
_LONGEST_CELL = 90


class Table:
    """A mixin that gives `to_frame()` and a table in Jupyter to a class that defines `_tables`."""

    __slots__ = ()

    def to_frame(self, table: str | None = None) -> Any:
        """Return the main table, or another one by name, as a pandas DataFrame."""
        try:
            import pandas
        except ImportError:
            raise missing_extra("to_frame()", "pandas") from None
        tables = self._tables()
        if table is not None and table not in tables:
            raise unknown_name("table", table, tables)
        return pandas.DataFrame(map(_as_mapping, tables[table or next(iter(tables))]))

    def _tables(self) -> dict[str, Rows]:
        """Return the tables by name, the main one first."""
        raise NotImplementedError

    def _columns(self) -> tuple[str, ...]:
        """Return the columns that a notebook shows. An empty tuple means all."""
        return ()

    def _remarks(self) -> Iterable[str]:
        """Return what a notebook shows below the table."""
        return getattr(self, "warnings", ())

    def _repr_html_(self) -> str:
        rows = iter(next(iter(self._tables().values())))
        shown = [_as_mapping(row) for row in islice(rows, _MOST_SHOWN)]
        keys = self._columns() or tuple(shown[0] if shown else ())
        keys = tuple(key for key in keys if any(row[key] is not None for row in shown))
        head = "".join(f"<th style='text-align:left'>{_text(key)}</th>" for key in keys)
        body = "".join(f"<tr>{''.join(_cell(row[key]) for key in keys)}</tr>" for row in shown)
        more = sum(1 for _ in rows)
        remarks = [f"{pluralise(more, 'more row')} in to_frame()."] if more else []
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
    """Escape text for HTML. A dollar sign gets its own element, so that MathJax ignores it."""
    from html import escape

    return escape(printable(text)).replace("$", "<span>$</span>")
