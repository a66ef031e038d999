"""The `Space` of a compilation: each op's format, and its base blocks or its tiles."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from placesim.frontends.cann import layouts
from placesim.ir import Choice, Tensor
from placesim.lowering.search_space import Node, Option, Setting, State, StoredTensor
from placesim.targets.ascend import cube, knobs, matmul_shapes, overflow, vector
from placesim.targets.ascend.compilation import Compilation, Task, idle_picks, pick_of
from placesim.targets.ascend.counters import AiCoreCounters
from placesim.targets.ascend.cube import Blocks
from placesim.targets.ascend.kernel_selection import Call, KernelSequence
from placesim.targets.ascend.knobs import KernelConfig
from placesim.targets.ascend.rules import L1, UB, Chip
from placesim.targets.ascend.signatures import Operand, TensorFormat
from placesim.targets.ascend.vector import Tiles

_CUBE_FIELDS = {
    "usedCoreNum": "cores",
    "baseM": "base_m",
    "baseN": "base_n",
    "baseK": "base_k",
    "stepKa": "step_ka",
    "stepKb": "step_kb",
    "dbL0A": "buffers",
    "dbL0B": "buffers",
}


class Space:
    """States are forms. Nothing stays in a core's buffers from one kernel to the next."""

    api = "Ascend C tilings"
    grid: tuple[int, int] | None = None

    def __init__(
        self, compilation: Compilation, pins: Mapping[str, Choice], time_ms: Callable[[Call], float]
    ) -> None:
        self.compilation, self.time_ms, self.tasks = compilation, time_ms, compilation.tasks
        self.chip = compilation.chip
        self.capacity_bytes = max(self.chip.buffers.values())
        self.pins = [pick_of(task.group, pins) for task in self.tasks]
        counts = Counter(task.number for task in self.tasks)
        self.nodes: Sequence[Node] = [
            Node(
                tuple(op.name for op in t.group.ops),
                t.reads,
                t.writes,
                pin.is_set,
                counts[t.number],
            )
            for t, pin in zip(self.tasks, self.pins, strict=True)
        ]
        self.warnings: Sequence[str] = []
        self._options: dict[Hashable, list[Option]] = {}
        self._defaults: dict[Hashable, Option] = {}

    def options(self, at: int, states: tuple[State, ...]) -> Sequence[Option]:
        """Each format that the op can work in, and the tilings next to its usual one that fit."""
        task, pin = self.tasks[at], self.pins[at]
        key = task.number, task.config, pin, states
        if key not in self._options:
            usual = self.default(at, states)
            if pin.is_set:
                tiling = dict(pin.tiling) or dict(task.config.tiling)
                config = KernelConfig(tuple(tiling.items()), pin.format or task.config.format)
                self._options[key] = [self._option(task, states, config, is_default=True)]
            else:
                others = (self._option(task, states, config) for config in self._picks(*usual.plan))
                self._options[key] = [usual, *(each for each in others if self._fits(each))]
        return self._options[key]

    def default(self, at: int, states: tuple[State, ...]) -> Option:
        """A saved choice, or else the usual one."""
        task = self.tasks[at]
        key = task.number, task.config, states
        if key not in self._defaults:
            self._defaults[key] = self._option(task, states, task.config, is_default=True)
        return self._defaults[key]

    def overflows(self, chosen: Sequence[Option]) -> list[int]:
        """Each kernel has the buffers to itself."""
        self.warnings = list(idle_picks([option.plan[1] for option in chosen]))
        return [at for at, option in enumerate(chosen) if not self._fits(option)]

    def choice(self, option: Option) -> Choice:
        """Only what was asked for, so that the rest follows a change of chip or shape."""
        config, sequence = option.plan
        return knobs.choice_of(config, sequence.main.device)

    def setting(self, at: int, option: Option) -> Setting:
        """The words of a pin, and the fields of a kernel's tiling."""
        sequence: KernelSequence = option.plan[1]
        main = sequence.main
        tiling = knobs.said(main.cut) if main.cut else {}
        is_core = isinstance(main.work, AiCoreCounters) or not main.work.launches
        name = (
            sequence.format if len(sequence.formats) > 1 or sequence.format != layouts.ND else None
        )
        return Setting(
            choice=(knobs.text_of(tiling, name) if is_core else "") or main.device,
            kernels=tuple(call.signature.kernel for call in sequence.calls if call.work.launches),
            cores=main.work.cores if isinstance(main.work, AiCoreCounters) else None,
            tiling=tiling,
            config=_config(main.cut),
            buffer="UB" if UB in main.needs else "L1" if L1 in main.needs else None,
            buffer_bytes=dict(main.needs),
        )

    def tensors(self, chosen: Sequence[Option]) -> list[StoredTensor]:
        """Each as its writer leaves it, and a weight as its first reader takes it."""
        found: dict[str, StoredTensor] = {}
        for task, option in zip(self.tasks, chosen, strict=True):
            sequence: KernelSequence = option.plan[1]
            signature = sequence.main.signature
            for tensor, taken, calls in zip(
                task.group.inputs, signature.inputs, sequence.before, strict=True
            ):
                if tensor.name not in found:
                    found[tensor.name] = _stored(
                        self.chip, tensor, calls[0].signature.inputs[0] if calls else taken
                    )
            for tensor, made, form in zip(
                task.group.outputs, signature.outputs, sequence.made, strict=True
            ):
                found[tensor.name] = _stored(self.chip, tensor, made._replace(form=form))
        return list(found.values())

    def _picks(self, saved: KernelConfig, sequence: KernelSequence) -> Iterator[KernelConfig]:
        yield from (
            KernelConfig(saved.tiling, name) for name in sequence.formats if name != sequence.format
        )
        signature, cut, found = sequence.main.signature, sequence.main.cut, list[dict[str, int]]()
        if isinstance(cut, Blocks):
            found += cube.candidates(
                matmul_shapes.matmul_in_fractals(self.chip.rules, signature), cut
            )
        elif cut:
            found += vector.candidates(signature, cut)
        found += [{}] * bool(saved.tiling)
        yield from dict.fromkeys(
            KernelConfig(tuple(sorted(each.items())), saved.format) for each in found
        )

    def _fits(self, option: Option) -> bool:
        return not overflow.overflowing(self.chip, option.plan[1].main)

    def _option(
        self, task: Task, states: tuple[State, ...], config: KernelConfig, is_default: bool = False
    ) -> Option:
        given = [each if isinstance(each, TensorFormat) else None for each in states]
        sequence, rules = self.compilation.sequence(task, given, config), self.chip.rules
        gap_ms = 0 if task.order.signature.is_traced else rules.graph_gap_ms
        time_ms = sum(self.time_ms(call) + call.work.launches * gap_ms for call in sequence.calls)
        pairs = zip(sequence.made, task.order.signature.outputs, strict=True)
        made = tuple(None if form == own.form else form for form, own in pairs)
        needs = sequence.main.needs
        peak_bytes = needs.get(L1) or needs.get(UB, 0)
        return Option(time_ms, peak_bytes, made, (0,) * len(made), is_default, (config, sequence))


def _config(cut: Blocks | Tiles | None) -> str | None:
    if isinstance(cut, Tiles):
        return f"blockDim = {cut.cores}; tileLength = {cut.tile}; BUFFER_NUM = {cut.buffers};"
    if cut is None:
        return None
    fields = {name: getattr(cut, key) for name, key in _CUBE_FIELDS.items()}
    fields |= {"depthA1": cut.step_ka * cut.buffers, "depthB1": cut.step_kb * cut.buffers}
    return " ".join(f"tiling.{name} = {value};" for name, value in fields.items())


def _stored(chip: Chip, tensor: Tensor, held: Operand) -> StoredTensor:
    form = held.form
    return StoredTensor(
        name=tensor.name,
        shape=tensor.shape,
        dtype=form.dtype,
        layout=form.format,
        memory=chip.levels[form.is_on_host],
        logical_bytes=held._replace(shape=tensor.shape, form=TensorFormat(form.dtype)).size_bytes,
        stored_bytes=held.size_bytes,
        constant=tensor.constant,
        device_shape=layouts.device_shape(held.shape, form.layout) if form.layout else None,
    )
