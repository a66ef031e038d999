"""The kernels of one TT-NN call, over numbered slots, and the conversions between layouts."""

from dataclasses import dataclass, field

from placesim.formatting import format_shape, pluralise
from placesim.lowering.counters import NO_WORK, KernelCounters
from placesim.lowering.sequences import KernelSequence, Launch
from placesim.memory.liveness import find_live_ranges
from placesim.targets.tenstorrent.counters import TensixCounters, Transfer
from placesim.targets.tenstorrent.kernels.circular_buffers import NO_BUFFERS, Buffers, size_move
from placesim.targets.tenstorrent.kernels.data_movement import count_move
from placesim.targets.tenstorrent.kernels.matmul import Matmul, Program
from placesim.targets.tenstorrent.knobs import TtnnConfig, format_memory_config
from placesim.targets.tenstorrent.passes.channels_last import LayoutTransform
from placesim.targets.tenstorrent.rules import HOST, TENSIX, Chip
from placesim.targets.tenstorrent.signatures import FREE, TRACED, OpSignature
from placesim.targets.tenstorrent.storage import (
    DRAM,
    IN_DRAM,
    SYSTEM,
    TILE,
    MemoryConfig,
    Shape,
    TensorSpec,
)

# By whether the source and the destination are sharded.
_MOVES = {
    (False, False): "copy",
    (False, True): "interleaved_to_sharded",
    (True, False): "sharded_to_interleaved",
    (True, True): "reshard",
}
_MAIN_KERNELS = ("matmul", "sparse_matmul", "conv2d", "conv3d", "pool2d")


@dataclass(slots=True, eq=False)
class TtnnLaunch(Launch):
    """A kernel with the L1 that it takes of each core beside its tensors."""

    buffer_bytes: int = 0
    """Its circular buffers."""
    small_bytes: int = 0
    """What it keeps in L1_SMALL for as long as its program is cached."""
    spare_bytes: int = 0
    """What TT-NN takes off the buffers by itself, in smaller blocks, where L1 is crowded."""
    cached_bytes: int = 0
    """What it keeps in each bank of DRAM for as long as its program is cached."""
    buffers: Buffers = NO_BUFFERS
    """What else is known of its circular buffers, and its temporary tensors."""

    @property
    def is_view(self) -> bool:
        """Whether it only stands for an op that has no kernel."""
        return self.counters is NO_WORK


@dataclass(slots=True, eq=False, kw_only=True)
class TtnnSequence(KernelSequence):
    """A sequence that is built kernel by kernel. Its storage is in bytes of one bank."""

    chip: Chip
    slots: list[TensorSpec]
    signature: OpSignature
    launches: list[TtnnLaunch] = field(default_factory=list)
    is_inserting: bool = True
    """Whether the next kernels convert between two ops, and are not the op's own."""
    is_conv: bool = False
    is_on_host: bool = False
    program_config: tuple[object, ...] | None = None
    """The main kernel's program, as its family's NamedTuple, such as a `Program` or a `Conv`."""
    matmul: Matmul | None = None
    slicing: tuple[str, int] | None = None
    """The axis along which a conv is cut, and the number of slices."""
    violations: list[tuple[str, str]] | None = None
    """The rule and the message of each assertion of TT-NN that it breaks, once it is checked."""
    remark: str = ""
    """Why it runs as it does, where that is not plain from the config."""

    @property
    def outputs(self) -> list[TensorSpec]:
        """How the group's outputs are left."""
        return [self.slots[slot] for slot in self.results]

    @property
    def program(self) -> str | None:
        """The program that runs, even where the config leaves the choice to TT-NN."""
        chosen = self.program_config
        return chosen.kind if isinstance(chosen, Program) else self.config.program

    def root(self, slot: int) -> int:
        """Return the slot that owns a slot's bytes."""
        return self.roots.get(slot, slot)

    def add(
        self,
        kernel: str,
        counters: KernelCounters,
        reads: tuple[int, ...],
        *outputs: TensorSpec,
        buffer_bytes: int = 0,
        small_bytes: int = 0,
        buffers: Buffers = NO_BUFFERS,
    ) -> int:
        """Add a kernel, and return the slot of its first output.

        Its circular buffers are `buffer_bytes` if a size says all, and otherwise `buffers`.
        """
        first, device = len(self.slots), TENSIX if isinstance(counters, TensixCounters) else HOST
        self.slots += outputs
        writes = tuple(range(first, len(self.slots)))
        launch = TtnnLaunch(kernel, device, counters, reads, writes, self.is_inserting)
        launch.buffer_bytes, launch.small_bytes = buffer_bytes + buffers.size_bytes, small_bytes
        launch.buffers = buffers
        self.launches.append(launch)
        return first

    def stream(self, kernel: str, slot: int, result: TensorSpec) -> int:
        """Add a kernel that only moves one tensor, and return the slot of its result."""
        source = self.slots[slot]
        buffers = size_move(self.chip, kernel, source, result)
        counters = count_move(self.chip, kernel, source, result)
        return self.add(kernel, counters, (slot,), result, buffers=buffers)

    def view(self, slot: int, shape: Shape) -> int:
        """Return a slot that shows the same bytes under another shape."""
        self.roots[len(self.slots)] = self.root(slot)
        self.slots.append(self.slots[slot].with_shape(shape))
        return len(self.slots) - 1

    def transform(self, slot: int, transform: LayoutTransform) -> int:
        """Return a slot that has the tensor permuted and reshaped."""
        for kernel, shape in transform:
            source = self.slots[slot]
            if source.memory == SYSTEM or (kernel == "reshape" and keeps_pages(source, shape)):
                slot = self.view(slot, shape)
            else:
                slot = self.interleave(slot)
                slot = self.stream(kernel, slot, self.slots[slot].with_shape(shape))
        return slot

    def interleave(self, slot: int) -> int:
        """Return a slot that has the tensor interleaved. A sharded one goes to DRAM."""
        return self.move(slot, IN_DRAM) if self.slots[slot].is_sharded else slot

    def move(self, slot: int, memory_config: MemoryConfig) -> int:
        """Return a slot that has the tensor in a memory config."""
        return self.convert(slot, self.slots[slot].with_memory_config(memory_config, self.chip))

    def tilize(self, slot: int) -> int:
        """Return a slot that has the tensor in tiles on the device."""
        source = self.slots[slot]
        if source.tiled and source.memory != SYSTEM:
            return slot
        memory = DRAM if source.memory == SYSTEM else source.memory
        return self.convert(slot, source._replace(tiled=True, memory=memory))

    def convert(self, slot: int, wanted: TensorSpec) -> int:
        """Return a slot that has the tensor in the wanted dtype, layout and memory config."""
        if self.slots[slot] is wanted:
            return slot
        for _ in TensorSpec._fields:
            source = self.slots[slot]
            if source[1:] == wanted[1:]:
                break
            slot = self._convert_once(slot, source, wanted.with_shape(source.shape))
        return slot

    def finish(self, results: tuple[int, ...], gap_ms: float) -> None:
        """Name the outputs and the main launch, and put a gap before each launch on the cores."""
        self.results, self.layouts = results, tuple([self.slots[slot] for slot in results])
        self.storage = [each.storage(self.chip) for each in self.slots]
        for launch in self.launches:
            if isinstance(launch.counters, TensixCounters):
                launch.tiles = launch.counters.repeats
                launch.gap_ms = gap_ms * launch.tiles
            if not launch.is_inserted and (self.main is None or launch.kernel in _MAIN_KERNELS):
                self.main = launch
        if self.main is None:
            self.main = view = TtnnLaunch("view", TENSIX, NO_WORK, tuple(map(self.root, results)))
            self.launches.append(view)

    def count_peak_bytes(self) -> int:
        """Return the most L1 that the launches take of a core at once, beside the inputs."""
        reads = [[*map(self.root, launch.reads)] for launch in self.launches]
        last = find_live_ranges([*reads, [*map(self.root, self.results)]]).last
        held, peak_bytes = dict[int, int](), 0
        for at, launch in enumerate(self.launches):
            done = at if launch.kernel == "move" else at - 1
            held = {slot: size for slot, size in held.items() if last.get(slot, -1) > done}
            held |= {slot: self.slots[slot].l1_bytes(self.chip) for slot in launch.writes}
            own_bytes = launch.buffer_bytes
            for tensor in launch.buffers.scratch:
                own_bytes += tensor.l1_bytes(self.chip)
            peak_bytes = max(peak_bytes, sum(held.values()) + own_bytes)
        return peak_bytes

    def explain(self, launch: Launch, op: str) -> str:
        """Say what an inserted launch converts, or how the op runs: 'mcast_2d on 64 cores ...'."""
        if launch.is_inserted:
            source, result = self.slots[launch.reads[0]], self.slots[launch.writes[0]]
            if source.shape != result.shape:
                change = f"{format_shape(source.shape)} to {format_shape(result.shape)}"
            else:
                change = f"{_format_spec(source)} to {_format_spec(result)}"
            return f"inserted for {op}: {change}"
        config, main = self.config, self.main
        if main is None or not isinstance(main.counters, TensixCounters):
            return ""
        cores = pluralise(main.counters.cores, "core")
        fidelity = f" at {config.fidelity}" if config.fidelity else ""
        slices = f" in {self.slicing[1]} slices" if self.slicing else ""
        into = f", into {format_memory_config(config.layout)}" if config.layout else ""
        remark = f"; {self.remark}" if self.remark else ""
        return f"{self.program or main.kernel} on {cores}{fidelity}{slices}{into}{remark}"

    def _convert_once(self, slot: int, source: TensorSpec, wanted: TensorSpec) -> int:
        if source.memory == wanted.memory == SYSTEM:
            moved_bytes = source.size_bytes + wanted.size_bytes
            counters = KernelCounters(activation_bytes=moved_bytes, cost_class="copy")
            return self.add("to_layout", counters, (slot,), wanted)
        if source.memory == SYSTEM:
            return self._transfer(slot, source._replace(memory=DRAM))
        # Between two interleaved memories, a kernel can write straight into the other.
        is_direct = not (source.is_sharded or wanted.is_sharded or wanted.memory == SYSTEM)
        result = wanted if is_direct else source._replace(tiled=wanted.tiled, dtype=wanted.dtype)
        if source.tiled != wanted.tiled:
            is_padded = any(size % TILE for size in (1, 1, *source.shape)[-2:])
            names = ("untilize", "untilize_with_unpadding", "tilize", "tilize_with_val_padding")
            return self.stream(names[2 * wanted.tiled + is_padded], slot, result)
        if source.dtype != wanted.dtype:
            return self.stream("typecast", slot, result)
        if wanted.memory == SYSTEM:
            return self._transfer(slot, wanted)
        return self.stream(_MOVES[source.is_sharded, wanted.is_sharded], slot, wanted)

    def _transfer(self, slot: int, result: TensorSpec) -> int:
        to_host, size_bytes = result.memory == SYSTEM, result.size_bytes
        counters = Transfer(
            activation_bytes=size_bytes, cost_class="copy", pages=result.pages, to_host=to_host
        )
        return self.add("from_device" if to_host else "to_device", counters, (slot,), result)


def may_convert(signature: OpSignature, config: TtnnConfig) -> bool:
    """Return whether a call may convert its operands. A file's layouts hold unless it is pinned."""
    return signature.mode == FREE or (config.lays_out and signature.mode != TRACED)


def keeps_pages(tensor: TensorSpec, shape: Shape) -> bool:
    """Return whether a reshape leaves every page as it is."""
    (height, width), (new_height, new_width) = (1, 1, *tensor.shape)[-2:], (1, 1, *shape)[-2:]
    is_whole = height == new_height or not (height % TILE or new_height % TILE)
    return width == new_width and (is_whole or not tensor.tiled)


def _format_spec(tensor: TensorSpec) -> str:
    memory = format_memory_config(tensor.memory_config)
    return f"{tensor.dtype} {'tiles' if tensor.tiled else 'rows'} in {memory}"
