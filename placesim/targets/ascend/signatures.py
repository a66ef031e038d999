"""A kernel's work without its names, so that equal layers are worked out once."""

from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from placesim.frontends.cann import names
from placesim.frontends.cann.layouts import ND, NZ, Shape
from placesim.ir import Attribute, Dims, Layout, Op, Tensor
from placesim.ir.dtypes import DTYPES
from placesim.ir.op import touched_fraction
from placesim.lowering import cost_classes
from placesim.names import by_name
from placesim.passes.fusion import FusionGroup, is_scale_or_bias

_SETTINGS = (
    *("axes", "axis", "perm", "transpose_x", "transpose_y", "is_causal"),
    *("blocks", "cores", "fused", "hf32", "in_a_loop", "quantizes_input", "variant"),
)
_VARIANTS = by_name(
    {
        "concat pad split stack tile": "joining",
        "random_bernoulli random_categorical random_normal random_uniform": "random",
        "dequantize quantize": "scaled",
        "rotary_embedding dropout": "compound",
        "reduce_argmax reduce_argmin": "index",
        "cumsum": "running",
    }
)
_SIDE_ROLES = ("cond", "indices", "mask")


class TensorFormat(NamedTuple):
    """How a tensor is held."""

    dtype: str
    layout: Layout | None = None
    """None is ND."""
    is_on_host: bool = False

    @property
    def format(self) -> str:
        """CANN's name for the layout."""
        return (self.layout and self.layout.format) or ND


class Operand(NamedTuple):
    """A tensor as one kernel meets it."""

    shape: Shape
    form: TensorFormat
    constant: bool = False
    touched: float = 1.0
    cold: float = 1.0
    """The part that the L2 cache does not hold."""

    @property
    def elements(self) -> int:
        """Padding included."""
        return _padded(self.shape, self.form.layout)

    @property
    def size_bytes(self) -> int:
        """Its room."""
        return DTYPES[self.form.dtype].size_bytes(self.elements)

    @property
    def moved_bytes(self) -> int:
        """What the kernel moves of it."""
        return round(self.size_bytes * self.touched)


class OpSignature(NamedTuple):
    """An op, with those that are fused onto it."""

    kernel: str
    operator: str
    kind: str
    cost_class: str
    dtype: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    dims: Dims | None = None
    settings: tuple[tuple[str, Attribute], ...] = ()
    is_traced: bool = False
    """It is a kernel already, whose tensors are as a file gives them."""

    def setting(self, key: str) -> Attribute | None:
        """One of the op's attributes."""
        return next((value for name, value in self.settings if name == key), None)

    def count(self, key: str) -> int:
        """A whole-number or boolean attribute, and 0 without one."""
        return max(value, 0) if isinstance(value := self.setting(key), int) else 0


def is_traced(op: Op) -> bool:
    """Whether a profiler or a kernel config describes it."""
    return any(each.layout and each.layout.format for each in (*op.outputs, *op.inputs))


def moves_nothing(group: FusionGroup) -> bool:
    """A view, or a transpose that only moves axes of size 1, which CANN takes for a reshape."""
    op, perm = group.head, group.head.attrs.get("perm")
    if op.kind != "transpose" or len(group.ops) > 1 or len(op.inputs) != 1 or is_traced(op):
        return group.is_view
    given, made = ([n for n in t.shape if n != 1] for t in (op.inputs[0], op.outputs[0]))
    if isinstance(perm, tuple) and set(perm) == set(range(len(op.inputs[0].shape))):
        moved = [int(at) for at in perm if op.inputs[0].shape[int(at)] != 1]
        return moved == sorted(moved)
    return given == made and len(set(given)) == len(given)


def leading(op: Op) -> Tensor:
    """The tensor whose dtype the op computes in."""
    roles = op.roles or ("",) * len(op.inputs)
    data = [t for role, t in zip(roles, op.inputs, strict=True) if role not in _SIDE_ROLES]
    if op.kind == "fill" or not data:
        return (op.outputs or op.inputs)[0]
    if op.kind not in ("elementwise", "conv_backward"):
        return data[0]
    return max(data, key=lambda each: (is_inexact(each.dtype), each.dtype != "bool", each.elements))


def is_inexact(dtype: str) -> bool:
    """A float of any kind, or a complex type."""
    return dtype.startswith(("fp", "bf", "hifloat", "complex"))


def job_of(group: FusionGroup, cold: Sequence[float]) -> OpSignature:
    """`cold` has a part for each of the step's inputs."""
    op = group.head
    settings = {key: op.attrs[key] for key in _SETTINGS if key in op.attrs}
    # A product has its scale and bias in its weights, and does a relu on the way out of L0C.
    free = (each.operator == "relu" or is_scale_or_bias(each) for each in group.ops[1:] if op.dims)
    if fused := len(group.ops) - 1 - sum(free):
        settings["fused"] = fused
    traced = is_traced(op)
    inputs = tuple(
        _operand(tensor, touched, part)
        for tensor, touched, part in zip(group.inputs, _read(group, traced), cold, strict=True)
    )
    return OpSignature(
        op.type if traced or op.kind == "unknown" else names.kernel_of(op.operator),
        op.operator,
        op.kind,
        _class_of(op),
        leading(op).dtype,
        inputs,
        tuple(_written(group, inputs)),
        op.dims,
        tuple(settings.items()),
        traced,
    )


def row_key(op: Op) -> Hashable:
    """The same for the repeats of a trace's row, which share their inputs."""
    made = ((each.shape, each.dtype, each.layout, each.strides) for each in op.outputs)
    meaning = op.type, op.same_as, op.kind, op.roles, op.recorded and op.recorded.backend
    return *meaning, op.inputs, op.dims, *map(op.attrs.get, _SETTINGS), *made


def conversion(given: Operand, form: TensorFormat) -> OpSignature:
    """The Cast or TransData that changes one thing about a tensor."""
    made = Operand(given.shape, form)
    given = given._replace(touched=1.0)
    if form.dtype != given.form.dtype:
        return OpSignature("Cast", "cast", "cast", "cast", given.form.dtype, (given,), (made,))
    cost_class = _relayout_class(given.form.layout, form.layout)
    return OpSignature("TransData", "relayout", "copy", cost_class, form.dtype, (given,), (made,))


@lru_cache(maxsize=2**14)
def _padded(shape: Shape, layout: Layout | None) -> int:
    return prod(layout.padded_shape(shape) if layout else shape)


def _operand(tensor: Tensor, touched: float = 1.0, cold: float = 1.0) -> Operand:
    layout = tensor.layout if tensor.layout and tensor.layout.format != ND else None
    return Operand(
        tensor.held_shape, TensorFormat(tensor.dtype, layout), tensor.constant, touched, cold
    )


def _read(group: FusionGroup, traced: bool) -> Iterator[float]:
    """A scatter's kernel works in place, and leaves the rest of its target alone."""
    op, made = group.head, [each.shape for each in group.outputs]
    for tensor in group.inputs:
        is_target = op.kind in ("scatter", "update") and tensor.shape in made
        is_folded = tensor.constant and tensor not in op.inputs
        is_replaced = traced and op.type == "Assign" and tensor is op.inputs[0]
        is_idle = (is_target and len(op.inputs) > 1) or is_folded or is_replaced
        yield 0.0 if is_idle or op.kind == "fill" else touched_fraction(op, tensor)


def _written(group: FusionGroup, inputs: Sequence[Operand]) -> Iterator[Operand]:
    op = group.head
    updates = max((each.elements for each in inputs if each.touched), default=0)
    for tensor in group.outputs:
        is_partial = op.kind in ("scatter", "update") and tensor.elements
        yield _operand(tensor, min(updates / tensor.elements, 1.0) if is_partial else 1.0)


def _class_of(op: Op) -> str:
    variant = op.attrs.get("variant") or _VARIANTS.get(op.operator)
    given, made = (next(iter(each), leading(op)) for each in (op.inputs, op.outputs))
    if op.operator == "relayout":
        return _relayout_class(given.layout, made.layout)
    if op.operator.endswith("_backward") and not op.kind.endswith("_backward"):
        variant = "backward"
    elif op.kind == "matmul" and DTYPES[leading(op).dtype].bits < 16:
        variant = "quantized"
    elif op.kind == "elementwise" and not variant and DTYPES[leading(op).dtype].bits > 32:
        variant = "wide"
    elif op.kind == "transpose" and not _keeps_rows(given.shape, made.shape, op.attrs.get("perm")):
        variant = "inner"
    elif op.kind == "softmax" and op.attrs.get("axis", -1) not in (-1, len(given.shape) - 1):
        variant = "strided"
    is_plain = isinstance(variant, str) and variant.isascii() and variant.isalpha()
    # A 1 x 1 conv runs in the same kernel as any other.
    return f"{op.kind}-{variant}" if is_plain else cost_classes.of(op).removesuffix("-pointwise")


def _keeps_rows(given: Shape, made: Shape, perm: Attribute | None) -> bool:
    """Whether a transpose leaves the last axis where it is."""
    if isinstance(perm, tuple) and perm:
        return perm[-1] in (-1, len(perm) - 1)
    return given[-1:] == made[-1:] and given != made


def _relayout_class(*layouts: Layout | None) -> str:
    """NZ moves whole blocks of a row. The other formats put the channels last."""
    formats = {each.format for each in layouts if each}
    return "copy-fractal" if formats <= {ND, NZ} else "copy-relayout"
