"""The picks that are worth trying for a job. Precision is the user's, so fidelity never changes."""

from collections.abc import Iterator, Sequence
from itertools import product

from placesim.integers import ceil_div
from placesim.targets.tenstorrent import kernel_selection, matmul, matmul_selection
from placesim.targets.tenstorrent.conv import Window
from placesim.targets.tenstorrent.knobs import WINDOW_PROGRAMS, KernelConfig
from placesim.targets.tenstorrent.matmul import DRAM_SHARDED, MCAST_2D, MCAST_IN0, MCAST_IN1, REUSE
from placesim.targets.tenstorrent.rules import Chip, Grid
from placesim.targets.tenstorrent.signatures import TRACED, OpSignature
from placesim.targets.tenstorrent.storage import (
    BLOCK,
    L1,
    SYSTEM,
    WIDTH,
    MemoryConfig,
    TensorSpec,
    largest_divisor,
    line_of,
    used_grid,
)

_DEPTHS = (2, 8, 32)
_LOW_BLOCK = 4
_HEIGHTS = (1, 4, 16)


def of(
    chip: Chip, signature: OpSignature, inputs: Sequence[TensorSpec], is_movable: bool
) -> list[KernelConfig]:
    """`is_movable` says whether the output may be elsewhere than it is by default."""
    if (
        signature.host_work
        or len(signature.outputs) != 1
        or not inputs
        or signature.kind == "update"
    ):
        return []
    if signature.mode == TRACED and signature.setting("kernel_name") != "matmul":
        return []
    out = signature.outputs[0]
    interleaved: list[MemoryConfig | None] = (
        [MemoryConfig(), MemoryConfig(L1)] if is_movable else [None]
    )
    if kernel_selection.is_matmul(signature):
        found = _products(chip, signature, inputs, interleaved)
    elif signature.window:
        found = _windows(chip, signature, signature.window, inputs[0], interleaved)
    elif not is_movable:
        return []
    elif kernel_selection.only_renames(signature):
        return [
            KernelConfig(each)
            for each in (inputs[0].place, MemoryConfig())
            if each.memory != SYSTEM
        ]
    else:
        places = list(interleaved)
        if signature.kind in kernel_selection.SHARDING_KINDS:
            places += [each.place for each in inputs if each.is_local and each.tiles == out.tiles]
        found = map(KernelConfig, places)
    return list(dict.fromkeys(found))


def _sharded(chip: Chip, tiles: Grid, sharding: str, given: TensorSpec) -> Iterator[MemoryConfig]:
    """On the most cores; on the most that leave no shard partly empty; and like the input."""
    most = line_of(sharding, chip.cores) or chip.grid
    down, across = map(largest_divisor, tiles, most)
    grids = [used_grid(tiles, most), (down, across)]
    if given.sharding == sharding and given.tiles[0] == tiles[0]:
        grids.append(used_grid(tiles, (given.grid[0], most[1])))
    most_cores = grids[0][0] * grids[0][1]
    for grid in dict.fromkeys(grids):
        if 2 * grid[0] * grid[1] >= most_cores:
            yield MemoryConfig(L1, sharding, grid)


def _up_to(number: int, limits: Sequence[int]) -> list[int]:
    return list({largest_divisor(number, limit) for limit in limits})


def _products(
    chip: Chip,
    signature: OpSignature,
    inputs: Sequence[TensorSpec],
    interleaved: Sequence[MemoryConfig | None],
) -> Iterator[KernelConfig]:
    a, out = inputs[0], signature.outputs[0]
    mm = matmul_selection.matmul_in_tiles(
        chip, signature, a, signature.inputs[1].home, out, KernelConfig()
    )
    kinds = [MCAST_2D] * (min(mm.m, mm.n) > 1) + [MCAST_IN0] * (mm.n >= mm.m)
    kinds += [MCAST_IN1] * (mm.m >= mm.n) + [REUSE] * (mm.batch > 1)
    may_shard = None not in interleaved and out.tiles == (mm.batch * mm.m, mm.n)
    for kind in kinds:
        sharding, places = matmul.SHARDING_OF[kind], list(interleaved)
        if may_shard and (mm.batch == 1 or kind == REUSE):
            places += _sharded(chip, out.tiles, sharding, a)
        depth = a.shard[1] if a.sharding == sharding and a.tiled else mm.k
        for place, block in product(places, _up_to(depth, _DEPTHS)):
            yield KernelConfig(place, kind, (("in0_block_w", block),))
        # A low block leaves room for other tensors in L1.
        if kind != REUSE and ceil_div(mm.m, matmul.whole_grid(chip, kind)[0]) > _LOW_BLOCK:
            tiling = ("in0_block_w", largest_divisor(depth, 2)), ("out_block_h", _LOW_BLOCK)
            yield from (KernelConfig(place, kind, tiling) for place in places)
    if mm.batch * mm.m == 1 and signature.inputs[1].is_fixed and mm.n >= chip.dram_banks:
        for cores in {matmul_selection.in0_cores(chip, mm), *_up_to(mm.k, (32, chip.cores))}:
            own = MemoryConfig(L1, WIDTH, used_grid(out.tiles, (1, cores)))
            places = [interleaved[0], *[own] * may_shard]
            for place, block in product(places, _up_to(mm.k // cores, _DEPTHS)):
                yield KernelConfig(
                    place, DRAM_SHARDED, (("in0_block_w", block), ("in0_cores", cores))
                )


def _windows(
    chip: Chip,
    signature: OpSignature,
    window: Window,
    x: TensorSpec,
    interleaved: Sequence[MemoryConfig | None],
) -> Iterator[KernelConfig]:
    tiles = TensorSpec(window.output_shape, x.dtype).tiles
    for program, sharding in WINDOW_PROGRAMS.items():
        if (sharding == WIDTH and tiles[0] > tiles[1]) or (sharding == BLOCK and min(tiles) < 2):
            continue
        sharded = list(_sharded(chip, tiles, sharding, x))
        for place in (interleaved[0], *sharded * (None not in interleaved)):
            rows = ceil_div(tiles[0], ((place and place.grid) or sharded[0].grid or (1, 1))[0])
            if signature.kind != "conv":
                yield KernelConfig(place, program)
                continue
            # A slice has other rows than the whole, so its block is only bounded here.
            heights = _up_to(rows, _HEIGHTS) if place in sharded else _HEIGHTS
            for height, doubled in product(heights, (1, 0)):
                yield KernelConfig(
                    place, program, (("act_block_h", height), ("double_buffer", doubled))
                )
