"""What lowering did that costs a user time, and that the user can change."""

from collections.abc import Iterator, Mapping, Sequence

from placesim.formatting import format_bytes, format_shape, pluralise
from placesim.passes.fusion import FusionGroup
from placesim.targets.apple.residency import Tiling, works_along_last_axis
from placesim.targets.apple.storage import needs_relayout
from placesim.targets.buffers import Block

_NOTABLE_SPILL_BYTES = 8 * 2**20
_NOTABLE_PADDING_BYTES = 64 * 1024
# Source: ane-study in hw_profiles/base/apple.toml.
_SLOW_TOPK = (
    "A topk on the ANE is slow, and its cost rests on two timings: on an M4, a million input "
    "values added 6 to 10 ms. Try it in the app instead."
)


def of(
    groups: Sequence[FusionGroup], blocks: Mapping[str, Block], tiled: Tiling
) -> tuple[str, ...]:
    """The notes on one lowered graph."""
    distinct = list(dict.fromkeys(blocks.values()))
    has_topk = any(group.head.operator == "topk" and group.device == "ane" for group in groups)
    found = (*_spills(groups, distinct, tiled), *_growth(distinct), *_relayouts(groups))
    return (*found, *[_SLOW_TOPK] * has_topk)


def _relayouts(groups: Sequence[FusionGroup]) -> Iterator[str]:
    strided = [(group, t) for group in groups for t in group.inputs if needs_relayout(group, t)]
    if strided:
        group, worst = max(strided, key=lambda pair: pair[1].stored_bytes)
        extra_bytes = sum(t.fetched_bytes + t.stored_bytes for _, t in strided)
        yield (
            f"The ANE is assumed to copy {pluralise(len(strided), 'strided operand')} into "
            f"row-major order, which adds {format_bytes(extra_bytes)} of traffic. "
            f"The largest is {format_shape(worst.shape)} at {group.head.name}."
        )


def _spills(groups: Sequence[FusionGroup], blocks: list[Block], tiled: Tiling) -> Iterator[str]:
    spilled = [
        (block.size_bytes, groups[reader].head)
        for block in blocks
        if block.private and block not in tiled.on_chip_bytes
        for reader in block.readers
        if block.size_bytes >= _NOTABLE_SPILL_BYTES and works_along_last_axis(groups[reader].head)
    ]
    if spilled:
        size_bytes, op = max(spilled, key=lambda pair: pair[0])
        yield (
            f"A {op.operator} along the last axis is simulated as untiled, so up to "
            f"{format_bytes(size_bytes)} goes through DRAM in {pluralise(len(spilled), 'place')}. "
            "Try that axis as the channels, or work in chunks."
        )


def _growth(blocks: list[Block]) -> Iterator[str]:
    grown = [block for block in blocks if block.size_bytes > block.tensor.stored_bytes]
    if unpacked := [block for block in grown if block.tensor.compression]:
        schemes = {
            s for b in unpacked if b.tensor.compression for s in b.tensor.compression.schemes
        }
        yield (
            f"This ANE cannot stream {' + '.join(sorted(schemes))} compression, so it is charged "
            f"the full size of {pluralise(len(unpacked), 'weight')}."
        )
    padded = [
        block
        for block in grown
        if not block.tensor.constant
        and block.size_bytes >= max(2 * block.tensor.stored_bytes, _NOTABLE_PADDING_BYTES)
    ]
    if padded:
        worst = max(padded, key=lambda block: block.size_bytes)
        others = f" (and {len(padded) - 1} more like it)" if len(padded) > 1 else ""
        yield (
            f"Padding at the ANE's edge grows '{worst.tensor.name}' from "
            f"{format_bytes(worst.tensor.stored_bytes)} to {format_bytes(worst.size_bytes)}"
            f"{others}. Put a long axis last."
        )
