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
    pluralise,
)
from placesim.lowering.search_space import StoredTensor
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
    """The whole screen, with the `top` ops that save or cost most."""
    title = text(f"{tiling.model} on {tiling.hardware}", "bold")
    changed = sum(op.verdict in _STYLES for op in tiling.ops)
    title.append_text(
        text(f"  {changed:,} of {pluralise(len(tiling.ops), 'op')} changed", "not bold dim")
    )
    folded = _folded(tiling.ops)
    shown = _most_telling(folded, top)
    return Group(
        title,
        Text(),
        table("lw", _headlines(tiling)),
        *uncounted(tiling.uncounted),
        *failures(tiling.failures),
        *_blocks(tiling, [each for each in folded if any(each is other for other in shown)]),
        *_rest(folded, shown),
        *_padding(tiling.tensors),
        *_configs(tiling, [each for each in shown if each[0].verdict in _STYLES]),
        *remarks(tiling.notes, tiling.warnings),
    )


def _headlines(tiling: Tiling) -> Iterator[tuple[Cell, Cell]]:
    latency_ms, default_ms = tiling.latency_ms or 0.0, tiling.default_ms or 0.0
    least = "" if tiling.complete else "at least "
    line = text(least + format_ms(latency_ms), "bold")
    if tiling.interval_ms:
        low, high = (format_number(end, 2) for end in tiling.interval_ms)
        line.append(f"  (interval {low} to {high} ms, basis {tiling.basis})", "not bold")
    yield "Planned", line
    if latency_ms != default_ms:
        line = text(f"{least}{format_ms(default_ms)}  (basis {tiling.default_basis})")
        line.append("; the plan" + _saving(default_ms - latency_ms, " saves", " adds"))
        line.append(f", or {abs(latency_ms / default_ms - 1):.0%}" if default_ms else "")
        if tiling.default_fits is False:
            line.append("; as it is, it ").append_text(verdict(False))
        yield tiling.baseline.title(), line
    if tiling.structure == "bag":
        failing = sum(op.chosen.fits is False for op in tiling.ops)
        said = f"{failing:,} of the ops do not fit" if failing else "each op fits by itself"
        yield "Fit", f"{said}; with no edges, the whole model's fit is unknown"
    if tiling.conversions:
        yield "Converts", conversions(tiling.conversions)
    yield from memory_lines(tiling.memory)


def _folded(ops: Sequence[TiledOp]) -> list[Repeats]:
    groups: dict[Hashable, list[TiledOp]] = defaultdict(list)
    for op in ops:
        if op.default.duration_ms or op.chosen.duration_ms or op.verdict == "pinned":
            ways = ((way.choice, f"{way.duration_ms or 0:.1e}") for way in (op.chosen, op.default))
            groups[_block(op), op.type, op.shape, *ways].append(op)
    return list(groups.values())


def _block(op: TiledOp) -> str:
    """'layers.*' for 'layers.3.mlp.up', and the outermost module where none is numbered."""
    numbered = re.match(r"(.*?[._])\d+(?:[._]|$)", op.module or "")
    return f"{numbered[1]}*" if numbered else (op.module or "").partition(".")[0]


def _most_telling(folded: Sequence[Repeats], top: int) -> list[Repeats]:
    """What is pinned or does not fit, what saves most, and for a quarter what costs most."""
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


def _blocks(tiling: Tiling, shown: Sequence[Repeats]) -> Iterator[RenderableType]:
    tensors = {each.name: each for each in tiling.tensors}
    groups: dict[str, list[Repeats]] = defaultdict(list)
    for ops in shown:
        groups[_block(ops[0])].append(ops)
    for block, group in groups.items():
        saved_ms = sum(op.saved_ms for op in tiling.ops if _block(op) == block)
        title = clip(block, 60) or ("Other ops" if len(groups) > 1 else "Ops")
        lines = (_op(ops, tiling.baseline, tensors.get(ops[0].output or "")) for ops in group)
        yield section(title + _saving(saved_ms) * (len(groups) > 1), *lines)


def _op(ops: Repeats, baseline: str, out: StoredTensor | None) -> RenderableType:
    op, is_changed = ops[0], ops[0].verdict in _STYLES
    title = text(clip(op.name, 28) + f" x{len(ops)}" * (len(ops) > 1), "bold")
    what = " ".join([clip(op.type, 30), *_described(op, out)])
    title.append_text(text(f"  {what}{_saving(sum(each.saved_ms for each in ops))}", "not bold"))
    ways = [
        ("chosen" if op.verdict == "changed" else op.verdict if is_changed else baseline, op.chosen)
    ]
    if is_changed or op.chosen.duration_ms != op.default.duration_ms:
        ways.append((baseline if is_changed else "before", op.default))
    others = [each for each in op.runners_up if each.choice != op.default.choice]
    ways += [("next", each) for each in others[: op.verdict != "default"]]
    rows = (
        _row(label, way, "dim" if at else _STYLES.get(op.verdict, ""))
        for at, (label, way) in enumerate(ways)
    )
    return Group(title, table("lrrw", rows))


def _described(op: TiledOp, out: StoredTensor | None) -> Iterator[str]:
    if op.shape:
        yield format_shape(op.shape)
    if out and out.device_shape:
        yield f"as {format_shape(out.device_shape)}"
    if out and out.tile_grid:
        yield f"in {'x'.join(map(str, out.tile_grid))} tiles"
        if out.recorded_shape == out.tile_grid:
            yield "as recorded"


def _row(label: str, way: Alternative, style: str) -> tuple[Cell, ...]:
    choice = text(way.choice, style)
    if not way.kernels and not way.duration_ms:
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


def _saving(saved_ms: float, gain: str = ", saves", loss: str = ", adds") -> str:
    verb = gain if saved_ms > 0 else loss
    return f"{verb} {format_ms(abs(saved_ms))}" if abs(saved_ms) > 1e-7 else ""


def _rest(folded: Sequence[Repeats], shown: Sequence[Repeats]) -> Iterator[RenderableType]:
    if rest := [op for ops in folded if not any(ops is each for each in shown) for op in ops]:
        time = format_ms(sum(op.chosen.duration_ms or 0.0 for op in rest))
        saving = _saving(sum(op.saved_ms for op in rest), " and save", " and add")
        yield Text()
        yield text(
            f"{pluralise(len(rest), 'other op')} take {time}{saving}. --top N shows more.",
            "dim",
        )


def _padding(tensors: Sequence[StoredTensor]) -> Iterator[RenderableType]:
    groups: dict[Hashable, list[StoredTensor]] = defaultdict(list)
    for each in tensors:
        if each.mostly_padding and not each.constant:
            groups[each.shape, each.layout, each.stored_bytes].append(each)
    ranked = sorted(
        groups.values(), key=lambda same: -sum(t.stored_bytes - t.logical_bytes for t in same)
    )
    rows = [
        (
            clip(first.name, 28) + f" x{len(same)}" * (len(same) > 1),
            format_shape(first.shape),
            first.layout,
            f"{format_bytes(first.logical_bytes)} in {format_bytes(first.stored_bytes)}",
            f"{first.padding_pct:.0f}% padding",
        )
        for same in ranked[:_MOST_PADDED]
        for first in same[:1]
    ]
    if rows:
        more = [text(f"{len(ranked) - len(rows):,} more are in --json.", "dim")] * (
            len(ranked) > len(rows)
        )
        yield section("Mostly padding", table("wwlrr", rows), *more)


def _configs(tiling: Tiling, changed: Sequence[Repeats]) -> Iterator[RenderableType]:
    chosen = [ops[0] for ops in changed if ops[0].chosen.config][:_MOST_CONFIGS]
    if chosen:
        code = [
            text(line, "dim" if line.startswith("#") else "")
            for op in chosen
            for line in (f"# {clip(op.name, 60)}", *str(op.chosen.config).split("\n"))
        ]
        title = f"{tiling.config_api} to paste (not compiled; --json has those of every op)"
        yield section(title, *code)
