"""Select the kernels that TT-NN runs for a signature, its inputs as they are, and a config."""

from collections.abc import Callable
from functools import lru_cache

from placesim.lowering.knobs import KernelConfig
from placesim.targets.tenstorrent.kernels import data_movement, op_buffers, single_kernels
from placesim.targets.tenstorrent.knobs import ROW_MAJOR, TtnnConfig, drop_format
from placesim.targets.tenstorrent.rules import BY_TT_MLIR, Chip
from placesim.targets.tenstorrent.selection import (
    attention_selection,
    conv_selection,
    heads,
    matmul_selection,
    operand_layouts,
    sharded_norms,
)
from placesim.targets.tenstorrent.selection.sequence import TtnnSequence, keeps_pages
from placesim.targets.tenstorrent.signatures import FREE, RECORDED, TRACED, OpSignature
from placesim.targets.tenstorrent.storage import L1, SYSTEM, WIDTH, MemoryConfig, TensorSpec
from placesim.targets.tenstorrent.written_calls import complete_config, is_written_call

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
_UNSETTLED = TtnnConfig()
# canUntilizeDataTypeOnDevice of tt-mlir's runtime
_UNTILIZED_DTYPES = ("bf16", "fp32", "int32", "uint32")


def select(
    chip: Chip, signature: OpSignature, inputs: list[TensorSpec], config: TtnnConfig, gap_ms: float
) -> TtnnSequence:
    """Return the sequence of a signature, or raise for a config that TT-NN would refuse."""
    if is_written_call(signature):
        return _select_written(chip, signature, tuple(inputs), config, gap_ms)
    return _select(chip, signature, inputs, config, gap_ms)


@lru_cache(maxsize=4096)
def _select_written(
    chip: Chip,
    signature: OpSignature,
    inputs: tuple[TensorSpec, ...],
    config: TtnnConfig,
    gap_ms: float,
) -> TtnnSequence:
    """Select a written call's kernels once, as most are the same in all steps of a model."""
    return _select(chip, signature, [*inputs], complete_config(chip, signature, config), gap_ms)


def _select(
    chip: Chip, signature: OpSignature, inputs: list[TensorSpec], config: TtnnConfig, gap_ms: float
) -> TtnnSequence:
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
        made, wanted = operand_layouts.choose_outputs(sequence, signature, slots, asked)
        if only_renames(signature):
            results = [_add_renaming(sequence, signature, slots[0], made[0], config)]
        else:
            results = _add_device_op(sequence, signature, slots, made, config)
        is_left = only_renames(signature) or heads.leaves_shards(signature)
        if is_left and signature.mode == FREE and not (config.layout or signature.transform):
            wanted = [operand_layouts.apply_format(sequence.slots[slot], asked) for slot in results]
    if (signature.mode != TRACED or asked.lays_out) and signature.kind != "update":
        results = [sequence.convert(slot, each) for slot, each in zip(results, wanted, strict=True)]
    if results:
        out = sequence.slots[results[0]]
        if sequence.config is _UNSETTLED:
            sequence.config = _settle_config(out.memory_config, config.fidelity)
        if asked is not config or not out.tiled:
            sequence.config = operand_layouts.settle_format(sequence.config, signature, out, asked)
        sequence.is_inserting = True
        results[0] = sequence.transform(results[0], signature.transform)
    for at in signature.untilized:
        _add_untilize(sequence, results[at])
    sequence.finish(tuple(results), gap_ms)
    return sequence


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


def may_copy_view(chip: Chip, signature: OpSignature) -> bool:
    """Return whether an op is a reshape to which the compiler gives a memory config of its own."""
    is_reshape = signature.operator in ("reshape", "expand_dims", "squeeze")
    return chip.copies_views and is_reshape and signature.mode == FREE and not signature.is_free


def _restore_recorded_inputs(
    sequence: TtnnSequence, signature: OpSignature, slots: list[int], config: TtnnConfig
) -> list[int]:
    """Convert the inputs to their file's layouts, if the call keeps its file's config."""
    if signature.mode != RECORDED or config.lays_out or signature.operator == "relayout":
        return slots
    operands = zip(slots, signature.inputs, strict=True)
    return [sequence.convert(slot, operand.default) for slot, operand in operands]


def _add_untilize(sequence: TtnnSequence, slot: int) -> None:
    """Add the copy in rows that tt-mlir's runtime makes of a result. Later ops read the tiles."""
    out = sequence.slots[slot]
    if out.tiled and out.dtype in _UNTILIZED_DTYPES and out.memory != SYSTEM:
        # A result that is a view is only ready after the last launch, so this reads its bytes.
        sequence.convert(sequence.view(slot, out.shape), out.in_rows())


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
    sequence: TtnnSequence,
    signature: OpSignature,
    slot: int,
    wanted: TensorSpec,
    config: TtnnConfig,
) -> int:
    if not wanted.tiled and signature.mode == FREE:
        slot = sequence.convert(slot, sequence.slots[slot].in_rows())
    sequence.is_inserting = False
    if signature.is_free or signature.operator in ("relayout", "broadcast"):
        return sequence.view(slot, wanted.shape)
    source, memory = sequence.slots[slot], MemoryConfig(wanted.memory)
    # ttnn.reshape makes a view only into the memory that the tensor is in (reshape.cpp).
    is_copied = may_copy_view(sequence.chip, signature) and config.layout == memory
    is_kept = keeps_pages(source, wanted.shape)
    is_compiled = sequence.chip.lowering == BY_TT_MLIR and signature.mode == FREE
    if is_compiled and source.sharding == WIDTH and (is_copied or not is_kept):
        # The compiler gives a reshape no width shards (getInputLayoutFilter).
        source = sequence.slots[slot := sequence.move(slot, MemoryConfig(L1))]
    is_view = is_kept and not (is_copied and source.memory_config != memory)
    if SYSTEM in (source.memory, wanted.memory) or is_view:
        return sequence.transform(slot, (("reshape", wanted.shape),))
    # The kernel for tiles reads shards where they are, and that for rows cannot.
    slot = sequence.move(slot, memory) if source.is_sharded and not source.tiled else slot
    made = source.with_shape(wanted.shape).with_memory_config(memory, sequence.chip)
    result = sequence.stream("reshape", slot, made)
    sequence.main = sequence.launches[-1]
    return result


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
    is_in_rows = sequence.asked.size(ROW_MAJOR) and operand_layouts.takes_rows(signature)
    # A model's own collectives read and write shards where they are.
    is_direct = signature.kind == "collective" and is_written_call(signature)
    is_open = signature.mode == FREE and not is_direct
    if is_in_rows and signature.mode != TRACED:
        slots, outputs = operand_layouts.lay_out_rows(sequence, signature, slots, outputs)
    elif is_open or (config.layout and signature.mode == RECORDED):
        slots, outputs = operand_layouts.legalise_layouts(sequence, signature, slots, outputs)
        if signature.operator == "group_norm" and slots:  # Its kernel takes no other type.
            slots = [sequence.convert(slots[0], _in_bf16(sequence.slots[slots[0]])), *slots[1:]]
            outputs = list(map(_in_bf16, outputs))
    sequence.is_inserting, chip = False, sequence.chip
    inputs = [sequence.slots[slot] for slot in slots]
    is_call = signature.mode != TRACED and not any(each.is_sharded for each in (*inputs, *outputs))
    if is_call and data_movement.works_on_rows(signature, inputs):
        inputs, outputs = ([each.in_rows() for each in some] for some in (inputs, outputs))
        slots = [sequence.convert(slot, each) for slot, each in zip(slots, inputs, strict=True)]
    if signature.mode != TRACED and inputs and data_movement.fills_padding(signature, inputs[0]):
        filling = data_movement.count_move(chip, "fill_pad", inputs[0], inputs[0])
        sequence.add("fill_pad", filling, (slots[0],))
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


def _in_bf16(spec: TensorSpec) -> TensorSpec:
    return spec._replace(dtype="bf16")


def _name_kernel(signature: OpSignature) -> str:
    name = _KERNEL_NAMES.get(signature.operator) or _KERNEL_NAMES.get(signature.kind)
    return name or signature.operator
