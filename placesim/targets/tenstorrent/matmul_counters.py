"""What a matmul program asks of its busiest core and of DRAM, by tt-metal's matmul kernels."""

from functools import lru_cache

from placesim.integers import ceil_div
from placesim.targets.tenstorrent.counters import (
    IDLE,
    NocTraffic,
    TensixCounters,
    count_traffic,
    fetch,
    store,
)
from placesim.targets.tenstorrent.matmul import DRAM_SHARDED, MULTI_CORE, REUSE, Matmul, Program
from placesim.targets.tenstorrent.rules import Chip, count_fidelity_passes
from placesim.targets.tenstorrent.storage import TILE, TensorSpec, tile_bytes

_CLASSES = {DRAM_SHARDED: "matmul-dram", MULTI_CORE: "matmul-plain"}


@lru_cache(maxsize=16384)
def count_matmul(chip: Chip, mm: Matmul, p: Program) -> TensixCounters:
    """Return a matmul's counters. The reader fetches the first operand, the writer the second."""
    is_shared, cores = p.kind not in (REUSE, MULTI_CORE), p.grid[0] * p.grid[1]
    passes = mm.batch * mm.m // mm.rows(p.kind, p.fuses_batch)
    if p.kind == REUSE:
        passes = ceil_div(ceil_div(mm.batch * mm.m, p.per_m), cores)
    down, across = ceil_div(p.per_m, p.block_m), ceil_div(p.per_n, p.block_n)
    depths = ceil_div(mm.k, p.block_k)
    blocks, results = passes * down * across * depths, passes * p.per_m * p.per_n
    a_tiles, b_tiles = passes * p.per_m * across * mm.k, passes * p.per_n * down * mm.k
    reader = _count_operand(mm.a, a_tiles, blocks, is_shared and p.grid[1] > 1)
    writer = _count_operand(mm.b, b_tiles, blocks, is_shared and p.grid[0] > 1)
    if p.kind == DRAM_SHARDED:  # A block is stored in one piece, and the next is asked for ahead.
        writer = writer._replace(requests=blocks, dram_reads=0)
    if not mm.out.is_local:
        writer = writer.plus(store(mm.out, results, passes * down * across))
    a_reads = mm.batch * mm.m * mm.k * (mm.n if p.kind == MULTI_CORE else across)
    b_reads = passes * down * mm.n * mm.k
    if not is_shared:
        b_reads = ceil_div(mm.batch * mm.m, p.block_m) * mm.n * mm.k
    visits = count_traffic(((mm.a, a_reads), (mm.b, b_reads)), [(mm.out, mm.out.pages)])
    if p.kind == DRAM_SHARDED:
        visits["dram_pages"] = 0
    a_tile, b_tile = tile_bytes(mm.a.dtype), tile_bytes(mm.b.dtype)
    last_bytes = 0 if mm.out.is_local else p.block_m * p.block_n * mm.out.page_bytes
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
        unpacked_bytes=results * mm.k * (b_tile if p.block_m <= p.block_n else a_tile),
        tile_passes=results * (depths + mm.has_bias),
        vector_passes=results * mm.vector_passes,
        blocks=blocks,
        reader=reader,
        writer=writer,
        edge_bytes=p.block_k * max(p.block_m * a_tile, p.block_n * b_tile) + last_bytes,
        restarts=0 if mm.out.is_local or not is_shared else passes * down * across - 1,
        **visits,
    )


def _count_operand(tensor: TensorSpec, tiles: int, blocks: int, is_multicast: bool) -> NocTraffic:
    """Return an operand's traffic. A sender waits for each block until all receivers have room."""
    moves = IDLE if tensor.is_local else fetch(tensor, tiles, blocks)
    if not is_multicast:
        return moves
    return moves.plus(NocTraffic(handshakes=blocks, noc_bytes=tiles * tile_bytes(tensor.dtype)))
