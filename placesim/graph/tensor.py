"""Tensors: a logical shape and dtype, and what is known of how they are stored."""

import math
from dataclasses import dataclass

from placesim.errors import PlacesimError, unknown_name
from placesim.graph.dtypes import DTYPES

MAX_RANK = 16
MAX_ELEMENTS = 2**60


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """How a device stores a tensor. Empty fields mean the plain, row-major case."""

    order: tuple[int, ...] = ()
    """The axes from outermost to innermost."""
    block: tuple[int, ...] = ()
    """The innermost axes are padded to multiples of these sizes."""
    memory: str | None = None
    shard_grid: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if sorted(self.order) != list(range(len(self.order))):
            raise PlacesimError("a layout's order must name each axis once, from 0")
        if any(size < 1 for size in (*self.block, *self.shard_grid)):
            raise PlacesimError("a layout's block and shard grid need sizes of at least 1")

    def padded_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """`shape` in storage order, rounded up to whole blocks."""
        sizes = [shape[axis] for axis in self.order] if self.order else list(shape)
        sizes = [1] * (len(self.block) - len(sizes)) + sizes
        block = (1,) * (len(sizes) - len(self.block)) + self.block
        return tuple(-(-size // step) * step for size, step in zip(sizes, block, strict=True))


@dataclass(frozen=True, slots=True, kw_only=True)
class Compression:
    """A weight that is stored smaller than its dtype says."""

    schemes: tuple[str, ...]
    """Any of palette, sparse, affine, blockwise and cast."""
    stored_bytes: int
    """Indices, tables, masks and scales together."""

    def __post_init__(self) -> None:
        if not 0 <= self.stored_bytes <= MAX_ELEMENTS:
            raise PlacesimError(f"stored_bytes of {self.stored_bytes} is out of range")


@dataclass(frozen=True, slots=True)
class Tensor:
    """A value that flows between ops, or a constant. Its name identifies it in a graph."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    constant: bool = False
    strides: tuple[int, ...] | None = None
    """In elements. None means contiguous."""
    layout: Layout | None = None
    compression: Compression | None = None
    dynamic: bool = False
    """The true shape is known only at run time, and `shape` stands in for it."""

    def __post_init__(self) -> None:
        rank = len(self.shape)
        if self.dtype not in DTYPES:
            raise unknown_name("dtype", self.dtype, DTYPES)
        if rank > MAX_RANK:
            raise PlacesimError(f"tensor '{self.name}' has rank {rank}; the limit is {MAX_RANK}")
        if min(self.shape, default=0) < 0:
            raise PlacesimError(f"tensor '{self.name}' has a negative dimension")
        if math.prod(size or 1 for size in self.shape) > MAX_ELEMENTS:
            raise PlacesimError(f"tensor '{self.name}' has more than 2^60 elements")
        if self.strides is not None and len(self.strides) != rank:
            raise PlacesimError(f"tensor '{self.name}' needs one stride for each axis")
        if self.layout and len(self.layout.order) not in (0, rank):
            raise PlacesimError(f"tensor '{self.name}' has a layout of another rank")

    @property
    def elements(self) -> int:
        """How many values the tensor holds."""
        return math.prod(self.shape)

    @property
    def logical_bytes(self) -> int:
        """The size when dense and unpadded."""
        return DTYPES[self.dtype].size_bytes(self.elements)

    @property
    def stored_bytes(self) -> int:
        """The size as kept: compressed, padded by its layout, or less its broadcast axes."""
        if self.compression:
            return self.compression.stored_bytes
        shape = self.shape
        if self.strides:
            shape = tuple(n if step else 1 for n, step in zip(shape, self.strides, strict=True))
        if self.layout:
            shape = self.layout.padded_shape(shape)
        return DTYPES[self.dtype].size_bytes(math.prod(shape))
