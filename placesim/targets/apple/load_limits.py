"""Whether Core ML would load a model, and what would make it. The limits are the profile's."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from placesim.formatting import format_bytes, format_shape, list_names
from placesim.hardware import Profile
from placesim.integers import round_up
from placesim.ir import Tensor
from placesim.ir.diagnostics import note
from placesim.ir.repeats import NotSteadyError
from placesim.lowering.program import KernelProgram
from placesim.lowering.runtime_options import CHECK_ACCURACY, Lever
from placesim.memory.liveness import find_live_ranges
from placesim.memory.plans import Failure, MemoryPlan, Occupancy
from placesim.passes.precision import MOST_UNCOMPRESSED
from placesim.targets.apple import chunks
from placesim.targets.apple.chunks import Chunk
from placesim.targets.apple.rules import Rules

APP = "app"
"""The level of the memory that iOS counts against an app."""
LOAD_ERROR, OUT_OF_MEMORY = "load error", "out of memory"
_SPLIT, ENTITLED = "rules.split_into_chunks", "rules.increased_memory_limit"
ENTITLEMENT = "the entitlement com.apple.developer.kernel.increased-memory-limit"
_PALETTE_BITS = (8, 6, 4)
_MOST_LISTED_CHUNKS = 24
# Each has the role of the state among its operands.
_STATE_OPS = {"read_state": "input", "write_state": "input", "coreml_update_state": "state"}


class MemoryLimits(NamedTuple):
    """The memory that one app can use, in bytes. On macOS, each is all that is not reserved."""

    app: int
    """For what the system counts against the app itself."""
    total: int
    """For that and the ANE's weights together."""
    entitled: int
    """For either, with the entitlement."""
    device: int


def find_memory_limits(profile: Profile, rules: Rules) -> MemoryLimits:
    """Return the limits that follow from the device's memory and the app's entitlement."""
    memory = profile.memories[profile.devices["ane"].memory]
    device, usable = memory.capacity_bytes, memory.usable_bytes
    if rules.platform != "ios":
        return MemoryLimits(usable, usable, usable, usable)
    total = int(device * rules.app_memory_fraction)
    most = int(device * rules.increased_memory_fraction)
    most = max(total, min(most, device - rules.system_memory_bytes))
    if rules.increased_memory_limit:
        return MemoryLimits(most, most, most, device)
    return MemoryLimits(min(total, rules.max_app_memory_bytes), total, most, device)


def list_capacity_levers(
    profile: Profile, rules: Rules, level: str, needed_bytes: int
) -> Iterator[Lever]:
    """Yield the entitlement, if iOS would then let an app hold so much at this level."""
    is_limited = level in (APP, profile.memories[profile.devices["ane"].memory].level)
    if is_limited and needed_bytes <= find_memory_limits(profile, rules).entitled:
        yield Lever(f"Give the app {ENTITLEMENT}", {ENTITLED: True})


def _count_palette_savings(weights: Iterable[Tensor], bits: int) -> int:
    large = (each for each in weights if each.elements > MOST_UNCOMPRESSED and each.shape[1:])
    return sum(max(each.stored_bytes - each.elements * bits // 8, 0) for each in large)


class LoadCheck:
    """One model's program, held against the limits of the ANE and of the operating system."""

    def __init__(self, profile: Profile, rules: Rules, program: KernelProgram) -> None:
        self.profile, self.rules, self.program = profile, rules, program
        self.groups = [node.group for node in program.nodes]
        self.memory, self.limits = profile.devices["ane"].memory, find_memory_limits(profile, rules)
        self.is_ios = rules.platform == "ios"
        self.file_limit_bytes = (
            rules.max_ios_weight_bytes if self.is_ios else rules.max_weight_bytes
        )

    def plan(self) -> MemoryPlan:
        """Return the memory that an app can use, and each limit at which Core ML would stop."""
        capacities = {self.memory: self.limits.total}
        meanings = {
            self.profile.memories[self.memory].level: "an app's share of the device's "
            + format_bytes(self.limits.device),
            APP: "iOS's own count, without the ANE's weights",
        }
        plan = MemoryPlan(capacities=capacities, meanings=meanings if self.is_ios else {})
        if not self.program.graph.has_edges:
            return plan
        failures = (*self._check_files(), *self._check_inputs(), *self._check_memory())
        remarks = [note("apple.split", chunks=self._describe_split())] if self._is_split else []
        occupancy = (self._app,) if self.is_ios else ()
        return replace(plan, occupancy=occupancy, failures=failures, diagnostics=tuple(remarks))

    def list_calls(self) -> Iterator[tuple[int, float]]:
        """Yield each kernel that a split makes the first of a segment, and the time of its call."""
        starts = {chunk.start for chunk in self._models[1:]} if self.program.graph.has_edges else ()
        for at, (before, kernel) in enumerate(pairwise(self.program.kernels), 1):
            if before.step != kernel.step in starts and before.device == kernel.device:
                yield at, self.profile.runtime.launch_ms.get(kernel.device, 0.0)

    def list_remedies(self) -> Iterator[Lever]:
        """Yield the changes that should make a model load, without loss first. It is not folded."""
        if self._peak_bytes <= self.limits.entitled:
            yield from self._combine(None, 0)
        for bits in self._find_bits(must_suffice=True) or self._find_bits(must_suffice=False):
            yield from self._combine(bits, self._count_saved_bytes(bits))

    def _combine(self, bits: int | None, saved_bytes: int) -> Iterator[Lever]:
        """Yield a palette or none, with whatever else it then takes to load the model."""
        steps: dict[str, dict[str, object]] = {}
        if bits:
            steps[f"palettise the weights to {bits} bits"] = {"weights": f"palette{bits}"}
        if self._oversized and self._count_excess_file_bytes(bits) > 0:
            parts = "into its functions or chunks" if self._other_weights else "into chunks"
            cuts = parts if bits else self._describe_split()
            steps[f"split the model {cuts}"] = {_SPLIT: True}
        if self._lacking_bytes > saved_bytes:
            steps[f"give the app {ENTITLEMENT}"] = {ENTITLED: True}
        if steps:
            *first, last = steps
            change = f"{', '.join(first)}, and {last}" if first else last
            settings = {key: value for each in steps.values() for key, value in each.items()}
            yield Lever(change[0].upper() + change[1:], settings, CHECK_ACCURACY if bits else None)

    def _find_bits(self, must_suffice: bool) -> list[int]:
        """Return the widest palette that brings the model under a limit that it passes, if any.

        With `must_suffice` it needs no other change. Otherwise it only ends a lack of memory.
        """

        def passes_limit(bits: int | None) -> bool:
            saved_bytes = self._count_saved_bytes(bits) if bits else 0
            if not must_suffice:
                return self._peak_bytes - saved_bytes > self.limits.entitled
            is_too_large = bool(self._oversized) and self._count_excess_file_bytes(bits) > 0
            return is_too_large or self._lacking_bytes > saved_bytes

        enough = (each for each in _PALETTE_BITS if not passes_limit(each))
        return [*enough][:1] if passes_limit(None) else []

    def _count_saved_bytes(self, bits: int) -> int:
        """Return the memory that a palette saves, in which only this function's weights are."""
        weights = {t.name: t for group in self.groups for t in group.inputs if t.constant}
        return _count_palette_savings(weights.values(), bits)

    def _count_excess_file_bytes(self, bits: int | None) -> int:
        """Return by how much the whole weight file passes its limit, with a palette or none."""
        excess_bytes, others = self._file_bytes - self.file_limit_bytes, self._other_weights
        if bits:
            excess_bytes -= self._count_saved_bytes(bits) + _count_palette_savings(others, bits)
        return excess_bytes

    @property
    def _other_weights(self) -> Sequence[Tensor]:
        return self.program.graph.other_weights

    @cached_property
    def _other_bytes(self) -> int:
        return sum(map(chunks.count_blob_bytes, self._other_weights))

    @cached_property
    def _file_bytes(self) -> int:
        return max(chunks.sum_file_bytes(self.groups)) + self._other_bytes

    @cached_property
    def _split(self) -> list[Chunk]:
        return chunks.split(self.groups, self.file_limit_bytes)

    @property
    def _whole(self) -> Chunk:
        return Chunk(0, len(self.groups), self._file_bytes, 0)

    @property
    def _is_split(self) -> bool:
        """Whether the user has it split, which leaves out the weights of other functions."""
        return self._models != [self._whole]

    @cached_property
    def _models(self) -> list[Chunk]:
        """The models that Core ML is given: the whole one, unless the user has it split."""
        if not (self.rules.split_into_chunks and self._is_too_large(self._whole)):
            return [self._whole]
        if self.program.repeats:
            raise NotSteadyError
        return self._split

    @cached_property
    def _oversized(self) -> list[Chunk]:
        return [*filter(self._is_too_large, self._models)]

    def _is_too_large(self, chunk: Chunk) -> bool:
        return chunk.file_bytes > self.file_limit_bytes and any(
            group.device == "ane" for group in self.groups[chunk.start : chunk.stop]
        )

    def _check_files(self) -> Iterator[Failure]:
        system = "iOS" if self.is_ios else "macOS"
        other_bytes = 0 if self._is_split else self._other_bytes
        shared = f", of which {format_bytes(other_bytes)} are of its other functions"
        for start, stop, file_bytes, _ in self._oversized:
            groups = self.groups[start:stop]
            sizes = zip(groups, chunks.sum_file_bytes(groups), strict=True)
            yield Failure(
                op=next(
                    g.head.owner for g, size in sizes if size + other_bytes > self.file_limit_bytes
                ),
                error=LOAD_ERROR,
                limit="a weight file too large to load on the ANE",
                needed_bytes=file_bytes,
                available_bytes=self.file_limit_bytes,
                message=f"the weights pass the {format_bytes(self.file_limit_bytes)} that the ANE "
                f"loads from one model on {system}, and come to {format_bytes(file_bytes)}"
                f"{shared if other_bytes else ''}. Core ML then fails, or silently runs the model "
                "without the ANE",
                change=None if self.program.repeats else self._suggest_smaller_files(),
            )

    def _suggest_smaller_files(self) -> str:
        if whole := next(filter(self._is_too_large, self._split), None):
            name = self.groups[whole.start].head.owner
            return f"Compress the weights of {name}, or divide them among several ops and models."
        bits = self._find_bits(must_suffice=True)
        palette = f" Or palettise the weights to {bits[0]} bits." if bits else ""
        return f"Split the model {self._describe_split()}.{palette}"

    def _describe_split(self) -> str:
        if not self._other_weights:
            return self._describe_chunks()
        own = f", and this one {self._describe_chunks()}"
        if not self._split[1:]:
            own = f" ({format_bytes(self._split[0].file_bytes)} for this one)"
        return f"into a model for each function{own}"

    def _describe_chunks(self) -> str:
        places = [
            "the start",
            *(chunks.name_cut(self.groups, each.start) for each in self._split[1:]),
        ]
        pairs = zip(self._split, places, strict=True)
        parts = (f"{format_bytes(each.file_bytes)} from {place}" for each, place in pairs)
        crossing = format_bytes(max(each.crossing_bytes for each in self._split))
        return (
            f"into {len(places):,} chunks ({list_names(parts, _MOST_LISTED_CHUNKS)}), "
            f"with at most {crossing} across a cut"
        )

    def _check_inputs(self) -> Iterator[Failure]:
        graph, step = self.program.graph, self.rules.state_alignment
        # Source: github.com/apple/coremltools/issues/2548.
        if len(kinds := {bool(each.ranges): each.name for each in graph.flexible_inputs}) > 1:
            yield Failure(
                op=graph.ops[0].owner,
                error=LOAD_ERROR,
                limit="a mix of shapes that Core ML does not load",
                message=f"input '{kinds[True]}' has ranges and '{kinds[False]}' has enumerated "
                "shapes, and one model cannot have both",
                change="Enumerate the shapes of every flexible input.",
            )
        if odd := [(op, state) for op, state in self._list_states() if state.shape[-1] % step]:
            (op, state), width = odd[0], odd[0][1].shape[-1]
            more = f", nor is that of {len(odd) - 1:,} more" if odd[1:] else ""
            yield Failure(
                op=op,
                error=LOAD_ERROR,
                limit="a state that the ANE cannot load",
                message=f"the state '{state.name}' is {format_shape(state.shape)}, and its last "
                f"axis is no multiple of {step}{more}",
                change=f"Pad that axis from {width:,} to {round_up(width, step):,}, or pass the "
                "tensor in and out of the model as a plain input and output.",
            )

    def _list_states(self) -> list[tuple[str, Tensor]]:
        """Return each state that the ANE touches, after the op that first does.

        An input that is updated in place becomes a state when the model is converted.
        """
        given = {each.name for each in self.program.graph.inputs}
        found: dict[str, tuple[str, Tensor]] = {}
        for group in self.groups:
            op, role = group.head, _STATE_OPS.get(group.head.operator)
            if group.device == "ane" and op.inputs and (role or op.kind == "update"):
                state = op.inputs[op.roles.index(role) if role in op.roles else 0]
                if state.name in given and state.shape:
                    found.setdefault(state.name, (op.owner, state))
        return list(found.values())

    def _check_memory(self) -> Iterator[Failure]:
        if self._lacking_bytes <= 0:
            return
        app, total, entitled, device = map(format_bytes, self.limits)
        level, held_bytes = self.profile.memories[self.memory].level, self._held_bytes
        room_bytes, room = self.limits.total, f" of {level}, which has {device}"
        if self._peak_bytes <= room_bytes:
            level, held_bytes = APP, self._app.held_bytes
            room_bytes, room = self.limits.app, f", and iOS ends an app that holds more than {app}"
        elif self.is_ios:
            room = f", and an app can count on {total} of the device's {device}"
        change = "Compress the weights, or load the model in chunks, one at a time."
        if self._peak_bytes <= self.limits.entitled:
            change = f"Give the app {ENTITLEMENT}, which allows {entitled}."
        step = self.program.kernels[held_bytes.index(peak_bytes := max(held_bytes))].step
        yield Failure(
            op=self.groups[step or 0].head.owner,
            memory=level,
            error=OUT_OF_MEMORY,
            limit="iOS's limit on an app's memory" if self.is_ios else None,
            needed_bytes=peak_bytes,
            available_bytes=room_bytes,
            message=f"the model needs {format_bytes(peak_bytes)}{room}",
            change=change,
        )

    @cached_property
    def _lacking_bytes(self) -> int:
        """By how much the model passes the tighter limit on memory. If it fits, 0 or less."""
        if sum(each.size_bytes for each in self.program.buffers.values()) <= self.limits.app:
            return 0
        app_bytes = max(self._app.held_bytes)
        return max(self._peak_bytes - self.limits.total, app_bytes - self.limits.app)

    @property
    def _peak_bytes(self) -> int:
        return max(self._held_bytes)

    @cached_property
    def _app(self) -> Occupancy:
        """What iOS counts against the app. A system process holds the weights of the ANE."""
        weights = {t.name for group in self.groups for t in group.inputs if t.constant}
        weights -= {name for group in self.groups if group.device != "ane" for name in group.reads}
        kept = {name: size for name, size in self._kept_bytes.items() if name not in weights}
        less_bytes = sum(self._kept_bytes.values()) - sum(kept.values())
        held_bytes = [each - less_bytes for each in self._held_bytes]
        return Occupancy(
            device="shared",
            level=APP,
            held_bytes=held_bytes,
            capacity_bytes=self.limits.app,
            fits=max(held_bytes) <= self.limits.app,
            kept=kept,
        )

    @cached_property
    def _kept_bytes(self) -> Mapping[str, int]:
        buffers = self.program.buffers.values()
        return {b.name: b.size_bytes for b in buffers if b.kept and b.memory == self.memory}

    @cached_property
    def _held_bytes(self) -> Sequence[int]:
        """The bytes in the main memory during each kernel. An output is held once it is written."""
        kernels = self.program.kernels
        first, last = find_live_ranges([kernel.reads + kernel.writes for kernel in kernels])
        written, changes = self.program.graph.use_def.producers, [0] * (len(kernels) + 1)
        for name, size_bytes, memory, kept in self.program.buffers.values():
            if memory == self.memory and name in first:
                changes[0 if kept and name not in written else first[name]] += size_bytes
                changes[-1 if kept else last[name] + 1] -= size_bytes
        return list(accumulate(changes[:-1]))
