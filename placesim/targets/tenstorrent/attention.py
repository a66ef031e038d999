"""The counters of flash attention and of its decode kernel."""

from collections.abc import Sequence
from math import inf, prod

from placesim.integers import ceil_div
from placesim.ir import AttentionDims
from placesim.targets.tenstorrent.counters import (
    IDLE,
    TensixCounters,
    count_traffic,
    fetch,
    store,
)
from placesim.targets.tenstorrent.rules import Chip, count_fidelity_passes
from placesim.targets.tenstorrent.signatures import OpSignature
from placesim.targets.tenstorrent.storage import TILE, TensorSpec, tile_bytes


def _count_caches(signature: OpSignature, dims: AttentionDims, keys: TensorSpec) -> int:
    """Return how many matrices of keys there are: one for each sequence and each KV head."""
    if (heads := signature.number("heads")) and (kv_heads := signature.number("kv_heads")):
        count = dims.batch * kv_heads // heads
    else:
        count = prod(keys.shape) // max(dims.keys * dims.key_size, 1)
    return max(min(count, dims.batch), 1)


def _find_seen_fraction(signature: OpSignature, dims: AttentionDims) -> float:
    """Return the fraction of the scores that causality and a sliding window leave to compute.

    A causal window has the last keys up to a query, and any other is centred on it.
    """
    width = min((signature.number("window") or inf) / max(dims.keys, 1), 2)
    if dims.queries == 1:
        return min(width, 1)
    if signature.number("is_causal"):
        return min(width, 1) - min(width, 1) ** 2 / 2
    return width - width**2 / 4


def count_attention(
    chip: Chip,
    signature: OpSignature,
    dims: AttentionDims,
    inputs: Sequence[TensorSpec],
    out: TensorSpec,
    cores: int,
    fidelity: str,
) -> TensixCounters:
    """Return flash attention's counters: each chunk of queries streams keys, values and mask."""
    query, *cache = inputs[:3]
    shared = _count_caches(signature, dims, cache[0])
    # In a decode step, the heads that share a cache make the rows of one tile.
    heads, rows = (shared, 1) if dims.queries == 1 else (dims.batch, ceil_div(dims.queries, TILE))
    seen = _find_seen_fraction(signature, dims)
    keys = ceil_div(dims.keys, TILE) * (seen if rows > 1 or signature.number("window") else 1)
    depth = ceil_div(dims.key_size, TILE) + ceil_div(dims.value_size, TILE)
    chunk_tiles = chip.kernels.attention_chunk_tiles
    chunks = max(heads * ceil_div(rows, chunk_tiles), 1)
    cores = cores if dims.queries == 1 else min(cores, chunks)
    part = 1 / cores if dims.queries == 1 else ceil_div(chunks, cores) / chunks
    scores, fetched = heads * rows * keys * part, chunks * keys * depth
    blocks = chunks * keys / chunk_tiles * part
    reads = [(query, query.pages), (cache[0].in_tiles(), fetched)]
    reader = fetch(cache[0].in_tiles(), fetched * part, 2 * blocks)
    cache_tiles = shared * min(keys * rows, ceil_div(dims.keys, TILE)) * depth
    read_bytes = query.size_bytes + round(cache_tiles * tile_bytes(cache[0].dtype))
    if 0 < (at := signature.number("mask_at")) < len(inputs):
        # Each tile of scores needs its tile of the mask, even if all heads share that.
        reads.append((mask := inputs[at].in_tiles(), heads * rows * keys))
        reader = reader.plus(fetch(mask, scores, blocks))
        read_bytes += min(mask.size_bytes, round(heads * rows * keys * mask.page_bytes))
    return TensixCounters(
        round(2 * dims.macs * seen),
        dims.scores,
        0,
        read_bytes + out.size_bytes,
        cost_class="attention",
        dtype=query.dtype,
        cores=cores,
        tile_matmuls=scores * depth,
        fidelity_passes=count_fidelity_passes(fidelity),
        unpacked_bytes=scores * depth * tile_bytes(cache[0].dtype),
        tile_passes=chip.kernels.softmax_passes * scores,
        vector_passes=scores,
        blocks=blocks,
        reader=reader,
        writer=IDLE if out.is_local else store(out, out.pages * part, chunks * part),
        **count_traffic(reads, [(out, out.pages)]),
    )
