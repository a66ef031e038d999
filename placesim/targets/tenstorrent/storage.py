"""How TT-NN stores a tensor: tiles or rows, pages, shards and banks, exact to the byte."""

from functools import cache, lru_cache
from math import isqrt, prod
from typing import NamedTuple

from placesim.integers import ceil_div, round_up
from placesim.ir import Layout, Tensor
from placesim.ir.dtypes import DTYPES
from placesim.lowering.sequences import Storage
from placesim.targets.tenstorrent.rules import Chip, Grid

TILE = 32
FACE = TILE // 2
"""The side of each of the four parts in which a tile is stored."""
DRAM, L1, SYSTEM = "dram", "l1", "system_memory"
INTERLEAVED = "interleaved"
HEIGHT, WIDTH, BLOCK = SHARDINGS = ("height_sharded", "width_sharded", "block_sharded")
BLOCK_FLOATS = ("bfp8_b", "bfp4_b")

Shape = tuple[int, ...]


@cache
def tile_bytes(dtype: str) -> int:
    """Return the size of one 32 x 32 tile, with the shared exponents of a block format."""
    return DTYPES[dtype].size_bytes(TILE * TILE)


@lru_cache(maxsize=4096)
def tile_matrix(shape: Shape) -> Grid:
    """Return the tiles down and across. Each matrix of a stack is padded on its own."""
    *outer, height, width = (1, 1, *shape)
    return prod(outer) * ceil_div(height, TILE), ceil_div(width, TILE)


@lru_cache(maxsize=4096)
def divisors(number: int) -> tuple[int, ...]:
    """Return a number's divisors, the largest first. Beyond any real size, some are missed."""
    small = [each for each in range(1, isqrt(min(number, 2**24)) + 1) if number % each == 0]
    return tuple(sorted({1, *small, *(number // each for each in small)}, reverse=True))


def largest_divisor(number: int, most: int) -> int:
    """Return the largest divisor of a number that is at most `most`."""
    return 1 if most == 1 else next(each for each in divisors(number) if each <= most)


def line_grid(sharding: str, cores: int) -> Grid | None:
    """Return the grid of so many cores, or None unless the sharding cuts along one axis only."""
    return (cores, 1) if sharding == HEIGHT else (1, cores) if sharding == WIDTH else None


def used_grid(units: Grid, grid: Grid) -> Grid:
    """Return the cores of a grid that get anything, when each takes an equal share."""
    (down, across), (rows, columns) = units, grid
    return (
        ceil_div(down, ceil_div(down, rows)) if down else 1,
        ceil_div(across, ceil_div(across, columns)) if across else 1,
    )


def block_grid(units: Grid, cores: int) -> Grid:
    """Return the rectangle of so many cores with the least work for each, and then the squarest."""
    grids = [(rows, cores // rows) for rows in divisors(cores)]
    plausible = [each for each in grids if max(each) <= max(isqrt(2 * cores), 8)] or grids
    return min(
        plausible,
        key=lambda grid: (prod(map(ceil_div, units, grid)), abs(grid[0] - grid[1]), -grid[0]),
    )


class MemoryConfig(NamedTuple):
    """Where a tensor is. A sharded one without a grid takes as many cores as it can use."""

    memory: str = DRAM
    sharding: str = INTERLEAVED
    grid: Grid | None = None


IN_DRAM = MemoryConfig()


class TensorSpec(NamedTuple):
    """A tensor as the chip holds it. `grid` has the shards down and across."""

    shape: Shape
    dtype: str
    tiled: bool = True
    memory: str = DRAM
    sharding: str = INTERLEAVED
    grid: Grid = (1, 1)

    @property
    def memory_config(self) -> MemoryConfig:
        """Where the tensor is."""
        if self.sharding != INTERLEAVED:
            return MemoryConfig(self.memory, self.sharding, self.grid)
        return IN_DRAM if self.memory == DRAM else MemoryConfig(self.memory)

    @property
    def is_sharded(self) -> bool:
        """Whether each bank holds one piece of it, instead of every n-th page."""
        return self.sharding != INTERLEAVED

    @property
    def is_local(self) -> bool:
        """Whether a core finds its share in its own L1."""
        return self.memory == L1 and self.sharding != INTERLEAVED

    @property
    def tiles(self) -> Grid:
        """The tiles down and across that the tensor has, or would have if it were tiled."""
        return tile_matrix(self.shape)

    @property
    def units(self) -> Grid:
        """The size in what shards are counted in: tiles, or else rows and elements."""
        shape = self.shape
        return tile_matrix(shape) if self.tiled else (prod(shape[:-1]), prod(shape[-1:]))

    @property
    def shard(self) -> Grid:
        """The units of one shard. The last shard may be partly empty."""
        down, across = self.units
        return ceil_div(down, self.grid[0]), ceil_div(across, self.grid[1])

    @property
    def page_bytes(self) -> int:
        """The size of a page, which is one tile or one row of a shard."""
        if self.tiled:
            return tile_bytes(self.dtype)
        return DTYPES[self.dtype].size_bytes(ceil_div(prod(self.shape[-1:]), self.grid[1]))

    @property
    def pages(self) -> int:
        """The number of pages that hold values."""
        return prod(tile_matrix(self.shape)) if self.tiled else prod(self.shape[:-1]) * self.grid[1]

    @property
    def size_bytes(self) -> int:
        """The size of the pages, before they are aligned."""
        return self.pages * self.page_bytes

    @property
    def shard_pages(self) -> int:
        """The pages of one shard."""
        return prod(self.shard) if self.tiled else ceil_div(prod(self.shape[:-1]), self.grid[0])

    def banks(self, chip: Chip) -> int:
        """Return how many banks the tensor is dealt out to."""
        if self.sharding != INTERLEAVED:
            return self.grid[0] * self.grid[1]
        return chip.dram_banks if self.memory == DRAM else chip.cores if self.memory == L1 else 1

    def stored_bytes(self, chip: Chip) -> int:
        """Return the size of the buffer: aligned pages, and whole shards."""
        pages = self.shard_pages * self.banks(chip) if self.is_sharded else self.pages
        return pages * self._aligned_page_bytes(chip)

    def bank_bytes(self, chip: Chip) -> int:
        """Return what every bank of the memory sets aside, even one that holds none of it."""
        shape, dtype, tiled, memory, sharding, _ = self
        if tiled and memory == DRAM and sharding == INTERLEAVED:  # By far the commonest case.
            down, across = tile_matrix(shape)
            page_bytes = round_up(tile_bytes(dtype), chip.dram_alignment_bytes)
            return ceil_div(down * across, chip.dram_banks) * page_bytes
        pages = self.shard_pages if self.is_sharded else ceil_div(self.pages, self.banks(chip))
        size_bytes = pages * self._aligned_page_bytes(chip)
        return round_up(size_bytes, 1 if memory == SYSTEM else chip.dram_alignment_bytes)

    def l1_bytes(self, chip: Chip) -> int:
        """Return what the tensor takes of each core's L1."""
        return self.bank_bytes(chip) if self.memory == L1 else 0

    def storage(self, chip: Chip) -> Storage:
        """Return the room that it takes in each bank. An unknown memory counts as DRAM."""
        return Storage(self.bank_bytes(chip), self.memory if self.memory in (L1, SYSTEM) else DRAM)

    def with_shape(self, shape: Shape) -> "TensorSpec":
        """Return a tensor of another shape that is stored in the same way."""
        return TensorSpec(shape, *self[1:])

    def with_memory_config(self, config: MemoryConfig, chip: Chip) -> "TensorSpec":
        """Return the same values in another memory or sharding."""
        grid = (1, 1)
        if config.sharding != INTERLEAVED:
            most = line_grid(config.sharding, chip.cores) or chip.grid
            grid = config.grid or used_grid(self.tiles, most)
        return TensorSpec(self.shape, self.dtype, self.tiled, config.memory, config.sharding, grid)

    def in_tiles(self) -> "TensorSpec":
        """Return the same values in tiles."""
        return self if self.tiled else self._replace(tiled=True)

    def in_rows(self) -> "TensorSpec":
        """Return the same values in row-major order, which has no block formats."""
        dtype = "bf16" if self.dtype in BLOCK_FLOATS else self.dtype
        return TensorSpec(self.shape, dtype, False, *self[3:])

    def _aligned_page_bytes(self, chip: Chip) -> int:
        if self.memory == DRAM:
            return round_up(self.page_bytes, chip.dram_alignment_bytes)
        return round_up(self.page_bytes, chip.l1_alignment_bytes if self.memory == L1 else 1)


def read_memory_config(layout: Layout) -> MemoryConfig:
    """Return the memory config of a layout. What it leaves open is interleaved in DRAM."""
    memory = {"l1_small": L1}.get(layout.memory or "", layout.memory or DRAM)
    if layout.sharding not in SHARDINGS:
        return MemoryConfig(memory)
    down, across = (1, 1, *layout.shard_grid)[-2:]
    # MLIR prints some lines of cores as rectangles.
    grid = line_grid(layout.sharding, down * across) or (down, across)
    return MemoryConfig(memory, layout.sharding, grid if layout.shard_grid else None)


def read_spec(tensor: Tensor, chip: Chip, cores: int = 0) -> TensorSpec:
    """Return a tensor as its file stores it. A trace gives no grid, but a number of `cores`."""
    if tensor.layout is None:
        return TensorSpec(tensor.held_shape, tensor.dtype)
    stored = TensorSpec(tensor.shape, tensor.dtype, tiled=bool(tensor.layout.block))
    config = read_memory_config(tensor.layout)
    if config.sharding != INTERLEAVED and config.grid is None:
        if config.memory == DRAM:
            grid = line_grid(config.sharding, chip.dram_banks) or (chip.dram_banks, 1)
            config = config._replace(grid=grid)
        elif cores:
            grid = line_grid(config.sharding, cores) or block_grid(stored.tiles, cores)
            config = config._replace(grid=grid)
    return stored.with_memory_config(config, chip)
