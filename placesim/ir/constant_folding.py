"""The constants that ops on constants leave behind. Only their sizes are worked out."""

from collections.abc import Container
from dataclasses import replace
from math import prod

from placesim.ir.op import Op
from placesim.ir.tensor import Compression, Tensor, dense_strides

_REARRANGING = ("view", "transpose", "cast")
_POINTWISE = ("elementwise", "activation", "transcendental")


def can_fold(op: Op) -> bool:
    """Products stay, so that FLOPs are the file's. So do unknown ops, so that they are listed."""
    if op.dims or op.kind in ("unknown", "collective") or op.operator.startswith("random_"):
        return False
    return bool(op.outputs) and all(tensor.constant for tensor in op.inputs)


def results(op: Op) -> tuple[Tensor, ...]:
    """The op's outputs as constants. What was a broadcast or was quantised stays as small."""
    return tuple(_result(op, replace(tensor, constant=True)) for tensor in op.outputs)


def held_along(tensor: Tensor, axes: Container[object]) -> Tensor:
    """The tensor as a broadcast of values that differ only along `axes`."""
    held = tuple(size if axis in axes else 1 for axis, size in enumerate(tensor.shape))
    if held == tensor.shape:
        return tensor
    steps = (step if axis in axes else 0 for axis, step in enumerate(dense_strides(held)))
    return replace(tensor, strides=tuple(steps))


def _result(op: Op, result: Tensor) -> Tensor:
    if result.layout or result.strides:
        return result
    if op.operator in ("empty", "fill", "fill_like"):
        return held_along(result, ())
    if op.inputs and (packed := _compression(op, op.inputs[0])):
        return replace(result, compression=packed)
    patterns = {each.held_shape for each in op.inputs if prod(each.held_shape) > 1}
    repeats = any(each.held_shape != each.shape for each in op.inputs)
    if op.kind in (*_REARRANGING, *_POINTWISE) and repeats and len(patterns) <= 1:
        if not patterns:
            return held_along(result, ())
        if (held := prod(patterns.pop())) in result.shape:
            return held_along(result, (result.shape.index(held),))
    return result


def _compression(op: Op, source: Tensor) -> Compression | None:
    if op.operator == "dequantize":
        stored_bytes = sum(each.stored_bytes for each in op.inputs)
        if stored_bytes < op.outputs[0].logical_bytes:
            return Compression(schemes=("affine",), stored_bytes=stored_bytes)
    return source.compression if op.kind in _REARRANGING and len(op.outputs) == 1 else None
