"""The named dimensions of multiply-accumulate ops, whatever order their source used."""

from dataclasses import dataclass
from math import prod

from placesim.errors import PlacesimError

MAX_MACS = 2**90


def _check(macs: int, *sizes: int) -> None:
    if min(sizes) < 0 or macs > MAX_MACS:
        raise PlacesimError("a dimension is negative or absurdly large")


@dataclass(frozen=True, slots=True, kw_only=True)
class ConvDims:
    """A convolution. The tuples have one entry for each spatial axis, with width last."""

    batch: int
    in_channels: int
    out_channels: int
    in_size: tuple[int, ...]
    out_size: tuple[int, ...]
    kernel: tuple[int, ...]
    groups: int = 1
    transposed: bool = False
    passes: int = 1
    """How many convolutions of this size the op runs. A backward op runs one for each gradient."""

    def __post_init__(self) -> None:
        if not 0 < len(self.kernel) == len(self.in_size) == len(self.out_size):
            raise PlacesimError("the kernel, input and output differ in their spatial axes")
        if self.groups < 1 or self.in_channels % self.groups:
            raise PlacesimError(
                f"{self.in_channels} input channels do not divide into {self.groups} groups"
            )
        spatial = (*self.in_size, *self.out_size, *self.kernel)
        _check(self.macs, self.batch, self.in_channels, self.out_channels, self.passes, *spatial)

    @property
    def macs(self) -> int:
        """Multiply-accumulates, without bias."""
        positions = prod(self.in_size if self.transposed else self.out_size)
        weights = self.in_channels // self.groups * self.out_channels * prod(self.kernel)
        return self.passes * self.batch * positions * weights


@dataclass(frozen=True, slots=True, kw_only=True)
class MatmulDims:
    """`batch` products of an m x k and a k x n matrix."""

    batch: int
    m: int
    k: int
    n: int

    def __post_init__(self) -> None:
        _check(self.macs, self.batch, self.m, self.k, self.n)

    @property
    def macs(self) -> int:
        """Multiply-accumulates, without bias."""
        return self.batch * self.m * self.k * self.n


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionDims:
    """Scaled dot-product attention. `batch` counts heads too."""

    batch: int
    queries: int
    keys: int
    key_size: int
    value_size: int

    def __post_init__(self) -> None:
        _check(self.macs, self.batch, self.queries, self.keys, self.key_size, self.value_size)

    @property
    def scores(self) -> int:
        """How many query-key pairs go through the softmax."""
        return self.batch * self.queries * self.keys

    @property
    def macs(self) -> int:
        """Multiply-accumulates of both matmuls."""
        return self.scores * (self.key_size + self.value_size)


Dims = ConvDims | MatmulDims | AttentionDims
