"""Ops to steps: the units that Core ML's backends run, in the order that they run them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from placesim.graph import Choice, Graph, Op, Tensor

_BIAS_TYPES = ("add", "batch_norm", "maximum", "minimum", "mul", "sub")


@dataclass(slots=True, eq=False)
class Step:
    """An op, with those that are fused onto its output."""

    ops: list[Op]
    device: str
    segment: int
    is_read: bool = True
    """False in a bag of ops, where nothing reads what a step leaves behind."""

    @property
    def head(self) -> Op:
        """The op that does the main work."""
        return self.ops[0]

    @property
    def inputs(self) -> list[Tensor]:
        """What it reads from outside itself, each tensor once."""
        fused = (tensor for op in self.ops[1:] for tensor in op.inputs if tensor.constant)
        return list({tensor.name: tensor for tensor in (*self.head.inputs, *fused)}.values())

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """What it leaves behind."""
        return self.ops[-1].outputs

    @property
    def is_view(self) -> bool:
        """Whether it only renames its input. The ANE copies if the last axis changes."""
        op = self.head
        if op.kind != "view" or not op.outputs:
            return False
        if op.operator in ("broadcast", "empty") or not self.is_read:
            return True
        if not op.inputs or len(op.outputs) != 1:
            return False
        before, after = (tensor.shape[-1:] or (1,) for tensor in (op.inputs[0], op.outputs[0]))
        return self.device != "ane" or before == after


def steps_of(graph: Graph, choices: Mapping[str, Choice]) -> list[Step]:
    """Fuse bias and activation onto convs and matmuls, and run the ANE's chains back to back."""
    readers: dict[str, set[str | None]] = defaultdict(set)
    for op in graph.ops:
        for tensor in op.inputs:
            readers[tensor.name].add(op.name)
    for tensor in graph.outputs:
        readers[tensor.name].add(None)
    steps: list[Step] = []
    writer: dict[str, Step] = {}
    segment, previous = 0, None
    for op in graph.ops:
        device = choices[op.name].device
        segment, previous = segment + (device != previous), device
        flowing = [tensor for tensor in op.inputs if not tensor.constant]
        alone = len(flowing) == 1 and len(readers[flowing[0].name]) == 1
        step = writer.get(flowing[0].name) if alone else None
        if step and step.segment == segment and _fuses(step, op):
            step.ops.append(op)
        else:
            steps.append(step := Step([op], device, segment, graph.structure != "bag"))
        writer.update({tensor.name: step for tensor in op.outputs})
    return _chains_together(steps, readers, writer)


def _fuses(step: Step, op: Op) -> bool:
    if step.head.kind not in ("conv", "matmul") or step.ops[-1].kind == "activation":
        return False
    if len(step.outputs) != 1 or [t.shape for t in op.outputs] != [step.outputs[0].shape]:
        return False
    return op.kind == "activation" or (
        op.operator in _BIAS_TYPES
        and all(sum(size > 1 for size in t.held_shape) <= 1 for t in op.inputs if t.constant)
    )


def _chains_together(
    steps: list[Step], readers: Mapping[str, set[str | None]], writer: Mapping[str, Step]
) -> list[Step]:
    """Move the sole reader of an ANE step's output up behind it, where its other inputs allow."""
    step_of: dict[str | None, Step] = {step.head.name: step for step in steps}
    done: dict[Step, None] = {}
    for first in steps:
        step: Step | None = first
        while step and step not in done:
            done[step] = None
            names = {name for tensor in step.outputs for name in readers[tensor.name]}
            step = step_of.get(names.pop()) if len(names) == 1 and step.device == "ane" else None
            if step and not (
                step.segment == first.segment
                and all(writer.get(tensor.name, first) in done for tensor in step.inputs)
            ):
                step = None
    return list(done)
