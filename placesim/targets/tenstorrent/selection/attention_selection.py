"""Select the kernels of an attention, and propose its chunks and its sharded form."""

from collections.abc import Iterator, Sequence
from math import prod

from placesim.errors import PlacesimError
from placesim.integers import ceil_div, round_up
from placesim.ir import AttentionDims
from placesim.lowering.knobs import KernelConfig
from placesim.targets.tenstorrent.counters import TensixCounters
from placesim.targets.tenstorrent.kernels import attention, matmul, streaming
from placesim.targets.tenstorrent.kernels.attention import Attention
from placesim.targets.tenstorrent.kernels.layer_configs import (
    CoreCoord,
    MatmulMultiCoreReuseProgramConfig,
    SDPAProgramConfig,
    ShardedAttention,
    find_rectangle,
)
from placesim.targets.tenstorrent.kernels.matmul_counters import count_matmul
from placesim.targets.tenstorrent.knobs import AUTO, CHUNKS, SHARDED_MATMULS, TtnnConfig
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.selection import sharded_norms
from placesim.targets.tenstorrent.selection.sequence import TtnnSequence, may_convert
from placesim.targets.tenstorrent.signatures import FREE, TRACED, OpSignature
from placesim.targets.tenstorrent.storage import (
    BLOCK_FLOATS,
    HEIGHT,
    IN_DRAM,
    L1,
    TILE,
    MemoryConfig,
    TensorSpec,
    divisors,
)

_CHUNK_SIZES = (64, 128, 256, 512)
# The decode kernel's own choice, if it is left to choose at run time, is at most this.
_DYNAMIC_CHUNK = 256
_TRANSPOSE = streaming.StreamPattern("transpose", passes=1)
_SCALE_MASK = streaming.StreamPattern("elementwise", passes=1)


def is_attention(signature: OpSignature) -> bool:
    """Return whether an op is an attention with the operands that its kernels need."""
    has_tensors = len(signature.inputs) > 1 and bool(signature.outputs)
    return has_tensors and isinstance(signature.dims, AttentionDims)


def _find_mask(signature: OpSignature) -> int:
    """Return the position of the mask among the inputs, or 0 if there is none."""
    return next((at for at, each in enumerate(signature.inputs) if each.role == "attn_mask"), 0)


def _describe(
    chip: Chip,
    signature: OpSignature,
    inputs: Sequence[TensorSpec],
    out: TensorSpec,
    fidelity: str | None = None,
) -> Attention:
    dims, key, mask_at = signature.dims, inputs[1], _find_mask(signature)
    assert isinstance(dims, AttentionDims)
    heads, kv_heads = signature.number("heads"), signature.number("kv_heads")
    if heads and kv_heads:
        caches = dims.batch * kv_heads // heads
    else:
        caches = prod(key.shape) // max(dims.keys * dims.key_size, 1)
    caches = max(min(caches, dims.batch), 1)
    return Attention(
        dims,
        inputs[0],
        key,
        inputs[2] if len(inputs) > 2 else key,
        inputs[mask_at] if mask_at else None,
        out,
        caches,
        min(kv_heads or max(prod(key.shape[-3:-2]), 1), caches),
        fidelity or signature.fidelity or chip.matmul_fidelity,
        bool(signature.number("is_causal")),
        signature.number("window"),
        bool(signature.number("paged")) or any(x.role == "page_table" for x in signature.inputs),
        bool(signature.number("fp32_dest_acc_en")),
    )


def add_attention(
    sequence: TtnnSequence,
    signature: OpSignature,
    slots: list[int],
    outputs: list[TensorSpec],
    config: TtnnConfig,
) -> list[int]:
    """Add the kernels after the conversions that they need, and return their results' slots."""
    chip, (wanted, *others) = sequence.chip, outputs
    if config.program == SHARDED_MATMULS and not (config.tiling or others):
        return [_add_sharded(sequence, signature, slots, wanted, config)]
    out = wanted
    if may_convert(signature, config):
        slots, out = _legalise(sequence, signature, slots, wanted)
    sequence.is_inserting = False
    # tt-mlir pads each head to whole tiles, which the kernel needs, and cuts the result back.
    is_ragged = signature.mode == FREE and not _is_decode(signature) and _pad(out) != out
    if is_ragged:
        slots[:3] = [_add_copy(sequence, "pad", at, _pad(sequence.slots[at])) for at in slots[:3]]
    op = _describe(chip, signature, [sequence.slots[slot] for slot in slots], out, config.fidelity)
    if (
        op.mask
        and not op.is_decode
        and signature.mode != TRACED
        and signature.setting("scale") != 1
    ):
        # The kernel scales the mask with the scores, so sdpa.cpp first divides it by the scale.
        at, counters = _find_mask(signature), _count_scaling(chip, op.mask)
        size_bytes = 4 * op.mask.page_bytes
        slots[at] = sequence.add("binary", counters, (slots[at],), op.mask, buffer_bytes=size_bytes)
    program = sequence.program_config = _read_program(chip, signature, op, config)
    if program:
        tiling = tuple(zip(CHUNKS, program[1:3], strict=True))[1 if op.is_decode else 0 :]
        sequence.config = KernelConfig(wanted.memory_config, None, tiling, config.fidelity)
    program = program or attention.choose_default(chip, op)
    if signature.mode == TRACED and (cores := signature.number("core_count")):
        program = program._replace(compute_with_storage_grid_size=(cores, 1))
    counters, buffer_bytes = attention.count_attention(chip, op, program)
    name = signature.setting("kernel_name") or signature.operator + "_decode" * op.is_decode
    made = _pad(out) if is_ragged else out
    slot = sequence.add(str(name), counters, tuple(slots), made, *others, buffer_bytes=buffer_bytes)
    sequence.main = main = sequence.launches[-1]
    return [_add_copy(sequence, "slice", slot, out) if is_ragged else slot, *main.writes[1:]]


def _is_decode(signature: OpSignature) -> bool:
    return isinstance(signature.dims, AttentionDims) and signature.dims.queries == 1


def _pad(heads: TensorSpec) -> TensorSpec:
    return heads.with_shape((*heads.shape[:-1], *(round_up(n, TILE) for n in heads.shape[-1:])))


def _add_copy(sequence: TtnnSequence, kernel: str, slot: int, result: TensorSpec) -> int:
    """Add a kernel that copies a tensor tile by tile, and return its result's slot."""
    result_slot = sequence.stream("copy", slot, result)
    sequence.launches[-1].kernel = kernel
    return result_slot


def _count_scaling(chip: Chip, mask: TensorSpec) -> TensixCounters:
    return streaming.count_stream(chip, _SCALE_MASK, (mask,), (mask,))


def _legalise(
    sequence: TtnnSequence, signature: OpSignature, slots: list[int], wanted: TensorSpec
) -> tuple[list[int], TensorSpec]:
    """Return operands and a result that flash attention takes: interleaved tiles, and no fp32."""
    is_decode, mask_at, legal = _is_decode(signature), _find_mask(signature), []
    for at, slot in enumerate(slots):
        spec = sequence.slots[slot]
        if at > 2 and at != mask_at:
            legal.append(sequence.interleave(slot))
            continue
        # A decode step's query may stay with its user's core.
        is_by_user = at == 0 and spec.sharding == HEIGHT and signature.number("decode")
        if (is_decode or at > 2) and not (is_by_user and spec.grid[0] == prod(spec.shape[:-2])):
            spec = spec.with_memory_config(IN_DRAM, sequence.chip)
        elif spec.is_sharded and not is_decode:
            spec = spec.with_memory_config(MemoryConfig(wanted.memory), sequence.chip)
        if spec.dtype not in BLOCK_FLOATS or (is_decode and at == 0):
            spec = spec._replace(dtype="bf16")
        legal.append(sequence.convert(slot, spec.in_tiles()))
    return legal, TensorSpec(wanted.shape, sequence.slots[legal[0]].dtype, memory=wanted.memory)


def _read_program(
    chip: Chip, signature: OpSignature, op: Attention, config: TtnnConfig
) -> SDPAProgramConfig | None:
    """Return the config that a pin or the file gives, or None if neither gives chunks."""
    if not config.tiling and (config.program == AUTO or signature.setting(CHUNKS[1]) is None):
        return None
    q_size, k_size = (config.size(key) or round_up(signature.number(key), TILE) for key in CHUNKS)
    if op.is_decode:
        most = attention.find_decode_chunk(op, k_size or _DYNAMIC_CHUNK)
        if config.size(CHUNKS[1]) and (k_size & (k_size - 1) or most < k_size):
            raise PlacesimError(
                f"k_chunk_size:{k_size} is not a power of two that divides the {op.dims.keys} keys"
            )
        q_size, k_size = TILE, k_size or most
    grid, given = (chip.grid[1], chip.grid[0]), signature.setting("core_grid")
    if isinstance(given, tuple) and len(given) == 2 and not config.tiling:
        grid = max(int(given[0]), 1), max(int(given[1]), 1)
    program = SDPAProgramConfig(grid, q_size or TILE, k_size or TILE)
    most_cores = signature.number("max_cores_per_head_batch")
    return program._replace(max_cores_per_head_batch=most_cores) if most_cores else program


def _list_head_grids(chip: Chip, op: Attention) -> list[CoreCoord]:
    """Return the rectangles on which each core has whole heads of one sequence, largest first."""
    shapes = op.query.shape, op.key.shape, op.value.shape
    if op.is_causal or op.window or op.is_paged or any(len(each) != 4 for each in shapes):
        return []
    is_ragged = any(size % TILE or not size for each in shapes for size in each[2:])
    is_mask_shared = not op.mask or prod(op.mask.shape[-3:-2]) == 1
    if is_ragged or not is_mask_shared or len({each[:2] for each in shapes}) > 1:
        return []
    (batch, heads), (rows, columns) = op.query.shape[:2], chip.grid
    if not 0 < batch <= chip.cores or op.key.shape[2:] != (op.dims.keys, op.dims.key_size):
        return []
    grids = (
        (n, batch) if n <= columns and batch <= rows else find_rectangle(chip, n * batch)
        for n in divisors(heads)
    )
    return [each for each in grids if each]


def _add_sharded(
    sequence: TtnnSequence,
    signature: OpSignature,
    slots: list[int],
    wanted: TensorSpec,
    config: TtnnConfig,
) -> int:
    """Add the matmuls and the softmax on height shards, as tt-metal's BERT demos have them."""
    chip = sequence.chip
    op = _describe(chip, signature, [sequence.slots[s] for s in slots], wanted, config.fidelity)
    if len(slots) != (4 if op.mask else 3) or not (grids := _list_head_grids(chip, op)):
        raise PlacesimError(
            f"{SHARDED_MATMULS} needs heads of whole tiles with keys of their own, a core for each "
            "sequence, and no mask but one tensor that the heads share"
        )
    asked = (each.grid[0] for each in (wanted, op.query) if each.sharding == HEIGHT)
    grid = next((each for cores in asked for each in grids if prod(each) == cores), grids[0])
    layout = MemoryConfig(L1, HEIGHT, (prod(grid), 1))
    query, key, value = (sequence.move(sequence.tilize(slot), layout) for slot in slots[:3])
    masks = [sequence.interleave(sequence.tilize(slot)) for slot in slots[3:]]
    sequence.is_inserting, shape = False, (*op.query.shape[:3], op.dims.keys)
    scores, keys = sequence.slots[query].with_shape(shape), sequence.slots[key]
    # A matmul takes a sharded second operand as it lies, whatever `transpose_b` says.
    turned = keys.with_shape((*shape[:2], op.dims.key_size, op.dims.keys))
    counters = streaming.count_stream(chip, _TRANSPOSE, (keys,), (turned,))
    key = sequence.add("transpose", counters, (key,), turned)
    slot, first = _add_batched_matmul(sequence, op, (query, key), scores, grid)
    softmax = sharded_norms.add_softmax_in_place(sequence, slot, masks, grid, is_stable=False)
    out = scores.with_shape((*shape[:3], op.dims.value_size))._replace(dtype=wanted.dtype)
    slot, second = _add_batched_matmul(sequence, op, (slot, value), out, grid)
    sequence.program_config = ShardedAttention(first, softmax, second)
    sequence.config = KernelConfig(wanted.memory_config, SHARDED_MATMULS, (), op.fidelity)
    return sequence.view(slot, wanted.shape)


def _add_batched_matmul(
    sequence: TtnnSequence, op: Attention, reads: tuple[int, int], out: TensorSpec, grid: CoreCoord
) -> tuple[int, MatmulMultiCoreReuseProgramConfig]:
    a, b = (sequence.slots[slot] for slot in reads)
    m, k, n = (size // TILE for size in (*a.shape[2:], out.shape[3]))
    in_fp32 = out.dtype == "fp32"
    mm = matmul.Matmul(op.dims.batch, m, k, n, a, b, out, op.fidelity, in_fp32=in_fp32)
    mm = mm._replace(accumulates_in_l1=not in_fp32)
    program = matmul.plan_program(sequence.chip, mm, matmul.REUSE, out.grid, k, True)
    counters = count_matmul(sequence.chip, mm, program)
    buffer_bytes = matmul.count_buffer_bytes(mm, program)
    slot = sequence.add("matmul", counters, reads, out, buffer_bytes=buffer_bytes)
    sizes = k, program.sub_m, program.sub_n, program.per_m, n
    return slot, MatmulMultiCoreReuseProgramConfig(grid, *sizes)


def propose_attentions(
    chip: Chip,
    signature: OpSignature,
    inputs: Sequence[TensorSpec],
    interleaved: Sequence[MemoryConfig | None],
) -> Iterator[TtnnConfig]:
    """Yield chunks for an attention whose output may be in any of the interleaved memories."""
    op = _describe(chip, signature, inputs, signature.outputs[0])
    tilings: list[tuple[tuple[str, int], ...]]
    if op.is_decode:
        sizes = {attention.find_decode_chunk(op, size) for size in (TILE, *_CHUNK_SIZES[:-1])}
        tilings = [((CHUNKS[1], size),) for size in sorted(sizes)]
    else:
        downs, acrosses = _list_chunks(op.dims.queries), _list_chunks(op.dims.keys)
        pairs = ((q, k) for q in downs for k in acrosses if 2 * k >= min(q, acrosses[-1]))
        tilings = [tuple(zip(CHUNKS, pair, strict=True)) for pair in pairs]
    for layout in interleaved:
        yield from (KernelConfig(layout, None, tiling) for tiling in ((), *tilings))
    if None not in interleaved:
        grids = [prod(each) for each in _list_head_grids(chip, op)]
        for cores in {*grids[:1], *(n for n in grids if op.query.grid == (n, 1))}:
            yield KernelConfig(MemoryConfig(L1, HEIGHT, (cores, 1)), SHARDED_MATMULS)


def _list_chunks(length: int) -> list[int]:
    """Return sizes that cut a sequence into as many chunks as the usual ones, but evenly."""
    counts = {max(ceil_div(length, size), 1) for size in _CHUNK_SIZES}
    return sorted({max(round_up(ceil_div(length, count), TILE), TILE) for count in counts})
