"""The types and layouts in which an op without a program takes inputs and gives outputs."""

from collections.abc import Sequence

from placesim.ir.dtypes import is_float
from placesim.targets.tenstorrent.knobs import ROW_MAJOR, TtnnConfig, find_dtype
from placesim.targets.tenstorrent.selection import heads
from placesim.targets.tenstorrent.selection.sequence import TtnnSequence
from placesim.targets.tenstorrent.signatures import FREE, OpSignature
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
_ROW_KINDS = ("gather", "slice", "copy", "transpose", "view", *SHARDING_KINDS[:3])
_TILES_IN_DRAM = TensorSpec((), "")[2:]


def choose_outputs(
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
    wanted = [apply_format(each, config) for each in made]
    if _takes_dtype(signature) and find_dtype(config):
        made = [each._replace(dtype=to.dtype) for each, to in zip(made, wanted, strict=True)]
    if config.size(ROW_MAJOR) and takes_rows(signature):
        made = [each.in_rows() for each in made]
    return made, wanted


def _takes_dtype(signature: OpSignature) -> bool:
    """Return whether an op's call has an argument for the type of its output."""
    is_binary = signature.kind == "elementwise" and len(signature.inputs) > 1
    is_own = signature.operator in heads.OPERATORS
    return signature.kind in ("matmul", "conv", "cast", "gather") or (is_binary and not is_own)


def takes_rows(signature: OpSignature) -> bool:
    """Return whether TT-NN has a kernel for an op that reads and writes row-major tensors."""
    return signature.kind in _ROW_KINDS and signature.operator not in heads.OPERATORS


def apply_format(spec: TensorSpec, config: TtnnConfig) -> TensorSpec:
    """Return a tensor in the type that a config names, and in rows if it says so."""
    if (dtype := find_dtype(config)) and is_float(spec.dtype):
        spec = spec._replace(dtype=dtype, tiled=spec.tiled or dtype != spec.in_rows().dtype)
    return spec.in_rows() if config.size(ROW_MAJOR) else spec


def settle_format(
    config: TtnnConfig, signature: OpSignature, out: TensorSpec, asked: TtnnConfig
) -> TtnnConfig:
    """Return a settled config with the words that give its output's type and rows again."""
    is_on_device = signature.kind != "update" and not signature.host_counters
    is_in_rows = is_on_device and not out.tiled and signature.outputs[0].tiled
    words = find_dtype(asked), ROW_MAJOR if is_in_rows else None
    return config._replace(tiling=(*config.tiling, *((word, 1) for word in words if word)))


def lay_out_rows(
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


def legalise_layouts(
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
    # A binary op reads interleaved operands as they are. A unary one needs its own shards.
    is_unary = len(slots) == 1
    for slot in slots:
        is_table = signature.kind == "gather" and slot == slots[0] and not specs[slot].tiled
        tiled = slot if is_table and specs[slot].memory == DRAM else sequence.tilize(slot)
        spec = specs[tiled]
        is_read_in_place = signature.kind == "reduce" and spec.is_local and spec.sharding == HEIGHT
        if shards and slot in alike and (spec.is_local or is_unary):
            tiled = sequence.move(tiled, shards)
        elif spec.is_sharded and not is_read_in_place:
            tiled = sequence.move(tiled, memory)
        legal.append(tiled)
    reads_rows = signature.kind == "gather" and legal and not specs[legal[0]].tiled
    outputs = []
    for spec in wanted:
        if shards or spec.is_sharded:
            spec = spec.with_memory_config(shards or IN_DRAM, sequence.chip)
        outputs.append(spec.in_rows() if reads_rows else spec.in_tiles())
    return legal, outputs
