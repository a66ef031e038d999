"""A kernel's work without its names, so that equal layers are lowered once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from placesim.frontends.cann import names, traffic
from placesim.frontends.cann.layouts import ND, NZ, Shape
from placesim.ir import AttentionDims, Attribute, Dims, Layout, Op, Tensor
from placesim.ir.dtypes import DTYPES
from placesim.ir.op import count_active_experts
from placesim.lowering import cost_classes
from placesim.names import by_name
from placesim.passes.fusion import FusionGroup, is_scale_or_bias
from placesim.targets.ascend.graph_passes import CELL_KERNELS, find_cell

IS_KERNEL = "is_kernel"
"""The attribute of an op whose type is the name of its kernel."""

_ATTRIBUTES = (
    *("axes", "axis", "perm", "transpose_x", "transpose_y", "is_causal", "window"),
    *("blocks", "fused", "fused_operators", "hf32", "in_a_loop", "quantizes_input", "variant"),
    *("group_size", "ring_size", "is_direct", "splits_keys", "unpacks_weights", "serial_steps"),
)
_VARIANTS = by_name(
    {
        "concat pad split stack tile": "joining",
        "random_bernoulli random_categorical random_normal random_uniform": "random",
        "dequantize dynamic_quantize quantize": "scaled",
        "rotary_embedding dropout": "compound",
        "reduce_argmax reduce_argmin": "index",
        "cumsum": "running",
    }
)
_SIDE_ROLES = frozenset(("attn_mask", "cond", "indices", "mask"))
_QUANTISED = ("int4", "int8", "uint8")
_GATE_KERNELS = {"gelu": "GeGlu", "sigmoid": "GLU"}
# A pool that keeps the size of its input has a window at least this wide.
_LEAST_SAME_WINDOW = 3
_HEAD_MOVES = ("merge_heads", "split_heads")


class TensorFormat(NamedTuple):
    """A format says how and where a tensor is stored. A layout of None is ND."""

    dtype: str
    layout: Layout | None = None
    is_on_host: bool = False

    @property
    def name(self) -> str:
        """Return CANN's name for the layout."""
        return (self.layout and self.layout.format) or ND


class Operand(NamedTuple):
    """An operand is a tensor as one kernel reads or writes it. `make_operand` fills its sizes."""

    shape: Shape
    format: TensorFormat
    is_constant: bool
    touched_fraction: float
    miss_fraction: float
    """The L2 cache does not hold this part of it."""
    elements: int
    """This count includes padding, as both sizes do."""
    size_bytes: int
    moved_bytes: int

    def with_format(self, new: TensorFormat) -> Operand:
        """Return the same tensor, stored in another format."""
        return self if new == self.format else make_operand(self.shape, new, *self[2:5])

    def with_misses(self, miss_fraction: float) -> Operand:
        """Return the same tensor with another part of it missing from the L2 cache."""
        return Operand(*self[:4], miss_fraction, *self[5:])


class OpSignature(NamedTuple):
    """A signature describes one kernel: an op, with any that are fused onto it."""

    kernel: str
    operator: str
    kind: str
    cost_class: str
    dtype: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    dims: Dims | None = None
    attrs: tuple[tuple[str, Attribute], ...] = ()
    is_traced: bool = False
    """It is a kernel already, whose tensors are as a file gives them."""

    @property
    def slices(self) -> int:
        """The parts of the batch on which the kernel is launched, one after another."""
        return self.get_count("slices") or 1

    @property
    def fused_operators(self) -> Sequence[str]:
        """The operators that also run on its vector unit. A plan may give only their number."""
        listed = self.get_attr("fused_operators")
        return (
            tuple(map(str, listed))
            if isinstance(listed, tuple)
            else ("add",) * self.get_count("fused")
        )

    def get_attr(self, key: str) -> Attribute | None:
        """Return one of the op's attributes, or None if it is not set."""
        return dict(self.attrs).get(key) if self.attrs else None

    def get_count(self, key: str) -> int:
        """Return a whole-number or boolean attribute, or 0 if it is not set."""
        value = self.get_attr(key)
        return max(value, 0) if isinstance(value, int) else 0

    def with_operands(
        self, inputs: Sequence[Operand], outputs: Sequence[Operand], dtype: str | None = None
    ) -> OpSignature:
        """Return the same op on other operands, and perhaps computing in another type."""
        new = dtype or self.dtype, tuple(inputs), tuple(outputs)
        return self if new == self[4:7] else OpSignature(*self[:4], *new, *self[7:])


@lru_cache(maxsize=1024)
def make_operand(
    shape: Shape,
    stored: TensorFormat,
    is_constant: bool = False,
    touched: float = 1.0,
    miss_fraction: float = 1.0,
) -> Operand:
    """Return an operand with the sizes that follow from its shape and format."""
    elements = prod(stored.layout.padded_shape(shape) if stored.layout else shape)
    size_bytes = DTYPES[stored.dtype].size_bytes(elements)
    moved_bytes = round(size_bytes * touched)
    return Operand(
        shape, stored, is_constant, touched, miss_fraction, elements, size_bytes, moved_bytes
    )


def describe_op(
    group: FusionGroup, miss_fractions: Sequence[float], slices: int = 1
) -> OpSignature:
    """Return a group's signature, given how much of each input misses the L2 cache."""
    op, is_kernel = _find_main_op(group), is_traced(group.head)
    attrs = {key: op.attrs[key] for key in _ATTRIBUTES if key in op.attrs} if op.attrs else {}
    if fused := tuple([each.operator for each in group.ops if _needs_instructions(each, op)]):
        attrs["fused_operators"] = fused
    if slices > 1:
        attrs["slices"] = slices
    if op.kind == "pool":
        attrs["window_elements"] = _count_window_elements(op)
    if op.operator == "grouped_matmul":
        attrs["active_experts"] = count_active_experts(op)
    if op.kind == "recurrent" and op.dims:
        # PyTorch's op has two matrices for each layer and direction, which run one after another.
        operands = zip(op.roles, op.inputs, strict=False)
        matrices = sum(role == "weight" and len(each.shape) == 2 for role, each in operands)
        attrs["serial_steps"] = op.dims.batch * max(matrices // 2, 1)
    if isinstance(op.dims, AttentionDims):
        attrs["heads_per_key"] = _count_heads_per_key(op, op.dims)
    inputs = [
        _describe_tensor(tensor, _find_read_fraction(group, tensor, is_kernel), miss_fraction)
        for tensor, miss_fraction in zip(group.inputs, miss_fractions, strict=True)
    ]
    outputs = [
        _describe_tensor(tensor, traffic.find_written_fraction(op, tensor, group.is_isolated))
        for tensor in group.outputs
    ]
    lead = find_lead(op)
    return OpSignature(
        op.type if is_kernel or op.kind == "unknown" or IS_KERNEL in op.attrs else _name_kernel(op),
        op.operator,
        op.kind,
        _classify(op, lead),
        lead.dtype,
        tuple(inputs),
        tuple(outputs),
        op.dims,
        tuple(attrs.items()),
        is_kernel,
    )


def describe_conversion(source: Operand, wanted: TensorFormat, slices: int) -> OpSignature:
    """Return the Memcpy, Cast or TransData that changes one thing about a tensor's format."""
    old = source.format
    if source.touched_fraction != 1:
        source = make_operand(source.shape, old, source.is_constant, 1.0, source.miss_fraction)
    attrs = (("slices", slices),) if slices > 1 else ()
    operands = (source,), (make_operand(source.shape, wanted),), None, attrs
    if wanted.is_on_host != old.is_on_host:
        return OpSignature("Memcpy", "relayout", "copy", "copy", old.dtype, *operands)
    if wanted.dtype != old.dtype:
        return OpSignature("Cast", "cast", "cast", "cast", old.dtype, *operands)
    cost_class = _classify_relayout(old.layout, wanted.layout)
    return OpSignature("TransData", "relayout", "copy", cost_class, old.dtype, *operands)


def is_traced(op: Op) -> bool:
    """Return whether a profiler or a kernel config describes an op."""
    return any(each.layout.format for each in op.outputs + op.inputs if each.layout)


def moves_nothing(group: FusionGroup) -> bool:
    """Return whether CANN takes a group for a reshape, as it does a transpose of axes of size 1."""
    op = group.head
    if op.kind != "transpose" or len(group.ops) > 1 or len(op.inputs) != 1 or is_traced(op):
        return group.is_view
    if op.operator == "channel_shuffle":
        return False
    if op.operator in _HEAD_MOVES:
        return 1 in (op.outputs if op.operator == "split_heads" else op.inputs)[0].shape[1:3]
    shape, perm = op.inputs[0].shape, op.attrs.get("perm")
    if isinstance(perm, tuple) and set(perm) == set(range(len(shape))):
        moved = [int(at) for at in perm if shape[int(at)] != 1]
        return moved == sorted(moved)
    before, after = ([n for n in each if n != 1] for each in (shape, op.outputs[0].shape))
    return before == after and len(set(before)) == len(before)


def find_lead(op: Op) -> Tensor:
    """Return the tensor whose dtype an op computes in."""
    data: Sequence[Tensor] = op.inputs
    if not _SIDE_ROLES.isdisjoint(op.roles):
        data = [t for role, t in zip(op.roles, data, strict=True) if role not in _SIDE_ROLES]
    if op.kind == "fill" or not data:
        return (op.outputs or op.inputs)[0]
    if len(data) == 1 or op.kind not in ("elementwise", "conv_backward"):
        return data[0]
    return max(data, key=lambda each: (is_inexact(each.dtype), each.dtype != "bool", each.elements))


def is_packed_weight(operand: Operand) -> bool:
    """Return whether an operand is a quantised weight, which is packed for its kernel once."""
    return operand.is_constant and operand.format.dtype in _QUANTISED


def is_inexact(dtype: str) -> bool:
    """Return whether a dtype is a float of any kind, or complex."""
    return dtype.startswith(("fp", "bf", "hifloat", "complex"))


def _find_main_op(group: FusionGroup) -> Op:
    """Return the op that a group's kernel is named after and costed as."""
    if len(group.ops) == 1 or group.head.dims:
        return group.head
    return max(group.ops, key=lambda op: (op.kind == "reduce", cost_classes.is_smooth(op.operator)))


def _needs_instructions(op: Op, main: Op) -> bool:
    """Return whether an op of a group adds to the arithmetic of its main op.

    The cube has a scale and a bias in its weights, and applies a relu and a change of type as
    results leave. Heads are split or merged by where the results are written.
    """
    if op is main or (main.kind == "reduce" and op.inputs[0].elements < main.inputs[0].elements):
        return False
    return not (
        main.dims and (op.operator in ("quantize", "relu", *_HEAD_MOVES) or is_scale_or_bias(op))
    )


def _count_window_elements(pool: Op) -> int:
    """Return the size of a pool's window, which without its attributes follows from its shapes."""
    if isinstance(sizes := pool.attrs.get("kernel_sizes"), tuple) and sizes:
        return prod(size for size in sizes if isinstance(size, int))
    if not (pool.inputs and pool.outputs):
        return 1
    pairs = zip(pool.inputs[0].shape, pool.outputs[0].shape, strict=False)
    shrunk = [(max(pair), min(pair) or 1) for pair in pairs if pair[0] != pair[1]]
    if not shrunk and not pool.attrs.get("size"):
        return prod(_LEAST_SAME_WINDOW for _ in pool.inputs[0].shape[2:])
    # This is the smallest window with which evenly spaced results cover the input.
    return prod(whole - (part - 1) * (whole // part) for whole, part in shrunk)


def _describe_tensor(tensor: Tensor, touched: float, miss_fraction: float = 1.0) -> Operand:
    layout = tensor.layout if tensor.layout and tensor.layout.format != ND else None
    stored = TensorFormat(tensor.dtype, layout)
    if tensor.compression and tensor.elements:  # Its scales are read with it.
        touched *= tensor.stored_bytes / tensor.logical_bytes
    return make_operand(tensor.held_shape, stored, tensor.constant, touched, miss_fraction)


def _find_read_fraction(group: FusionGroup, tensor: Tensor, is_kernel: bool) -> float:
    """Return how much of an input is read. A constant that is folded into weights is not."""
    op = group.head
    if tensor not in op.inputs:  # The cube's weights hold the scales and biases that follow it.
        is_per_channel = sum(size > 1 for size in tensor.held_shape) <= 1
        return 0.0 if tensor.constant and is_per_channel else 1.0
    is_replaced = is_kernel and op.type == "Assign" and tensor is op.inputs[0]
    if is_replaced or op.kind == "fill":
        return 0.0
    return traffic.find_read_fraction(op, tensor, group.is_isolated)


def _count_heads_per_key(op: Op, dims: AttentionDims) -> int:
    """Return how many heads of queries share one head of keys."""
    heads, kv_heads = op.attrs.get("heads"), op.attrs.get("kv_heads")
    if isinstance(heads, int) and isinstance(kv_heads, int):
        sharing = heads // max(kv_heads, 1)
    else:
        at = op.roles.index("key") if "key" in op.roles else 1
        stored = prod(op.inputs[at].held_shape) if len(op.inputs) > at else 0
        sharing = dims.batch * dims.keys * dims.key_size // (stored or 1)
    return min(max(sharing, 1), dims.batch or 1)


def _name_kernel(op: Op) -> str:
    """Return the name of the kernel that CANN runs for an op of a graph."""
    name = names.kernel_of(op.operator)
    if name == "MatMul":
        is_narrow = [each.dtype in _QUANTISED for each in op.inputs[:2]]
        if is_narrow and is_narrow[-1]:
            return "QuantBatchMatmul" if is_narrow[0] else "WeightQuantBatchMatmul"
    elif name == "SwiGlu":
        return _GATE_KERNELS.get(str(op.attrs.get("activation")), name)
    elif name == "Tile" and op.inputs and op.inputs[0].strides:
        return "BroadcastTo"
    elif name == "FlashAttentionScore" and "kv_heads" in op.attrs:
        return "FusedInferAttentionScore"  # The training kernel takes no pool of keys.
    elif "residual" in op.roles and op.kind == "norm":
        return f"Add{name}"
    elif len(op.inputs) > 1 and name == "Sigmoid" and (cell := find_cell(op)):
        return CELL_KERNELS[cell]
    return name


def _classify(op: Op, lead: Tensor) -> str:
    """Return the cost class of the kernel that an op leads."""
    variant = op.attrs.get("variant") or _VARIANTS.get(op.operator)
    x, y, bits = (*op.inputs, lead)[0], (*op.outputs, lead)[0], DTYPES[lead.dtype].bits
    if op.operator == "relayout":
        return _classify_relayout(x.layout, y.layout)
    if op.operator.endswith("_backward") and not op.kind.endswith("_backward"):
        variant = "backward"
    elif op.kind in ("conv", "matmul") and bits < 16:
        variant = "quantized"
    elif op.kind == "elementwise" and not variant and bits > 32:
        variant = "wide"
    elif op.kind == "transpose" and not _keeps_last_axis(op, x.shape, y.shape):
        variant = "inner"
    elif op.kind == "softmax" and op.attrs.get("axis", -1) not in (-1, len(x.shape) - 1):
        variant = "strided"
    is_word = isinstance(variant, str) and variant.isascii() and variant.isalpha()
    # A 1 x 1 conv runs in the same kernel as any other.
    return f"{op.kind}-{variant}" if is_word else cost_classes.of(op).removesuffix("-pointwise")


def _keeps_last_axis(op: Op, before: Shape, after: Shape) -> bool:
    if op.operator in (*_HEAD_MOVES, "channel_shuffle") or "ConfusionTranspose" in op.type:
        return True
    if isinstance(perm := op.attrs.get("perm"), tuple) and perm:
        return perm[-1] in (-1, len(perm) - 1)
    return before[-1:] == after[-1:] and before != after


def _classify_relayout(*layouts: Layout | None) -> str:
    """Return a TransData's class. NZ moves whole blocks of a row, and the rest permute channels."""
    formats = {each.format for each in layouts if each}
    return "copy-fractal" if formats <= {ND, NZ} else "copy-relayout"
