"""The table in DRAM by which TT-NN reshapes a tiled tensor.

For each tile of the result, it lists the runs of values to copy. It stays for as long as its
program is cached, wherever the allocator put it, so a model with many large reshapes both fills
and fragments DRAM. The layout is that of tt-metal's reshape_tiled_program_factory.cpp.
"""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import NamedTuple

from placesim.integers import ceil_div
from placesim.targets.tenstorrent.storage import FACE, TILE, Shape, TensorSpec, tile_matrix

_WORDS_OF_A_RUN = 4
_TILES_A_SAMPLE, _MOST_SAMPLES = 512, 128
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Line(NamedTuple):
    """Values that a reshape copies at once, as they lie in one row of a face on both sides."""

    old_tile: tuple[int, int, int]
    """The matrix, the row and the column of the tile that they come from."""
    old_place: int
    place: int
    """Where they start in the old tile and in the new one."""
    length: int


@lru_cache(maxsize=4096)
def describe_map(source: Shape, result: Shape) -> TensorSpec:
    """Return the table of a reshape. Each row is as long as the longest, found from a sample."""
    tiles = prod(tile_matrix(result)) if prod(source) else 0
    samples = min(ceil_div(tiles, _TILES_A_SAMPLE), _MOST_SAMPLES)
    sampled = (int(n * _GOLDEN_RATIO % 1 * tiles) for n in range(samples))
    runs = max((_count_runs(source, result, tile) for tile in sampled), default=0)
    runs += runs % 16  # The factory means to align the row, and adds the remainder instead.
    return TensorSpec((tiles, _WORDS_OF_A_RUN * runs), "uint32", tiled=False)


def walk_lines(source: Shape, result: Shape, tile: int) -> Iterator[Line]:
    """Yield the copies that fill one tile of a reshape's result, in order."""
    (old_height, old_width), (height, width) = (1, 1, *source)[-2:], (1, 1, *result)[-2:]
    band, left = divmod(tile, ceil_div(width, TILE))
    matrix, top = divmod(band, ceil_div(height, TILE))
    for row in range(top * TILE, min(top * TILE + TILE, height)):
        column, stop = left * TILE, min(left * TILE + TILE, width)
        while column < stop:
            line, old_column = divmod((matrix * height + row) * width + column, old_width)
            old_matrix, old_row = divmod(line, old_height)
            old_tile = old_matrix, old_row // TILE, old_column // TILE
            length = min(FACE - column % FACE, FACE - old_column % FACE)
            length = min(length, stop - column, old_width - old_column)
            yield Line(old_tile, _locate(old_row, old_column), _locate(row, column), length)
            column += length


def _count_runs(source: Shape, result: Shape, tile: int) -> int:
    """Return the entries for one tile: each tile that it reads gets as many as the busiest."""
    runs, ends = Counter[tuple[int, int, int]](), None
    for old_tile, old_place, place, length in walk_lines(source, result, tile):
        if ends != (old_tile, place, old_place):
            runs[old_tile] += 1
        ends = old_tile, place + length, old_place + length
    return len(runs) * max(runs.values())


def _locate(row: int, column: int) -> int:
    """Return where a value lies in its tile, which is stored as four faces."""
    face = row % TILE // FACE * 2 + column % TILE // FACE
    return (face * FACE + row % FACE) * FACE + column % FACE
