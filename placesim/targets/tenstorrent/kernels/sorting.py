"""Top-k, sort and argmax, each as its program in tt-metal's operations/reduction runs."""

from dataclasses import replace
from math import prod

from placesim.integers import ceil_div
from placesim.targets.tenstorrent.counters import NocTraffic, TensixCounters
from placesim.targets.tenstorrent.kernels.streaming import StreamPattern, count_stream
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.storage import TILE, TensorSpec

# From topk_constants.hpp and TopKDeviceOperation::select_program_factory.
_LEAST_SHARED_WIDTH, _MOST_SHARED_WIDTH, _MOST_SHARED_K = 8192, 2**15, 64
_LEAST_WIDTH_OF_A_CORE = 64
# A bitonic network sorts the 64 values of two tiles in 1 + 2 + ... + 6 steps.
_STEPS_OF_A_SORT = 21
_VALUES_OF_A_REORDER = 64


def count_sort(
    chip: Chip, given: TensorSpec, outputs: list[TensorSpec], is_topk: bool
) -> TensixCounters:
    """Return the counters of a top-k or a whole sort along the last axis."""
    figures, (down, across) = chip.kernels, given.tiles
    k = prod(outputs[0].shape[-1:])
    if is_topk and (cores := _count_topk_cores(chip, across * TILE, k)):
        # Each core sorts pairs of its tiles and merges them, and one more core merges the rest. A
        # merge is one step, and each two are followed by the steps that rebuild both sequences.
        own, depth = across // cores, (max(k, TILE) - 1).bit_length()
        merges = (own - 1) + (cores - 1) * ceil_div(k, TILE)
        steps = own / 2 * depth * (depth + 1) / 2 + merges * (1 + depth / 2)
        counters = count_stream(chip, StreamPattern("sort"), [given], outputs, cores)
        return replace(
            counters,
            cores=cores + 1,
            tile_passes=down * (own + 3 * merges) * figures.sort_passes,
            vector_passes=down * steps / _STEPS_OF_A_SORT * figures.sort_vector_passes,
            overlaps=False,
        )
    # One core takes a row of tiles. A top-k sorts each tile into each of those that it keeps.
    depth = (across - 1).bit_length()
    sorts = (
        ceil_div(k, TILE)
        if is_topk
        else (1 + depth * (depth + 1) / 2 / _STEPS_OF_A_SORT + depth) / 2
    )
    pattern = StreamPattern(
        "sort",
        by_rows=True,
        passes=sorts * figures.sort_passes,
        vector_passes=sorts * figures.sort_vector_passes,
    )
    return count_stream(chip, pattern, [given], outputs)


def count_argmax(
    chip: Chip, given: TensorSpec, outputs: list[TensorSpec], cores: int | None
) -> TensixCounters:
    """Return the counters of an argmax, whose readers compare the values one at a time."""
    counters = count_stream(chip, StreamPattern("reduce-argmax"), [given], outputs, cores)
    cores = cores or min(chip.cores, max(given.tiles[1], 1))
    comparing = NocTraffic(reorders=prod(given.shape) / cores / _VALUES_OF_A_REORDER)
    return replace(counters, cores=cores, reader=counters.reader.plus(comparing))


def _count_topk_cores(chip: Chip, width: int, k: int) -> int:
    """Return the cores that share a row, as find_topk_core_config does, or 0 if one has it all."""
    is_power_of_two = width.bit_count() == 1
    if not (_LEAST_SHARED_WIDTH <= width <= _MOST_SHARED_WIDTH and is_power_of_two):
        return 0
    rows, columns = chip.grid
    counts = {x * y for x in range(1, columns) for y in range(1, rows - 1)}
    most = width // _LEAST_WIDTH_OF_A_CORE if k <= _MOST_SHARED_K else 0
    return max((each for each in counts if 1 < each <= most and each.bit_count() == 1), default=0)
