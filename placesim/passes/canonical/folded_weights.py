"""Fold constant scales and shifts into the weight and the bias of the conv or linear before."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

from placesim.ir import ConvDims, MatmulDims, Op, Tensor
from placesim.ir.dtypes import is_float
from placesim.ir.use_def import UseDef
from placesim.passes.canonical import operands
from placesim.passes.canonical.reductions import Spans, measure_spans
from placesim.passes.splicing import Splice, rewrite_at

_STEPS = "add batch_norm mul real_div sub"
_PASSED = frozenset(f"{_STEPS} {operands.ALIASES}".split())
_LAYERS = ("conv", "conv_transpose", "linear", "matmul")
# A bias, a batch norm in four steps and a scale, with a view and a cast on both sides of each.
_LONGEST_CHAIN = 32


class _Step(NamedTuple):
    """An op that scales a tensor by constants, shifts it, or does both."""

    scales: bool
    shifts: bool
    spans: Spans
    """The axes along which the constants vary."""


def _describe_step(op: Op) -> _Step | None:
    if not op.inputs or not op.outputs:
        return None
    shape = op.outputs[0].shape
    if op.operator == "batch_norm":
        axis = operands.find_channel_axis(op)
        return None if axis is None else _Step(True, True, measure_spans(shape, [axis]))
    sources = [each for each in op.inputs if not each.constant]
    if len(sources) != 1 or sources[0].shape != shape or op.operator not in _STEPS.split():
        return None
    is_second = operands.get_pair(op)[0] is not sources[0]
    if not operands.is_plain(op) or (is_second and op.operator == "real_div"):
        return None
    constants = (each for each in op.inputs if each.constant)
    axes = [axis for each in constants for axis in operands.find_varying_axes(each, len(shape))]
    shifts = op.operator in ("add", "sub")
    scales = not shifts or (is_second and op.operator == "sub")
    return _Step(scales, shifts, measure_spans(shape, axes))


def _walk_to_layer(index: UseDef, root: int) -> list[int]:
    """Return the ops back to a conv or a linear, if each has one activation that only it reads."""
    positions = [root]
    while (op := index.ops[positions[-1]]).operator not in _LAYERS:
        sources = [each for each in op.inputs if not each.constant]
        if not sources or op.operator not in _PASSED or len(positions) > _LONGEST_CHAIN:
            return []
        at = index.producers.get(sources[0].name)
        if at is None or index.sole_reader(sources[0]) is None:
            return []
        result, *others = index.ops[at].outputs
        if result.name != sources[0].name or any(
            operands.is_read_outside(index, t) for t in others
        ):
            return []
        positions.append(at)
    return positions


def _match(is_batch_norm: bool, index: UseDef, root: int) -> Splice | None:
    """Match a run of steps, views and casts that leads back from a root to a conv or a linear."""
    if not (positions := _walk_to_layer(index, root)):
        return None
    steps = list[_Step]()
    for op in (index.ops[at] for at in positions[:-1]):
        if step := _describe_step(op):
            steps.append(step)
        elif not operands.is_alias(op):
            return None
    has_batch_norm = any(index.ops[at].operator == "batch_norm" for at in positions)
    if not steps or not (_ends_a_batch_norm(steps) if is_batch_norm else not has_batch_norm):
        return None
    return _fold(index, positions, steps)


def _ends_a_batch_norm(steps: Sequence[_Step]) -> bool:
    """Return whether steps, from last to first, end by scaling and then shifting each channel."""
    last, *earlier = steps
    if last.scales:
        return last.shifts and bool(last.spans)
    return bool(earlier and last.spans and earlier[0].spans) and not earlier[0].shifts


def _fold(index: UseDef, positions: Sequence[int], steps: Sequence[_Step]) -> Splice | None:
    layer, result = index.ops[positions[-1]], index.ops[positions[0]].outputs[0]
    given = dict(zip(layer.roles, layer.inputs, strict=False))
    role = "y" if layer.operator == "matmul" else "weight"
    if not {"x", role} <= given.keys() <= {"x", role, "bias"} or len(given) < len(layer.inputs):
        return None
    weight, out = given[role], layer.outputs[0]
    if not all(each.constant for key, each in given.items() if key != "x"):
        return None
    if not is_float(out.dtype) or out.dtype != result.dtype or "activation" in layer.attrs:
        return None
    scales, shifts = any(step.scales for step in steps), any(step.shifts for step in steps)
    # To scale a quantised or palettised weight, a converter would have to compress it anew.
    if scales and (weight.compression or not is_float(weight.dtype)):
        return None
    axis = next((at for at in _list_channel_axes(layer, weight) if _fits(steps, out, at)), None)
    if axis is None or not (splice := operands.start_splice(index, positions, positions[-1])):
        return None
    if scales:
        given[role] = _recompute(splice, weight)
    if (bias := given.get("bias")) and operands.count_held(bias) >= out.shape[axis]:
        given["bias"] = _recompute(splice, bias)
    elif shifts:
        given["bias"] = splice.constant(out.shape[axis : axis + 1], out.dtype)
    splice.append(replace(layer, inputs=tuple(given.values()), roles=tuple(given)))
    return splice


def _list_channel_axes(layer: Op, weight: Tensor) -> list[int]:
    """Return the axes of a layer's result that can be its channels, with the likeliest first."""
    shape, dims = layer.outputs[0].shape, layer.dims
    last = len(shape) - 1
    if isinstance(dims, MatmulDims):
        terms, _, result = str(layer.attrs.get("equation", "")).partition("->")
        is_last = not result or result[-1] not in terms.partition(",")[0]
        return [last] if is_last and len(weight.shape) == 2 and shape[-1:] == (dims.n,) else []
    if not isinstance(dims, ConvDims):
        return []
    # Only the MLIR dialects of StableHLO and TTIR can have the channels anywhere but first.
    if "hlo." not in layer.type and not layer.type.startswith("tt"):
        return [last - len(dims.out_size)]
    stated = layer.attrs.get("output_feature", layer.attrs.get("channel_dim"))
    axes = [stated] if isinstance(stated, int) else [last, 1]
    return [axis for axis in axes if shape[axis : axis + 1] == (dims.out_channels,)]


def _fits(steps: Sequence[_Step], out: Tensor, axis: int) -> bool:
    """Return whether the constants of all steps vary only with one axis of a layer's result."""
    low, high = prod(out.shape[axis + 1 :]), prod(out.shape[axis:])
    spans = (span for step in steps for span in step.spans)
    return high > 0 and all(not start % low and not high % end for start, end in spans)


def _recompute(splice: Splice, constant: Tensor) -> Tensor:
    """Return a constant with new values. It is a copy if another op still needs the old ones."""
    if _count_readers(splice.index)[constant.name] > 1:
        name = splice.constant((), constant.dtype).name
        return replace(constant, name=name, value=None)
    return constant


@operands.cache_per_graph
def _count_readers(index: UseDef) -> Mapping[str, int]:
    return Counter(each.name for op in index.ops for each in op.inputs if each.constant)


REWRITES = (
    rewrite_at("batch_norm_into_weights", "add batch_norm cast", partial(_match, True)),
    rewrite_at("scale_into_weights", "add cast mul real_div sub", partial(_match, False)),
)
