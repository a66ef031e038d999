"""The programs and output layouts that are worth trying for a matmul."""

from collections.abc import Iterator, Sequence
from math import prod

from placesim.lowering.knobs import KernelConfig
from placesim.targets.tenstorrent.kernels import matmul
from placesim.targets.tenstorrent.kernels.matmul import (
    DRAM_SHARDED,
    MCAST_2D,
    MCAST_IN0,
    MCAST_IN1,
    REUSE,
    Matmul,
    Program,
)
from placesim.targets.tenstorrent.knobs import TtnnConfig
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.selection import matmul_configs, matmul_selection
from placesim.targets.tenstorrent.selection.shardings import propose_shards
from placesim.targets.tenstorrent.signatures import OpSignature
from placesim.targets.tenstorrent.storage import (
    INTERLEAVED,
    L1,
    WIDTH,
    MemoryConfig,
    TensorSpec,
    largest_divisor,
)

_LOW_BLOCK = 4
_LOW_TILING = (("out_block_h", _LOW_BLOCK),)
# A core's share of the output, in tiles, from which a low block is tried too.
_LARGE_SHARE = 64


def propose_matmuls(
    chip: Chip,
    signature: OpSignature,
    inputs: Sequence[TensorSpec],
    interleaved: Sequence[MemoryConfig | None],
) -> Iterator[TtnnConfig]:
    """Yield configs for a matmul whose output may be in any of the interleaved memories.

    They leave in0_block_w open, as a good one follows from where the first operand comes to be.
    """
    a, out = inputs[0], signature.outputs[0].in_tiles()
    mm = matmul_selection.describe_matmul(
        chip, signature, a, signature.inputs[1].default, out, KernelConfig()
    )
    may_shard = None not in interleaved and out.tiles == (mm.batch * mm.m, mm.n)
    for whole in _list_splits(chip, mm):
        layouts = list(interleaved)
        if may_shard:
            layouts += _propose_outputs(chip, mm, whole.kind)
        yield from (KernelConfig(layout, whole.kind) for layout in layouts)
        # A low block leaves room for other tensors in L1.
        is_large = whole.per_m > _LOW_BLOCK and whole.per_m * whole.per_n >= _LARGE_SHARE
        if whole.kind != REUSE and is_large:
            yield from (KernelConfig(layout, whole.kind, _LOW_TILING) for layout in layouts)
    if matmul_configs.can_shard_weights(signature, mm) and mm.n >= chip.dram_banks:
        layouts = list(interleaved)
        if may_shard:
            cores = matmul_configs.choose_output_cores(chip, mm)
            layouts.append(MemoryConfig(L1, WIDTH, (1, cores)))
        usual = largest_divisor(mm.k, min(chip.kernels.in0_cores, chip.cores))
        for cores in dict.fromkeys((matmul_configs.choose_in0_cores(chip, mm), usual)):
            yield from (
                KernelConfig(each, DRAM_SHARDED, (("in0_cores", cores),)) for each in layouts
            )


def _list_splits(chip: Chip, mm: Matmul) -> list[Program]:
    """Return the ways to deal the output out, but for those that leave a core far more to do."""
    suits = {
        MCAST_2D: min(mm.m, mm.n) > 1,
        MCAST_IN0: mm.n >= mm.m,
        MCAST_IN1: mm.m > mm.n,
        REUSE: mm.batch > 1,
    }
    plain = mm._replace(
        a=mm.a._replace(sharding=INTERLEAVED), out=mm.out._replace(sharding=INTERLEAVED)
    )
    splits = [
        matmul.share_out(plain, kind, matmul.choose_grid(chip, kind))
        for kind in filter(suits.get, suits)
    ]
    most_cores = max(prod(each.grid) for each in splits)
    return [
        each
        for each in splits
        if 2 * prod(each.grid) >= most_cores or mm.a.sharding == matmul.SHARDING_OF[each.kind]
    ]


def _propose_outputs(chip: Chip, mm: Matmul, kind: str) -> Iterator[MemoryConfig]:
    """Yield the shardings that a program can write directly."""
    configs = list(propose_shards(chip, mm.out.tiles, matmul.SHARDING_OF[kind], mm.a))
    if kind == REUSE:
        parts = largest_divisor(mm.m, max(chip.cores // mm.batch, 1))
        cores = largest_divisor(mm.batch, chip.cores) * parts
        configs.append(MemoryConfig(L1, matmul.SHARDING_OF[kind], (cores, 1)))
    for config in dict.fromkeys(configs):
        if matmul_configs.can_hold_shards(chip, mm, kind, mm.out.with_memory_config(config, chip)):
            yield config
