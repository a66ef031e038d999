"""The kernels around an attention: splitting and merging heads, rotating them, and caching them.

In a decode step, each user's heads are the rows of one shard on a core of its own. The rules follow
the ops under tt-metal's operations/experimental/transformer and paged_cache.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

from placesim.integers import ceil_div
from placesim.lowering.knobs import KernelConfig
from placesim.targets.tenstorrent.counters import (
    IDLE,
    NocTraffic,
    TensixCounters,
    count_traffic,
    fetch,
    store,
)
from placesim.targets.tenstorrent.kernels import op_buffers
from placesim.targets.tenstorrent.knobs import TtnnConfig
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.selection.sequence import TtnnSequence, may_convert
from placesim.targets.tenstorrent.signatures import OpSignature
from placesim.targets.tenstorrent.storage import (
    BLOCK,
    BLOCK_FLOATS,
    DRAM,
    HEIGHT,
    L1,
    TILE,
    WIDTH,
    MemoryConfig,
    TensorSpec,
    divisors,
    tile_bytes,
)

OPERATORS = ("split_heads", "merge_heads", "rotary_embedding")
# A rotation negates half of a head, multiplies by the cosines and by the sines, and adds.
_ROTARY_PASSES = 4


def is_decode(signature: OpSignature) -> bool:
    """Return whether an op has the users of a decode step along its second axis."""
    return bool(signature.number("decode")) or "decode" in str(signature.setting("kernel_name"))


def leaves_shards(signature: OpSignature) -> bool:
    """Return whether an op's results are sharded even if no config says so."""
    return signature.operator in OPERATORS and is_decode(signature)


def _shard_by_user(chip: Chip, spec: TensorSpec) -> TensorSpec | None:
    """Return a decode step's heads with a core for each user, or None if the cores are too few."""
    users, dtype = prod(spec.shape[:-2]), "bf16" if spec.dtype in BLOCK_FLOATS else spec.dtype
    is_possible = 0 < users <= chip.cores and len(spec.shape) > 1
    return TensorSpec(spec.shape, dtype, True, L1, HEIGHT, (users, 1)) if is_possible else None


def _list_head_grids(chip: Chip, heads: Sequence[TensorSpec]) -> list[tuple[int, int]]:
    """Return the grids with a row for each sequence and whole heads on each core, largest first."""
    shapes = [each.shape for each in heads]
    if any(len(each) != 4 or each[2] % TILE or each[3] % TILE or 0 in each for each in shapes):
        return []
    (rows, columns), batch = chip.grid, shapes[0][0]
    counts = (n for n in divisors(shapes[0][1]) if all(each[1] % n == 0 for each in shapes))
    return [(batch, n) for n in counts if n <= columns and batch <= rows]


def _add(
    sequence: TtnnSequence,
    signature: OpSignature,
    name: str,
    slots: Sequence[int],
    outputs: Sequence[TensorSpec],
    buffer_bytes: int = 0,
    **counts: Any,
) -> list[int]:
    """Add a kernel that reads its first input once, or for a cache update its new values."""
    specs = [sequence.slots[slot] for slot in slots]
    x = specs[0] if outputs else specs[1]
    counters = TensixCounters(0, prod(x.shape), 0, 2 * x.size_bytes, dtype=x.dtype, **counts)
    sequence.is_inserting, name = False, str(signature.setting("kernel_name") or name)
    sequence.add(name, counters, tuple(slots), *outputs, buffer_bytes=buffer_bytes)
    return list(sequence.launches[-1].writes)


def _count_row_copies(source: TensorSpec, rows: int, cores: int) -> dict[str, Any]:
    """Return the counts of a core that fetches rows of tiles, each in two halves at once."""
    size_bytes = rows * tile_bytes(source.dtype) / TILE / 2
    # The address of an interleaved tile is worked out anew for each row.
    moves = fetch(source, 0, 1)._replace(
        requests=rows, noc_bytes=size_bytes, gathers=rows, rows=0 if source.is_local else rows
    )
    return {"cost_class": "transpose-decode", "cores": cores, "reader": moves, "writer": moves}


def _count_shard_copies(source: TensorSpec) -> dict[str, Any]:
    """Return the counts of a core that puts the tiles of its shard into another order."""
    pages = source.shard_pages
    moves = NocTraffic(requests=pages, noc_bytes=pages * source.page_bytes)
    return {"cost_class": "copy-shard-across", "cores": prod(source.grid), "reader": moves}


def add_split(
    sequence: TtnnSequence,
    signature: OpSignature,
    slots: list[int],
    outputs: list[TensorSpec],
    config: TtnnConfig,
) -> list[int] | None:
    """Add a split into sharded heads and return their slots, or return None if it is not one."""
    chip, x, out = sequence.chip, sequence.slots[slots[0]], outputs[0]
    if is_decode(signature):
        if may_convert(signature, config):
            sharded = [each for spec in outputs if (each := _shard_by_user(chip, spec))]
            if len(sharded) < len(outputs) or x.tiles[0] > 1:
                return None
            outputs = sharded
            if not (x.sharding == WIDTH and x.tiles[1] % x.grid[1] == 0):
                x = x.with_memory_config(MemoryConfig(L1), chip)
            slots = [sequence.convert(slots[0], x := x.in_tiles()._replace(dtype=outputs[0].dtype))]
        counts = _count_row_copies(x, x.tiles[1], max(prod(out.shape[:-2]), 1))
        return _add(sequence, signature, "nlp_create_qkv_heads_decode", slots, outputs, **counts)
    if may_convert(signature, config):
        grids = _list_head_grids(chip, outputs) if len(outputs) == 3 and len(slots) == 1 else []
        grid = next((each for each in grids if out.grid == (prod(each), 1)), None)
        if not grid or out.sharding != HEIGHT or x.tiles[0] * TILE != out.shape[0] * out.shape[2]:
            return None
        slots = [sequence.move(sequence.tilize(slots[0]), MemoryConfig(L1, BLOCK, grid))]
        x, outputs = sequence.slots[slots[0]], [each.in_tiles() for each in outputs]
    if not (x.is_local and out.is_local):
        return None
    return _add(sequence, signature, "create_qkv_heads", slots, outputs, **_count_shard_copies(x))


def _find_merged_layout(chip: Chip, signature: OpSignature, x: TensorSpec) -> MemoryConfig | None:
    """Return the sharding in which a kernel can leave merged heads, or None if it has none."""
    if is_decode(signature):
        heads = prod(x.shape[-2:-1])
        is_possible = 0 < heads <= chip.cores and 0 < prod(x.shape[:-2]) <= min(TILE, chip.cores)
        return MemoryConfig(L1, WIDTH, (1, heads)) if is_possible else None
    grids = _list_head_grids(chip, [x]) if x.is_local and x.sharding == HEIGHT and x.tiled else []
    return next((MemoryConfig(L1, BLOCK, g) for g in grids if prod(g) == x.grid[0]), None)


def add_merge(
    sequence: TtnnSequence,
    signature: OpSignature,
    slots: list[int],
    outputs: list[TensorSpec],
    config: TtnnConfig,
) -> list[int] | None:
    """Add a merge of sharded heads and return its result's slot, or None if it is not one."""
    chip, x, out = sequence.chip, sequence.slots[slots[0]], outputs[0]
    if len(outputs) > 1:
        return None
    if may_convert(signature, config):
        layout = _find_merged_layout(chip, signature, x)
        if not layout or not (out.is_local or is_decode(signature)):
            return None
        if is_decode(signature):
            slots = [sequence.convert(slots[0], x := _shard_by_user(chip, x) or x)]
        out = TensorSpec(out.shape, x.dtype).with_memory_config(layout, chip)
    if is_decode(signature):
        counts = _count_row_copies(x, prod(x.shape[:-2]) * x.tiles[1], prod(x.shape[-2:-1]) or 1)
        return _add(sequence, signature, "nlp_concat_heads_decode", slots, [out], **counts)
    if not (x.is_local and out.is_local):
        return None
    return _add(sequence, signature, "nlp_concat_heads", slots, [out], **_count_shard_copies(x))


def _split_rotary(cores: int, x: TensorSpec, is_llama: bool) -> tuple[int, int]:
    """Return the cores at work, and the rows of tiles of the busiest one.

    Llama's kernel deals out sequences and positions, and keeps all heads of those on one core.
    """
    if x.is_local:
        return prod(x.grid), x.shard[0]
    heads = max(prod(x.shape[-3:-2]), 1) if is_llama else 1
    units = max(x.tiles[0] // heads, 1)
    return min(cores, units), ceil_div(units, cores) * heads


def add_rotary(
    sequence: TtnnSequence,
    signature: OpSignature,
    slots: list[int],
    outputs: list[TensorSpec],
    config: TtnnConfig,
) -> list[int] | None:
    """Add a rotary embedding and return its result's slot, or None if it has no table of angles."""
    chip, out = sequence.chip, outputs[0]
    if len(slots) < 3 or len(outputs) > 1:
        return None
    is_llama = signature.number("interleaved") or "llama" in str(signature.setting("kernel_name"))
    name = "rotary_embedding_llama" if is_llama else "rotary_embedding"
    if may_convert(signature, config):
        x, cos = (sequence.slots[slot] for slot in slots[:2])
        if by_user := is_decode(signature) and _shard_by_user(chip, x):
            # Angles that differ from user to user are sharded as the heads are.
            count = 3 if prod(cos.shape[:-2]) == by_user.grid[0] > 1 else 1
            name = "rotary_embedding_hf" if count > 1 and not is_llama else name
            slots[:count] = [sequence.convert(slot, by_user) for slot in slots[:count]]
            out = by_user.with_shape(out.shape)
        else:
            count, out = 0, TensorSpec(out.shape, x.dtype, memory=out.memory)
        slots[count:] = [sequence.interleave(sequence.tilize(slot)) for slot in slots[count:]]
    x, cos, sin = (sequence.slots[slot].in_tiles() for slot in slots[:3])
    cores, rows = _split_rotary(signature.number("core_count") or chip.cores, x, bool(is_llama))
    tiles, reader = rows * x.tiles[1], IDLE
    # The halves of a head change places by being read a second time. Each read is waited for.
    reads = []
    for each in (x, cos, sin, x)[: 3 if is_llama else 4]:
        if not each.is_local:
            # The angles of a single position are fetched once by each core.
            is_kept = each is not x and prod(each.shape[:-1]) == 1
            own = x.tiles[1] if is_kept else tiles
            reader = reader.plus(fetch(each, own, rows if is_llama else own))
            # A table of fewer pages than banks keeps those few banks busy for longer.
            is_few = each is not x and each.memory == DRAM and 0 < each.pages < chip.dram_banks
            crowding = chip.dram_banks / each.pages if is_few else 1
            reads.append((each, crowding * (own * cores if is_kept else x.pages)))
    buffers = op_buffers.size_op(chip, signature, [sequence.slots[slot] for slot in slots], [out])
    return _add(
        sequence,
        signature,
        name,
        slots,
        [out],
        buffers.size_bytes,
        cost_class="elementwise-rotary-sharded" if x.is_local else "elementwise-rotary",
        cores=cores,
        tile_passes=_ROTARY_PASSES * tiles,
        blocks=_ROTARY_PASSES * (rows if is_llama else tiles),
        reader=reader,
        writer=IDLE if out.is_local else store(out, tiles, tiles),
        **count_traffic(reads, [(out, out.pages)]),
    )


def add_cache_update(
    sequence: TtnnSequence,
    signature: OpSignature,
    slots: list[int],
    outputs: list[TensorSpec],
    config: TtnnConfig,
) -> list[int] | None:
    """Add a decode step's update and return the cache's slot, or return None for a fill.

    A fill copies whole tiles, so its new values are first given the cache's type.
    """
    if len(slots) < 2:
        return None
    chip, (cache, new) = sequence.chip, (sequence.slots[slot] for slot in slots[:2])
    if may_convert(signature, config):
        if is_decode(signature) and new.shape[1:3] == cache.shape[1::-1] != cache.shape[:2]:
            # `update_cache` has the heads before the users, and tt-mlir permutes them.
            shape = (1, *cache.shape[:2], *new.shape[3:])
            slots[1] = sequence.transform(slots[1], (("permute", shape),))
            new = sequence.slots[slots[1]]
        if not (by_user := is_decode(signature) and _shard_by_user(chip, new)):
            if new.tiled and prod(new.shape[-2:-1]) >= TILE and not is_decode(signature):
                slots[1] = sequence.convert(slots[1], new._replace(dtype=cache.dtype))
            return None
        slots[:2] = sequence.tilize(slots[0]), sequence.convert(slots[1], new := by_user)
    elif not (new.is_local and new.sharding == HEIGHT and new.tiles[0] == new.grid[0]):
        return None
    # Each user's core fetches a row of tiles for each head, untilizes it, and writes it back.
    cache, users, across = cache.in_tiles(), new.grid[0], new.tiles[1]
    heads = min(prod(cache.shape[-3:-2]), prod(new.shape[-2:-1]))
    caches = 2 if "fused" in str(signature.setting("kernel_name")) else 1
    tiles = heads * across
    visits = [(cache, caches * users * tiles)]
    _add(
        sequence,
        signature,
        "paged_update_cache",
        slots,
        (),
        across * ((2 + users) * cache.page_bytes + 4 * tile_bytes(new.dtype)),
        cost_class="update-decode",
        cores=min(caches * users, chip.cores),
        tile_passes=2 * tiles + across,
        blocks=2 * heads,
        reader=fetch(cache, tiles, heads),
        writer=store(cache, tiles, heads),
        **count_traffic(visits, visits),
    )
    return [sequence.view(slots[0], each.shape) for each in outputs]


def propose_shards(
    chip: Chip, signature: OpSignature, inputs: Sequence[TensorSpec]
) -> Iterator[TtnnConfig]:
    """Yield the shardings in which a split, a merge or a rotation can leave its results."""
    x, outputs = inputs[0], signature.outputs
    layouts: list[MemoryConfig | None] = []
    if signature.operator == "merge_heads":
        layouts = [_find_merged_layout(chip, signature, x)]
    elif is_decode(signature):
        layouts = [spec.memory_config] if (spec := _shard_by_user(chip, outputs[0])) else []
    elif signature.operator == "split_heads" and len(outputs) == 3:
        grids = _list_head_grids(chip, outputs)
        kept = (each for each in grids if each in (grids[0], x.grid))
        layouts = [MemoryConfig(L1, HEIGHT, (prod(each), 1)) for each in kept]
    return (KernelConfig(each) for each in layouts if each)
