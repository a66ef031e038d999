"""A file's recorded layouts against the arithmetic, and every tensor as it is stored."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod

from placesim.formatting import format_shape, pluralise
from placesim.integers import ceil_div
from placesim.ir import Graph, Tensor
from placesim.ir.dtypes import DTYPES
from placesim.lowering.search_space import StoredTensor
from placesim.targets.tenstorrent import storage
from placesim.targets.tenstorrent.compilation import Compilation
from placesim.targets.tenstorrent.matmul import DRAM_SHARDED
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.sequence import KernelSequence
from placesim.targets.tenstorrent.storage import (
    DRAM,
    L1,
    TILE,
    WIDTH,
    MemoryConfig,
    Shape,
    TensorSpec,
)

AGREES, OLDER_RULE, LEFT_OVER, DIFFERS = "agrees", "older rule", "left over", "differs"
_EXPLANATIONS = {
    OLDER_RULE: "follow an older compiler's rule, which tiles a stack of matrices as one. Sizes "
    "here are as the runtime pads, each matrix on its own.",
    LEFT_OVER: "are interleaved, and still show the shard that they were copied from.",
}
_NOTABLE_WASTE = 0.1


def expected(tensor: Tensor, chip: Chip, units: Shape | None = None) -> Shape:
    """What a compiler should record for one cell of a tensor's grid."""
    assert tensor.layout
    stored, grid = storage.recorded(tensor, chip), (1, 1, *tensor.layout.shard_grid)[-2:]
    units = units or stored.units
    if stored.memory == L1 and stored.tiled and not stored.is_sharded:
        return 1, ceil_div(prod(units), prod(grid))
    return tuple(map(ceil_div, units, stored.grid if stored.is_sharded else grid))


def verdicts(graph: Graph, chip: Chip) -> dict[str, str]:
    """By name, for each tensor whose file records sizes."""
    found = {name: _verdict(each, chip) for name, each in graph.tensors.items() if _recorded(each)}
    for op in graph.ops:
        for given, made in zip(op.inputs[:1], op.outputs, strict=False):
            is_copied = op.operator == "relayout" and _recorded(given) == _recorded(made)
            if is_copied and found.get(made.name) == DIFFERS and found[given.name] == AGREES:
                found[made.name] = LEFT_OVER
    return found


def remarks(graph: Graph, chip: Chip) -> tuple[list[str], list[str]]:
    """The notes and the warnings."""
    found = verdicts(graph, chip)
    counts, notes, warnings = Counter(found.values()), [], []
    if found:
        told = (f"{counts[key]:,} {text}" for key, text in _EXPLANATIONS.items() if counts[key])
        agreed = f"{counts[AGREES]:,} of {len(found):,} recorded layouts agree with the arithmetic."
        notes.append(" ".join((agreed, *told)))
    if counts[DIFFERS]:
        tensor = graph.tensors[next(name for name in found if found[name] == DIFFERS)]
        warnings.append(
            f"The arithmetic differs from {pluralise(counts[DIFFERS], 'recorded layout')}, and "
            f"is what counts here. '{tensor.name}' {format_shape(tensor.shape)} records "
            f"{format_shape(_recorded(tensor))}, not {format_shape(expected(tensor, chip))}."
        )
    return notes, warnings


def _recorded(tensor: Tensor) -> Shape:
    return tensor.layout.shard_shape if tensor.layout else ()


def _verdict(tensor: Tensor, chip: Chip) -> str:
    recorded, stored = (1, *_recorded(tensor))[-2:], storage.recorded(tensor, chip)
    # With a grid of one cell, an interleaved tensor may be written as its whole matrix.
    if recorded == expected(tensor, chip) or (recorded == stored.units and not stored.is_sharded):
        return AGREES
    older = ceil_div(prod(tensor.shape[:-1]), TILE), ceil_div(prod(tensor.shape[-1:]), TILE)
    return OLDER_RULE if stored.tiled and recorded == expected(tensor, chip, older) else DIFFERS


def padding_notes(sequences: Sequence[KernelSequence]) -> Iterator[str]:
    """Where much of what the kernels write is padding."""
    made = [each.slots[slot] for each in sequences for call in each.calls for slot in call.writes]
    stored_bytes = sum(each.size_bytes for each in made)
    wasted_bytes = stored_bytes - sum(map(_logical_bytes, made))
    if wasted_bytes > _NOTABLE_WASTE * stored_bytes:
        worst = max(made, key=lambda each: each.size_bytes - _logical_bytes(each))
        yield (
            f"{wasted_bytes / stored_bytes:.0%} of the bytes that kernels write are tile padding, "
            f"most of all in a {format_shape(worst.shape)}. `placesim tile` lists such tensors."
        )


def tensors(
    compilation: Compilation, sequences: Sequence[KernelSequence]
) -> Iterator[StoredTensor]:
    """Those that kernels read or write, in order of first use."""
    found: dict[str, TensorSpec] = {}
    for task, sequence in zip(compilation.tasks, sequences, strict=True):
        for name, stored in zip(task.reads, sequence.slots, strict=False):
            found.setdefault(name, stored)
        if sequence.program == DRAM_SHARDED:
            banks = MemoryConfig(DRAM, WIDTH, (1, sequence.chip.dram_banks))
            found[task.reads[1]] = sequence.slots[1].at(banks, sequence.chip)
        found.update(zip(task.writes, sequence.made, strict=True))
    chip, named = compilation.chip, compilation.graph.tensors
    checked = verdicts(compilation.graph, chip)
    written = {name for task in compilation.tasks for name in task.writes}
    for name, stored in found.items():
        tensor = named[name]
        if name in checked and name not in written:
            stored = storage.recorded(tensor, chip)
        yield StoredTensor(
            name=name,
            shape=tensor.shape,
            dtype=stored.dtype,
            layout="tile" if stored.tiled else "row_major",
            memory=stored.memory,
            logical_bytes=DTYPES[stored.dtype].size_bytes(prod(tensor.held_shape)),
            stored_bytes=stored.stored_bytes(chip),
            constant=tensor.constant,
            sharding=stored.sharding,
            tile_grid=stored.tiles if stored.tiled else None,
            shard_grid=stored.grid if stored.is_sharded else None,
            shard_shape=stored.shard if stored.is_sharded else None,
            bank_bytes=stored.bank_bytes(chip),
            recorded_shape=_recorded(tensor) or None,
            recorded_check=checked.get(name),
        )


def _logical_bytes(tensor: TensorSpec) -> int:
    return DTYPES[tensor.dtype].size_bytes(prod(tensor.shape))
