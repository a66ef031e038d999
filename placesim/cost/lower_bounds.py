"""The least work of each op, wherever its neighbours run. A lower bound is made of these."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, runtime_checkable

from placesim.ir import Graph, Op, Tensor
from placesim.ir.op import touched_fraction
from placesim.lowering.kernels import KernelCounters
from placesim.passes.fusion import work_of

Stays = Callable[[Tensor, Op, Sequence[Op]], bool]
"""Whether a result may stay on chip, given its writer and its readers."""

_MAY_FUSE = ("activation", "batch_norm", "cast", "elementwise", "transcendental")


@runtime_checkable
class Floored(Protocol):
    """A family that knows better than `least_work` does by itself."""

    def least_work(self, graph: Graph, device: str) -> Iterator[KernelCounters | None]:
        """As `least_work`."""


def least_work(
    graph: Graph,
    fuses: Callable[[Op], bool] = lambda op: op.kind in _MAY_FUSE,
    stays: Stays | None = None,
) -> Iterator[KernelCounters | None]:
    """For each op, work that its kernel has at least, or None if it may have no kernel.

    What `fuses` is free behind a product. Nothing is counted that comes through a view.
    """
    traffic = _Traffic(graph, fuses, stays)
    for op in graph.ops:
        if op.kind == "view" or op.name in traffic.joined:
            yield None
            continue
        moved = {True: 0.0, False: float(sum(traffic.written(each, op) for each in op.outputs))}
        for tensor in {tensor.name: tensor for tensor in op.inputs}.values():
            moved[tensor.constant] += traffic.least(tensor) * touched_fraction(op, tensor)
        yield work_of(op, moved[True], moved[False])


class _Traffic:
    def __init__(self, graph: Graph, fuses: Callable[[Op], bool], stays: Stays | None) -> None:
        self.stays, self.kept = stays, {tensor.name for tensor in graph.outputs}
        self.writer = {tensor.name: op for op in graph.ops for tensor in op.outputs}
        self.readers: dict[str, list[Op]] = defaultdict(list)
        self.joined: set[str] = set()
        for op in graph.ops:
            names = {tensor.name for tensor in op.inputs}
            for name in names:
                self.readers[name].append(op)
            alone = (self.writer.get(name) for name in names if len(self.readers[name]) == 1)
            if len(op.outputs) == 1 and fuses(op) and any(map(self._may_take, alone)):
                self.joined.add(op.name)

    def least(self, tensor: Tensor) -> int:
        """The bytes that one pass over it surely moves."""
        if (source := self.writer.get(tensor.name)) is None:
            return tensor.stored_bytes
        is_inner = self.stays is not None and tensor.name not in self.kept
        may_stay = is_inner and self.stays and self.stays(tensor, source, self.readers[tensor.name])
        return 0 if may_stay or source.kind in ("view", "update") else tensor.stored_bytes

    def written(self, tensor: Tensor, op: Op) -> int:
        """In the place of a product's result, its kernel may write that of an op that it fuses."""
        least = self.least(tensor)
        while self._may_take(op) and (after := self.readers[tensor.name]):
            if len(after) > 1 or after[0].name not in self.joined:
                break
            op, tensor = after[0], after[0].outputs[0]
            least = min(least, self.least(tensor))
        return least

    def _may_take(self, op: Op | None) -> bool:
        return op is not None and (op.kind in ("conv", "matmul") or op.name in self.joined)
