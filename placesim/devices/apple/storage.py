"""The blocks of memory behind a graph's tensors: who writes and reads each, and how large it is."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import prod

from placesim.devices.apple.fusion import Step
from placesim.devices.apple.support import Rules
from placesim.graph import Graph, Tensor
from placesim.graph.dtypes import DTYPES


@dataclass(slots=True, eq=False)
class Block:
    """The bytes of one tensor and of every view of it. Steps are given by index."""

    tensor: Tensor
    size_bytes: int
    writer: int | None = None
    readers: list[int] = field(default_factory=list)
    """The steps that read its bytes, in order. A view reads none."""
    kept: bool = False
    """A weight, or an input or output of the model."""
    private: bool = False
    """It never leaves the ANE segment that writes it, so it may live on chip."""


def blocks_of(rules: Rules, graph: Graph, steps: Sequence[Step]) -> dict[str, Block]:
    """The block of each tensor, by the tensor's name."""
    given = (*graph.given, *(tensor for tensor in graph.tensors.values() if tensor.constant))
    # An op of a bag stands for one in the middle of a model, with its tensors in main memory.
    has_edges = graph.structure != "bag"
    blocks = {tensor.name: Block(tensor, tensor.stored_bytes, kept=has_edges) for tensor in given}
    made_by: dict[str, Step] = {}

    def hand_over(tensor: Tensor, reader: Step | None) -> Block:
        block = blocks[tensor.name]
        ends = (made_by.get(tensor.name), reader)
        if has_edges and len({step and step.segment for step in ends}) > 1:
            block.private = False
            if any(step and step.device == "ane" for step in ends):
                block.size_bytes = max(block.size_bytes, bytes_for_ane(rules, tensor))
        return block

    for index, step in enumerate(steps):
        read = [hand_over(tensor, step) for tensor in step.inputs]
        made_by.update({tensor.name: step for tensor in step.outputs})
        if read and (step.is_view or step.head.kind == "update"):
            blocks.update(dict.fromkeys((tensor.name for tensor in step.outputs), read.pop(0)))
        else:
            private = has_edges and step.device == "ane"
            for tensor in step.outputs:
                blocks[tensor.name] = Block(tensor, tensor.stored_bytes, index, private=private)
        for block in dict.fromkeys(read):
            block.readers.append(index)
    for tensor in graph.outputs:
        hand_over(tensor, None).kept = True
    return blocks


def bytes_for_ane(rules: Rules, tensor: Tensor) -> int:
    """The size of a tensor that enters or leaves the ANE."""
    if tensor.compression:
        streams = set(tensor.compression.schemes) <= set(rules.streamed_compression)
        return tensor.stored_bytes if streams else tensor.logical_bytes
    if tensor.constant or not tensor.elements:
        return tensor.stored_bytes
    width = tensor.held_shape[-1] if tensor.shape else 1
    grains = -(-DTYPES[tensor.dtype].size_bytes(width) // rules.io_alignment_bytes)
    return prod(tensor.held_shape) // width * grains * rules.io_alignment_bytes


def weight_bytes(rules: Rules, tensor: Tensor, device: str) -> int:
    """The room that a weight takes on a device. An ANE that cannot stream integers keeps fp16."""
    if device != "ane":
        return tensor.stored_bytes
    is_quantised = "int" in tensor.dtype and DTYPES[tensor.dtype].bits <= 8
    if is_quantised and "affine" not in rules.streamed_compression:
        return DTYPES["fp16"].size_bytes(tensor.elements)
    return bytes_for_ane(rules, tensor)


def needs_relayout(step: Step, tensor: Tensor) -> bool:
    """The ANE works on tiles of row-major tensors, though a matmul can read one transposed."""
    if step.device != "ane" or not tensor.strides or tensor.is_contiguous or step.is_view:
        return False
    if step.head.kind != "matmul" or len(tensor.shape) < 2:
        return True
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (tensor.shape, tensor.strides))
    return not replace(tensor, shape=shape, strides=strides, layout=None).is_contiguous
