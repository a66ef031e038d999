"""The fold of a thin image before its first conv, as ttnn.fold does it with transposes.

Tiles would pad the three channels of a pixel to 32. The fold keeps the image in rows on shards, and
packs each square of stride x stride pixels into one, so that the conv has a stride of 1. The steps
are those of fold_with_transpose_sharded_ in tt-metal's fold.cpp.
"""

from collections.abc import Iterator
from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple

from placesim.integers import ceil_div, round_up
from placesim.targets.tenstorrent.counters import NocTraffic, TensixCounters
from placesim.targets.tenstorrent.kernels.halo import COST_CLASS, READERS
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.sliding_window import CHANNEL_STEP, Axis, Window
from placesim.targets.tenstorrent.storage import (
    HEIGHT,
    L1,
    TILE,
    Shape,
    TensorSpec,
    largest_divisor,
    tile_bytes,
)


class Fold(NamedTuple):
    """A call of ttnn.fold, and the conv that then gives the same result."""

    stride: int
    padding: tuple[int, ...]
    """Above, below, left and right of the image, and before and after its channels."""
    cores: int
    window: Window


class Step(NamedTuple):
    """One kernel of a fold."""

    kernel: str
    counters: TensixCounters
    result: TensorSpec
    buffer_bytes: int


def plan_fold(chip: Chip, window: Window, shape: Shape) -> Fold | None:
    """Return the fold of an image of this shape, or None if TT-NN has none for it."""
    height, width, stride = window.height, window.width, window.height.stride
    is_planar = shape == (window.batch, window.in_channels, height.size, width.size)
    # The source pads the transposed image with the sides of the original, so they must be equal.
    if not is_planar or height != width or height.dilation * height.spread > 1 or window.depth:
        return None
    side, kernel = height.padded // stride, ceil_div(height.kernel, stride)
    is_even = not (height.padded % stride or TILE % stride) and side - kernel + 1 == height.out
    if not is_even or kernel == 1 or height.size % CHANNEL_STEP or window.in_channels >= TILE:
        return None
    planes = round_up(window.in_channels, max(CHANNEL_STEP // gcd(stride, CHANNEL_STEP), 1))
    axis, margin = Axis(side, height.out, kernel), (height.padded - height.size) // 2
    return Fold(
        stride,
        (margin, margin, margin, margin, 0, planes - window.in_channels),
        largest_divisor(window.batch * planes, chip.cores),  # A transpose takes whole planes.
        Window(window.batch, axis, axis, planes * stride**2, window.out_channels),
    )


def list_steps(fold: Fold, image: TensorSpec, result: TensorSpec) -> Iterator[Step]:
    """Yield the kernels from an image in rows, which is sharded by planes, to the conv's input."""
    batch, channels, _, width = image.shape
    planes, stride = channels + fold.padding[-1], fold.stride
    side = round_up(fold.window.height.size * stride, TILE)
    lines, packed = side // stride, planes * stride
    for kernel, shape in (
        ("pad", (batch, planes, side, width)),
        ("transpose", (batch, planes, width, side)),
        ("pad", (batch, planes, side, side)),
        ("permute", (batch, lines, packed, side)),
        ("transpose", (batch, lines, side, packed)),
        ("permute", (batch, lines, lines, packed * stride)),
    ):
        made = TensorSpec(shape, image.dtype, False, L1, HEIGHT, (fold.cores, 1))
        yield _count_step(kernel, made)
    yield _count_step("slice", result)


@lru_cache(maxsize=256)
def _count_step(kernel: str, made: TensorSpec) -> Step:
    """Return a kernel that copies rows between shards, or that tilizes and transposes planes."""
    rows, cores = made.shard_pages, prod(made.grid)
    # Rows that follow each other on both sides go in one piece. A permute asks for each.
    reads = rows / READERS if kernel == "permute" else ceil_div(rows, TILE)
    passes, buffer_bytes = 0.0, made.page_bytes
    if kernel == "transpose":
        height, width = made.shape[-2:]
        passes, reads = 2 * prod(made.tiles) / cores, rows * width / height
        down, across = ceil_div(height, TILE), ceil_div(width, TILE)
        buffer_bytes = (down * across + 2 * (down + across)) * tile_bytes(made.dtype)
    counters = TensixCounters(
        0,
        prod(made.shape),
        0,
        2 * made.size_bytes,
        cost_class=COST_CLASS,
        dtype=made.dtype,
        cores=cores,
        tile_passes=passes,
        reader=NocTraffic(gathers=reads, noc_bytes=rows * made.page_bytes),
    )
    return Step(kernel, counters, made, buffer_bytes)
