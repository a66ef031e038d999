"""The blocks of memory behind a graph's tensors: who writes and reads each, and how large it is."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from placesim.hardware import Profile
from placesim.ir import Graph, Tensor
from placesim.lowering.kernels import Kernel, KernelCounters
from placesim.passes.fusion import FusionGroup
from placesim.schedule import Buffer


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
    """It never leaves the segment that writes it, whose device may keep it on chip."""


def blocks_of(
    graph: Graph,
    groups: Sequence[FusionGroup],
    accelerator: str | None = None,
    edge_bytes: Callable[[Tensor], int] = lambda tensor: 0,
) -> dict[str, Block]:
    """The block of each tensor, by the tensor's name.

    `accelerator` is a device with a memory on chip, and `edge_bytes` the least size of a tensor
    that enters or leaves it.
    """
    given = (*graph.given, *(tensor for tensor in graph.tensors.values() if tensor.constant))
    # An op of a bag stands for one in the middle of a model, with its tensors in main memory.
    has_edges = graph.structure != "bag"
    blocks = {tensor.name: Block(tensor, tensor.stored_bytes, kept=has_edges) for tensor in given}
    made_by: dict[str, FusionGroup] = {}

    def hand_over(tensor: Tensor, reader: FusionGroup | None) -> Block:
        block = blocks[tensor.name]
        maker = made_by.get(tensor.name)
        if has_edges and (maker and maker.segment) != (reader and reader.segment):
            block.private = False
            if (maker and maker.device == accelerator) or (reader and reader.device == accelerator):
                block.size_bytes = max(block.size_bytes, edge_bytes(tensor))
        return block

    for index, group in enumerate(groups):
        read = [hand_over(tensor, group) for tensor in group.inputs]
        for tensor in group.outputs:
            made_by[tensor.name] = group
        if read and (group.is_view or group.head.kind == "update"):
            blocks.update(dict.fromkeys((tensor.name for tensor in group.outputs), read.pop(0)))
        else:
            private = has_edges and group.device == accelerator
            for tensor in group.outputs:
                blocks[tensor.name] = Block(tensor, tensor.stored_bytes, index, private=private)
        for block in dict.fromkeys(read):
            block.readers.append(index)
    for tensor in graph.outputs:
        hand_over(tensor, None).kept = True
    return blocks


def buffers_of(
    profile: Profile, groups: Sequence[FusionGroup], blocks: Mapping[str, Block]
) -> Iterator[Buffer]:
    """A buffer for each tensor, in the main memory of the device that first has it."""
    for name, block in blocks.items():
        user = block.writer if block.writer is not None else next(iter(block.readers), 0)
        memory = profile.devices[groups[user].device].memory
        if name == block.tensor.name:
            yield Buffer(name, block.size_bytes, memory, block.kept)
        else:
            # A view holds no bytes. Its buffer only makes its readers wait for it.
            yield Buffer(name, 0, memory)


def kernel_of(
    group: FusionGroup, blocks: Mapping[str, Block], work: KernelCounters, tiles: int = 1
) -> Kernel:
    """The kernel of a step. It reads its operands, and whatever they are views of."""
    names = [tensor.name for tensor in group.inputs]
    roots = [] if group.is_view else [blocks[name].tensor.name for name in names]
    return Kernel(
        name=group.head.name,
        kind=group.head.kind,
        device=group.device,
        ops=tuple([op.name for op in group.ops]),
        work=work,
        reads=tuple(names if roots == names else dict.fromkeys(names + roots)),
        writes=tuple([tensor.name for tensor in group.outputs]),
        tiles=tiles,
    )
