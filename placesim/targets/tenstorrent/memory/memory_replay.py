"""A replay of tt-metal's allocator along a program, which frees a tensor after its last reader."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import accumulate, groupby
from typing import cast

from placesim.formatting import list_names
from placesim.ir.diagnostics import Diagnostic, note, warning
from placesim.ir.repeats import NotSteadyError
from placesim.lowering.counters import NO_WORK
from placesim.lowering.program import KernelProgram
from placesim.memory.liveness import find_live_ranges
from placesim.memory.plans import Failure, MemoryPlan, Occupancy, reject_config
from placesim.targets.tenstorrent.calls.legality import find_violations
from placesim.targets.tenstorrent.kernels.reshape_maps import describe_map
from placesim.targets.tenstorrent.memory.allocator import GRID, L1_SMALL, Allocator
from placesim.targets.tenstorrent.rules import HOST, TENSIX, Chip
from placesim.targets.tenstorrent.selection.sequence import TtnnLaunch, TtnnSequence
from placesim.targets.tenstorrent.signatures import TRACED
from placesim.targets.tenstorrent.storage import DRAM, L1, SYSTEM, TensorSpec
from placesim.targets.tenstorrent.written_calls import is_written_call

_MEMORIES = (DRAM, L1, L1_SMALL, SYSTEM)


class MemoryReplay:
    """What the allocator goes through. In an op table, each op has the chip to itself.

    A step is the position of a node in the program.
    """

    def __init__(self, chip: Chip, program: KernelProgram) -> None:
        self.chip, self.program = chip, program
        self.failures: dict[tuple[int, str | None], Failure] = {}
        """The first failure of each step in each memory."""
        self.crowding: dict[int, list[tuple[int, int]]] = {}
        """For a step that fails in any memory, the size and the step of each older tensor in L1."""
        self.map_bytes = 0
        """What the tables of reshapes hold of each bank of DRAM, up to its first failure."""
        self._unknown: dict[str, str] = {}
        """The kernel of each op whose circular buffers are not known, and could overflow."""
        self._newer: dict[str, int] = {}
        """The size of the circular buffers of each op at which an older tt-metal would stop."""
        self._cached: set[Hashable] = set()
        self._sequences = cast("list[TtnnSequence]", program.sequences)
        self._steps = cast("list[int]", [kernel.step for kernel in program.kernels])
        self._uses = [
            () if kernel.launch.counters is NO_WORK else kernel.reads + kernel.writes
            for kernel in program.kernels
        ]
        self._first, self._last = find_live_ranges(self._uses)
        self._resident: set[str] = set()
        self._exhausted: set[str | None] = set()
        """The main memories that a model has overflowed. Later failures there only repeat that."""
        self._held: list[tuple[int, int, int, int]] = []
        self._blocks_at: dict[int, dict[str, list[tuple[int, int]]]] = {}
        self._allocator = Allocator(chip)
        positions = range(len(self._steps))
        if program.graph.is_op_table:
            for step, own in groupby(positions, self._steps.__getitem__):
                self._allocator = Allocator(chip)
                self._run([step], own)
        else:
            self._run(range(len(program.nodes)), positions)
        self.held_bytes = dict(zip(_MEMORIES, zip(*self._held, strict=True), strict=True))
        """What one bank of each memory holds during each kernel."""
        self._check_steady()

    def to_plan(self) -> MemoryPlan:
        """Return each memory's use, with DRAM's summed over its banks, and the failures."""
        failures = tuple([failure for _, failure in self.list_failures()])
        return MemoryPlan(tuple(self._measure_occupancy()), failures, tuple(self._diagnose()))

    def list_failures(self) -> list[tuple[int, Failure]]:
        """Return the illegal configs and the failed allocations with their steps, in order.

        Ops that share a sequence break the same rules, so only the first of them is listed.
        """
        found, seen = [], set()
        for step, (node, sequence) in enumerate(
            zip(self.program.nodes, self._sequences, strict=True)
        ):
            if sequence not in seen:
                seen.add(sequence)
                if sequence.violations is None:
                    violations = find_violations(sequence, node.group.head)
                    sequence.violations = [(each.rule, each.message) for each in violations]
                op = node.group.head.name
                found += [(step, reject_config(op, *each)) for each in sequence.violations]
        found += [(step, failure) for (step, _), failure in self.failures.items()]
        return sorted(found, key=lambda each: (each[0], each[1].error != GRID))

    def _run(self, steps: Iterable[int], positions: Iterable[int]) -> None:
        self._allocate_residents(steps)
        buffers, last = self.program.buffers, self._last
        banks, kernels, resident = self._allocator.banks, self.program.kernels, self._resident
        l1, is_table = banks[L1], self.program.graph.is_op_table
        borders = {at for repeat in self.program.repeats for at in (repeat.start, repeat.stop)}
        for at in positions:
            if at in borders:
                self._blocks_at[at] = {key: [*bank.blocks.values()] for key, bank in banks.items()}
            kernel, step = kernels[at], self._steps[at]
            launch = cast("TtnnLaunch", kernel.launch)
            # A move frees its input first, and may overlap it.
            if launch.kernel == "move" or (is_table and self._is_in_place(step, launch)):
                banks[buffers[kernel.reads[0]].memory].free(kernel.reads[0])
            scratch = launch.buffers.scratch
            for number, tensor in enumerate(scratch):
                self._allocate_tensor(step, number, tensor)
            self._launch(step, launch, kernel.writes)
            for number, tensor in enumerate(scratch):
                banks[tensor.storage(self.chip).memory].free(number)
            for name in self._uses[at]:
                if last[name] == at and name not in resident and not buffers[name].kept:
                    banks[buffers[name].memory].free(name)
            if l1.blocks:  # A tensor that found no room must not make later ops fail as well.
                l1.free_overflow()

    def _launch(self, step: int, launch: TtnnLaunch, writes: Iterable[str]) -> None:
        """Allocate a kernel's outputs, tables and circular buffers, and note what is then held."""
        banks, buffers = self._allocator.banks, self.program.buffers
        dram, l1, small, host = banks.values()
        for name, slot in zip(writes, launch.writes, strict=False):
            _, size_bytes, memory, _ = buffers[name]
            if not banks[memory].allocate(name, size_bytes) or memory == L1:
                self._check_tensor(step, name, self._sequences[step].slots[slot])
        if launch.cached_bytes or launch.kernel == "reshape":
            self._allocate_cached(step, launch)
        _, preferred_bytes, guessed_bytes, older_bytes, _ = launch.buffers
        buffer_bytes, free_bytes = launch.buffer_bytes, l1.capacity_bytes - l1.extent_bytes
        spilt_bytes = 0
        if launch.small_bytes or max(buffer_bytes, guessed_bytes, older_bytes) > free_bytes:
            buffer_bytes, spilt_bytes = self._allocate_buffers(step, launch)
        if preferred_bytes > buffer_bytes:
            buffer_bytes = max(buffer_bytes, min(preferred_bytes, free_bytes))
        l1_bytes, small_bytes = l1.held_bytes + buffer_bytes, small.held_bytes + spilt_bytes
        if (l1_bytes > l1.capacity_bytes or launch.small_bytes) and self._is_traced(step):
            # It ran, so what is guessed of its shards and blocks cannot be more than there is.
            l1_bytes = min(l1_bytes, l1.capacity_bytes)
            small_bytes = min(small_bytes, small.capacity_bytes)
        self._held.append((dram.held_bytes, l1_bytes, small_bytes, host.held_bytes))

    def _allocate_residents(self, steps: Iterable[int]) -> None:
        """Allocate the weights and the inputs, which are there from the start to the end."""
        banks, resident, seen = self._allocator.banks, self._resident, set[str]()
        for step in steps:
            group, _, reads, writes = self.program.nodes[step]
            for slot, name in enumerate(reads):
                if name not in seen:
                    seen.add(name)
                    resident.add(name)
                    size_bytes, memory = self._sequences[step].storage[slot]
                    if not banks[memory].allocate(name, size_bytes * group.count) or memory == L1:
                        self._check_tensor(step, name, self._sequences[step].slots[slot])
            seen.update(writes)

    def _allocate_tensor(self, step: int, name: Hashable, tensor: TensorSpec) -> None:
        size_bytes, memory = tensor.storage(self.chip)
        if not self._allocator.banks[memory].allocate(name, size_bytes):
            self._check_tensor(step, name, tensor)

    def _allocate_cached(self, step: int, launch: TtnnLaunch) -> None:
        """Allocate what a program keeps in DRAM, the first time that it runs."""
        slots, key = self._sequences[step].slots, cast("Hashable", launch.counters)
        if launch.cached_bytes:
            table = TensorSpec((self.chip.dram_banks, launch.cached_bytes), "uint8", tiled=False)
        elif launch.reads and launch.writes and slots[launch.reads[0]].tiled:
            source, result = slots[launch.reads[0]], slots[launch.writes[0]]
            table = describe_map(source.shape, result.shape)
            # TT-NN views both as three axes, so reshapes that differ only in the others share one.
            key = table, source.shape[-2:], result.shape[-2:], source[1:], result[1:]
        else:
            return
        if key not in self._allocator.banks[DRAM].blocks:
            if not launch.cached_bytes and DRAM not in self._exhausted:
                self.map_bytes += table.bank_bytes(self.chip)
            self._cached.add(key)
            self._allocate_tensor(step, key, table)

    def _allocate_buffers(self, step: int, launch: TtnnLaunch) -> tuple[int, int]:
        """Give a launch its room, and return its circular buffers' bytes in L1 and in L1_SMALL."""
        allocator, op, buffers = self._allocator, self._name_op(step), launch.buffers
        self._record(step, allocator.allocate_small(op, launch.counters, launch.small_bytes))
        buffer_bytes = allocator.grant_buffers(launch.buffer_bytes, launch.spare_bytes)
        if failure := allocator.check_buffers(op, buffer_bytes):
            self._record(step, failure)
            return buffer_bytes, 0
        if not self._is_traced(step):
            if buffers.guessed_bytes > allocator.room_bytes:
                self._unknown[op] = launch.kernel
            is_over = buffers.older_bytes > self.chip.l1_bytes - self.chip.l1_reserved_bytes
            # A model that is written in TT-NN comes with its own release of it.
            if is_over and not is_written_call(self._sequences[step].signature):
                self._newer[op] = buffers.older_bytes
        spilt_bytes = max(buffer_bytes - self.chip.l1_bank_bytes, 0)
        return buffer_bytes - spilt_bytes, spilt_bytes

    def _check_tensor(self, step: int, name: Hashable, tensor: TensorSpec) -> None:
        if tensor.storage(self.chip).memory not in self._exhausted:
            self._record(step, self._allocator.check_tensor(self._name_op(step), name, tensor))

    def _is_in_place(self, step: int, launch: TtnnLaunch) -> bool:
        sequence = self._sequences[step]
        return launch is sequence.main and bool(
            launch.reads and sequence.signature.number("inplace")
        )

    def _is_traced(self, step: int) -> bool:
        return bool(self.program.nodes[step].signature.mode == TRACED)

    def _name_op(self, step: int) -> str:
        return self.program.nodes[step].group.head.name

    def _record(self, step: int, failure: Failure | None) -> None:
        # A kernel that was traced did fit, whatever is guessed here of its shards.
        if failure is None or self._is_traced(step):
            return
        self.failures.setdefault((step, failure.memory), failure)
        if failure.memory in (DRAM, SYSTEM) and not self.program.graph.is_op_table:
            self._exhausted.add(failure.memory)
        if step not in self.crowding:
            blocks = self._allocator.banks[L1].blocks.items()
            writers = (
                (size_bytes, self._steps[self._first[str(name)]])
                for name, (_, size_bytes) in blocks
                if name in self._first and name not in self._resident
            )
            self.crowding[step] = [each for each in writers if each[1] != step]

    def _check_steady(self) -> None:
        """Raise `NotSteadyError` unless the instances that a repeat hides can change no verdict."""
        before = [self._blocks_at[repeat.start] for repeat in self.program.repeats]
        after = [self._blocks_at[repeat.stop] for repeat in self.program.repeats]
        for memory, bank in self._allocator.banks.items():
            if all(old[memory] == new[memory] for old, new in zip(before, after, strict=True)):
                continue
            # In L1, addresses also decide the size of circular buffers.
            peak_bytes = max(self.held_bytes[memory])
            if memory == L1 or 0 <= bank.capacity_bytes - peak_bytes < self._bound_holes(memory):
                raise NotSteadyError

    def _bound_holes(self, memory: str) -> int:
        """Return a bound on the bytes that first fit loses to holes, with the repeats written out.

        A block passes only holes that are smaller than itself, and there is at most one for each
        live block. After the last repeat, the bound simply lets no block be freed.
        """
        program, largest_bytes, tail_bytes = self.program, 0, 0
        changes = [0] * (len(program.kernels) + 1)
        for at, (kernel, count) in enumerate(zip(program.kernels, program.counts, strict=True)):
            storage = self._sequences[self._steps[at]].storage
            for name, slot in zip(kernel.writes, kernel.launch.writes, strict=False):
                if storage[slot].memory != memory:
                    continue
                if at < program.repeats[-1].stop:
                    largest_bytes = max(largest_bytes, storage[slot].size_bytes)
                else:
                    tail_bytes += storage[slot].size_bytes
                if program.buffers[name].kept:
                    changes[at] += count
                else:
                    changes[at] += 1
                    changes[self._last[name] + 1] -= 1
        return (max(accumulate(changes)) + len(self._cached)) * largest_bytes + tail_bytes

    def _measure_occupancy(self) -> Iterator[Occupancy]:
        failed = {memory for _, memory in self.failures}
        for memory, held_bytes in self.held_bytes.items():
            banks, doubt = self.chip.dram_banks if memory == DRAM else 1, None
            if memory == L1 and self._unknown and L1 not in failed:
                kernels = list_names(self._list_unknown_kernels())
                doubt = f"the circular buffers of {kernels} are not modelled"
            yield Occupancy(
                device=HOST if memory == SYSTEM else TENSIX,
                level=memory,
                held_bytes=[banks * each for each in held_bytes] if banks > 1 else held_bytes,
                capacity_bytes=banks * self._allocator.banks[memory].capacity_bytes,
                fits=None if doubt else memory not in failed,
                per_core=memory in (L1, L1_SMALL),
                doubt=doubt,
            )

    def _list_unknown_kernels(self) -> list[str]:
        return [*dict.fromkeys(self._unknown.values())]

    def _diagnose(self) -> Iterator[Diagnostic]:
        if self._unknown:
            kernels = self._list_unknown_kernels()
            yield note("tenstorrent.unknown_buffers", [*self._unknown], kernels=kernels)
        if self._newer:
            end_bytes = self.chip.l1_reserved_bytes + next(iter(self._newer.values()))
            yield warning("tenstorrent.older_rms_norm", [*self._newer][:1], end_bytes=end_bytes)
