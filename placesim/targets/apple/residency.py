"""Which of the ANE's intermediates stay on chip.

A chain of steps runs tile by tile, so that what passes between them never reaches main memory. Each
tile fetches the chain's weights again, so a chain grows only while that costs less than it saves.
Other intermediates stay on chip whole if there is room, the shortest-lived first.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from placesim.integers import ceil_div
from placesim.ir import MatmulDims, Op, Tensor
from placesim.passes.fusion import FusionGroup
from placesim.passes.operand_order import move_bias_last
from placesim.targets.buffers import Block

_NEED_EVERY_ROW = (
    "attention",
    "recurrent",
    "sort",
    "fft",
    "update",
    "transpose",
    "gather",
    "scatter",
    "view",
)
_ALONG_AN_AXIS = ("norm", "reduce", "softmax")


@dataclass(slots=True)
class Tiling:
    """The outcome for a whole graph."""

    on_chip_bytes: dict[Block, int] = field(default_factory=dict)
    """The blocks that stay on chip, with the room that each takes: one tile of it."""
    tiles: dict[int, int] = field(default_factory=dict)
    """By step, for those in a chain."""


class _Chain(NamedTuple):
    last_bytes: int = 0
    widest_bytes: int = 0
    """The most that one step has on chip: its input and its output."""
    passed_bytes: int = 0
    refetched_bytes: int = 0

    def tiles(self, capacity_bytes: int) -> int:
        # Less a byte for each of the two tiles that may be rounded up.
        return self.widest_bytes // max(capacity_bytes - 2, 1) + 1

    def saved_bytes(self, capacity_bytes: int) -> int:
        return 2 * self.passed_bytes - (self.tiles(capacity_bytes) - 1) * self.refetched_bytes


def tile(groups: Sequence[FusionGroup], blocks: Mapping[str, Block], capacity_bytes: int) -> Tiling:
    """Decide what stays in an on-chip memory of the given size."""
    tiling = Tiling()
    held = [0] * len(groups)
    lives = {block: _lifetime(block) for block in blocks.values() if block.private}

    def keep(block: Block, size_bytes: int) -> None:
        tiling.on_chip_bytes[block] = size_bytes
        for index in lives[block]:
            held[index] += size_bytes

    for links, tiles in _chains(groups, list(lives), capacity_bytes):
        for block in links:
            keep(block, ceil_div(block.size_bytes, tiles))
            tiling.tiles.update(dict.fromkeys(lives[block], tiles))
    others = [block for block in lives if block not in tiling.on_chip_bytes]
    for block in sorted(others, key=lambda block: len(lives[block])):
        room = capacity_bytes - block.size_bytes
        if room >= 0 and all(held[at] <= room for at in lives[block]):
            keep(block, block.size_bytes)
    return tiling


def refetched(group: FusionGroup) -> list[Tensor]:
    """The operands that each tile of a step needs whole: all but the one that flows through."""
    if not group.head.dims:
        return []
    operands = sorted(group.inputs, key=lambda tensor: (not tensor.constant, tensor.elements))
    return operands[:-1]


def blocked_refetch_bytes(group: FusionGroup, capacity_bytes: int) -> int:
    """Where neither operand of a product fits on chip, each block of one needs all of the other."""
    op = move_bias_last(group.head)
    if op.kind not in ("conv", "matmul") or len(op.inputs) < 2:
        return 0
    is_batched = isinstance(op.dims, MatmulDims) and len(op.inputs[1].shape) > 2
    products = max(op.dims.batch, 1) if op.dims and is_batched else 1
    smaller, larger = sorted(tensor.stored_bytes // products for tensor in op.inputs[:2])
    return products * larger * max(smaller - capacity_bytes, 0) // capacity_bytes


def works_along_last_axis(op: Op) -> bool:
    """Tiles cut the last axis, so such an op must see its whole input."""
    if op.kind not in _ALONG_AN_AXIS or not op.inputs:
        return False
    axes = op.attrs.get("axes", op.attrs.get("axis", -1))
    last = len(op.inputs[0].shape) - 1
    return bool({-1, last} & set(axes if isinstance(axes, tuple) else (axes,)))


def _lifetime(block: Block) -> range:
    start = block.writer or 0
    return range(start, (block.readers[-1] if block.readers else start) + 1)


def _chains(
    groups: Sequence[FusionGroup], private: Sequence[Block], capacity_bytes: int
) -> Iterator[tuple[list[Block], int]]:
    chain, links = _Chain(), list[Block]()
    for block in filter(lambda block: _is_link(groups, block), private):
        writer, reader = groups[block.writer or 0], groups[block.readers[0]]
        if links and links[-1].readers != [block.writer]:
            yield links, chain.tiles(capacity_bytes)
            chain, links = _Chain(), []
        longer = _extended(chain, block, (reader,) if links else (writer, reader))
        if longer.saved_bytes(capacity_bytes) > chain.saved_bytes(capacity_bytes):
            chain = longer
            links.append(block)
    if links:
        yield links, chain.tiles(capacity_bytes)


def _extended(chain: _Chain, block: Block, joining: Sequence[FusionGroup]) -> _Chain:
    weights = sum(tensor.stored_bytes for group in joining for tensor in refetched(group))
    return _Chain(
        last_bytes=block.size_bytes,
        widest_bytes=max(chain.widest_bytes, chain.last_bytes + block.size_bytes),
        passed_bytes=chain.passed_bytes + block.size_bytes,
        refetched_bytes=chain.refetched_bytes + weights,
    )


def _is_link(groups: Sequence[FusionGroup], block: Block) -> bool:
    """Whether the block goes from one step straight to the next, and both can work in tiles."""
    if len(block.readers) != 1:
        return False
    first, last = block.writer or 0, block.readers[0]
    return (
        len(groups[first].outputs) == 1
        and (last == first + 1 or all(groups[at].is_view for at in range(first + 1, last)))
        and works_in_tiles(groups[first].head)
        and works_in_tiles(groups[last].head)
    )


def works_in_tiles(op: Op) -> bool:
    """Whether it can be part of a chain."""
    return op.kind not in _NEED_EVERY_ROW and not works_along_last_axis(op)
