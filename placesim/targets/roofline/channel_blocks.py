"""The layout in blocks of channels: ONNX Runtime's NCHWc, as its profiles show it."""

from collections.abc import Hashable
from math import prod
from typing import Literal

from placesim.integers import round_up
from placesim.ir import ConvDims, Op, Tensor
from placesim.lowering.counters import KernelCounters
from placesim.lowering.sequences import Copies
from placesim.passes.fusion import FusionGroup, activation_inputs, is_scale_or_bias

_Layout = Literal["plain", "blocked", "as_inputs"]


class Layouts:
    """The tensors that are blocked so far. It must be shown a graph's groups in running order."""

    def __init__(self, block: int) -> None:
        self.block = block
        self._blocked: set[str] = set()
        self._copied: set[str] = set()
        self._by_form: dict[Hashable, _Layout] = {}

    def plan_copies(self, group: FusionGroup, form: Hashable) -> Copies:
        """Return the reorders that the next group needs. No tensor is reordered twice."""
        if self.block == 1:
            return ()
        if (layout := self._by_form.get(form)) is None:
            layout = self._by_form[form] = _choose_layout(group.head, self.block)
        is_blocked = layout == "blocked"
        if not (is_blocked or self._blocked):
            return ()
        if layout == "as_inputs":
            is_blocked = all(
                each.constant or each.name in self._blocked for each in group.head.inputs
            )
        copies = []
        for slot, tensor in enumerate(group.inputs):
            if tensor.constant or tensor.name in self._copied:
                continue
            # A conv reads an image with few channels as it is.
            needs_blocks = is_blocked and len(tensor.shape) == 4 and tensor.shape[1] >= self.block
            if needs_blocks != (tensor.name in self._blocked):
                self._copied.add(tensor.name)
                name = "blocks of channels" if is_blocked else "plain rows"
                copies.append((slot, _count_reorder(tensor), name))
        if is_blocked:
            self._blocked.update([tensor.name for tensor in group.outputs])
        return tuple(copies)


def count_padding_flops(dims: ConvDims, block: int) -> int:
    """Return what whole blocks of channels, and the border of each row, add to a conv."""
    if not (macs := dims.macs):
        return 0
    is_input_blocked = dims.in_channels >= block
    channels = (dims.out_channels, dims.in_channels) if is_input_blocked else (dims.out_channels,)
    filled = prod([round_up(size, block) / size for size in channels])
    with_border = 1 + (dims.kernel[-1] - 1) / max(dims.out_size[-1], 1)
    return round(2 * macs * (filled * with_border - 1))


def _choose_layout(op: Op, block: int) -> _Layout:
    """Return the layout that an op works in. 'as_inputs' is blocked if all its inputs are."""
    for tensor in op.inputs:
        if not tensor.constant and (len(tensor.shape) != 4 or tensor.dtype != "fp32"):
            return "plain"
    if not (operands := activation_inputs(op)):
        return "plain"
    if op.operator == "conv":
        return "blocked" if len(operands) == 1 else "plain"
    fills_blocks = all(each.shape[1] % block == 0 for each in operands)
    if op.kind == "pool" or (op.kind == "reduce" and op.attrs.get("axes") == (2, 3)):
        return "blocked" if fills_blocks else "plain"
    keeps_blocks = (
        op.kind in ("activation", "batch_norm", "resize")
        or (op.operator == "concat" and op.attrs.get("axis") == 1 and fills_blocks)
        or (op.operator in ("add", "mul") and len({each.shape for each in op.inputs}) == 1)
        or (op.operator == "mul" and is_scale_or_bias(op))
    )
    return "as_inputs" if keeps_blocks else "plain"


def _count_reorder(tensor: Tensor) -> KernelCounters:
    return KernelCounters(
        vector_flops=tensor.elements,
        activation_bytes=2 * tensor.stored_bytes,
        cost_class="copy-relayout",
        dtype=tensor.dtype,
    )
