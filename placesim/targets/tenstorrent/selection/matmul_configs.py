"""Turn a matmul's config into a legal program, and bring its operands into layouts that suit it."""

from placesim.errors import PlacesimError
from placesim.integers import ceil_div
from placesim.targets.tenstorrent.kernels import matmul
from placesim.targets.tenstorrent.kernels.matmul import (
    DRAM_SHARDED,
    MULTI_CORE,
    REUSE,
    Matmul,
    Program,
)
from placesim.targets.tenstorrent.kernels.matmul_defaults import plan_default
from placesim.targets.tenstorrent.knobs import TtnnConfig
from placesim.targets.tenstorrent.rules import Chip, Grid
from placesim.targets.tenstorrent.selection.sequence import TtnnSequence
from placesim.targets.tenstorrent.signatures import OpSignature
from placesim.targets.tenstorrent.storage import (
    BLOCK,
    HEIGHT,
    IN_DRAM,
    L1,
    TILE,
    WIDTH,
    MemoryConfig,
    TensorSpec,
    largest_divisor,
    tile_bytes,
    used_grid,
)

_MOST_SPLITS = 256
# The cores that hold a DRAM-sharded matmul's output, as in tt_transformers' model_config.py.
_STORAGE_CORES = 32
# A first operand is resharded into shards of at least so many tiles across, as they limit
# in0_block_w. It is moved within L1 only if it takes at most this part of it.
_SHARD_TILES, _MOVED_SHARE = 4, 1 / 4


def plan_config(
    sequence: TtnnSequence,
    slots: list[int],
    mm: Matmul,
    config: TtnnConfig,
    is_auto: bool,
    most: Grid,
) -> tuple[Matmul, Program]:
    """Return the config's program, and move the operands that it cannot take as they are.

    The program has at most the cores of the grid `most`.
    """
    chip, pinned, cores = sequence.chip, config.size("in0_block_w"), config.size("cores")
    if config.program in matmul.SHARDING_OF:
        kind = str(config.program)
    elif mm.a.is_local or mm.out.is_local:
        kind = matmul.choose_kind((mm.out if mm.out.is_local else mm.a).sharding, mm.batch)
    else:
        kind = plan_default(chip, mm).kind
    if kind == REUSE and mm.stack > 1:
        raise PlacesimError("reuse needs a second operand for each matrix of the first")
    grid = matmul.choose_grid(chip._replace(grid=most), kind, cores)
    if mm.out.is_local and can_hold_shards(chip, mm, kind, mm.out):
        grid = mm.out.grid
    else:
        if mm.out.is_sharded:
            mm = mm._replace(out=mm.out.with_memory_config(IN_DRAM, chip))
        if mm.a.is_local and not cores and can_hold_shards(chip, mm, kind, mm.a):
            grid = mm.a.grid[0], grid[1]
    if mm.a.is_sharded:
        slots[0] = sequence.move(slots[0], _place_input(chip, mm, kind, grid, pinned, is_auto))
        mm = mm._replace(a=sequence.slots[slots[0]])
    if mm.b.is_sharded and not _holds_own_weights(mm, kind):
        slots[1] = sequence.interleave(slots[1])
        mm = mm._replace(b=sequence.slots[slots[1]])
    if is_auto:
        return mm, plan_default(chip, mm)
    _check_depth(mm, pinned)
    most_m = config.size("out_block_h")
    return mm, matmul.plan_program(chip, mm, kind, grid, pinned, bool(pinned), most_m)


def plan_dram_sharded(
    sequence: TtnnSequence,
    signature: OpSignature,
    slots: list[int],
    mm: Matmul,
    config: TtnnConfig,
) -> tuple[Matmul, Program, int]:
    """Return the matmul and the program of one part of the columns, and the number of parts."""
    chip, pinned = sequence.chip, config.size("in0_block_w")
    cores = config.size("in0_cores") or choose_in0_cores(chip, mm)
    if not can_shard_weights(signature, mm):
        raise PlacesimError(
            "dram_sharded needs at most 32 rows, and weights that are constant and not transposed"
        )
    if mm.k % cores:
        raise PlacesimError(f"in0_cores:{cores} does not divide the sum's {mm.k} tiles")
    if config.size("splits") > (most := min(mm.n, _MOST_SPLITS)):
        raise PlacesimError(f"splits:{config.size('splits')} is more than {most}")
    slots[0] = sequence.move(slots[0], MemoryConfig(L1, WIDTH, (1, cores)))
    mm = mm._replace(a=sequence.slots[slots[0]])
    _check_depth(mm, pinned)
    part_n = ceil_div(mm.n, config.size("splits") or min(_count_splits(chip, mm), most))
    splits, out_cores = ceil_div(mm.n, part_n), choose_output_cores(chip, mm)
    if splits > 1:
        mm, out_cores = take_columns(mm, part_n), chip.cores
    elif mm.out.is_local and mm.out.sharding == WIDTH:
        out_cores = min(mm.out.grid[1], chip.cores)
    shards = MemoryConfig(L1, WIDTH, used_grid((1, mm.n), (1, out_cores)))
    mm = mm._replace(out=mm.out.with_memory_config(shards, chip))
    grid = matmul.choose_grid(chip, DRAM_SHARDED)
    return mm, matmul.plan_program(chip, mm, DRAM_SHARDED, grid, pinned, bool(pinned)), splits


def choose_in0_cores(chip: Chip, mm: Matmul) -> int:
    """Return the default number of cores that hold a DRAM-sharded matmul's first operand."""
    if mm.a.sharding == WIDTH and mm.k % mm.a.grid[1] == 0 and mm.a.grid[1] <= chip.cores:
        return mm.a.grid[1]
    return largest_divisor(mm.k, min(chip.kernels.in0_cores, chip.cores))


def choose_output_cores(chip: Chip, mm: Matmul) -> int:
    """Return the default number of cores that hold a DRAM-sharded matmul's output."""
    most = min(_STORAGE_CORES, chip.cores)
    even = largest_divisor(mm.n, most)
    return even if 4 * even > most else used_grid((1, mm.n), (1, most))[1]


def can_shard_weights(signature: OpSignature, mm: Matmul) -> bool:
    """Return whether a matmul can run with its weights sharded over the banks of DRAM."""
    is_one_row = mm.batch * mm.m == 1 and mm.a.tiles == (1, mm.k)
    return is_one_row and signature.inputs[1].is_fixed and not (mm.transposes_a or mm.transposes_b)


def can_hold_shards(chip: Chip, mm: Matmul, kind: str, tensor: TensorSpec) -> bool:
    """Return whether a program can deal the rows out as an operand's or the output's shards do."""
    (rows, columns), shard_m = tensor.grid, max(tensor.shard[0], 1)
    most = matmul.choose_grid(chip, kind)
    if tensor.sharding != matmul.SHARDING_OF[kind] or tensor.tiles[0] != mm.batch * mm.m:
        return False
    if rows > most[0] or columns > most[1] or kind == MULTI_CORE:
        return False
    if kind == REUSE:  # Every core has a full shard of whole matmuls, or of an equal part of one.
        return rows * shard_m == mm.batch * mm.m and not (shard_m % mm.m and mm.m % shard_m)
    return mm.can_fuse_batch()


def take_columns(mm: Matmul, n: int) -> Matmul:
    b, out = mm.b.with_shape((mm.k * TILE, n * TILE)), (*mm.out.shape[:-1], n * TILE)
    return mm._replace(n=n, b=b, out=mm.out.with_shape(out))


def _place_input(
    chip: Chip, mm: Matmul, kind: str, grid: Grid, block_k: int, is_auto: bool
) -> MemoryConfig:
    """Return where a sharded first operand has to be: as it is, in other shards, or interleaved."""
    a, sharding, rows = mm.a, matmul.SHARDING_OF[kind], mm.batch * mm.m
    most_bytes, in_l1 = _MOVED_SHARE * chip.l1_bank_bytes, MemoryConfig(L1)
    is_small = a.with_memory_config(in_l1, chip).l1_bytes(chip) <= most_bytes
    interleaved = in_l1 if is_small and mm.out.memory == L1 and not is_auto else IN_DRAM
    is_whole = a.is_local and a.tiles == (rows, mm.k) and not mm.transposes_a
    if not is_whole or (kind == REUSE and block_k not in (0, mm.k)):
        return interleaved

    def suits(shards: TensorSpec) -> bool:
        height, width = shards.shard
        is_even = width * shards.grid[1] == mm.k and width % (block_k or 1) == 0
        is_own = height == ceil_div(rows, grid[0]) and can_hold_shards(chip, mm, kind, shards)
        return is_even and is_own

    if is_auto:  # Left alone, TT-NN has no program for one core or for a line of blocks.
        is_thin = min(a.grid) == 1 if sharding == BLOCK else a.grid == (1, 1)
        return a.memory_config if suits(a) and not is_thin else interleaved
    if suits(a):
        return a.memory_config
    most = 1 if sharding == HEIGHT else matmul.choose_grid(chip, kind)[1]
    columns = largest_divisor(mm.k, min(most, max(mm.k // max(block_k, _SHARD_TILES), 1)))
    config = MemoryConfig(L1, sharding, (used_grid((rows, 1), grid)[0], columns))
    moved = a.with_memory_config(config, chip)
    return config if suits(moved) and moved.l1_bytes(chip) <= most_bytes else interleaved


def _holds_own_weights(mm: Matmul, kind: str) -> bool:
    """Return whether each core has the second operands of the whole matmuls that it works on."""
    is_alike = mm.a.is_local and mm.a.memory_config == mm.b.memory_config and not mm.transposes_b
    return kind == REUSE and is_alike and mm.batch % mm.a.grid[0] == 0


def _check_depth(mm: Matmul, block_k: int) -> None:
    if block_k and (limit := matmul.limit_depth(mm)) % block_k:
        have = "each shard's" if mm.a.is_local else "the sum's"
        raise PlacesimError(f"in0_block_w:{block_k} does not divide {have} {limit} tiles")


def _count_splits(chip: Chip, mm: Matmul) -> int:
    """Return into how many parts the columns must go for blocks of two tiles to fit with ease."""
    column_bytes = 3 * 2 * tile_bytes(mm.b.dtype) + 2 * tile_bytes("fp32" if mm.in_fp32 else "bf16")
    return ceil_div(ceil_div(mm.n, chip.dram_banks) * column_bytes, chip.l1_bank_bytes * 3 // 4)
