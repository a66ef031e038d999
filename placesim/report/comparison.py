"""A comparison on one screen: the verdict, the rows by rank, and where they differ."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from placesim.formatting import clip, format_ms, format_number, format_pct
from placesim.report.layout import Cell, remarks, section, table, text, uncounted
from placesim.report.memory import brief
from placesim.results.comparison import Change, Comparison, Diff, Row

_MOST_DIFFS = 2
_MOST_GROUPS = 5


def page(comparison: Comparison) -> RenderableType:
    """Return the whole screen. Each row has a line of figures, and below it what they hold for."""
    rows = sorted(comparison.rows, key=lambda row: (row.rank is None, row.rank or 0))
    ranks = {row.name: row.rank for row in rows}
    header = ("", "", "planned", "interval", "default", "fit", "fallback", "basis", "ties with")
    setups = ("", "", "precision", "batch", "dispatch", "plan")
    best_first = sorted(comparison.diffs, key=lambda diff: ranks[diff.after] or len(rows))
    return Group(
        text(comparison.verdict, "bold"),
        Text(),
        table("rwrrrlrlw", (_format_figures(row, ranks) for row in rows), header),
        Text(),
        table("rwwrlw", (_format_setup(row) for row in rows), setups),
        *uncounted(list(dict.fromkeys(gap for row in rows for gap in row.uncounted))),
        *map(_render_diff, best_first[:_MOST_DIFFS]),
        *remarks((*_explain_unranked(rows), *comparison.notes), comparison.warnings),
    )


def _format_figures(row: Row, ranks: dict[str, int | None]) -> tuple[Cell, ...]:
    least = "" if row.complete else "at least "
    planned, default = (
        "" if ms is None else least + format_ms(ms) for ms in (row.planned_ms, row.default_ms)
    )
    digits = 3 if row.basis == "measured" else 2
    return (
        str(row.rank or "-"),
        text(row.name, "bold"),
        planned,
        " to ".join(format_number(end, digits) for end in row.interval_ms or ()),
        "no fit" if row.fits and row.default_fits is False else default,
        "" if row.error else brief(row.fits),
        format_pct(row.fallback_pct),
        row.basis or "",
        ", ".join(str(ranks[name]) for name in row.ties),
    )


def _format_setup(row: Row) -> tuple[Cell, ...]:
    plan = row.plan or ("" if row.error else "as it is")
    return (
        str(row.rank or "-"),
        row.name,
        row.precision or "",
        str(row.batch or ""),
        row.dispatch or "",
        plan,
    )


def _explain_unranked(rows: list[Row]) -> Iterator[str]:
    for row in (each for each in rows if each.unranked):
        limit = f" It fails on {row.limit}." if row.limit else ""
        yield f"{row.name} is not ranked, as {row.unranked}.{limit}"


def _render_diff(diff: Diff) -> RenderableType:
    moved = [group for group in diff.groups if abs(group.change_ms) > 1e-9 * group.before_ms]
    shown, rest = moved[:_MOST_GROUPS], moved[_MOST_GROUPS:]
    if rest:
        before_ms, after_ms = sum(g.before_ms for g in rest), sum(g.after_ms for g in rest)
        name, change_ms = f"{len(rest)} more", after_ms - before_ms
        shown.append(Change(name=name, before_ms=before_ms, after_ms=after_ms, change_ms=change_ms))
    rows = (
        (
            _format_change(each.change_ms),
            clip(each.name, 40),
            format_number(each.before_ms),
            "->",
            format_number(each.after_ms),
        )
        for each in shown
    )
    title = (
        f"From {diff.before} to {diff.after}: {_format_change(diff.change_ms).plain}, by {diff.by}"
    )
    return section(title, table("rlrlr", rows))


def _format_change(change_ms: float) -> Text:
    if change_ms > 0:
        return text(f"+{format_ms(change_ms)}", "red")
    return text(format_ms(change_ms), "green")
