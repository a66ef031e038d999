"""A tiling as a layout review: the verdict, each choice beside the default, and code to paste."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from placesim.formatting import (
    clip,
    format_bytes,
    format_ms,
    format_number,
    format_shape,
    list_names,
    name_hardware,
    pluralise,
)
from placesim.lowering.tunable import StoredTensor
from placesim.report.layout import Cell, remarks, section, table, text, uncounted
from placesim.report.memory import conversions, failures, memory_lines, verdict
from placesim.results.tiling import Alternative, TiledOp, Tiling

_MOST_CONFIGS = 3
_MOST_PADDED = 6
_STYLES = {"changed": "green", "pinned": "cyan"}
_WHY_NOT = {
    "tie": "a tie",
    "slower": "slower",
    "neighbours": "costs its neighbours more",
    "does not fit": "does not fit",
}

Repeats = Sequence[TiledOp]
"""Ops that are alike in all but their names, as in each layer of a transformer."""


def page(tiling: Tiling, top: int) -> RenderableType:
    """Return the whole page, with the `top` ops that save or cost most."""
    title = text(f"{tiling.model} on {name_hardware(tiling.hardware, tiling.product)}", "bold")
    changed = sum(op.verdict in _STYLES for op in tiling.ops)
    title.append_text(
        text(f"  {changed:,} of {pluralise(len(tiling.ops), 'op')} changed", "not bold dim")
    )
    folded = _group_repeats(tiling.ops)
    shown = _choose_shown(folded, top)
    return Group(
        title,
        Text(),
        table("lw", _list_headlines(tiling)),
        *uncounted(tiling.uncounted),
        *failures(tiling.failures),
        *_render_rewrites(tiling),
        *_render_blocks(tiling, [each for each in folded if any(each is other for other in shown)]),
        *_summarise_rest(folded, shown),
        *_render_padding(tiling.tensors),
        *_render_configs(tiling, [each for each in shown if each[0].verdict in _STYLES]),
        *remarks(tiling.notes, tiling.warnings),
    )


def _list_headlines(tiling: Tiling) -> Iterator[tuple[Cell, Cell]]:
    latency_ms, default_ms = tiling.latency_ms or 0.0, tiling.default_ms or 0.0
    least = "" if tiling.complete else "at least "
    line = text(least + format_ms(latency_ms), "bold")
    if tiling.interval_ms:
        low, high = (format_number(end, 2) for end in tiling.interval_ms)
        line.append(f"  (interval {low} to {high} ms, basis {tiling.basis})", "not bold")
    yield "Planned", line
    if latency_ms != default_ms:
        line = text(f"{least}{format_ms(default_ms)}  (basis {tiling.default_basis})")
        line.append("; the plan" + _format_saving(default_ms - latency_ms, " saves", " adds"))
        line.append(f", or {abs(latency_ms / default_ms - 1):.0%}" if default_ms else "")
        if tiling.default_fits is False:
            line.append("; as it is, it ").append_text(verdict(False))
        yield tiling.baseline.title(), line
    if rewritten := sum(op.rewritten for op in tiling.ops):
        gain_ms, ops = tiling.rewrites_saved_ms, pluralise(rewritten, "op")
        rest_ms = default_ms - latency_ms - gain_ms
        own = _format_saving(gain_ms, "saves", "adds") or "saves nothing"
        rest = _format_saving(rest_ms, "; the layouts of the others save", "; the others add")
        yield "Rewrites", f"rewriting and laying out {ops} {own}{rest}"
    if tiling.is_op_table:
        failing = sum(op.chosen.fits is False for op in tiling.ops)
        said = f"{failing:,} of the ops do not fit" if failing else "each op fits by itself"
        yield "Fit", f"{said}; with no edges, the whole model's fit is unknown"
    if tiling.conversions:
        yield "Converts", conversions(tiling.conversions)
    yield from memory_lines(tiling.memory, tiling.failures)


def _render_rewrites(tiling: Tiling) -> Iterator[RenderableType]:
    if rows := [(f"x{each.count:,}", each.change) for each in tiling.rewrites]:
        yield section("Rewrites to make in the model's code", table("rw", rows))


def _group_repeats(ops: Sequence[TiledOp]) -> list[Repeats]:
    groups: dict[Hashable, list[TiledOp]] = defaultdict(list)
    for op in ops:
        if op.default.duration_ms or op.chosen.duration_ms or op.verdict == "pinned":
            ways = ((way.choice, f"{way.duration_ms or 0:.1e}") for way in (op.chosen, op.default))
            groups[_name_block(op), op.type, op.shape, *ways].append(op)
    return list(groups.values())


def _name_block(op: TiledOp) -> str:
    """Return 'layers.*' for 'layers.3.mlp.up', and the outermost module where none is numbered."""
    numbered = re.match(r"(.*?[._])\d+(?:[._]|$)", op.module or "")
    return f"{numbered[1]}*" if numbered else (op.module or "").partition(".")[0]


def _choose_shown(folded: Sequence[Repeats], top: int) -> list[Repeats]:
    """Return what is pinned or does not fit, what saves most, and for a quarter the costliest."""
    urgent = [
        ops
        for ops in folded
        if ops[0].verdict == "pinned" or False in (ops[0].chosen.fits, ops[0].default.fits)
    ]
    saving = [ops for ops in folded if ops[0].saved_ms > 0 or ops[0].verdict == "changed"]
    saving.sort(key=lambda ops: -sum(op.saved_ms for op in ops))
    costly = sorted(folded, key=lambda ops: -sum(op.chosen.duration_ms or 0.0 for op in ops))
    ranked = {ops[0].name: ops for ops in (*urgent, *saving[: top - top // 4], *costly)}
    return list(ranked.values())[:top]


def _render_blocks(tiling: Tiling, shown: Sequence[Repeats]) -> Iterator[RenderableType]:
    tensors = {each.name: each for each in tiling.tensors}
    groups: dict[str, list[Repeats]] = defaultdict(list)
    for ops in shown:
        groups[_name_block(ops[0])].append(ops)
    for block, group in groups.items():
        saved_ms = sum(op.saved_ms for op in tiling.ops if _name_block(op) == block)
        title = clip(block, 60) or ("Other ops" if len(groups) > 1 else "Ops")
        lines = (
            _render_op(ops, tiling.baseline, tensors.get(ops[0].output or "")) for ops in group
        )
        yield section(title + _format_saving(saved_ms) if len(groups) > 1 else title, *lines)


def _render_op(ops: Repeats, baseline: str, out: StoredTensor | None) -> RenderableType:
    op, is_changed = ops[0], ops[0].verdict in _STYLES
    title = text(_format_name(op.name, len(ops)), "bold")
    what = " ".join([clip(op.type, 30), *_describe_output(op, out)])
    if devices := [*dict.fromkeys(each.device for each in ops if each.device)]:
        what += f" on {list_names(devices, 2)}"
    title.append_text(
        text(f"  {what}{_format_saving(sum(each.saved_ms for each in ops))}", "not bold")
    )
    ways = [
        ("chosen" if op.verdict == "changed" else op.verdict if is_changed else baseline, op.chosen)
    ]
    if is_changed or op.chosen.duration_ms != op.default.duration_ms:
        ways.append((baseline if is_changed else "before", op.default))
    others = [each for each in op.runners_up if each.choice != op.default.choice]
    if others and op.verdict != "default":
        ways.append(("next", others[0]))
    rows = (
        _make_row(label, way, "dim" if at else _STYLES.get(op.verdict, ""))
        for at, (label, way) in enumerate(ways)
    )
    return Group(title, table("lrrw", rows))


def _describe_output(op: TiledOp, out: StoredTensor | None) -> Iterator[str]:
    if op.shape:
        yield format_shape(op.shape)
    if out and out.device_shape:
        yield f"as {format_shape(out.device_shape)}"
    if out and out.tile_grid:
        yield f"in {'x'.join(map(str, out.tile_grid))} tiles"
        if out.recorded_shape == out.tile_grid:
            yield "as recorded"


def _make_row(label: str, way: Alternative, style: str) -> tuple[Cell, ...]:
    choice = text(way.choice, style)
    if not way.choice:
        choice.append("no such op")
    elif not way.kernels and not way.duration_ms:
        choice.append(", with nothing left to do")
    elif way.program and way.program not in way.choice:
        choice.append(f", which is {way.program} on {pluralise(way.cores or 1, 'core')}")
    if way.why_not:
        choice.append(f"  ({_WHY_NOT[way.why_not]})")
    elif way.fits is False:
        choice.append("  ").append_text(verdict(False))
    is_known = way.buffer and way.on_chip_bytes is not None
    size = f"{way.buffer} {format_bytes(way.on_chip_bytes or 0):>9}" if is_known else ""
    time = f"{format_ms(way.duration_ms or 0.0):>10}"
    return text(f"  {label:8}", style), text(time, style), text(size, style), choice


def _format_name(name: str, count: int) -> str:
    return f"{clip(name, 28)} x{count}" if count > 1 else clip(name, 28)


def _format_saving(saved_ms: float, gain: str = ", saves", loss: str = ", adds") -> str:
    verb = gain if saved_ms > 0 else loss
    return f"{verb} {format_ms(abs(saved_ms))}" if abs(saved_ms) > 1e-7 else ""


def _summarise_rest(
    folded: Sequence[Repeats], shown: Sequence[Repeats]
) -> Iterator[RenderableType]:
    if rest := [op for ops in folded if not any(ops is each for each in shown) for op in ops]:
        time = format_ms(sum(op.chosen.duration_ms or 0.0 for op in rest))
        saving = _format_saving(sum(op.saved_ms for op in rest), " and save", " and add")
        yield Text()
        yield text(
            f"{pluralise(len(rest), 'other op')} take {time}{saving}. --top N shows more.",
            "dim",
        )


def _render_padding(tensors: Sequence[StoredTensor]) -> Iterator[RenderableType]:
    groups: dict[Hashable, list[StoredTensor]] = defaultdict(list)
    for each in tensors:
        if each.mostly_padding and not each.constant:
            groups[each.shape, each.layout, each.stored_bytes].append(each)
    ranked = sorted(
        groups.values(), key=lambda same: -sum(t.stored_bytes - t.logical_bytes for t in same)
    )
    rows = [
        (
            _format_name(first.name, len(same)),
            format_shape(first.shape),
            first.layout,
            f"{format_bytes(first.logical_bytes)} in {format_bytes(first.stored_bytes)}",
            f"{first.padding_pct:.0f}% padding",
        )
        for same in ranked[:_MOST_PADDED]
        for first in same[:1]
    ]
    if rows:
        hidden = len(ranked) - len(rows)
        more = [text(f"{hidden:,} more are in --json.", "dim")] if hidden else []
        yield section("Mostly padding", table("wwlrr", rows), *more)


def _render_configs(tiling: Tiling, changed: Sequence[Repeats]) -> Iterator[RenderableType]:
    chosen = [ops[0] for ops in changed if ops[0].chosen.config][:_MOST_CONFIGS]
    if chosen:
        code = [
            text(line, "dim" if line.startswith("#") else "")
            for op in chosen
            for line in (f"# {clip(op.name, 60)}", *str(op.chosen.config).split("\n"))
        ]
        title = f"{tiling.config_api} to paste (not compiled; --json has those of every op)"
        yield section(title, *code)
