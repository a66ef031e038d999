"""A graph as the kernels that run it, with the buffers that they pass on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from placesim.ir import Graph
from placesim.ir.repeats import Repeat, count_items
from placesim.lowering.counters import KernelCounters
from placesim.lowering.sequences import KernelSequence, Launch
from placesim.passes.fusion import FusionGroup
from placesim.schedule import Buffer


class Node(NamedTuple):
    """A fusion group as a target sees it."""

    group: FusionGroup
    signature: Any
    """All that its kernels depend on but for names, its inputs' layouts and its config."""
    reads: tuple[str, ...]
    """The tensors that fill the input slots of its sequence."""
    writes: tuple[str, ...]


class Kernel(NamedTuple):
    """One launch in its place in a program."""

    name: str
    ops: tuple[str, ...]
    """The ops that it runs, the main one first. Several if fused, none if inserted."""
    launch: Launch
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    step: int | None = None
    """The position of its node and its sequence in the program."""

    @property
    def kind(self) -> str:
        """The runtime's name for the kernel."""
        return self.launch.kernel

    @property
    def device(self) -> str:
        """The device that runs it."""
        return self.launch.device

    @property
    def counters(self) -> KernelCounters:
        """The quantities that its time depends on."""
        return self.launch.counters


@dataclass(frozen=True, slots=True)
class KernelProgram:
    """Kernels in running order. Those of a graph without shapes have no nodes behind them."""

    graph: Graph
    kernels: Sequence[Kernel]
    buffers: Mapping[str, Buffer]
    """A kept buffer of a repeat has the size of all its instances together."""
    nodes: Sequence[Node] = ()
    sequences: Sequence[KernelSequence] = ()
    repeats: Sequence[Repeat] = ()
    """The stretches of `kernels` that run several times."""

    @property
    def steps(self) -> Iterator[tuple[Node, Any]]:
        """Each node with its sequence, which is of the target's own subclass."""
        return zip(self.nodes, self.sequences, strict=True)

    @property
    def counts(self) -> list[int]:
        """How many times each kernel runs."""
        return count_items(len(self.kernels), self.repeats)

    def count_sequences(self) -> Counter[Any]:
        """Return how many times each distinct sequence runs, with every repeat written out."""
        counts = Counter[Any]()
        for node, sequence in self.steps:
            counts[sequence] += node.group.count
        return counts

    def explain(self, kernel: Kernel) -> str:
        """Say how a kernel runs, or why it was inserted."""
        if kernel.step is None:
            return ""
        op = self.nodes[kernel.step].group.head.name
        return self.sequences[kernel.step].explain(kernel.launch, op)
