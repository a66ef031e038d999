"""What a kernel does, as counters, and the named terms of the time that this takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

from placesim.ir import AttentionDims, Op
from placesim.ir.kinds import KINDS
from placesim.lowering import cost_classes


# It is never changed, but a frozen dataclass takes four times as long to make.
@dataclass(slots=True, unsafe_hash=True)
class KernelCounters:
    """The quantities that a kernel's time depends on. Equal counters are costed once."""

    matrix_flops: int = 0
    vector_flops: int = 0
    weight_bytes: int = 0
    """Constants fetched from the device's main memory."""
    activation_bytes: int = 0
    """Everything else that is read from it or written to it."""
    launches: int = 1
    _: KW_ONLY
    cost_class: str = "unknown"
    """Whose fitted factors apply: a kind of op, or a variant of one."""
    dtype: str = ""
    padding_flops: int = 0
    """What the matrix units spend on partly filled blocks."""
    refetched_bytes: int = 0
    """Traffic beyond one pass over each operand."""
    crosses_bus: ClassVar[bool] = False
    """It is a copy between a card and its host."""

    @property
    def flops(self) -> int:
        """The matrix FLOPs, or the vector FLOPs of a kernel that has none."""
        return self.matrix_flops or self.vector_flops

    @property
    def bytes(self) -> int:
        """The bytes of one pass over the operands and results."""
        return self.weight_bytes + self.activation_bytes


NO_WORK = KernelCounters(launches=0, cost_class="view")
"""The counters of a view, for which no kernel is launched."""


@dataclass(frozen=True, slots=True)
class Terms:
    """The named parts of a kernel's time at the profile's rates, in milliseconds."""

    lanes: tuple[Mapping[str, float], ...]
    """The terms of one lane add up. Lanes run at once, so the longest counts."""
    serial: Mapping[str, float] = field(default_factory=dict)
    limit_ms: float = 0.0
    """The physical limit: no kernel that does this work is faster."""

    def timed(self, factors: Mapping[str, float], floor: float = 0) -> tuple[float, str | None]:
        """Return the time with each term times its factor, and the largest term that counts.

        The lanes take at least `floor` times the limit.
        """
        longest: dict[str, float] = {}
        longest_ms = -1.0
        for lane in self.lanes:
            scaled = {name: ms * factors.get(name, 1.0) for name, ms in lane.items()}
            if (lane_ms := sum(scaled.values())) > longest_ms:
                longest, longest_ms = scaled, lane_ms
        serial = {name: ms * factors.get(name, 1.0) for name, ms in self.serial.items()}
        duration_ms = max(longest_ms, self.limit_ms * floor) + sum(serial.values())
        counted = longest | serial
        return duration_ms, max(counted, key=counted.__getitem__) if duration_ms else None


def count_work(op: Op, weight_bytes: float, activation_bytes: float, **more: Any) -> KernelCounters:
    """Return the counters of the kernel that an op leads, given its traffic and other fields."""
    # An op that only moves data still passes each element through the vector units, as a matmul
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
