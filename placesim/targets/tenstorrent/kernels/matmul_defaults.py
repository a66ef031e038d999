"""The program that a matmul runs when none is asked for: its file's, or else TT-NN's own.

TT-NN's choices follow tt-metal's matmul_program_config.cpp.
"""

from functools import lru_cache
from itertools import product
from math import gcd, prod

from placesim.integers import ceil_div
from placesim.targets.tenstorrent.kernels import matmul
from placesim.targets.tenstorrent.kernels.matmul import (
    DRAM_SHARDED,
    MCAST_2D,
    MCAST_IN0,
    MCAST_IN1,
    MULTI_CORE,
    REUSE,
    Matmul,
    Program,
)
from placesim.targets.tenstorrent.rules import Chip, Grid
from placesim.targets.tenstorrent.signatures import OpSignature
from placesim.targets.tenstorrent.storage import (
    BLOCK_FLOATS,
    DRAM,
    WIDTH,
    TensorSpec,
    block_grid,
    divisors,
    largest_divisor,
    tile_bytes,
)

# determine_default_block_sizes of minimal_matmul_program_factory.cpp.
_MINIMAL_BLOCK = 8
_RECORDED_FIELDS = {
    "per_m": "per_core_m",
    "per_n": "per_core_n",
    "block_m": "out_block_h",
    "block_n": "out_block_w",
    "block_k": "in0_block_w",
    "sub_m": "out_subblock_h",
    "sub_n": "out_subblock_w",
}


@lru_cache(maxsize=4096)
def choose_default_fidelity(chip: Chip, a: TensorSpec, b: TensorSpec, is_configured: bool) -> str:
    """Return the user's fidelity, or else that of a call with no compute config.

    The rule is that of create_matmul_attributes. `is_configured` is for a program config or a grid.
    """
    if chip.is_fidelity_set:
        return chip.matmul_fidelity
    if a.dtype == b.dtype == "fp32":
        return chip.kernels.fp32_fidelity
    is_low = is_configured or {a.dtype, b.dtype} <= set(BLOCK_FLOATS)
    return "LoFi" if is_low else chip.matmul_fidelity


def plan_default(chip: Chip, mm: Matmul) -> Program:
    """Return the program that TT-NN takes when it is given no config.

    Unless the first operand is sharded it does not fold the batch, so that it reads the weights
    again for each matrix. Only with every tensor in DRAM does it use the whole grid. Otherwise each
    core gets a square of up to 16 x 16 tiles, which can leave most cores idle.
    """
    pair = 2 - mm.k % 2
    if mm.a.is_local:
        kind = matmul.choose_kind(mm.a.sharding, mm.batch)
        return _fit(chip, mm, matmul.share_out(mm, kind, mm.a.grid), gcd(mm.a.shard[1], mm.k))
    if mm.out.is_local:
        kind = matmul.choose_kind(mm.out.sharding, mm.batch)
        return _fit(chip, mm, matmul.share_out(mm, kind, mm.out.grid), pair)
    m, in_dram = mm.m // mm.stack, mm.a.memory == mm.b.memory == mm.out.memory == DRAM
    # The output is not allocated yet, and L1_SMALL does not count.
    room_bytes = chip.l1_bytes - chip.l1_reserved_bytes - mm.a.l1_bytes(chip) - mm.b.l1_bytes(chip)
    side = next((n for n in (16, 8, 4, 2) if _estimate_bytes(mm, n, n, 2) < room_bytes), 1)
    grid = ceil_div(m, side), ceil_div(mm.n, side)
    is_on_grid = grid != (1, 1) and grid[0] <= chip.grid[0] and grid[1] <= chip.grid[1]
    is_narrow = _is_narrow(chip, m, mm.n) or (in_dram and min(m, mm.n) == 1)
    is_blocked = in_dram or (prod(grid) <= chip.cores and (grid != (1, 1) or pair == 2))
    if is_blocked and (is_narrow or (is_on_grid and 1 in grid)):
        is_wide = (is_narrow and mm.n > m) or (is_on_grid and grid[0] == 1)
        kind = MCAST_IN0 if is_wide else MCAST_IN1
        return _fit(
            chip, mm, matmul.share_out(mm, kind, matmul.choose_grid(chip, kind), False), pair
        )
    if in_dram:
        depth = 1 if mm.k % chip.grid[1] else mm.k // chip.grid[1]
        return _fit(chip, mm, matmul.share_out(mm, MCAST_2D, chip.grid, False), depth, adjusts=True)
    if is_blocked and is_on_grid:
        sub_m, sub_n = (2 if side == 2 else 1), min(side, 2)
        return Program(MCAST_2D, grid, side, side, side, side, pair, sub_m, sub_n, False)
    return matmul.share_out(mm, MULTI_CORE, (chip.cores, 1))


def read_program(chip: Chip, signature: OpSignature, mm: Matmul) -> Program:
    """Return the file's program config, with TT-NN's own choice for what it does not say."""
    cores, named = signature.number("core_count"), signature.setting("program")
    if signature.setting("kernel_name") == "minimal_matmul":
        program = plan_minimal(chip, signature, mm)
    elif named in matmul.SHARDING_OF or _has_weights_by_bank(mm):
        kind = str(named) if named in matmul.SHARDING_OF else DRAM_SHARDED
        fuses_batch = signature.setting("fuse_batch") not in (False, 0)
        grid, block_k = _read_grid(chip, signature, mm, kind), signature.number("in0_block_w")
        block_k = min(block_k, mm.k)
        program = matmul.plan_program(chip, mm, kind, grid, block_k, bool(block_k), 0, fuses_batch)
    elif signature.setting("core_grid"):
        program = _plan_on_grid(chip._replace(grid=read_core_grid(chip, signature)), mm)
    else:
        program = plan_default(chip, mm)
        if cores and cores != prod(program.grid):
            program = _plan_for_cores(chip, signature, mm, program, cores)
    return _with_recorded_sizes(chip, signature, mm, program)


def _is_narrow(chip: Chip, m: int, n: int) -> bool:
    return max(m, n) // min(m, n) > chip.kernels.narrow_ratio


def _estimate_bytes(mm: Matmul, block_m: int, block_n: int, block_k: int) -> int:
    """Return TT-NN's estimate of the buffers: get_estimated_size_of_cbs of matmul_utilities.cpp."""
    a_tile, b_tile = tile_bytes(mm.a.dtype), tile_bytes(mm.b.dtype)
    partial_tile = max(tile_bytes("fp32" if mm.in_fp32 else "bf16"), tile_bytes(mm.out.dtype))
    a_tiles = 2 * block_k * (1 + mm.transposes_a) + (mm.a.shard[1] if mm.a.is_local else 0)
    return (
        block_m * a_tiles * a_tile
        + block_n * (2 * block_k + mm.has_bias) * b_tile
        + block_m * block_n * (a_tile + partial_tile)
    )


def _fit(chip: Chip, mm: Matmul, whole: Program, block_k: int, adjusts: bool = False) -> Program:
    """Return the program with the largest block that TT-NN's estimate lets fit."""
    if whole.kind == REUSE:
        return matmul.with_subblock(mm, whole._replace(block_k=block_k))
    free_bytes = matmul.count_free_l1_bytes(chip, mm)
    blocks = matmul.list_blocks(whole.per_m, whole.per_n, whole.per_m, mm.out.is_local)
    tried = product(divisors(block_k) if adjusts else (block_k,), blocks)
    fitting = (each for each in tried if _estimate_bytes(mm, *each[1], each[0]) < free_bytes)
    depth, (block_m, block_n) = next(fitting, (1 if adjusts else block_k, (1, 1)))
    return matmul.with_subblock(mm, whole._replace(block_m=block_m, block_n=block_n, block_k=depth))


def _plan_on_grid(chip: Chip, mm: Matmul) -> Program:
    """Return the program of a call with a core_grid, which folds the batch and uses every core."""
    if mm.a.is_local:
        return plan_default(chip, mm)
    if mm.batch > 1:
        grid = min(mm.batch, chip.cores), 1
        program = _fit(chip, mm, Program(REUSE, grid, mm.m, mm.n, mm.m, mm.n, 1, 1, 1, False), 1)
        fits = _estimate_bytes(mm, mm.m, mm.n, 1) < matmul.count_free_l1_bytes(chip, mm)
        return program if fits else plan_default(chip, mm)
    kind, depth = MCAST_2D, 4
    if _is_narrow(chip, mm.m, mm.n) or 1 in (mm.m // mm.stack, mm.k, mm.n):
        kind, depth = MCAST_IN1 if mm.m > mm.n else MCAST_IN0, ceil_div(mm.k, chip.cores)
    whole = matmul.share_out(mm, kind, matmul.choose_grid(chip, kind))
    return _fit(chip, mm, whole, largest_divisor(mm.k, depth))


def plan_minimal(chip: Chip, signature: OpSignature, mm: Matmul) -> Program:
    """Return minimal_matmul's split, which has the longer side of the output along the grid's x."""
    rows, columns = read_core_grid(chip, signature)
    cores = signature.number("core_count")
    if cores and cores != rows * columns:
        rows, columns = sorted(block_grid((cores, cores), cores))
    whole = matmul.share_out(mm, MCAST_2D, (columns, rows) if mm.m > mm.n else (rows, columns))
    block_m, block_n, block_k = (min(n, _MINIMAL_BLOCK) for n in (whole.per_m, whole.per_n, mm.k))
    sub_n = min(block_n, 2 if mm.in_fp32 else 4)
    sizes = block_m, block_n, block_k, min(block_m, 2), sub_n
    return Program(*whole[:4], *sizes, whole.fuses_batch, is_minimal=True)


def _plan_for_cores(
    chip: Chip, signature: OpSignature, mm: Matmul, default: Program, cores: int
) -> Program:
    """Return the program of a traced kernel that has other cores than TT-NN's default has here.

    If the trace has the call's arguments, the run had another grid. If not, the call had a config,
    which is taken to be the one that gives each core the least to read.
    """
    if default.kind == MULTI_CORE and signature.setting("fp32_dest_acc_en") is not None:
        return matmul.share_out(mm, MULTI_CORE, (cores, 1))
    if mm.a.is_local or mm.out.is_local or signature.setting("fp32_dest_acc_en") is not None:
        grid = _read_grid(chip, signature, mm, default.kind)
        is_deep = default.kind == MCAST_2D and mm.a.memory == mm.out.memory == DRAM
        depth = default.block_k if not is_deep else 1 if mm.k % grid[1] else mm.k // grid[1]
        whole = matmul.share_out(mm, default.kind, grid, default.fuses_batch)
        return _fit(chip, mm, whole, depth, is_deep)
    block_k = min(signature.number("in0_block_w"), mm.k)
    plans = [
        matmul.plan_program(
            chip, mm, kind, _read_grid(chip, signature, mm, kind), block_k, block_k > 0
        )
        for kind in (MCAST_2D, MCAST_IN0, MCAST_IN1, *([REUSE] if mm.batch > 1 else []))
    ]
    return min(plans, key=lambda p: (-prod(p.grid), p.per_m + p.per_n))


def _has_weights_by_bank(mm: Matmul) -> bool:
    """Return whether the operands are stored as only the DRAM-sharded program takes them."""
    return (mm.a.sharding, mm.b.sharding, mm.b.memory, mm.m) == (WIDTH, WIDTH, DRAM, 1)


def read_core_grid(chip: Chip, signature: OpSignature) -> Grid:
    """Return the rows and columns that a call was given, or else the chip's."""
    match signature.setting("core_grid"):
        case (int(x), int(y)) if 0 < x * y <= chip.cores * 4 and x > 0:
            return y, x
    return chip.grid


def _read_grid(chip: Chip, signature: OpSignature, mm: Matmul, kind: str) -> Grid:
    """Return the cores of a recorded program, by its output's shards or else by their number."""
    cores = signature.number("core_count")
    if mm.out.is_local and mm.out.sharding == matmul.SHARDING_OF[kind] and kind != DRAM_SHARDED:
        return mm.out.grid
    if kind == MCAST_2D and cores:
        return block_grid((mm.m, mm.n), cores)
    return matmul.choose_grid(chip._replace(grid=read_core_grid(chip, signature)), kind, cores)


def _with_recorded_sizes(
    chip: Chip, signature: OpSignature, mm: Matmul, planned: Program
) -> Program:
    """Return a program with every size that the file has, whether TT-NN would accept it or not."""
    sizes = {field: n for field, key in _RECORDED_FIELDS.items() if (n := signature.number(key))}
    if planned.kind == DRAM_SHARDED:  # Its per_core_N is that of the cores which hold the output.
        sizes = {field: n for field, n in sizes.items() if field == "block_k"}
    if not sizes or planned.kind == MULTI_CORE:
        return planned
    per_m, per_n = sizes.get("per_m", planned.per_m), sizes.get("per_n", planned.per_n)
    if "per_m" in sizes and "per_n" in sizes:
        grid = ceil_div(mm.rows(planned.kind, planned.fuses_batch), per_m), ceil_div(mm.n, per_n)
        block_m = per_m
        if planned.kind == REUSE:  # Cores take blocks in turn.
            grid = min(grid[0], prod(_read_grid(chip, signature, mm, REUSE))), 1
            block_m = min(per_m, mm.m)
        planned = planned._replace(grid=grid, block_m=block_m, block_n=per_n)
    program = planned._replace(**sizes)  # type: ignore[arg-type]
    block_m, block_n = min(program.block_m, per_m), min(program.block_n, per_n)
    program = program._replace(block_m=block_m, block_n=block_n, block_k=min(program.block_k, mm.k))
    return program if "sub_m" in sizes or program.is_minimal else matmul.with_subblock(mm, program)
