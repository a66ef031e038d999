"""The sliding window of a conv or a pool, from whatever its file says of it."""

from math import prod
from typing import NamedTuple

from placesim.integers import ceil_div, round_up
from placesim.ir import ConvDims, Op
from placesim.targets.tenstorrent.storage import TILE, Shape

CHANNEL_STEP = 8
"""The channels of a pixel in rows are a multiple of this, as a row of bf16 is of L1's 16 bytes."""


class Axis(NamedTuple):
    """The height or the width of a sliding window."""

    size: int
    out: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    spread: int = 1
    """The stride of a transposed conv, whose halo puts zeros between the values."""

    @property
    def stored(self) -> int:
        """The input positions that hold values."""
        return self.size if self.spread == 1 else ceil_div(self.out, self.spread)

    @property
    def reach(self) -> int:
        """The number of input positions that one output spans."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def padded(self) -> int:
        """The size of the input with the same padding on both sides."""
        lacking = (self.out - 1) * self.stride + self.reach - self.size
        return self.size + round_up(max(lacking, 0), 2)

    def cut(self, out: int) -> "Axis":
        """Return the part of the axis that gives so many outputs."""
        out = min(out, self.out)
        return self._replace(size=min((out - 1) * self.stride + self.reach, self.size), out=out)


class Window(NamedTuple):
    """A conv or a pool over images. TT-NN runs a grouped conv with dense weights."""

    batch: int
    height: Axis
    width: Axis
    in_channels: int
    out_channels: int
    depth: Axis | None = None
    """The third axis of a conv3d. Its outputs count in `batch`, and its taps in `in_channels`."""
    is_depthwise: bool = False
    """It is a depthwise conv1d without a bias, the only grouped conv with a kernel of its own."""

    @property
    def input_shape(self) -> Shape:
        """The flat shape of the input, with a row for each pixel."""
        return 1, 1, self.batch * self.height.stored * self.width.stored, self.in_channels

    @property
    def output_shape(self) -> Shape:
        """The flat shape of the output, with a row for each pixel."""
        return 1, 1, self.batch * self.height.out * self.width.out, self.out_channels

    @property
    def weight_shape(self) -> Shape:
        """The shape of the weights as one matrix."""
        taps = self.height.kernel * self.width.kernel
        return 1, 1, taps * (TILE if self.is_depthwise else self.in_channels), self.out_channels

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a plain matmul."""
        axes = filter(None, (self.height, self.width, self.depth))
        return all(a.kernel == a.stride == a.spread == 1 and a.size == a.out for a in axes)

    def count_halo_rows(self, rows: int) -> int:
        """Return the input pixels that a run of so many output pixels needs, at worst."""
        down, across, line = self.height, self.width, self.width.padded
        rows = min(rows, self.output_shape[2])
        lines = min(ceil_div(rows - 1, across.out), self.batch * down.out - 1)
        images = min(ceil_div(rows - 1, across.out * down.out), self.batch - 1)
        return (
            (rows - 1) * across.stride
            + lines * (down.stride * line - across.out * across.stride)
            + images * (down.padded - down.out * down.stride) * line
            + (down.reach - 1) * line
            + across.reach
        )


def read_window(op: Op, axis: int | None) -> Window | None:
    """Return an op's window, given its channel axis. A pool over a whole image has none."""
    if not (op.inputs[0].elements and op.outputs[0].elements):
        return None
    if isinstance(op.dims, ConvDims):
        return _read_conv_window(op, op.dims) if op.dims.macs else None
    x, out = op.inputs[0].shape, op.outputs[0].shape
    given = [_read_sizes(op, key) for key in ("batch_size", "input_height", "input_width")]
    size: Shape
    made: Shape
    if all(given) and out:  # TTNN's pools are flat.
        batch, size, channels = given[0][0], (given[1][0], given[2][0]), out[-1]
        pixels = max(prod(out[:-1]) // batch, 1)
        down = min(ceil_div(size[0], (*_read_sizes(op, "strides"), 1)[0]), pixels)
        made = down, pixels // down
    elif axis is not None and len(x) == len(out) > 2:
        batch, channels = x[0], x[axis]
        size, made = ((1, *s[1:axis], *s[axis + 1 :])[-2:] for s in (x, out))
    else:
        return None
    kernel = tuple(n for n in _read_sizes(op, "kernel_sizes", "kernel_shape") if n > 1)
    height, width = _read_axes(op, size, made, (kernel * 2)[:2] or tuple(map(ceil_div, size, made)))
    return Window(batch, height, width, channels, channels) if prod(made) > 1 else None


def _read_conv_window(op: Op, dims: ConvDims) -> Window:
    """Return a conv's window. TT-NN runs a conv1d on an image that is one pixel high."""
    axes = _read_axes(op, dims.in_size, dims.out_size, dims.kernel)
    if dims.transposed:  # A plain conv over an input with zeros put in between.
        axes = [
            Axis(a.out + a.reach - 1, a.out, a.kernel, 1, a.dilation, max(round(a.out / a.size), 1))
            for a in axes
        ]
    *depths, height, width = axes if len(axes) > 1 else [Axis(1, 1), *axes]
    batch = dims.batch * prod(each.out for each in depths)
    channels = dims.in_channels * prod(each.kernel for each in depths)
    window = Window(batch, height, width, channels, dims.out_channels, (None, *depths)[-1])
    is_line = height.size == height.kernel == 1 and not (depths or window.is_pointwise)
    is_own = dims.groups == channels == dims.out_channels and len(op.inputs) < 3
    return window._replace(is_depthwise=is_line and is_own and not dims.transposed)


def _read_axes(op: Op, sizes: Shape, outs: Shape, kernel: Shape) -> list[Axis]:
    strides = _read_sizes(op, "strides", "stride")
    if len(strides) != len(sizes):
        strides = tuple(max(round(size / out), 1) for size, out in zip(sizes, outs, strict=True))
    gaps = _read_sizes(op, "dilation", "dilations")
    gaps = gaps if len(gaps) == len(sizes) else (1,) * len(sizes)
    return [Axis(*each) for each in zip(sizes, outs, kernel, strides, gaps, strict=True)]


def _read_sizes(op: Op, *keys: str) -> Shape:
    value = next((op.attrs[key] for key in keys if key in op.attrs), ())
    parts = value if isinstance(value, tuple) else (value,)
    return tuple(part for part in parts if type(part) is int and part > 0)
