"""The blocks of memory behind a graph's tensors: who writes and reads each, and how large it is."""

from collections.abc import Sequence
from dataclasses import dataclass, field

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
    given = (*graph.inputs, *(tensor for tensor in graph.tensors.values() if tensor.constant))
    blocks = {tensor.name: Block(tensor, tensor.stored_bytes, kept=True) for tensor in given}
    made_by: dict[str, Step] = {}

    def hand_over(tensor: Tensor, reader: Step | None) -> Block:
        block = blocks[tensor.name]
        ends = (made_by.get(tensor.name), reader)
        if len({step and step.segment for step in ends}) > 1:
            block.private = False
            if any(step and step.device == "ane" for step in ends):
                block.size_bytes = max(block.size_bytes, _bytes_for_ane(rules, tensor))
        return block

    for index, step in enumerate(steps):
        read = [hand_over(tensor, step) for tensor in step.inputs]
        made_by.update({tensor.name: step for tensor in step.outputs})
        if step.is_view:
            blocks[step.outputs[0].name] = read.pop(0)
        else:
            for tensor in step.outputs:
                private = step.device == "ane"
                blocks[tensor.name] = Block(tensor, tensor.stored_bytes, index, private=private)
        for block in dict.fromkeys(read):
            block.readers.append(index)
    for tensor in graph.outputs:
        hand_over(tensor, None).kept = True
    return blocks


def _bytes_for_ane(rules: Rules, tensor: Tensor) -> int:
    """The size of a tensor that enters or leaves the ANE."""
    if tensor.compression:
        streams = set(tensor.compression.schemes) <= set(rules.streamed_compression)
        return tensor.stored_bytes if streams else tensor.logical_bytes
    if tensor.constant or not tensor.elements:
        return tensor.stored_bytes
    width = tensor.shape[-1] if tensor.shape else 1
    grains = -(-DTYPES[tensor.dtype].size_bytes(width) // rules.io_alignment_bytes)
    return tensor.elements // width * grains * rules.io_alignment_bytes
