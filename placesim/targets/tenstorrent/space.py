"""The `Space` of a compilation: its candidates, costed and thinned out."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress

from placesim.errors import PlacesimError
from placesim.ir import Choice
from placesim.lowering.search_space import Node, Option, Setting, State, StoredTensor
from placesim.targets.tenstorrent import candidates, knobs, layout_audit, ttnn_arguments
from placesim.targets.tenstorrent.compilation import Compilation
from placesim.targets.tenstorrent.counters import TensixCounters
from placesim.targets.tenstorrent.sequence import Call, KernelSequence
from placesim.targets.tenstorrent.storage import DRAM, L1, TensorSpec

# A tensor that waits longer than this many jobs for its last reader stays out of L1. It would save
# one write and one read, and crowd all that runs in between.
_LONGEST_STAY = 24


class Space:
    """States are numbers, each of which stands for a `TensorSpec`."""

    api = "ttnn arguments"

    def __init__(
        self, compilation: Compilation, pins: Mapping[str, Choice], time_ms: Callable[[Call], float]
    ) -> None:
        self.grid: tuple[int, int] | None = compilation.chip.grid
        self.compilation, self.time_ms = compilation, time_ms
        self.capacity_bytes = compilation.chip.l1_bank_bytes
        tasks, counts = compilation.tasks, Counter(compilation.numbers)
        self.pins = [compilation.pick_of(at, pins) for at in range(len(tasks))]
        self.warnings: Sequence[str] = list(compilation.warnings())
        self.nodes: Sequence[Node] = [
            Node(
                tuple(op.name for op in task.group.ops),
                task.reads,
                task.writes,
                pin.is_set,
                counts[number],
            )
            for task, pin, number in zip(tasks, self.pins, compilation.numbers, strict=True)
        ]
        ends = {name: at for at, task in enumerate(tasks) for name in task.reads}
        returned = {each.name for each in compilation.graph.outputs}
        self.is_movable = [
            all(
                0 < ends.get(name, 0) - at <= _LONGEST_STAY and name not in returned
                for name in task.writes
            )
            for at, task in enumerate(tasks)
        ]
        self.resting = {
            name: each
            for task in tasks
            for name, each in zip(task.writes, task.signature.outputs, strict=True)
        }
        self.stored: dict[TensorSpec, int] = {}
        self.states: list[TensorSpec] = []
        self._kinds = self._node_kinds()
        self._options: dict[Hashable, list[Option]] = {}
        self._defaults: dict[Hashable, Option] = {}
        self._settings: dict[Option, Setting] = {}

    def options(self, at: int, states: tuple[State, ...]) -> Sequence[Option]:
        """For each state of the output: the fastest, the smallest, and one in between."""
        key = self._kinds[at], states
        if key not in self._options:
            groups: dict[Hashable, list[Option]] = defaultdict(list)
            for option in self.tried(at, self._inputs(at, states)):
                groups[option.states].append(option)
            kept = [each for group in groups.values() for each in self._thinned(group)]
            # A saved choice holds for the inputs that it was made for, and perhaps for no others.
            with suppress(PlacesimError):
                kept = kept if self.pins[at].is_set else [self.default(at, states), *kept]
            self._options[key] = kept or [self.default(at, states)]
        return self._options[key]

    def default(self, at: int, states: tuple[State, ...]) -> Option:
        """A saved choice, or else the file's layout, or else TT-NN's."""
        key = self._kinds[at], states
        if key not in self._defaults:
            sequence = self.compilation.sequence(
                at, self._inputs(at, states), self.compilation.picks[at]
            )
            self._defaults[key] = self._option(at, sequence, is_default=True)
        return self._defaults[key]

    def tried(self, at: int, inputs: tuple[TensorSpec, ...]) -> Iterator[Option]:
        """Every candidate that TT-NN would take. A pin that leaves none raises."""
        compilation, pin, saved = self.compilation, self.pins[at], self.compilation.picks[at]
        found = candidates.of(
            compilation.chip, compilation.tasks[at].signature, inputs, self.is_movable[at]
        )
        found = [each._replace(fidelity=saved.fidelity) for each in found]
        if pin.is_set:
            found = list(dict.fromkeys(each.under(pin) for each in (saved, *found)))
        errors = []
        for config in found:
            try:
                # Under a pin, the default is the usual pick with no more changed than it says.
                is_usual = pin.is_set and config == saved.under(pin)
                yield self._option(at, compilation.sequence(at, inputs, config), is_usual)
            except PlacesimError as error:
                errors.append(error)
        if pin.is_set and len(errors) == len(found):
            raise errors[0]

    def overflows(self, chosen: Sequence[Option]) -> list[int]:
        """By a replay of the allocator."""
        failures = self.compilation.replay([each.plan for each in chosen]).failures
        return [at for at, failure in failures if str(failure.memory).startswith(L1)]

    def choice(self, option: Option) -> Choice:
        """With nothing left open, unless it follows a config that only the file can state."""
        return knobs.choice_of(option.plan.asked if option.is_default else option.plan.config)

    def setting(self, at: int, option: Option) -> Setting:
        """The words of a pin, and the arguments of the call."""
        if option in self._settings:
            return self._settings[option]
        sequence: KernelSequence = option.plan
        work = sequence.main_call and sequence.main_call.work
        is_on_host = self.compilation.tasks[at].signature.host_work is not None
        self._settings[option] = Setting(
            choice="cpu" if is_on_host else knobs.text_of(sequence.config),
            kernels=tuple(call.kernel for call in sequence.calls),
            program=sequence.program,
            cores=work.cores if isinstance(work, TensixCounters) else None,
            tiling=dict(sequence.config.tiling),
            config=ttnn_arguments.text(sequence),
        )
        return self._settings[option]

    def tensors(self, chosen: Sequence[Option]) -> list[StoredTensor]:
        """Each with what its file recorded."""
        return list(layout_audit.tensors(self.compilation, [each.plan for each in chosen]))

    def _node_kinds(self) -> list[int]:
        """Nodes of one kind have the same options for the same states."""
        compilation, kinds = self.compilation, dict[Hashable, int]()
        described = (
            (
                number,
                self.pins[at],
                compilation.picks[at],
                self.is_movable[at],
                compilation.inputs(at, self.resting),
            )
            for at, number in enumerate(compilation.numbers)
        )
        return [kinds.setdefault(each, len(kinds)) for each in described]

    def _inputs(self, at: int, states: tuple[State, ...]) -> tuple[TensorSpec, ...]:
        usual = self.compilation.inputs(at, self.resting)
        pairs = zip(usual, states, strict=True)
        return tuple(
            self.states[state] if isinstance(state, int) else each for each, state in pairs
        )

    def _option(self, at: int, sequence: KernelSequence, is_default: bool) -> Option:
        made, states = sequence.made, list[State]()
        for tensor, usual in zip(made, self.compilation.tasks[at].signature.outputs, strict=True):
            if tensor not in self.stored:
                self.stored[tensor] = len(self.states)
                self.states.append(tensor)
            states.append(
                None if tensor == usual and tensor.memory == DRAM else self.stored[tensor]
            )
        held_bytes = tuple(each.l1_bytes(sequence.chip) for each in made)
        time_ms = sum(
            self.time_ms(call) + call.launches * self.compilation.launch_ms(at)
            for call in sequence.calls
        )
        return Option(
            time_ms, sequence.peak_bytes(), tuple(states), held_bytes, is_default, sequence
        )

    def _thinned(self, options: Sequence[Option]) -> list[Option]:
        front: list[Option] = []
        for option in sorted(options, key=lambda each: (each.peak_bytes, each.time_ms)):
            is_faster = not front or option.time_ms < front[-1].time_ms
            if not front or (is_faster and option.peak_bytes <= self.capacity_bytes):
                front.append(option)
        usual = (each for each in options if each.is_default)
        return list(dict.fromkeys((*usual, front[-1], front[len(front) // 2], front[0])))
