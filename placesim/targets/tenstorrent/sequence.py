"""The kernels of one job, over numbered slots, and the conversions between layouts."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from placesim.lowering.kernels import KernelCounters
from placesim.targets.tenstorrent import streaming
from placesim.targets.tenstorrent.channels_last import LayoutTransform
from placesim.targets.tenstorrent.conv import Conv
from placesim.targets.tenstorrent.counters import TensixCounters, Transfer
from placesim.targets.tenstorrent.knobs import KernelConfig
from placesim.targets.tenstorrent.matmul import Matmul, Program
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.storage import DRAM, SYSTEM, TILE, MemoryConfig, Shape, TensorSpec

_PLACING = {
    (False, False): "copy",
    (False, True): "interleaved_to_sharded",
    (True, False): "sharded_to_interleaved",
    (True, True): "reshard",
}


class Call(NamedTuple):
    """One kernel."""

    kernel: str
    work: KernelCounters
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    buffer_bytes: int = 0
    """Its circular buffers, on each core."""
    small_bytes: int = 0
    is_inserted: bool = False
    """It comes between two ops, and belongs to neither."""
    spare_bytes: int = 0
    """What TT-NN takes off the buffers by itself, in smaller blocks, where L1 is crowded."""

    @property
    def is_on_host(self) -> bool:
        """Whether the host runs it, or drives it over PCIe."""
        return not isinstance(self.work, TensixCounters)

    @property
    def launches(self) -> int:
        """One for each slice."""
        return self.work.repeats if isinstance(self.work, TensixCounters) else 0


@dataclass(slots=True, eq=False)
class KernelSequence:
    """The first slots are the job's inputs."""

    chip: Chip
    slots: list[TensorSpec]
    input_count: int
    roots: dict[int, int] = field(default_factory=dict)
    """For a view, the slot whose bytes it shows."""
    calls: list[Call] = field(default_factory=list)
    results: tuple[int, ...] = ()
    is_inserting: bool = True
    asked: KernelConfig = field(default_factory=KernelConfig)
    config: KernelConfig = field(default_factory=KernelConfig)
    """What it comes to, with nothing left open."""
    program_config: Program | Conv | None = None
    product: Matmul | None = None
    is_conv: bool = False
    slicing: tuple[str, int] | None = None
    """The axis along which a conv is cut, and into how many."""

    @property
    def made(self) -> list[TensorSpec]:
        """The job's outputs, as it leaves them."""
        return [self.slots[slot] for slot in self.results]

    @property
    def is_view(self) -> bool:
        """Whether the op has no kernel of its own."""
        return all(call.is_inserted for call in self.calls)

    @property
    def main_call(self) -> Call | None:
        """The kernel that does the op's own work."""
        own = [call for call in self.calls if not call.is_inserted]
        named = (call for call in own if call.kernel in ("matmul", "conv2d", "pool2d"))
        return next(named, own[0] if own else None)

    @property
    def program(self) -> str | None:
        """The one that runs, where the pick leaves it to TT-NN too."""
        return (
            self.program_config.kind
            if isinstance(self.program_config, Program)
            else self.config.program
        )

    def root(self, slot: int) -> int:
        """The slot that owns a slot's bytes."""
        return self.roots.get(slot, slot)

    def add(
        self,
        kernel: str,
        work: KernelCounters,
        reads: tuple[int, ...],
        *made: TensorSpec,
        buffer_bytes: int = 0,
        small_bytes: int = 0,
    ) -> int:
        """Add a kernel, and give the slot of its first output."""
        writes = tuple(range(len(self.slots), len(self.slots) + len(made)))
        self.slots += made
        call = Call(kernel, work, reads, writes, buffer_bytes, small_bytes, self.is_inserting)
        self.calls.append(call)
        return len(self.slots) - len(made)

    def stream(self, kernel: str, slot: int, made: TensorSpec) -> int:
        """Add a kernel that only moves one tensor."""
        given = self.slots[slot]
        buffer_bytes = streaming.buffer_bytes((given, made))
        work = moving_load(self.chip, kernel, given, made)
        return self.add(kernel, work, (slot,), made, buffer_bytes=buffer_bytes)

    def view(self, slot: int, shape: Shape) -> int:
        """The same bytes under another shape."""
        self.roots[len(self.slots)] = self.root(slot)
        self.slots.append(self.slots[slot]._replace(shape=shape))
        return len(self.slots) - 1

    def transform(self, slot: int, transform: LayoutTransform) -> int:
        """Permute and reshape a tensor."""
        for kernel, shape in transform:
            given = self.slots[slot]
            if given.memory == SYSTEM or (kernel == "reshape" and is_view(given, shape)):
                slot = self.view(slot, shape)
            else:
                slot = self.interleave(slot)
                slot = self.stream(kernel, slot, self.slots[slot]._replace(shape=shape))
        return slot

    def interleave(self, slot: int) -> int:
        """The tensor as it is, or in DRAM if it is sharded."""
        return self.place(slot, MemoryConfig()) if self.slots[slot].is_sharded else slot

    def place(self, slot: int, place: MemoryConfig) -> int:
        """The tensor in another place."""
        return self.convert(slot, self.slots[slot].at(place, self.chip))

    def tilize(self, slot: int) -> int:
        """The tensor in tiles on the device."""
        given = self.slots[slot]
        memory = DRAM if given.memory == SYSTEM else given.memory
        return self.convert(slot, given._replace(tiled=True, memory=memory))

    def convert(self, slot: int, wanted: TensorSpec) -> int:
        """Add what it takes to give a tensor of the same shape another layout, dtype and place."""
        for _ in TensorSpec._fields:
            given = self.slots[slot]
            if given[1:] == wanted[1:]:
                break
            slot = self._towards(slot, given, wanted._replace(shape=given.shape))
        return slot

    def _towards(self, slot: int, given: TensorSpec, wanted: TensorSpec) -> int:
        if given.memory == wanted.memory == SYSTEM:
            work = KernelCounters(
                activation_bytes=given.size_bytes + wanted.size_bytes, cost_class="copy"
            )
            return self.add("to_layout", work, (slot,), wanted)
        if given.memory == SYSTEM:
            return self._transfer(slot, given._replace(memory=DRAM))
        # Between two interleaved places, a kernel can write straight into the other.
        is_direct = not (given.is_sharded or wanted.is_sharded or wanted.memory == SYSTEM)
        made = wanted if is_direct else given._replace(tiled=wanted.tiled, dtype=wanted.dtype)
        if given.tiled != wanted.tiled:
            is_padded = any(size % TILE for size in (1, 1, *given.shape)[-2:])
            names = ("untilize", "untilize_with_unpadding", "tilize", "tilize_with_val_padding")
            return self.stream(names[2 * wanted.tiled + is_padded], slot, made)
        if given.dtype != wanted.dtype:
            return self.stream("typecast", slot, made)
        if wanted.memory == SYSTEM:
            return self._transfer(slot, wanted)
        return self.stream(_PLACING[given.is_sharded, wanted.is_sharded], slot, wanted)

    def _transfer(self, slot: int, made: TensorSpec) -> int:
        to_host = made.memory == SYSTEM
        work = Transfer(
            activation_bytes=made.size_bytes, cost_class="copy", pages=made.pages, to_host=to_host
        )
        return self.add("from_device" if to_host else "to_device", work, (slot,), made)

    def peak_bytes(self) -> int:
        """The most L1 that it takes of a core at once, beside its inputs."""
        ends = {self.root(slot): at for at, call in enumerate(self.calls) for slot in call.reads}
        ends |= {self.root(slot): len(self.calls) for slot in self.results}
        held, peak_bytes = dict[int, int](), 0
        for at, call in enumerate(self.calls):
            last = at if call.kernel == "move" else at - 1
            held = {slot: size for slot, size in held.items() if ends.get(slot, -1) > last}
            held |= {slot: self.slots[slot].l1_bytes(self.chip) for slot in call.writes}
            peak_bytes = max(peak_bytes, sum(held.values()) + call.buffer_bytes)
        return peak_bytes


def is_view(tensor: TensorSpec, shape: Shape) -> bool:
    """Whether a reshape leaves every page as it is."""
    (height, width), (new_height, new_width) = ((1, 1, *s)[-2:] for s in (tensor.shape, shape))
    is_whole = height == new_height or not (height % TILE or new_height % TILE)
    return width == new_width and (is_whole or not tensor.tiled)


@lru_cache(maxsize=16384)
def moving_load(chip: Chip, kernel: str, given: TensorSpec, made: TensorSpec) -> TensixCounters:
    """The load of a kernel that only moves one tensor."""
    is_turned = kernel == "permute"
    pattern = streaming.rearranging(given, made) if is_turned else streaming.PATTERNS[kernel]
    return streaming.load(chip, pattern, (given,), (made,))
