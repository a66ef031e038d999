"""The layouts and tilings that each node of a lowered graph can take, with their costs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from placesim.errors import PlacesimError
from placesim.ir import Choice
from placesim.ir.diagnostics import Diagnostic
from placesim.ir.graph import number_keys
from placesim.lowering.driver import Lowering
from placesim.lowering.program import KernelProgram
from placesim.lowering.sequences import KernelSequence, Launch
from placesim.lowering.tunable import Setting, TunableTarget
from placesim.memory.liveness import find_live_ranges
from placesim.memory.plans import Failure

State = int | None
"""The number of a tensor's layout. None is its default layout, in main memory."""

# A tensor that waits longer than this many nodes for its last reader stays off the chip. It would
# save one write and one read, and crowd all that runs in between.
_LONGEST_STAY = 24


@dataclass(frozen=True, slots=True)
class SearchNode:
    """Ops that get one choice between them, the main one first."""

    ops: tuple[str, ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    is_pinned: bool = False
    repeats: int = 1
    """How many nodes of the graph are just like it, as in the layers of a transformer."""
    kind: int = 0
    """A number that nodes with the same options share, or 0 if that is not known."""


@dataclass(frozen=True, slots=True, eq=False)
class Option:
    """One way to run a node, with the conversions that its inputs then need."""

    time_ms: float
    peak_bytes: int
    """The most on-chip memory that it takes beside its inputs."""
    states: tuple[State, ...]
    held_bytes: tuple[int, ...]
    """The state of each output, and the on-chip memory that it keeps."""
    is_default: bool
    sequence: Any = None


class TilingSpace:
    """A graph's nodes in running order, and the options of each.

    The lowering's own configs are the defaults. No option goes against a pin.
    """

    def __init__(
        self, lowering: Lowering, pins: Mapping[str, Choice], time_ms: Callable[[Launch], float]
    ) -> None:
        assert isinstance(lowering.target, TunableTarget)
        self.lowering, self.target, self.time_ms = lowering, lowering.target, time_ms
        self.capacity_bytes = self.target.on_chip_capacity_bytes
        self.pins, counts = lowering.read_configs(pins), Counter(lowering.numbers)
        self.last_reads = find_live_ranges([node.reads for node in lowering.nodes]).last
        """The position of the last node that reads each tensor."""
        self._resting = dict(lowering.input_layouts)
        for node in lowering.nodes:
            layouts = self.target.default_layouts(node.signature)
            self._resting.update(zip(node.writes, layouts, strict=True))
        self._is_movable = list(self._find_movable())
        self._kinds = self._number_kinds()
        self.nodes: Sequence[SearchNode] = [
            SearchNode(
                tuple([op.name for op in group.ops]),
                reads,
                writes,
                pin.is_set,
                counts[number],
                kind + 1,
            )
            for (group, _, reads, writes), pin, number, kind in zip(
                lowering.nodes, self.pins, lowering.numbers, self._kinds, strict=True
            )
        ]
        self._states: dict[Hashable, int] = {}
        self._layouts: list[Hashable] = []
        self._options: dict[Hashable, list[Option]] = {}
        self._defaults: dict[Hashable, Option] = {}
        self._overflows: dict[Hashable, list[int]] = {}
        self._settings: dict[KernelSequence, Setting] = {}

    def options(self, at: int, states: tuple[State, ...]) -> Sequence[Option]:
        """Return the options worth weighing for a node whose inputs are in these states."""
        key = self._kinds[at], states
        if key not in self._options:
            options = list(self.try_candidates(at, self._input_layouts(at, states)))
            if self.target.keeps_tensors_on_chip:
                options = list(self._shortlist(options))
            # A saved choice holds for the inputs that it was made for, and perhaps for no others.
            with suppress(PlacesimError):
                options = options if self.pins[at].is_set else [self.default(at, states), *options]
            self._options[key] = options or [self.default(at, states)]
        return self._options[key]

    def default(self, at: int, states: tuple[State, ...]) -> Option:
        """Return the option of the saved choice, or else the file's, or else the runtime's."""
        key = self._kinds[at], states
        if key not in self._defaults:
            layouts, config = self._input_layouts(at, states), self.lowering.configs[at]
            sequence = self.lowering.select(at, layouts, config)
            self._defaults[key] = self._evaluate(at, sequence, is_default=True)
        return self._defaults[key]

    def try_candidates(self, at: int, layouts: tuple[Hashable, ...]) -> Iterator[Option]:
        """Yield every candidate that the runtime would take. Raise if a pin leaves none."""
        target, pin = self.target, self.pins[at]
        saved = (self.lowering.asked if pin.lays_out else self.lowering.configs)[at]
        signature, usual = self.lowering.nodes[at].signature, None
        configs = list(target.candidates(signature, layouts, saved, pin, self._is_movable[at]))
        if pin.is_set:
            # Under a pin, the default is the saved config with no more changed than the pin says.
            usual = target.knobs.overlay(saved, pin)
            configs = [*dict.fromkeys((usual, *(target.knobs.overlay(c, pin) for c in configs)))]
        errors = []
        for config in configs:
            try:
                sequence = self.lowering.select(at, layouts, config)
            except PlacesimError as error:
                errors.append(error)
                continue
            if config == usual or target.is_launchable(sequence):
                yield self._evaluate(at, sequence, is_default=config == usual)
        if pin.is_set and len(errors) == len(configs):
            raise errors[0]

    def overflows(self, chosen: Sequence[Option]) -> list[int]:
        """Return the nodes at which the runtime's own allocator runs out of on-chip memory."""
        sequences = tuple([option.sequence for option in chosen])
        if sequences not in self._overflows:
            plan = self.target.plan_memory(self.lowering.link(sequences))
            self._overflows[sequences] = self.locate(plan.failures)
        return self._overflows[sequences]

    def locate(self, failures: Sequence[Failure]) -> list[int]:
        """Return the node of each failure that is in on-chip memory."""
        positions = {node.ops[0]: at for at, node in enumerate(self.nodes)} if failures else {}
        return [positions[f.op] for f in failures if f.memory in self.target.on_chip_memories]

    def choice(self, at: int, option: Option) -> Choice:
        """Return an option as a plan keeps it.

        A default leaves open what it did not ask for, unless an optimiser would fill that in.
        """
        node, knobs, sequence = self.lowering.nodes[at], self.target.knobs, option.sequence
        config = sequence.asked if option.is_default else sequence.config
        if self.lowering.optimizer and not config.lays_out:
            config = knobs.restrict(sequence.config, node.signature)
        return knobs.to_choice(config, node.group.device)

    def setting(self, option: Option) -> Setting:
        """Return an option in words."""
        if option.sequence not in self._settings:
            self._settings[option.sequence] = self.target.setting(option.sequence)
        return self._settings[option.sequence]

    def _find_movable(self) -> Iterator[bool]:
        last, returned = self.last_reads, set(self.lowering.graph.use_def.returned)
        for node in reversed(self.lowering.nodes):
            if node.group.is_view and not returned.isdisjoint(node.writes):
                returned.update(node.reads)
        for at, node in enumerate(self.lowering.nodes):
            stays = (0 if name in returned else last.get(name, 0) - at for name in node.writes)
            yield all(0 < stay <= _LONGEST_STAY for stay in stays)

    def _number_kinds(self) -> list[int]:
        """Return a number for each node, which is equal for nodes that have the same options."""
        lowering = self.lowering
        resting = (tuple(map(self._resting.get, node.reads)) for node in lowering.nodes)
        parts = (
            lowering.numbers,
            self.pins,
            lowering.asked,
            lowering.configs,
            self._is_movable,
            resting,
        )
        return number_keys(zip(*parts, strict=True))

    def _input_layouts(self, at: int, states: tuple[State, ...]) -> tuple[Hashable, ...]:
        pairs = zip(self.nodes[at].reads, states, strict=True)
        return tuple(self._resting.get(n) if s is None else self._layouts[s] for n, s in pairs)

    def _evaluate(self, at: int, sequence: KernelSequence, is_default: bool) -> Option:
        peak_bytes, held_bytes = self.target.on_chip_bytes(sequence)
        states = list[State]()
        outputs = zip(self.nodes[at].writes, sequence.layouts, held_bytes, strict=True)
        for name, layout, size_bytes in outputs:
            if layout not in self._states:
                self._states[layout] = len(self._layouts)
                self._layouts.append(layout)
            is_resting = not size_bytes and layout == self._resting[name]
            states.append(None if is_resting else self._states[layout])
        time_ms = sum(self.time_ms(launch) + launch.gap_ms for launch in sequence.launches)
        return Option(time_ms, peak_bytes, tuple(states), held_bytes, is_default, sequence)

    def _shortlist(self, options: Sequence[Option]) -> Iterator[Option]:
        """Yield, for each state of the outputs: the fastest, the smallest, and one in between."""
        by_states: dict[Hashable, list[Option]] = defaultdict(list)
        for option in options:
            by_states[option.states].append(option)
        for rivals in by_states.values():
            front: list[Option] = []
            for option in sorted(rivals, key=lambda each: (each.peak_bytes, each.time_ms)):
                is_faster = not front or option.time_ms < front[-1].time_ms
                if not front or (is_faster and option.peak_bytes <= self.capacity_bytes):
                    front.append(option)
            defaults = (each for each in rivals if each.is_default)
            yield from dict.fromkeys((*defaults, front[-1], front[len(front) // 2], front[0]))


@runtime_checkable
class Remedies(Protocol):
    """A target that can search for the change that gets past a failed allocation."""

    def find_remedies(
        self, space: TilingSpace, program: KernelProgram
    ) -> Iterator[tuple[Failure, Diagnostic | None]]:
        """Yield the failures that are worth showing, each with a remedy if one was sought."""
