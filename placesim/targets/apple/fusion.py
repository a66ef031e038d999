"""The steps that Core ML's backends run, in the order that they run them."""

from collections.abc import Mapping

from placesim.ir import Choice, Graph, Op
from placesim.passes.fusion import (
    FusionGroup,
    Readers,
    activation_inputs,
    fused,
    is_scale_or_bias,
    readers_of,
)


def steps_of(graph: Graph, choices: Mapping[str, Choice]) -> list[FusionGroup]:
    """Fuse bias and activation onto convs and matmuls, and run the ANE's chains back to back."""
    readers = readers_of(graph)
    groups = fused(graph, choices, lambda _, op: fuses(op), readers)
    for group in groups:
        group.keeps_last_axis = group.device == "ane"
    return _chains_together(groups, readers)


def fuses(op: Op) -> bool:
    """Whether it can join the product before it."""
    return (op.kind == "activation" and len(activation_inputs(op)) == 1) or is_scale_or_bias(op)


def _chains_together(groups: list[FusionGroup], readers: Readers) -> list[FusionGroup]:
    """Move the sole reader of an ANE step's output up behind it, where its other inputs allow."""
    step_of: dict[str | None, FusionGroup] = {group.head.name: group for group in groups}
    writer = {tensor.name: group for group in groups for tensor in group.outputs}
    done: dict[FusionGroup, None] = {}
    for first in groups:
        group: FusionGroup | None = first
        while group and group not in done:
            done[group] = None
            names = {name for tensor in group.outputs for name in readers[tensor.name]}
            group = step_of.get(names.pop()) if len(names) == 1 and group.device == "ane" else None
            for tensor in group.inputs if group else ():
                if writer.get(tensor.name, first) not in done:
                    group = None
            group = group if group and group.segment == first.segment else None
    return list(done)
