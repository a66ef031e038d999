"""Select the kernels that TT-NN runs for a signature, its inputs as they are, and a config."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from placesim.ir.dtypes import is_float
from placesim.lowering.knobs import KernelConfig
from placesim.targets.tenstorrent import (
    attention_selection,
    conv_selection,
    data_movement,
    heads,
    matmul_selection,
    op_buffers,
    sharded_norms,
    single_kernels,
)
from placesim.targets.tenstorrent.knobs import ROW_MAJOR, TtnnConfig, drop_format, find_dtype
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.sequence import TtnnSequence
from placesim.targets.tenstorrent.signatures import FREE, RECORDED, TRACED, OpSignature
from placesim.targets.tenstorrent.storage import (
    DRAM,
    HEIGHT,
    IN_DRAM,
    L1,
    SYSTEM,
    TILE,
    WIDTH,
    MemoryConfig,
    TensorSpec,
)

SHARDING_KINDS = ("elementwise", "activation", "transcendental", "cast")
"""The kinds that work on shards in place, beside matmuls, convs and pools."""
# By operator or by kind.
_KERNEL_NAMES = {
    "elementwise": "binary",
    "activation": "unary",
    "transcendental": "unary",
    "cast": "typecast",
    "merge_heads": "concatenate_heads",
    "split_heads": "nlp_create_qkv_heads",
    **{name: name for name in ("dequantize", "quantize", "rotary_embedding")},
}
_Selector = Callable[
    [TtnnSequence, OpSignature, list[int], list[TensorSpec], TtnnConfig], list[int] | None
]
# Each adds an op's kernels and returns its results' slots, or leaves the op to the usual kernel.
_SELECTORS: dict[str, _Selector] = {
    "split_heads": heads.add_split,
    "merge_heads": heads.add_merge,
    "rotary_embedding": heads.add_rotary,
    "cache_update": heads.add_cache_update,
    **dict.fromkeys(sharded_norms.OPERATORS, sharded_norms.add_norm),
}
_ROW_KINDS = ("gather", "slice", "copy", "transpose", "view", *SHARDING_KINDS[:3])
_TILES_IN_DRAM = TensorSpec((), "")[2:]
_UNSETTLED = TtnnConfig()


def select(
    chip: Chip, signature: OpSignature, inputs: list[TensorSpec], config: TtnnConfig, gap_ms: float
) -> TtnnSequence:
    """Return the sequence of a signature, or raise for a config that TT-NN would refuse."""
    sequence = TtnnSequence(
        input_count=len(inputs),
        asked=config,
        config=_UNSETTLED,
        chip=chip,
        signature=signature,
        slots=inputs,
        is_conv=signature.kind == "conv",
    )
    # A conv that folds its image takes it in the framework's order.
    slots = [
        sequence.transform(at, each.transform) if each.transform and not config.size("fold") else at
        for at, each in enumerate(signature.inputs)
    ]
    wanted, asked = list(signature.outputs), config
    if signature.host_counters:
        results = _add_host_op(sequence, signature, slots)
    else:
        config = drop_format(config) if config.tiling else config
        slots = _restore_recorded_inputs(sequence, signature, slots, config)
        made, wanted = _choose_outputs(sequence, signature, slots, asked)
        if only_renames(signature):
            results = [_add_renaming(sequence, signature, slots[0], made[0])]
        else:
            results = _add_device_op(sequence, signature, slots, made, config)
        is_left = only_renames(signature) or (
            signature.operator in _SELECTORS and heads.is_decode(signature)
        )
        if is_left and signature.mode == FREE and not (config.layout or signature.transform):
            wanted = [_format(sequence.slots[slot], asked) for slot in results]
    if (signature.mode != TRACED or asked.lays_out) and signature.kind != "update":
        results = [sequence.convert(slot, each) for slot, each in zip(results, wanted, strict=True)]
    if results:
        out = sequence.slots[results[0]]
        if sequence.config is _UNSETTLED:
            sequence.config = _settle_config(out.memory_config, config.fidelity)
        if asked is not config or not out.tiled:
            sequence.config = _settle_format(sequence.config, signature, out, asked)
        sequence.is_inserting = True
        results[0] = sequence.transform(results[0], signature.transform)
    sequence.finish(tuple(results), gap_ms)
    return sequence


def _choose_outputs(
    sequence: TtnnSequence, signature: OpSignature, slots: list[int], config: TtnnConfig
) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """Return the outputs as the op's kernel is asked to write them, and as they are to be left.

    A kernel with no argument for its output's type keeps that of its input, which a pin on an
    earlier op may have changed.
    """
    made = list(signature.outputs)
    if config.layout:
        made = [each.with_memory_config(config.layout, sequence.chip) for each in made]
    if slots and not _takes_dtype(signature):
        dtype, usual = sequence.slots[slots[0]].dtype, signature.inputs[0].default.dtype
        if dtype != usual:
            made = [x._replace(dtype=dtype) if x.dtype == usual and x.tiled else x for x in made]
    if not config.tiling:
        return made, made
    wanted = [_format(each, config) for each in made]
    if _takes_dtype(signature) and find_dtype(config):
        made = [each._replace(dtype=to.dtype) for each, to in zip(made, wanted, strict=True)]
    if config.size(ROW_MAJOR) and takes_rows(signature):
        made = [each.in_rows() for each in made]
    return made, wanted


def _takes_dtype(signature: OpSignature) -> bool:
    """Return whether an op's call has an argument for the type of its output."""
    is_binary = signature.kind == "elementwise" and len(signature.inputs) > 1
    is_own = signature.operator in _SELECTORS
    return signature.kind in ("matmul", "conv", "cast", "gather") or (is_binary and not is_own)


def takes_rows(signature: OpSignature) -> bool:
    """Return whether TT-NN has a kernel for an op that reads and writes row-major tensors."""
    return signature.kind in _ROW_KINDS and signature.operator not in _SELECTORS


def _format(spec: TensorSpec, config: TtnnConfig) -> TensorSpec:
    """Return a tensor in the type that a config names, and in rows if it says so."""
    if (dtype := find_dtype(config)) and is_float(spec.dtype):
        spec = spec._replace(dtype=dtype, tiled=spec.tiled or dtype != spec.in_rows().dtype)
    return spec.in_rows() if config.size(ROW_MAJOR) else spec


def _settle_format(
    config: TtnnConfig, signature: OpSignature, out: TensorSpec, asked: TtnnConfig
) -> TtnnConfig:
    """Return a settled config with the words that give its output's type and rows again."""
    is_on_device = signature.kind != "update" and not signature.host_counters
    is_in_rows = is_on_device and not out.tiled and signature.outputs[0].tiled
    words = find_dtype(asked), ROW_MAJOR if is_in_rows else None
    return config._replace(tiling=(*config.tiling, *((word, 1) for word in words if word)))


@lru_cache(maxsize=1024)
def _settle_config(layout: MemoryConfig, fidelity: str | None) -> TtnnConfig:
    return KernelConfig(layout, fidelity=fidelity)


def is_matmul(signature: OpSignature) -> bool:
    """Return whether TT-NN runs an op as a matmul, as it does a pointwise conv."""
    if len(signature.inputs) < 2 or not (signature.dims and signature.dims.macs):
        return False
    window = signature.window
    is_pointwise = window is not None and window.is_pointwise and signature.mode != TRACED
    return signature.kind == "matmul" or is_pointwise


def only_renames(signature: OpSignature) -> bool:
    """Return whether all an op's work is to bring one tensor into another shape or layout."""
    if not signature.inputs or len(signature.outputs) != 1 or signature.mode == TRACED:
        return False
    return signature.is_free or signature.operator == "relayout" or signature.kind == "view"


def _restore_recorded_inputs(
    sequence: TtnnSequence, signature: OpSignature, slots: list[int], config: TtnnConfig
) -> list[int]:
    """Convert the inputs to their file's layouts, if the call keeps its file's config."""
    if signature.mode != RECORDED or config.lays_out or signature.operator == "relayout":
        return slots
    operands = zip(slots, signature.inputs, strict=True)
    return [sequence.convert(slot, operand.default) for slot, operand in operands]


def _add_host_op(sequence: TtnnSequence, signature: OpSignature, slots: list[int]) -> list[int]:
    assert signature.host_counters
    reads = []
    for slot in map(sequence.interleave, slots):
        on_host = sequence.slots[slot].with_memory_config(MemoryConfig(SYSTEM), sequence.chip)
        reads.append(sequence.convert(slot, on_host.in_rows()))
    sequence.is_inserting, sequence.is_on_host = False, True
    sequence.add(signature.operator, signature.host_counters, tuple(reads), *signature.outputs)
    return list(sequence.launches[-1].writes)


def _add_renaming(
    sequence: TtnnSequence, signature: OpSignature, slot: int, wanted: TensorSpec
) -> int:
    if not wanted.tiled and signature.mode == FREE:
        slot = sequence.convert(slot, sequence.slots[slot].in_rows())
    sequence.is_inserting = False
    if signature.is_free or signature.operator in ("relayout", "broadcast"):
        return sequence.view(slot, wanted.shape)
    return sequence.transform(slot, (("reshape", wanted.shape),))


def _add_device_op(
    sequence: TtnnSequence,
    signature: OpSignature,
    slots: list[int],
    wanted: list[TensorSpec],
    config: TtnnConfig,
) -> list[int]:
    window = signature.window
    if wanted and len(slots) >= (2 if signature.dims else 1):
        if window and signature.mode == TRACED:
            return conv_selection.add_traced(sequence, signature, window, slots, config)
        if is_matmul(signature):
            return matmul_selection.add_matmul(sequence, signature, slots, wanted, config)
        if len(wanted) == 1 and window:
            return [conv_selection.add_call(sequence, signature, window, slots, wanted[0], config)]
        if attention_selection.is_attention(signature):
            return attention_selection.add_attention(sequence, signature, slots, wanted, config)
        add = _SELECTORS.get(signature.operator)
        if add and (results := add(sequence, signature, slots, wanted, config)) is not None:
            return results
    return _add_single_kernel(sequence, signature, slots, wanted, config)


def _add_single_kernel(
    sequence: TtnnSequence,
    signature: OpSignature,
    slots: list[int],
    outputs: list[TensorSpec],
    config: TtnnConfig,
) -> list[int]:
    if sequence.asked.size(ROW_MAJOR) and takes_rows(signature) and signature.mode != TRACED:
        slots, outputs = _lay_out_rows(sequence, signature, slots, outputs)
    elif signature.mode == FREE or (config.layout and signature.mode == RECORDED):
        slots, outputs = _legalise_layouts(sequence, signature, slots, outputs)
    sequence.is_inserting, chip = False, sequence.chip
    inputs = [sequence.slots[slot] for slot in slots]
    is_call = signature.mode != TRACED and not any(each.is_sharded for each in (*inputs, *outputs))
    if is_call and data_movement.works_on_rows(signature, inputs):
        inputs, outputs = ([each.in_rows() for each in some] for some in (inputs, outputs))
        slots = [sequence.convert(slot, each) for slot, each in zip(slots, inputs, strict=True)]
    fidelity = config.fidelity or signature.fidelity or chip.matmul_fidelity
    counters = single_kernels.count_kernel(chip, signature, inputs, outputs)
    name = str(signature.setting("kernel_name") or _name_kernel(signature))
    name = "unary" if name == "binary" and len(inputs) == 1 else name
    buffers = op_buffers.size_op(chip, signature, inputs, outputs)
    if signature.kind == "update" and slots:
        sequence.add(name, counters, tuple(slots), buffers=buffers)
        return [sequence.view(slots[0], each.shape) for each in outputs]
    sequence.add(name, counters, tuple(slots), *outputs, buffers=buffers)
    sequence.main = sequence.launches[-1]
    return list(sequence.main.writes)


def _name_kernel(signature: OpSignature) -> str:
    name = _KERNEL_NAMES.get(signature.operator) or _KERNEL_NAMES.get(signature.kind)
    return name or signature.operator


def _lay_out_rows(
    sequence: TtnnSequence, signature: OpSignature, slots: list[int], wanted: list[TensorSpec]
) -> tuple[list[int], list[TensorSpec]]:
    """Return inputs and outputs in interleaved rows. A constant is prepared so before the run."""
    chip, legal = sequence.chip, []
    for slot, operand in zip(slots, signature.inputs, strict=True):
        if operand.is_fixed and signature.mode == FREE:
            sequence.slots[slot] = sequence.slots[slot].in_rows()
        spec = sequence.slots[slot].in_rows()
        if spec.is_sharded or spec.memory == SYSTEM:
            spec = spec.with_memory_config(IN_DRAM, chip)
        legal.append(sequence.convert(slot, spec))
    return legal, [each.with_memory_config(MemoryConfig(each.memory), chip) for each in wanted]


def joins_shards(signature: OpSignature, inputs: Sequence[TensorSpec], out: TensorSpec) -> bool:
    """Return whether an op is a concat in which each core joins its own shards of the inputs.

    Shards of whole rows are joined side by side, and shards of whole columns one below the other.
    """
    if signature.operator != "concat" or not out.is_local or out.sharding not in (HEIGHT, WIDTH):
        return False
    kept = slice(-1) if out.sharding == HEIGHT else slice(-1, None)
    joined = slice(-1, None) if out.sharding == HEIGHT else slice(-2, -1)
    return all(
        each[1:] == out[1:]
        and each.shape[kept] == out.shape[kept]
        and not any(size % TILE for size in each.shape[joined])
        for each in inputs
    )


def _has_rows(spec: TensorSpec) -> bool:
    return spec.is_local and spec.sharding == HEIGHT


def _legalise_layouts(
    sequence: TtnnSequence, signature: OpSignature, slots: list[int], wanted: list[TensorSpec]
) -> tuple[list[int], list[TensorSpec]]:
    """Return inputs and outputs that a kernel can take: interleaved tiles, or one sharding."""
    specs, shards, legal = sequence.slots, None, []
    if {spec[2:] for spec in (*specs, *wanted)} == {_TILES_IN_DRAM}:
        return slots, wanted
    if wanted and joins_shards(signature, [specs[slot] for slot in slots], wanted[0]):
        return slots, wanted
    # What cannot stay sharded goes to the memory of an interleaved output.
    memory = MemoryConfig(L1) if wanted and wanted[0].memory_config == MemoryConfig(L1) else IN_DRAM
    alike = [slot for slot in slots if wanted and specs[slot].shape == wanted[0].shape]
    if signature.kind in SHARDING_KINDS and alike:
        local = [each for each in (wanted[0], *map(specs.__getitem__, alike)) if each.is_local]
        shards = local[0].memory_config if local else None
    has_shards = shards and any(specs[slot].memory_config == shards for slot in alike)
    for slot in slots:
        is_table = signature.kind == "gather" and slot == slots[0] and not specs[slot].tiled
        tiled = slot if is_table and specs[slot].memory == DRAM else sequence.tilize(slot)
        if (
            shards
            and slot in alike
            and (specs[tiled].is_local or (slot == alike[0] and not has_shards))
        ):
            legal.append(sequence.move(tiled, shards))
        elif specs[tiled].is_sharded and not (
            signature.kind == "reduce" and _has_rows(specs[tiled])
        ):
            legal.append(sequence.move(tiled, memory))
        else:
            legal.append(tiled)
    reads_rows = signature.kind == "gather" and legal and not specs[legal[0]].tiled
    outputs = []
    for spec in wanted:
        if shards or spec.is_sharded:
            spec = spec.with_memory_config(shards or IN_DRAM, sequence.chip)
        outputs.append(spec.in_rows() if reads_rows else spec.in_tiles())
    return legal, outputs
