"""The steps that Core ML's backends run, in the order that they run them."""

from collections.abc import Mapping

from placesim.ir import Choice, Graph, Op
from placesim.passes.fusion import Readers, Step, flowing, fused, is_scale_or_bias, readers_of


def steps_of(graph: Graph, choices: Mapping[str, Choice]) -> list[Step]:
    """Fuse bias and activation onto convs and matmuls, and run the ANE's chains back to back."""
    readers = readers_of(graph)
    steps = fused(graph, choices, lambda _, op: fuses(op), readers)
    for step in steps:
        step.keeps_last_axis = step.device == "ane"
    return _chains_together(steps, readers)


def fuses(op: Op) -> bool:
    """Whether it can join the product before it."""
    return (op.kind == "activation" and len(flowing(op)) == 1) or is_scale_or_bias(op)


def _chains_together(steps: list[Step], readers: Readers) -> list[Step]:
    """Move the sole reader of an ANE step's output up behind it, where its other inputs allow."""
    step_of: dict[str | None, Step] = {step.head.name: step for step in steps}
    writer = {tensor.name: step for step in steps for tensor in step.outputs}
    done: dict[Step, None] = {}
    for first in steps:
        step: Step | None = first
        while step and step not in done:
            done[step] = None
            names = {name for tensor in step.outputs for name in readers[tensor.name]}
            step = step_of.get(names.pop()) if len(names) == 1 and step.device == "ane" else None
            for tensor in step.inputs if step else ():
                if writer.get(tensor.name, first) not in done:
                    step = None
            step = step if step and step.segment == first.segment else None
    return list(done)
