"""Select the kernels of a matmul, or of a pointwise conv, which TT-NN runs as one."""

from collections.abc import Iterator, Sequence
from math import prod

from placesim.integers import ceil_div
from placesim.ir import MatmulDims
from placesim.ir.operators import KIND_OF
from placesim.lowering import cost_classes
from placesim.lowering.knobs import KernelConfig
from placesim.targets.tenstorrent.kernels import matmul, op_buffers, single_kernels
from placesim.targets.tenstorrent.kernels.matmul import (
    DRAM_SHARDED,
    MCAST_2D,
    MULTI_CORE,
    REUSE,
    Matmul,
    Program,
)
from placesim.targets.tenstorrent.kernels.matmul_counters import count_matmul
from placesim.targets.tenstorrent.kernels.matmul_defaults import (
    choose_default_fidelity,
    plan_minimal,
    read_core_grid,
    read_program,
)
from placesim.targets.tenstorrent.knobs import AUTO, TtnnConfig
from placesim.targets.tenstorrent.rules import BY_TT_MLIR, Chip
from placesim.targets.tenstorrent.selection.matmul_configs import (
    plan_config,
    plan_dram_sharded,
    take_columns,
)
from placesim.targets.tenstorrent.selection.sequence import TtnnSequence
from placesim.targets.tenstorrent.signatures import (
    FREE,
    RECORDED,
    TRACED,
    OpSignature,
)
from placesim.targets.tenstorrent.storage import (
    BLOCK_FLOATS,
    DRAM,
    IN_DRAM,
    TILE,
    TensorSpec,
)
from placesim.targets.tenstorrent.written_calls import is_written_call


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
        stack if own == 1 and 0 < stack <= rows else 1,
        _name_activation(signature),
        not (is_fp32 or is_given) if in_l1 is None else bool(in_l1),
        bool(signature.number("transpose_x")),
        bool(signature.number("transpose_y"))
        and not (signature.mode == FREE and signature.inputs[1].is_fixed),
    )
    # The vendor's models of low precision take GELU from a table. tt-mlir's getActivationAttr gives
    # a fused activation no parameter, so its GELU is the exact one.
    is_by_hand = signature.mode == FREE and chip.lowering != BY_TT_MLIR
    is_coarse = mm.fidelity == "LoFi" or out.dtype in BLOCK_FLOATS
    return (
        mm._replace(vector_passes=1) if is_by_hand and is_coarse and mm.activation == "gelu" else mm
    )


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
            mm, program, splits = plan_dram_sharded(sequence, signature, slots, mm, config)
        else:
            mm, program = _plan_program(sequence, slots, mm, config, is_auto)
    whole, tiling = mm, () if is_auto else tuple(_settle_tiling(mm, program, splits, config))
    if signature.mode != TRACED and not signature.number("blocks"):
        is_configured = not is_auto or bool(signature.setting("core_grid") and is_as_recorded)
        mm = _leave_out_unfused(sequence, slots, mm, program, is_configured)
    if is_as_recorded and signature.setting("activation") and not signature.setting("op_type"):
        mm = _drop_activation(mm)  # As an argument of the call, it is never fused.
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


def _plan_program(
    sequence: TtnnSequence, slots: list[int], mm: Matmul, config: TtnnConfig, is_auto: bool
) -> tuple[Matmul, Program]:
    """Return the config's program. A written call may name its cores, or be minimal_matmul."""
    chip, signature = sequence.chip, sequence.signature
    if not is_written_call(signature):
        return plan_config(sequence, slots, mm, config, is_auto, chip.grid)
    if signature.number("minimal") and not config.lays_out:
        return mm, plan_minimal(chip, signature, mm)
    return plan_config(sequence, slots, mm, config, is_auto, read_core_grid(chip, signature))


def _choose_fidelity(chip: Chip, signature: OpSignature, a: TensorSpec, b: TensorSpec) -> str:
    """Return the fidelity of a call that names none. A port by hand names the profile's."""
    if signature.kind == "conv":
        return chip.conv_fidelity
    is_configured = signature.setting("program") or signature.setting("core_grid")
    is_by_hand = signature.mode == FREE and chip.lowering != BY_TT_MLIR
    if is_by_hand and not a.dtype == b.dtype == "fp32":
        return chip.matmul_fidelity
    return choose_default_fidelity(chip, a, b, bool(is_configured))


def _name_activation(signature: OpSignature) -> str | None:
    recorded = signature.setting("functions") or signature.setting("op_type")
    name = signature.activation or (recorded[0] if isinstance(recorded, tuple) else recorded)
    return str(name or signature.setting("activation") or "").lower() or None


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
        return _drop_activation(mm._replace(has_bias=False))
    if mm.activation and (is_plain or program.kind == REUSE or not is_configured):
        return _drop_activation(mm)
    return mm


def _leave_out_slow_activation(mm: Matmul, program: Program) -> Matmul:
    """Leave a smooth function to the cores that hold the output, if they are many more."""
    is_slow = mm.vector_passes > 1 and mm.out.grid[1] >= 2 * program.grid[1]
    return _drop_activation(mm) if is_slow else mm


def _drop_activation(mm: Matmul) -> Matmul:
    return mm._replace(activation=None, vector_passes=0)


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
    last = take_columns(mm, ceil_div(out.shape[-1], TILE) - (splits - 1) * mm.n)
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
