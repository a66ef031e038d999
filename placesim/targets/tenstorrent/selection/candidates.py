"""The configs that are worth trying for a signature."""

from collections.abc import Iterable, Iterator, Sequence

from placesim.lowering.knobs import KernelConfig
from placesim.targets.tenstorrent.knobs import ROW_MAJOR, TtnnConfig
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.selection import (
    attention_selection,
    heads,
    kernel_selection,
    operand_layouts,
    sharded_norms,
)
from placesim.targets.tenstorrent.selection.conv_candidates import propose_windows
from placesim.targets.tenstorrent.selection.matmul_candidates import propose_matmuls
from placesim.targets.tenstorrent.selection.sequence import keeps_pages
from placesim.targets.tenstorrent.signatures import FREE, TRACED, OpSignature
from placesim.targets.tenstorrent.storage import (
    BLOCK_FLOATS,
    IN_DRAM,
    L1,
    SYSTEM,
    MemoryConfig,
    TensorSpec,
)

_IN_ROWS = ((ROW_MAJOR, 1),)
# Row-major is tried where the tiled tensor is this many times as large, and has this many bytes.
_MOST_PADDING, _LEAST_TILED_BYTES = 3, 2**18


def list_candidates(
    chip: Chip, signature: OpSignature, inputs: Sequence[TensorSpec], is_movable: bool
) -> list[TtnnConfig]:
    """Return configs without a fidelity. Only a movable output may leave its default memory."""
    if signature.host_counters or not (signature.outputs and inputs) or signature.kind == "update":
        return []
    if signature.mode == TRACED and signature.setting("kernel_name") != "matmul":
        return []
    interleaved: list[MemoryConfig | None] = [IN_DRAM, MemoryConfig(L1)] if is_movable else [None]
    configs: Iterable[TtnnConfig]
    if len(signature.outputs) > 1 and (signature.dims or signature.window):
        return []
    if kernel_selection.is_matmul(signature):
        configs = propose_matmuls(chip, signature, inputs, interleaved)
    elif signature.window:
        configs = propose_windows(chip, signature, signature.window, inputs[0], interleaved)
    elif attention_selection.is_attention(signature):
        configs = attention_selection.propose_attentions(chip, signature, inputs, interleaved)
    else:
        configs = [*_propose_layouts(chip, signature, inputs)] if is_movable else []
        if _is_better_in_rows(signature, inputs):
            configs = [*configs, *(KernelConfig(each, None, _IN_ROWS) for each in interleaved)]
    return list(dict.fromkeys(configs))


def _propose_layouts(
    chip: Chip, signature: OpSignature, inputs: Sequence[TensorSpec]
) -> Iterator[TtnnConfig]:
    """Yield the memory configs that an op without a program can give its outputs."""
    x, out = inputs[0], signature.outputs[0]
    if kernel_selection.only_renames(signature):
        is_view = signature.is_free or keeps_pages(x, out.shape)
        kept = x.memory_config if is_view else MemoryConfig(x.memory)
        yield from (KernelConfig(each) for each in (kept, IN_DRAM) if each.memory != SYSTEM)
        return
    yield from (KernelConfig(IN_DRAM), KernelConfig(MemoryConfig(L1)))
    if signature.operator in sharded_norms.OPERATORS:
        yield from sharded_norms.propose_shards(chip, signature, inputs)
    elif signature.operator in heads.OPERATORS:
        yield from heads.propose_shards(chip, signature, inputs)
    elif signature.kind in operand_layouts.SHARDING_KINDS:
        alike = (each for each in inputs if each.is_local and each.tiles == out.tiles)
        yield from (KernelConfig(each.memory_config) for each in alike)
    elif operand_layouts.joins_shards(signature, inputs, x.with_shape(out.shape)):
        yield KernelConfig(x.memory_config)


def _is_better_in_rows(signature: OpSignature, inputs: Sequence[TensorSpec]) -> bool:
    """Return whether an op can work on rows, and is given some or would mostly move padding."""
    if signature.mode != FREE or not operand_layouts.takes_rows(signature):
        return False
    # Rows have no block formats, and the search changes no type.
    if any(each.dtype in BLOCK_FLOATS for each in (*inputs, *signature.outputs)):
        return False
    given = zip(inputs, signature.inputs, strict=True)
    if any(not each.tiled and not operand.is_fixed for each, operand in given):
        return True
    return any(
        each.size_bytes > max(_MOST_PADDING * each.in_rows().size_bytes, _LEAST_TILED_BYTES)
        for each in signature.outputs
    )
