"""The shardings and blocks that are worth trying for a conv or a pool."""

from collections.abc import Iterator, Sequence
from itertools import product

from placesim.integers import ceil_div
from placesim.lowering.knobs import KernelConfig
from placesim.targets.tenstorrent.knobs import WINDOW_PROGRAMS, TtnnConfig
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.shardings import list_divisors, propose_shards
from placesim.targets.tenstorrent.signatures import OpSignature
from placesim.targets.tenstorrent.sliding_window import Window
from placesim.targets.tenstorrent.storage import (
    BLOCK,
    WIDTH,
    MemoryConfig,
    TensorSpec,
)

_HEIGHTS = (1, 4, 16)


def propose_windows(
    chip: Chip,
    signature: OpSignature,
    window: Window,
    x: TensorSpec,
    interleaved: Sequence[MemoryConfig | None],
) -> Iterator[TtnnConfig]:
    """Yield configs for a conv or a pool of the image `x`."""
    tiles = TensorSpec(window.output_shape, x.dtype).tiles
    for program, sharding in WINDOW_PROGRAMS.items():
        if (sharding == WIDTH and tiles[0] > tiles[1]) or (sharding == BLOCK and min(tiles) < 2):
            continue
        sharded = list(propose_shards(chip, tiles, sharding, x))
        for layout in (interleaved[0], *(() if None in interleaved else sharded)):
            rows = ceil_div(tiles[0], ((layout and layout.grid) or sharded[0].grid or (1, 1))[0])
            if signature.kind != "conv":
                yield KernelConfig(layout, program)
                continue
            # A slice has other rows than the whole, so its block is only bounded here.
            heights = list_divisors(rows, _HEIGHTS) if layout in sharded else _HEIGHTS
            for height, doubled in product(heights, (1, 0)):
                yield KernelConfig(
                    layout, program, (("act_block_h", height), ("double_buffer", doubled))
                )
