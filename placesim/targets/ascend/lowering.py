"""Recipes as kernels with names, the buffers that they pass on, and the gaps between them."""

from collections.abc import Callable, Iterator, Sequence

from placesim.formatting import format_shape, pluralise
from placesim.frontends.cann.layouts import ND
from placesim.hardware import Profile
from placesim.lowering.kernels import Failure, Kernel, KernelProgram, Occupancy
from placesim.schedule import Buffer
from placesim.targets.ascend import knobs, overflow
from placesim.targets.ascend.compilation import Compilation, Task, idle_picks
from placesim.targets.ascend.counters import AiCoreCounters
from placesim.targets.ascend.kernel_selection import Call, KernelSequence
from placesim.targets.ascend.rules import BUFFERS, CUBE, HOST, UB, VECTOR
from placesim.targets.ascend.signatures import Operand, TensorFormat

Held = tuple[str, ...]
"""The buffers that a reader of a tensor waits for: its own, and what it is a view of."""


class Lowering:
    """A tensor that several kernels need in one form is converted once, unless they run eagerly."""

    def __init__(self, profile: Profile, compilation: Compilation) -> None:
        self.profile, self.compilation = profile, compilation
        self.has_edges = compilation.graph.structure != "bag"
        self.returned = {each.name for each in compilation.graph.outputs}
        self.kernels: list[Kernel] = []
        self.calls: list[Call] = []
        self.buffers: dict[str, Buffer] = {}
        self.held: dict[str, Held] = {}
        self.reasons: dict[int, str] = {}
        self.copies: dict[tuple[str, TensorFormat], Held] = {}

    def lowered(
        self, sequences: Sequence[KernelSequence], time_ms: Callable[[Call], float]
    ) -> KernelProgram:
        """The whole graph."""
        failures: list[Failure] = []
        for task, sequence in zip(self.compilation.tasks, sequences, strict=True):
            self._add(task, sequence)
            failures += self._failures(task, sequence)
        gaps = self._gaps(time_ms)
        return KernelProgram(
            tuple(
                k._replace(launch_ms=ms) if ms else k
                for k, ms in zip(self.kernels, gaps, strict=True)
            ),
            self.buffers,
            warnings=tuple(idle_picks(sequences)),
            memory=tuple(self._occupancy()),
            failures=tuple(failures),
        )

    def _add(self, task: Task, sequence: KernelSequence) -> None:
        op, main, ops = task.group.head, sequence.main, tuple(op.name for op in task.group.ops)
        operands = zip(task.reads, sequence.before, main.signature.inputs, strict=True)
        read = [self._fetched(name, calls, taken, op.name) for name, calls, taken in operands]
        is_in_place = (task.order.is_view or op.kind == "update") and read
        for name, made, calls in zip(
            task.writes, main.signature.outputs, sequence.after, strict=True
        ):
            self._buffer(name, made, name in self.returned and not calls, bool(is_in_place))
            self.held[name] = (name, read[0][-1]) if is_in_place else (name,)
            if is_in_place and name in self.returned and not calls:
                self.buffers[read[0][-1]] = self.buffers[read[0][-1]]._replace(kept=True)
        reads = tuple(dict.fromkeys(name for held in read for name in held))
        if (key := id(sequence)) not in self.reasons:
            self.reasons[key] = _how(task, sequence)
        self._run(main, op.name, ops, reads, task.writes, self.reasons[key])
        for name, calls in zip(task.writes, sequence.after, strict=True):
            self.held[name] = self._converted(name, calls, op.name, name in self.returned)

    def _fetched(self, name: str, calls: Sequence[Call], taken: Operand, op: str) -> Held:
        if name not in self.held:
            self._buffer(name, calls[0].signature.inputs[0] if calls else taken, self.has_edges)
            self.held[name] = (name,)
        if not calls:
            return self.held[name]
        key = name, taken.form
        if key not in self.copies or self.compilation.is_eager or not self.has_edges:
            self.copies[key] = self._converted(name, calls, op)
        return self.copies[key]

    def _converted(self, name: str, calls: Sequence[Call], op: str, kept: bool = False) -> Held:
        held = self.held[name]
        for call in calls:
            given, made = call.signature.inputs[0], call.signature.outputs[0]
            kernel = f"{op}/{call.signature.kernel}#{len(self.kernels)}"
            self._buffer(copy := f"{kernel}\0", made, kept and call is calls[-1])
            reason = (
                f"inserted for {op}: {format_shape(given.shape)} {_change(given.form, made.form)}"
            )
            self._run(call, kernel, (), held, (copy,), reason)
            held = (copy,)
        return held

    def _run(
        self, call: Call, name: str, ops: Held, reads: Held, writes: Held, reason: str
    ) -> None:
        self.calls.append(call)
        self.kernels.append(
            Kernel(
                name=name,
                kind=call.signature.kernel if call.work.launches else "view",
                device=call.device,
                ops=ops,
                work=call.work,
                reads=reads,
                writes=writes,
                reason=reason,
            )
        )

    def _buffer(self, name: str, tensor: Operand, kept: bool, is_view: bool = False) -> None:
        memory = self.profile.devices[HOST if tensor.form.is_on_host else CUBE].memory
        self.buffers[name] = Buffer(name, 0 if is_view else tensor.size_bytes, memory, kept)

    def _failures(self, task: Task, sequence: KernelSequence) -> Iterator[Failure]:
        name, miss = task.group.head.name, task.order.route.miss
        if miss:
            yield Failure(op=name, error="launch error", message=miss.message, change=miss.change)
        yield from overflow.failures(self.compilation.chip, name, sequence.main)

    def _gaps(self, time_ms: Callable[[Call], float]) -> Iterator[float]:
        """Run eagerly, the device waits for a kernel that the host has not yet launched."""
        rules, ahead_ms = self.compilation.chip.rules, 0.0
        for call in self.calls:
            if call.signature.is_traced or not call.work.launches or call.device == HOST:
                ahead_ms *= call.device != HOST
                yield 0.0
            elif self.compilation.is_eager:
                gap_ms = max(rules.eager_launch_ms - ahead_ms, rules.graph_gap_ms)
                ahead_ms += gap_ms + time_ms(call) - rules.eager_launch_ms
                yield gap_ms
            else:
                yield rules.graph_gap_ms

    def _occupancy(self) -> Iterator[Occupancy]:
        pairs = list(zip(self.kernels, self.calls, strict=True))
        for name in BUFFERS:
            held = {kernel.name: call.needs.get(name, 0) for kernel, call in pairs}
            room = self.compilation.chip.buffers[name]
            yield Occupancy(
                device=VECTOR if name == UB else CUBE,
                level=self.profile.memories[name].level,
                held_bytes=held,
                capacity_bytes=room,
                fits=max(held.values(), default=0) <= room,
                per_core=True,
            )


def _how(task: Task, sequence: KernelSequence) -> str:
    """'Conv2D on 24 cores in NC1HWC0', and what dispatch has to say."""
    main, remark = sequence.main, task.order.route.remark
    if not isinstance(main.work, AiCoreCounters):
        return remark
    where = f" in {sequence.format}" if sequence.format != ND else ""
    cut = f", {knobs.text_of(knobs.said(main.cut))}" if task.config.tiling and main.cut else ""
    how = f"{main.signature.kernel} on {pluralise(main.work.cores, 'core')}{where}{cut}"
    return "; ".join(filter(None, (how, remark)))


def _change(given: TensorFormat, made: TensorFormat) -> str:
    if given.is_on_host != made.is_on_host:
        return "to the host" if made.is_on_host else "from the host"
    is_cast = given.dtype != made.dtype
    return " to ".join(each.dtype if is_cast else each.format for each in (given, made))
