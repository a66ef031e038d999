"""The program configs of attention, norms and softmax, with TT-NN's names. Grids are x by y."""

from typing import NamedTuple

from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.storage import divisors

CoreCoord = tuple[int, int]


class SDPAProgramConfig(NamedTuple):
    """How flash attention cuts its queries and keys, in positions."""

    compute_with_storage_grid_size: CoreCoord
    q_chunk_size: int
    k_chunk_size: int
    max_cores_per_head_batch: int = 16


class LayerNormShardedMultiCoreProgramConfig(NamedTuple):
    """A layer norm or an RMS norm on shards. A block is a core's shard, in tiles."""

    compute_with_storage_grid_size: CoreCoord
    subblock_w: int
    block_h: int
    block_w: int
    inplace: bool = False


class SoftmaxShardedMultiCoreProgramConfig(NamedTuple):
    """A softmax on shards of whole rows. A block is a core's shard, in tiles."""

    compute_with_storage_grid_size: CoreCoord
    subblock_w: int
    block_h: int
    block_w: int


class MatmulMultiCoreReuseProgramConfig(NamedTuple):
    """A batched matmul in which each core has whole heads."""

    compute_with_storage_grid_size: CoreCoord
    in0_block_w: int
    out_subblock_h: int
    out_subblock_w: int
    per_core_M: int  # noqa: N815
    per_core_N: int  # noqa: N815


class ShardedAttention(NamedTuple):
    """An attention as three calls, whose scores stay in the L1 of the core that has their head."""

    scores: MatmulMultiCoreReuseProgramConfig
    softmax: SoftmaxShardedMultiCoreProgramConfig
    context: MatmulMultiCoreReuseProgramConfig


def find_rectangle(chip: Chip, cores: int) -> CoreCoord | None:
    """Return the widest rectangle of exactly so many cores, or None if the chip has none."""
    rows, columns = chip.grid
    fitting = (x for x in divisors(cores) if x <= columns and cores // x <= rows)
    return next(((x, cores // x) for x in fitting), None)
