"""The shardings and blocks that are worth trying for a conv or a pool."""

from collections.abc import Iterator, Sequence

from placesim.integers import ceil_div
from placesim.lowering.knobs import KernelConfig
from placesim.targets.tenstorrent import fold
from placesim.targets.tenstorrent.conv3d_selection import propose_blocks
from placesim.targets.tenstorrent.knobs import WINDOW_PROGRAMS, TtnnConfig
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.shardings import list_divisors
from placesim.targets.tenstorrent.signatures import OpSignature
from placesim.targets.tenstorrent.sliding_window import Window
from placesim.targets.tenstorrent.storage import (
    BLOCK,
    HEIGHT,
    L1,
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
    for program, sharding in WINDOW_PROGRAMS.items():
        if (sharding == WIDTH and tiles[0] > tiles[1]) or (sharding == BLOCK and min(tiles) < 2):
            continue
        if window.is_depthwise and sharding != HEIGHT:
            continue
        sharded = list(_propose_shards(chip, window, sharding, x, is_conv))
        for layout in (interleaved[0], *(() if None in interleaved else sharded)):
            if not is_conv:
                yield KernelConfig(layout, program, (_IN_PLACE,))
                continue
            is_kept = layout not in sharded and x.is_local and x.sharding == sharding
            grid = x.grid if is_kept else (layout and layout.grid) or sharded[0].grid
            rows = ceil_div(tiles[0], (grid or (1, 1))[0])
            for tiling in _propose_tilings(window, sharding, rows):
                yield KernelConfig(layout, program, tiling)
            if folded and sharding == HEIGHT:
                for tiling in _propose_tilings(folded.window, sharding, rows):
                    yield KernelConfig(layout, program, (*tiling, ("fold", 1)))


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
    yield ("act_block_h", 1), _SINGLE
    axes, height = (window.height, window.width), largest_divisor(rows, _MOST_REUSED_ROWS)
    is_dense = all(max(a.stride, a.dilation, a.spread) == 1 for a in axes)
    # Reuse pays where the reader is the slowest, as each of its reads brings few channels.
    is_thin = window.in_channels <= TILE and window.height.kernel > 1
    if sharding == HEIGHT and is_dense and is_thin and height > ceil_div(window.width.out, TILE):
        yield ("act_block_h", height), ("activation_reuse", 1), _IN_PLACE
