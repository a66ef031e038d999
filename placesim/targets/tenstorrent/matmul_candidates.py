"""The programs, blocks and output layouts that are worth trying for a matmul."""

from collections.abc import Iterator, Sequence
from itertools import product

from placesim.integers import ceil_div
from placesim.lowering.knobs import KernelConfig
from placesim.targets.tenstorrent import matmul, matmul_selection
from placesim.targets.tenstorrent.knobs import TtnnConfig
from placesim.targets.tenstorrent.matmul import DRAM_SHARDED, MCAST_2D, MCAST_IN0, MCAST_IN1, REUSE
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.shardings import list_divisors, propose_shards
from placesim.targets.tenstorrent.signatures import OpSignature
from placesim.targets.tenstorrent.storage import (
    L1,
    WIDTH,
    MemoryConfig,
    TensorSpec,
    largest_divisor,
    used_grid,
)

_DEPTHS = (2, 8, 32)
_LOW_BLOCK = 4


def propose_matmuls(
    chip: Chip,
    signature: OpSignature,
    inputs: Sequence[TensorSpec],
    interleaved: Sequence[MemoryConfig | None],
) -> Iterator[TtnnConfig]:
    """Yield configs for a matmul whose output may be in any of the interleaved memories."""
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
            layouts += propose_shards(chip, out.tiles, sharding, a)
        depth = a.shard[1] if a.sharding == sharding and a.tiled else mm.k
        for layout, block in product(layouts, list_divisors(depth, _DEPTHS)):
            yield KernelConfig(layout, kind, (("in0_block_w", block),))
        # A low block leaves room for other tensors in L1.
        if kind != REUSE and ceil_div(mm.m, matmul.choose_grid(chip, kind)[0]) > _LOW_BLOCK:
            tiling = ("in0_block_w", largest_divisor(depth, 2)), ("out_block_h", _LOW_BLOCK)
            yield from (KernelConfig(layout, kind, tiling) for layout in layouts)
    if mm.batch * mm.m == 1 and signature.inputs[1].is_fixed and mm.n >= chip.dram_banks:
        for cores in {
            matmul_selection.choose_in0_cores(chip, mm),
            *list_divisors(mm.k, (32, chip.cores)),
        }:
            own = MemoryConfig(L1, WIDTH, used_grid(out.tiles, (1, cores)))
            layouts = [interleaved[0], own] if may_shard else [interleaved[0]]
            for layout, block in product(layouts, list_divisors(mm.k // cores, _DEPTHS)):
                yield KernelConfig(
                    layout, DRAM_SHARDED, (("in0_block_w", block), ("in0_cores", cores))
                )
