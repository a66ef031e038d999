"""A simulation's result on one screen."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from placesim import words
from placesim.analysis.result import MemoryUse, OpResult, Part, Result
from placesim.report.islands import off_target
from placesim.report.layout import Cell, as_string, clipped, remarks, section, table, text

_MOST_KINDS = 5
_MOST_OPS = 5
_MOST_SEGMENTS = 6
_BAR_WIDTH = 20
_BASES = {"spec": "peak rates and stated assumptions, not fitted; the interval is a judgement"}


def render(result: Result, *, width: int = 100) -> str:
    """The screen that `placesim simulate` prints, as plain text."""
    return as_string(page(result), width)


def page(result: Result) -> RenderableType:
    """The whole screen."""
    title = text(f"{result.model} on {result.hardware}", "bold")
    title.append_text(
        text(f"  {words.count(len(result.ops), 'op')}, policy {result.policy}", "not bold dim")
    )
    return Group(
        title,
        Text(),
        table("lw", _headlines(result)),
        _breakdown(result),
        *_costliest(result),
        off_target(result),
        *remarks(result.notes, result.warnings),
    )


def _headlines(result: Result) -> Iterator[tuple[Cell, Cell]]:
    if result.latency_ms is None:
        yield "Latency", text("unknown: this plan gives shares, not times", "bold")
    else:
        latency = text(words.milliseconds(result.latency_ms), "bold")
        if result.interval_ms:
            low, high = (words.figure(bound, 2) for bound in result.interval_ms)
            latency.append(f"  (interval {low} to {high} ms)", "not bold")
        else:
            latency.append("  (your own timing)", "not bold")
        yield "Latency", latency
    meaning = _BASES.get(result.basis, "shares only; no op's time is predicted or measured")
    yield "Basis", f"{result.basis}: {meaning}"
    if result.vendor_estimate_ms is not None:
        estimate = words.milliseconds(result.vendor_estimate_ms)
        yield "Vendor", f"{estimate} by its own static estimate, without launches (vendor-estimate)"
    if bounds := [part for part in result.by_bound if (part.share_pct or 0) >= 2]:
        yield "Bound by", ", ".join(f"{part.name} {part.share_pct:.0f}%" for part in bounds)
    if len(result.segments) > 1:
        shown = [f"{each.device} x{each.op_count}" for each in result.segments[:_MOST_SEGMENTS]]
        shown += ["..."] * (len(result.segments) > _MOST_SEGMENTS)
        yield "Segments", f"{len(result.segments):,}: {' > '.join(shown)}"
    used = [use for use in result.memory if use.peak_bytes]
    for index, use in enumerate(used):
        yield "" if index else "Memory", _memory(use)
    if all(use.peak_bytes is None for use in result.memory):
        yield "Memory", "unknown without shapes"


def _memory(use: MemoryUse) -> Text:
    line = text(
        f"{use.device} {use.level}: peak {words.size(use.peak_bytes or 0)} of "
        f"{words.size(use.capacity_bytes)}, "
    )
    return line.append("fits", "green") if use.fits else line.append("DOES NOT FIT", "bold red")


def _breakdown(result: Result) -> RenderableType:
    kinds = [part for part in result.by_kind if part.op_count]
    if len(kinds) > _MOST_KINDS + 1:
        kinds[_MOST_KINDS:] = [_merged(kinds[_MOST_KINDS:])]
    rows = [
        (text("" if index else title, "bold"), *_part(part))
        for title, parts in (("By device", result.by_device), ("By kind", kinds))
        for index, part in enumerate(parts)
    ]
    return Group(Text(), table("llrrrc", rows))


def _merged(parts: Sequence[Part]) -> Part:
    timed, shared = parts[0].duration_ms is not None, parts[0].share_pct is not None
    return Part(
        name=f"{len(parts)} other kinds",
        op_count=sum(part.op_count for part in parts),
        duration_ms=sum(part.duration_ms or 0.0 for part in parts) if timed else None,
        share_pct=sum(part.share_pct or 0.0 for part in parts) if shared else None,
    )


def _part(part: Part) -> tuple[Cell, ...]:
    return (
        part.name,
        words.count(part.op_count, "op") if part.op_count else "",
        "" if part.duration_ms is None else words.milliseconds(part.duration_ms),
        words.percent(part.share_pct),
        text("#" * round((part.share_pct or 0) / 100 * _BAR_WIDTH), "blue"),
    )


def _costliest(result: Result) -> Iterator[RenderableType]:
    """Repeats of one op, as in each layer of a transformer, share a row."""
    groups: dict[Hashable, list[OpResult]] = defaultdict(list)
    for op in result.ops:
        if op.share_pct:
            groups[op.type, op.shape, op.device, f"{op.share_pct:.1e}"].append(op)
    ranked = sorted(groups.values(), key=lambda ops: -sum(op.share_pct or 0.0 for op in ops))
    rows = [_ops_row(ops) for ops in ranked[:_MOST_OPS]]
    if rows:
        yield section("Costliest ops", table("rwllw", rows))


def _ops_row(ops: list[OpResult]) -> tuple[Cell, ...]:
    op = ops[0]
    if op.duration_ms is None:
        cost = words.percent(sum(each.share_pct or 0.0 for each in ops))
    else:
        cost = words.milliseconds(sum(each.duration_ms or 0.0 for each in ops))
    what = clipped(op.type, 30) + (f" {words.shape(op.shape)}" if op.shape else "")
    what += f" x{len(ops)}" if len(ops) > 1 else ""
    return cost, what, op.device, op.bound or "", text(clipped(op.label or op.name, 28), "dim")
