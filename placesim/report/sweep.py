"""A sweep on one screen."""

from rich.console import Group, RenderableType
from rich.text import Text

from placesim.formatting import format_bytes, format_ms, format_number, format_pct, pluralise
from placesim.report.layout import Cell, remarks, table, text
from placesim.report.memory import brief
from placesim.results.sweep import Row, Sweep

_MOST_ROWS = 32
_BEST_ROWS = 12


def page(sweep: Sweep) -> RenderableType:
    """Return a page of a small sweep's rows, or of a large one's Pareto front and fastest rows."""
    title = text(sweep.model, "bold")
    resumed = f", {sweep.resumed:,} of them from the file" if sweep.resumed else ""
    title.append_text(text(f"  {pluralise(len(sweep.rows), 'scenario')}{resumed}", "not bold dim"))
    rows, notes = list(sweep.rows), []
    if len(rows) > _MOST_ROWS:
        ranked = sorted((row for row in rows if row["complete"]), key=_rank)[:_BEST_ROWS]
        shown = "the best" if ranked else "the first"
        rows = ranked or rows[:_BEST_ROWS]
        notes.append(f"These are {shown} {len(rows)}. -o and --json have all the rows.")
    if incomplete := sum(row["complete"] is False for row in sweep.rows):
        notes.append(
            f"Not ranked, as some work was not counted: {pluralise(incomplete, 'scenario')}."
        )
    if any(row["pareto"] for row in rows):
        notes.append(
            "* is on the Pareto front: no other that fits beats it in both time and memory."
        )
    header = (*sweep.keys, "latency", "", "interval", "memory", "fit", "fallback", "basis")
    lines = ((*(str(row[key]) for key in sweep.keys), *_format_figures(row)) for row in rows)
    body = table("w" * len(sweep.keys) + "rlrrlrl", lines, header)
    return Group(title, Text(), body, *remarks(notes, sweep.warnings))


def _rank(row: Row) -> tuple[bool, bool, float]:
    return not row["pareto"], not row["fits"], row["latency_ms"] or 1e300


def _format_latency(row: Row) -> str:
    if row["latency_ms"] is None:
        return ""
    latency = format_ms(row["latency_ms"])
    return latency if row["complete"] else f"at least {latency}"


def _format_figures(row: Row) -> tuple[Cell, ...]:
    if row["error"]:
        return (text("failed", "red"),)
    ends = (format_number(row[end], 2) for end in ("low_ms", "high_ms") if row[end] is not None)
    return (
        _format_latency(row),
        text("*" if row["pareto"] else "", "green"),
        " to ".join(ends),
        "" if row["peak_bytes"] is None else format_bytes(row["peak_bytes"]),
        brief(row["fits"]),
        format_pct(row["fallback_pct"]),
        row["basis"],
    )
