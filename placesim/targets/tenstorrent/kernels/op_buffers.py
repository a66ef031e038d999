"""The circular buffers of an op that is one call of TT-NN, but no matmul, conv or attention.

Each size follows the program factory of that name in tt-metal's ttnn/cpp/ttnn/operations.
"""

from collections.abc import Callable, Sequence
from math import prod

from placesim.integers import ceil_div, round_up
from placesim.names import by_name
from placesim.targets.tenstorrent.kernels import norm_buffers
from placesim.targets.tenstorrent.kernels.circular_buffers import (
    MOVES,
    NO_BUFFERS,
    Buffers,
    count_row_bytes,
    count_tile_bytes,
    count_width_tiles,
    detour_by_rows,
    size_move,
)
from placesim.targets.tenstorrent.kernels.data_movement import works_on_rows
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.signatures import OpSignature
from placesim.targets.tenstorrent.storage import TILE, TensorSpec, largest_divisor, tile_bytes

Specs = Sequence[TensorSpec]
Sizer = Callable[[Chip, OpSignature, Specs, TensorSpec], Buffers]

_BF16, _INDEX = tile_bytes("bf16"), tile_bytes("int32")
_MOST_OPERANDS = 4
_SLICE_READ_BYTES, _PAD_READ_BYTES, _PAD_READS = 4096, 2048, 16
_EMBEDDING_BYTES, _EMBEDDING_TILES = 1024 * 1024, 64
_GATHER_TILES, _SORT_TILES = 60, 64  # GATHER_WT_THRESHOLD and SORT_WT_THRESHOLD


def size_op(chip: Chip, signature: OpSignature, inputs: Specs, outputs: Specs) -> Buffers:
    """Return the buffers of an op. Those of a kernel that is not modelled are only a guess."""
    if not (inputs and outputs):
        return Buffers(count_tile_bytes([*inputs, *outputs][:_MOST_OPERANDS]))
    if (name := signature.setting("kernel_name")) in MOVES:
        return size_move(chip, str(name), inputs[0], outputs[0])
    size = _BY_OPERATOR.get(signature.operator) or _BY_KIND.get(signature.kind, _guess)
    if inputs[0].is_local and size in _ONLY_INTERLEAVED:
        size = _guess
    return size(chip, signature, inputs, outputs[0])


def _guess(chip: Chip, _: OpSignature, inputs: Specs, result: TensorSpec) -> Buffers:
    """Count two tiles of each operand, and allow for two rows of tiles or two shards of each."""
    operands = (*inputs[:_MOST_OPERANDS], result)
    most = (
        each.bank_bytes(chip) if each.is_local else each.tiles[1] * tile_bytes(each.dtype)
        for each in operands
    )
    return Buffers(count_tile_bytes(operands), guessed_bytes=2 * sum(most))


def _hold_tiles(tiles: int) -> Sizer:
    """Return the sizer of a kernel that holds so many tiles, however large its tensors are."""
    return lambda _, __, inputs, ___: Buffers(tiles * max(tile_bytes(inputs[0].dtype), _BF16))


def _move_as(kernel: str) -> Sizer:
    return lambda chip, _, inputs, result: size_move(chip, kernel, inputs[0], result)


def _size_elementwise(_: Chip, __: OpSignature, inputs: Specs, result: TensorSpec) -> Buffers:
    """Work on shards in place only if all that are not broadcast are sharded alike."""
    inputs, edge = inputs[:_MOST_OPERANDS], result.shape[-2:]
    spread = [each for each in inputs if each.shape[-2:] != edge]
    if result.is_local and all(each[3:] == result[3:] or each in spread for each in inputs):
        return Buffers(count_tile_bytes(spread, 4)) if spread else NO_BUFFERS
    operands = (*inputs, *(spread if len(inputs) == 2 else ()), result)
    return Buffers(2 * sum([tile_bytes(each.dtype) for each in operands]))


def _size_slice(chip: Chip, signature: OpSignature, inputs: Specs, result: TensorSpec) -> Buffers:
    """Copy tiles if the slice starts on one and has no step, and otherwise whole rows."""
    x, steps = inputs[0], signature.setting("stride")
    has_step = isinstance(steps, tuple) and any(step != 1 for step in steps)
    if x.tiled and len(x.shape) > 1 and not works_on_rows(signature, inputs):
        return Buffers(2 * x.page_bytes)
    if x.is_local and result.is_local:
        return NO_BUFFERS
    row_bytes = round_up(count_row_bytes(x if has_step else result), chip.dram_alignment_bytes)
    most_rows = 1 if has_step else max(_SLICE_READ_BYTES // max(row_bytes, 1), 1)
    own_rows = round_up(ceil_div(max(prod(result.shape[:-1]), 1), chip.cores), TILE)
    size_bytes = 2 * largest_divisor(own_rows, most_rows) * row_bytes
    return detour_by_rows(chip, size_bytes, inputs[:1], result)


def _size_concat(chip: Chip, signature: OpSignature, inputs: Specs, result: TensorSpec) -> Buffers:
    """Join tiles unless a part ends inside one. Rows that are not aligned are joined transposed."""
    height, width = (1, 1, *result.shape)[-2:]
    if result.is_local:
        return NO_BUFFERS
    if result.tiled and not works_on_rows(signature, inputs):
        return Buffers(2 * result.page_bytes)
    alignment, row_bytes = chip.dram_alignment_bytes, count_row_bytes(result)
    is_transposed = any(count_row_bytes(e) % alignment for e in inputs if e.shape[-1:] != (width,))
    if is_transposed:  # It goes in chunks if a column is too long.
        row_bytes = min(row_bytes // max(width, 1) * height, chip.l1_bank_bytes // 2)
    row_bytes = round_up(row_bytes, alignment)
    is_doubled = 2 * row_bytes <= chip.l1_bytes - chip.l1_reserved_bytes
    return detour_by_rows(chip, 2 * row_bytes if is_doubled else row_bytes, inputs, result)


def _size_pad(chip: Chip, signature: OpSignature, inputs: Specs, result: TensorSpec) -> Buffers:
    """Pad tiles only at the end. For padding in front, tt-mlir changes to rows."""
    pads = signature.setting("pad")
    if result.is_local or (inputs[0].tiled and not (isinstance(pads, tuple) and any(pads[::2]))):
        return Buffers(5 * tile_bytes(result.dtype))
    row_bytes = round_up(max(count_row_bytes(result), 1), chip.dram_alignment_bytes)
    rows = _PAD_READS * ceil_div(_PAD_READ_BYTES, row_bytes) + 2
    return detour_by_rows(chip, rows * row_bytes, inputs[:1], result)


def _size_repeat(chip: Chip, signature: OpSignature, inputs: Specs, result: TensorSpec) -> Buffers:
    """Repeat whole tiles, or else rows. A short row is first repeated until it is aligned."""
    x = inputs[0]
    if x.tiled and not works_on_rows(signature, inputs):
        return Buffers(2 * (x.page_bytes + 128))
    row_bytes = count_row_bytes(x)
    copies = next(n for n in (2, 4, 8, 16) if not n * row_bytes % 16)
    wider_bytes = copies * row_bytes if x.shape[-1:] != result.shape[-1:] else 0
    higher_bytes = (
        count_row_bytes(result) + 128 if prod(result.shape[:-1]) > prod(x.shape[:-1]) else 0
    )
    return detour_by_rows(chip, 2 * max(wider_bytes, higher_bytes), (x,), result)


def _size_embedding(chip: Chip, signature: OpSignature, inputs: Specs, out: TensorSpec) -> Buffers:
    """Fetch rows of the table, and tilize 32 of them at a time if both sizes are whole tiles."""
    table, index_bytes = inputs[0], TILE * 4
    if prod(table.shape[:-2]) > 1 or table.shape[-1:] != out.shape[-1:] or len(table.shape) < 2:
        return _size_gather(chip, signature, inputs, out)
    if not out.tiled or any(size % TILE for size in (1, 1, *out.shape)[-2:]):
        row_bytes = min(count_row_bytes(table), _EMBEDDING_BYTES)
        rows = 2 if prod(out.shape[:-1]) > chip.cores else 1
        return detour_by_rows(chip, rows * row_bytes + TILE * index_bytes, (), out)
    across = count_width_tiles(out)
    if 2 * across * tile_bytes(table.dtype) > _EMBEDDING_BYTES:
        across = _EMBEDDING_TILES
    tiles = across if across > _EMBEDDING_TILES else 2 * across
    return Buffers(count_tile_bytes((table, out), tiles) + index_bytes)


def _size_gather(_: Chip, __: OpSignature, inputs: Specs, result: TensorSpec) -> Buffers:
    across = inputs[0].tiles[1]
    return Buffers(
        ((across if across <= _GATHER_TILES else 2) + 1) * tile_bytes(result.dtype) + _INDEX
    )


def _size_scatter(_: Chip, __: OpSignature, inputs: Specs, result: TensorSpec) -> Buffers:
    """Hold a row of each operand, in chunks that follow the free L1."""
    operands = (*inputs[:_MOST_OPERANDS], result)
    return Buffers(count_tile_bytes(operands, 1), sum(map(count_row_bytes, operands)))


def _size_reduce(_: Chip, signature: OpSignature, inputs: Specs, __: TensorSpec) -> Buffers:
    """Reduce the last two axes first. An outer one is then swapped with the height, in a copy."""
    x, axes = inputs[0], signature.setting("axes")
    buffers, shape = Buffers(5 * max(tile_bytes(x.dtype), _BF16)), list(x.shape)
    has_own_kernel = signature.operator == "reduce_sum" and x.dtype in ("bf16", "bfp8_b")
    if len(shape) < 3 or has_own_kernel or x.is_sharded or not isinstance(axes, tuple):
        return buffers
    for axis in sorted({n % len(shape) for n in axes if isinstance(n, int)}, reverse=True):
        if axis < len(shape) - 2 and shape[axis] > 1:
            shape[axis], shape[-2] = shape[-2], shape[axis]
            return buffers._replace(scratch=(x.with_shape(tuple(shape)),))
        shape[axis] = 1
    return buffers


def _size_argmax(chip: Chip, _: OpSignature, inputs: Specs, result: TensorSpec) -> Buffers:
    """Split each row over the cores, with room for every core's candidates."""
    x, alignment = inputs[0], 32
    if x.tiled:
        return Buffers(x.page_bytes + count_row_bytes(result))
    value_bytes = count_row_bytes(x._replace(shape=result.shape))
    found_bytes, value_bytes = (
        round_up(n, alignment) for n in (count_row_bytes(result), value_bytes)
    )
    share_bytes = round_up(ceil_div(x.page_bytes, chip.cores), alignment)
    return Buffers(share_bytes + found_bytes + chip.cores * (found_bytes + value_bytes))


def _size_topk(_: Chip, signature: OpSignature, inputs: Specs, result: TensorSpec) -> Buffers:
    """Hold the best values so far three times over, each with its index."""
    kept = ceil_div(signature.number("k") or prod(result.shape[-1:]), TILE)
    return Buffers((8 + 3 * kept) * _count_pair_bytes(inputs[0]))


def _size_sort(chip: Chip, _: OpSignature, inputs: Specs, __: TensorSpec) -> Buffers:
    """Hold a short row whole. A longer one is shared among the cores."""
    across = inputs[0].tiles[1]
    if across > _SORT_TILES:
        across = min(max(ceil_div(across, chip.cores), 2), 2 * _SORT_TILES)
    return Buffers((across + 6) * _count_pair_bytes(inputs[0]))


def _count_pair_bytes(x: TensorSpec) -> int:
    """Return the size of a tile of values with one of indices, which have 16 bits if they can."""
    return max(tile_bytes(x.dtype), _BF16) + (_BF16 if prod(x.shape[-1:]) < 2**16 else _INDEX)


def _size_upsample(chip: Chip, _: OpSignature, inputs: Specs, result: TensorSpec) -> Buffers:
    x = inputs[0]
    if x.tiled:
        return Buffers(count_tile_bytes((x, result), 2 * x.tiles[1]))
    return Buffers(0 if x.is_local else 2 * round_up(x.page_bytes, chip.dram_alignment_bytes))


def _size_rotary(_: Chip, __: OpSignature, inputs: Specs, result: TensorSpec) -> Buffers:
    """Hold two heads of each operand. Decoding also untilizes one row of cosines and of sines."""
    x, tables, across = inputs[0], inputs[1:3], inputs[0].tiles[1]
    is_decode = any(prod(each.shape[:-1]) == 1 for each in tables)
    table_bytes = sum(tile_bytes(each.dtype) for each in tables) * (3 if is_decode else 2)
    head_bytes = count_tile_bytes((x, result)) + 2 * tile_bytes(x.dtype) + table_bytes
    return Buffers(across * head_bytes + 3 * tile_bytes(x.dtype) + _BF16)


def _size_head_merge(_: Chip, __: OpSignature, inputs: Specs, result: TensorSpec) -> Buffers:
    """Hold two rows of tiles of all heads."""
    return Buffers(count_tile_bytes(inputs[:1], 2 * result.tiles[1]))


def _size_cache_update(chip: Chip, _: OpSignature, inputs: Specs, __: TensorSpec) -> Buffers:
    """Untilize a row of tiles for each user's new token. Filling a cache only copies tiles."""
    cache, across = inputs[0], inputs[0].tiles[1]
    heads = max((1, 1, 1, *cache.shape)[-3], 1)
    users = prod(inputs[1].shape[:-1]) // heads if len(inputs) > 2 else 0
    if not 0 < users <= chip.cores or across > TILE:
        return Buffers(2 * min(across, TILE) * tile_bytes(cache.dtype))
    size_bytes = (users + 2) * tile_bytes(cache.dtype) + 4 * _BF16 + count_tile_bytes(inputs[1:2])
    return Buffers(across * size_bytes + _INDEX)


_BY_OPERATOR: dict[str, Sizer] = by_name(
    {
        "layer_norm rms_norm": norm_buffers.size_layer_norm,
        "group_norm instance_norm": norm_buffers.size_group_norm,
        "reduce_sum_square": norm_buffers.size_norm_statistics,
        "softmax log_softmax": norm_buffers.size_softmax,
        "batch_norm batch_norm_training l2_norm": _hold_tiles(20),
        "split": _size_slice,
        "concat stack": _size_concat,
        "pad": _size_pad,
        "tile": _size_repeat,
        "gather embedding_bag": _size_embedding,
        "reduce_argmax reduce_argmin": _size_argmax,
        "cumsum": _hold_tiles(9),
        "topk": _size_topk,
        "argsort": _size_sort,
        "resize resize_nearest_neighbor upsample_nearest_neighbor": _size_upsample,
        "rotary_embedding": _size_rotary,
        "merge_heads": _size_head_merge,
        "split_heads": _hold_tiles(12),
        "cast": _move_as("typecast"),
        "copy relayout write_state coreml_update_state": _move_as("copy"),
    }
)
_BY_KIND: dict[str, Sizer] = by_name(
    {
        "elementwise activation transcendental cast fill": _size_elementwise,
        "reduce pool": _size_reduce,  # A pool without a window is over the whole image.
        "slice": _size_slice,
        "gather": _size_gather,
        "scatter": _size_scatter,
        "update": _size_cache_update,
        "transpose": _move_as("permute"),
        "view": _move_as("reshape"),
        "collective": _hold_tiles(12),  # Three packets of at most four tiles.
    }
)
_ONLY_INTERLEAVED = (
    norm_buffers.size_layer_norm,
    norm_buffers.size_group_norm,
    norm_buffers.size_norm_statistics,
    norm_buffers.size_softmax,
)
