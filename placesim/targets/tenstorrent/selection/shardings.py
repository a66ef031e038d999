"""The shardings and block sizes that are worth trying for a tensor."""

from collections.abc import Iterator, Sequence

from placesim.targets.tenstorrent.rules import Chip, Grid
from placesim.targets.tenstorrent.storage import (
    L1,
    MemoryConfig,
    TensorSpec,
    largest_divisor,
    line_grid,
    used_grid,
)


def propose_shards(
    chip: Chip, tiles: Grid, sharding: str, given: TensorSpec
) -> Iterator[MemoryConfig]:
    """Yield shards on the most cores, on the most that all fill up, and on the input's."""
    most = line_grid(sharding, chip.cores) or chip.grid
    down, across = map(largest_divisor, tiles, most)
    grids = [used_grid(tiles, most), (down, across)]
    if given.sharding == sharding and given.tiles[0] == tiles[0]:
        grids.append(used_grid(tiles, (given.grid[0], most[1])))
    most_cores = grids[0][0] * grids[0][1]
    for grid in dict.fromkeys(grids):
        if 2 * grid[0] * grid[1] >= most_cores:
            yield MemoryConfig(L1, sharding, grid)


def list_divisors(number: int, limits: Sequence[int]) -> list[int]:
    """Return the largest divisor of a number under each limit."""
    return list({largest_divisor(number, limit) for limit in limits})
