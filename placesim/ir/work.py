"""The named dimensions of multiply-accumulate operators, read off their operands."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod

from placesim.errors import PlacesimError
from placesim.formatting import format_shape
from placesim.ir.dims import AttentionDims, ConvDims, Dims, MatmulDims
from placesim.ir.op import Attribute
from placesim.ir.tensor import MAX_ELEMENTS

Shape = tuple[int, ...]
_WINDOW = ("dilations", "kernel_sizes", "strides")


@dataclass(frozen=True, slots=True)
class Call:
    """An op's operand shapes by parameter, its settings and its first output's shape."""

    operands: tuple[tuple[str, Shape], ...]
    attrs: Mapping[str, Attribute]
    out: Shape
    guessed: bool = False
    """Some of the sizes only stand in for ones that are known at run time."""

    def shape(self, role: str, least_rank: int = 1) -> Shape:
        """The shape of a required operand."""
        shapes = [shape for name, shape in self.operands if name == role]
        if not shapes or len(shapes[0]) < least_rank:
            raise PlacesimError(f"needs an operand '{role}' of rank {least_rank} or more")
        return shapes[0]


def dims_of(operator: str, call: Call) -> Dims | None:
    """The dimensions of an op whose operands have MIL's roles and axis order, if it has any."""
    rule = _RULES.get(operator)
    return rule(call) if rule else None


def check_window(kind: str, attrs: Mapping[str, Attribute]) -> None:
    """Refuse the settings of a conv or a pool that no window can have."""
    for key in _WINDOW if kind in ("conv", "pool") else ():
        given = attrs.get(key, ())
        for size in given if isinstance(given, tuple) else (given,):
            if not isinstance(size, int) or not 0 < size <= MAX_ELEMENTS:
                raise PlacesimError(f"its '{key}' cannot be {str(size)[:40]}")


def _conv(call: Call, transposed: bool = False) -> ConvDims:
    x, weight, groups = call.shape("x", 3), call.shape("weight", 3), call.attrs.get("groups", 1)
    if len(call.out) != len(x) or not isinstance(groups, int):
        raise PlacesimError("its output's rank or its groups do not fit its input")
    channels = weight[0] if transposed else weight[1] * groups
    if channels != x[1] and not call.guessed:
        raise PlacesimError(f"weight {format_shape(weight)} does not fit input {format_shape(x)}")
    return ConvDims(
        batch=x[0],
        in_channels=channels,
        out_channels=call.out[1],
        in_size=x[2:],
        out_size=call.out[2:],
        kernel=weight[2:],
        groups=groups,
        transposed=transposed,
    )


def _linear(call: Call) -> MatmulDims:
    x, weight = call.shape("x"), call.shape("weight", 2)
    return MatmulDims(batch=1, m=prod(x[:-1]), k=weight[1], n=weight[0])


def _matmul(call: Call) -> MatmulDims:
    x, y = call.shape("x"), call.shape("y")
    rows, k = (1, x[0]) if len(x) == 1 else x[-2:]
    if len(x) > 1 and call.attrs.get("transpose_x"):
        rows, k = k, rows
    depth, n = (y[0], 1) if len(y) == 1 else y[-2:]
    if len(y) > 1 and call.attrs.get("transpose_y"):
        depth, n = n, depth
    if depth != k and not call.guessed:
        raise PlacesimError(f"{format_shape(x)} cannot be multiplied by {format_shape(y)}")
    return MatmulDims(batch=prod(call.out) // max(rows * n, 1), m=rows, k=k, n=n)


def _einsum(call: Call) -> MatmulDims:
    # MIL allows one pattern, [..., C, H, W1] x [..., W1, H, W2] -> [..., C, H, W2].
    first = call.shape("values", 3)
    if len(call.out) < 3:
        raise PlacesimError("needs an output of rank 3 or more")
    *outer, m, heads, n = call.out
    return MatmulDims(batch=prod(outer) * heads, m=m, k=first[-1], n=n)


def contraction(equation: str, shapes: Sequence[Shape]) -> MatmulDims:
    """The product that an einsum of two operands stands for, such as 'bik,bkj->bij'."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != 2 or len(shapes) != 2:
        raise PlacesimError(f"'{equation}' is not a product of two operands")
    left, right = (lettered(term, shape) for term, shape in zip(terms, shapes, strict=True))
    sizes = {axis: max(left.get(axis, 0), right.get(axis, 0)) for axis in left | right}
    shared = left.keys() & right.keys()
    summed = {axis for axis in shared if axis.isalpha() and not (arrow and axis in result)}
    groups = (shared - summed, left.keys() - shared, summed, right.keys() - shared)
    batch, m, k, n = (prod(sizes[axis] for axis in group) for group in groups)
    return MatmulDims(batch=batch, m=m, k=k, n=n)


def lettered(term: str, shape: Shape) -> dict[str, int]:
    """Sizes by letter. The axes of an ellipsis are numbered from the right."""
    before, ellipsis, after = term.partition("...")
    hidden = len(shape) - len(before + after)
    if hidden < 0 or (hidden and not ellipsis):
        raise PlacesimError(f"'{term}' does not name the axes of {format_shape(shape)}")
    return dict(zip([*before, *map(str, range(hidden, 0, -1)), *after], shape, strict=True))


def _attention(call: Call) -> AttentionDims:
    query, key, value = (call.shape(role, 2) for role in ("query", "key", "value"))
    return AttentionDims(
        batch=prod(query[:-2]),
        queries=query[-2],
        keys=key[-2],
        key_size=query[-1],
        value_size=value[-1],
    )


def _recurrent(call: Call) -> MatmulDims:
    steps, batch, features = call.shape("x", 3)[:3]
    gates, hidden = call.shape("weight_hh", 2)[:2]
    directions = 2 if call.attrs.get("direction") == "bidirectional" else 1
    return MatmulDims(batch=steps * directions, m=batch, k=features + hidden, n=gates)


_RULES: dict[str, Callable[[Call], Dims]] = {
    "conv": _conv,
    "conv_quantized": _conv,
    "conv_transpose": lambda call: _conv(call, transposed=True),
    "linear": _linear,
    "matmul": _matmul,
    "einsum": _einsum,
    "scaled_dot_product_attention": _attention,
    "gru": _recurrent,
    "lstm": _recurrent,
    "rnn": _recurrent,
}
