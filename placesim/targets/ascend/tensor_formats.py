"""The format that each kernel takes and leaves, and the conversions between two formats."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from placesim.frontends.cann.layouts import FRACTAL_Z, NC1HWC0, ND, NZ, layout_of, usual_c0
from placesim.ir import ConvDims, Layout
from placesim.ir.dtypes import DTYPES
from placesim.targets.ascend import attention_score
from placesim.targets.ascend.rules import Rules
from placesim.targets.ascend.signatures import Operand, OpSignature, TensorFormat

SMALL_C0 = 4
_POINTWISE = ("activation", "cast", "elementwise", "transcendental")
_BY_ROWS = ("layer_norm", "softmax")


def list_formats(rules: Rules, op: OpSignature) -> list[str]:
    """Return the formats that a kernel can work in, default first, given its inputs as stored."""
    if op.kind.startswith("conv") or (op.kind == "pool" and _is_image(op)):
        return [rules.conv_format]
    if op.kind == "matmul":
        return [NZ] if rules.matmul_format == NZ else [ND, NZ]
    if op.kernel == attention_score.KERNEL:
        return [NZ]
    held_bytes = {ND: 0}
    for each in op.inputs:
        if not each.is_constant and _can_follow(op, each):
            held_bytes[each.format.name] = held_bytes.get(each.format.name, 0) + each.size_bytes
    if len(held_bytes) == 1:
        return [ND]
    # A tie goes to the cube's format, which the next matmul or conv is likely to want.
    return sorted(held_bytes, key=lambda name: (-held_bytes[name], name == ND))


def choose_layouts(
    rules: Rules, op: OpSignature, dtypes: Sequence[str], name: str
) -> list[Layout | None]:
    """Return the layout of each input and then each output, for a kernel in the named format.

    `dtypes` are the types that the kernel has for them, in the same order. None is ND.
    """
    operands, count = op.inputs + op.outputs, len(op.inputs)
    if op.kind == "matmul":
        # The operands of fused ops meet the results in their format.
        fused = (at for at, each in enumerate(op.inputs) if each.shape == op.outputs[0].shape)
        fractal = {*range(min(count, 2)), *fused, *range(count, len(operands))}
        fractal = fractal if name == NZ else set()
        if count > 1 and op.inputs[1].is_constant and rules.weight_format == NZ:
            fractal.add(1)
        return [
            _make_layout(rules, NZ, each, dtypes[at]) if at in fractal else None
            for at, each in enumerate(operands)
        ]
    if op.kernel == attention_score.KERNEL:
        return [_make_layout(rules, NZ, *each) for each in zip(operands, dtypes, strict=True)]
    if name == ND:
        return [None] * len(operands)
    if isinstance(op.dims, ConvDims):
        return list(_choose_conv_layouts(rules, op, dtypes, op.dims))
    at = next((at for at, each in enumerate(op.inputs) if each.format.name == name), 0)
    lead = op.inputs[at]
    layout = lead.format.layout or _make_layout(rules, name, lead, dtypes[at], _find_channels(op))
    return [
        _fit_to_type(layout, dtypes[at], dtype) if _is_alike(each, lead, layout) else None
        for each, dtype in zip(operands, dtypes, strict=True)
    ]


def has_small_channel(rules: Rules, op: OpSignature) -> bool:
    """Return whether a conv takes its image with channels in fours, as ATC can compile it."""
    if op.kind != "conv" or op.is_traced or not rules.has_small_channel:
        return False
    dims, layout = op.dims, op.inputs[0].format.layout
    is_small = isinstance(dims, ConvDims) and dims.groups == 1 and dims.in_channels <= SMALL_C0
    # What another conv has written keeps its format.
    return is_small and (layout is None or layout.block == (SMALL_C0,))


def plan_conversion(stored: TensorFormat, wanted: TensorFormat) -> Iterator[TensorFormat]:
    """Yield the format after each kernel of a conversion. TransData moves the narrower dtype."""
    dtype, layout, is_on_host = stored
    if wanted.is_on_host and not is_on_host:
        if layout:
            yield TensorFormat(dtype, layout := None)
        if dtype != wanted.dtype:
            yield TensorFormat(dtype := wanted.dtype)
    if is_on_host != wanted.is_on_host:
        yield TensorFormat(dtype, layout, is_on_host := wanted.is_on_host)
    if DTYPES[wanted.dtype].bits < DTYPES[dtype].bits:
        yield TensorFormat(dtype := wanted.dtype, layout, is_on_host)
    if layout and wanted.layout and stored.name != wanted.name:
        yield TensorFormat(dtype, layout := None, is_on_host)
    if layout != wanted.layout:
        yield TensorFormat(dtype, wanted.layout, is_on_host)
    if dtype != wanted.dtype:
        yield wanted


def _fit_to_type(layout: Layout | None, own: str, dtype: str) -> Layout | None:
    """Return the layout of a kernel's operand. One that quantises also regroups the channels."""
    if (
        layout is None
        or (DTYPES[own].bits == 8) == (DTYPES[dtype].bits == 8)
        or "bool" in (own, dtype)
    ):
        return layout
    return replace(layout, block=(*layout.block[:-1], usual_c0(dtype)))


def _make_layout(
    rules: Rules, name: str, operand: Operand, dtype: str, channel_axis: int = 1
) -> Layout | None:
    rank, c0 = len(operand.shape), max(usual_c0(dtype), rules.least_c0)
    return layout_of(name, rank, c0, channel_axis) if rank >= (2 if name == NZ else 3) else None


def _choose_conv_layouts(
    rules: Rules, op: OpSignature, dtypes: Sequence[str], dims: ConvDims
) -> Iterator[Layout | None]:
    for at, (operand, dtype) in enumerate(zip(op.inputs + op.outputs, dtypes, strict=True)):
        shape, rank, is_input = operand.shape, len(operand.shape), at < len(op.inputs)
        has_kernel_shape = shape[2:] == dims.kernel != dims.out_size
        if (is_input and at == 1) if op.kind == "conv" else has_kernel_shape:
            is_last = shape[:-2] == dims.kernel != shape[2:]
            yield _make_layout(rules, FRACTAL_Z, operand, dtype, rank - 2 if is_last else 1)
        else:
            channels = dims.in_channels if is_input else dims.out_channels
            is_last = shape[-1:] == (channels,) != shape[1:2]
            layout = _make_layout(rules, NC1HWC0, operand, dtype, rank - 1 if is_last else 1)
            is_small = at == 0 and has_small_channel(rules, op)
            yield replace(layout, block=(SMALL_C0,)) if layout and is_small else layout


def _is_image(op: OpSignature) -> bool:
    return bool(op.inputs and op.outputs) and len(op.inputs[0].shape) == 4


def _find_channels(pool: OpSignature) -> int:
    """Return the axis of a pool's channels: the second if that keeps its size, or else the last."""
    before, after = pool.inputs[0].shape, pool.outputs[0].shape
    return 1 if before[1:2] == after[1:2] else len(before) - 1


def _get_channel_axis(layout: Layout | None) -> int | None:
    return layout.order[-1] if layout and layout.order else None


def _is_alike(operand: Operand, lead: Operand, layout: Layout | None) -> bool:
    """Return whether an operand can have the lead's layout. One that is broadcast stays in ND."""
    if len(operand.shape) != len(lead.shape):
        return False
    if (axis := _get_channel_axis(layout)) is None:
        return operand.shape[-2:] == lead.shape[-2:]
    return operand.shape[axis] > 1 or lead.shape[axis] == 1


def _can_follow(op: OpSignature, lead: Operand) -> bool:
    """Return whether a kernel with no format of its own can work in that of one of its inputs."""
    layout, rank = lead.format.layout, len(lead.shape)
    if layout is None:
        return True
    axis, results = _get_channel_axis(layout), [each.shape for each in op.outputs]
    if op.kind == "view":
        return results == [lead.shape] or (axis is None and results[0][-2:] == lead.shape[-2:])
    if op.kind in _POINTWISE or (op.kind == "batch_norm" and axis is not None):
        others = (each for each in op.inputs if not each.is_constant and each.elements > 1)
        return results == [lead.shape] and all(_is_alike(each, lead, layout) for each in others)
    axes = op.get_attr("axes") or op.get_attr("axis")
    listed = axes if isinstance(axes, tuple) else (axes,)
    along = {each % rank for each in listed if isinstance(each, int)}
    if axis is None:
        return op.operator in _BY_ROWS and along <= {rank - 1}
    if op.operator == "concat":
        sizes = (each.shape[axis] for each in op.inputs if len(each.shape) == rank)
        return along != {axis} or all(size % layout.block[-1] == 0 for size in sizes)
    if op.kind == "resize" and results:
        return len(results[0]) == rank and results[0][axis] == lead.shape[axis]
    return op.kind == "reduce" and bool(along) and along.isdisjoint((0, axis))
