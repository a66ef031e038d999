"""The node that passes between the reader and a dialect's table, and rules that dialects share."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat
from math import prod
from string import ascii_lowercase, ascii_uppercase

from placesim.errors import PlacesimError
from placesim.formatting import format_shape, pluralise
from placesim.frontends.einsum import match_matmul
from placesim.frontends.mlir.attributes import integers
from placesim.frontends.mlir.scalars import parse_number
from placesim.frontends.spellings import canonicalise
from placesim.ir import Attribute, ConvDims, Dims, MatmulDims, Op, Tensor
from placesim.ir.builder import make_op
from placesim.ir.dtypes import DTYPES
from placesim.ir.shapes import Shape
from placesim.ir.tensor import Number
from placesim.names import by_name

_ROLES = {
    "conv conv_transpose": "x weight bias",
    "matmul": "x y bias",
    "scaled_dot_product_attention": "query key value attn_mask",
    "batch_norm batch_norm_training": "x gamma beta mean variance",
    "group_norm layer_norm rms_norm": "x gamma beta",
    "rotary_embedding": "x cos sin",
    "select": "cond a b",
    "gather": "x indices",
    "scatter": "x indices updates",
    "cache_update": "x update begin",
    "slice_by_index": "x begin",
    "concat": "values",
}
_ROLES_OF = by_name({operators: roles.split() for operators, roles in _ROLES.items()})


@dataclass(slots=True)
class Node:
    """One op of a file, with its operands looked up. A dialect fills in what it means."""

    name: str
    type: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    attrs: dict[str, Attribute]
    text: str = ""
    operator: str | None = None
    dims: Dims | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    scalars: dict[str, Number] = field(default_factory=dict)
    roles: Sequence[str] = ()
    """The roles of its inputs, where they are not its operator's usual ones."""
    producers: Mapping[str, Op] = field(default_factory=dict)
    """The earlier ops of its file, by the names of their results."""
    mesh: tuple[int, ...] = ()
    """The rows and columns of chips that its file is for, if that says."""

    @property
    def base_name(self) -> str:
        """Its type without the dialect."""
        return self.type.partition(".")[2]

    def shapes(self, count: int) -> list[Shape]:
        """Return the shapes of the first `count` operands, and then that of the result."""
        if len(self.inputs) < count or not self.outputs:
            raise PlacesimError(f"it needs {pluralise(count, 'operand')} and a result")
        return [tensor.shape for tensor in (*self.inputs[:count], self.outputs[0])]

    def take_scalar(self, role: str, attribute: str) -> None:
        """Make the number under an attribute's name the operand `role`, if the node has one."""
        if found := re.search(rf"\b{attribute} = ([\w.+-]+) : (b?f|[su]?i)(\d+)", self.text):
            dtype = {"f": "fp", "bf": "bf"}.get(found[2], "int") + found[3]
            if dtype in DTYPES and (number := parse_number(found[1], dtype)) is not None:
                self.scalars[role] = number
                self.attrs.pop(attribute, None)

    def take_bounds(self) -> None:
        """Turn the bounds of a clip into its attributes, if both are known numbers."""
        bounds = [each.scalar for each in self.inputs[1:]]
        if len(bounds) == 2 and bounds[0] is not None and bounds[1] is not None:
            self.attrs |= {"alpha": bounds[0], "beta": bounds[1]}
            del self.inputs[1:]

    def canonical_attrs(self) -> dict[str, Attribute]:
        """Return the node's attributes as its operator spells them."""
        rank = len(self.inputs[0].shape) if self.inputs else 0
        return canonicalise(self.operator, self.type, self.attrs, rank)

    def op(self) -> Op:
        """Return the op that the node stands for."""
        roles = self.roles or _ROLES_OF.get(self.operator or "", ["x", "y"])
        operands = list(zip(chain(roles, repeat(roles[-1])), self.inputs, strict=False))
        attrs = self.canonical_attrs()
        return make_op(
            self.name,
            self.type,
            self.operator,
            operands,
            self.outputs,
            attrs,
            dims=self.dims,
            scalars=self.scalars,
        )


def infer_conv_dims(
    shapes: Sequence[Shape], orders: Sequence[Sequence[int]], groups: int, transposed: bool = False
) -> ConvDims:
    """Return a convolution's dimensions from the shapes of its input, weight and output.

    `orders` has the axes that put each of them in NCHW or OIHW order.
    """
    x, weight, out = (_select_axes(*pair) for pair in zip(shapes, orders, strict=True))
    if not len(x) == len(weight) == len(out) > 2:
        raise PlacesimError("it needs the same number of axes named for input, weight and output")
    if not transposed and weight[1] * groups != x[1]:
        raise PlacesimError(f"weight {format_shape(weight)} does not fit input {format_shape(x)}")
    return ConvDims(
        batch=out[0],
        in_channels=x[1],
        out_channels=out[1],
        in_size=x[2:],
        out_size=out[2:],
        kernel=weight[2:],
        groups=groups,
        transposed=transposed,
    )


def describe_general_conv(node: Node, orders: Sequence[Sequence[int]]) -> None:
    """Describe HLO's convolution, or TTIR's copy of it. A spread-out input means transposed."""
    gaps = get_first(node.attrs, "lhs_dilate", "lhs_dilation", "input_dilation")
    spread = max(integers(gaps), default=1) > 1
    groups = max(integers(node.attrs.get("feature_group_count")), default=1)
    node.operator = "conv_transpose" if spread else "conv"
    node.dims = infer_conv_dims(node.shapes(2), orders, groups, spread)


def read_axis_orders(node: Node) -> list[list[int]]:
    """Return the `orders` for `infer_conv_dims` from attributes such as `input_batch = 0`."""
    return [
        [
            axis
            for name in names.split()
            for axis in integers(
                get_first(node.attrs, f"{part}_{name}", f"{part}_{name}_dimension")
            )
        ]
        for part, names in (
            ("input", "batch feature spatial_dimensions"),
            ("kernel", "output_feature input_feature spatial_dimensions"),
            ("output", "batch feature spatial_dimensions"),
        )
    ]


def infer_dot_dims(
    node: Node, batch_axes: Sequence[int], summed_axes: Sequence[int], paired: Sequence[int] = ()
) -> MatmulDims:
    """Return the dimensions of a dot_general from the axes of its left operand.

    `paired` are those axes in the right operand. With them, the node gets its transposes, or its
    equation if it is no plain matmul.
    """
    left, right, out = node.shapes(2)
    if equation := make_dot_equation(left, right, batch_axes, summed_axes, paired):
        flags = match_matmul(*re.split(",|->", equation))
        node.attrs |= {"equation": equation} if flags is None else flags
    batch, k = prod(_select_axes(left, batch_axes)), prod(_select_axes(left, summed_axes))
    m, n = (prod(shape) // max(batch * k, 1) for shape in (left, right))
    if k and batch * m * n != prod(out):
        raise PlacesimError(
            f"{format_shape(left)} times {format_shape(right)} does not give {format_shape(out)}"
        )
    return MatmulDims(batch=batch, m=m, k=k, n=n)


def make_dot_equation(
    left: Shape,
    right: Shape,
    batch_axes: Sequence[int],
    summed_axes: Sequence[int],
    paired: Sequence[int],
) -> str | None:
    """Return the einsum equation of a dot_general, or None if `paired` does not match its axes."""
    axes = _select_axes(tuple(range(len(left))), (*batch_axes, *summed_axes))
    shared = "".join(ascii_lowercase[at] for at in axes)
    if not paired or len(paired) != len(shared):
        return None
    letters = dict(zip(paired, shared, strict=True))
    x = ascii_lowercase[: len(left)]
    y = "".join(letters.get(axis, own) for axis, own in enumerate(ascii_uppercase[: len(right)]))
    free = "".join(each for each in x + y if each not in shared)
    return f"{x},{y}->{shared[: len(batch_axes)]}{free}"


def get_first(attrs: Mapping[str, Attribute], *names: str) -> Attribute | None:
    """Return the first of the named attributes that is present, or None."""
    return next((attrs[name] for name in names if name in attrs), None)


def _select_axes(shape: Shape, axes: Sequence[int]) -> Shape:
    if not all(-len(shape) <= axis < len(shape) for axis in axes):
        raise PlacesimError(f"its attributes name an axis that {format_shape(shape)} lacks")
    return tuple(shape[axis] for axis in axes)
