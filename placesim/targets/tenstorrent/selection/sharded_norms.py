"""Norms and softmax on shards in L1: where TT-NN has them, and their buffers and counters.

The rules follow the sharded program factories under tt-metal's operations/normalization.
"""

from collections.abc import Iterator, Sequence
from math import prod

from placesim.integers import ceil_div
from placesim.lowering.knobs import KernelConfig
from placesim.targets.tenstorrent.counters import (
    IDLE,
    NocTraffic,
    TensixCounters,
    count_traffic,
    fetch,
)
from placesim.targets.tenstorrent.kernels import single_kernels
from placesim.targets.tenstorrent.kernels.layer_configs import (
    CoreCoord,
    LayerNormShardedMultiCoreProgramConfig,
    SoftmaxShardedMultiCoreProgramConfig,
    find_rectangle,
)
from placesim.targets.tenstorrent.knobs import TtnnConfig
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.selection.sequence import TtnnSequence
from placesim.targets.tenstorrent.signatures import FREE, TRACED, OpSignature
from placesim.targets.tenstorrent.storage import (
    BLOCK,
    HEIGHT,
    L1,
    TILE,
    WIDTH,
    MemoryConfig,
    TensorSpec,
    divisors,
    largest_divisor,
    tile_bytes,
    used_grid,
)
from placesim.targets.tenstorrent.written_calls import is_written_call

OPERATORS = ("layer_norm", "rms_norm", "group_norm", "softmax")
_BF16_TILE = tile_bytes("bf16")
_DTYPES = ("fp32", "bf16", "bfp8_b")
# The engine's registers hold four tiles in fp32, in which a layer norm adds up by default.
_SUBBLOCK_TILES = 4
# For each statistic, the cores of a row sync to add up their parts, and again to share the sum.
_BARRIERS = 2


def _find_cores(chip: Chip, spec: TensorSpec) -> CoreCoord | None:
    """Return the rectangle that a tensor's shards fill, or None if they fill none."""
    rows, columns = spec.grid
    if spec.sharding != BLOCK:
        return find_rectangle(chip, rows * columns)
    return (columns, rows) if rows <= chip.grid[0] and columns <= chip.grid[1] else None


def needs_other_cores(chip: Chip, layout: MemoryConfig) -> bool:
    """Return whether a line of shards, which fills the chip's rows in turn, fills no rectangle."""
    cores, width = prod(layout.grid or ()), chip.grid[1]
    return layout.sharding != BLOCK and cores > width and cores % width > 0


def _is_along_rows(signature: OpSignature, rank: int) -> bool:
    axes = signature.setting("axes") or signature.setting("axis")
    return axes in (None, -1, rank - 1, (-1,), (rank - 1,))


def _can_run_on(chip: Chip, signature: OpSignature, spec: TensorSpec) -> bool:
    """Return whether TT-NN has a kernel for an op whose input and output are sharded so."""
    if not (spec.is_local and spec.tiled and spec.dtype in _DTYPES and 0 not in spec.shape):
        return False
    (down, across), (rows, columns) = spec.tiles, spec.grid
    if prod(spec.shape[-1:]) % TILE or used_grid(spec.tiles, spec.grid) != spec.grid:
        return False
    if not _find_cores(chip, spec):
        return False
    is_even = not (down % rows or across % columns)
    if signature.operator == "group_norm":
        batch, groups = signature.number("batch_size"), signature.count_norm_groups(chip)
        is_whole = batch and not (groups % columns or (rows % batch and batch % rows))
        is_flat = spec.shape[:-1] == (1, 1, down * TILE) and down % max(batch, 1) == 0
        return bool(is_even and is_whole and is_flat) and spec.sharding != WIDTH
    if not _is_along_rows(signature, len(spec.shape)):
        return False
    if signature.operator == "softmax":
        return is_even and spec.sharding == HEIGHT and len(signature.inputs) == 1
    return spec.sharding != HEIGHT


def add_norm(
    sequence: TtnnSequence,
    signature: OpSignature,
    slots: list[int],
    outputs: list[TensorSpec],
    config: TtnnConfig,
) -> list[int] | None:
    """Add the sharded kernel and return its result's slot, or return None if it is not the one."""
    chip, out, is_group = sequence.chip, outputs[0], signature.operator == "group_norm"
    if len(outputs) > 1 or not out.is_local:
        return None
    is_moved = False
    if signature.mode == FREE or (config.layout and signature.mode != TRACED):
        out = out.in_tiles()._replace(dtype="bf16" if is_group else sequence.slots[slots[0]].dtype)
        if not _can_run_on(chip, signature, out) or sequence.slots[slots[0]].tiles != out.tiles:
            return None
        # A model that is written in TT-NN has all its shards on rectangles.
        is_moved = needs_other_cores(chip, out.memory_config) and not is_written_call(signature)
        slots = [
            _bring_onto_cores(sequence, slot, out, is_moved)
            if at == 0 or signature.inputs[at].role == "residual"
            else sequence.interleave(sequence.tilize(slot))
            for at, slot in enumerate(slots)
        ]
    inputs = [sequence.slots[slot] for slot in slots]
    if not inputs[0].is_local:
        return None
    sequence.is_inserting = False
    name = str(signature.setting("kernel_name") or signature.operator)
    x, grid = inputs[0].in_tiles(), _find_cores(chip, inputs[0]) or (prod(inputs[0].grid), 1)
    if is_group:
        counters = single_kernels.count_kernel(chip, signature, inputs, [out])
        buffer_bytes = _count_group_buffer_bytes(chip, signature, inputs, out)
    elif signature.operator == "softmax":
        counters, buffer_bytes = _count_softmax(chip, x, inputs[1:2], is_stable=True)
        sequence.program_config = SoftmaxShardedMultiCoreProgramConfig(grid, *_choose_blocks(x))
    else:
        counters, buffer_bytes = _count_norm(chip, signature, x, inputs[1:], grid)
        sequence.program_config = LayerNormShardedMultiCoreProgramConfig(grid, *_choose_blocks(x))
    result = sequence.add(name, counters, tuple(slots), out, buffer_bytes=buffer_bytes)
    return [sequence.stream("reshard", result, out) if is_moved else result]


def _bring_onto_cores(sequence: TtnnSequence, slot: int, spec: TensorSpec, is_moved: bool) -> int:
    """Convert an operand to a norm's shards. With `is_moved`, those are on other cores than a line.

    An operand that is sharded otherwise goes straight there, so it is moved only once.
    """
    is_in_line = sequence.slots[slot].memory_config == spec.memory_config
    slot = sequence.convert(slot, spec)
    return sequence.stream("reshard", slot, spec) if is_moved and is_in_line else slot


def add_softmax_in_place(
    sequence: TtnnSequence, slot: int, masks: Sequence[int], grid: CoreCoord, is_stable: bool
) -> SoftmaxShardedMultiCoreProgramConfig:
    """Add a softmax that overwrites scores which nothing else reads, and return its config."""
    x, specs = sequence.slots[slot], [sequence.slots[each] for each in masks]
    counters, buffer_bytes = _count_softmax(sequence.chip, x, specs, is_stable)
    sequence.add("softmax", counters, (slot, *masks), buffer_bytes=buffer_bytes)
    return SoftmaxShardedMultiCoreProgramConfig(grid, *_choose_blocks(x))


def _choose_blocks(x: TensorSpec) -> tuple[int, int, int]:
    """Return `subblock_w`, `block_h` and `block_w`."""
    height, width = x.shard
    return largest_divisor(max(width, 1), _SUBBLOCK_TILES), height, width


def _count_norm(
    chip: Chip, signature: OpSignature, x: TensorSpec, others: Sequence[TensorSpec], grid: CoreCoord
) -> tuple[TensixCounters, int]:
    """Return the counters and the buffers of a norm, whose rows are cut across a line of cores."""
    (height, width), peers = x.shard, x.grid[1]
    is_rms = signature.operator == "rms_norm" or signature.setting("norm_type") == "rmsnorm"
    statistics, vectors = 1 if is_rms else 2, [each for each in others if not each.is_local]
    # One line of cores that spans several rows adds up along those, and then across them.
    stages = 2 if x.grid[0] == 1 and min(grid) > 1 else 1
    parts = sum(grid) - 1 if stages == 2 else peers
    own_rows = ceil_div(height, peers)
    gathered = statistics * own_rows * parts
    # A mean takes a sum and a subtraction, a variance a square, a sum and a multiplication.
    passes = 3 + 2 * (statistics - 1) + len(others)
    reader = NocTraffic(
        l1_trips=statistics * own_rows * stages,
        requests=gathered,
        noc_bytes=(gathered + statistics * height) * _BF16_TILE,
        handshakes=statistics * (stages + _BARRIERS),
    )
    writer = IDLE
    for each in vectors:
        # Weights in rows are waited for tile by tile.
        writer = writer.plus(fetch(each, width, 1 if each.tiled else width))
    counters = TensixCounters(
        0,
        prod(x.shape),
        0,
        2 * x.size_bytes + sum(each.size_bytes for each in others),
        # Its passes are those of binary ops on shards. An interleaved norm waits for its reader.
        cost_class="elementwise-norm",
        dtype=x.dtype,
        cores=prod(x.grid),
        tile_passes=height * width * passes + gathered,
        vector_passes=own_rows * chip.kernels.smooth_passes,
        blocks=passes + statistics * stages,
        reader=reader,
        writer=writer,
        overlaps=False,
        **count_traffic((each, each.pages * x.grid[0]) for each in vectors),
    )
    recorded = signature.setting("fp32_dest_acc_en")
    in_fp32 = not is_rms if recorded is None else bool(recorded)
    tiles = 2 * height * width + statistics * (2 * height + parts) + height + own_rows + 1
    vector_bytes = width * sum(tile_bytes(each.dtype) for each in vectors)
    scratch_bytes = tiles * tile_bytes("fp32" if in_fp32 else "bf16")
    return counters, scratch_bytes + vector_bytes + 2 * _BF16_TILE


def _count_softmax(
    chip: Chip, x: TensorSpec, masks: Sequence[TensorSpec], is_stable: bool
) -> tuple[TensixCounters, int]:
    """Return the counters and the buffers of a softmax, which takes a row of tiles at a time."""
    (height, width), cores = x.shard, prod(x.grid)
    # A mask takes two passes, as the scores are scaled first. The maximum takes one.
    passes = chip.kernels.softmax_passes + 2 * len(masks) - (0 if is_stable else 1)
    reader, reads, mask_bytes = IDLE, [], 0
    for mask in masks:
        rows = height if prod(mask.shape[-2:-1]) > 1 else 1
        if not mask.is_local:
            reader = fetch(mask.in_tiles(), rows * width, rows)
            reads.append((mask.in_tiles(), rows * width * cores))
            mask_bytes = min(rows, 2) * width * tile_bytes(mask.dtype)
    counters = TensixCounters(
        0,
        prod(x.shape),
        0,
        2 * x.size_bytes + sum(each.size_bytes for each in masks),
        cost_class="softmax",  # The passes are those of the interleaved kernel, which is timed.
        dtype=x.dtype,
        cores=cores,
        tile_passes=height * width * passes,
        vector_passes=height * width,
        blocks=height * passes,
        reader=reader,
        **count_traffic(reads),
    )
    tiles = width + 3 + (width + 1) * (len(masks) + (1 if is_stable else 0))
    return counters, tiles * tile_bytes("fp32" if x.dtype == "fp32" else "bf16") + mask_bytes


def _count_group_buffer_bytes(
    chip: Chip, signature: OpSignature, inputs: Sequence[TensorSpec], out: TensorSpec
) -> int:
    """Return a group norm's buffers: a copy of the shard in tiles, and the tiles of one group."""
    x = inputs[0]
    channels = max(prod(x.shape[-1:]), 1)
    height, own = ceil_div(x.tiles[0], x.grid[0]), ceil_div(channels, x.grid[1])
    size, width = max(channels // signature.count_norm_groups(chip), 1), ceil_div(own, TILE)
    starts = range(0, min(own, size * TILE), size)
    span = max(ceil_div(start % TILE + size, TILE) for start in starts)
    images = ceil_div(signature.number("batch_size") or prod(x.shape[:-3]), x.grid[0])
    # A negative mask, which is a fifth operand, lets it do without a second copy for rows.
    copies = 1 if out.tiled else 0 if len(inputs) > 4 else 2
    tiles = max(copies, 1) * height * width + height // max(images, 1) * span
    return (tiles + (4 if own % TILE else 2) * width + 2 * span + 8) * _BF16_TILE


def propose_shards(
    chip: Chip, signature: OpSignature, inputs: Sequence[TensorSpec]
) -> Iterator[TtnnConfig]:
    """Yield the shardings of the inputs and the widest even ones, where the op can run on them."""
    out, (rows, columns) = signature.outputs[0], chip.grid
    down, across = (max(each, 1) for each in out.tiles)
    layouts = [each.memory_config for each in inputs if each.is_local and each.tiles == out.tiles]
    if signature.operator == "softmax":
        lines = [n for n in divisors(down) if find_rectangle(chip, n)]
        layouts += _list_lines(chip, [MemoryConfig(L1, HEIGHT, (n, 1)) for n in lines], 1)
    elif down > 1:
        heights = largest_divisor(down, rows), used_grid(out.tiles, chip.grid)[0]
        widths = [n for n in divisors(across) if n <= columns]
        if signature.operator == "group_norm":
            widths = [n for n in widths if signature.count_norm_groups(chip) % n == 0]
        layouts += [MemoryConfig(L1, BLOCK, (height, widths[0])) for height in heights]
    else:
        lines = [n for n in divisors(across) if find_rectangle(chip, n)]
        layouts += _list_lines(chip, [MemoryConfig(L1, WIDTH, (1, n)) for n in lines], 3)
    for layout in dict.fromkeys(layouts):
        if _can_run_on(chip, signature, out.with_memory_config(layout, chip)):
            yield KernelConfig(layout)


def _list_lines(chip: Chip, lines: Sequence[MemoryConfig], most: int) -> list[MemoryConfig]:
    """Return the first few lines of shards, and the first that a norm can take where it lies."""
    return [*lines[:most], next(each for each in lines if not needs_other_cores(chip, each))]
