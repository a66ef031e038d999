"""Work rules: the named dimensions of a multiply-accumulate operator, read off its operands.

Each rule takes an op's arguments and the shape of its first result.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from placesim.errors import PlacesimError
from placesim.formatting import format_shape
from placesim.ir.dims import AttentionDims, ConvDims, MatmulDims
from placesim.ir.shapes import Arguments, Shape, label_axes


def conv(args: Arguments, out: Shape, transposed: bool = False) -> ConvDims:
    x, weight, groups = args.shape("x", 2), args.shape("weight", 3), args.attrs["groups"]
    if len(out) != len(x) or not isinstance(groups, int):
        raise PlacesimError("its output's rank or its groups do not fit its input")
    if len(x) == len(weight) - 1:  # PyTorch takes a single item without a batch axis.
        x, out = (1, *x), (1, *out)
    channels = weight[0] if transposed else weight[1] * groups
    if channels != x[1] and not args.lenient:
        raise PlacesimError(f"weight {format_shape(weight)} does not fit input {format_shape(x)}")
    return ConvDims(
        batch=x[0],
        in_channels=channels,
        out_channels=out[1],
        in_size=x[2:],
        out_size=out[2:],
        kernel=weight[2:],
        groups=groups,
        transposed=transposed,
    )


def conv_backward(args: Arguments, _: Shape) -> ConvDims:
    """Return the forward dimensions, with a pass for each wanted gradient of input and weight."""
    forward = conv(args, args.shape("grad"), bool(args.attrs["transposed"]))
    return replace(forward, passes=sum(map(bool, args.numbers("mask")[:2])))


def linear(args: Arguments, _: Shape) -> MatmulDims:
    x, weight = args.shape("x", 1), args.shape("weight", 2)
    return MatmulDims(batch=1, m=prod(x[:-1]), k=weight[1], n=weight[0])


def matmul(args: Arguments, out: Shape) -> MatmulDims:
    x, y = args.shape("x", 1), args.shape("y", 1)
    rows, k = (1, x[0]) if len(x) == 1 else x[-2:]
    if len(x) > 1 and args.attrs["transpose_x"]:
        rows, k = k, rows
    depth, n = (y[0], 1) if len(y) == 1 else y[-2:]
    if len(y) > 1 and args.attrs["transpose_y"]:
        depth, n = n, depth
    if depth != k and not args.lenient:
        raise PlacesimError(f"{format_shape(x)} cannot be multiplied by {format_shape(y)}")
    return MatmulDims(batch=prod(out) // max(rows * n, 1), m=rows, k=k, n=n)


def einsum(args: Arguments, _: Shape) -> MatmulDims:
    return contraction(str(args.attrs["equation"]), args.shapes())


def contraction(equation: str, shapes: Sequence[Shape]) -> MatmulDims:
    """Return the matmul that an einsum of two operands stands for, such as 'bik,bkj->bij'."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != 2 or len(shapes) != 2:
        raise PlacesimError(f"'{equation}' is not a product of two operands")
    left, right = (label_axes(term, shape) for term, shape in zip(terms, shapes, strict=True))
    sizes = {axis: max(left.get(axis, 0), right.get(axis, 0)) for axis in left | right}
    shared = left.keys() & right.keys()
    summed = {axis for axis in shared if axis.isalpha() and not (arrow and axis in result)}
    groups = (shared - summed, left.keys() - shared, summed, right.keys() - shared)
    batch, m, k, n = (prod(sizes[axis] for axis in group) for group in groups)
    return MatmulDims(batch=batch, m=m, k=k, n=n)


def attention(args: Arguments, _: Shape) -> AttentionDims:
    query, key, value = (args.shape(role, 2) for role in ("query", "key", "value"))
    return AttentionDims(
        batch=prod(query[:-2]),
        queries=query[-2],
        keys=key[-2],
        key_size=query[-1],
        value_size=value[-1],
    )


def attention_backward(args: Arguments, out: Shape) -> AttentionDims:
    """Return three matmuls over key features, as the scores are recomputed, and two over values."""
    forward = attention(args, out)
    return replace(forward, key_size=3 * forward.key_size, value_size=2 * forward.value_size)


def recurrent(args: Arguments, _: Shape) -> MatmulDims:
    steps, batch, features = args.shape("x", 3)[:3]
    gates, hidden = args.shape("weight_hh", 2)[:2]
    directions = 2 if args.attrs["direction"] == "bidirectional" else 1
    return MatmulDims(batch=steps * directions, m=batch, k=features + hidden, n=gates)
