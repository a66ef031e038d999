"""Check a file's recorded layouts against the arithmetic, and list how tensors are stored."""

from collections import Counter
from collections.abc import Iterator
from math import prod

from placesim.hardware import Profile
from placesim.integers import ceil_div
from placesim.ir import Graph, Tensor
from placesim.ir.diagnostics import Diagnostic, note, warning
from placesim.ir.dtypes import DTYPES
from placesim.lowering.program import KernelProgram
from placesim.lowering.tunable import StoredTensor
from placesim.targets.tenstorrent import storage
from placesim.targets.tenstorrent.kernels.matmul import DRAM_SHARDED
from placesim.targets.tenstorrent.rules import Chip, format_grid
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
_NOTABLE_WASTE = 0.1


def _derive_shard_shape(tensor: Tensor, chip: Chip, units: Shape | None = None) -> Shape:
    """Return what a compiler should record for one cell of a tensor's grid."""
    assert tensor.layout
    stored, grid = storage.read_spec(tensor, chip), (1, 1, *tensor.layout.shard_grid)[-2:]
    units = units or stored.units
    if stored.memory == L1 and stored.tiled and not stored.is_sharded:
        return 1, ceil_div(prod(units), prod(grid))
    return tuple(map(ceil_div, units, stored.grid if stored.is_sharded else grid))


def judge_layouts(graph: Graph, chip: Chip) -> dict[str, str]:
    """Return a verdict, by name, for each tensor whose file records a shard shape."""
    found = {
        name: _judge_layout(each, chip)
        for name, each in graph.tensors.items()
        if _read_shard_shape(each)
    }
    for op in graph.ops:
        for given, made in zip(op.inputs[:1], op.outputs, strict=False):
            is_copied = op.operator == "relayout" and _read_shard_shape(given) == _read_shard_shape(
                made
            )
            if is_copied and found.get(made.name) == DIFFERS and found[given.name] == AGREES:
                found[made.name] = LEFT_OVER
    return found


def diagnose_layouts(graph: Graph, chip: Chip) -> Iterator[Diagnostic]:
    """Yield how many recorded layouts agree with the arithmetic, and warn of any that differ."""
    if not (verdicts := judge_layouts(graph, chip)):
        return
    counts = Counter(verdicts.values())
    yield note(
        "tenstorrent.layout_audit",
        total=len(verdicts),
        agreeing=counts[AGREES],
        older=counts[OLDER_RULE],
        left_over=counts[LEFT_OVER],
    )
    if counts[DIFFERS]:
        tensor = graph.tensors[next(name for name in verdicts if verdicts[name] == DIFFERS)]
        yield warning(
            "tenstorrent.layouts_differ",
            count=counts[DIFFERS],
            tensor=tensor.name,
            shape=tensor.shape,
            recorded=_read_shard_shape(tensor),
            expected=_derive_shard_shape(tensor, chip),
        )


def _read_shard_shape(tensor: Tensor) -> Shape:
    return tensor.layout.shard_shape if tensor.layout else ()


def _judge_layout(tensor: Tensor, chip: Chip) -> str:
    recorded, stored = (1, *_read_shard_shape(tensor))[-2:], storage.read_spec(tensor, chip)
    # With a grid of one cell, an interleaved tensor may be written as its whole matrix.
    if recorded == _derive_shard_shape(tensor, chip) or (
        recorded == stored.units and not stored.is_sharded
    ):
        return AGREES
    older = ceil_div(prod(tensor.shape[:-1]), TILE), ceil_div(prod(tensor.shape[-1:]), TILE)
    return (
        OLDER_RULE
        if stored.tiled and recorded == _derive_shard_shape(tensor, chip, older)
        else DIFFERS
    )


def diagnose_grid(graph: Graph, profile: Profile, chip: Chip, usual: Chip) -> Iterator[Diagnostic]:
    """Warn if a file's own grid needs Ethernet dispatch, or is larger than the one it runs on."""
    recording = graph.recording
    if not (recording and recording.chip and profile.is_of(recording.chip)):
        return
    grid = recording.setup.get("grid_y", 0), recording.setup.get("grid_x", 0)
    grids = {"grid": format_grid(grid), "usual": format_grid(usual.grid)}
    if grid == chip.grid == usual.ethernet_grid != usual.grid:
        yield warning("tenstorrent.needs_ethernet_dispatch", (), hardware=profile.name, **grids)
    elif grid[0] > chip.grid[0] or grid[1] > chip.grid[1]:
        yield warning("tenstorrent.lacks_grid", (), **grids)


def diagnose_padding(program: KernelProgram) -> Iterator[Diagnostic]:
    """Yield a note if much of what the kernels write is padding."""
    written = Counter[TensorSpec]()
    for sequence, count in program.count_sequences().items():
        for slot in (slot for launch in sequence.launches for slot in launch.writes):
            written[sequence.slots[slot]] += count
    padding_bytes = {each: each.size_bytes - _count_logical_bytes(each) for each in written}
    stored_bytes = sum(each.size_bytes * count for each, count in written.items())
    wasted_bytes = sum(padding_bytes[each] * count for each, count in written.items())
    if wasted_bytes > _NOTABLE_WASTE * stored_bytes:
        worst = max(padding_bytes, key=padding_bytes.__getitem__)
        yield note("tenstorrent.padding", share=wasted_bytes / stored_bytes, shape=worst.shape)


def list_stored_tensors(chip: Chip, program: KernelProgram) -> Iterator[StoredTensor]:
    """Yield each tensor that kernels read or write, in order of first use."""
    found: dict[str, TensorSpec] = {}
    for node, sequence in program.steps:
        for name, stored in zip(node.reads, sequence.slots, strict=False):
            found.setdefault(name, stored)
        if sequence.program == DRAM_SHARDED:
            banks = MemoryConfig(DRAM, WIDTH, (1, chip.dram_banks))
            found[node.reads[1]] = sequence.slots[1].with_memory_config(banks, chip)
        found.update(zip(node.writes, sequence.outputs, strict=True))
    named, checked = program.graph.tensors, judge_layouts(program.graph, chip)
    written = {name for node in program.nodes for name in node.writes}
    for name, stored in found.items():
        tensor = named[name]
        if name in checked and name not in written:
            stored = storage.read_spec(tensor, chip)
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
            recorded_shape=_read_shard_shape(tensor) or None,
            recorded_check=checked.get(name),
        )


def _count_logical_bytes(tensor: TensorSpec) -> int:
    return DTYPES[tensor.dtype].size_bytes(prod(tensor.shape))
