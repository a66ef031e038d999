"""Which tensors a compiler keeps as [1, 1, N*H*W, C], and the transforms into and out of that.

Convs and pools need this flat format. Whatever can work on it follows, and a permute or a reshape
that only renames its axes costs nothing. Data moves only where an op needs the framework's order.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

from placesim.ir import ConvDims, Op, Tensor
from placesim.ir.use_def import UseDef
from placesim.passes.canonical.rearrangement import find_perm, is_reshape
from placesim.passes.fusion import FusionGroup
from placesim.passes.splicing import Splice, rewrite_at
from placesim.passes.transposes import is_pointwise
from placesim.targets.tenstorrent.storage import Shape

LayoutTransform = tuple[tuple[str, Shape], ...]
"""A 'permute' or a 'reshape' to each shape, in order."""

_FOLLOWING_KINDS = (
    *("activation", "batch_norm", "cast", "elementwise", "reduce", "resize", "slice"),
    "transcendental",
)
_FOLLOWING_OPERATORS = (
    *("broadcast", "concat", "copy", "group_norm", "instance_norm", "local_response_norm", "pad"),
    "split",
)
_FLAT, _UNFLAT = "leads_to_conv", "channels_first"
"""The attributes of a permute whose result stays flat, and of a reshape whose operand does not."""
# The limit keeps matching linear in a graph's size.
_MOST_STEPS = 8


class TensorFormat(NamedTuple):
    """The shape in which a kernel reads or writes a tensor, and the transform before or after."""

    shape: Shape
    transform: LayoutTransform = ()
    axis: int | None = None
    """The channel axis of an output that later ops find flat."""


def choose_formats(
    group: FusionGroup, axes: Sequence[int | None], are_returned: Sequence[bool], may_be_flat: bool
) -> tuple[list[TensorFormat], list[TensorFormat], int | None]:
    """Return the formats of a head's inputs and its group's outputs, and the inputs' channel axis.

    `axes` has the channel axis of each input that is flat already. The returned axis is None if
    the op works in the framework's order.
    """
    op = group.head
    if op.kind not in ("conv", "pool") and axes.count(None) == len(axes) and _FLAT not in op.attrs:
        formats = [TensorFormat(tensor.held_shape) for tensor in (*op.inputs, *group.outputs)]
        return formats[: len(axes)], formats[len(axes) :], None
    rank, axis, output_axis = _choose_axes(group, axes) if may_be_flat else (0, None, None)
    inputs = [
        _format_input(op, tensor, held, axis, rank)
        for tensor, held in zip(op.inputs, axes, strict=True)
    ]
    outputs = [
        _format_output(tensor.held_shape, output_axis, is_returned)
        for tensor, is_returned in zip(group.outputs, are_returned, strict=True)
    ]
    return inputs, outputs, axis


def _choose_axes(
    group: FusionGroup, axes: Sequence[int | None]
) -> tuple[int, int | None, int | None]:
    """Return the rank of the image that an op reads, and the channel axes before and after it."""
    op = group.head
    if op.kind in ("conv", "pool") and op.inputs and (rank := len(op.inputs[0].shape)) > 2:
        channels = _find_channel_axis(op, axes[0])
        return rank, channels, channels
    if _FLAT in op.attrs and axes[0] is None:
        return len(op.inputs[0].shape), len(op.inputs[0].shape) - 1, 1
    for image, axis in zip(op.inputs, axes, strict=True):
        if axis is not None:
            kept = _follow_channel_axis(op, image, axis) if group.outputs else axis
            is_flat = kept is not None or (
                op.kind == "reduce" and _is_per_channel(image, axis, op.outputs[0])
            )
            return len(image.shape), axis if is_flat else None, kept
    return 0, None, None


def _format_input(
    op: Op, tensor: Tensor, held: int | None, axis: int | None, rank: int
) -> TensorFormat:
    shape = tensor.held_shape
    if axis is not None and tensor.constant and op.kind != "conv" and len(shape) < rank:
        return TensorFormat((1, prod(shape)))
    wanted = axis if len(shape) == rank and (op.kind != "conv" or tensor is op.inputs[0]) else None
    back = () if held is None or held == wanted else _unflatten(shape, held)
    if wanted is None:
        return TensorFormat(shape, back)
    there = () if held == wanted else _flatten(shape, wanted)
    return TensorFormat(_merge_pixels(shape, wanted), back + there)


def _format_output(shape: Shape, axis: int | None, is_returned: bool) -> TensorFormat:
    if axis is None or axis >= len(shape):
        return TensorFormat(shape)
    if is_returned:
        return TensorFormat(_merge_pixels(shape, axis), _unflatten(shape, axis))
    return TensorFormat(_merge_pixels(shape, axis), (), axis)


def _find_channel_axis(op: Op, held: int | None) -> int:
    shape, last = op.inputs[0].shape, len(op.inputs[0].shape) - 1
    out = op.outputs[0].shape if op.outputs and len(op.outputs[0].shape) > last else shape
    if isinstance(op.dims, ConvDims):
        channels = (op.dims.in_channels, op.dims.out_channels)
        likely = [at for at in (1, last) if (shape[at], out[at]) == channels]
    else:
        likely = [at for at in (1, last) if shape[at] == out[at]]
    return held if held in likely and held else likely[0] if likely else 1


def _follow_channel_axis(op: Op, image: Tensor, axis: int) -> int | None:
    """Return where the channels are in an op's output, or None if that cannot stay flat."""
    shape, out = image.shape, op.outputs[0].shape
    if _UNFLAT in op.attrs or (
        op.kind == "reduce" and not _is_per_channel(image, axis, op.outputs[0])
    ):
        return None
    if op.kind in _FOLLOWING_KINDS or op.operator in _FOLLOWING_OPERATORS:
        return axis if len(out) == len(shape) else None
    places = [at for at in reversed(range(len(out))) if out[at] == shape[axis]]
    if op.operator == "transpose" and len(op.outputs) == 1:
        places.sort(key=lambda at: at == axis)
        return next((at for at in places if _drop_axis(out, at) == _drop_axis(shape, axis)), None)
    if op.kind == "view" and len(op.outputs) == 1 and prod(out) == prod(shape):
        return next((at for at in places if prod(out[:at]) == prod(shape[:axis])), None)
    return None


def _is_per_channel(image: Tensor, axis: int, out: Tensor) -> bool:
    return out.elements == image.shape[0] * image.shape[axis] and image.shape[axis] in out.shape


def _drop_axis(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def _merge_pixels(shape: Shape, axis: int) -> Shape:
    return 1, 1, prod(_drop_axis(shape, axis)), shape[axis]


def _flatten(shape: Shape, axis: int) -> LayoutTransform:
    reshape = "reshape", _merge_pixels(shape, axis)
    if axis == len(shape) - 1:
        return (reshape,)
    return ("permute", (*_drop_axis(shape, axis), shape[axis])), reshape


def _unflatten(shape: Shape, axis: int) -> LayoutTransform:
    reshape = "reshape", (*_drop_axis(shape, axis), shape[axis])
    return (reshape,) if axis == len(shape) - 1 else (reshape, ("permute", shape))


def _mark(index: UseDef, at: int, attribute: str) -> Splice:
    splice, op = Splice(index, [at]), index.ops[at]
    splice.append(replace(op, attrs={**op.attrs, attribute: True}))
    return splice


def _mark_permute_into_conv(through_views: bool, index: UseDef, at: int) -> Splice | None:
    """Match a permute that puts the channels first for a conv, which would put them last again."""
    op = index.ops[at]
    if (
        not (perm := find_perm(op))
        or len(perm) < 3
        or perm != (0, len(perm) - 1, *range(1, len(perm) - 1))
    ):
        return None
    head = op.outputs[0].shape[:2]
    for _ in range(_MOST_STEPS):
        readers = [index.ops[each] for each in index.readers[op.outputs[0].name][:_MOST_STEPS]]
        if any(
            each.kind == "conv" and each.outputs and _find_channel_axis(each, None) == 1
            for each in readers
        ):
            return _mark(index, at, _FLAT)
        passing = (
            each
            for each in readers
            if each.outputs
            and each.outputs[0].shape[:2] == head
            and (is_pointwise(each) or (through_views and is_reshape(each)))
        )
        if (following := next(passing, None)) is None:
            return None
        op = following
    return None


def _mark_image_to_tokens(index: UseDef, at: int) -> Splice | None:
    """Match a reshape of [N, C, H, W] to [N, C, H*W], which parts a permute from its inverse."""
    op = index.ops[at]
    if not is_reshape(op) or len(image := op.inputs[0].shape) != 4 or min(image[2:]) == 1:
        return None
    is_merged = op.outputs[0].shape == (*image[:2], image[2] * image[3])
    return _mark(index, at, _UNFLAT) if is_merged else None


PERMUTE_INTO_CONV, TOKENS_INTO_CONV = (
    rewrite_at("transpose_pairs", "transpose", partial(_mark_permute_into_conv, through_views))
    for through_views in (False, True)
)
IMAGE_TO_TOKENS = rewrite_at("image_to_tokens", "view", _mark_image_to_tokens, "decomposed")
