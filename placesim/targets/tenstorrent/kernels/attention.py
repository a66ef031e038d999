"""Flash attention and its decode kernel: their split over cores, buffers and counters.

The rules follow tt-metal's sdpa_program_factory.cpp and sdpa_decode_program_factory.cpp.
"""

from math import inf, prod
from typing import NamedTuple

from placesim.integers import ceil_div
from placesim.ir import AttentionDims
from placesim.targets.tenstorrent.counters import (
    IDLE,
    NocTraffic,
    TensixCounters,
    count_traffic,
    fetch,
    store,
)
from placesim.targets.tenstorrent.kernels.layer_configs import SDPAProgramConfig
from placesim.targets.tenstorrent.rules import Chip, count_fidelity_passes
from placesim.targets.tenstorrent.storage import TILE, TensorSpec, divisors, tile_bytes

_BF16_TILE = tile_bytes("bf16")
# get_barrier_read_threshold in dataflow_common.hpp: all readers together have this much in flight.
_READS_IN_FLIGHT, _READ_BYTES = 512, 1152
# A step sets the engine up for each of its two matmuls, the maximum and the exponential.
_STEP_BLOCKS = 4
_MOST_DECODE_CHUNK, _MOST_CORES_A_HEAD = 512, 64


class Attention(NamedTuple):
    """An attention with its operands."""

    dims: AttentionDims
    query: TensorSpec
    key: TensorSpec
    value: TensorSpec
    mask: TensorSpec | None
    out: TensorSpec
    caches: int
    """The matrices of keys: one for each sequence and each KV head."""
    kv_heads: int
    fidelity: str
    is_causal: bool = False
    window: int = 0
    is_paged: bool = False
    in_fp32: bool = False

    @property
    def is_decode(self) -> bool:
        """Whether each head has one query."""
        return self.dims.queries == 1

    @property
    def depths(self) -> tuple[int, int]:
        """The tiles across a key and across a value."""
        return ceil_div(self.dims.key_size, TILE), ceil_div(self.dims.value_size, TILE)

    @property
    def seen_fraction(self) -> float:
        """The fraction of the scores that causality and a sliding window leave to compute.

        A causal window has the last keys up to a query, and any other is centred on it.
        """
        width = min((self.window or inf) / max(self.dims.keys, 1), 2)
        if self.is_decode:
            return min(width, 1)
        if self.is_causal and self.is_paged:  # A chunk's queries are the last of the positions.
            return min(width, 1 - min(self.dims.queries / max(self.dims.keys, 1), 1) / 2)
        if self.is_causal:
            return min(width, 1) - min(width, 1) ** 2 / 2
        return width - width**2 / 4


class _Work(NamedTuple):
    """The share of the busiest core. A step is one chunk of queries against one of keys."""

    cores: int
    rows: int
    columns: int
    """The tiles down and across the scores of a step."""
    chunks: int
    steps: float
    all_steps: float
    cache_steps: float
    """The steps of all cores, and those of them that fetch their keys and values themselves."""
    peers: int = 1
    """The cores that share the keys of one head."""


def choose_default(chip: Chip, op: Attention) -> SDPAProgramConfig:
    """Return what TT-NN takes when it is given no config (sdpa.cpp, sdpa_decode.cpp)."""
    grid = chip.grid[1], chip.grid[0]
    if not op.is_decode or op.is_paged:
        return SDPAProgramConfig(grid, TILE, TILE, 1)
    return SDPAProgramConfig(grid, TILE, find_decode_chunk(op), _MOST_CORES_A_HEAD)


def find_decode_chunk(op: Attention, most: int = _MOST_DECODE_CHUNK) -> int:
    """Return the largest power of two, of at most `most` positions, that divides the cache."""
    tiles = max(ceil_div(op.dims.keys, TILE), 1)
    return min((tiles & -tiles) * TILE, most)


def _split_queries(op: Attention, config: SDPAProgramConfig, cores: int) -> _Work:
    """Deal out the chunks of queries. A causal one goes with its mirror, to even out the work."""
    dims, (q_size, k_size) = op.dims, config[1:3]
    down, across = max(ceil_div(dims.queries, q_size), 1), ceil_div(dims.keys, k_size)
    pair = 2 if op.is_causal and down % 2 == 0 else 1
    units = max(dims.batch * down // pair, 1)
    chunks = ceil_div(units, cores) * pair
    # A chunk that an edge of the mask crosses is computed whole.
    edges = 1 if op.window else 0.5 if op.is_causal else 0
    mean = min(across * op.seen_fraction + edges * max(q_size / k_size, 1), across)
    steps = across if chunks == 1 and not op.window else chunks * mean
    # Without such edges, the cores that share a head pass its keys and values along a chain.
    fetching = down if edges or op.is_paged else min(down, chunks)
    sizes = ceil_div(q_size, TILE), ceil_div(k_size, TILE)
    totals = dims.batch * down * mean, dims.batch * fetching * mean
    return _Work(min(cores, units), *sizes, chunks, steps, *totals)


def _split_keys(op: Attention, config: SDPAProgramConfig, cores: int) -> _Work:
    """Deal out the users, then their KV heads, and then the chunks of a head's keys."""
    users = max(op.caches // op.kv_heads, 1)
    each = max(cores // users, 1)
    peers = max(min(each // op.kv_heads, config.max_cores_per_head_batch, _MOST_CORES_A_HEAD), 1)
    heads = min(n for n in divisors(op.kv_heads) if n * each >= op.kv_heads)
    across = max(ceil_div(round(op.dims.keys * op.seen_fraction), config.k_chunk_size), 1)
    chunks, rows = heads * ceil_div(users, cores), ceil_div(op.dims.batch // users, TILE)
    used = min(users * op.kv_heads // heads * min(peers, across), cores)
    steps, all_steps = chunks * ceil_div(across, peers), op.caches * across
    columns = ceil_div(config.k_chunk_size, TILE)
    return _Work(used, max(rows, 1), columns, chunks, steps, all_steps, all_steps, peers)


def count_attention(
    chip: Chip, op: Attention, config: SDPAProgramConfig
) -> tuple[TensixCounters, int]:
    """Return the kernel's counters, and the size of its circular buffers."""
    cores = max(prod(config.compute_with_storage_grid_size), 1)
    work = (_split_keys if op.is_decode else _split_queries)(op, config, cores)
    (key_depth, value_depth), block = op.depths, work.rows * work.columns
    scores, results = work.steps * block, work.rows * value_depth
    # Padding beyond the last key is filled in, and not read.
    columns = min(work.columns, ceil_div(op.dims.keys, TILE))
    streams = [
        (op.key.in_tiles(), columns * key_depth, work.cache_steps),
        (op.value.in_tiles(), columns * value_depth, work.cache_steps),
    ]
    if op.mask:  # Each tile of scores needs its tile of the mask, even if all heads share that.
        streams.append((op.mask.in_tiles(), work.rows * columns, work.all_steps))
    reads = [(op.query, op.query.pages), *((each, tiles * n) for each, tiles, n in streams)]
    queries = 1 if op.is_decode else work.chunks
    reader = fetch(op.query, queries * work.rows * key_depth, queries)
    for tensor, tiles, _ in streams:
        at_once = max(_READS_IN_FLIGHT // cores * _READ_BYTES // tensor.page_bytes, 1)
        trips = work.steps * ceil_div(tiles, at_once)
        reader = reader.plus(fetch(tensor, work.steps * tiles, trips))
    # The cores of a head join their results pairwise, in rounds.
    rounds = (min(work.peers, ceil_div(round(work.all_steps), op.caches)) - 1).bit_length()
    writer = IDLE if op.out.is_local else store(op.out, work.chunks * results, work.chunks)
    writer = writer.plus(NocTraffic(handshakes=rounds, noc_bytes=rounds * results * _BF16_TILE))
    updates = work.steps + rounds + work.chunks
    cache_tiles = op.caches * ceil_div(op.dims.keys, TILE) * (op.seen_fraction**op.is_decode)
    cache_bytes = cache_tiles * (
        key_depth * tile_bytes(op.key.dtype) + value_depth * tile_bytes(op.value.dtype)
    )
    mask_bytes = min(op.mask.size_bytes, reads[-1][1] * op.mask.page_bytes) if op.mask else 0
    products = scores * (key_depth + value_depth)
    counters = TensixCounters(
        round(2 * op.dims.macs * op.seen_fraction),
        op.dims.scores,
        0,
        round(op.query.size_bytes + cache_bytes + mask_bytes + op.out.size_bytes),
        cost_class="attention",  # The decode kernel has the same steps, and no timing of its own.
        dtype=op.query.dtype,
        cores=work.cores,
        tile_matmuls=products,
        fidelity_passes=count_fidelity_passes(op.fidelity),
        unpacked_bytes=products * tile_bytes(op.key.dtype),
        tile_passes=chip.kernels.softmax_passes * scores + updates * results,
        vector_passes=scores + updates * work.rows,
        blocks=_STEP_BLOCKS * updates,
        reader=reader,
        writer=writer,
        edge_bytes=columns * key_depth * tile_bytes(op.key.dtype),
        **count_traffic(reads, [(op.out, op.out.pages)]),
    )
    return counters, _count_buffer_bytes(op, work)


def _count_buffer_bytes(op: Attention, work: _Work) -> int:
    (key_depth, value_depth), rows, block = op.depths, work.rows, work.rows * work.columns
    query, key, value, out = (tile_bytes(t.dtype) for t in (op.query, op.key, op.value, op.out))
    cache_bytes = 2 * work.columns * (key_depth * key + value_depth * value)
    mask, results = tile_bytes(op.mask.dtype) if op.mask else _BF16_TILE, rows * value_depth
    if op.is_decode:
        # Four running results, 11 columns of statistics, three scalars, and what the peers send.
        tiles = block + 4 * results + 11 * rows + 3 + (results + 2 * rows) * (work.peers - 1)
        own_bytes = 2 * rows * key_depth * query + (0 if op.out.is_local else results * out)
        return cache_bytes + own_bytes + block * mask * (2 if op.window else 1) + tiles * _BF16_TILE
    # Two running results, five columns of statistics and three scalars.
    tiles = block + 2 * results + 5 * rows + 3
    if not op.mask:  # A few tiles stand for the whole of a causal mask or a window.
        tiles += 5 if op.window else 2 if op.is_causal else 0
    query_bytes = min(work.chunks, 2) * rows * key_depth * query
    out_bytes = (rows if op.in_fp32 else 2 * min(rows, 2)) * value_depth * out
    mask_bytes = 2 * block * mask if op.mask else 0
    return cache_bytes + query_bytes + out_bytes + mask_bytes + tiles * _BF16_TILE
