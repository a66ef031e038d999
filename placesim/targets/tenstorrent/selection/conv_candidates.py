"""The shardings and blocks that are worth trying for a conv or a pool."""

from collections.abc import Iterator, Sequence
from math import prod

from placesim.integers import ceil_div
from placesim.lowering.knobs import KernelConfig
from placesim.targets.tenstorrent.kernels import fold
from placesim.targets.tenstorrent.knobs import WINDOW_PROGRAMS, TtnnConfig
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.selection.conv3d_selection import propose_blocks
from placesim.targets.tenstorrent.selection.shardings import list_divisors
from placesim.targets.tenstorrent.signatures import OpSignature
from placesim.targets.tenstorrent.sliding_window import Window
from placesim.targets.tenstorrent.storage import (
    BLOCK,
    HEIGHT,
    L1,
    SHARDINGS,
    TILE,
    WIDTH,
    MemoryConfig,
    TensorSpec,
    largest_divisor,
    line_grid,
    tile_matrix,
    used_grid,
)

Tiling = tuple[tuple[str, int], ...]

_HEIGHTS = (4, 16)
_MOST_REUSED_ROWS = 64
_IN_PLACE = ("reallocate_halo", 0)
_DOUBLED = ("double_buffer", 1), _IN_PLACE
_SINGLE = ("double_buffer", 0)
_LEANEST = ("act_block_h", 1), _SINGLE
# A sharding is not tried if another has so many times its cores.
_FEW = 4


def propose_windows(
    chip: Chip,
    signature: OpSignature,
    window: Window,
    x: TensorSpec,
    interleaved: Sequence[MemoryConfig | None],
) -> Iterator[TtnnConfig]:
    """Yield configs for a conv or a pool of the image `x`."""
    if window.depth:
        yield from propose_blocks(chip, signature, window, x, interleaved)
        return
    is_conv, tiles = signature.kind == "conv", tile_matrix(window.output_shape)
    folded = fold.plan_fold(chip, window, x.shape) if is_conv else None
    proposed = {each: list(_propose_shards(chip, window, each, x, is_conv)) for each in SHARDINGS}
    suits = {
        HEIGHT: True,
        BLOCK: min(tiles) > 1 and not window.is_depthwise,
        WIDTH: tiles[0] <= tiles[1] and not window.is_depthwise,
    }
    most_cores = max(prod(proposed[each][0].grid or ()) for each in SHARDINGS if suits[each])
    for program, sharding in WINDOW_PROGRAMS.items():
        is_own, sharded = x.is_local and x.sharding == sharding, proposed[sharding]
        is_idle = _FEW * prod(sharded[0].grid or ()) <= most_cores
        if not suits[sharding] or (is_idle and not is_own):
            continue
        for layout in (interleaved[0], *(() if None in interleaved else sharded)):
            if not is_conv:
                yield KernelConfig(layout, program, (_IN_PLACE,))
                continue
            is_leaving = layout not in sharded
            grid = x.grid if is_leaving and is_own else (layout and layout.grid) or sharded[0].grid
            rows = ceil_div(tiles[0], (grid or (1, 1))[0])
            tilings = list(_propose_tilings(window, sharding, rows))
            # Leaving L1 is seldom right, except to take slices, which needs the input in DRAM.
            if is_leaving and x.memory == L1 and None not in interleaved:
                tilings = [tilings[0], _LEANEST]
            if folded and sharding == HEIGHT:
                more = _propose_tilings(folded.window, sharding, rows)
                tilings += [(*each, ("fold", 1)) for each in more]
            yield from (KernelConfig(layout, program, each) for each in tilings)


def _propose_shards(
    chip: Chip, window: Window, sharding: str, x: TensorSpec, is_conv: bool
) -> Iterator[MemoryConfig]:
    """Yield shards on the most rows of cores, on the most that all fill up, and on the input's.

    Their columns are TT-NN's own choice.
    """
    tiles, most = tile_matrix(window.output_shape), line_grid(sharding, chip.cores) or chip.grid
    rows, columns = used_grid(tiles, most)
    columns = columns if is_conv else largest_divisor(tiles[1], most[1])
    counts = [rows, largest_divisor(tiles[0], most[0])]
    if x.is_local and x.sharding == sharding and used_grid(tiles, x.grid)[0] == x.grid[0]:
        counts.append(x.grid[0])
    for count in dict.fromkeys(counts):
        if 2 * count >= rows:
            yield MemoryConfig(L1, sharding, (count, columns))


def _propose_tilings(window: Window, sharding: str, rows: int) -> Iterator[Tiling]:
    """Yield fast blocks for a core with so many rows of tiles, and the smallest of all."""
    heights = sorted(list_divisors(rows, _HEIGHTS))
    for height in heights if sharding == HEIGHT else sorted({*heights, rows})[-2:]:
        yield ("act_block_h", height), *_DOUBLED
    if sharding == BLOCK and window.height.kernel > 1:
        yield ("act_block_h", heights[-1]), *_DOUBLED, ("full_inner_dim", 1)
    # Single buffers leave room for a higher block, which fetches the weights less often.
    if heights[-1] > 1:
        yield ("act_block_h", heights[0] if sharding == HEIGHT else heights[-1]), _SINGLE
    yield _LEANEST
    axes, height = (window.height, window.width), largest_divisor(rows, _MOST_REUSED_ROWS)
    is_dense = all(max(a.stride, a.dilation, a.spread) == 1 for a in axes)
    # Reuse pays where the reader is the slowest, as each of its reads brings few channels.
    is_thin = window.in_channels <= TILE and window.height.kernel > 1
    if sharding == HEIGHT and is_dense and is_thin and height > ceil_div(window.width.out, TILE):
        yield ("act_block_h", height), ("activation_reuse", 1), _IN_PLACE
