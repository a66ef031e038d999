"""Several options at once: a comparison's intervals, and a sweep's trade of time for memory."""

from collections.abc import Sequence

from placesim.formatting import pluralise
from placesim.plots import style
from placesim.plots.style import LITERAL, Axes
from placesim.results.comparison import Comparison
from placesim.results.sweep import Row, Sweep

_FAILED = {"color": style.RED, "marker": "x"}
_UNKNOWN = {"color": style.GREY, "marker": "^"}
_MOST_NAMED = 24
_LOGARITHMIC_FROM = 20


def latencies(comparison: Comparison, ax: Axes | None = None) -> Axes:
    """Draw each row's planned latency with its interval, and its default one if that differs."""
    rows = [row for row in comparison.rows if row.planned_ms]
    rows.sort(key=lambda row: (row.rank is None, row.planned_ms))
    ax = style.axes_of(ax, 8, 1.4 + 0.35 * len(rows))
    if not rows:
        return style.blank(ax, "Latency", "No row has a time.")
    for y, row in enumerate(rows):
        colour = style.BLUE if row.rank else style.GREY
        ends_ms = row.interval_ms or ()
        ax.plot(ends_ms, [y] * len(ends_ms), color=colour, alpha=0.35, lw=7)
        ax.plot(row.planned_ms, y, "o" if row.complete else ">", color=colour)
        if row.plan:
            ax.plot(row.default_ms, y, "o", color=colour, fillstyle="none")
    names = [
        style.label(row.name)
        + ("" if row.rank else " (not ranked)" if row.complete else " (at least)")
        for row in rows
    ]
    ax.set_yticks(range(len(rows)), names, **LITERAL)
    ax.set(xscale="log", ylim=(len(rows) - 0.5, -0.5))
    style.plain_ticks(ax.xaxis)
    ax.grid(axis="x", alpha=0.2)
    keys = [
        *ax.plot([], [], "o", color=style.BLUE, label="planned"),
        *ax.plot([], [], "o", color=style.BLUE, fillstyle="none", label="default"),
        *ax.plot([], [], color=style.BLUE, alpha=0.35, lw=7, label="interval"),
    ]
    style.legend(ax, {}, keys)
    return style.titled(ax, "Latency", "ms")


def pareto(sweep: Sweep, ax: Axes | None = None) -> Axes:
    """Draw latency against peak memory, and mark the scenarios that no other beats in both."""
    ax = style.axes_of(ax, 8, 4.4)
    rows = [row for row in sweep.rows if row["latency_ms"] and row["peak_bytes"]]
    if not rows:
        return style.blank(ax, "Latency against memory", "No scenario has both.")
    unit, scale = style.unit_of(max(row["peak_bytes"] for row in rows))
    front = {(row["peak_bytes"] / scale, row["latency_ms"]) for row in rows if row["pareto"]}
    keys = []
    for name, members, look in (
        ("beaten", [r for r in rows if r["fits"] and not r["pareto"]], {"color": style.GREY}),
        ("does not fit", [r for r in rows if r["fits"] is False], _FAILED),
        ("incomplete, or fit unknown", [r for r in rows if r["fits"] is None], _UNKNOWN),
    ):
        points = [row["peak_bytes"] / scale for row in members], [r["latency_ms"] for r in members]
        keys += [ax.scatter(*points, 20, alpha=0.6, label=name, **look)] if members else []
    if front:
        xs, ys = zip(*sorted(front), strict=True)
        keys += ax.plot(
            xs, ys, "o-", color=style.BLUE, drawstyle="steps-post", label="Pareto front"
        )
    for key, axis, set_scale in (
        ("peak_bytes", ax.xaxis, ax.set_xscale),
        ("latency_ms", ax.yaxis, ax.set_yscale),
    ):
        if max(row[key] for row in rows) > _LOGARITHMIC_FROM * min(row[key] for row in rows):
            set_scale("log")
            style.plain_ticks(axis)
    ax.margins(0.12)
    _label_points(ax, sweep, [(row["peak_bytes"] / scale, row) for row in rows])
    ax.grid(alpha=0.2)
    style.legend(ax, {}, keys)
    title = f"{style.label(sweep.model)}: {pluralise(len(rows), 'scenario')}"
    return style.titled(ax, title, f"peak memory ({unit})", "latency (ms)")


def _label_points(ax: Axes, sweep: Sweep, points: Sequence[tuple[float, Row]]) -> None:
    """Label the front's points first, and then others, wherever a name has room."""
    ax.autoscale_view()
    placed = (ax.transScale + ax.transLimits).transform
    taken: list[tuple[float, float]] = []
    for memory, row in sorted(points, key=lambda point: not point[1]["pareto"]):
        x, y = placed((memory, row["latency_ms"]))
        is_wanted = row["pareto"] or len(points) <= _MOST_NAMED
        if is_wanted and all(abs(x - near) > 0.45 or abs(y - high) > 0.045 for near, high in taken):
            taken.append((x, y))
            side, ink = "left" if x < 0.6 else "right", style.INK if row["pareto"] else style.GREY
            look = {"textcoords": "offset points", "size": 7.5, "ha": side, "color": ink, **LITERAL}
            name = style.label(" ".join(f"{key}={row[key]}" for key in sweep.keys), 60)
            ax.annotate(name, (memory, row["latency_ms"]), (0, -12), **look).set_in_layout(False)
