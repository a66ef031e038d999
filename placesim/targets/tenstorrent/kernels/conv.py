"""The kernel of conv2d: its blocks, circular buffers and counters.

The rules follow tt-metal's conv2d_utils.cpp and conv2d_op_program_factory_common.cpp.
"""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from placesim.integers import ceil_div
from placesim.targets.tenstorrent.counters import (
    IDLE,
    NocTraffic,
    TensixCounters,
    count_traffic,
    fetch,
)
from placesim.targets.tenstorrent.kernels.fold import Fold
from placesim.targets.tenstorrent.kernels.halo import READERS, count_channels
from placesim.targets.tenstorrent.rules import Chip, Grid, count_fidelity_passes
from placesim.targets.tenstorrent.sliding_window import Window
from placesim.targets.tenstorrent.storage import BLOCK, HEIGHT, TILE, WIDTH, TensorSpec, tile_bytes

_SCRATCH_BYTES = 64
_PACKET_FLITS = 256
# The readers' table has two uint16s for each block, and two for each run of pixels in it.
_INDEX_BYTES = 4


class ConvOptions(NamedTuple):
    """The switches of a Conv2dConfig and of its compute config."""

    doubles_input: bool = False
    doubles_weights: bool = False
    full_inner_dim: bool = False
    reuses_input: bool = False
    splits_reader: bool = False
    reallocates: bool = True
    """The halo's output is moved into the room that its input leaves."""
    tables_in_dram: bool = False
    frees_input: bool = False
    overrides_grid: bool = False
    """The input's grid is neither the one that it came on, nor TT-NN's own choice."""
    in_fp32: bool = False
    packer_l1_acc: bool = False


class Conv(NamedTuple):
    """One launch of conv2d. Sizes are in tiles."""

    window: Window
    shard: TensorSpec
    """The input, as its halo gets it."""
    weights: TensorSpec
    out: TensorSpec
    block_h: int
    fidelity: str
    options: ConvOptions = ConvOptions()
    has_bias: bool = False
    activation: str | None = None
    vector_passes: int = 0
    fold: Fold | None = None

    @property
    def sharding(self) -> str:
        """How the input and the output are both sharded."""
        return self.shard.sharding

    @property
    def grid(self) -> Grid:
        """The output's shards down and across. The input's may differ across."""
        return self.out.grid

    @property
    def per_core(self) -> Grid:
        """Each core's share of the output."""
        *_, rows, channels = self.window.output_shape
        return ceil_div(rows, TILE * self.grid[0]), ceil_div(channels, TILE * self.grid[1])

    @property
    def block_rows(self) -> int:
        """The rows of the kernel in one block: one, or all."""
        is_whole = self.options.full_inner_dim or self.options.reuses_input
        return self.window.height.kernel if is_whole or self.sharding == WIDTH else 1

    @property
    def block_w(self) -> int:
        """The width of a block: its rows of the kernel over one core's channels."""
        taps = self.block_rows * self.window.width.kernel
        return ceil_div(taps * count_channels(self.shard), TILE)

    @property
    def depths(self) -> int:
        """The blocks along the sum."""
        return self.window.height.kernel // self.block_rows * self.shard.grid[1]

    @property
    def in_dtype(self) -> str:
        """The type of the halo's rows."""
        return "fp32" if self.shard.dtype == "fp32" else "bf16"

    @property
    def accumulates(self) -> bool:
        """Whether the packer adds partial sums up in L1, which TT-NN does only if it pays."""
        return self.options.packer_l1_acc and self.depths + self.has_bias > 2


def count_index_bytes(conv: Conv) -> int:
    """Return the most that the table of the readers' indices takes."""
    per_m = conv.per_core[0]
    blocks = per_m // conv.block_h * (READERS if conv.options.splits_reader else 1)
    return _INDEX_BYTES * (2 * blocks + ceil_div(per_m * TILE - 1, conv.window.width.out))


def count_buffer_bytes(chip: Chip, conv: Conv) -> int:
    """Return the size of a core's circular buffers, less those that alias a tensor's shard."""
    small_bytes = _SCRATCH_BYTES + (count_index_bytes(conv) if conv.options.tables_in_dram else 0)
    if conv.window.is_depthwise:
        return small_bytes + _count_depthwise_bytes(chip, conv)
    (per_m, per_n), options, block_w = conv.per_core, conv.options, conv.block_w
    in_tile, out_tile = tile_bytes(conv.in_dtype), tile_bytes(conv.out.dtype)
    block = conv.block_h * block_w
    held = block * (1 + options.doubles_input)
    if conv.sharding == HEIGHT:
        input_bytes = (_count_reused_tiles(conv) if options.reuses_input else held) * in_tile
    elif conv.sharding == BLOCK:
        # The rows share the multicast's buffer if their types agree. A lone column has none.
        is_sent = conv.grid[1] * conv.shard.grid[1] > 1
        is_shared = is_sent and conv.in_dtype == conv.out.dtype
        input_bytes = held * ((out_tile if is_sent else 0) + (0 if is_shared else in_tile))
    else:
        input_bytes = held * out_tile + 2 * block_w * in_tile
    keeps_weights = conv.sharding == HEIGHT and per_m > conv.block_h
    blocks = conv.depths if keeps_weights else 1 + options.doubles_weights
    weight_bytes = per_n * (block_w * blocks + conv.has_bias) * tile_bytes(conv.weights.dtype)
    summed = ("fp32" if options.in_fp32 else "bf16") if conv.accumulates else conv.out.dtype
    is_in_place = conv.out.tiled and summed == conv.out.dtype
    partial_bytes = 0 if is_in_place else per_m * per_n * tile_bytes(summed)
    return input_bytes + block * out_tile + weight_bytes + partial_bytes + small_bytes


def _count_depthwise_bytes(chip: Chip, conv: Conv) -> int:
    """Return the buffers of a block's rows, of its tiles, and of as many tiles of weights."""
    width, channels, in_tile = (
        conv.window.width,
        count_channels(conv.shard),
        tile_bytes(conv.in_dtype),
    )
    # A block has all taps if one packet can bring them. A flit is as wide as DRAM's alignment.
    is_short = (
        width.kernel * channels * in_tile // TILE**2 <= _PACKET_FLITS * chip.dram_alignment_bytes
    )
    taps = width.kernel if is_short and width.dilation == 1 and not channels % TILE else 1
    options, block = conv.options, conv.block_h * taps * ceil_div(channels, TILE)
    weights = 1 + (options.doubles_weights and conv.per_core[0] == conv.block_h)
    weight_bytes = weights * tile_bytes(conv.weights.dtype)
    return block * (
        (1 + options.doubles_input) * in_tile + tile_bytes(conv.out.dtype) + weight_bytes
    )


def _count_reused_tiles(conv: Conv) -> int:
    """Return both readers' buffers: a line of windows, and what each further line adds."""
    window, tiles = conv.window, 0
    line = ceil_div(window.width.out, TILE)
    added = window.width.kernel * count_channels(conv.shard)
    added *= 1 + -window.width.out % TILE * window.height.kernel
    for rows in (ceil_div(conv.block_h, READERS), conv.block_h // READERS):
        tiles += line * conv.block_w + ceil_div(ceil_div(rows, line) * added, TILE**2)
    return tiles


@lru_cache(maxsize=8192)
def count_conv(conv: Conv) -> TensixCounters:
    """Return the counters of a conv, which gathers a block's windows, tilizes and multiplies."""
    window, options, (per_m, per_n) = conv.window, conv.options, conv.per_core
    if window.is_depthwise:
        return _count_depthwise(conv)
    depths, heights = conv.depths, ceil_div(per_m, conv.block_h)
    k, results = conv.block_w * depths, per_m * per_n
    tilized = per_m * k / conv.shard.grid[1]
    reader = _count_gathering(conv, tilized)
    writer = reader if options.splits_reader else IDLE
    once = fetch(conv.weights, per_n * conv.has_bias, conv.has_bias + options.tables_in_dram)
    # With reuse, a reader holds only one line of windows, and cannot work ahead of the multiply.
    stalls = once.plus(reader) if options.reuses_input else once
    reader = IDLE if options.reuses_input else reader
    if conv.grid[1] * conv.shard.grid[1] > 1:
        sent_bytes = per_m * k * tile_bytes(conv.out.dtype)
        sent = NocTraffic(handshakes=heights * depths, noc_bytes=sent_bytes)
        if options.doubles_input:
            reader = reader.plus(sent)
        else:
            stalls = stalls.plus(sent)
    fetches = 1 if conv.sharding == HEIGHT else heights
    weights = fetch(conv.weights, fetches * per_n * k, fetches * depths)
    if conv.grid[0] > 1:
        weights = weights.plus(NocTraffic(handshakes=fetches * depths, noc_bytes=weights.noc_bytes))
    # Weights that stay for all of a core's blocks arrive while the first one waits for them.
    is_ahead = options.doubles_weights and fetches == heights and fetches * depths > 1
    spills = 0 if conv.accumulates else depths - 1
    weight_tile = tile_bytes(conv.weights.dtype)
    return TensixCounters(
        2 * prod(window.output_shape) * window.weight_shape[2],
        0,
        conv.weights.size_bytes,
        (prod(window.input_shape) + prod(window.output_shape))
        * tile_bytes(conv.in_dtype)
        // TILE**2,
        cost_class="conv",
        dtype=conv.weights.dtype,
        cores=prod(conv.grid),
        tile_matmuls=results * k,
        fidelity_passes=count_fidelity_passes(conv.fidelity),
        unpacked_bytes=results * k * weight_tile,
        tile_passes=tilized + results * (1 + spills + conv.has_bias + (not conv.out.tiled)),
        held_passes=0 if options.doubles_input else tilized,
        vector_passes=results * conv.vector_passes,
        blocks=heights * depths,
        reader=reader,
        writer=writer.plus(weights),
        stalls=stalls if is_ahead else stalls.plus(weights),
        edge_bytes=per_n * conv.block_w * weight_tile if is_ahead else 0,
        **count_traffic([(conv.weights, fetches * k * ceil_div(window.out_channels, TILE))]),
    )


def _count_depthwise(conv: Conv) -> TensixCounters:
    """Return the counters of a conv that tilizes each tap, multiplies it by value, and adds it."""
    window, (per_m, per_n), taps = conv.window, conv.per_core, conv.window.width.kernel
    tiles, weights = per_m * per_n * taps, conv.block_h * per_n * taps
    return TensixCounters(
        2 * prod(window.output_shape) * taps,
        0,
        conv.weights.size_bytes,
        conv.shard.size_bytes + conv.out.size_bytes,
        cost_class="conv",
        dtype=conv.weights.dtype,
        cores=prod(conv.grid),
        tile_passes=3 * tiles,
        vector_passes=per_m * per_n * conv.vector_passes,
        blocks=per_m // conv.block_h * taps,
        reader=_count_gathering(conv, tiles),
        stalls=fetch(conv.weights, weights, taps),
        **count_traffic([(conv.weights, weights)]),
    )


def _count_gathering(conv: Conv, tiles: float) -> NocTraffic:
    """Return one reader's part of copying each pixel's window into a row of the block."""
    window, kernel = conv.window, conv.window.height.kernel
    part = 1.0
    if conv.options.splits_reader:
        part = ceil_div(conv.block_h, READERS) / conv.block_h
    if conv.options.reuses_input:
        # Below its first line, a reader copies only the last row of each window.
        first = min(window.width.out / (conv.block_h * TILE * part), 1)
        part *= (1 + (kernel - 1) * first) / kernel
    reads = kernel * (window.width.kernel if window.width.dilation > 1 else 1)
    return NocTraffic(
        gathers=conv.per_core[0] * TILE * reads * part,
        noc_bytes=tiles * tile_bytes(conv.in_dtype) * part,
    )
