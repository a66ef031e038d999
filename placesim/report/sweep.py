"""A sweep on one screen."""

from rich.console import Group, RenderableType
from rich.text import Text

from placesim import words
from placesim.analysis.whatifs.grid import Row, Sweep
from placesim.report.layout import Cell, remarks, table, text
from placesim.report.memory import brief

_MOST_ROWS = 32
_BEST_ROWS = 12


def page(sweep: Sweep) -> RenderableType:
    """Every row of a small sweep. Of a large one, the Pareto front and then the fastest."""
    title = text(sweep.model, "bold")
    resumed = f", {sweep.resumed:,} of them from the file" * bool(sweep.resumed)
    title.append_text(
        text(f"  {words.count(len(sweep.rows), 'scenario')}{resumed}", "not bold dim")
    )
    rows, notes = list(sweep.rows), []
    if len(rows) > _MOST_ROWS:
        rows.sort(key=lambda row: (not row["pareto"], not row["fits"], row["latency_ms"] or 1e300))
        rows = rows[:_BEST_ROWS]
        notes.append(f"These are the best {_BEST_ROWS}. -o and --json have all the rows.")
    if any(row["pareto"] for row in rows):
        notes.append(
            "* is on the Pareto front: no other that fits beats it in both time and memory."
        )
    header = (*sweep.keys, "latency", "", "interval", "memory", "fit", "fallback", "basis")
    lines = ((*(str(row[key]) for key in sweep.keys), *_figures(row)) for row in rows)
    body = table("w" * len(sweep.keys) + "rlrrlrl", lines, header)
    return Group(title, Text(), body, *remarks(notes, sweep.warnings))


def _figures(row: Row) -> tuple[Cell, ...]:
    if row["error"]:
        return (text("failed", "red"),)
    ends = (words.figure(row[end], 2) for end in ("low_ms", "high_ms") if row[end] is not None)
    return (
        "" if row["latency_ms"] is None else words.milliseconds(row["latency_ms"]),
        text("*" * row["pareto"], "green"),
        " to ".join(ends),
        "" if row["peak_bytes"] is None else words.size(row["peak_bytes"]),
        brief(row["fits"]),
        words.percent(row["fallback_pct"]),
        row["basis"],
    )
