"""The page's tables, column by column. Each distinct cell is worded once, which keeps it small."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple, TypedDict

from placesim.formatting import (
    clip,
    format_bytes,
    format_number,
    format_pct,
    format_shape,
    format_value,
    printable,
)
from placesim.hardware import Figure, Profile
from placesim.lowering.tunable import StoredTensor
from placesim.pipeline import Run
from placesim.results.multi_device_run import SystemRun
from placesim.results.simulation import OpResult, Result, whereabouts
from placesim.results.tiling import TiledOp, Tiling

_MOST_CONFIGS = 5
_LONGEST_CELL = 400
_TIMINGS = "the fit's timings"


class Cited(NamedTuple):
    """The figures of a chip or a system by their keys, and the sources that they name."""

    name: str
    figures: Mapping[str, Figure]
    sources: Mapping[str, str]


class Column(TypedDict):
    """A column whose row i shows `texts[rows[i]]`.

    It sorts by `keys[rows[i]]` if there are keys, and otherwise by its text.
    """

    title: str
    texts: list[str]
    keys: list[float | None] | None
    rows: list[int]


def ops(result: Result, tiling: Tiling | None) -> list[Column]:
    """Return a table of every op, in order, with what `tile` would make of it."""
    rows = result.ops
    tiled = {op.name: op for op in tiling.ops} if tiling and tiling.config_api else {}
    plans = [tiled.get(op.name) for op in rows]
    changed = [each if each and each.verdict == "changed" else None for each in plans]
    return _drop_empty(
        _make_number_column("#", range(1, len(rows) + 1), str),
        _make_text_column("Op", (op.name for op in rows)),
        _make_text_column(
            "Where", (None if (w := whereabouts(op)) == op.name else w for op in rows)
        ),
        _make_text_column(
            "Type", (op.kind if op.inserted else op.pattern or op.type for op in rows)
        ),
        _make_shape_column(op.shape for op in rows),
        _make_text_column("Device", (op.device for op in rows)),
        _make_number_column("ms", (op.duration_ms for op in rows), format_number),
        _make_number_column("Share", (op.share_pct for op in rows), format_pct),
        _make_text_column("Bound by", (None if op.fused_into else op.bound for op in rows)),
        _make_number_column(
            "Saves ms", (each.saved_ms if each else None for each in changed), format_number
        ),
        _make_text_column(
            "If planned as", (each.chosen.choice if each else None for each in changed)
        ),
        _make_text_column("Why", map(_explain_placement, rows)),
    )


def tensors(tiling: Tiling) -> list[Column]:
    """Return a table of every tensor as it is stored, and as it is planned where that differs."""
    rows, planned = (
        tiling.default_tensors,
        {each.name: _describe_storage(each) for each in tiling.tensors},
    )
    return _drop_empty(
        _make_text_column("Tensor", (each.name for each in rows)),
        _make_shape_column(each.shape for each in rows),
        _make_text_column("Type", (f"{t.dtype} constant" if t.constant else t.dtype for t in rows)),
        _make_text_column("Layout", map(_describe_storage, rows)),
        _make_number_column("Values", (each.logical_bytes for each in rows), format_bytes),
        _make_number_column("Stored", (each.stored_bytes for each in rows), format_bytes),
        _make_number_column("Padding", (each.padding_pct or None for each in rows), format_pct),
        _make_number_column("A bank", (each.bank_bytes for each in rows), format_bytes),
        _make_text_column(
            "Planned",
            (new if (new := planned.get(e.name)) != _describe_storage(e) else None for e in rows),
        ),
    )


def cite(run: Run) -> Cited:
    """Return what a run rests on: a chip's profile, or a system's and those of its busy members."""
    if not isinstance(run, SystemRun):
        return _cite_chip(run.profile)
    found, texts = dict(run.system.figures), dict(run.system.sources)
    for member, chip in run.busy_members.items():
        _, own, own_texts = _cite_chip(chip.profile)
        # Two profiles may give one key to different sources.
        keys = {
            key: key if texts.get(key, text) == text else f"{member}.{key}"
            for key, text in own_texts.items()
        }
        texts |= {keys[key]: text for key, text in own_texts.items()}
        for key, each in own.items():
            found[f"{member}.{key}"] = replace(
                each, source=keys.get(each.source or "", each.source)
            )
    return Cited(run.system.name, found, texts)


def _cite_chip(profile: Profile) -> Cited:
    data = profile.fit.data if profile.fit and profile.fit.enabled else []
    timings = "; ".join(dict.fromkeys(each.repository or each.path for each in data))
    return Cited(
        profile.name, profile.figures, profile.sources | ({_TIMINGS: timings} if timings else {})
    )


def figures(hardware: Cited) -> list[Column]:
    """Return the figures that have a source, the changed and the assumed ones first."""
    cited = [(key, each) for key, each in hardware.figures.items() if each.source]
    cited.sort(key=lambda pair: (pair[1].source != "override", pair[1].source != "assumption"))
    return _drop_empty(
        _make_text_column("Figure", (key for key, _ in cited)),
        _make_text_column("Value", (format_value(each.value, ",") for _, each in cited)),
        _make_text_column("Source", (each.source for _, each in cited)),
        _make_text_column("Note", (each.note for _, each in cited)),
    )


def sources(hardware: Cited) -> dict[str, str]:
    """Return the sources that some figure cites, and the measurements of each fit."""
    cited = {figure.source for figure in hardware.figures.values()}
    return {k: text for k, text in hardware.sources.items() if k in cited or k.endswith(_TIMINGS)}


def configs(tiling: Tiling) -> list[tuple[TiledOp, int, float]]:
    """Return the changed configs that save most, each with its op count and its saving."""
    groups: dict[str, list[TiledOp]] = {}
    for op in tiling.ops:
        if op.verdict == "changed" and op.chosen.config:
            groups.setdefault(op.chosen.config, []).append(op)
    found = [(ops[0], len(ops), sum(op.saved_ms for op in ops)) for ops in groups.values()]
    return sorted(found, key=lambda each: -each[2])[:_MOST_CONFIGS]


def _explain_placement(op: OpResult) -> str:
    return f"fused into {op.fused_into}" if op.fused_into else op.reason.removeprefix("supported; ")


def _describe_storage(tensor: StoredTensor) -> str:
    grid = f" {'x'.join(map(str, tensor.shard_grid))}" if tensor.shard_grid else ""
    sharding = f", {tensor.sharding}{grid}" if tensor.sharding else ""
    return f"{tensor.layout} in {tensor.memory}{sharding}"


def _drop_empty(*columns: Column) -> list[Column]:
    return [column for column in columns if any(column["texts"])]


def _make_text_column(title: str, values: Iterable[str | None]) -> Column:
    return _make_column(
        title,
        values,
        lambda text: clip(printable(text), _LONGEST_CELL),
        None,
    )


def _make_number_column(
    title: str, values: Iterable[float | None], format_cell: Callable[[Any], str]
) -> Column:
    rounded = (float(f"{each:.6g}") if isinstance(each, float) else each for each in values)
    return _make_column(title, rounded, format_cell, lambda number: number)


def _make_shape_column(values: Iterable[Sequence[int] | None]) -> Column:
    return _make_column("Shape", values, format_shape, prod)


def _make_column(
    title: str,
    values: Iterable[Any],
    format_cell: Callable[[Any], str],
    key: Callable[[Any], float] | None,
) -> Column:
    distinct: dict[Any, int] = {}
    rows = [distinct.setdefault(each, len(distinct)) for each in values]
    return Column(
        title=title,
        texts=["" if each is None else format_cell(each) for each in distinct],
        keys=[None if each is None else key(each) for each in distinct] if key else None,
        rows=rows,
    )
