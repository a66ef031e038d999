"""The one way from a placed graph to a program of kernels, for every target."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any, Protocol, cast, runtime_checkable

from placesim.errors import PlacesimError, located
from placesim.ir import Choice, Graph
from placesim.ir.diagnostics import Diagnostic, warning
from placesim.ir.graph import number_keys
from placesim.ir.repeats import NotSteadyError, Repeat, check_steady
from placesim.lowering.counters import KernelCounters
from placesim.lowering.knobs import NO_CONFIG, KernelConfig
from placesim.lowering.program import Kernel, KernelProgram, Node
from placesim.lowering.sequences import KernelSequence, Launch, SingleKernel, number_slots
from placesim.lowering.target import Target
from placesim.memory.plans import Failure, MemoryPlan
from placesim.passes.fusion import FusionGroup
from placesim.schedule import Buffer


class Optimizer(Protocol):
    """A vendor's compiler, which gives a config to each node that is asked for none."""

    def choose_configs(self) -> list[KernelConfig[Any]]:
        """Return a config for each node of its lowering."""

    def spill_at(self, failures: Collection[Failure]) -> bool:
        """Take less memory where the allocator has failed, and return whether that was possible."""


@runtime_checkable
class Optimizing(Protocol):
    """A target whose compiler may choose layouts and tilings by itself."""

    def make_optimizer(self, lowering: Lowering) -> Optimizer | None:
        """Return the optimiser of a lowering, or None if its ops keep the runtime's defaults."""


def lower(
    target: Target, graph: Graph, choices: Mapping[str, Choice], home: str | None = None
) -> KernelProgram:
    """Return the kernels that run a graph, given a choice for every op."""
    lowering = Lowering(target, graph, choices, home)
    return lowering.compile()[0] if lowering.optimizer else lowering.lower()


def lower_without_shapes(graph: Graph, choices: Mapping[str, Choice]) -> KernelProgram:
    """Return one kernel for each op, as nothing is known of what the ops do or how they fuse."""
    launches: dict[tuple[str, str], Launch] = {}
    kernels = []
    for op in graph.ops:
        if (key := (op.kind, choices[op.name].device)) not in launches:
            launches[key] = Launch(*key, KernelCounters())
        kernels.append(Kernel(op.name, (op.name,), launches[key]))
    return KernelProgram(graph, kernels, {})


class Lowering:
    """A placed graph, fused and described, whose kernels can be selected for any configs.

    Kernels are selected once for each distinct signature, input layouts and config. The ops of a
    table run device by device, starting with `home`, unless the target keeps their order.
    """

    def __init__(
        self, target: Target, graph: Graph, choices: Mapping[str, Choice], home: str | None = None
    ) -> None:
        self.target, self.graph, self.choices = target.for_graph(graph), graph, choices
        groups = self.target.fuse(graph, [choices[op.name].device for op in graph.ops])
        if graph.is_op_table and not target.keeps_table_order:
            groups.sort(key=lambda group: (group.device != home, group.device))
        self.repeats = list(_find_repeats(graph, groups))
        self.nodes = list(self.target.describe(graph, groups, self.repeats))
        self.input_layouts = self.target.input_layouts(graph)
        self._sequences: dict[Hashable, KernelSequence] = {}
        self._configure()

    def with_choices(self, graph: Graph, choices: Mapping[str, Choice]) -> Lowering:
        """Return the lowering of the same ops on the same devices, with other configs."""
        lowering = copy(self)
        lowering.graph, lowering.choices = graph, choices
        lowering._configure()
        return lowering

    def _configure(self) -> None:
        self.asked = self.read_configs(self.choices)
        """What pins and saved choices ask of each node."""
        is_open = self.graph.has_edges and isinstance(self.target, Optimizing)
        self.optimizer = cast("Optimizing", self.target).make_optimizer(self) if is_open else None
        self.configs = self.optimizer.choose_configs() if self.optimizer else self.asked
        """What is asked of each node, or else chosen for it by the vendor's compiler."""

    @cached_property
    def numbers(self) -> list[int]:
        """A number for each node, which is equal for equal signatures."""
        # Targets hand out one object for many groups, and hashing a signature is slow.
        distinct = {id(node.signature): node.signature for node in self.nodes}
        by_id = dict(zip(distinct, number_keys(distinct.values()), strict=True))
        return [by_id[id(node.signature)] for node in self.nodes]

    def compile(self) -> tuple[KernelProgram, MemoryPlan]:
        """Return the program and its allocator's verdict, once any optimiser has done its best."""
        while True:
            program = self.lower()
            plan = self.target.plan_memory(program)
            if not (plan.failures and self.optimizer and self.optimizer.spill_at(plan.failures)):
                return program, plan
            if self.repeats:  # Only one of the instances may have failed.
                raise NotSteadyError
            self.configs = self.optimizer.choose_configs()

    def lower(self, configs: Sequence[KernelConfig[Any]] | None = None) -> KernelProgram:
        """Return the program for a config for each node, by default that of the choices."""
        layouts, sequences = dict(self.input_layouts), []
        for at, (node, config) in enumerate(zip(self.nodes, configs or self.configs, strict=True)):
            sequence = node.signature
            if not isinstance(sequence, SingleKernel):
                sequence = self.select(at, tuple(map(layouts.get, node.reads)), config)
            sequences.append(sequence)
            if sequence.layouts:
                layouts.update(zip(node.writes, sequence.layouts, strict=True))
        return self.link(sequences)

    def select(
        self, at: int, layouts: tuple[Hashable, ...], config: KernelConfig[Any]
    ) -> KernelSequence:
        """Return a node's kernels, for inputs in these layouts."""
        key = self.numbers[at], layouts, config
        if (sequence := self._sequences.get(key)) is None:
            node = self.nodes[at]
            try:
                sequence = self.target.select(node.signature, layouts, config)
            except PlacesimError as error:
                raise PlacesimError(f"op '{node.group.head.name}': {error}") from None
            self._sequences[key] = sequence
        return sequence

    def link(self, sequences: Sequence[KernelSequence]) -> KernelProgram:
        """Join a sequence for each node into one program, and name its kernels and buffers."""
        check_steady(sequences, self.repeats)
        linker, starts = _Linker(self.graph), []
        for at, (node, sequence) in enumerate(zip(self.nodes, sequences, strict=True)):
            starts.append(len(linker.kernels))
            linker.add(at, node, sequence)
        linker.keep_outputs()
        repeats = [
            Repeat(starts[start], starts[stop], times) for start, stop, times in self.repeats
        ]
        if repeats:
            check_steady([kernel.launch for kernel in linker.kernels], repeats)
        kernels, buffers = linker.kernels, linker.buffers
        return KernelProgram(self.graph, kernels, buffers, self.nodes, sequences, repeats)

    def read_configs(self, choices: Mapping[str, Choice]) -> list[KernelConfig[Any]]:
        """Return what some choices ask of each node, less what cannot apply to it."""
        configs = [NO_CONFIG] * len(self.nodes)
        for at, _, config in self._merge_choices(choices):
            configs[at] = config
        return configs

    def report_ignored(
        self, sequences: Sequence[KernelSequence], pins: Mapping[str, Choice] | None = None
    ) -> Iterator[Diagnostic]:
        """Yield a warning if parts of the choices, or of some pins, mean nothing to their ops."""
        if (knobs := self.target.knobs) is None:
            return
        by_node: dict[int, Sequence[str]] = {}
        for at, asked, config in (
            *self._merge_choices(self.choices),
            *self._merge_choices(pins or {}),
        ):
            kept = knobs.format(config).split()
            if dropped := [word for word in knobs.format(asked).split() if word not in kept]:
                by_node[at] = dropped
        by_node |= {at: each.ignored for at, each in enumerate(sequences) if each.ignored}
        if by_node:
            words = dict.fromkeys(word for some in by_node.values() for word in some)
            ops = [self.nodes[at].group.head.name for at in by_node]
            yield warning("config_ignored", ops, words=", ".join(words))

    def _merge_choices(
        self, choices: Mapping[str, Choice]
    ) -> Iterator[tuple[int, KernelConfig[Any], KernelConfig[Any]]]:
        """Yield each node that is asked for a config, that config, and the part that can apply.

        Where a node's ops disagree, its main op decides.
        """
        distinct = {id(choice): choice for choice in choices.values()}.values()
        if (knobs := self.target.knobs) is None or not any(each.is_tuned for each in distinct):
            return
        read: dict[int, KernelConfig[Any]] = {}
        for at, node in enumerate(self.nodes):
            config = NO_CONFIG
            for op in reversed(node.group.ops):
                if (choice := choices.get(op.name)) and choice.is_tuned:
                    if id(choice) not in read:
                        with located(f"op '{op.name}'"):
                            read[id(choice)] = knobs.to_config(choice)
                    config = knobs.overlay(config, read[id(choice)])
            if config.is_set:
                yield at, config, knobs.restrict(config, node.signature)


class _Linker:
    """Builds a program's kernels and buffers. A view is a name without a buffer of its own."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.kernels: list[Kernel] = []
        self.buffers: dict[str, Buffer] = {}
        self.owners: dict[str, str] = {}
        """For each view, the buffer that holds its bytes."""
        self.counts: dict[str, int] = {}
        self.shared: dict[Hashable, list[str]] = {}

    def add(self, at: int, node: Node, sequence: KernelSequence) -> None:
        group, _, inputs, outputs = node
        buffers, storage, head = self.buffers, sequence.storage, group.head.name
        for slot, name in enumerate(inputs):
            if name not in buffers:  # A weight or an input of the model.
                size_bytes, memory = storage[slot]
                buffers[name] = Buffer(
                    name, size_bytes * group.count, memory, not group.is_isolated
                )
        ops = (head,) if len(group.ops) == 1 else tuple([op.name for op in group.ops])
        launch, (reads, writes) = sequence.launches[0], number_slots(len(inputs), len(outputs))
        if (
            len(sequence.launches) == 1
            and launch.reads == reads
            and launch.writes == writes == sequence.results
            and not sequence.roots
        ):
            # Most nodes are one kernel that reads each input and writes each output.
            for slot, name in enumerate(outputs, len(inputs)):
                size_bytes, memory = storage[slot]
                buffers[name] = Buffer(name, size_bytes, memory)
            if group.count > 1:
                self.counts.update(dict.fromkeys(outputs, group.count))
            if not self.owners.keys().isdisjoint(inputs):
                inputs += tuple([self.owners[name] for name in inputs if name in self.owners])
            self.kernels.append(Kernel(head, ops, launch, inputs, outputs, at))
        else:
            self._add_launches(at, node, sequence, ops)

    def _add_launches(
        self, at: int, node: Node, sequence: KernelSequence, ops: tuple[str, ...]
    ) -> None:
        buffers, owners, storage = self.buffers, self.owners, sequence.storage
        head, names = ops[0], self._name_slots(node, sequence)
        for index, launch in enumerate(sequence.launches):
            if launch.shared_as is not None and self._is_done(launch, sequence, names):
                continue
            reads, writes = [], []
            for slot in launch.reads:
                reads.append(name := names[slot])
                if name in owners:
                    reads.append(owners[name])
            for slot in launch.writes:
                writes.append(name := names[slot])
                size_bytes, memory = storage[slot]
                buffers[name] = Buffer(name, size_bytes, memory)
            if sequence.roots and launch is sequence.launches[-1]:
                writes += self._add_views(sequence, names)
            if node.group.count > 1:
                self.counts.update(dict.fromkeys(writes, node.group.count))
            name, own = head, ops
            if launch is not sequence.main:
                name, own = f"{head}/{launch.kernel}#{index}", () if launch.is_inserted else ops[:1]
            self.kernels.append(Kernel(name, own, launch, tuple(reads), tuple(writes), at))

    def keep_outputs(self) -> None:
        for tensor in self.graph.outputs:
            buffer = self.buffers.get(self.owners.get(tensor.name, tensor.name))
            if buffer and not buffer.kept:
                size_bytes = buffer.size_bytes * self.counts.get(buffer.name, 1)
                self.buffers[buffer.name] = buffer._replace(size_bytes=size_bytes, kept=True)

    def _name_slots(self, node: Node, sequence: KernelSequence) -> list[str]:
        if len(sequence.storage) == len(node.reads) + len(node.writes):
            return [*node.reads, *node.writes]
        head, inner = node.group.head.name, range(len(node.reads), len(sequence.storage))
        names = [*node.reads, *[f"{head}\0{slot}" for slot in inner]]
        for slot, name in zip(sequence.results, node.writes, strict=True):
            names[slot] = name
        self._name_inner_views(sequence, names)
        return names

    def _name_inner_views(self, sequence: KernelSequence, names: list[str]) -> None:
        for slot, root in sequence.roots.items():
            if slot not in sequence.results:
                names[slot] = names[root]

    def _is_done(self, launch: Launch, sequence: KernelSequence, names: list[str]) -> bool:
        """Return whether an earlier node has run this conversion, and if so take its result."""
        own = [names[slot] for slot in launch.writes]
        made = self.shared.setdefault((names[launch.reads[0]], launch.shared_as), own)
        for slot, name in zip(launch.writes, made, strict=True):
            names[slot] = name
        self._name_inner_views(sequence, names)
        return made is not own

    def _add_views(self, sequence: KernelSequence, names: list[str]) -> list[str]:
        views = []
        for slot in sequence.results:
            if (root := sequence.roots.get(slot)) is not None:
                views.append(name := names[slot])
                self.owners[name] = self.owners.get(names[root], names[root])
                self.buffers[name] = Buffer(name, 0, sequence.storage[slot].memory)
        return views


def _find_repeats(graph: Graph, groups: Sequence[FusionGroup]) -> Iterator[Repeat]:
    """Yield the graph's repeats as stretches of groups, and give those groups their count."""
    for start, stop, times in graph.repeats:
        inside = [at for at, group in enumerate(groups) if start <= group.positions[0] < stop]
        if not inside or any(g.positions[0] < start and g.positions[-1] >= stop for g in groups):
            raise NotSteadyError
        for group in groups[inside[0] : inside[0] + len(inside)]:
            group.count = times
        yield Repeat(inside[0], inside[0] + len(inside), times)
