"""A whole graph's recipes for some picks, and a replay of the allocator along them."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from placesim.errors import located
from placesim.formatting import list_names, pluralise
from placesim.ir import Choice, Graph
from placesim.lowering.kernels import Failure
from placesim.targets.tenstorrent import kernel_selection, knobs, signatures
from placesim.targets.tenstorrent.allocator import Allocator
from placesim.targets.tenstorrent.knobs import KernelConfig
from placesim.targets.tenstorrent.rules import Chip, Rules
from placesim.targets.tenstorrent.sequence import KernelSequence
from placesim.targets.tenstorrent.signatures import OpSignature
from placesim.targets.tenstorrent.storage import L1, TensorSpec, recorded


@dataclass(slots=True)
class Replay:
    """What the allocator went through."""

    held_bytes: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    """By memory, in one bank during each kernel. A view counts as one."""
    failures: list[tuple[int, Failure]] = field(default_factory=list)
    """The first of each task in each memory, with the task's index."""
    crowding: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    """For a task that fails, the size and the writer of each older tensor in L1."""


class Compilation:
    """A graph's tasks on one chip. Recipes are kept, so that trying other picks is cheap."""

    def __init__(
        self, chip: Chip, rules: Rules, graph: Graph, choices: Mapping[str, Choice]
    ) -> None:
        self.chip, self.rules, self.graph, self.choices = chip, rules, graph, choices
        self.tasks = list(signatures.tasks(chip, graph, choices, rules.weight_dtype))
        numbers: dict[OpSignature, int] = {}
        self.numbers = [numbers.setdefault(task.signature, len(numbers)) for task in self.tasks]
        """Equal jobs have one number."""
        self.unused: list[str] = []
        """The ops whose choice says something that does not apply to them."""
        self.picks = [self.pick_of(at, choices) for at in range(len(self.tasks))]
        self.given = {each.name: recorded(each, chip) for each in graph.inputs}
        self._recipes: dict[Hashable, KernelSequence] = {}

    def pick_of(self, at: int, choices: Mapping[str, Choice]) -> KernelConfig:
        """What the choices for a task's ops come to. The main op's counts most."""
        task, config = self.tasks[at], KernelConfig()
        for op in reversed(task.group.ops):
            choice = choices.get(op.name)
            if choice and choice.is_tuned:
                with located(f"the choice for '{op.name}'"):
                    config = config.under(knobs.pick_of(choice, self.chip))
        if not config.is_set:
            return config
        if (applied := knobs.applying(task.signature, config)) != config:
            self.unused.append(task.group.head.name)
        return applied

    def warnings(self) -> Iterator[str]:
        """Of choices that were not followed in full."""
        if self.unused:
            yield (
                f"A part of the choice means nothing for {pluralise(len(self.unused), 'op')}, "
                f"and is ignored there: {list_names(self.unused, 3)}."
            )

    def launch_ms(self, at: int) -> float:
        """The gap before each of a task's kernels. A trace's times are without it."""
        return 0.0 if self.tasks[at].signature.mode == signatures.TRACED else self.rules.launch_ms

    def inputs(self, at: int, made: Mapping[str, TensorSpec]) -> tuple[TensorSpec, ...]:
        """A task's inputs as it finds them, given what earlier ones have made."""
        task = self.tasks[at]
        return tuple(
            operand.home
            if operand.is_fixed
            else made.get(name) or self.given.get(name, operand.home)
            for name, operand in zip(task.reads, task.signature.inputs, strict=True)
        )

    def sequence(
        self, at: int, inputs: tuple[TensorSpec, ...], config: KernelConfig
    ) -> KernelSequence:
        """The recipe of a task."""
        key = self.numbers[at], inputs, config
        if (sequence := self._recipes.get(key)) is None:
            with located(f"op '{self.tasks[at].group.head.name}'"):
                sequence = kernel_selection.arrange(
                    self.chip, self.tasks[at].signature, inputs, config
                )
            self._recipes[key] = sequence
        return sequence

    def sequences(self, chosen: Sequence[KernelConfig]) -> list[KernelSequence]:
        """Those of all tasks, with a pick for each."""
        made: dict[str, TensorSpec] = {}
        sequences = []
        for at, (task, config) in enumerate(zip(self.tasks, chosen, strict=True)):
            sequences.append(sequence := self.sequence(at, self.inputs(at, made), config))
            made.update(zip(task.writes, sequence.made, strict=True))
        return sequences

    def replay(self, sequences: Sequence[KernelSequence]) -> Replay:
        """A tensor is freed after its last reader. In a bag, each op has the chip to itself."""
        replay, every = Replay(), list(enumerate(sequences))
        for run in [[each] for each in every] if self.graph.structure == "bag" else [every]:
            self._replay(replay, run)
        return replay

    def _replay(self, replay: Replay, run: Sequence[tuple[int, KernelSequence]]) -> None:
        allocator, (names, owners) = Allocator(self.chip), self._buffers(run)
        ends: dict[Hashable, tuple[int, int]] = {}
        for at, sequence in run:
            for index, call in enumerate(sequence.calls):
                ends.update({names[at][slot]: (at, index) for slot in (*call.reads, *call.writes)})
        for output in self.graph.outputs:
            ends.pop(owners.get(output.name), None)
        found: dict[tuple[int, str | None], Failure] = {}

        def note(at: int, failure: Failure | None) -> None:
            if failure and found.setdefault((at, failure.memory), failure) is failure:
                replay.failures.append((at, failure))
                blocks = allocator.banks[L1].blocks.items()
                older = ((size, name[0]) for name, (_, size) in blocks if isinstance(name, tuple))
                replay.crowding.setdefault(at, [each for each in older if each[1] != at])

        for at, name, tensor in self._resident(run, names):
            note(at, allocator.tensor(self.tasks[at].group.head.name, name, tensor))
            ends.pop(name, None)
        for at, sequence in run:
            for failure in self._run(replay, allocator, at, sequence, names[at], ends):
                note(at, failure)

    def _run(
        self,
        replay: Replay,
        allocator: Allocator,
        at: int,
        sequence: KernelSequence,
        names: Sequence[Hashable],
        ends: Mapping[Hashable, tuple[int, int]],
    ) -> Iterator[Failure | None]:
        op = self.tasks[at].group.head.name
        for index, call in enumerate((*sequence.calls, *[None] * sequence.is_view)):
            used = [names[slot] for slot in (*call.reads, *call.writes)] if call else []
            done = [name for name in used if ends.get(name) == (at, index)]
            buffer_bytes = 0
            if call:
                if call.kernel == "move":  # It frees its input first, and may overlap it.
                    allocator.free(used[0])
                yield from (allocator.tensor(op, names[s], sequence.slots[s]) for s in call.writes)
                yield allocator.small(op, call.work, call.small_bytes) if call.small_bytes else None
                buffer_bytes = allocator.granted(call.buffer_bytes, call.spare_bytes)
                yield allocator.buffers(op, buffer_bytes)
            for memory, bank in allocator.banks.items():
                replay.held_bytes[memory].append(bank.held_bytes + buffer_bytes * (memory == L1))
            # A tensor that found no room in L1 must not make later ops fail as well.
            for name in (*done, *allocator.banks[L1].outside()):
                allocator.free(name)

    def _buffers(
        self, run: Sequence[tuple[int, KernelSequence]]
    ) -> tuple[dict[int, list[Hashable]], dict[str, Hashable]]:
        """The buffer of each task's slots, and of each tensor: a name, or its task and slot."""
        names, owners = dict[int, list[Hashable]](), dict[str, Hashable]()
        for at, sequence in run:
            task = self.tasks[at]
            own: list[Hashable] = [owners.get(name, name) for name in task.reads]
            for slot in range(sequence.input_count, len(sequence.slots)):
                own.append(own[sequence.roots[slot]] if slot in sequence.roots else (at, slot))
            owners.update(zip(task.writes, (own[slot] for slot in sequence.results), strict=True))
            names[at] = own
        return names, owners

    @staticmethod
    def _resident(
        run: Sequence[tuple[int, KernelSequence]], names: Mapping[int, Sequence[Hashable]]
    ) -> Iterator[tuple[int, Hashable, TensorSpec]]:
        """The weights and inputs, which are there from the start to the end."""
        seen = set()
        for at, sequence in run:
            for name, tensor in zip(
                names[at][: sequence.input_count], sequence.slots, strict=False
            ):
                if isinstance(name, str) and name not in seen:
                    seen.add(name)
                    yield at, name, tensor
