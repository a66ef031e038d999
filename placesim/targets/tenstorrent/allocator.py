"""tt-metal's allocator: first fit, at the same address in every bank.

DRAM fills upwards. In L1, tensors fill downwards from below L1_SMALL, and each kernel's circular
buffers grow upwards from the reserved base.
"""

from bisect import bisect_left
from collections.abc import Hashable
from math import inf

from placesim.integers import round_up
from placesim.lowering.kernels import Failure
from placesim.targets.tenstorrent.rules import Chip, grid_text
from placesim.targets.tenstorrent.storage import BLOCK, DRAM, L1, SYSTEM, TensorSpec

L1_SMALL = "l1_small"


class Bank:
    """One bank of a memory, with offsets from the end at which it starts to fill.

    A block that does not fit is put beyond the end, so that a replay can go on.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.held_bytes = 0
        self.blocks: dict[Hashable, tuple[int, int]] = {}
        self._starts: list[int] = [0]
        self._ends: list[float] = [inf]

    @property
    def extent_bytes(self) -> int:
        """How far in the last block reaches."""
        return self._starts[-1]

    @property
    def largest_free_bytes(self) -> int:
        """The largest block that would fit."""
        holes = zip(self._starts, self._ends, strict=True)
        return max(int(max(min(end, self.capacity_bytes) - start, 0)) for start, end in holes)

    def outside(self) -> list[Hashable]:
        """The blocks that reach beyond the end."""
        return [name for name, block in self.blocks.items() if sum(block) > self.capacity_bytes]

    def allocate(self, name: Hashable, size_bytes: int) -> bool:
        """Take the first hole that is large enough. Gives whether it lies within the bank."""
        if not size_bytes:
            return True
        at = next(i for i, end in enumerate(self._ends) if end - self._starts[i] >= size_bytes)
        start = self._starts[at]
        self.blocks[name] = start, size_bytes
        self.held_bytes += size_bytes
        self._starts[at] += size_bytes
        if self._starts[at] == self._ends[at]:
            del self._starts[at], self._ends[at]
        return start + size_bytes <= self.capacity_bytes

    def free(self, name: Hashable) -> None:
        """Give a block back, if this bank has it."""
        if name not in self.blocks:
            return
        start, size_bytes = self.blocks.pop(name)
        self.held_bytes -= size_bytes
        at = bisect_left(self._starts, start)
        if self._starts[at] == start + size_bytes:
            self._starts[at] = start
        else:
            self._starts.insert(at, start)
            self._ends.insert(at, start + size_bytes)
        if at and self._ends[at - 1] == start:
            del self._starts[at], self._ends[at - 1]


class Allocator:
    """The memories of one chip and its host. Each method gives the failure, if there is one."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.banks = {
            DRAM: Bank(chip.dram_bank_bytes),
            L1: Bank(chip.l1_bank_bytes),
            L1_SMALL: Bank(chip.l1_small_bytes),
            SYSTEM: Bank(chip.host_bytes),
        }

    def tensor(self, op: str, name: Hashable, tensor: TensorSpec) -> Failure | None:
        """Allocate a tensor for an op."""
        chip, memory = self.chip, tensor.memory if tensor.memory in self.banks else DRAM
        size_bytes, banks = tensor.bank_bytes(chip), tensor.banks(chip)
        failure = self._allocate(op, name, memory, size_bytes, tensor.stored_bytes(chip), banks)
        is_too_long = tensor.sharding == BLOCK and not _lies_on(tensor.grid, chip.grid)
        if tensor.is_local and (banks > chip.cores or is_too_long):
            cores = grid_text(tensor.grid) if tensor.sharding == BLOCK else banks
            message = f"it has shards on {cores} cores, and the grid is {grid_text(chip.grid)}"
            return _failure(op, L1, "grid", size_bytes, 0, message)
        return failure

    def small(self, op: str, name: Hashable, size_bytes: int) -> Failure | None:
        """Allocate in L1_SMALL, unless a cached program already has."""
        if name in self.banks[L1_SMALL].blocks:
            return None
        size_bytes, cores = round_up(size_bytes, self.chip.l1_alignment_bytes), self.chip.cores
        return self._allocate(op, name, L1_SMALL, size_bytes, size_bytes * cores, cores)

    def free(self, name: Hashable) -> None:
        """Free a tensor."""
        for bank in self.banks.values():
            bank.free(name)

    def granted(self, wanted_bytes: int, spare_bytes: int) -> int:
        """The circular buffers of a kernel that can do without some of them."""
        bank = self.banks[L1]
        return min(
            wanted_bytes, max(wanted_bytes - spare_bytes, bank.capacity_bytes - bank.extent_bytes)
        )

    def buffers(self, op: str, size_bytes: int) -> Failure | None:
        """Check a kernel's circular buffers against L1 and against its lowest tensor."""
        chip, bank = self.chip, self.banks[L1]
        end = chip.l1_reserved_bytes + size_bytes
        lowest = chip.l1_bytes - chip.l1_small_bytes - bank.extent_bytes
        free_bytes = max(lowest - chip.l1_reserved_bytes, 0)
        if end > chip.l1_bytes:
            message = (
                f"circular buffers grow to {end:,} B, beyond the L1 size of {chip.l1_bytes:,} B"
            )
            return _failure(op, L1, "cb_over_l1", size_bytes, free_bytes, message)
        if size_bytes and end > lowest:
            message = (
                f"circular buffers clash with L1 buffers: they end at {end:,}, and an L1 buffer "
                f"is allocated at {lowest:,}"
            )
            return _failure(op, L1, "cb_clash", size_bytes, free_bytes, message)
        return None

    def _allocate(
        self, op: str, name: Hashable, memory: str, size_bytes: int, total_bytes: int, banks: int
    ) -> Failure | None:
        bank = self.banks[memory]
        if bank.allocate(name, size_bytes):
            return None
        largest_bytes = bank.capacity_bytes - bank.blocks[name][0]
        largest_bytes = max(largest_bytes, bank.largest_free_bytes)
        free_bytes = max(bank.capacity_bytes - bank.held_bytes + size_bytes, 0)
        message = (
            f"Out of Memory: a {total_bytes:,} B {memory.upper()} buffer across {banks:,} banks "
            f"needs {size_bytes:,} B in each. A bank has {bank.capacity_bytes:,} B, of which "
            f"{free_bytes:,} B are free, and its largest free block is {largest_bytes:,} B"
        )
        return _failure(op, memory, f"{memory}_oom", size_bytes, largest_bytes, message)


def _lies_on(shards: tuple[int, int], grid: tuple[int, int]) -> bool:
    """Shards may lie by rows or by columns."""
    return all(a <= b for a, b in zip(sorted(shards), sorted(grid), strict=True))


def _failure(op: str, memory: str, error: str, needed: int, available: int, text: str) -> Failure:
    return Failure(
        op=op,
        memory=memory,
        error=error,
        needed_bytes=needed,
        available_bytes=available,
        message=text,
    )
