"""How large a tensor is as the ANE keeps it."""

from dataclasses import replace
from math import prod

from placesim.integers import ceil_div
from placesim.ir import Tensor
from placesim.ir.dtypes import DTYPES
from placesim.passes.fusion import FusionGroup
from placesim.targets.apple.support import Rules


def bytes_for_ane(rules: Rules, tensor: Tensor) -> int:
    """The size of a tensor that enters or leaves the ANE."""
    if tensor.compression:
        streams = set(tensor.compression.schemes) <= set(rules.streamed_compression)
        return tensor.stored_bytes if streams else tensor.logical_bytes
    if tensor.constant or not tensor.elements:
        return tensor.stored_bytes
    width = tensor.held_shape[-1] if tensor.shape else 1
    grains = ceil_div(DTYPES[tensor.dtype].size_bytes(width), rules.io_alignment_bytes)
    return prod(tensor.held_shape) // width * grains * rules.io_alignment_bytes


def weight_bytes(rules: Rules, tensor: Tensor, device: str) -> int:
    """The room that a weight takes on a device. An ANE that cannot stream integers keeps fp16."""
    if device != "ane":
        return tensor.stored_bytes
    is_quantised = "int" in tensor.dtype and DTYPES[tensor.dtype].bits <= 8
    if is_quantised and "affine" not in rules.streamed_compression:
        return DTYPES["fp16"].size_bytes(tensor.elements)
    return bytes_for_ane(rules, tensor)


def needs_relayout(group: FusionGroup, tensor: Tensor) -> bool:
    """The ANE works on tiles of row-major tensors, though a matmul can read one transposed."""
    if group.device != "ane" or not tensor.strides or tensor.is_contiguous or group.is_view:
        return False
    if group.head.kind != "matmul" or len(tensor.shape) < 2:
        return True
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (tensor.shape, tensor.strides))
    return not replace(tensor, shape=shape, strides=strides, layout=None).is_contiguous
