"""How tensors are stored: what padding wastes, and how shards cover the cores."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from placesim.errors import PlacesimError
from placesim.formatting import format_bytes, format_pct, format_shape, pluralise
from placesim.lowering.tunable import StoredTensor
from placesim.plots import style
from placesim.plots.style import LITERAL, Axes
from placesim.results.tiling import Tiling

_MOST_BARS = 10
_MOST_NUMBERED = 160


def padding(tiling: Tiling, ax: Axes | None = None, *, planned: bool = True) -> Axes:
    """Draw the tensors that lose most to padding, as planned or by default.

    Equal tensors share a bar.
    """
    ax = style.axes_of(ax, 8, 3.6)
    tensors = tiling.tensors if planned else tiling.default_tensors
    groups: dict[Hashable, list[StoredTensor]] = defaultdict(list)
    for each in (each for each in tensors if each.stored_bytes > each.logical_bytes):
        groups[each.shape, each.dtype, each.layout, each.stored_bytes].append(each)
    if not groups:
        return style.blank(ax, "Padding", "No tensor is padded.")
    ranked = sorted(groups.values(), key=lambda group: -_sum_padding_bytes(group))[:_MOST_BARS]
    values = [len(group) * group[0].logical_bytes for group in ranked]
    unit, scale = style.unit_of(max(len(group) * group[0].stored_bytes for group in ranked))
    ys, kept = range(len(ranked)), [each / scale for each in values]
    ax.barh(ys, kept, 0.65, color=style.BLUE)
    bars = ax.barh(
        ys, [_sum_padding_bytes(each) / scale for each in ranked], 0.65, kept, color=style.ORANGE
    )
    ax.bar_label(bars, [format_pct(each[0].padding_pct) for each in ranked], padding=3, size=8)
    ax.set_yticks(ys, [style.label(_describe_group(group), 44) for group in ranked], **LITERAL)
    ax.set_ylim(max(len(ranked), 4) - 0.5, -0.5)
    ax.set_xlim(0, ax.get_xlim()[1] * 1.1)
    style.legend(ax, {"values": style.BLUE, "padding": style.ORANGE})
    waste, whole = (
        sum(map(_sum_padding_bytes, groups.values())),
        sum(each.stored_bytes for each in tensors),
    )
    title = f"Padding: {format_bytes(waste)}, or {format_pct(100 * waste / whole)} of all tensors"
    return style.titled(ax, title, unit)


def _sum_padding_bytes(group: Sequence[StoredTensor]) -> int:
    return len(group) * (group[0].stored_bytes - group[0].logical_bytes)


def _describe_group(group: Sequence[StoredTensor]) -> str:
    first = group[0]
    count = f" x{len(group)}" if len(group) > 1 else ""
    return f"{format_shape(first.shape)} {first.layout}{count}"


def sharded(tensors: Sequence[StoredTensor]) -> list[StoredTensor]:
    """Return the tensors that are sharded over the cores, the fullest cores first."""
    found = (each for each in tensors if each.shard_grid and each.memory == "l1")
    return sorted(found, key=lambda each: -(each.bank_bytes or 0))


def shards(
    tiling: Tiling, ax: Axes | None = None, *, tensor: str | None = None, planned: bool = True
) -> Axes:
    """Draw the grid of cores, with the tiles that each holds of one tensor.

    That is the tensor, or the op's output, that is named, or else the one that takes most room.
    """
    from matplotlib.patches import Rectangle

    ax = style.axes_of(ax, 6, 4.6)
    found = sharded(tiling.tensors if planned else tiling.default_tensors)
    # A result that a fusion has absorbed is stored as its group's output.
    outputs = {name: op.output for op in tiling.ops for name in (op.name, *op.fused)}
    name = tensor if any(tensor == each.name for each in found) else outputs.get(tensor or "")
    found = [each for each in found if tensor is None or each.name == name]
    if tensor is not None and not found:
        raise PlacesimError(f"no tensor '{tensor}' is sharded over the cores")
    if not (found and tiling.core_grid):
        return style.blank(ax, "Shards", "No tensor is sharded over the cores.")
    shown, held = found[0], _split_over_cores(found[0], tiling.core_grid)
    rows, columns = (
        max(size, *(core[at] + 1 for core in held)) for at, size in enumerate(tiling.core_grid)
    )
    most = max(held.values()) or 1
    for core in ((y, x) for y in range(rows) for x in range(columns)):
        corner, part = (core[1] - 0.46, core[0] + 0.46), held.get(core, 0) / most
        ground = style.ORANGE if core in held else style.PALE
        ax.add_patch(Rectangle(corner, 0.92, -0.92, color=ground, linewidth=0))
        ax.add_patch(Rectangle(corner, 0.92, -0.92 * part, color=style.BLUE, linewidth=0))
        if core in held and shown.tile_grid and rows * columns <= _MOST_NUMBERED:
            ink = "white" if part > 0.5 else style.INK
            ax.text(core[1], core[0], held[core], ha="center", va="center", size=7, color=ink)
    ax.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5), aspect="equal")
    ax.set(xticks=range(columns), yticks=range(rows))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    filled = "tiles" if shown.tile_grid else "rows"
    style.legend(ax, {filled: style.BLUE, "padding": style.ORANGE, "no shard": style.PALE})
    what = f"{style.label(shown.name, 28)} {format_shape(shown.shape)}"
    title = f"{'Planned shards' if planned else 'Shards'}: {what}"
    cores = f"{len(held)} of {pluralise(rows * columns, 'core')}"
    return style.titled(
        ax, title, f"{shown.sharding} on {cores}, {format_bytes(shown.bank_bytes or 0)} each"
    )


def _split_over_cores(tensor: StoredTensor, cores: tuple[int, ...]) -> dict[tuple[int, int], int]:
    """Return each core's part of a tensor, by row and column. A line of shards fills row by row."""
    (down, across), (high, wide) = tensor.shard_grid or (1, 1), tensor.shard_shape or (1, 1)
    total_down, total_across = tensor.tile_grid or (down * high, across * wide)
    held = {}
    for y, x in ((y, x) for y in range(down) for x in range(across)):
        core = (x, y) if down > cores[0] else (y, x)
        if tensor.sharding != "block_sharded":
            core = divmod(y * across + x, cores[1])
        held[core] = min(max(total_down - y * high, 0), high) * min(
            max(total_across - x * wide, 0), wide
        )
    return held
