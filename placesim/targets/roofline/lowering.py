"""A placed graph as kernels, by the rewrites of ONNX Runtime's CPU provider.

Other runtimes fuse much the same. The blocked layout is its NCHWc, as its profiles show it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod

from placesim.hardware import Profile
from placesim.integers import round_up
from placesim.ir import Choice, ConvDims, Graph, Op, Tensor
from placesim.ir.builder import make_op
from placesim.ir.op import touched_fraction
from placesim.lowering import cost_classes
from placesim.lowering.kernels import Kernel, KernelCounters, KernelProgram
from placesim.passes.fusion import FusionGroup, activation_inputs, fused, is_scale_or_bias, work_of
from placesim.targets.buffers import blocks_of, buffers_of, kernel_of
from placesim.targets.roofline.rules import Rules


def lower(
    profile: Profile, rules: Rules, graph: Graph, choices: Mapping[str, Choice]
) -> KernelProgram:
    """Fuse, insert reorders, and count each kernel's work."""
    groups = fused(graph, choices, lambda group, op: rules.fuses and _fuses(group, op))
    blocks = blocks_of(graph, groups)
    layouts = _Layouts(rules.channel_block if graph.structure == "dag" else 1)
    kernels: list[Kernel] = []
    for group in groups:
        kernels += layouts.reorders(group)
        kernels.append(kernel_of(group, blocks, _work(group, rules.channel_block)))
    buffers = {buffer.name: buffer for buffer in buffers_of(profile, groups, blocks)}
    return KernelProgram(tuple(kernels), buffers)


def _fuses(group: FusionGroup, op: Op) -> bool:
    if op.kind == "activation":
        return cost_classes.of(op) == "activation" and len(activation_inputs(op)) == 1
    has_sum = any(len(activation_inputs(each)) > 1 for each in group.ops[1:])
    return not has_sum and (is_scale_or_bias(op) or (group.head.kind == "conv" and _is_sum(op)))


def _is_sum(op: Op) -> bool:
    return (
        op.operator == "add" and len({t.name for t in activation_inputs(op)}) == 2 and _is_even(op)
    )


def _is_even(op: Op) -> bool:
    """Whether nothing is broadcast."""
    return len({tensor.shape for tensor in op.inputs}) == 1


def _work(group: FusionGroup, channel_block: int) -> KernelCounters:
    op = group.head
    if group.is_view:
        return KernelCounters(cost_class="view", dtype=group.outputs[0].dtype)
    traffic = {True: 0.0, False: float(group.ops[-1].written_bytes)}  # by whether it is a constant
    # Fused scales and biases are folded into the weights.
    for tensor in (each for each in group.inputs if each in op.inputs or not each.constant):
        traffic[tensor.constant] += tensor.fetched_bytes * touched_fraction(op, tensor)
    work = work_of(op, traffic[True], traffic[False])
    if not isinstance(op.dims, ConvDims) or not op.macs:
        return work
    return replace(work, padding_flops=round(work.matrix_flops * _padding(op.dims, channel_block)))


def _padding(dims: ConvDims, block: int) -> float:
    """The part by which whole blocks of channels, and the border of each row, add to a conv."""
    channels = [dims.out_channels, *[dims.in_channels] * (dims.in_channels >= block)]
    filled = prod(round_up(size, block) / size for size in channels)
    return filled * (1 + (dims.kernel[-1] - 1) / max(dims.out_size[-1], 1)) - 1


class _Layouts:
    """Which tensors are in blocks of channels, and which have a copy in the other layout."""

    def __init__(self, block: int) -> None:
        self.block = block
        self.blocked: set[str] = set()
        self.copied: set[str] = set()

    def reorders(self, group: FusionGroup) -> Iterator[Kernel]:
        """The copies that a step needs first."""
        if self.block == 1:
            return
        wants_blocks = self._wants_blocks(group.head)
        for tensor in group.inputs:
            # A conv reads an image with few channels as it is.
            is_image = len(tensor.shape) == 4 and tensor.shape[1] >= self.block
            differs = (tensor.name in self.blocked) != (wants_blocks and is_image)
            if differs and not tensor.constant and tensor.name not in self.copied:
                self.copied.add(tensor.name)
                yield _reorder(tensor, group, wants_blocks)
        if wants_blocks:
            self.blocked.update(tensor.name for tensor in group.outputs)

    def _wants_blocks(self, op: Op) -> bool:
        operands = activation_inputs(op)
        if not operands or any(len(each.shape) != 4 or each.dtype != "fp32" for each in operands):
            return False
        if op.operator == "conv":
            return len(operands) == 1
        is_whole = all(each.shape[1] % self.block == 0 for each in operands)
        if op.kind == "pool" or (op.kind == "reduce" and op.attrs.get("axes") == (2, 3)):
            return is_whole
        keeps = (
            op.kind in ("activation", "batch_norm", "resize")
            or (op.operator == "concat" and op.attrs.get("axis") == 1 and is_whole)
            or (op.operator in ("add", "mul") and _is_even(op))
            or (op.operator == "mul" and is_scale_or_bias(op))
        )
        return keeps and all(each.name in self.blocked for each in operands)


def _reorder(tensor: Tensor, reader: FusionGroup, into_blocks: bool) -> Kernel:
    name = f"{tensor.name}:reorder"
    op = make_op(name, "relayout", "relayout", [("x", tensor)], [replace(tensor, name=name)])
    layout = "blocks of channels" if into_blocks else "plain rows"
    return Kernel(
        name=name,
        kind=op.kind,
        device=reader.device,
        ops=(),
        work=work_of(op, 0, 2 * tensor.stored_bytes),
        reads=(tensor.name,),
        reason=f"inserted: {reader.head.name} works on {layout}",
    )
