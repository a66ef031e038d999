"""A compilation as kernels, with its memories and its failures."""

from collections.abc import Iterator, Sequence

from placesim.formatting import format_shape, pluralise
from placesim.lowering.kernels import Kernel, KernelCounters, KernelProgram, Occupancy
from placesim.schedule import Buffer
from placesim.targets.tenstorrent import knobs
from placesim.targets.tenstorrent.allocator import L1_SMALL
from placesim.targets.tenstorrent.compilation import Compilation, Replay
from placesim.targets.tenstorrent.counters import TensixCounters
from placesim.targets.tenstorrent.rules import HOST, TENSIX
from placesim.targets.tenstorrent.sequence import Call, KernelSequence
from placesim.targets.tenstorrent.signatures import Task
from placesim.targets.tenstorrent.storage import DRAM, L1, SYSTEM, TensorSpec

_NO_WORK = KernelCounters(launches=0, cost_class="view")


def lowered(
    compilation: Compilation, sequences: Sequence[KernelSequence], replay: Replay
) -> KernelProgram:
    """The scheduler only keeps the order, so its buffers are empty tokens."""
    kernels = [
        kernel
        for at, sequence in enumerate(sequences)
        for kernel in _kernels(compilation.tasks[at], sequence, compilation.launch_ms(at))
    ]
    names = (name for kernel in kernels for name in (*kernel.reads, *kernel.writes))
    return KernelProgram(
        tuple(kernels),
        {name: Buffer(name, 0, DRAM) for name in names},
        warnings=tuple(compilation.warnings()),
        memory=tuple(_occupancy(compilation, replay, kernels)),
    )


def _how(sequence: KernelSequence) -> str:
    """'mcast_2d on 64 cores at HiFi2, into dram'."""
    config, work = sequence.config, sequence.main_call
    if work is None or not isinstance(work.work, TensixCounters):
        return ""
    program = sequence.program or work.kernel
    fidelity = f" at {config.fidelity}" if config.fidelity else ""
    slices = f" in {sequence.slicing[1]} slices" if sequence.slicing else ""
    place = f", into {knobs.place_text(config.place)}" if config.place else ""
    return f"{program} on {pluralise(work.work.cores, 'core')}{fidelity}{slices}{place}"


def _kernels(task: Task, sequence: KernelSequence, launch_ms: float) -> Iterator[Kernel]:
    ops, main = tuple(op.name for op in task.group.ops), sequence.main_call
    reads, last = task.reads, len(sequence.calls) - 1
    for index, call in enumerate(sequence.calls):
        name = ops[0] if call is main else f"{ops[0]}/{call.kernel}#{index}"
        writes = task.writes if index == last and main else (f"{ops[0]}/\0{index}",)
        yield Kernel(
            name=name,
            kind=call.kernel,
            device=HOST if call.is_on_host else TENSIX,
            ops=() if call.is_inserted else ops if call is main else ops[:1],
            work=call.work,
            reads=reads,
            writes=writes,
            tiles=max(call.launches, 1),
            reason=_why(sequence, call, ops[0]) if call.is_inserted else _how(sequence),
            launch_ms=launch_ms * call.launches,
        )
        reads = writes
    if main is None:
        view = Kernel(name=ops[0], kind="view", device=task.group.device, ops=ops, work=_NO_WORK)
        yield view._replace(reads=reads, writes=task.writes)


def _why(sequence: KernelSequence, call: Call, op: str) -> str:
    given, made = (sequence.slots[slots[0]] for slots in (call.reads, call.writes))
    if given.shape != made.shape:
        return f"inserted for {op}: {format_shape(given.shape)} to {format_shape(made.shape)}"
    return f"inserted for {op}: {_layout(given)} to {_layout(made)}"


def _layout(tensor: TensorSpec) -> str:
    return (
        f"{tensor.dtype} {'tiles' if tensor.tiled else 'rows'} in {knobs.place_text(tensor.place)}"
    )


def _occupancy(
    compilation: Compilation, replay: Replay, kernels: Sequence[Kernel]
) -> Iterator[Occupancy]:
    chip, failed = compilation.chip, {failure.memory for _, failure in replay.failures}
    sizes = {
        DRAM: (chip.dram_banks, chip.dram_bank_bytes),
        L1: (1, chip.l1_bank_bytes),
        L1_SMALL: (1, chip.l1_small_bytes),
        SYSTEM: (1, chip.host_bytes),
    }
    for memory, (banks, capacity_bytes) in sizes.items():
        yield Occupancy(
            device=HOST if memory == SYSTEM else TENSIX,
            level=memory,
            held_bytes={
                kernel.name: banks * each
                for kernel, each in zip(kernels, replay.held_bytes[memory], strict=True)
            },
            capacity_bytes=banks * capacity_bytes,
            fits=memory not in failed,
            per_core=memory in (L1, L1_SMALL),
        )
