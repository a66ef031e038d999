"""Shape inference, for the sizes that a flexible model writes as `?`.

Models compute shapes from shapes, so small integer tensors are followed by value too.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from math import prod
from typing import Any

from placesim.frontends.mil.values import Value
from placesim.ir.operators import KIND_OF

Sizes = Sequence[int]
_UNKNOWABLE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


@dataclass(frozen=True, slots=True)
class Operands:
    """The operands of one statement, by parameter. Asking for what is unknown raises."""

    values: Mapping[str, list[Value]]
    output: int = 0
    """Which of the statement's outputs is asked about."""

    @property
    def has_stand_in(self) -> bool:
        """Whether the shape or the contents of any operand follow from a stand-in size."""
        passed = (each for part in self.values.values() for each in part)
        return any(each.tensor.dynamic or each.stands_in for each in passed)

    def shape(self, role: str = "x") -> list[int]:
        """The shape of an operand."""
        return list(self.values[role][0].tensor.shape)

    def items(self, role: str, default: Sequence[Any] | None = None) -> list[Any]:
        """The contents of an operand, or `default` if it is not passed."""
        if role not in self.values and default is not None:
            return list(default)
        if any(value.items is None for value in self.values[role]):
            raise LookupError(role)
        items = [item for value in self.values[role] for item in value.items or ()]
        if role != "pad_type" and str in map(type, items):  # A size times a text is a long text.
            raise TypeError(role)
        return items

    def one(self, role: str, default: Any = None) -> Any:
        """The value of a scalar operand."""
        return self.items(role, None if default is None else [default])[0]


def infer_shape(op_type: str, operands: Operands) -> tuple[int, ...] | None:
    """Return the shape of an output, or None where it depends on data or has no rule.

    A stand-in may be too small for the op, so what follows from one is at least 1.
    """
    rule = _BY_TYPE.get(op_type) or _BY_KIND.get(KIND_OF.get(op_type, ""))
    try:
        sizes = tuple(rule(operands)) if rule else None
        if sizes and operands.has_stand_in:
            sizes = tuple(max(size, 1) for size in sizes)
    except _UNKNOWABLE:
        return None
    return sizes if sizes and all(type(size) is int and size >= 0 for size in sizes) else None


def infer_items(op_type: str, operands: Operands) -> tuple[int, ...] | None:
    """The contents of a small integer output, where shapes and constants settle them."""
    rule = _CONTENTS.get(op_type)
    try:
        items = tuple(int(item) for item in rule(operands)) if rule else None
    except _UNKNOWABLE:
        return None
    return items if items and all(abs(item) < 2**63 for item in items) else None


def _broadcast(*shapes: Sizes) -> list[int]:
    columns = zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    return [max(column) for column in columns][::-1]


def _with(shape: Sizes, changes: Mapping[int, int]) -> list[int]:
    sizes = list(shape)
    for axis, size in changes.items():
        sizes[axis] = size
    return sizes


def _without(shape: Sizes, axes: Sizes) -> list[int]:
    dropped = {axis % len(shape) for axis in axes}
    return [size for axis, size in enumerate(shape) if axis not in dropped]


def _windows(o: Operands, kernel: Sizes, channels: int) -> Sizes:
    batch, _, *extent = o.shape()
    ones, pad_type = [1] * len(extent), o.one("pad_type", "valid")
    strides, dilations = o.items("strides", ones), o.items("dilations", ones)
    pads = o.items("pad", [0, 0] * len(extent)) if pad_type == "custom" else [0, 0] * len(extent)
    sizes = [batch, channels]
    for axis, size in enumerate(extent):
        reach = 1 if pad_type.startswith("same") else dilations[axis] * (kernel[axis] - 1) + 1
        room = size + pads[2 * axis] + pads[2 * axis + 1] - reach
        room += strides[axis] - 1 if o.one("ceil_mode", False) else 0
        sizes.append(room // strides[axis] + 1)
    return sizes


def _conv_transpose(o: Operands) -> Sizes:
    (batch, _, *extent), (_, channels, *kernel) = o.shape(), o.shape("weight")
    ones = [1] * len(extent)
    strides, dilations = o.items("strides", ones), o.items("dilations", ones)
    pads, same = o.items("pad", [0, 0] * len(extent)), o.one("pad_type", "valid") == "same"
    sizes = [batch, channels * o.one("groups", 1)]
    for axis, size in enumerate(extent):
        reach = dilations[axis] * (kernel[axis] - 1) + 1 - pads[2 * axis] - pads[2 * axis + 1]
        sizes.append((size - 1) * strides[axis] + (strides[axis] if same else reach))
    return sizes


def _matmul(o: Operands) -> Sizes:
    x, y = o.shape(), o.shape("y")
    rows = [x[-1 if o.one("transpose_x", False) else -2]] if len(x) > 1 else []
    columns = [y[-2 if o.one("transpose_y", False) else -1]] if len(y) > 1 else []
    return [*_broadcast(x[:-2], y[:-2]), *rows, *columns]


def _reshape(o: Operands) -> Sizes:
    x, wanted = o.shape(), o.items("shape")
    sizes = [size or x[axis - len(wanted)] for axis, size in enumerate(wanted)]
    return [prod(x) // -prod(sizes) if size == -1 else size for size in sizes]


def _expand_dims(o: Operands) -> Sizes:
    sizes, axes = o.shape(), o.items("axes")
    rank = len(sizes) + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        sizes.insert(axis, 1)
    return sizes


def _reduce(o: Operands) -> Sizes:
    x = o.shape()
    axes = o.items("axis" if "axis" in o.values else "axes", range(len(x)))
    return _with(x, dict.fromkeys(axes, 1)) if o.one("keep_dims", False) else _without(x, axes)


def _ranges(o: Operands) -> list[range]:
    x = o.shape()
    no = [False] * len(x)
    ranges = []
    for axis, size in enumerate(x):
        begin = None if o.items("begin_mask", no)[axis] else o.items("begin")[axis]
        end = None if o.items("end_mask", no)[axis] else o.items("end")[axis]
        if o.items("squeeze_mask", no)[axis]:
            end = (begin or 0) + 1 or None
        ranges.append(range(size)[begin : end : o.items("stride", [1] * len(x))[axis]])
    return ranges


def _slice_by_index(o: Operands) -> Sizes:
    squeezed = [axis for axis, flag in enumerate(o.items("squeeze_mask", [])) if flag]
    return _without([len(taken) for taken in _ranges(o)], squeezed)


def _slice_by_size(o: Operands) -> Sizes:
    sizes = enumerate(o.items("size"))
    return [o.shape()[axis] - o.items("begin")[axis] if n == -1 else n for axis, n in sizes]


def _concat(o: Operands) -> Sizes:
    axis = o.one("axis")
    total = sum(value.tensor.shape[axis] for value in o.values["values"])
    return _with(o.shape("values"), {axis: total})


def _stack(o: Operands) -> Sizes:
    sizes = o.shape("values")
    sizes.insert(o.one("axis") % (len(sizes) + 1), len(o.values["values"]))
    return sizes


def _split(o: Operands) -> Sizes:
    x, axis = o.shape(), o.one("axis")
    if "split_sizes" in o.values:
        return _with(x, {axis: o.items("split_sizes")[o.output]})
    return _with(x, {axis: x[axis] // o.one("num_splits")})


def _pad(o: Operands) -> Sizes:
    x, pads = o.shape(), o.items("pad")
    pads = [0] * (2 * len(x) - len(pads)) + pads
    return [size + pads[2 * axis] + pads[2 * axis + 1] for axis, size in enumerate(x)]


def _gather(o: Operands) -> Sizes:
    x = o.shape()
    axis = o.one("axis", 0) % len(x)
    return [*x[:axis], *o.shape("indices")[o.one("batch_dims", 0) :], *x[axis + 1 :]]


def _upsample(o: Operands) -> Sizes:
    *outer, height, width = o.shape()
    scales = float(o.one("scale_factor_height", 1)), float(o.one("scale_factor_width", 1))
    return [*outer, int(height * scales[0]), int(width * scales[1])]


def _recurrent(o: Operands) -> Sizes:
    steps, batch, _ = o.shape()
    hidden = o.shape("initial_h")[-1]
    steps = steps if o.one("output_sequence", False) else 1
    return [batch, hidden] if o.output else [steps, batch, hidden]


def _same(o: Operands) -> Sizes:
    return o.shape()


def _elementwise(o: Operands) -> Sizes:
    return _broadcast(*(o.shape(role) for role in ("x", "y", "cond", "a", "b") if role in o.values))


def _arithmetic(apply: Callable[[int, int], int]) -> Callable[[Operands], Sizes]:
    def rule(o: Operands) -> Sizes:
        x, y = ([int(item) for item in o.items(role)] for role in "xy")
        return [apply(x[i % len(x)], y[i % len(y)]) for i in range(max(len(x), len(y)))]

    return rule


_BY_KIND: dict[str, Callable[[Operands], Sizes]] = {
    **dict.fromkeys(("elementwise", "activation", "transcendental"), _elementwise),
    **dict.fromkeys(("batch_norm", "norm", "softmax", "cast"), _same),
    "attention": lambda o: [*o.shape("query")[:-1], o.shape("value")[-1]],
    "pool": lambda o: _windows(o, o.items("kernel_sizes"), o.shape()[1]),
    "recurrent": _recurrent,
    "reduce": _reduce,
    "scatter": lambda o: o.shape("data" if "data" in o.values else "x"),
}
_BY_TYPE: dict[str, Callable[[Operands], Sizes]] = {
    **dict.fromkeys(("argsort", "cumsum", "identity", "reverse"), _same),
    **dict.fromkeys(("dequantize", "quantize", "read_state"), lambda o: o.shape("input")),
    **dict.fromkeys(("upsample_bilinear", "upsample_nearest_neighbor"), _upsample),
    "concat": _concat,
    "conv": lambda o: _windows(o, o.shape("weight")[2:], o.shape("weight")[0]),
    "conv_transpose": _conv_transpose,
    "einsum": lambda o: [*o.shape("values")[:-1], o.values["values"][1].tensor.shape[-1]],
    "expand_dims": _expand_dims,
    "fill": lambda o: o.items("shape"),
    "fill_like": lambda o: o.shape("ref_tensor"),
    "gather": _gather,
    "gather_along_axis": lambda o: o.shape("indices"),
    "linear": lambda o: [*o.shape()[:-1], o.shape("weight")[0]],
    "matmul": _matmul,
    "pad": _pad,
    "range_1d": lambda o: [len(range(o.one("start"), o.one("end"), o.one("step")))],
    "reshape": _reshape,
    "slice_by_index": _slice_by_index,
    "slice_by_size": _slice_by_size,
    "split": _split,
    "squeeze": lambda o: _without(
        o.shape(), o.items("axes", [axis for axis, size in enumerate(o.shape()) if size == 1])
    ),
    "stack": _stack,
    "tile": lambda o: [size * n for size, n in zip(o.shape(), o.items("reps"), strict=True)],
    "topk": lambda o: _with(o.shape(), {o.one("axis", -1): o.one("k", 1)}),
    "transpose": lambda o: [o.shape()[axis] for axis in o.items("perm")],
}
_CONTENTS: dict[str, Callable[[Operands], Sizes]] = {
    **dict.fromkeys(
        ("cast", "expand_dims", "identity", "reshape", "squeeze"), lambda o: o.items("x")
    ),
    **dict.fromkeys(("concat", "stack"), lambda o: o.items("values")),
    "add": _arithmetic(operator.add),
    "floor_div": _arithmetic(operator.floordiv),
    "gather": lambda o: [o.items("x")[index] for index in o.items("indices")],
    "mul": _arithmetic(operator.mul),
    "shape": _same,
    "slice_by_index": lambda o: [
        o.items("x")[index] for (taken,) in [_ranges(o)] for index in taken
    ],
    "sub": _arithmetic(operator.sub),
}
