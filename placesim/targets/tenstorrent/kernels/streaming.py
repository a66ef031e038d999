"""Kernels that stream whole pages through the cores once.

They differ most in how the work is split, and in whether a reader waits for each page before it
asks for the next. Both follow each op's program factory in tt-metal.
"""

from collections.abc import Sequence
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

# threshold_row_block of tilize and untilize: wider rows of tiles are shared among cores.
_WIDE_TILES = 32
_BF16_TILE_BYTES = tile_bytes("bf16")


class StreamPattern(NamedTuple):
    """How a kernel works. Passes are over each tile."""

    cost_class: str
    tiles_at_once: float = 1
    rows_at_once: float = 1
    """The pages of a tiled or a row-major tensor that share one round trip."""
    by_rows: bool = False
    """A core takes whole rows of tiles."""
    reduces: bool = False
    """A core takes whole rows or columns of tiles, or all that goes into some new tiles."""
    passes: float = 0
    vector_passes: float = 0
    reorders: float = 0
    """Tiles that the reader puts together, for each tile."""
    tile_blocks: float = 0
    row_blocks: float = 0
    """How often the engine is set up for each tile, and for each row of tiles."""
    reads_part: bool = False
    """It reads no more of an operand than it writes."""
    writes_part: bool = False
    rereads: bool = False
    """It reads a small operand again wherever that is needed."""
    pads: bool = False
    in_one_piece: bool = False
    """It copies a shard that stays on its core at once, and not page by page."""
    holds_rows: bool = False
    """It writes nothing of a row of tiles until it has read all of that row."""


_SHARD = StreamPattern("copy-shard", inf, inf, reads_part=True)
_UNSHARD = StreamPattern("copy-shard-out", inf, inf, writes_part=True)
_RELAYOUT = StreamPattern("", by_rows=True, passes=1, holds_rows=True)
PATTERNS = by_name(
    {
        "tilize": _RELAYOUT._replace(cost_class="copy-tilize", rows_at_once=TILE),
        "tilize_with_val_padding": _RELAYOUT._replace(cost_class="copy-tilize-padded", pads=True),
        "untilize": _RELAYOUT._replace(cost_class="copy-untilize", rows_at_once=TILE, row_blocks=1),
        "untilize_with_unpadding": _RELAYOUT._replace(
            cost_class="copy-untilize-padded", row_blocks=1
        ),
        "interleaved_to_sharded interleaved_to_sharded_partial": _SHARD,
        "sharded_to_interleaved sharded_to_interleaved_partial": _UNSHARD,
        "reshard": StreamPattern("copy-shard-across", inf, inf),
        "move": StreamPattern("copy-move", in_one_piece=True),
        "padded_slice": StreamPattern("slice-padded", TILE, TILE, reads_part=True),
        "slice_write": StreamPattern("slice-write", TILE, TILE, writes_part=True),
        "copy clone": StreamPattern("copy"),
        "typecast": StreamPattern("cast", passes=1, vector_passes=1),
    }
)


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
    made = sum([prod(each.shape) for each in outputs])
    reads = [(each, each.pages * _count_passes_over(pattern, each, made)) for each in inputs]
    writes: list[Visit] = [(each, each.pages) for each in outputs]
    moved_bytes = sum([pages * tensor.page_bytes for tensor, pages in reads + writes])
    whole = [tensor for tensor, pages in writes + reads if pages >= tensor.pages]
    lead = max((outputs if pattern.reads_part else whole) or inputs, key=_rank_as_lead)
    units = _count_units(pattern, lead, whole, outputs)
    if lead.is_local:
        cores, pieces = prod(lead.grid), lead.grid[1]
        part = lead.shard_pages / max(lead.pages, 1)
    else:
        pieces = max(_count_row_pieces(chip, lead, whole, cores), 1) if pattern.by_rows else 1
        units *= pieces
        cores = min(cores or chip.cores, units)
        part = ceil_div(units, cores) / units
    if pieces > 1:
        reads, writes = _cut_rows(reads, pieces), _cut_rows(writes, pieces)
    tiles, writer = _count_tiles(lead) * part, IDLE
    if pattern.reads_part and lead.is_local and not lead.tiled and inputs and inputs[0].tiled:
        writer = NocTraffic(requests=lead.shard_pages)  # It copies each untilized row into place.
    for tensor, pages in writes:
        if not tensor.is_local:
            trips = _count_trips(pattern, tensor, pages * part)
            writer = writer.plus(store(tensor, pages * part, trips))
    if pattern.passes and len(reads) > 1:
        reads = [_count_rereads(pattern, each, lead, part) for each in reads]
    row_tiles = max(lead.tiles[1], 1) / lead.grid[1]
    width = max(tile_bytes(lead.dtype) / _BF16_TILE_BYTES, 1)
    return TensixCounters(
        0,
        made,
        0,
        round(moved_bytes),
        cost_class=pattern.cost_class,
        dtype=(*inputs, *outputs)[0].dtype,
        cores=cores,
        tile_passes=tiles * pattern.passes * width,
        vector_passes=tiles * pattern.vector_passes,
        blocks=tiles * (pattern.tile_blocks + pattern.row_blocks / row_tiles),
        reader=_count_reader(pattern, reads, outputs, part),
        writer=writer,
        conflict_bytes=sum([_count_conflict_bytes(chip, *each) for each in reads]),
        overlaps=not (pattern.holds_rows and units <= cores),
        **count_traffic(reads, writes),
    )


def _count_passes_over(pattern: StreamPattern, tensor: TensorSpec, made: int) -> float:
    """Return how often an operand is read. A small table's rows are fetched again and again."""
    if not pattern.reads_part:
        return 1
    fraction = made / max(prod(tensor.shape), 1)
    is_table = pattern.rereads and not tensor.tiled and "int" not in tensor.dtype
    return fraction if is_table else min(fraction, 1)


def _rank_as_lead(tensor: TensorSpec) -> tuple[bool, bool, int]:
    return tensor.is_local, tensor.tiled, tensor.pages * tensor.page_bytes


def _count_units(
    pattern: StreamPattern,
    lead: TensorSpec,
    whole: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
) -> int:
    """Return the number of the pieces of work that are dealt out to the cores."""
    if pattern.by_rows:
        alike = [each for each in whole if each.tiled and each.pages == lead.pages]
        return max(min([each.tiles[0] for each in alike or [lead]]), 1)
    if pattern.reduces and outputs:
        (height, width), out = (1, 1, *lead.shape)[-2:], outputs[0]
        if out.shape[-1:] != (width,):
            return max(lead.tiles[0], 1)
        is_down = prod(out.shape) * height == prod(lead.shape)
        return max(lead.pages // max(ceil_div(height, TILE), 1) if is_down else out.pages, 1)
    return max(lead.pages, 1)


def _count_row_pieces(
    chip: Chip, lead: TensorSpec, whole: Sequence[TensorSpec], cores: int | None
) -> int:
    """Return among how many cores a tilize or an untilize shares each row of tiles."""
    down, across = lead.tiles
    if all(each.tiled for each in whole) or not lead.tiled or not (cores or across > _WIDE_TILES):
        return 1
    return min((cores or chip.cores) // max(down, 1), across)


def _cut_rows(visits: Sequence[Visit], pieces: int) -> list[Visit]:
    """Return the visits with each interleaved row in pieces, one for each core that shares it."""
    return [
        (each, pages)
        if each.tiled or each.is_sharded
        else (each._replace(grid=(1, pieces)), pages * pieces)
        for each, pages in visits
    ]


def _count_tiles(tensor: TensorSpec) -> float:
    return prod(tensor.tiles) if tensor.tiled else prod(tensor.shape) / TILE**2


def _count_rereads(pattern: StreamPattern, visit: Visit, lead: TensorSpec, part: float) -> Visit:
    """Return how many pages all cores read of an operand that may be smaller than the others."""
    tensor, pages = visit
    if pages >= lead.pages or not (tensor.tiled and lead.tiled and part):
        return visit
    if pattern.rereads and tensor.shape[-1:] == lead.shape[-1:]:
        return tensor, lead.pages
    if pattern.rereads and prod(tensor.shape) > 1:
        return tensor, max(pages, lead.tiles[0])
    return tensor, min(pages / part, lead.pages)  # Each core reads it once.


def _count_conflict_bytes(chip: Chip, tensor: TensorSpec, pages: float) -> float:
    """Return what the other banks could move while a tensor of a few pages is read over again."""
    if tensor.memory != DRAM or not 0 < tensor.pages < min(chip.dram_banks, pages):
        return 0
    return pages * tensor.page_bytes * (chip.dram_banks / tensor.pages - 1)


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
    total, dram_reads, l1_trips = IDLE, 0.0, 0.0
    for tensor, pages in reads:
        if not tensor.is_local:
            own = pages * part
            total = total.plus(moves := fetch(tensor, own, _count_trips(pattern, tensor, own)))
            dram_reads, l1_trips = max(dram_reads, moves.dram_reads), max(l1_trips, moves.l1_trips)
    if pattern.passes and not pattern.by_rows and len(reads) > 1:
        # It asks for a page of each operand, and waits once.
        total = total._replace(dram_reads=dram_reads, l1_trips=max(l1_trips - dram_reads, 0))
    if not (pattern.reorders or pattern.pads) or not (outputs and outputs[0].tiled):
        return total
    out = outputs[0]
    words = out.page_bytes / _BF16_TILE_BYTES * part
    paddings = (out.pages - prod(out.shape) / TILE**2) * words if pattern.pads else 0
    return total._replace(reorders=pattern.reorders * out.pages * words, paddings=paddings)
