"""Op kinds: the classes of work that cost models tell apart."""

from dataclasses import dataclass

from placesim.ir.dims import AttentionDims, ConvDims, Dims, MatmulDims


@dataclass(frozen=True, slots=True)
class Kind:
    """The rules by which the work of one kind of op is counted."""

    flops_per_element: int = 0
    dims: type[Dims] | None = None
    """The named dimensions that give its multiply-accumulates."""
    flop_group: str = "other"
    reads_part: bool = False
    """Whether the op reads only as much of an operand as it writes."""


FLOP_GROUPS = ("conv", "matmul", "attention", "other")

KINDS: dict[str, Kind] = {
    "conv": Kind(dims=ConvDims, flop_group="conv"),
    "conv_backward": Kind(dims=ConvDims),
    "matmul": Kind(dims=MatmulDims, flop_group="matmul"),
    "attention": Kind(dims=AttentionDims, flop_group="attention"),
    "recurrent": Kind(dims=MatmulDims),
    "elementwise": Kind(1),
    "activation": Kind(1),
    "transcendental": Kind(1),
    "batch_norm": Kind(2),  # scale and shift, with statistics that are constants
    "norm": Kind(5),  # sum, subtract, square, sum, scale
    "softmax": Kind(5),  # max, subtract, exp, sum, divide
    "reduce": Kind(1),
    "pool": Kind(1),
    "resize": Kind(1),
    "sort": Kind(1),
    "fft": Kind(5),  # for each halving of its length, as FFTW's benchmarks count
    "cast": Kind(),
    "gather": Kind(reads_part=True),
    "scatter": Kind(),
    "update": Kind(),  # writes its second operand into its first, in place
    "slice": Kind(reads_part=True),
    "copy": Kind(),
    "transpose": Kind(),
    "view": Kind(),
    "fill": Kind(reads_part=True),
    "collective": Kind(),
    "unknown": Kind(),
}
