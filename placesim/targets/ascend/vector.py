"""A kernel of the vector cores: tiles that stream through the unified buffer (UB)."""

from collections.abc import Iterator, Mapping
from math import log2, prod
from typing import NamedTuple

from placesim.frontends.cann.layouts import BLOCK_BYTES, Shape
from placesim.integers import ceil_div, round_up
from placesim.ir.dtypes import DTYPES
from placesim.ir.kinds import KINDS
from placesim.targets.ascend.counters import AiCoreCounters, Pipes, load_of, moved_bytes
from placesim.targets.ascend.rules import UB, Chip
from placesim.targets.ascend.signatures import OpSignature

# The block dims of the public traces give each core at least this much of a tensor.
_LEAST_BYTES = 4096
# Assumptions: the fp32 values that a kernel keeps beside each element, the instructions of a
# smooth function, and how many times a row costs more when it does not end on a block.
_SCRATCH = {"activation": 1, "transcendental": 1, "batch_norm": 1, "norm": 2, "softmax": 2}
_SMOOTH = 8
_RAGGED = 3
# A profiler does not give a pool's window, so every pool is taken as 3 x 3.
_WINDOW = 8
_BY_ROWS = ("layer_norm", "log_softmax", "norm_backward", "rms_norm", "softmax", "softmax_backward")
_INDEXED = ("gather", "scatter", "update")


class Tiles(NamedTuple):
    """How a vector kernel is cut."""

    tile: int
    """Elements."""
    buffers: int
    cores: int
    bypass_l2: int = 0
    scalar: int = 0


class Stream(NamedTuple):
    """What goes through UB."""

    elements: int
    operands: int
    """How many tensors come or go with each tile."""
    element_bytes: float
    """Of all of them together."""
    scratch_bytes: int
    step: int
    """The elements that make whole blocks of each."""


def stream_of(signature: OpSignature) -> Stream:
    """Scalars and broadcast operands stay in UB, and take no room to speak of."""
    sizes = [
        (round(t.elements * t.touched), t.form.dtype)
        for t in (*signature.inputs, *signature.outputs)
    ]
    elements = max((count for count, _ in sizes), default=0)
    bits = [DTYPES[dtype].bits for count, dtype in sizes if 4 * count >= elements] or [8]
    scratch = 4 * _SCRATCH.get(signature.kind, 0) * (signature.cost_class != "activation")
    step = ceil_div(8 * BLOCK_BYTES, min(bits))
    return Stream(max(elements, 1), len(bits), sum(bits) / 8, scratch, step)


def tiles_of(chip: Chip, signature: OpSignature, asked: Mapping[str, int]) -> Tiles:
    """What is not asked for is the usual: two buffers, as large as UB and a core's share allow."""
    stream, size = stream_of(signature), DTYPES[signature.dtype].size_bytes
    worthwhile = ceil_div(size(stream.elements), _LEAST_BYTES)
    if signature.operator in _BY_ROWS:
        worthwhile = ceil_div(stream.elements, _row(signature) or 1)
    if (
        signature.cost_class == "fill-clear" and stream.elements == 1
    ):  # A trace gives only its cores.
        worthwhile = signature.count("blocks") or 1
    cores = asked.get("cores", min(signature.count("cores") or worthwhile, chip.rules.vector_cores))
    buffers = asked.get("buffers", 2)
    share = round_up(ceil_div(stream.elements, cores), stream.step)
    tile = asked.get("tile") or max(min(share, largest_tile(chip, stream, buffers)), stream.step)
    flags = (asked.get(key, 0) for key in ("bypass_l2", "scalar"))
    return Tiles(round_up(tile, stream.step), buffers, cores, *flags)


def largest_tile(chip: Chip, stream: Stream, buffers: int) -> int:
    """The most elements that UB holds, in whole blocks."""
    most = int(chip.buffers[UB] / (buffers * stream.element_bytes + stream.scratch_bytes))
    return most - most % stream.step


def needs(signature: OpSignature, tiles: Tiles) -> dict[str, int]:
    """The bytes in UB."""
    stream = stream_of(signature)
    return {UB: round(tiles.tile * (tiles.buffers * stream.element_bytes + stream.scratch_bytes))}


def candidates(signature: OpSignature, usual: Tiles) -> Iterator[dict[str, int]]:
    """Changes worth weighing. Bypassing the cache would cost the next kernel, so it is none."""
    if usual.tile >= 2 * stream_of(signature).step:
        yield {"tile": usual.tile // 2}
    yield {"buffers": 1}
    if usual.cores > 1:
        yield {"cores": usual.cores // 2}


def load(chip: Chip, signature: OpSignature, tiles: Tiles) -> AiCoreCounters:
    """With two buffers the copies hide behind each other and the arithmetic. With one they wait."""
    rates, cycles, stream = chip.rules.bytes_per_cycle, chip.rules.cycles, stream_of(signature)
    rounds = ceil_div(tiles.cores, chip.rules.vector_cores)
    cores, part = min(tiles.cores, chip.rules.vector_cores), rounds / tiles.cores
    count = ceil_div(ceil_div(stream.elements, tiles.cores), tiles.tile) * rounds
    flops, row, width = flops_of(signature), _row(signature), DTYPES[signature.dtype].bits / 8
    # The unit has no bf16 arithmetic, so it widens first.
    compute = flops * part * (4 if signature.dtype == "bf16" else max(width, 2)) / rates.vector
    # Rows that are shorter than a block are turned, and treated together.
    rows = stream.elements / max(row, BLOCK_BYTES / width) * part if row else 0
    reads, writes = (moved_bytes(side) * part for side in (signature.inputs, signature.outputs))
    reads *= 2 if signature.operator in _BY_ROWS and row > tiles.tile else 1
    reads, writes = reads / rates.gm_to_ub, writes / rates.ub_to_gm
    waits = count * stream.operands * cycles.transfer
    launched = signature.count("blocks") if signature.kind == "unknown" else 0
    pipes = Pipes(
        vector_compute=0 if tiles.scalar else compute,
        scalar_compute=stream.elements * part * cycles.scalar * tiles.scalar,
        row_handling=rows * cycles.row,
        ragged_rows=rows * cycles.row * _RAGGED * (row * width % BLOCK_BYTES > 0),
        core_reads=reads + (writes if tiles.buffers == 1 else 0),
        index_lookups=_lookups(signature) * part * cycles.transfer,
        core_writes=writes,
        stalls=compute + waits if tiles.buffers == 1 else 0,
        pipeline_fill=(compute + writes) / count if tiles.buffers > 1 else 0,
        core_starts=(cores - 1) * cycles.core_start,
        block_starts=max(launched - chip.rules.vector_cores, 0) * cycles.core_start,
    )
    return load_of(
        chip, signature, cores, pipes, flops=(0, flops), bypasses_l2=bool(tiles.bypass_l2)
    )


def flops_of(signature: OpSignature) -> int:
    """Instructions, for each element that they touch."""
    stream = stream_of(signature)
    if signature.kind in ("fill", "unknown"):
        return sum(each.elements for each in signature.outputs) or stream.elements
    each = max(KINDS[signature.kind].flops_per_element, 1) + signature.count("fused")
    if signature.kind == "elementwise":
        total = sum(operand.elements for operand in signature.inputs)
        return max(each * stream.elements, total - stream.elements)
    if signature.kind == "pool":
        each += _WINDOW
    if signature.kind in ("sort", "fft"):
        each *= (
            max(round(log2(max((1, *signature.inputs[0].shape)[-1], 1))), 1)
            if signature.inputs
            else 1
        )
    is_smooth = signature.kind == "transcendental" or signature.cost_class.startswith("activation-")
    return (each + _SMOOTH * is_smooth) * stream.elements


def _row(signature: OpSignature) -> int:
    """The run of elements that the kernel has to treat apart from the next, or 0 if it has none."""
    if not signature.inputs or not signature.outputs:
        return 0
    largest = max(signature.inputs, key=lambda each: each.elements)
    given, made = largest.shape, signature.outputs[0].shape
    if signature.operator == "relayout":
        return _plain_run(signature)
    if largest.form.layout and signature.operator not in _BY_ROWS:
        return 0
    if signature.kind == "elementwise":
        is_broadcast = any(1 < each.elements < prod(made) for each in signature.inputs)
        return made[-1] if is_broadcast and signature.operator != "dropout" and made else 0
    if signature.kind == "slice" or signature.cost_class == "copy-joining":
        return min((*made[-1:], *given[-1:]), default=0) if given[-1:] != (1,) else 0
    if signature.kind == "transpose":
        ends = [size for size in (*given[-1:], *made[-1:]) if size > 1]
        return min(ends, default=0)
    if signature.kind == "reduce":
        return _last_run(given, made)
    return given[-1] if signature.operator in _BY_ROWS and given and given[-1] > 1 else 0


def _last_run(given: Shape, made: Shape) -> int:
    """The last axes of a reduction that are all kept or all reduced, and so count as one."""
    sizes, left = ([size for size in shape if size > 1] for shape in (given, made))
    run, was_kept = 1, None
    for size in sizes:
        if is_kept := left[:1] == [size]:
            left = left[1:]
        run, was_kept = size * (run if is_kept == was_kept else 1), is_kept
    return run if run < prod(sizes) else 0


def _plain_run(signature: OpSignature) -> int:
    """On a TransData's plain side: a row of a matrix, or one channel of an image or a filter."""
    plain = next(
        (each for each in (*signature.inputs, *signature.outputs) if not each.form.layout), None
    )
    shape = plain.shape if plain else ()
    run = prod(shape[-1:] if signature.cost_class == "copy-fractal" else shape[2:])
    return run if run > 1 else 0


def _lookups(signature: OpSignature) -> int:
    """Each index of a gather or a scatter is a copy of its own."""
    indices = (
        each.elements for each in signature.inputs[1:] if each.form.dtype in ("int32", "int64")
    )
    return max(indices, default=0) if signature.kind in _INDEXED else 0
