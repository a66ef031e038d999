"""What a matmul program asks of its busiest core and of DRAM, by tt-metal's matmul kernels.

The reader fetches the first operand and the writer the second, a block at a time. A core that
sends a block to others first has all of it, and then waits until each of them has room.
"""

from functools import lru_cache
from math import gcd, prod, sqrt

from placesim.integers import ceil_div
from placesim.targets.tenstorrent.counters import (
    IDLE,
    NocTraffic,
    TensixCounters,
    count_traffic,
    fetch,
    store,
)
from placesim.targets.tenstorrent.kernels import matmul
from placesim.targets.tenstorrent.kernels.matmul import (
    DRAM_SHARDED,
    MULTI_CORE,
    REUSE,
    Matmul,
    Program,
)
from placesim.targets.tenstorrent.rules import Chip, count_fidelity_passes
from placesim.targets.tenstorrent.storage import DRAM, TILE, TensorSpec, tile_bytes

_CLASSES = {DRAM_SHARDED: "matmul-dram", MULTI_CORE: "matmul-plain"}


@lru_cache(maxsize=16384)
def count_matmul(chip: Chip, mm: Matmul, p: Program) -> TensixCounters:
    """Return a matmul's counters."""
    is_shared, cores = p.kind not in (REUSE, MULTI_CORE), p.grid[0] * p.grid[1]
    passes = mm.batch * mm.m // mm.rows(p.kind, p.fuses_batch)
    if p.kind == REUSE:
        passes = ceil_div(ceil_div(mm.batch * mm.m, p.per_m), cores)
    down, across = ceil_div(p.per_m, p.block_m), ceil_div(p.per_n, p.block_n)
    out_blocks, depths = passes * down * across, ceil_div(mm.k, p.block_k)
    results, blocks = passes * p.per_m * p.per_n, out_blocks * depths
    # A lone first operand stays in its buffer while the second's matrices pass by.
    a_passes = 1 if is_shared and mm.batch > 1 and mm.a.pages == mm.m * mm.k else passes
    a_tiles, b_tiles = a_passes * p.per_m * across * mm.k, passes * p.per_n * down * mm.k
    a_receivers, b_receivers = _count_receivers(chip, mm, p) if is_shared else (0, 0)
    reader = _count_operand(p, mm.a, a_tiles, blocks, a_receivers)
    pads = not (mm.transposes_a or (p.kind == REUSE and mm.a.is_local))
    if pads and (padding := -prod(mm.a.shape[-1:]) % TILE):
        # The reader writes zeros behind the end of K in each row's last tile (pad_last_ktile).
        reader = reader.plus(NocTraffic(paddings=a_tiles / mm.k * padding / TILE))
    writer = _count_operand(p, mm.b, b_tiles, blocks, b_receivers)
    if p.kind == DRAM_SHARDED:  # A block is stored in one piece, and the next is asked for ahead.
        writer = writer._replace(requests=blocks, dram_reads=0)
    if not mm.out.is_local:
        writer = writer.plus(store(mm.out, results, out_blocks))
    a_reads = (
        mm.batch * mm.m * mm.k * (mm.n if p.kind == MULTI_CORE else across) * a_passes / passes
    )
    b_reads = mm.n * mm.k * (passes * down if is_shared else ceil_div(mm.batch * mm.m, p.block_m))
    visits = count_traffic(((mm.a, a_reads), (mm.b, b_reads)), [(mm.out, mm.out.pages)])
    if p.kind == DRAM_SHARDED:
        visits["dram_pages"] = 0
    # The output has one buffer, and whoever writes it out fetches the second operand.
    drains = not (mm.out.is_local or p.is_minimal or p.kind == MULTI_CORE)
    if drains:
        visits["drained_bytes"], visits["dram_written_bytes"] = visits["dram_written_bytes"], 0
        visits["drained_l1_bytes"] = visits["scattered_bytes"]
    if is_shared:
        visits["conflict_bytes"] = _count_conflicts(chip, mm, p, a_reads, b_reads)
    a_tile, b_tile = tile_bytes(mm.a.dtype), tile_bytes(mm.b.dtype)
    a_bytes, b_bytes = p.block_k * p.block_m * a_tile, p.block_k * p.block_n * b_tile
    fill_bytes: float = max(a_bytes, b_bytes) * (out_blocks if drains else 1)
    if p.is_minimal:  # Each core of a row or a column hands a block on to the next.
        fill_bytes += (sqrt(chip.cores) - 1) * (a_bytes + b_bytes)
    # The engine holds up to two tiles of a subblock's shorter side while those of the longer side
    # pass by (llk_unpack_AB_matmul.h).
    passing_bytes = b_tile if p.sub_m <= p.sub_n else a_tile
    reloads = min(depths - 1, not mm.has_bias) if matmul.accumulates_in_l1(mm, p) else depths - 1
    return TensixCounters(
        2 * mm.batch * mm.m * mm.k * mm.n * TILE**3,
        0,
        mm.b.size_bytes,
        mm.a.size_bytes + mm.out.size_bytes,
        cost_class="matmul-minimal" if p.is_minimal else _CLASSES.get(p.kind, "matmul"),
        dtype=mm.b.dtype,
        cores=cores,
        tile_matmuls=results * mm.k,
        fidelity_passes=count_fidelity_passes(mm.fidelity),
        unpacked_bytes=results * mm.k * passing_bytes / min(p.sub_m, p.sub_n, 2),
        tile_passes=results * ((1 if p.kind == MULTI_CORE else depths + reloads) + mm.has_bias)
        + a_tiles * mm.transposes_a,
        vector_passes=results * mm.vector_passes,
        blocks=blocks,
        reader=reader,
        writer=writer,
        edge_bytes=fill_bytes,
        restarts=out_blocks - 1 if drains and is_shared else 0,
        **visits,
    )


def _count_receivers(chip: Chip, mm: Matmul, p: Program) -> tuple[int, int]:
    """Return how many other cores the multicast of each operand reaches."""
    if p.kind == DRAM_SHARDED:  # The banks' cores are all over the grid.
        return chip.cores, 0
    rows, columns = p.grid
    if mm.a.is_local and mm.a.sharding == matmul.SHARDING_OF[p.kind]:
        columns = max(columns, mm.a.grid[1])  # A shard may be on a core without work.
    return columns - 1, rows - 1


def _count_operand(
    p: Program, tensor: TensorSpec, tiles: int, blocks: int, receivers: int
) -> NocTraffic:
    """Return the traffic of the core that fetches an operand, and sends it to so many others."""
    moves = IDLE if tensor.is_local else fetch(tensor, tiles, blocks)
    if not receivers:
        return moves
    size_bytes = tiles * tile_bytes(tensor.dtype)
    if p.is_minimal:
        return moves.plus(NocTraffic(handshakes=blocks, noc_bytes=size_bytes))
    sent = NocTraffic(handshakes=blocks, multicast_bytes=size_bytes, hops=blocks * receivers)
    return moves.plus(sent)


def _count_conflicts(chip: Chip, mm: Matmul, p: Program, a_reads: float, b_reads: float) -> float:
    """Return what DRAM's banks could move while they idle.

    Multicasts keep all cores at one place along K. Where K runs along the rows of an operand, and a
    row is a whole number of rounds through the banks, two thin blocks then reach only a few banks.
    """
    idle = gcd(mm.k, chip.dram_banks) / (2 * p.block_k) - 1
    operands = (mm.a, a_reads * (not mm.transposes_a)), (mm.b, b_reads * mm.transposes_b)
    read_bytes = sum(n * each.page_bytes for each, n in operands if each.memory == DRAM)
    return max(idle, 0) * read_bytes
