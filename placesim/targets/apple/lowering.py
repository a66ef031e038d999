"""A placed graph as kernels and buffers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from placesim.cost import lower_bounds
from placesim.hardware import Profile
from placesim.ir import Choice, Graph, Op, Tensor
from placesim.ir.op import touched_fraction
from placesim.lowering.kernels import KernelCounters, KernelProgram
from placesim.passes.fusion import FusionGroup, work_of
from placesim.schedule import Buffer
from placesim.targets.apple import fusion, notes, residency, storage
from placesim.targets.apple.residency import Tiling
from placesim.targets.apple.support import Rules
from placesim.targets.buffers import Block, blocks_of, buffers_of, kernel_of


def lower(
    profile: Profile, rules: Rules, graph: Graph, choices: Mapping[str, Choice]
) -> KernelProgram:
    """Fuse, size the buffers, tile, and count each kernel's work."""
    groups = fusion.steps_of(graph, choices)
    blocks = blocks_of(graph, groups, "ane", partial(storage.bytes_for_ane, rules))
    buffers = {buffer.name: buffer for buffer in buffers_of(profile, groups, blocks)}
    tiled, capacity_bytes = Tiling(), None
    if on_chip := profile.devices["ane"].on_chip:
        capacity_bytes = profile.memories[on_chip].capacity_bytes
        tiled = residency.tile(groups, blocks, capacity_bytes)
        for block, size_bytes in tiled.on_chip_bytes.items():
            buffers[block.tensor.name] = Buffer(block.tensor.name, size_bytes, on_chip)
    kernels, view = [], KernelCounters(launches=0, cost_class="view")
    for at, group in enumerate(groups):
        tiles, work = 1, view
        if not group.is_view:
            tiles = tiled.tiles.get(at, 1)
            work = _work(group, blocks, tiled, tiles, capacity_bytes)
        kernels.append(kernel_of(group, blocks, work, tiles))
    return KernelProgram(tuple(kernels), buffers, notes.of(groups, blocks, tiled))


def _work(
    group: FusionGroup,
    blocks: Mapping[str, Block],
    tiled: Tiling,
    tiles: int,
    capacity_bytes: int | None,
) -> KernelCounters:
    op = group.head
    again = {tensor.name for tensor in residency.refetched(group)} if tiles > 1 else ()
    traffic = {True: 0.0, False: 0.0}  # by whether the tensor is a constant
    refetched_bytes = 0
    for tensor in group.inputs:
        if (block := blocks[tensor.name]) not in tiled.on_chip_bytes:
            wasted = tensor.fetched_bytes - tensor.stored_bytes
            # A re-layout writes a row-major copy, which the op then reads.
            copied = 2 * tensor.stored_bytes * storage.needs_relayout(group, tensor)
            one_pass = block.size_bytes + wasted + copied
            traffic[block.tensor.constant] += one_pass * touched_fraction(op, tensor)
            refetched_bytes += one_pass * (tiles - 1) * (tensor.name in again)
    for tensor in group.outputs:
        if (block := blocks[tensor.name]) not in tiled.on_chip_bytes:
            traffic[False] += op.written_bytes if op.kind == "update" else block.size_bytes
    if group.device != "ane":
        return work_of(op, traffic[True], traffic[False])
    if tiles == 1 and capacity_bytes:
        refetched_bytes = residency.blocked_refetch_bytes(group, capacity_bytes)
    padding = _padding(op, blocks)
    return work_of(
        op,
        traffic[True],
        traffic[False],
        launches=tiles,
        padding_flops=round(2 * op.macs * padding) if padding else 0,
        refetched_bytes=refetched_bytes,
        cost_class=_class_on_ane(op),
    )


def least_work(profile: Profile, graph: Graph, device: str) -> Iterator[KernelCounters | None]:
    """The ANE may keep any result on chip that fits, or that can pass on in tiles."""
    if device != "ane":
        yield from lower_bounds.least_work(graph, fusion.fuses)
        return
    on_chip = profile.devices[device].on_chip
    capacity_bytes = profile.memories[on_chip].capacity_bytes if on_chip else 0

    def stays(tensor: Tensor, writer: Op, readers: Sequence[Op]) -> bool:
        real = [op for op in readers if op.kind != "view"]
        # The ops that are fused into one kernel read a tensor as one.
        is_link = sum(not fusion.fuses(op) for op in real) <= 1
        is_link = is_link and all(map(residency.works_in_tiles, (writer, *real)))
        return is_link or tensor.stored_bytes <= capacity_bytes

    for op, work in zip(
        graph.ops, lower_bounds.least_work(graph, fusion.fuses, stays), strict=True
    ):
        yield work and replace(work, cost_class=_class_on_ane(op) or work.cost_class)


def _class_on_ane(op: Op) -> str | None:
    return f"{op.kind}-last_axis" if residency.works_along_last_axis(op) else None


def _padding(op: Op, blocks: Mapping[str, Block]) -> float:
    """A conv also works through the padding in the rows of an image that enters the ANE."""
    if op.kind != "conv" or (block := blocks[op.inputs[0].name]).tensor.name != op.inputs[0].name:
        return 0.0
    return block.size_bytes / block.tensor.stored_bytes - 1 if block.tensor.stored_bytes else 0.0
