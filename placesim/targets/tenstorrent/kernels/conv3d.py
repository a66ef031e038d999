"""The kernel of conv3d: its blocks, their way onto the cores, its buffers and counters.

It has no halo. Each core fetches the pixels of one block after another from interleaved rows. The
rules follow tt-metal's conv3d.cpp and conv3d_program_factory.cpp.
"""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from placesim.integers import ceil_div, round_up
from placesim.targets.tenstorrent.counters import (
    NocTraffic,
    TensixCounters,
    count_traffic,
    fetch,
    store,
)
from placesim.targets.tenstorrent.rules import Chip, count_fidelity_passes
from placesim.targets.tenstorrent.sliding_window import Axis, Window
from placesim.targets.tenstorrent.storage import (
    TILE,
    TensorSpec,
    divisors,
    largest_divisor,
    tile_bytes,
)

_REGISTER_TILES = 8
_KERNEL_CODE_BYTES, _MOST_PREFETCHED_BYTES = 200 * 1024, 500 * 1024
_WORMHOLE_ALIGNMENT_BYTES = 32


class Blocks(NamedTuple):
    """The sizes of a Conv3dConfig, in channels and in output pixels."""

    c_in: int
    c_out: int = TILE
    t: int = 1
    h: int = 1
    w: int = 1


BLOCK_WORDS = ("c_in_block", "c_out_block", "t_out_block", "h_out_block", "w_out_block")
"""The names of those sizes in a pin, and in tt-mlir."""


class Conv3d(NamedTuple):
    """One launch of conv3d. Its weights have the type of its input."""

    window: Window
    x: TensorSpec
    out: TensorSpec
    blocks: Blocks
    fidelity: str
    has_bias: bool = False
    in_fp32: bool = False

    @property
    def axes(self) -> tuple[Axis, Axis, Axis]:
        """The depth, the height and the width."""
        assert self.window.depth
        return self.window.depth, self.window.height, self.window.width

    @property
    def taps(self) -> int:
        """The pixels in a window."""
        return prod(axis.kernel for axis in self.axes)

    @property
    def block_tiles(self) -> tuple[int, int, int]:
        """M, K and N of one block's matmul."""
        c_in, c_out, *pixels = self.blocks
        return ceil_div(prod(pixels), TILE), ceil_div(self.taps * c_in, TILE), c_out // TILE

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of blocks along each of their five sizes."""
        sizes = self.x.shape[-1], self.window.out_channels, *(axis.out for axis in self.axes)
        return tuple(map(ceil_div, sizes, self.blocks))

    @property
    def field(self) -> tuple[int, ...]:
        """The input pixels that one block spans along each axis."""
        pairs = zip(self.axes, self.blocks[2:], strict=True)
        return tuple((size - 1) * axis.stride + axis.reach for axis, size in pairs)


def choose_blocks(chip: Chip, conv: Conv3d, is_prepared: bool) -> Blocks:
    """Return TT-NN's default: one pixel, one tile of outputs, and the fewest inputs that align.

    It cannot cut weights that were prepared before the call, and then takes all inputs at once.
    """
    channels = conv.x.shape[-1]
    tried = (Blocks(c_in) for c_in in (() if is_prepared else reversed(divisors(channels))))
    legal = (each for each in tried if not find_fault(chip, conv._replace(blocks=each)))
    return next(legal, Blocks(channels))


def find_fault(chip: Chip, conv: Conv3d) -> str | None:
    """Return why TT-NN would refuse the blocks, or None if it takes them."""
    (c_in, c_out, *_), channels, n = conv.blocks, conv.x.shape[-1], conv.block_tiles[2]
    outputs, most = round_up(conv.window.out_channels, TILE), _count_register_tiles(conv)
    if channels % c_in or c_in % chip.l1_alignment_bytes:
        return f"c_in_block:{c_in} must divide the {channels} padded input channels"
    if c_in < channels and conv.taps * c_in % TILE:
        return f"c_in_block:{c_in} times the kernel's {conv.taps} taps must fill whole tiles"
    if channels // c_in > chip.cores:
        return f"c_in_block:{c_in} gives {channels // c_in} blocks, and each needs a core"
    if outputs % c_out or c_out % TILE or n % min(n, most):
        return (
            f"c_out_block:{c_out} must divide the {outputs} padded output channels, and be whole "
            f"tiles: at most {most}, or a multiple of {most}"
        )
    return None


def count_buffer_bytes(chip: Chip, conv: Conv3d) -> int:
    """Return the size of a core's circular buffers."""
    own_bytes = _count_block_bytes(chip, conv)
    return own_bytes + _count_prefetched_bytes(chip, conv, own_bytes)


def _count_register_tiles(conv: Conv3d) -> int:
    return _REGISTER_TILES // (1 + conv.in_fp32)


def _count_block_bytes(chip: Chip, conv: Conv3d) -> int:
    (m, k, n), tile = conv.block_tiles, tile_bytes(conv.x.dtype)
    pixels, is_reduced = prod(conv.blocks[2:]), conv.counts[0] > 1
    # Only Wormhole multiplies several rows of tiles at once.
    is_tall = chip.dram_alignment_bytes == _WORMHOLE_ALIGNMENT_BYTES
    rows = largest_divisor(m, max(_count_register_tiles(conv) // n, 1)) if is_tall else 1
    window_bytes = min(pixels, 2 * TILE if pixels % TILE else TILE) * k * tile // TILE
    partial_bytes = m * n * (tile_bytes("fp32") if conv.in_fp32 and is_reduced else tile)
    tiles = k * (rows + n) + m * n + is_reduced + (n if conv.has_bias else 0)
    piece_bytes, alignment = conv.blocks.c_in * tile // TILE**2, chip.dram_alignment_bytes
    staged = round_up(piece_bytes + alignment - 1, alignment) + alignment
    staged_bytes = staged if piece_bytes % alignment else 0
    return window_bytes + tiles * tile + partial_bytes * (1 + is_reduced) + staged_bytes


def _count_prefetched_bytes(chip: Chip, conv: Conv3d, own_bytes: int) -> int:
    """Return the buffer that holds all of a block's input pixels, or 0 if TT-NN makes none."""
    left_bytes = chip.l1_bytes - chip.l1_reserved_bytes - _KERNEL_CODE_BYTES - own_bytes
    most_bytes = min(left_bytes, _MOST_PREFETCHED_BYTES)
    depth, height, width = conv.field
    line_bytes = width * conv.blocks.c_in * tile_bytes(conv.x.dtype) // TILE**2
    lines = depth * height
    if conv.taps == 1 or lines * line_bytes > most_bytes or any(a.dilation > 1 for a in conv.axes):
        return 0
    # Long lines of whole pixels are read bank by bank into a scratch area, if there is room.
    scratch = min(lines, most_bytes // line_bytes - lines)
    is_coalesced = conv.counts[0] == 1 and width >= 2 * chip.dram_banks
    has_room = scratch >= min(lines, chip.dram_banks)
    return (lines + (scratch if is_coalesced and has_room else 0)) * line_bytes


@lru_cache(maxsize=1024)
def count_conv3d(chip: Chip, conv: Conv3d) -> TensixCounters:
    """Return the counters of a conv3d, whose cores share out all sizes but the batch."""
    (m, k, n), window, left, shares = conv.block_tiles, conv.window, chip.cores, []
    for count in conv.counts:
        shares.append(min(count, left))
        left //= shares[-1]
    _, outputs, *spatial = map(ceil_div, conv.counts, shares)
    blocks = outputs * prod(spatial) * window.batch // conv.axes[0].out
    pixels, tile, cores = prod(conv.blocks[2:]), tile_bytes(conv.x.dtype), prod(shares)
    piece = conv.x.with_shape((1, conv.blocks.c_in))
    is_prefetched = _count_prefetched_bytes(chip, conv, _count_block_bytes(chip, conv))
    reads = blocks * (prod(conv.field) if is_prefetched else pixels * conv.taps)
    reader = fetch(piece, reads, blocks * (1 if is_prefetched else m))
    if is_prefetched:
        lines = blocks * pixels * conv.taps / window.width.kernel
        reader = reader.plus(NocTraffic(gathers=lines, noc_bytes=blocks * pixels * k * tile / TILE))
    weights = TensorSpec((conv.taps * conv.x.shape[-1], window.out_channels), conv.x.dtype)
    made, others = conv.out.with_shape((1, conv.blocks.c_out)), shares[0] - 1
    # One core fetches and adds the partial sums of those that have the other input channels.
    summing = NocTraffic(l1_trips=blocks * others, noc_bytes=blocks * others * m * n * tile)
    return TensixCounters(
        2 * prod(window.output_shape) * window.weight_shape[2],
        0,
        weights.size_bytes,
        conv.x.size_bytes + conv.out.size_bytes,
        cost_class="conv-3d",
        dtype=conv.x.dtype,
        cores=cores,
        tile_matmuls=blocks * m * k * n,
        fidelity_passes=count_fidelity_passes(conv.fidelity),
        unpacked_bytes=blocks * m * k * n * tile,
        tile_passes=blocks * m * (k + n * (2 + others + conv.has_bias)),
        blocks=blocks * m,
        reader=reader,
        writer=store(made, blocks * pixels, blocks),
        stalls=fetch(weights, outputs * k * n, outputs).plus(summing),
        **count_traffic(
            [(piece, reads * cores), (weights, weights.pages)], [(conv.out, conv.out.pages)]
        ),
    )
