"""A result kernel by kernel, for pictures of time."""

from collections.abc import Iterator
from typing import NamedTuple

from placesim.results.rollup import OVERHEAD, TRANSFERS
from placesim.results.simulation import Result


class Span(NamedTuple):
    """A kernel, or without a name the wait before one. Without a latency, times are percent."""

    name: str
    kind: str
    device: str
    start_ms: float
    duration_ms: float
    ops: tuple[str, ...] = ()
    reason: str = ""


def spans_of(result: Result) -> Iterator[Span]:
    """Yield each kernel in order, after the wait before it, and then the transfers."""
    run = result.run.unrolled
    ops = {op.name: op for op in run.graph.ops}
    for kernel, slot in zip(run.program.kernels, run.schedule.slots, strict=True):
        if slot.overhead_ms:
            start_ms = max(slot.start_ms - slot.overhead_ms, 0.0)
            yield Span("", OVERHEAD, kernel.device, start_ms, slot.overhead_ms)
        op = ops[kernel.ops[0]] if kernel.ops else None
        yield Span(
            (op and op.label) or kernel.name,
            op.kind if op else kernel.kind,
            kernel.device,
            slot.start_ms,
            slot.end_ms - slot.start_ms,
            kernel.ops,
            run.program.explain(kernel),
        )
    for copy in run.schedule.transfers:
        yield Span("", TRANSFERS, copy.target, copy.start_ms, copy.end_ms - copy.start_ms)
