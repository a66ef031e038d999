"""Which tensors a compiler keeps as [1, 1, N*H*W, C], and the turns into and out of that form.

Convs and pools need it. Whatever can work on it follows, and a permute or a reshape that only
renames its axes costs nothing. A real turn is made only where an op needs the framework's order.
"""

from math import prod
from typing import NamedTuple

from placesim.ir import ConvDims, Op, Tensor
from placesim.passes.fusion import FusionGroup, activation_inputs
from placesim.targets.tenstorrent.storage import Shape

LayoutTransform = tuple[tuple[str, Shape], ...]
"""A 'permute' or a 'reshape' to each shape, in order."""

_FOLLOWING_KINDS = ("elementwise", "activation", "transcendental", "batch_norm", "cast", "resize")
_FOLLOWING = (
    "concat",
    "copy",
    "group_norm",
    "instance_norm",
    "local_response_norm",
    "pad",
    "split",
)


class Form(NamedTuple):
    """The shape in which a kernel takes or gives a tensor, and the turns before or after it."""

    shape: Shape
    transform: LayoutTransform = ()


class ChannelsLast:
    """Goes through a graph's steps in order."""

    def __init__(self, outputs: set[str]) -> None:
        self.outputs = outputs
        self.axes: dict[str, int] = {}
        """The channels' axis of each tensor that is kept flat."""

    def forms(self, group: FusionGroup) -> tuple[list[Form], list[Form], int | None]:
        """Those of its head's inputs and of its outputs, and the axis of an image's channels."""
        op = group.head
        lead = next((each for each in activation_inputs(op) if each.name in self.axes), None)
        axis = out_axis = self.axes[lead.name] if lead else None
        if op.kind in ("conv", "pool") and op.inputs and len(op.inputs[0].shape) > 2:
            lead = op.inputs[0]
            axis = out_axis = _channel_axis(op, self.axes.get(lead.name))
        elif lead and axis is not None and group.outputs:
            out_axis = _kept_axis(op, lead, axis)
            is_pooled = op.kind == "reduce" and _is_per_channel(lead, axis, op.outputs[0])
            axis = None if out_axis is None and not is_pooled else axis
        rank = len(lead.shape) if lead else 0
        inputs = [self._taken(op, each, axis, rank) for each in op.inputs]
        return inputs, [self._given(each, out_axis) for each in group.outputs], axis

    def plain(self, group: FusionGroup) -> tuple[list[Form], list[Form]]:
        """The forms for a step that takes and gives tensors in their own shapes."""
        inputs = [self._taken(group.head, each, None, 0) for each in group.head.inputs]
        return inputs, [Form(each.held_shape) for each in group.outputs]

    def _taken(self, op: Op, tensor: Tensor, axis: int | None, rank: int) -> Form:
        shape, held = tensor.held_shape, self.axes.get(tensor.name)
        if axis is not None and tensor.constant and op.kind != "conv" and len(shape) < rank:
            return Form((1, prod(shape)))
        wanted = (
            axis if len(shape) == rank and (op.kind != "conv" or tensor is op.inputs[0]) else None
        )
        back = () if held in (None, wanted) else _unflattening(shape, held or 0)
        if wanted is None:
            return Form(shape, back)
        there = () if held == wanted else _flattening(shape, wanted)
        return Form(_flat(shape, wanted), back + there)

    def _given(self, tensor: Tensor, axis: int | None) -> Form:
        shape = tensor.held_shape
        if axis is None or axis >= len(shape):
            return Form(shape)
        if tensor.name in self.outputs:
            return Form(_flat(shape, axis), _unflattening(shape, axis))
        self.axes[tensor.name] = axis
        return Form(_flat(shape, axis))


def _channel_axis(op: Op, held: int | None) -> int:
    shape, last = op.inputs[0].shape, len(op.inputs[0].shape) - 1
    out = op.outputs[0].shape if op.outputs and len(op.outputs[0].shape) > last else shape
    if isinstance(op.dims, ConvDims):
        channels = (op.dims.in_channels, op.dims.out_channels)
        likely = [at for at in (1, last) if (shape[at], out[at]) == channels]
    else:
        likely = [at for at in (1, last) if shape[at] == out[at]]
    return held if held in likely and held else likely[0] if likely else 1


def _kept_axis(op: Op, lead: Tensor, axis: int) -> int | None:
    """Where the channels are in the op's output, if it can stay flat."""
    shape, out = lead.shape, op.outputs[0].shape
    if op.kind == "reduce" and not _is_per_channel(lead, axis, op.outputs[0]):
        return None
    if op.kind in (*_FOLLOWING_KINDS, "reduce", "slice") or op.operator in (
        *_FOLLOWING,
        "broadcast",
    ):
        return axis if len(out) == len(shape) else None
    places = [at for at in reversed(range(len(out))) if out[at] == shape[axis]]
    if op.operator == "transpose" and len(op.outputs) == 1:
        places.sort(key=lambda at: at == axis)
        return next((at for at in places if _without(out, at) == _without(shape, axis)), None)
    if op.kind == "view" and len(op.outputs) == 1 and prod(out) == prod(shape):
        return next((at for at in places if prod(out[:at]) == prod(shape[:axis])), None)
    return None


def _is_per_channel(lead: Tensor, axis: int, out: Tensor) -> bool:
    return out.elements == lead.shape[0] * lead.shape[axis] and lead.shape[axis] in out.shape


def _without(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], *shape[axis + 1 :])


def _flat(shape: Shape, axis: int) -> Shape:
    return 1, 1, prod(_without(shape, axis)), shape[axis]


def _flattening(shape: Shape, axis: int) -> LayoutTransform:
    transform = (("permute", (*_without(shape, axis), shape[axis])),) * (axis < len(shape) - 1)
    return (*transform, ("reshape", _flat(shape, axis)))


def _unflattening(shape: Shape, axis: int) -> LayoutTransform:
    transform = (("permute", shape),) * (axis < len(shape) - 1)
    return (("reshape", (*_without(shape, axis), shape[axis])), *transform)
