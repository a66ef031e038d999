"""TT-NN's matmul programs: how each splits the work over cores, its buffers and its counters.

The rules follow tt-metal's matmul_program_config.cpp and its program factories.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from placesim.integers import ceil_div, round_up
from placesim.targets.tenstorrent.counters import (
    IDLE,
    NocTraffic,
    TensixCounters,
    count_traffic,
    fetch,
    store,
)
from placesim.targets.tenstorrent.rules import Chip, Grid, count_fidelity_passes
from placesim.targets.tenstorrent.storage import (
    BLOCK,
    DRAM,
    HEIGHT,
    TILE,
    WIDTH,
    TensorSpec,
    divisors,
    tile_bytes,
    used_grid,
)

# Which operand is multicast: both, along a rectangle's rows and columns; the first, to cores that
# share out the columns; the second, to cores that share out the rows.
MCAST_2D, MCAST_IN0, MCAST_IN1 = "mcast_2d", "mcast_in0", "mcast_in1"
DRAM_SHARDED = "dram_sharded"
"""A core beside each DRAM bank, with the weights of that bank."""
REUSE = "reuse"
"""Each core has matmuls of its own."""
MULTI_CORE = "multi_core"
"""The last resort, which fetches both tiles for each multiplication."""
SHARDING_OF = {
    MCAST_2D: BLOCK,
    MCAST_IN0: WIDTH,
    MCAST_IN1: HEIGHT,
    DRAM_SHARDED: WIDTH,
    REUSE: HEIGHT,
    MULTI_CORE: HEIGHT,
}
_CLASSES = {DRAM_SHARDED: "matmul-dram", MULTI_CORE: "matmul-plain"}
_SCRATCH_BYTES = 64


class Matmul(NamedTuple):
    """A matmul with its operands. Sizes are in tiles."""

    batch: int
    """The matmuls that have a second operand of their own. Others are stacked into `m`."""
    m: int
    k: int
    n: int
    a: TensorSpec
    b: TensorSpec
    out: TensorSpec
    fidelity: str
    has_bias: bool = False
    in_fp32: bool = False
    """Partial sums are kept in fp32."""
    vector_passes: int = 0
    """The passes of a fused activation."""

    def rows(self, kind: str) -> int:
        """Return the rows of tiles that a program deals out. Most loop over the batch."""
        return self.m * (self.batch if kind in (REUSE, MULTI_CORE) else 1)


class Program(NamedTuple):
    """A program config. Blocks are what a core has in its circular buffers at once."""

    kind: str
    grid: Grid
    per_m: int
    per_n: int
    block_m: int
    block_n: int
    block_k: int


_SQUARES = [Program(MCAST_2D, (1, 1), n, n, n, n, 2) for n in (16, 8, 4, 2, 1)]


def choose_kind(sharding: str, batch: int) -> str:
    """Return the program that takes or gives tensors sharded this way."""
    by_rows = REUSE if batch > 1 else MCAST_IN1
    return {BLOCK: MCAST_2D, WIDTH: MCAST_IN0}.get(sharding, by_rows)


def choose_grid(chip: Chip, kind: str, cores: int | None = None) -> Grid:
    """Return the most cores that a program can use."""
    if kind in (MCAST_2D, DRAM_SHARDED):
        return chip.grid if kind == MCAST_2D else (1, chip.dram_banks)
    return (1, cores or chip.cores) if kind == MCAST_IN0 else (cores or chip.cores, 1)


def choose_narrow_kind(chip: Chip, mm: Matmul) -> str | None:
    """Return the program for an output that is far wider than high or the reverse, else None."""
    if max(mm.m, mm.n) // min(mm.m, mm.n) <= chip.kernels.narrow_ratio:
        return None
    return MCAST_IN0 if mm.n > mm.m else MCAST_IN1


def choose_default(chip: Chip, mm: Matmul) -> tuple[str, Grid, int]:
    """Return the program, grid and in0_block_w that TT-NN takes when it is given no config.

    Only with every tensor in DRAM does it use the whole grid. Otherwise each core gets a square
    of up to 16 x 16 tiles, which can leave most cores idle.
    """
    pair = 2 - mm.k % 2
    if mm.a.is_local:
        return choose_kind(mm.a.sharding, mm.batch), mm.a.grid, max(mm.a.shard[1], 1)
    if mm.out.is_local:
        return choose_kind(mm.out.sharding, mm.batch), mm.out.grid, pair
    in_dram = mm.a.memory == mm.b.memory == mm.out.memory == DRAM
    if choose_narrow_kind(chip, mm) or (in_dram and min(mm.m, mm.n) == 1):
        kind = MCAST_IN0 if mm.n > mm.m else MCAST_IN1
        return kind, choose_grid(chip, kind), pair
    free_bytes = _count_free_l1_bytes(chip, mm)
    side = next((p.per_m for p in _SQUARES if count_buffer_bytes(mm, p) <= free_bytes), 1)
    grid = ceil_div(mm.m, side), ceil_div(mm.n, side)
    is_on_grid = grid != (1, 1) and grid[0] <= chip.grid[0] and grid[1] <= chip.grid[1]
    if is_on_grid and 1 in grid:
        kind = MCAST_IN0 if grid[0] == 1 else MCAST_IN1
        return kind, choose_grid(chip, kind), pair
    if in_dram:
        return MCAST_2D, chip.grid, 1 if mm.k % chip.grid[1] else mm.k // chip.grid[1]
    return (MCAST_2D, grid, pair) if is_on_grid else (MULTI_CORE, (chip.cores, 1), 1)


@lru_cache(maxsize=16384)
def plan_program(
    chip: Chip,
    mm: Matmul,
    kind: str,
    grid: Grid,
    block_k: int,
    keeps_k: bool = False,
    most_m: int = 0,
) -> Program:
    """Return the program with the largest output block that fits. `block_k` gives way last."""
    grid = used_grid((mm.rows(kind), mm.n), grid) if kind != MULTI_CORE else grid
    per_m, per_n = ceil_div(mm.rows(kind), grid[0]), ceil_div(mm.n, grid[1])
    if kind == REUSE:  # A core has whole matmuls, or an equal part of one.
        per_m = (
            round_up(per_m, mm.m) if per_m > mm.m else min(d for d in divisors(mm.m) if d >= per_m)
        )
        grid = ceil_div(mm.rows(kind), per_m), 1
    if kind == MULTI_CORE:
        return Program(kind, grid, 1, ceil_div(mm.rows(kind) * mm.n, grid[0]), 1, 1, 1)
    blocks: Sequence[Grid] = [(min(per_m, mm.m), per_n)]
    if kind not in (REUSE, DRAM_SHARDED):
        blocks = _list_blocks(per_m, per_n, most_m or per_m)
    free_bytes = _count_free_l1_bytes(chip, mm)
    for depth in (block_k,) if keeps_k else divisors(block_k):
        for block_m, block_n in blocks:
            program = Program(kind, grid, per_m, per_n, block_m, block_n, depth)
            if count_buffer_bytes(mm, program) <= free_bytes:
                return program
    return program


@lru_cache(maxsize=4096)
def _list_blocks(per_m: int, per_n: int, most_m: int) -> Sequence[Grid]:
    """Return the blocks that divide a core's share: the largest first, and then the squarest."""
    blocks = product([each for each in divisors(per_m) if each <= most_m], divisors(per_n))
    return sorted(blocks, key=lambda block: (-block[0] * block[1], abs(block[0] - block[1])))


def count_buffer_bytes(mm: Matmul, p: Program) -> int:
    """Return the size of a core's circular buffers, less those that alias a tensor's shard."""
    a_tile, b_tile, out_tile = map(tile_bytes, (mm.a.dtype, mm.b.dtype, mm.out.dtype))
    depth = 2 if mm.k > p.block_k or mm.batch > 1 else 1
    reads_in_place = mm.a.is_local and p.kind in (MCAST_IN1, REUSE) and p.block_k == mm.k
    a_bytes = 0 if reads_in_place else p.block_m * p.block_k * depth * a_tile
    b_bytes = p.block_n * p.block_k * (depth + (p.kind == DRAM_SHARDED and depth > 1)) * b_tile
    block = p.block_m * p.block_n
    out_bytes = 0 if mm.out.is_local and p.kind != DRAM_SHARDED else block * out_tile
    partial = "fp32" if mm.in_fp32 else "bf16" if mm.k > p.block_k else mm.out.dtype
    partial_bytes = 0 if partial == mm.out.dtype else block * tile_bytes(partial)
    scratch = _SCRATCH_BYTES * (mm.a.is_local and p.kind in (MCAST_IN0, MCAST_2D))
    return (
        a_bytes + b_bytes + out_bytes + partial_bytes + p.block_n * b_tile * mm.has_bias + scratch
    )


@lru_cache(maxsize=16384)
def count_matmul(mm: Matmul, p: Program) -> TensixCounters:
    """Return a matmul's counters. The reader fetches the first operand, the writer the second."""
    passes = mm.batch * mm.m // mm.rows(p.kind)
    down, across = ceil_div(p.per_m, p.block_m), ceil_div(p.per_n, p.block_n)
    depths = ceil_div(mm.k, p.block_k)
    blocks, results = passes * down * across * depths, passes * p.per_m * p.per_n
    a_tiles, b_tiles = blocks * p.block_m * p.block_k, blocks * p.block_n * p.block_k
    is_shared = p.kind not in (REUSE, MULTI_CORE)
    reader = _count_operand(mm.a, a_tiles, blocks, is_shared and p.grid[1] > 1)
    writer = _count_operand(mm.b, b_tiles, blocks, is_shared and p.grid[0] > 1)
    if p.kind == DRAM_SHARDED:  # A block is stored in one piece, and the next is asked for ahead.
        writer = writer._replace(requests=blocks, dram_reads=0)
    if not mm.out.is_local:
        writer = writer.plus(store(mm.out, results, passes * down * across))
    cores = p.grid[0] * p.grid[1]
    a_readers, b_readers = p.grid if is_shared else (cores, cores)
    reads = (
        (mm.a, min(a_tiles * a_readers, mm.batch * mm.m * mm.k * (across if is_shared else mm.n))),
        (mm.b, min(b_tiles * b_readers, mm.batch * mm.n * mm.k * (down if is_shared else mm.m))),
    )
    visits = count_traffic(reads, [(mm.out, mm.out.pages)])
    if p.kind == DRAM_SHARDED:
        visits["dram_pages"] = 0
    a_tile, b_tile = tile_bytes(mm.a.dtype), tile_bytes(mm.b.dtype)
    last_bytes = 0 if mm.out.is_local else p.block_m * p.block_n * mm.out.page_bytes
    return TensixCounters(
        2 * mm.batch * mm.m * mm.k * mm.n * TILE**3,
        0,
        mm.b.size_bytes,
        mm.a.size_bytes + mm.out.size_bytes,
        cost_class=_CLASSES.get(p.kind, "matmul"),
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


def _count_free_l1_bytes(chip: Chip, mm: Matmul) -> int:
    return chip.l1_bank_bytes - mm.a.l1_bytes(chip) - mm.b.l1_bytes(chip) - mm.out.l1_bytes(chip)
