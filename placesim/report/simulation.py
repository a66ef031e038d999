"""A simulation's result on one screen."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.text import Text

from placesim.formatting import (
    clip,
    format_bytes,
    format_ms,
    format_number,
    format_pct,
    format_shape,
    pluralise,
)
from placesim.ir import Activity
from placesim.report import jobs, placing, routes
from placesim.report.advice import what_to_change
from placesim.report.islands import off_target
from placesim.report.layout import Cell, as_string, remarks, section, table, text, uncounted
from placesim.report.memory import conversions, failures, memory_lines, verdict
from placesim.results.checks import why_fit_is_unknown
from placesim.results.placement import BestPlacement
from placesim.results.simulation import OpResult, Part, Result, whereabouts

if TYPE_CHECKING:
    from placesim.results.llm import LlmSearch, LlmSizing

_MOST_PARTS = 5
_MOST_OPS = 5
_MOST_SEGMENTS = 6
_BAR_WIDTH = 20
_BASES = {
    "spec": "peak rates and stated assumptions, not fitted",
    "fitted": "factors learnt from measurements; the 90% interval is from held-out error",
    "measured": "the time as the file recorded it",
}


def render(result: "Result | LlmSizing | LlmSearch", *, width: int = 100) -> str:
    """Return the screen that `placesim simulate` or `placesim llm` prints, as plain text."""
    if isinstance(result, Result):
        return as_string(page(result), width)
    from placesim.report import llm
    from placesim.results.llm import LlmSizing

    screen = llm.page(result) if isinstance(result, LlmSizing) else llm.search_page(result)
    return as_string(screen, width)


def page(result: Result) -> RenderableType:
    """Return the whole screen."""
    if isinstance(result, BestPlacement):
        return Group(_title(result), *placing.page(result, list(_headlines(result))))
    return Group(_title(result), *_body(result))


def _title(result: Result) -> Text:
    title = text(f"{result.model} on {result.hardware_label}", "bold")
    ops = pluralise(sum(not op.inserted for op in result.ops), "op")
    ops = f"{pluralise(len(result.by_model), 'model')}, {ops}" if result.by_model else ops
    title.append_text(text(f"  {ops}, policy {result.policy}", "not bold dim"))
    return title


def _body(result: Result) -> tuple[RenderableType, ...]:
    parts = [_breakdown(result), *_costliest(result)] if result.ops else []
    if result.ops:
        parts.append(placing.loads(result) if result.loads else off_target(result))
    return (
        Text(),
        table("lw", _headlines(result)),
        *jobs.by_model(result),
        *uncounted(result.uncounted),
        *failures(result.failures),
        *([_weights(result)] if result.cut_off and result.weights else []),
        *parts,
        *remarks(result.notes, result.warnings),
        *what_to_change(result),
    )


def _headlines(result: Result) -> Iterator[tuple[Cell, Cell]]:
    time, remark = latency(result)
    if result.latency_ms is None:
        yield "Latency", text(f"{time}: {remark}", "bold")
    else:
        yield "Latency", text(time, "bold").append(f"  ({remark})", "not bold")
    if result.period_ms is not None:
        yield "Period", placing.period(result.period_ms)
    yield "Basis", f"{result.basis}: {basis_in_words(result)}"
    yield from _route(result)
    if result.vendor_estimate_ms is not None:
        estimate = format_ms(result.vendor_estimate_ms)
        yield "Vendor", f"{estimate} by its own static estimate, without launches (vendor-estimate)"
    if bounds := [part for part in result.by_bound if (part.share_pct or 0) >= 2]:
        yield "Bound by", ", ".join(f"{part.name} {part.share_pct:.0f}%" for part in bounds)
    if result.conversions:
        yield "Converts", conversions(result.conversions)
    if result.activity:
        yield "Trace", _activity(result.activity)
    # An accelerator's own devices take turns with every other op, which tells nothing.
    is_one = result.target_label != result.target.upper()
    if len(result.segments) > 1 and not (result.is_op_table or is_one or result.by_model):
        shown = [f"{each.device} x{each.op_count}" for each in result.segments[:_MOST_SEGMENTS]]
        shown += ["..."] if len(result.segments) > _MOST_SEGMENTS else []
        yield "Segments", f"{len(result.segments):,}: {' > '.join(shown)}"
    yield from memory_lines(result.memory, result.failures)
    if result.memory and all(use.peak_bytes is None for use in result.memory):
        yield "Memory", "unknown without shapes"
    elif result.fits is None and result.complete:
        yield "", f"The fit is unknown, as {why_fit_is_unknown(result)}."


def _route(result: Result) -> Iterator[tuple[Cell, Cell]]:
    if result.route:
        why, *others = routes.explain(result.route)
        yield "Route", text(result.route.name, "bold").append_text(text(f", {why}", "not bold"))
        yield from (("", each) for each in others)


def _activity(seen: Activity) -> str:
    parts = {
        "compute": seen.compute_ms,
        "communication": seen.communication_ms,
        "idle": seen.idle_ms,
    }
    listed = " + ".join(f"{format_ms(ms)} {name}" for name, ms in parts.items() if ms)
    elapsed = f"{format_ms(seen.elapsed_ms)} = " if seen.elapsed_ms else ""
    hidden = seen.overlapped_ms and f"; compute hides {format_ms(seen.overlapped_ms)} more"
    return f"{elapsed}{listed}, as measured{hidden or ''}"


def basis_in_words(result: Result) -> str:
    """Say what a result's basis means."""
    if result.is_task_graph:
        return "the file's own costs, whose error is not known"
    meaning = _BASES.get(result.basis, "shares only; no op's time is predicted or measured")
    is_judged = result.basis == "spec" and result.interval_ms is not None
    return f"{meaning}; the interval is a judgement" if is_judged else meaning


def latency(result: Result) -> tuple[str, str]:
    """Return the latency as text, and a remark on how sure it is."""
    if result.latency_ms is None:
        return "unknown", "this plan gives shares, not times"
    time, remark = format_ms(result.latency_ms), "your own timing"
    if result.is_task_graph:
        remark = "from the first task's start to the last one's end"
    if not result.complete:
        cause = "the file is cut off" if result.cut_off else "some work is not counted"
        time, remark = f"at least {time}", f"a lower bound: {cause}"
    elif result.interval_ms:
        digits = 3 if result.basis == "measured" else 2
        low, high = (format_number(bound, digits) for bound in result.interval_ms)
        remark = f"interval {low} to {high} ms"
    if result.is_op_table:
        remark += "; a sum over ops with no edges"
    return time, remark


def _weights(result: Result) -> RenderableType:
    rows = (
        (
            each.device,
            format_bytes(each.stored_bytes),
            verdict(each.fits),
            format_ms(each.stream_ms),
        )
        for each in result.weights
    )
    header = ("device", "stored", "memory", "least time to read once")
    return section("Weights alone", table("lrlr", rows, header))


def _breakdown(result: Result) -> RenderableType:
    noun = "model" if result.is_op_table else "module"
    modules = _largest(result.by_module, noun)
    groups = {
        "By device": [] if result.loads else result.by_device,
        "By kind": [] if result.is_task_graph else _largest(result.by_kind, "kind"),
        f"By {noun}": modules if len(modules) > 1 and not result.by_model else [],
    }
    rows = [
        (text("" if index else title, "bold"), *_part(part))
        for title, parts in groups.items()
        for index, part in enumerate(parts)
    ]
    return Group(Text(), table("llrrrc", rows)) if rows else Group()


def _largest(parts: Sequence[Part], noun: str) -> Sequence[Part]:
    parts = [part for part in parts if part.op_count]
    if len(parts) <= _MOST_PARTS + 1:
        return parts
    return [*parts[:_MOST_PARTS], _merged(parts[_MOST_PARTS:], noun)]


def _merged(parts: Sequence[Part], noun: str) -> Part:
    timed, shared = parts[0].duration_ms is not None, parts[0].share_pct is not None
    return Part(
        name=f"{len(parts)} other {noun}s",
        op_count=sum(part.op_count for part in parts),
        duration_ms=sum(part.duration_ms or 0.0 for part in parts) if timed else None,
        share_pct=sum(part.share_pct or 0.0 for part in parts) if shared else None,
    )


def _part(part: Part) -> tuple[Cell, ...]:
    return (
        clip(part.name, 32),
        pluralise(part.op_count, "op") if part.op_count else "",
        "" if part.duration_ms is None else format_ms(part.duration_ms),
        format_pct(part.share_pct),
        text("#" * round((part.share_pct or 0) / 100 * _BAR_WIDTH), "blue"),
    )


def _costliest(result: Result) -> Iterator[RenderableType]:
    rows: list[Sequence[Cell]] = [[*row[:-1], text(row[-1], "dim")] for row in costliest(result)]
    if rows:
        yield section("Costliest ops", table("rwllw", rows))


def costliest(result: Result) -> Iterator[tuple[str, ...]]:
    """Return rows for the costliest ops. Equal ops, as in a transformer's layers, share a row."""
    groups: dict[Hashable, list[OpResult]] = defaultdict(list)
    for op in result.ops:
        if op.share_pct:
            groups[op.type, op.shape, op.pattern, op.device, f"{op.share_pct:.1e}"].append(op)
    ranked = sorted(groups.values(), key=lambda ops: -sum(op.share_pct or 0.0 for op in ops))
    return map(_ops_row, ranked[:_MOST_OPS])


def _ops_row(ops: list[OpResult]) -> tuple[str, ...]:
    op = ops[0]
    if op.duration_ms is None:
        cost = format_pct(sum(each.share_pct or 0.0 for each in ops))
    else:
        cost = format_ms(sum(each.duration_ms or 0.0 for each in ops))
    name, shape = (op.pattern, op.pattern_shape) if op.pattern else (op.type, op.shape)
    what = clip(name.removesuffix(".default"), 30) + (f" {format_shape(shape)}" if shape else "")
    what += f" x{len(ops)}" if len(ops) > 1 else ""
    return cost, what, op.device, op.bound or "", clip(whereabouts(op), 28)
