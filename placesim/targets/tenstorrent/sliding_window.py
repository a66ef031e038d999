"""The sliding window of a conv or a pool, from whatever its file says of it."""

from math import prod

from placesim.integers import ceil_div
from placesim.ir import ConvDims, Op
from placesim.targets.tenstorrent.conv import Axis, Window
from placesim.targets.tenstorrent.storage import Shape


def window_of(op: Op, axis: int | None) -> Window | None:
    """`axis` is that of the channels. A pool over a whole image is a reduction, and has none."""
    if not (op.inputs[0].elements and op.outputs[0].elements):
        return None
    if isinstance(op.dims, ConvDims):
        return _of_conv(op, op.dims) if op.dims.macs else None
    x, out = op.inputs[0].shape, op.outputs[0].shape
    given = [_counts(op, key) for key in ("batch_size", "input_height", "input_width")]
    size: Shape
    made: Shape
    if all(given) and out:  # TTNN's pools are flat.
        batch, size, channels = given[0][0], (given[1][0], given[2][0]), out[-1]
        pixels = max(prod(out[:-1]) // batch, 1)
        down = min(ceil_div(size[0], (*_counts(op, "strides"), 1)[0]), pixels)
        made = down, pixels // down
    elif axis is not None and len(x) == len(out) > 2:
        batch, channels = x[0], x[axis]
        size, made = ((1, *s[1:axis], *s[axis + 1 :])[-2:] for s in (x, out))
    else:
        return None
    kernel = tuple(n for n in _counts(op, "kernel_sizes", "kernel_shape") if n > 1)
    height, width = _axes(op, size, made, (kernel * 2)[:2] or tuple(map(ceil_div, size, made)))
    return Window(batch, height, width, channels, channels) if prod(made) > 1 else None


def _of_conv(op: Op, dims: ConvDims) -> Window:
    """One axis is a height. A third adds to the batch, and its taps to the channels."""
    axes = _axes(op, dims.in_size, dims.out_size, dims.kernel)
    if dims.transposed:  # A plain conv over an input with zeros put in between.
        axes = [Axis(a.out + a.reach - 1, a.out, a.kernel, 1, a.dilation) for a in axes]
    *depths, height, width = axes if len(axes) > 1 else [*axes, Axis(1, 1)]
    batch = dims.batch * prod(each.out for each in depths)
    channels = dims.in_channels * prod(each.kernel for each in depths)
    return Window(batch, height, width, channels, dims.out_channels)


def _axes(op: Op, sizes: Shape, outs: Shape, kernel: Shape) -> list[Axis]:
    strides = _counts(op, "strides", "stride")
    if len(strides) != len(sizes):
        strides = tuple(max(round(size / out), 1) for size, out in zip(sizes, outs, strict=True))
    gaps = _counts(op, "dilation", "dilations")
    gaps = gaps if len(gaps) == len(sizes) else (1,) * len(sizes)
    return [Axis(*each) for each in zip(sizes, outs, kernel, strides, gaps, strict=True)]


def _counts(op: Op, *keys: str) -> Shape:
    value = next((op.attrs[key] for key in keys if key in op.attrs), ())
    parts = value if isinstance(value, tuple) else (value,)
    return tuple(part for part in parts if type(part) is int and part > 0)
