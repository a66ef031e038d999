"""The configs that are worth trying for a signature."""

from collections.abc import Iterator, Sequence
from itertools import product

from placesim.integers import ceil_div
from placesim.lowering.knobs import KernelConfig
from placesim.targets.tenstorrent import kernel_selection, matmul, matmul_selection
from placesim.targets.tenstorrent.knobs import WINDOW_PROGRAMS, TtnnConfig
from placesim.targets.tenstorrent.matmul import DRAM_SHARDED, MCAST_2D, MCAST_IN0, MCAST_IN1, REUSE
from placesim.targets.tenstorrent.rules import Chip, Grid
from placesim.targets.tenstorrent.signatures import TRACED, OpSignature
from placesim.targets.tenstorrent.sliding_window import Window
from placesim.targets.tenstorrent.storage import (
    BLOCK,
    IN_DRAM,
    L1,
    SYSTEM,
    WIDTH,
    MemoryConfig,
    TensorSpec,
    largest_divisor,
    line_grid,
    used_grid,
)

_DEPTHS = (2, 8, 32)
_LOW_BLOCK = 4
_HEIGHTS = (1, 4, 16)


def list_candidates(
    chip: Chip, signature: OpSignature, inputs: Sequence[TensorSpec], is_movable: bool
) -> list[TtnnConfig]:
    """Return configs without a fidelity. Only a movable output may leave its default memory."""
    if (
        signature.host_counters
        or len(signature.outputs) != 1
        or not inputs
        or signature.kind == "update"
    ):
        return []
    if signature.mode == TRACED and signature.setting("kernel_name") != "matmul":
        return []
    out = signature.outputs[0]
    interleaved: list[MemoryConfig | None] = [IN_DRAM, MemoryConfig(L1)] if is_movable else [None]
    if kernel_selection.is_matmul(signature):
        configs = _propose_matmuls(chip, signature, inputs, interleaved)
    elif signature.window:
        configs = _propose_windows(chip, signature, signature.window, inputs[0], interleaved)
    elif not is_movable:
        return []
    elif kernel_selection.only_renames(signature):
        return [
            KernelConfig(each)
            for each in (inputs[0].memory_config, IN_DRAM)
            if each.memory != SYSTEM
        ]
    else:
        layouts = list(interleaved)
        if signature.kind in kernel_selection.SHARDING_KINDS:
            layouts += [
                each.memory_config for each in inputs if each.is_local and each.tiles == out.tiles
            ]
        configs = map(KernelConfig, layouts)
    return list(dict.fromkeys(configs))


def _propose_shards(
    chip: Chip, tiles: Grid, sharding: str, given: TensorSpec
) -> Iterator[MemoryConfig]:
    """Yield shards on the most cores, on the most that all fill up, and on the input's."""
    most = line_grid(sharding, chip.cores) or chip.grid
    down, across = map(largest_divisor, tiles, most)
    grids = [used_grid(tiles, most), (down, across)]
    if given.sharding == sharding and given.tiles[0] == tiles[0]:
        grids.append(used_grid(tiles, (given.grid[0], most[1])))
    most_cores = grids[0][0] * grids[0][1]
    for grid in dict.fromkeys(grids):
        if 2 * grid[0] * grid[1] >= most_cores:
            yield MemoryConfig(L1, sharding, grid)


def _list_divisors(number: int, limits: Sequence[int]) -> list[int]:
    return list({largest_divisor(number, limit) for limit in limits})


def _propose_matmuls(
    chip: Chip,
    signature: OpSignature,
    inputs: Sequence[TensorSpec],
    interleaved: Sequence[MemoryConfig | None],
) -> Iterator[TtnnConfig]:
    a, out = inputs[0], signature.outputs[0]
    mm = matmul_selection.describe_matmul(
        chip, signature, a, signature.inputs[1].default, out, KernelConfig()
    )
    suits = {
        MCAST_2D: min(mm.m, mm.n) > 1,
        MCAST_IN0: mm.n >= mm.m,
        MCAST_IN1: mm.m >= mm.n,
        REUSE: mm.batch > 1,
    }
    may_shard = None not in interleaved and out.tiles == (mm.batch * mm.m, mm.n)
    for kind in filter(suits.get, suits):
        sharding, layouts = matmul.SHARDING_OF[kind], list(interleaved)
        if may_shard and (mm.batch == 1 or kind == REUSE):
            layouts += _propose_shards(chip, out.tiles, sharding, a)
        depth = a.shard[1] if a.sharding == sharding and a.tiled else mm.k
        for layout, block in product(layouts, _list_divisors(depth, _DEPTHS)):
            yield KernelConfig(layout, kind, (("in0_block_w", block),))
        # A low block leaves room for other tensors in L1.
        if kind != REUSE and ceil_div(mm.m, matmul.choose_grid(chip, kind)[0]) > _LOW_BLOCK:
            tiling = ("in0_block_w", largest_divisor(depth, 2)), ("out_block_h", _LOW_BLOCK)
            yield from (KernelConfig(layout, kind, tiling) for layout in layouts)
    if mm.batch * mm.m == 1 and signature.inputs[1].is_fixed and mm.n >= chip.dram_banks:
        for cores in {
            matmul_selection.choose_in0_cores(chip, mm),
            *_list_divisors(mm.k, (32, chip.cores)),
        }:
            own = MemoryConfig(L1, WIDTH, used_grid(out.tiles, (1, cores)))
            layouts = [interleaved[0], own] if may_shard else [interleaved[0]]
            for layout, block in product(layouts, _list_divisors(mm.k // cores, _DEPTHS)):
                yield KernelConfig(
                    layout, DRAM_SHARDED, (("in0_block_w", block), ("in0_cores", cores))
                )


def _propose_windows(
    chip: Chip,
    signature: OpSignature,
    window: Window,
    x: TensorSpec,
    interleaved: Sequence[MemoryConfig | None],
) -> Iterator[TtnnConfig]:
    tiles = TensorSpec(window.output_shape, x.dtype).tiles
    for program, sharding in WINDOW_PROGRAMS.items():
        if (sharding == WIDTH and tiles[0] > tiles[1]) or (sharding == BLOCK and min(tiles) < 2):
            continue
        sharded = list(_propose_shards(chip, tiles, sharding, x))
        for layout in (interleaved[0], *(() if None in interleaved else sharded)):
            rows = ceil_div(tiles[0], ((layout and layout.grid) or sharded[0].grid or (1, 1))[0])
            if signature.kind != "conv":
                yield KernelConfig(layout, program)
                continue
            # A slice has other rows than the whole, so its block is only bounded here.
            heights = _list_divisors(rows, _HEIGHTS) if layout in sharded else _HEIGHTS
            for height, doubled in product(heights, (1, 0)):
                yield KernelConfig(
                    layout, program, (("act_block_h", height), ("double_buffer", doubled))
                )
