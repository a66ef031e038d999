"""A placed graph as a list of jobs, each of which can be turned into kernels for any pick."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from placesim.errors import located
from placesim.formatting import list_names, pluralise
from placesim.ir import Choice, Graph, Op
from placesim.passes import fusion
from placesim.passes.fusion import FusionGroup
from placesim.targets.ascend import knobs, l2_reuse, signatures
from placesim.targets.ascend.dispatch import Dispatcher, Route
from placesim.targets.ascend.kernel_selection import KernelSequence, Order, recipe_of
from placesim.targets.ascend.knobs import KernelConfig
from placesim.targets.ascend.rules import CUBE, VECTOR, Chip
from placesim.targets.ascend.signatures import TensorFormat


class Task(NamedTuple):
    """A step of the graph. Equal ones have the same `number`."""

    group: FusionGroup
    order: Order
    number: int
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    config: KernelConfig


class Compilation:
    """The tasks of a graph, and a cache of their recipes."""

    def __init__(
        self, chip: Chip, dispatcher: Dispatcher, graph: Graph, choices: Mapping[str, Choice]
    ) -> None:
        self.chip, self.dispatcher, self.graph = chip, dispatcher, graph
        self.is_eager = chip.rules.mode == "eager"
        self._returned = {each.name for each in graph.outputs}
        self._recipes: dict[Hashable, KernelSequence] = {}
        found, numbers = self._steps(choices), dict[Order, int]()
        # The repeats of a trace's row are all worked out from the first.
        firsts: dict[Hashable, FusionGroup] = {}
        alike = [
            group
            if group.is_read or group.ops[1:]
            else firsts.setdefault(signatures.row_key(group.head), group)
            for group in found
        ]
        traffic = [*map(cache(l2_reuse.moved_bytes), alike)]
        colds = l2_reuse.cold_parts(graph, found, traffic, chip.rules.l2_bytes)
        known: dict[Hashable, tuple[Order, int]] = {}
        self.tasks: list[Task] = []
        for group, first, cold in zip(found, alike, colds, strict=True):
            device = choices[group.head.name].device
            if (key := (first, device, *cold)) not in known:
                order = self._order(group, cold, device)
                known[key] = order, numbers.setdefault(order, len(numbers))
            reads, writes = (tuple(t.name for t in side) for side in (group.inputs, group.outputs))
            self.tasks.append(Task(group, *known[key], reads, writes, pick_of(group, choices)))

    def sequence(
        self, task: Task, given: Sequence[TensorFormat | None], config: KernelConfig
    ) -> KernelSequence:
        """A form of None is the tensor's own."""
        key = task.number, tuple(given), config
        if key not in self._recipes:
            pairs = zip(given, task.order.signature.inputs, strict=True)
            stored = [form or operand.form for form, operand in pairs]
            self._recipes[key] = recipe_of(self.chip, task.order, stored, config)
        return self._recipes[key]

    def sequences(self) -> list[KernelSequence]:
        """Each task's, with the picks that the graph came with."""
        held: dict[str, TensorFormat] = {}
        found = []
        for task in self.tasks:
            found.append(self.sequence(task, [*map(held.get, task.reads)], task.config))
            held.update(zip(task.writes, found[-1].made, strict=True))
        return found

    def _steps(self, choices: Mapping[str, Choice]) -> list[FusionGroup]:
        """The cube hands its results on through its own fixpipe, so the two units fuse."""
        core = Choice(device=CUBE)
        merged = {name: core if each.device == VECTOR else each for name, each in choices.items()}
        return fusion.fused(self.graph, merged, self._fuses)

    def _fuses(self, group: FusionGroup, op: Op) -> bool:
        route = self.dispatcher.route(op)
        if group.device != CUBE or route.inputs or route.miss or self.dispatcher.lookup.configs(op):
            return False
        is_bias = fusion.is_scale_or_bias(op)
        if self.is_eager:
            return is_bias and op.operator == "add" and len(group.ops) == 1
        return is_bias or (op.kind == "activation" and len(fusion.activation_inputs(op)) == 1)

    def _order(self, group: FusionGroup, cold: Sequence[float], device: str) -> Order:
        signature, route = signatures.job_of(group, cold), self.dispatcher.route(group.head)
        if device not in (CUBE, VECTOR):
            route = Route(device)
        cast = dict(zip((each.name for each in group.head.inputs), route.inputs, strict=False))
        dtypes = tuple(cast.get(each.name, each.dtype) for each in group.inputs)
        is_alone = self.graph.structure == "bag" and not self.is_eager
        leaves_plain = tuple(self.is_eager or each.name in self._returned for each in group.outputs)
        return Order(
            signature,
            device,
            route,
            dtypes,
            leaves_plain,
            signatures.moves_nothing(group),
            is_alone,
        )


def pick_of(group: FusionGroup, choices: Mapping[str, Choice]) -> KernelConfig:
    """That of the first of a step's ops that has one."""
    for op in group.ops:
        if (choice := choices.get(op.name)) and choice.is_tuned:
            with located(f"op '{op.name}'"):
                return knobs.pick_of(choice)
    return KernelConfig()


def idle_picks(sequences: Sequence[KernelSequence]) -> Iterator[str]:
    """A warning for the parts of picks that mean nothing to their ops."""
    if idle := [each for each in sequences if each.ignored]:
        parts = ", ".join(dict.fromkeys(part for each in idle for part in each.ignored))
        kernels = list_names(each.main.signature.kernel for each in idle)
        yield f"Ignored {parts} for {pluralise(len(idle), 'op')} that cannot take it: {kernels}."
