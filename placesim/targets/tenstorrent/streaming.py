"""Kernels that stream pages through the cores once: all but matmul, conv and attention.

They differ most in whether a reader waits for each page before it asks for the next.
"""

from collections.abc import Sequence
from functools import partial
from math import inf, prod
from typing import NamedTuple

from placesim.integers import ceil_div
from placesim.names import by_name
from placesim.targets.tenstorrent.counters import (
    IDLE,
    NocTraffic,
    TensixCounters,
    Visit,
    count_traffic,
    fetch,
    store,
)
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.storage import DRAM, TILE, TensorSpec, tile_bytes


class StreamPattern(NamedTuple):
    """How a kernel works. Passes, blocks and reorders are for each tile."""

    cost_class: str
    tiles_at_once: float = 1
    rows_at_once: float = 1
    """The pages of a tiled or a row-major tensor that share one round trip."""
    by_rows: bool = False
    """A core takes whole rows of tiles."""
    passes: float = 0
    vector_passes: float = 0
    reorders: float = 0
    row_blocks: float = 0
    """For each row of tiles."""
    reads_part: bool = False
    """It reads no more of an operand than it writes."""
    writes_part: bool = False
    reshapes: bool = False
    pads: bool = False
    in_one_piece: bool = False
    """It copies a shard that stays on its core at once, and not page by page."""


_SHARD = StreamPattern("copy-shard", inf, inf, reads_part=True)
_UNSHARD = StreamPattern("copy-shard-out", inf, inf, writes_part=True)
PATTERNS = by_name(
    {
        "tilize": StreamPattern("copy-tilize", rows_at_once=TILE, by_rows=True, passes=1),
        "tilize_with_val_padding": StreamPattern(
            "copy-tilize-padded", by_rows=True, passes=1, pads=True
        ),
        "untilize": StreamPattern("copy-untilize", rows_at_once=TILE, by_rows=True, passes=1),
        "untilize_with_unpadding": StreamPattern("copy-untilize-padded", by_rows=True, passes=1),
        "interleaved_to_sharded interleaved_to_sharded_partial": _SHARD,
        "sharded_to_interleaved sharded_to_interleaved_partial": _UNSHARD,
        "reshard": StreamPattern("copy-shard-across", inf, inf),
        "move": StreamPattern("copy-move", in_one_piece=True),
        "halo untilize_with_halo_v2": StreamPattern("copy-move-halo", in_one_piece=True),
        "padded_slice": StreamPattern("slice-padded", TILE, TILE, reads_part=True),
        "slice_write": StreamPattern("slice-write", TILE, TILE, writes_part=True),
        "copy clone": StreamPattern("copy"),
        "typecast": StreamPattern("cast", passes=1, vector_passes=1),
        "reshape reshape_view": StreamPattern("copy-reshape", reorders=1, reshapes=True),
    }
)
COPY = StreamPattern("")


def list_kind_patterns(chip: Chip) -> dict[str, StreamPattern]:
    """Return the pattern of each kind of op that does more than copy. Its class may be empty."""
    figures, in_flight = chip.kernels, chip.kernels.tiles_in_flight
    norm, softmax = figures.norm_passes, figures.softmax_passes
    by_rows = partial(StreamPattern, by_rows=True)
    return by_name(
        {
            "elementwise": StreamPattern("elementwise", passes=1),
            "activation transcendental": StreamPattern("", passes=1, vector_passes=1),
            "batch_norm": StreamPattern(
                "batch_norm", passes=figures.batch_norm_passes, reorders=figures.batch_norm_reorders
            ),
            "norm": by_rows("norm", in_flight, passes=norm, row_blocks=norm),
            "softmax": by_rows(
                "softmax", in_flight, passes=softmax, vector_passes=1, row_blocks=softmax
            ),
            "reduce pool": StreamPattern("reduce", passes=1),
            "sort fft": by_rows(
                "sort", passes=figures.sort_passes, vector_passes=figures.sort_vector_passes
            ),
            "resize": StreamPattern("resize", reads_part=True),
            "cast": PATTERNS["typecast"],
            "gather": StreamPattern("gather", reads_part=True),
            "slice fill": StreamPattern("", reads_part=True),
            "collective": StreamPattern("collective", in_flight, in_flight),
        }
    )


def choose_permute_pattern(chip: Chip, given: TensorSpec, made: TensorSpec) -> StreamPattern:
    """Return how a permute works: it moves whole tiles, transposes each, or rebuilds them."""
    (height, width), (new_height, new_width) = ((1, 1, *each.shape)[-2:] for each in (given, made))
    if (height, width) == (new_height, new_width):
        return StreamPattern("transpose")
    is_regrouped = len(given.shape) != len(made.shape) and not (height % TILE or new_height % TILE)
    is_whole = height == new_height or is_regrouped
    if is_whole and not (width % TILE or new_width % TILE):
        return StreamPattern("transpose-heads", chip.kernels.tiles_in_flight, by_rows=True)
    if given.tiled and (height, width) == (new_width, new_height):
        return StreamPattern("transpose", passes=1)
    return StreamPattern("transpose-rows", rows_at_once=TILE, reorders=1, pads=True)


def count_stream(
    chip: Chip,
    pattern: StreamPattern,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    cores: int | None = None,
) -> TensixCounters:
    """Return the counters of a kernel, on `cores` if a trace says how many it ran on."""
    if pattern.writes_part and inputs:
        outputs = [each.with_shape(inputs[0].shape) for each in outputs]
    made, reads, writes, moved_bytes = 0, list[Visit](), list[Visit](), 0.0
    for tensor in outputs:
        made += prod(tensor.shape)
        writes.append((tensor, tensor.pages))
    whole, is_partial = list(outputs), pattern.reads_part or pattern.reshapes
    for tensor in inputs:
        pages: float = tensor.pages
        read = pages * _count_page_reads(pattern, tensor, outputs, made) if is_partial else pages
        reads.append((tensor, read))
        moved_bytes += min(read, pages) * tensor.page_bytes
        if read >= pages:
            whole.append(tensor)
    lead = max(whole or inputs, key=_rank_as_lead)
    cores, part = _split_work(chip, pattern, lead, cores)
    tiles, writer = _count_tiles(lead) * part, IDLE
    for tensor, pages in writes:
        moved_bytes += pages * tensor.page_bytes
        if not tensor.is_local:
            trips = _count_trips(pattern, tensor, pages * part)
            writer = writer.plus(store(tensor, pages * part, trips))
    untilizes = pattern.in_one_piece and any(a.tiled > b.tiled for a in inputs for b in outputs)
    return TensixCounters(
        0,
        made,
        0,
        round(moved_bytes),
        cost_class=pattern.cost_class,
        dtype=(*inputs, *outputs)[0].dtype,
        cores=cores,
        tile_passes=tiles * (pattern.passes + untilizes),
        vector_passes=tiles * pattern.vector_passes,
        blocks=pattern.row_blocks * tiles * lead.grid[1] / max(lead.tiles[1], 1),
        reader=_count_reader(pattern, reads, outputs, part),
        writer=writer,
        **count_traffic(reads, writes),
    )


def count_buffer_bytes(tensors: Sequence[TensorSpec]) -> int:
    """Return the size of the circular buffers: two tiles for each operand that needs one."""
    return 2 * sum([tile_bytes(each.dtype) for each in tensors[:4] if not each.is_local])


def _rank_as_lead(tensor: TensorSpec) -> tuple[bool, bool, int]:
    return tensor.is_local, tensor.tiled, tensor.pages * tensor.page_bytes


def _split_work(
    chip: Chip, pattern: StreamPattern, lead: TensorSpec, cores: int | None
) -> tuple[int, float]:
    """Return the cores at work, and the busiest one's part of it."""
    if lead.is_local:
        return prod(lead.grid), lead.shard_pages / max(lead.pages, 1)
    units = max(lead.tiles[0] if pattern.by_rows else lead.pages, 1)
    if cores and cores > units:  # Newer kernels also split long rows.
        units = max(lead.pages, 1)
    cores = min(cores or chip.cores, units)
    return cores, ceil_div(units, cores) / units


def _count_tiles(tensor: TensorSpec) -> float:
    return prod(tensor.tiles) if tensor.tiled else prod(tensor.shape) / TILE**2


def _count_page_reads(
    pattern: StreamPattern, tensor: TensorSpec, outputs: Sequence[TensorSpec], made: int
) -> float:
    """Return how often each page of an operand is read."""
    if pattern.reads_part:
        return min(made / max(prod(tensor.shape), 1), 1)
    out = outputs[0] if outputs else tensor
    if pattern.reshapes and out.tiled and out.shape[-1:] != tensor.shape[-1:]:
        # Each row of a new tile comes from another old one.
        height, width = (min(size, TILE) for size in (1, 1, *out.shape)[-2:])
        return ceil_div(height * width, TILE) * out.pages / max(tensor.pages, 1)
    return 1


def _count_trips(pattern: StreamPattern, tensor: TensorSpec, pages: float) -> float:
    at_once = pattern.tiles_at_once if tensor.tiled else pattern.rows_at_once
    if pattern.cost_class == "copy-shard" and not tensor.tiled and tensor.memory == DRAM:
        at_once = 1  # Each row goes through a scratch buffer that has DRAM's alignment.
    return max(pages / at_once, 1) if pages else 0


def _count_reader(
    pattern: StreamPattern, reads: Sequence[Visit], outputs: Sequence[TensorSpec], part: float
) -> NocTraffic:
    is_local = outputs and outputs[0].is_local and all(each.is_local for each, _ in reads)
    if is_local and not pattern.passes:
        shard_pages = outputs[0].shard_pages
        requests = 1 if pattern.in_one_piece else shard_pages
        return NocTraffic(requests=requests, noc_bytes=shard_pages * outputs[0].page_bytes)
    most_pages = pages = values = 0.0
    for tensor in outputs:
        if tensor.tiled:
            most_pages = max(most_pages, tensor.pages * part)
            pages += tensor.pages
            values += prod(tensor.shape) / TILE**2
    total, dram_reads, l1_trips = IDLE, 0.0, 0.0
    for tensor, read in reads:
        if not tensor.is_local:
            # Each core needs all of a small operand.
            own = max(read * part, min(read, most_pages if pattern.passes and tensor.tiled else 0))
            total = total.plus(moves := fetch(tensor, own, _count_trips(pattern, tensor, own)))
            dram_reads, l1_trips = max(dram_reads, moves.dram_reads), max(l1_trips, moves.l1_trips)
    if pattern.passes and len(reads) > 1:  # It asks for a page of each operand, and waits once.
        total = total._replace(dram_reads=dram_reads, l1_trips=max(l1_trips - dram_reads, 0))
    if not (pattern.reorders or pattern.pads):
        return total
    paddings = pages * part - values * part if pattern.pads else 0
    return total._replace(reorders=pattern.reorders * (values * part), paddings=paddings)
