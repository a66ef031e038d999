"""The kernels of conv2d and pools: the halo that each core needs, their buffers and counters.

The rules follow tt-metal's conv2d_utils.cpp and conv2d_op_program_factory_common.cpp.
"""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from placesim.integers import ceil_div, round_up
from placesim.targets.tenstorrent.counters import NocTraffic, TensixCounters, count_traffic, fetch
from placesim.targets.tenstorrent.rules import Grid, count_fidelity_passes
from placesim.targets.tenstorrent.sliding_window import Window
from placesim.targets.tenstorrent.storage import (
    BLOCK,
    HEIGHT,
    L1,
    TILE,
    WIDTH,
    TensorSpec,
    tile_bytes,
)

# A row of bf16 must be a multiple of L1's 16 bytes.
_CHANNEL_STEP = 8
_INDEX_BYTES = 2
_SCRATCH_BYTES = 64


class Conv(NamedTuple):
    """One launch of conv2d. Sizes are in tiles."""

    window: Window
    sharding: str
    grid: Grid
    block_h: int
    weights: TensorSpec
    in_dtype: str
    out: TensorSpec
    fidelity: str
    is_doubled: bool = False
    has_bias: bool = False
    in_fp32: bool = False
    vector_passes: int = 0

    @property
    def per_core(self) -> Grid:
        """Each core's share of the output."""
        *_, rows, channels = self.window.output_shape
        return ceil_div(rows, TILE * self.grid[0]), ceil_div(channels, TILE * self.grid[1])

    @property
    def block_w(self) -> int:
        """The width of a block: one row of the kernel over a core's channels, or all rows."""
        taps = self.window.width.kernel * (
            self.window.height.kernel if self.sharding == WIDTH else 1
        )
        return ceil_div(taps * _shard_channels(self.window.in_channels, self.grid[1])[1], TILE)

    @property
    def depths(self) -> int:
        """The blocks along the sum."""
        rows = 1 if self.sharding == WIDTH else self.window.height.kernel
        return rows * _shard_channels(self.window.in_channels, self.grid[1])[0]


@lru_cache(maxsize=1024)
def _shard_channels(channels: int, columns: int) -> tuple[int, int]:
    """Return how many cores of a row share the input's channels, and how many each has."""
    each = round_up(ceil_div(channels, columns), _CHANNEL_STEP if columns == 1 else TILE)
    return ceil_div(channels, each), each


def plan_halo(window: Window, sharding: str, grid: Grid, dtype: str) -> TensorSpec:
    """Return the input in rows, with each core's neighbours and padding beside its own pixels."""
    rows = window.count_halo_rows(round_up(ceil_div(window.output_shape[2], grid[0]), TILE))
    columns, channels = _shard_channels(window.in_channels, grid[1])
    shape = 1, 1, max(rows, 1) * grid[0], channels * columns
    return TensorSpec(shape, dtype, False, L1, sharding, (grid[0], columns))


def count_index_bytes(window: Window, grid: Grid) -> int:
    """Return the most that the reader's indices take of L1_SMALL."""
    return round_up(ceil_div(window.output_shape[2], grid[0]), TILE) * _INDEX_BYTES


def count_buffer_bytes(conv: Conv) -> int:
    """Return the size of a core's circular buffers, less those that alias a tensor's shard."""
    per_m, per_n = conv.per_core
    in_tile, out_tile = tile_bytes(conv.in_dtype), tile_bytes(conv.out.dtype)
    block_w, depth = conv.block_w, 2 if conv.is_doubled else 1
    block = conv.block_h * block_w
    if conv.sharding == HEIGHT:
        rows_bytes = block * depth * in_tile
    elif conv.sharding == BLOCK:
        rows_bytes = block * depth * (out_tile + in_tile * (conv.in_dtype != conv.out.dtype))
    else:
        rows_bytes = block * depth * out_tile + 2 * block_w * in_tile
    keeps_weights = conv.sharding == HEIGHT and per_m > conv.block_h
    weights = per_n * (block_w * (conv.depths if keeps_weights else depth) + conv.has_bias)
    partials = 0 if conv.out.tiled else per_m * per_n
    tilized = (block + partials) * out_tile
    return rows_bytes + tilized + weights * tile_bytes(conv.weights.dtype) + _SCRATCH_BYTES


def count_conv(conv: Conv) -> TensixCounters:
    """Return the counters of a conv, which gathers a block's windows, tilizes and multiplies."""
    window, (per_m, per_n) = conv.window, conv.per_core
    k, heights = conv.block_w * conv.depths, ceil_div(per_m, conv.block_h)
    columns = _shard_channels(window.in_channels, conv.grid[1])[0]
    gathered = per_m * k / columns
    taps = window.height.kernel * (window.width.kernel if window.width.dilation > 1 else 1)
    reader = NocTraffic(gathers=per_m * TILE * taps, noc_bytes=gathered * tile_bytes(conv.in_dtype))
    if conv.grid[1] > 1:
        sent_bytes = per_m * k * tile_bytes(conv.out.dtype)
        reader = reader.plus(NocTraffic(handshakes=heights * conv.depths, noc_bytes=sent_bytes))
    fetches = 1 if conv.sharding == HEIGHT else heights
    writer = fetch(conv.weights, fetches * per_n * k, fetches * conv.depths)
    if conv.grid[0] > 1:
        writer = writer.plus(
            NocTraffic(handshakes=fetches * conv.depths, noc_bytes=writer.noc_bytes)
        )
    return TensixCounters(
        2 * prod(window.output_shape) * window.weight_shape[2],
        0,
        conv.weights.size_bytes,
        (prod(window.input_shape) + prod(window.output_shape))
        * tile_bytes(conv.in_dtype)
        // TILE**2,
        cost_class="conv",
        dtype=conv.weights.dtype,
        cores=conv.grid[0] * conv.grid[1],
        tile_matmuls=per_m * per_n * k,
        fidelity_passes=count_fidelity_passes(conv.fidelity),
        unpacked_bytes=per_m * per_n * k * tile_bytes(conv.weights.dtype),
        tile_passes=gathered + per_m * per_n * (conv.depths + conv.has_bias + (not conv.out.tiled)),
        vector_passes=per_m * per_n * conv.vector_passes,
        blocks=heights * conv.depths,
        reader=reader,
        writer=writer,
        overlaps=conv.is_doubled,
        **count_traffic([(conv.weights, fetches * k * ceil_div(window.out_channels, TILE))]),
    )


def count_pool(window: Window, out: TensorSpec) -> TensixCounters:
    """Return the counters of a pool, which gathers each window into tiles and reduces them."""
    pixels, channels = ceil_div(window.output_shape[2], out.grid[0]), out.in_rows().shard[1]
    taps, row_bytes = window.height.kernel * window.width.kernel, out.in_rows().page_bytes
    return TensixCounters(
        0,
        prod(window.output_shape) * taps,
        0,
        out.size_bytes * (1 + window.height.stride * window.width.stride),
        cost_class="pool",
        dtype=out.dtype,
        cores=out.grid[0] * out.grid[1],
        tile_passes=2 * pixels * ceil_div(channels, TILE) * ceil_div(taps, TILE),
        reader=NocTraffic(
            gathers=pixels * window.height.kernel, noc_bytes=pixels * taps * row_bytes
        ),
    )
