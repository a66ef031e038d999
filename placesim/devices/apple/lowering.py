"""A placed graph as kernels and buffers."""

from collections.abc import Mapping

from placesim.devices.apple import fusion, notes, storage, tiling
from placesim.devices.apple.fusion import Step
from placesim.devices.apple.storage import Block
from placesim.devices.apple.support import Rules
from placesim.devices.apple.tiling import Tiling
from placesim.devices.family import Kernel, Lowered, Work
from placesim.graph import AttentionDims, Choice, Graph
from placesim.graph.kinds import KINDS
from placesim.graph.op import touched_fraction
from placesim.hardware import Profile
from placesim.schedule import Buffer


def lower(profile: Profile, rules: Rules, graph: Graph, choices: Mapping[str, Choice]) -> Lowered:
    """Fuse, size the buffers, tile, and count each kernel's work."""
    steps = fusion.steps_of(graph, choices)
    blocks = storage.blocks_of(rules, graph, steps)
    on_chip = profile.devices["ane"].on_chip
    tiled = Tiling()
    if on_chip:
        tiled = tiling.tile(steps, blocks, profile.memories[on_chip].capacity_bytes)
    buffers = {}
    for name, block in blocks.items():
        user = block.writer if block.writer is not None else next(iter(block.readers), 0)
        memory = profile.devices[steps[user].device].memory
        if name != block.tensor.name:
            # A view holds no bytes. Its buffer only makes its readers wait for it.
            buffers[name] = Buffer(name, 0, memory)
        elif on_chip and block in tiled.on_chip_bytes:
            buffers[name] = Buffer(name, tiled.on_chip_bytes[block], on_chip)
        else:
            buffers[name] = Buffer(name, block.size_bytes, memory, block.kept)
    kernels = (
        _kernel(step, blocks, tiled, tiled.tiles.get(at, 1)) for at, step in enumerate(steps)
    )
    return Lowered(tuple(kernels), buffers, notes.of(steps, blocks, tiled))


def _kernel(step: Step, blocks: Mapping[str, Block], tiled: Tiling, tiles: int) -> Kernel:
    names = [tensor.name for tensor in step.inputs]
    roots = [] if step.is_view else [blocks[name].tensor.name for name in names]
    return Kernel(
        name=step.head.name,
        kind=step.head.kind,
        device=step.device,
        ops=tuple(op.name for op in step.ops),
        work=Work(launches=0) if step.is_view else _work(step, blocks, tiled, tiles),
        reads=tuple(dict.fromkeys(names + roots)),
        writes=tuple(tensor.name for tensor in step.outputs),
        tiles=1 if step.is_view else tiles,
    )


def _work(step: Step, blocks: Mapping[str, Block], tiled: Tiling, tiles: int) -> Work:
    op = step.head
    again = {tensor.name for tensor in tiling.refetched(step)} if tiles > 1 else set()
    traffic = {True: 0.0, False: 0.0}  # by whether the tensor is a constant
    for tensor in step.inputs:
        if (block := blocks[tensor.name]) not in tiled.on_chip_bytes:
            times = tiles if tensor.name in again else touched_fraction(op, tensor)
            wasted = tensor.fetched_bytes - tensor.stored_bytes
            # A re-layout writes a row-major copy, which the op then reads.
            copied = 2 * tensor.stored_bytes * storage.needs_relayout(step, tensor)
            traffic[block.tensor.constant] += (block.size_bytes + wasted + copied) * times
    for tensor in step.outputs:
        if (block := blocks[tensor.name]) not in tiled.on_chip_bytes:
            traffic[False] += op.written_bytes if op.kind == "update" else block.size_bytes
    if isinstance(op.dims, AttentionDims):
        vector_flops = op.dims.scores * KINDS["softmax"].flops_per_element
    else:
        # An op that only moves data still passes each element through the vector units.
        moved = op.inputs[1:2] if op.kind == "update" else op.outputs
        vector_flops = 0 if op.dims else op.flops or sum(each.elements for each in moved)
    return Work(2 * op.macs, vector_flops, round(traffic[True]), round(traffic[False]), tiles)
