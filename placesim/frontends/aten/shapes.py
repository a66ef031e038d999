"""The shape rules of aten ops. `inference` says which op follows which."""

from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from math import ceil, floor, prod
from typing import Any

from placesim.errors import PlacesimError
from placesim.formatting import format_shape
from placesim.frontends.aten.calls import Call
from placesim.integers import ceil_div
from placesim.ir.tensor import check_rank

Shape = tuple[int, ...]
Args = Mapping[str, Any]
Results = list[Shape | tuple[Shape, str]]
"""Each result's shape, with its dtype where that is not the op's."""

_MOST_PARTS = 100_000


def broadcast(*shapes: Shape) -> Shape:
    """The shape that operands broadcast to."""
    sizes = []
    for column in zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1):
        if len(others := set(column) - {1}) > 1:
            raise PlacesimError(f"{' and '.join(map(format_shape, shapes))} do not broadcast")
        sizes.append(others.pop() if others else 1)
    return tuple(reversed(sizes))


def x_of(call: Call) -> Shape:
    shape: Shape = (call.args.get("x") or call.args["_x"]).shape
    return shape


def replaced(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with `sizes` in the place of one axis."""
    axis = range(len(shape))[axis]
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def inserted(shape: Shape, axis: int, size: int) -> Shape:
    axis = range(len(shape) + 1)[axis]
    return (*shape[:axis], size, *shape[axis:])


def _whole(values: Sequence[Any]) -> list[int]:
    """One size for each axis. A text or a list among them would be repeated, not multiplied."""
    check_rank(len(values))
    if not all(isinstance(value, int) for value in values):
        raise TypeError
    return list(values)


def _each(args: Args, key: str, count: int, default: int) -> list[int]:
    given = args.get(key) or [default]
    values = _whole(given if isinstance(given, list) else [given])
    return values * count if len(values) == 1 else values


def _windows(args: Args, sizes: Shape, kernel: Shape | list[int]) -> Shape:
    """How many places a window has along each axis."""
    if args.get("padding") == "same":
        return sizes
    args = {**args, "padding": 0} if args.get("padding") == "valid" else args
    steps, pads = _each(args, "strides", len(sizes), 1), _each(args, "padding", len(sizes), 0)
    gaps, places = _each(args, "dilations", len(sizes), 1), []
    for size, width, step, pad, gap in zip(sizes, kernel, steps, pads, gaps, strict=True):
        room = size + 2 * pad - gap * (width - 1) - 1
        count = (room + (step - 1) * bool(args.get("ceil_mode"))) // step + 1
        places.append(count - (bool(args.get("ceil_mode")) and (count - 1) * step >= size + pad))
    return tuple(places)


def conv(call: Call) -> Results:
    args, x, weight = call.args, x_of(call), call.args["weight"].shape
    rank = len(weight) - 2
    if not (args.get("transposed") or call.name.startswith("conv_transpose")):
        return [(*x[: -rank - 1], weight[0], *_windows(args, x[-rank:], weight[2:]))]
    defaults = {"strides": 1, "padding": 0, "dilations": 1, "output_padding": 0}
    settings = (_each(args, key, rank, default) for key, default in defaults.items())
    sizes = (
        (size - 1) * step - 2 * pad + gap * (width - 1) + extra + 1
        for size, width, step, pad, gap, extra in zip(x[-rank:], weight[2:], *settings, strict=True)
    )
    return [(*x[: -rank - 1], weight[1] * int(args.get("groups", 1)), *sizes)]


def conv_backward(call: Call) -> Results:
    shapes = (x_of(call), call.args["weight"].shape, call.args["grad"].shape[1:2])
    return [shape for shape, wanted in zip(shapes, call.args["mask"], strict=True) if wanted]


def matmul(call: Call) -> Results:
    x, y = x_of(call), call.args["y"].shape
    if x[-1] != y[-2:][0]:
        raise PlacesimError(f"{format_shape(x)} cannot be multiplied by {format_shape(y)}")
    return [(*broadcast(x[:-2], y[:-2]), *x[-2:-1], *y[1:][-1:])]


def pool(call: Call) -> Results:
    x, rank = x_of(call), int(call.name.partition("pool")[2][0])
    if "sizes" in call.args:
        sizes = tuple(_each(call.args, "sizes", rank, 1))
    else:
        kernel = _each(call.args, "kernel_sizes", rank, 1)
        args = {**call.args, "strides": call.args.get("strides") or kernel}
        sizes = _windows(args, x[-rank:], kernel)
    out = (*x[:-rank], *sizes)
    with_indices = call.name.endswith("indices") or call.name.startswith("adaptive_max")
    return [out, (out, "int64")] if with_indices else [out]


def reduce(call: Call) -> Results:
    x = x_of(call)
    given = call.args.get("axes", [])
    axes = {range(max(len(x), 1))[axis] for axis in (given if isinstance(given, list) else [given])}
    kept = ([1] if call.args.get("keep_dims") else [] for _ in x)
    parts = (keep if not axes or at in axes else [x[at]] for at, keep in enumerate(kept))
    out = tuple(size for part in parts for size in part)
    if call.name in ("max", "min") and axes:
        return [out, (out, "int64")]
    return [out, out] if call.name in ("std_mean", "var_mean") else [out]


def norm(call: Call) -> Results:
    """The result, and for the native forms the statistics that the backward op needs."""
    x, args = x_of(call), call.args
    if "native" not in call.name:
        return [x]
    if "normalized" in args:
        statistics = (*x[: -len(args["normalized"])], *[1] * len(args["normalized"]))
    else:
        statistics = (x[0], args["groups"]) if "groups" in args else x[1:2]
    return [x, (statistics, "fp32"), (statistics, "fp32")]


def norm_backward(call: Call) -> Results:
    x = x_of(call)
    weights = tuple(call.args.get("normalized", x[1:2]))
    mask = list(call.args.values())[-1]
    return [shape for shape, wanted in zip((x, weights, weights), mask, strict=True) if wanted]


def upsample(call: Call) -> Results:
    x = x_of(call)
    if "sizes" in call.args:
        return [(*x[:2], *call.args["sizes"])]
    scales = list(call.args.values())[-1]
    return [(*x[:2], *(floor(size * float(by)) for size, by in zip(x[2:], scales, strict=True)))]


def index(call: Call) -> Results:
    x, axis, used, shapes = x_of(call), 0, list[int](), []
    for index in call.args["indices"]:
        is_mask = index is not None and index.dtype in ("bool", "uint8")
        covered = len(index.shape) if is_mask else 1
        if index is not None:
            used += range(axis, axis + covered)
            shapes.append((index.elements,) if is_mask else index.shape)
        axis += covered
    rest = [size for at, size in enumerate(x) if at not in used]
    # The indexed axes stay in place if they are neighbours, and otherwise come first.
    place = used[0] if used[-1] - used[0] == len(used) - 1 else 0
    return [(*rest[:place], *broadcast(*shapes), *rest[place:])]


def concat(call: Call) -> Results:
    shapes, axis = [each.shape for each in call.args["values"]], call.args.get("axis", 0)
    shapes = [shape for shape in shapes if shape != (0,)] or shapes
    return [replaced(shapes[0], axis, sum(shape[axis] for shape in shapes))]


def split(call: Call) -> Results:
    x, axis = x_of(call), call.args.get("axis", 0)
    sizes = 1 if call.name == "unbind" else call.args["sizes"]
    if not isinstance(sizes, list):
        step = ceil_div(x[axis], sizes) if call.name == "chunk" else sizes
        if x[axis] > step * _MOST_PARTS:
            raise PlacesimError(f"it makes more than the limit of {_MOST_PARTS:,} parts")
        sizes = [min(step, x[axis] - start) for start in range(0, x[axis], step)]
    return [
        replaced(x, axis) if call.name == "unbind" else replaced(x, axis, size) for size in sizes
    ]


def pad(call: Call) -> Results:
    x, pads = x_of(call), call.args["padding"]
    added = [sum(pads[at : at + 2]) for at in range(0, len(pads), 2)]
    return [tuple(map(sum, zip_longest(reversed(x), added, fillvalue=0)))[::-1]]


def reshape(call: Call) -> Results:
    sizes = _whole(call.args["sizes"])
    return [tuple(prod(x_of(call)) // -prod(sizes) if size == -1 else size for size in sizes)]


def spread(call: Call, join: Callable[[int, int], int]) -> Results:
    axes = zip_longest(reversed(x_of(call)), reversed(_whole(call.args["sizes"])), fillvalue=1)
    return [tuple(join(old, new) for old, new in axes)[::-1]]


def sliced(call: Call) -> Results:
    x, axis = x_of(call), call.args.get("axis", 0)
    taken = range(x[axis])[slice(*(call.args.get(key) for key in ("begin", "end", "step")))]
    return [replaced(x, axis, len(taken))]


def squeeze(call: Call) -> Results:
    x = x_of(call)
    axes = _each(call.args, "axis", 1, 0) if "axis" in call.args else range(len(x))
    gone = {axis % max(len(x), 1) for axis in axes}
    return [tuple(size for at, size in enumerate(x) if size != 1 or at not in gone)]


def transpose(call: Call) -> Results:
    x, first, second = x_of(call), call.args.get("first", 0), call.args.get("second", -1)
    return [replaced(replaced(x, first, x[second]), second, x[first])]


def im2col(call: Call) -> Results:
    x, kernel = x_of(call), _whole(call.args["kernel_sizes"])
    return [(*x[:-3], x[-3] * prod(kernel), prod(_windows(call.args, x[-2:], kernel)))]


def col2im(call: Call) -> Results:
    x, kernel = x_of(call), _whole(call.args.get("kernel_sizes") or call.args["arg2"])
    return [(*x[:-2], x[-2] // prod(kernel), *call.args["sizes"])]


def cudnn_rnn(call: Call) -> Results:
    args = call.args
    width = (args["projected"] or args["hidden"]) * (2 if args["bidirectional"] else 1)
    cell = args["initial_c"].shape if "initial_c" in args else (0,)
    return [(*x_of(call)[:-1], width), args["initial_h"].shape, cell, ((0,), "uint8")]


def topk(call: Call) -> Results:
    out = replaced(x_of(call), call.args.get("axis", -1), call.args["k"])
    return [out, (out, "int64")]


def loss(call: Call) -> Results:
    out = () if call.args.get("reduction", 1) else call.args["y"].shape
    return [out, ()] if call.name.endswith("_forward") else [out]


def unfold(call: Call) -> Results:
    x, (axis, length, step) = x_of(call), (call.args[key] for key in ("axis", "length", "step"))
    return [(*replaced(x, axis, (x[axis] - length) // step + 1), length)]


def pixel_shuffle(call: Call) -> Results:
    (*batch, channels, height, width), by = x_of(call), call.args["factor"]
    if call.name == "pixel_shuffle":
        return [(*batch, channels // by**2, height * by, width * by)]
    return [(*batch, channels * by**2, height // by, width // by)]


def arange(call: Call) -> Results:
    bounds = [call.args[key] for key in ("x", "y", "arg2") if key in call.args]
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    shape = (ceil((end - start) / step),)
    return [shape if "dtype" in call.args or float in map(type, bounds) else (shape, "int64")]
