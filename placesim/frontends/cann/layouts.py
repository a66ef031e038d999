"""CANN's tensor formats, between a logical shape and the shape that the device holds."""

from functools import cache
from math import prod

from placesim.ir import Layout
from placesim.ir.dtypes import DTYPES
from placesim.names import by_name

ND, NZ, NC1HWC0, FRACTAL_Z = ("ND", "FRACTAL_NZ", "NC1HWC0", "FRACTAL_Z")
FRACTAL_ROWS = 16
BLOCK_BYTES = 32
"""The unit of a core's buffers, and the usual width of a fractal."""

Shape = tuple[int, ...]

_SAME = by_name({"NZ": NZ, "5HD": NC1HWC0, "FZ": FRACTAL_Z, "FRACZ": FRACTAL_Z})
# What the framework takes for ND, unless it is told to be strict.
PLAIN = (ND, "NCHW", "NHWC", "NCL", "NCDHW", "DHWCN")
# The axes of NCHW, in the formats that order them otherwise.
_AS_NCHW = {
    "NHWC": (0, 3, 1, 2),
    "NDHWC": (0, 4, 1, 2, 3),
    "HWCN": (3, 2, 0, 1),
    "DHWCN": (4, 3, 0, 1, 2),
}


def format_name(text: str) -> str:
    """Normalise a format's name: 'FORMAT_NC1HWC0:1', with its sub-format, becomes 'NC1HWC0'."""
    name = text.strip().upper().removeprefix("FORMAT_").partition(":")[0]
    return _SAME.get(name, name or ND)


def usual_c0(dtype: str) -> int:
    """Return how many elements of a dtype fill one block."""
    return 8 * BLOCK_BYTES // DTYPES[dtype].bits


@cache
def layout_of(name: str, rank: int, c0: int, channels: int = 1) -> Layout:
    """Return a format's layout. `channels` is the axis that C0 cuts, in an image or a filter.

    A filter's output channels are first, or last if its input channels are next to last.
    """
    if name == NZ:
        return Layout(format=name, block=(FRACTAL_ROWS, c0))
    if name == NC1HWC0:
        order = sorted(range(rank), key=channels.__eq__)
        return Layout(format=name, order=tuple(order), block=(c0,))
    if name == FRACTAL_Z:
        last = (rank - 1 if channels == rank - 2 > 1 else 0, channels)
        order = [axis for axis in range(rank) if axis not in last]
        return Layout(format=name, order=(*order, *last), block=(FRACTAL_ROWS, c0))
    return Layout(format=name)


def device_shape(shape: Shape, layout: Layout) -> Shape:
    """Return the shape in which the device stores a tensor, as a profiler shows it."""
    padded, c0 = layout.padded_shape(shape), (1, *layout.block)[-1]
    if layout.format == NZ:
        *outer, rows, columns = padded
        return (*outer, columns // c0, rows // FRACTAL_ROWS, FRACTAL_ROWS, c0)
    if layout.format == NC1HWC0:
        return (padded[0], padded[-1] // c0, *padded[1:-1], c0)
    if layout.format == FRACTAL_Z:
        *kernel, outputs, inputs = padded
        return (inputs // c0 * prod(kernel), outputs // FRACTAL_ROWS, FRACTAL_ROWS, c0)
    return shape


def logical(shape: Shape, name: str) -> tuple[Shape, Layout]:
    """Return the logical, channels-first shape and the layout for a profiler's shape.

    Padding cannot be told from data. A filter comes back as 1 x 1, with its kernel's positions
    among its input channels. A shape that is not of its format, as a scalar's is not, stays as it
    is.
    """
    rank, c0 = len(shape), max((1, *shape)[-1], 1)
    if name.startswith(NZ) and rank >= 4:
        *outer, across, down, rows, _ = shape
        return (*outer, down * rows, across * c0), layout_of(NZ, rank - 2, c0)
    if (name, rank) == (NC1HWC0, 5):
        return (shape[0], shape[1] * c0, *shape[2:4]), layout_of(name, 4, c0)
    if (name, rank) == ("NDC1HWC0", 6):
        return (shape[0], shape[2] * c0, shape[1], *shape[3:5]), layout_of(NC1HWC0, 5, c0)
    if name.startswith(FRACTAL_Z) and rank == 4:
        return (shape[1] * shape[2], shape[0] * c0, 1, 1), layout_of(FRACTAL_Z, 4, c0)
    return shape, Layout(format=ND)


def channels_first(shape: Shape, name: str) -> Shape:
    """Return the shape of a plain image or filter with its axes as in NCHW."""
    axes = _AS_NCHW.get(name, ())
    return tuple(shape[axis] for axis in axes) if len(axes) == len(shape) else shape
