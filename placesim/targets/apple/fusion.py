"""The fusion groups that Core ML's backends run, and the order in which they run them."""

from bisect import bisect_left
from collections.abc import Iterable

from placesim.ir import Graph, Op
from placesim.ir.repeats import Repeat, check_steady
from placesim.passes.fusion import (
    ACTIVATION,
    CONV_OR_MATMUL,
    SCALE,
    Fusion,
    FusionGroup,
    activation_inputs,
    is_scale_or_bias,
)
from placesim.passes.patterns import chain

_SCALED = chain(CONV_OR_MATMUL, SCALE)
FUSIONS = (Fusion("scale", SCALE.of(_SCALED)), Fusion("activation", ACTIVATION.of(_SCALED)))


def may_fuse(op: Op) -> bool:
    """Return whether an entry of `FUSIONS` could join an op to a conv or a matmul before it."""
    return (op.kind == "activation" and len(activation_inputs(op)) == 1) or is_scale_or_bias(op)


def mark_copying_views(groups: Iterable[FusionGroup]) -> None:
    """Turn each view that changes the last axis into a kernel on the ANE, which copies for it."""
    for group in groups:
        if group.is_view and group.device == "ane" and not group.is_isolated:
            op = group.head
            if op.operator not in ("broadcast", "empty"):
                before, after = op.inputs[0].shape[-1:], op.outputs[0].shape[-1:]
                group.is_view = (before or (1,)) == (after or (1,))


def order_chains(graph: Graph, groups: list[FusionGroup]) -> list[FusionGroup]:
    """Move the sole reader of an ANE group's results up behind it, where its inputs allow."""
    if not graph.has_edges:
        return groups
    readers, returned = graph.use_def.readers, graph.use_def.returned
    by_head = {group.positions[0]: group for group in groups}
    unwritten = set(readers)

    def find_next(group: FusionGroup) -> FusionGroup | None:
        after = set[int]()
        for tensor in group.outputs:
            unwritten.discard(tensor.name)
            after.update((-1,) if tensor.name in returned else readers[tensor.name])
        reader = by_head.get(after.pop()) if len(after) == 1 and group.device == "ane" else None
        if reader is None or reader.segment != group.segment:
            return None
        return reader if unwritten.isdisjoint([each.name for each in reader.inputs]) else None

    order: dict[FusionGroup, int] = {}
    for first in groups:
        group: FusionGroup | None = first
        while group and group not in order:
            order[group] = len(order)
            group = find_next(group)
    if graph.repeats:
        heads = list(by_head)
        repeats = [
            Repeat(bisect_left(heads, start), bisect_left(heads, stop), times)
            for start, stop, times in graph.repeats
        ]
        # A chain that overtakes some groups of every instance gets further ahead with each.
        check_steady([order[group] - at for at, group in enumerate(groups)], repeats)
    return list(order)
