"""What a kernel takes of a core's L1 beside its tensors, for the kernels that only move data.

Each size follows the program factory of that name in tt-metal's ttnn/cpp/ttnn/operations. A buffer
that lies over a shard takes nothing more, so it is not counted.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from functools import lru_cache
from math import isqrt, prod
from typing import NamedTuple

from placesim.integers import ceil_div, round_up
from placesim.ir.dtypes import DTYPES
from placesim.names import by_name
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.storage import DRAM, TILE, TensorSpec, tile_bytes

_WIDEST_ROW_TILES = 32  # threshold_row_block, in tilize_device_operation.cpp and its like
_COPY_CHUNK_BYTES = 256 * 1024  # MAX_SUBBLOCK_SIZE_BYTES, in copy_default_row_major_*.cpp
_SHARD_READS = 4  # num_trids, in interleaved_to_sharded_program_factory.cpp


class Buffers(NamedTuple):
    """The circular buffers of one call of TT-NN, on the core that has the most."""

    size_bytes: int = 0
    """What it cannot do without."""
    preferred_bytes: int = 0
    """The larger buffers that the op's program factory takes if that much L1 is free."""
    guessed_bytes: int = 0
    """The most that it could plausibly take, where its factory is not modelled."""
    older_bytes: int = 0
    """What an older tt-metal asks for, where that is more."""
    scratch: tuple[TensorSpec, ...] = ()
    """The tensors that the call makes and frees again by itself."""


NO_BUFFERS = Buffers()


def count_tile_bytes(tensors: Iterable[TensorSpec], tiles: int = 2) -> int:
    """Return the size of so many tiles for each tensor that is not a shard in L1."""
    return tiles * sum([tile_bytes(each.dtype) for each in tensors if not each.is_local])


def count_row_bytes(tensor: TensorSpec) -> int:
    """Return the size of one whole row of a tensor in row-major order."""
    return DTYPES[tensor.in_rows().dtype].size_bytes(prod(tensor.shape[-1:]))


def count_width_tiles(tensor: TensorSpec) -> int:
    """Return the tiles across a tensor, or across its shard."""
    return ceil_div(tensor.tiles[1], tensor.grid[1])


@lru_cache(maxsize=16384)
def size_move(chip: Chip, kernel: str, source: TensorSpec, result: TensorSpec) -> Buffers:
    """Return the buffers of a kernel that only moves one tensor."""
    size = MOVES.get(kernel)
    return size(chip, source, result) if size else Buffers(count_tile_bytes((source, result)))


def detour_by_rows(
    chip: Chip, size_bytes: int, inputs: Iterable[TensorSpec], result: TensorSpec
) -> Buffers:
    """Return the buffers of a row-major kernel, with the untilizing and tilizing around it."""
    steps, scratch = [], []
    for each in inputs:
        if each.tiled:
            scratch.append(each.in_rows())
            steps.append(size_move(chip, "untilize_with_unpadding", each, scratch[-1]))
    if result.tiled:
        scratch.append(result.in_rows())
        steps.append(size_move(chip, "tilize", scratch[-1], result))
    return Buffers(
        max([size_bytes, *(each.size_bytes for each in steps)]),
        max([0, *(each.preferred_bytes for each in steps)]),
        scratch=tuple([each for each in scratch if not each.is_sharded]),
    )


def _size_tilize(chip: Chip, source: TensorSpec, result: TensorSpec) -> Buffers:
    """Hold a row of tiles on each side, or a block of it where that is too wide or too slow."""
    if source.is_local:
        return Buffers(count_tile_bytes((result,), 2 * count_width_tiles(source)))
    pair_bytes = tile_bytes(source.dtype) + tile_bytes(result.dtype)
    return Buffers(pair_bytes, pair_bytes * _choose_row_block(chip.cores, source))


def _size_untilize(chip: Chip, source: TensorSpec, result: TensorSpec) -> Buffers:
    """Double a row's buffers if a core has several rows. The factory does not check that."""
    buffers, (down, across) = _size_tilize(chip, source, result), source.tiles
    twice_bytes = 2 * across * (tile_bytes(source.dtype) + tile_bytes(result.dtype))
    most_bytes = chip.l1_bytes - 2 * chip.l1_reserved_bytes  # get_pf_type
    is_by_rows = buffers.preferred_bytes * 2 == twice_bytes <= most_bytes
    return (
        buffers._replace(preferred_bytes=twice_bytes)
        if is_by_rows and down > chip.cores
        else buffers
    )


def _choose_row_block(cores: int, tensor: TensorSpec) -> int:
    """Return the tiles of a row that a core takes at once, as work_split_tilize.hpp does."""
    down, across = tensor.tiles
    height = ceil_div((1, 1, *tensor.shape)[-2], TILE)
    if across <= _WIDEST_ROW_TILES or not height or across <= height <= _WIDEST_ROW_TILES:
        return across

    def count_blocks(side: int) -> int:
        return ceil_div(across, side) * ceil_div(height, side)

    sides = range(max(isqrt(across * height // cores), 1), max(across, height))
    side = sides.start + bisect_left(sides, True, key=lambda each: count_blocks(each) < cores)
    return min(side, across) if count_blocks(side) > min(down, cores) else across


def _size_typecast(_: Chip, source: TensorSpec, result: TensorSpec) -> Buffers:
    """Hold two tiles on each side, or two pieces of a row that are no larger."""
    size_bytes = count_tile_bytes((source, result))
    if source.tiled:
        return Buffers(size_bytes)
    return Buffers(size_bytes * min(source.tiles[1], TILE) // TILE)


def _size_copy(chip: Chip, source: TensorSpec, result: TensorSpec) -> Buffers:
    if source.tiled:
        is_cast = source.dtype != result.dtype
        return Buffers(2 * source.page_bytes + (2 * result.page_bytes if is_cast else 0))
    row_bytes = round_up(source.page_bytes, chip.dram_alignment_bytes)
    return Buffers(3 * min(row_bytes, _COPY_CHUNK_BYTES))


def _size_sharding(chip: Chip, source: TensorSpec, result: TensorSpec) -> Buffers:
    """Stage a whole shard if it changes its type or is bound for DRAM."""
    page_bytes = source.page_bytes if source.tiled else result.page_bytes
    alignment = chip.dram_alignment_bytes
    size_bytes = _SHARD_READS * round_up(page_bytes + alignment, alignment)
    if source.dtype != result.dtype:
        size_bytes += result.shard_pages * page_bytes
    return Buffers(size_bytes + (result.bank_bytes(chip) if result.memory == DRAM else 0))


def _size_unsharding(chip: Chip, source: TensorSpec, result: TensorSpec) -> Buffers:
    is_cast = source.dtype != result.dtype and source.tiled
    return Buffers(source.shard_pages * result.page_bytes if is_cast else 0)


def _size_reshape(_: Chip, source: TensorSpec, result: TensorSpec) -> Buffers:
    """Hold whole rows, on both data-movement cores if one row is a multiple of the other."""
    given_bytes, made_bytes = count_row_bytes(source), count_row_bytes(result)
    if source.tiled or not given_bytes * made_bytes:
        return Buffers(3 * tile_bytes(source.dtype))  # The third stands for a page of its map.
    size_bytes = 2 * (round_up(given_bytes, 64) + 64) + round_up(made_bytes, 64) + 16
    is_dual = not (given_bytes % made_bytes and made_bytes % given_bytes)
    return Buffers(2 * size_bytes if is_dual else size_bytes)


def _size_permute(chip: Chip, source: TensorSpec, result: TensorSpec) -> Buffers:
    """Move two pages at a time. A kernel that also transposes or rebuilds tiles has more."""
    edge, new_edge = (1, 1, *source.shape)[-2:], (1, 1, *result.shape)[-2:]
    if edge[1] == new_edge[1]:
        return Buffers(2 * round_up(source.page_bytes, chip.dram_alignment_bytes))
    return Buffers((4 if edge == new_edge[::-1] else 6) * tile_bytes(source.dtype))


MOVES: dict[str, Callable[[Chip, TensorSpec, TensorSpec], Buffers]] = by_name(
    {
        "tilize tilize_with_val_padding untilize_with_unpadding": _size_tilize,
        "untilize": _size_untilize,
        "typecast": _size_typecast,
        "copy clone": _size_copy,
        "interleaved_to_sharded interleaved_to_sharded_partial": _size_sharding,
        "sharded_to_interleaved sharded_to_interleaved_partial": _size_unsharding,
        "reshape reshape_view": _size_reshape,
        "permute": _size_permute,
    }
)
