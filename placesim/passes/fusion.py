"""Ops to steps: an op, with those that a runtime fuses onto its output."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from placesim.ir import AttentionDims, Choice, Graph, Op, Tensor
from placesim.ir.kinds import KINDS
from placesim.lowering import cost_classes
from placesim.lowering.kernels import KernelCounters

_BIAS_TYPES = ("add", "batch_norm", "maximum", "minimum", "mul", "sub")
Readers = Mapping[str, set[str | None]]


@dataclass(slots=True, eq=False)
class FusionGroup:
    """What becomes one kernel."""

    ops: list[Op]
    device: str
    segment: int
    is_read: bool = True
    """False in a bag of ops, where nothing reads what a step leaves behind."""
    keeps_last_axis: bool = False
    """Its device has to copy a tensor to change the last axis."""
    head: Op = field(init=False)
    """The op that does the main work."""
    inputs: list[Tensor] = field(init=False)
    """What it reads from outside itself, each tensor once."""
    outputs: tuple[Tensor, ...] = field(init=False)
    """What it leaves behind."""

    def __post_init__(self) -> None:
        [self.head] = self.ops
        self.inputs = list({tensor.name: tensor for tensor in self.head.inputs}.values())
        self.outputs = self.head.outputs

    def add(self, op: Op) -> None:
        """Fuse an op onto its end."""
        known = {tensor.name for each in self.ops for tensor in (*each.inputs, *each.outputs)}
        self.inputs += {each.name: each for each in op.inputs if each.name not in known}.values()
        self.outputs = op.outputs
        self.ops.append(op)

    @property
    def is_view(self) -> bool:
        """Whether it only renames its input."""
        op = self.head
        if op.kind != "view" or not op.outputs:
            return False
        if op.operator in ("broadcast", "empty") or not self.is_read:
            return True
        if not op.inputs or len(op.outputs) != 1:
            return False
        before, after = (tensor.shape[-1:] or (1,) for tensor in (op.inputs[0], op.outputs[0]))
        return not self.keeps_last_axis or before == after

    def takes(self, op: Op) -> bool:
        """Whether it is a product that has had no activation yet, and `op` keeps its shape."""
        if self.head.kind not in ("conv", "matmul") or self.ops[-1].kind == "activation":
            return False
        return len(self.outputs) == 1 and [t.shape for t in op.outputs] == [self.outputs[0].shape]


def readers_of(graph: Graph) -> dict[str, set[str | None]]:
    """The ops that read each tensor, by name. None stands for the model's caller."""
    readers: dict[str, set[str | None]] = defaultdict(set)
    for op in graph.ops:
        for tensor in op.inputs:
            readers[tensor.name].add(op.name)
    for tensor in graph.outputs:
        readers[tensor.name].add(None)
    return readers


def fused(
    graph: Graph,
    choices: Mapping[str, Choice],
    fuses: Callable[[FusionGroup, Op], bool],
    readers: Readers | None = None,
) -> list[FusionGroup]:
    """An op may join the step that writes its latest operand, if nothing else reads that."""
    readers = readers or readers_of(graph)
    groups: list[FusionGroup] = []
    writer: dict[str, int] = {}
    segment, previous = 0, None
    for op in graph.ops:
        device = choices[op.name].device
        segment, previous = segment + (device != previous), device
        at, name = max([(-1, ""), *[(writer.get(t.name, -1), t.name) for t in op.inputs]])
        may_join = at >= 0 and len(readers[name]) == 1 and groups[at].segment == segment
        if may_join and groups[at].takes(op) and fuses(groups[at], op):
            groups[at].add(op)
        else:
            at = len(groups)
            groups.append(FusionGroup([op], device, segment, graph.structure != "bag"))
        for tensor in op.outputs:
            writer[tensor.name] = at
    return groups


def activation_inputs(op: Op) -> list[Tensor]:
    """The operands that are not constants."""
    return [tensor for tensor in op.inputs if not tensor.constant]


def is_scale_or_bias(op: Op) -> bool:
    """Whether it applies one constant to each channel of a tensor."""
    constants = (tensor for tensor in op.inputs if tensor.constant)
    return (
        op.operator in _BIAS_TYPES
        and len(activation_inputs(op)) == 1
        and all(sum(size > 1 for size in each.held_shape) <= 1 for each in constants)
    )


def work_of(op: Op, weight_bytes: float, activation_bytes: float, **more: Any) -> KernelCounters:
    """The arithmetic of the kernel that an op leads, with what else a family has counted."""
    # An op that only moves data still passes each element through the vector units, as a product
    # does with its results.
    moved = op.inputs[1:2] if op.kind == "update" else op.outputs
    vector_flops = (0 if op.dims else op.flops) or sum([each.elements for each in moved])
    if isinstance(op.dims, AttentionDims):
        vector_flops = op.dims.scores * KINDS["softmax"].flops_per_element
    typed = op.inputs if op.dims else op.outputs or op.inputs
    return KernelCounters(
        2 * op.macs,
        vector_flops,
        round(weight_bytes),
        round(activation_bytes),
        cost_class=more.pop("cost_class", None) or cost_classes.of(op),
        dtype=typed[0].dtype,
        **more,
    )
