"""The kernel of pool2d: its circular buffers and counters.

The rules follow tt-metal's pool_utils.cpp and reader_pool_2d.cpp.
"""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from placesim.integers import ceil_div, round_up
from placesim.targets.tenstorrent.counters import NocTraffic, TensixCounters
from placesim.targets.tenstorrent.kernels.halo import READERS
from placesim.targets.tenstorrent.sliding_window import Window
from placesim.targets.tenstorrent.storage import FACE, TILE, TensorSpec, tile_bytes

_TILE_BYTES = tile_bytes("bf16")
# The engine's registers hold eight tiles, or four for a long sum, which is in fp32.
_REDUCED_TILES = 8
# The readers' table has two uint16s for its length, and two for each run of pixels.
_INDEX_BYTES = 4


class Pool(NamedTuple):
    """One launch of pool2d, on the grid of its input."""

    window: Window
    shard: TensorSpec
    """The input, as its halo gets it."""
    out: TensorSpec
    is_average: bool = False
    reallocates: bool = True
    tables_in_dram: bool = False
    frees_input: bool = False

    @property
    def pixels(self) -> int:
        """Each core's share of the output's rows."""
        return self.out.shard[0] * (TILE if self.out.tiled else 1)

    @property
    def channels(self) -> int:
        """Each core's share of the channels, without padding."""
        return ceil_div(self.window.in_channels, self.out.grid[1])

    @property
    def taps(self) -> int:
        """The pixels in a window."""
        return self.window.height.kernel * self.window.width.kernel

    @property
    def chunks(self) -> int:
        """The parts in which a window is reduced. Half a tile of channels has half the rows."""
        return ceil_div(self.taps, FACE if 0 < self.channels % TILE <= FACE else TILE)

    @property
    def block_w(self) -> int:
        """The tiles of channels that are reduced at once."""
        most = _REDUCED_TILES // 2 if self.is_average and self.chunks > 1 else _REDUCED_TILES
        return min(ceil_div(self.channels, TILE), most)


def count_index_bytes(pool: Pool) -> int:
    """Return the most that the table of the readers' indices takes."""
    return _INDEX_BYTES * (2 + ceil_div(pool.pixels - 1, pool.window.width.out))


def count_buffer_bytes(pool: Pool) -> int:
    """Return the size of a core's circular buffers, less those that alias a tensor's shard."""
    rows = pool.taps if pool.taps <= FACE else TILE
    windows = READERS * 2 * round_up(pool.block_w * rows, TILE) // TILE
    before_tilize = ceil_div(pool.channels, TILE) if pool.out.tiled else 0
    # Two tiles have the reduction's factor, and one the value that clears a buffer.
    tiles = 3 + windows + before_tilize
    return tiles * _TILE_BYTES + (count_index_bytes(pool) if pool.tables_in_dram else 0)


@lru_cache(maxsize=1024)
def count_pool(pool: Pool) -> TensixCounters:
    """Return the counters of a pool, which gathers each window into tiles and reduces them."""
    window, out, pixels = pool.window, pool.out, pool.pixels
    tiles = ceil_div(pool.channels, TILE)
    blocks = ceil_div(tiles, pool.block_w)
    # A row of a window is one read only if it has whole tiles, and all of them fit at once.
    is_in_line = blocks == window.width.dilation == 1 and not pool.channels % TILE
    reads = window.height.kernel if is_in_line else pool.taps * blocks
    reader = NocTraffic(
        gathers=pixels * reads / READERS,
        noc_bytes=pixels * pool.taps * pool.channels * _TILE_BYTES / TILE**2 / READERS,
    )
    return TensixCounters(
        0,
        prod(window.output_shape) * pool.taps,
        0,
        out.size_bytes * (1 + window.height.stride * window.width.stride),
        cost_class="pool",
        dtype=out.dtype,
        cores=prod(out.grid),
        tile_passes=pixels * tiles * (pool.chunks + 1 + out.tiled / TILE),
        reader=reader,
        writer=reader,
    )
