"""The halo kernel, which gives each core of a conv or a pool all the input rows that it needs.

The rules follow tt-metal's sliding_window.cpp and untilize_with_halo_program_factory.cpp.
"""

from functools import lru_cache
from math import prod, sqrt

from placesim.integers import ceil_div, round_up
from placesim.targets.tenstorrent.counters import NocTraffic, TensixCounters
from placesim.targets.tenstorrent.sliding_window import Window
from placesim.targets.tenstorrent.storage import L1, TILE, TensorSpec, tile_bytes

COST_CLASS = "copy-move-halo"
"""That of kernels which untilize shards, and copy their rows within L1."""
READERS = 2
"""Both of a core's data movement processors can gather rows."""
# A table holds uint16s: two for a run of padding, and three for a copy.
_PADDING_ENTRY_BYTES, _COPY_ENTRY_BYTES = 4, 6


def count_channels(shard: TensorSpec) -> int:
    """Return the channels that each core holds, with their padding."""
    return shard.shard[1] * (TILE if shard.tiled else 1)


@lru_cache(maxsize=4096)
def plan_halo(window: Window, shard: TensorSpec, step: int = TILE) -> TensorSpec:
    """Return the input in rows, with each core's neighbours and padding beside its own pixels.

    A core's share of the output is a multiple of `step` pixels.
    """
    rows, columns = shard.grid
    pixels = window.count_halo_rows(round_up(ceil_div(window.output_shape[2], rows), step))
    shape = 1, 1, max(pixels, 1) * rows, count_channels(shard) * columns
    dtype = "fp32" if shard.dtype == "fp32" else "bf16"
    return TensorSpec(shape, dtype, False, L1, shard.sharding, shard.grid)


def count_buffer_bytes(shard: TensorSpec, halo: TensorSpec) -> int:
    """Return each reader's row of padding and, for tiles, its two rows of untilized tiles."""
    untilized = 2 * shard.shard[1] * tile_bytes(halo.dtype) if shard.tiled else 0
    return READERS * (halo.page_bytes + untilized)


def count_runs(window: Window, halo: TensorSpec) -> int:
    """Return the runs of pixels between a core's padding: lines, or a transposed conv's pixels."""
    if window.width.spread > 1:
        return ceil_div(halo.shard[0], window.height.spread * window.width.spread)
    return ceil_div(halo.shard[0], window.width.padded) + 1


def count_table_bytes(window: Window, shard: TensorSpec, halo: TensorSpec, alignment: int) -> int:
    """Estimate the config tensors: each reader has one for padding and one for copies.

    A copy ends with a run of pixels, and with a block of untilized rows.
    """
    runs = count_runs(window, halo)
    copies = runs + (shard.shard[0] if shard.tiled else 0) + READERS * window.height.reach
    sizes = runs * _PADDING_ENTRY_BYTES, copies * _COPY_ENTRY_BYTES
    return READERS * sum(round_up(ceil_div(size, READERS), alignment) for size in sizes)


@lru_cache(maxsize=4096)
def count_halo(shard: TensorSpec, halo: TensorSpec, runs: int = 1) -> TensixCounters:
    """Return the counters of a halo, which untilizes 32 rows at a time and sends them on.

    Each reader fills the padding or copies the pixels of half of the runs.
    """
    rows, cores = halo.shard[0], prod(halo.grid)
    own = ceil_div(prod(shard.shape[:-1]), halo.grid[0])
    blocks = ceil_div(own, TILE) if shard.tiled else 0
    # A network runs one way, so the rows for one of two neighbours go round the grid's whole line
    # of cores, and share its links with those of all the others.
    shared = max(rows - own, 0) * max(sqrt(cores) / 2 - 1, 0) if runs == 1 else 0
    return TensixCounters(
        0,
        prod(halo.shape),
        0,
        shard.size_bytes + halo.size_bytes,
        cost_class=COST_CLASS,
        dtype=shard.dtype,
        cores=cores,
        tile_passes=blocks * ceil_div(halo.shard[1], TILE),
        blocks=blocks,
        reader=NocTraffic(requests=runs, noc_bytes=(rows + shared) * halo.page_bytes),
        # A reader waits for its writes before it gives a block back to the engine, and at the end.
        stalls=NocTraffic(l1_trips=max(blocks / READERS, 1)),
    )
