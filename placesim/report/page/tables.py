"""The page's tables, column by column. Each distinct cell is worded once, which keeps it small."""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, TypedDict

from placesim.formatting import (
    clip,
    format_bytes,
    format_number,
    format_pct,
    format_shape,
    format_value,
    printable,
)
from placesim.hardware import Profile
from placesim.lowering.tunable import StoredTensor
from placesim.results.simulation import OpResult, Result, whereabouts
from placesim.results.tiling import TiledOp, Tiling

_MOST_CONFIGS = 5
_LONGEST_CELL = 400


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
    return _filled(
        _numbers("#", range(1, len(rows) + 1), str),
        _texts("Op", (op.name for op in rows)),
        _texts("Where", (None if (w := whereabouts(op)) == op.name else w for op in rows)),
        _texts("Type", (op.kind if op.inserted else op.type for op in rows)),
        _shapes(op.shape for op in rows),
        _texts("Device", (op.device for op in rows)),
        _numbers("ms", (op.duration_ms for op in rows), format_number),
        _numbers("Share", (op.share_pct for op in rows), format_pct),
        _texts("Bound by", (None if op.fused_into else op.bound for op in rows)),
        _numbers("Saves ms", (each.saved_ms if each else None for each in changed), format_number),
        _texts("If planned as", (each.chosen.choice if each else None for each in changed)),
        _texts("Why", map(_why, rows)),
    )


def tensors(tiling: Tiling) -> list[Column]:
    """Return a table of every tensor as it is stored, and as it is planned where that differs."""
    rows, planned = tiling.default_tensors, {each.name: _place(each) for each in tiling.tensors}
    return _filled(
        _texts("Tensor", (each.name for each in rows)),
        _shapes(each.shape for each in rows),
        _texts("Type", (f"{t.dtype} constant" if t.constant else t.dtype for t in rows)),
        _texts("Layout", map(_place, rows)),
        _numbers("Values", (each.logical_bytes for each in rows), format_bytes),
        _numbers("Stored", (each.stored_bytes for each in rows), format_bytes),
        _numbers("Padding", (each.padding_pct or None for each in rows), format_pct),
        _numbers("A bank", (each.bank_bytes for each in rows), format_bytes),
        _texts(
            "Planned", (new if (new := planned.get(e.name)) != _place(e) else None for e in rows)
        ),
    )


def figures(profile: Profile) -> list[Column]:
    """Return the profile's figures that have a source, the changed and the assumed ones first."""
    cited = [(key, each) for key, each in profile.figures.items() if each.source]
    cited.sort(key=lambda pair: (pair[1].source != "override", pair[1].source != "assumption"))
    return _filled(
        _texts("Figure", (key for key, _ in cited)),
        _texts("Value", (format_value(each.value, ",") for _, each in cited)),
        _texts("Source", (each.source for _, each in cited)),
        _texts("Note", (each.note for _, each in cited)),
    )


def sources(profile: Profile) -> dict[str, str]:
    """Return the sources that some figure cites, and then the measurements of the fit."""
    cited = {figure.source for figure in profile.figures.values()}
    found = {key: text for key, text in profile.sources.items() if key in cited}
    data = profile.fit.data if profile.fit and profile.fit.enabled else []
    timings = "; ".join(dict.fromkeys(each.repository or each.path for each in data))
    return found | ({"the fit's timings": timings} if timings else {})


def configs(tiling: Tiling) -> list[tuple[TiledOp, int, float]]:
    """Return the changed configs that save most, each with its op count and its saving."""
    groups: dict[str, list[TiledOp]] = {}
    for op in tiling.ops:
        if op.verdict == "changed" and op.chosen.config:
            groups.setdefault(op.chosen.config, []).append(op)
    found = [(ops[0], len(ops), sum(op.saved_ms for op in ops)) for ops in groups.values()]
    return sorted(found, key=lambda each: -each[2])[:_MOST_CONFIGS]


def _why(op: OpResult) -> str:
    return f"fused into {op.fused_into}" if op.fused_into else op.reason.removeprefix("supported; ")


def _place(tensor: StoredTensor) -> str:
    grid = f" {'x'.join(map(str, tensor.shard_grid))}" if tensor.shard_grid else ""
    sharding = f", {tensor.sharding}{grid}" if tensor.sharding else ""
    return f"{tensor.layout} in {tensor.memory}{sharding}"


def _filled(*columns: Column) -> list[Column]:
    return [column for column in columns if any(column["texts"])]


def _texts(title: str, values: Iterable[str | None]) -> Column:
    return _column(
        title,
        values,
        lambda text: clip(printable(text), _LONGEST_CELL),
        None,
    )


def _numbers(title: str, values: Iterable[float | None], worded: Callable[[Any], str]) -> Column:
    rounded = (float(f"{each:.6g}") if isinstance(each, float) else each for each in values)
    return _column(title, rounded, worded, lambda number: number)


def _shapes(values: Iterable[Sequence[int] | None]) -> Column:
    return _column("Shape", values, format_shape, prod)


def _column(
    title: str,
    values: Iterable[Any],
    worded: Callable[[Any], str],
    key: Callable[[Any], float] | None,
) -> Column:
    distinct: dict[Any, int] = {}
    rows = [distinct.setdefault(each, len(distinct)) for each in values]
    return Column(
        title=title,
        texts=["" if each is None else worded(each) for each in distinct],
        keys=[None if each is None else key(each) for each in distinct] if key else None,
        rows=rows,
    )
