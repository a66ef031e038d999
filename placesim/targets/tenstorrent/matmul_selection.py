"""Select the kernels of a matmul, or of a pointwise conv, which TT-NN runs as one."""

from collections.abc import Iterator, Sequence
from math import prod

from placesim.errors import PlacesimError
from placesim.integers import ceil_div
from placesim.ir import MatmulDims
from placesim.ir.operators import KIND_OF
from placesim.lowering import cost_classes
from placesim.lowering.knobs import KernelConfig
from placesim.targets.tenstorrent import matmul, op_buffers, single_kernels
from placesim.targets.tenstorrent.knobs import AUTO, TtnnConfig
from placesim.targets.tenstorrent.matmul import (
    DRAM_SHARDED,
    MCAST_2D,
    MULTI_CORE,
    REUSE,
    Matmul,
    Program,
)
from placesim.targets.tenstorrent.matmul_counters import count_matmul
from placesim.targets.tenstorrent.matmul_defaults import plan_default, read_program
from placesim.targets.tenstorrent.rules import Chip, Grid
from placesim.targets.tenstorrent.sequence import TtnnSequence
from placesim.targets.tenstorrent.signatures import FREE, RECORDED, TRACED, OpSignature
from placesim.targets.tenstorrent.storage import (
    BLOCK,
    BLOCK_FLOATS,
    DRAM,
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


def describe_matmul(
    chip: Chip,
    signature: OpSignature,
    a: TensorSpec,
    b: TensorSpec,
    out: TensorSpec,
    config: TtnnConfig,
) -> Matmul:
    """Return a signature's matmul in tiles, with these operands."""
    if isinstance(dims := signature.dims, MatmulDims):
        batch, m, k, n = dims.batch, dims.m, dims.k, dims.n
    else:
        batch, m, k, n = 1, prod(out.shape[:-1]), b.shape[-2], b.shape[-1]
    own = batch if prod(b.shape) > k * n else 1
    stack, rows = batch, batch * ceil_div(m, TILE)
    if out.shape[-1:] == (n,):
        stack, rows = prod(out.shape[:-2]), out.tiles[0]
    if blocks := signature.number("blocks"):
        # Each block of rows is a matmul of its own, which reads only its expert's weights.
        own, stack, rows = blocks, 1, blocks * ceil_div(ceil_div(batch * m, blocks), TILE)
    # create_matmul_attributes of matmul_device_operation.cpp has the defaults. A compute config
    # that is given has packer_l1_acc off unless it says otherwise, and old traces do not say.
    in_fp32, in_l1 = signature.setting("fp32_dest_acc_en"), signature.setting("packer_l1_acc")
    is_given = signature.mode == RECORDED and signature.fidelity is not None
    is_fp32 = out.dtype == "fp32" and not is_given
    mm = Matmul(
        own,
        max(ceil_div(rows, own), 1),
        ceil_div(k, TILE),
        ceil_div(n, TILE),
        a,
        b,
        out,
        config.fidelity or signature.fidelity or _choose_fidelity(chip, signature, a, b),
        signature.has_bias,
        is_fp32 if in_fp32 is None else bool(in_fp32),
        signature.count_activation_passes(chip),
        max(stack, 1) if own == 1 else 1,
        _name_activation(signature),
        not (is_fp32 or is_given) if in_l1 is None else bool(in_l1),
        bool(signature.number("transpose_x")),
        bool(signature.number("transpose_y"))
        and not (signature.mode == FREE and signature.inputs[1].is_fixed),
    )
    return mm._replace(vector_passes=1) if mm.approximates and signature.mode == FREE else mm


def add_matmul(
    sequence: TtnnSequence,
    signature: OpSignature,
    slots: list[int],
    outputs: list[TensorSpec],
    config: TtnnConfig,
) -> list[int]:
    """Add the kernel after the conversions that its program needs, and return its results' slots.

    A router, or a fused mixture of experts, has further outputs after that of its matmul.
    """
    chip, (out, *others) = sequence.chip, outputs
    is_as_recorded = signature.mode != FREE and not config.lays_out and signature.kind == "matmul"
    if not is_as_recorded:
        slots[0], slots[1] = sequence.tilize(slots[0]), sequence.tilize(slots[1])
    a, b = sequence.slots[slots[0]], sequence.slots[slots[1]]
    mm, splits = describe_matmul(chip, signature, a, b, out.in_tiles(), config), 1
    if is_as_recorded:
        program = read_program(chip, signature, mm)
        is_auto = not signature.setting("program")
    else:
        # conv2d writes a config of its own for a sharded input.
        is_sharded = out.is_local or (a.is_local and sequence.is_conv)
        is_auto = config.program in (None, AUTO) and not (config.tiling or is_sharded)
        mm = _repeat_operands(sequence, signature, slots, mm)
        if config.program == DRAM_SHARDED:
            mm, program, splits = _plan_dram_sharded(sequence, signature, slots, mm, config)
        else:
            mm, program = _plan(sequence, slots, mm, config, is_auto)
    whole, tiling = mm, () if is_auto else tuple(_settle_tiling(mm, program, splits, config))
    if signature.mode != TRACED and not signature.number("blocks"):
        is_configured = not is_auto or bool(signature.setting("core_grid") and is_as_recorded)
        mm = _leave_out_unfused(sequence, slots, mm, program, is_configured)
    if program.kind == DRAM_SHARDED and splits == 1 and not is_as_recorded:
        mm = _leave_out_slow_activation(mm, program)
    sequence.is_inserting, sequence.program_config, sequence.matmul = False, program, mm
    sequence.config = KernelConfig(
        out.memory_config, AUTO if is_auto else program.kind, tiling, mm.fidelity
    )
    reads = slots if mm.has_bias == whole.has_bias else slots[:2]
    if splits > 1:
        return [_add_splits(sequence, signature, reads, mm, program, splits, out)]
    result, *rest = _add_program(sequence, signature, reads, mm, program, others)
    if mm.has_bias != whole.has_bias:
        result = _add_kernel(sequence, signature, "binary", "add", [result, *slots[2:]], mm.out)
    if whole.activation and not mm.activation:
        result = _add_kernel(sequence, signature, "unary", whole.activation, [result], mm.out)
    return [result, *rest]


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


def _choose_fidelity(chip: Chip, signature: OpSignature, a: TensorSpec, b: TensorSpec) -> str:
    """Return the fidelity of a call that names none."""
    if signature.kind == "conv":
        return chip.conv_fidelity
    if a.dtype == b.dtype == "fp32" and (signature.mode != FREE or chip.matmul_fidelity == "HiFi2"):
        return chip.kernels.fp32_fidelity
    is_configured = signature.setting("program") or signature.setting("core_grid")
    is_low = signature.mode != FREE and (is_configured or {a.dtype, b.dtype} <= set(BLOCK_FLOATS))
    return "LoFi" if is_low else chip.matmul_fidelity


def _name_activation(signature: OpSignature) -> str | None:
    recorded = signature.setting("functions") or signature.setting("op_type")
    name = signature.activation or (recorded[0] if isinstance(recorded, tuple) else recorded)
    name = name or signature.setting("activation")
    return str(name).lower() if name else None


def _repeat_operands(
    sequence: TtnnSequence, signature: OpSignature, slots: list[int], mm: Matmul
) -> Matmul:
    """Copy an operand that has too few matrices, as TT-NN broadcasts only a lone second one."""
    dims = signature.dims
    if mm.batch == 1 or not isinstance(dims, MatmulDims) or signature.operator == "grouped_matmul":
        return mm
    for at, size in enumerate((dims.m * dims.k, dims.k * dims.n)):
        shape = sequence.slots[slots[at]].shape
        if signature.mode == FREE and prod(shape) < dims.batch * size and len(mm.out.shape) > 2:
            slot = sequence.interleave(slots[at])
            copies = sequence.slots[slot].with_shape((*mm.out.shape[:-2], *shape[-2:]))
            slots[at] = sequence.stream("copy", slot, copies)
    return mm._replace(a=sequence.slots[slots[0]], b=sequence.slots[slots[1]])


def _plan(
    sequence: TtnnSequence, slots: list[int], mm: Matmul, config: TtnnConfig, is_auto: bool
) -> tuple[Matmul, Program]:
    """Return the config's program, and move the operands that it cannot take as they are."""
    chip, pinned, cores = sequence.chip, config.size("in0_block_w"), config.size("cores")
    if config.program in matmul.SHARDING_OF:
        kind = str(config.program)
    elif mm.a.is_local or mm.out.is_local:
        kind = matmul.choose_kind((mm.out if mm.out.is_local else mm.a).sharding, mm.batch)
    else:
        kind = plan_default(chip, mm).kind
    if kind == REUSE and mm.stack > 1:
        raise PlacesimError("reuse needs a second operand for each matrix of the first")
    grid = matmul.choose_grid(chip, kind, cores)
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


def _plan_dram_sharded(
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
        mm, out_cores = _take_columns(mm, part_n), chip.cores
    elif mm.out.is_local and mm.out.sharding == WIDTH:
        out_cores = min(mm.out.grid[1], chip.cores)
    shards = MemoryConfig(L1, WIDTH, used_grid((1, mm.n), (1, out_cores)))
    mm = mm._replace(out=mm.out.with_memory_config(shards, chip))
    grid = matmul.choose_grid(chip, DRAM_SHARDED)
    return mm, matmul.plan_program(chip, mm, DRAM_SHARDED, grid, pinned, bool(pinned)), splits


def _count_splits(chip: Chip, mm: Matmul) -> int:
    """Return into how many parts the columns must go for blocks of two tiles to fit with ease."""
    column_bytes = 3 * 2 * tile_bytes(mm.b.dtype) + 2 * tile_bytes("fp32" if mm.in_fp32 else "bf16")
    return ceil_div(ceil_div(mm.n, chip.dram_banks) * column_bytes, chip.l1_bank_bytes * 3 // 4)


def _take_columns(mm: Matmul, n: int) -> Matmul:
    b, out = mm.b.with_shape((mm.k * TILE, n * TILE)), (*mm.out.shape[:-1], n * TILE)
    return mm._replace(n=n, b=b, out=mm.out.with_shape(out))


def _settle_tiling(
    mm: Matmul, program: Program, splits: int, config: TtnnConfig
) -> Iterator[tuple[str, int]]:
    """Yield the keys and values of the tiling that gives a program again."""
    yield "in0_block_w", program.block_k
    if config.size("out_block_h"):
        yield "out_block_h", program.block_m
    if program.kind == DRAM_SHARDED:
        yield "in0_cores", prod(mm.a.grid)
        if splits > 1 or config.size("splits"):
            yield "splits", splits
    elif program.kind != MCAST_2D and not mm.out.is_local and (cores := config.size("cores")):
        yield "cores", cores


def _leave_out_unfused(
    sequence: TtnnSequence, slots: list[int], mm: Matmul, program: Program, is_configured: bool
) -> Matmul:
    """Return the matmul without what bound_matmul of matmul.cpp leaves to kernels of their own."""
    is_plain = program.kind == MULTI_CORE
    for at, is_transposed in enumerate((mm.transposes_a, mm.transposes_b) if is_plain else ()):
        *outer, height, width = (1, *sequence.slots[slots[at]].shape)
        if is_transposed:
            slots[at] = sequence.transform(slots[at], (("permute", (*outer, width, height)),))
            mm = mm._replace(transposes_a=False, transposes_b=False)
    is_usual = mm.out.memory == DRAM and (mm.a.is_local or mm.a.memory == mm.b.memory == DRAM)
    has_bias = mm.has_bias and mm.batch == 1 and not is_plain and (is_configured or is_usual)
    if has_bias != mm.has_bias:
        return mm._replace(has_bias=False, activation=None, vector_passes=0)
    if mm.activation and (is_plain or program.kind == REUSE or not is_configured):
        return mm._replace(activation=None, vector_passes=0)
    return mm


def _leave_out_slow_activation(mm: Matmul, program: Program) -> Matmul:
    """Leave a smooth function to the cores that hold the output, if they are many more."""
    is_slow = mm.vector_passes > 1 and mm.out.grid[1] >= 2 * program.grid[1]
    return mm._replace(activation=None, vector_passes=0) if is_slow else mm


def _add_program(
    sequence: TtnnSequence,
    signature: OpSignature,
    reads: Sequence[int],
    mm: Matmul,
    program: Program,
    others: Sequence[TensorSpec] = (),
) -> tuple[int, ...]:
    is_sparse, buffer_bytes = signature.number("blocks"), matmul.count_buffer_bytes(mm, program)
    counters = count_matmul(sequence.chip, _touch_blocks(mm) if is_sparse else mm, program)
    name = "sparse_matmul" if is_sparse else "matmul"
    sequence.add(name, counters, tuple(reads), mm.out, *others, buffer_bytes=buffer_bytes)
    if sequence.config.program == AUTO:
        least_bytes = matmul.count_buffer_bytes(mm, program._replace(block_m=1, block_n=1))
        sequence.launches[-1].spare_bytes = max(buffer_bytes - least_bytes, 0)
    return sequence.launches[-1].writes


def _add_splits(
    sequence: TtnnSequence,
    signature: OpSignature,
    reads: Sequence[int],
    mm: Matmul,
    program: Program,
    splits: int,
    out: TensorSpec,
) -> int:
    """Add each part of the columns and then join them, as tt_transformers' LM head does."""
    memory = IN_DRAM if out.is_sharded else out.memory_config
    last = _take_columns(mm, ceil_div(out.shape[-1], TILE) - (splits - 1) * mm.n)
    parts = [
        sequence.move(_add_program(sequence, signature, reads, part, program)[0], memory)
        for part in (*[mm] * (splits - 1), last)
    ]
    joined = out.in_tiles().with_memory_config(memory, sequence.chip)
    return _add_kernel(sequence, signature, "concat", "concat", parts, joined)


def _add_kernel(
    sequence: TtnnSequence,
    signature: OpSignature,
    kernel: str,
    operator: str,
    reads: list[int],
    out: TensorSpec,
) -> int:
    """Add a kernel of one operator that follows the matmul, and return the slot of its result."""
    kind, inputs = KIND_OF.get(operator, "activation"), [sequence.slots[slot] for slot in reads]
    is_smooth = kind == "activation" and cost_classes.is_smooth(operator)
    own = signature._replace(
        operator=operator,
        kind=kind,
        cost_class=f"{kind}-smooth" if is_smooth else kind,
        dims=None,
        window=None,
        settings=(),
        activation=None,
    )
    counters = single_kernels.count_kernel(sequence.chip, own, inputs, [out])
    buffers = op_buffers.size_op(sequence.chip, own, inputs, [out])
    return sequence.add(kernel, counters, tuple(reads), out, buffers=buffers)


def _touch_blocks(mm: Matmul) -> Matmul:
    """Return a grouped matmul with only the blocks of each tensor that it reads or writes."""
    sides = (mm.m, mm.k), (mm.k, mm.n), (mm.m, mm.n)
    a, b, out = (
        spec if spec.is_local else spec.with_shape((mm.batch, rows * TILE, columns * TILE))
        for spec, (rows, columns) in zip((mm.a, mm.b, mm.out), sides, strict=True)
    )
    return mm._replace(a=a, b=b, out=out)
