"""A placed graph as a list of jobs, each of which can be turned into kernels for any pick."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from placesim.errors import located
from placesim.formatting import list_names, pluralise
from placesim.ir import Choice, Graph, Op
from placesim.passes import fusion
from placesim.passes.fusion import Step
from placesim.targets.ascend import knobs, l2_reuse, signatures
from placesim.targets.ascend.dispatch import Dispatcher, Route
from placesim.targets.ascend.kernel_selection import Order, Recipe, recipe_of
from placesim.targets.ascend.knobs import Pick
from placesim.targets.ascend.rules import CUBE, VECTOR, Chip
from placesim.targets.ascend.signatures import Form


class Task(NamedTuple):
    """A step of the graph. Equal ones have the same `number`."""

    step: Step
    order: Order
    number: int
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    pick: Pick


class Compilation:
    """The tasks of a graph, and a cache of their recipes."""

    def __init__(
        self, chip: Chip, dispatcher: Dispatcher, graph: Graph, choices: Mapping[str, Choice]
    ) -> None:
        self.chip, self.dispatcher, self.graph = chip, dispatcher, graph
        self.is_eager = chip.rules.mode == "eager"
        self._returned = {each.name for each in graph.outputs}
        self._recipes: dict[Hashable, Recipe] = {}
        found, numbers = self._steps(choices), dict[Order, int]()
        # The repeats of a trace's row are all worked out from the first.
        firsts: dict[Hashable, Step] = {}
        alike = [
            step
            if step.is_read or step.ops[1:]
            else firsts.setdefault(signatures.signature(step.head), step)
            for step in found
        ]
        traffic = [*map(cache(l2_reuse.moved_bytes), alike)]
        colds = l2_reuse.cold_parts(graph, found, traffic, chip.rules.l2_bytes)
        known: dict[Hashable, tuple[Order, int]] = {}
        self.tasks: list[Task] = []
        for step, first, cold in zip(found, alike, colds, strict=True):
            device = choices[step.head.name].device
            if (key := (first, device, *cold)) not in known:
                order = self._order(step, cold, device)
                known[key] = order, numbers.setdefault(order, len(numbers))
            reads, writes = (tuple(t.name for t in side) for side in (step.inputs, step.outputs))
            self.tasks.append(Task(step, *known[key], reads, writes, pick_of(step, choices)))

    def recipe(self, task: Task, given: Sequence[Form | None], pick: Pick) -> Recipe:
        """A form of None is the tensor's own."""
        key = task.number, tuple(given), pick
        if key not in self._recipes:
            pairs = zip(given, task.order.job.inputs, strict=True)
            lying = [form or operand.form for form, operand in pairs]
            self._recipes[key] = recipe_of(self.chip, task.order, lying, pick)
        return self._recipes[key]

    def recipes(self) -> list[Recipe]:
        """Each task's, with the picks that the graph came with."""
        held: dict[str, Form] = {}
        found = []
        for task in self.tasks:
            found.append(self.recipe(task, [*map(held.get, task.reads)], task.pick))
            held.update(zip(task.writes, found[-1].made, strict=True))
        return found

    def _steps(self, choices: Mapping[str, Choice]) -> list[Step]:
        """The cube hands its results on through its own fixpipe, so the two units fuse."""
        core = Choice(device=CUBE)
        merged = {name: core if each.device == VECTOR else each for name, each in choices.items()}
        return fusion.fused(self.graph, merged, self._fuses)

    def _fuses(self, step: Step, op: Op) -> bool:
        route = self.dispatcher.route(op)
        if step.device != CUBE or route.inputs or route.miss or self.dispatcher.lookup.configs(op):
            return False
        is_bias = fusion.is_scale_or_bias(op)
        if self.is_eager:
            return is_bias and op.operator == "add" and len(step.ops) == 1
        return is_bias or (op.kind == "activation" and len(fusion.flowing(op)) == 1)

    def _order(self, step: Step, cold: Sequence[float], device: str) -> Order:
        job, route = signatures.job_of(step, cold), self.dispatcher.route(step.head)
        if device not in (CUBE, VECTOR):
            route = Route(device)
        cast = dict(zip((each.name for each in step.head.inputs), route.inputs, strict=False))
        dtypes = tuple(cast.get(each.name, each.dtype) for each in step.inputs)
        is_alone = self.graph.structure == "bag" and not self.is_eager
        leaves_plain = tuple(self.is_eager or each.name in self._returned for each in step.outputs)
        return Order(
            job, device, route, dtypes, leaves_plain, signatures.moves_nothing(step), is_alone
        )


def pick_of(step: Step, choices: Mapping[str, Choice]) -> Pick:
    """That of the first of a step's ops that has one."""
    for op in step.ops:
        if (choice := choices.get(op.name)) and choice.is_tuned:
            with located(f"op '{op.name}'"):
                return knobs.pick_of(choice)
    return Pick()


def idle_picks(recipes: Sequence[Recipe]) -> Iterator[str]:
    """A warning for the parts of picks that mean nothing to their ops."""
    if idle := [each for each in recipes if each.ignored]:
        parts = ", ".join(dict.fromkeys(part for each in idle for part in each.ignored))
        kernels = list_names(each.main.job.kernel for each in idle)
        yield f"Ignored {parts} for {pluralise(len(idle), 'op')} that cannot take it: {kernels}."
