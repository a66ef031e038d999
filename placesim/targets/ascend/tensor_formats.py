"""The format that each kernel takes and leaves, and the conversions between two forms."""

from collections.abc import Iterator

from placesim.frontends.cann import layouts
from placesim.frontends.cann.layouts import FRACTAL_Z, NC1HWC0, ND, NZ, Shape
from placesim.ir import ConvDims, Layout
from placesim.ir.dtypes import DTYPES
from placesim.targets.ascend.rules import Rules
from placesim.targets.ascend.signatures import Operand, OpSignature, TensorFormat

Layouts = tuple[list[Layout | None], list[Layout | None]]
"""Of a kernel's inputs and outputs. None is ND."""

_POINTWISE = ("activation", "cast", "elementwise", "transcendental")
_BY_ROWS = ("layer_norm", "softmax")


def formats_of(rules: Rules, signature: OpSignature) -> list[str]:
    """Those that its kernel can work in, the usual one first. `job` has its inputs as they lie."""
    if signature.is_traced:
        return [next((each.form.format for each in signature.outputs), ND)]
    if signature.kind.startswith("conv") or (signature.kind == "pool" and _is_image(signature)):
        return [rules.conv_format]
    if signature.kind == "matmul":
        return list(dict.fromkeys((rules.matmul_format, NZ)))
    held = {ND: 0}
    for each in (each for each in signature.inputs if not each.constant):
        if _can_follow(signature, each):
            held[each.form.format] = held.get(each.form.format, 0) + each.size_bytes
    # A tie goes to the cube's format, which the next product is likely to want.
    return sorted(held, key=lambda name: (-held[name], name == ND))


def layouts_in(rules: Rules, signature: OpSignature, name: str) -> Layouts:
    """The layouts of a kernel that works in one of its formats."""
    inputs: list[Layout | None] = [None] * len(signature.inputs)
    outputs: list[Layout | None] = [None] * len(signature.outputs)
    if signature.kind == "matmul":
        for at, each in enumerate(signature.inputs[:2]):
            is_weight = each.constant and at == 1 and rules.weight_format == NZ
            inputs[at] = _layout(rules, NZ, each) if name == NZ or is_weight else None
        outputs[:1] = [
            _layout(rules, NZ, each) if name == NZ else None for each in signature.outputs[:1]
        ]
    elif name != ND and isinstance(signature.dims, ConvDims):
        return _of_a_conv(rules, signature, signature.dims)
    elif name != ND:
        lead = next(
            (each for each in signature.inputs if each.form.format == name), signature.inputs[0]
        )
        layout = lead.form.layout or _layout(rules, name, lead, _pooled_channels(signature))
        inputs, outputs = (
            [layout if _is_alike(each, lead, layout) else None for each in side]
            for side in (signature.inputs, signature.outputs)
        )
    return inputs, outputs


def steps_between(given: TensorFormat, wanted: TensorFormat) -> Iterator[TensorFormat]:
    """Each is one kernel's result. The narrower dtype is the one that is moved or copied."""
    form = given
    if wanted.is_on_host and not form.is_on_host:
        if form.layout:
            yield (form := form._replace(layout=None))
        if form.dtype != wanted.dtype:
            yield (form := form._replace(dtype=wanted.dtype))
    if form.is_on_host != wanted.is_on_host:
        yield (form := form._replace(is_on_host=wanted.is_on_host))
    if DTYPES[wanted.dtype].bits < DTYPES[form.dtype].bits:
        yield (form := form._replace(dtype=wanted.dtype))
    if form.layout and wanted.layout and form.format != wanted.format:
        yield (form := form._replace(layout=None))
    if form.layout != wanted.layout:
        yield (form := form._replace(layout=wanted.layout))
    if form.dtype != wanted.dtype:
        yield wanted


def _layout(rules: Rules, name: str, operand: Operand, channels: int = 1) -> Layout | None:
    rank, c0 = len(operand.shape), max(layouts.usual_c0(operand.form.dtype), rules.least_c0)
    return layouts.layout_of(name, rank, c0, channels) if rank >= 2 + (name != NZ) else None


def _of_a_conv(rules: Rules, signature: OpSignature, dims: ConvDims) -> Layouts:
    def layout(operand: Operand, is_filter: bool, channels: int) -> Layout | None:
        shape, rank = operand.shape, len(operand.shape)
        if is_filter:
            is_last = shape[:-2] == dims.kernel != shape[2:]
            return _layout(rules, FRACTAL_Z, operand, rank - 2 if is_last else 1)
        is_last = shape[-1:] == (channels,) != shape[1:2]
        return _layout(rules, NC1HWC0, operand, rank - 1 if is_last else 1)

    def is_filter(at: int, shape: Shape) -> bool:
        return at == 1 if signature.kind == "conv" else shape[2:] == dims.kernel != dims.out_size

    return (
        [
            layout(t, is_filter(at, t.shape), dims.in_channels)
            for at, t in enumerate(signature.inputs)
        ],
        [layout(t, is_filter(0, t.shape), dims.out_channels) for t in signature.outputs],
    )


def _is_image(signature: OpSignature) -> bool:
    return bool(signature.inputs and signature.outputs) and len(signature.inputs[0].shape) == 4


def _pooled_channels(signature: OpSignature) -> int:
    given, made = signature.inputs[0].shape, signature.outputs[0].shape
    return 1 if given[1:2] == made[1:2] else len(given) - 1


def _channels(layout: Layout | None) -> int | None:
    return layout.order[-1] if layout and layout.order else None


def _is_alike(operand: Operand, lead: Operand, layout: Layout | None) -> bool:
    """Whether it can be held as the lead is. One value for each channel or column stays plain."""
    if len(operand.shape) != len(lead.shape):
        return False
    if (axis := _channels(layout)) is None:
        return operand.shape[-2:] == lead.shape[-2:]
    return operand.shape[axis] > 1 or lead.shape[axis] == 1


def _can_follow(signature: OpSignature, lead: Operand) -> bool:
    """Whether a kernel with no format of its own can work in that of one of its inputs."""
    layout, rank = lead.form.layout, len(lead.shape)
    if layout is None:
        return True
    axis, made = _channels(layout), [each.shape for each in signature.outputs]
    if signature.kind == "view":
        return made == [lead.shape] or (axis is None and made[0][-2:] == lead.shape[-2:])
    if signature.kind in _POINTWISE or (signature.kind == "batch_norm" and axis is not None):
        others = (each for each in signature.inputs if not each.constant and each.elements > 1)
        return made == [lead.shape] and all(_is_alike(each, lead, layout) for each in others)
    axes = signature.setting("axes") or signature.setting("axis")
    given = axes if isinstance(axes, tuple) else () if axes is None else (axes,)
    along = {each % rank for each in given if isinstance(each, int)}
    if axis is None:
        return signature.operator in _BY_ROWS and along <= {rank - 1}
    if signature.operator == "concat":
        sizes = (each.shape[axis] for each in signature.inputs if len(each.shape) == rank)
        return along != {axis} or all(size % layout.block[-1] == 0 for size in sizes)
    keeps_channels = len(made[0]) == rank and made[0][axis] == lead.shape[axis] if made else False
    is_spatial = bool(along) and not along & {0, axis}
    return (signature.kind == "reduce" and is_spatial) or (
        signature.kind == "resize" and keeps_channels
    )
