"""tt-metal's allocator: first fit, at the same address in every bank.

DRAM fills upwards. In L1, tensors fill downwards from below L1_SMALL, and each kernel's circular
buffers grow upwards from the reserved base.
"""

from bisect import bisect_left
from collections.abc import Hashable
from math import inf, prod

from placesim.formatting import format_bytes
from placesim.integers import round_up
from placesim.memory.plans import Failure
from placesim.targets.tenstorrent.rules import Chip, Grid, format_grid
from placesim.targets.tenstorrent.storage import BLOCK, DRAM, L1, SYSTEM, TensorSpec

L1_SMALL = "l1_small"
GRID, CB_OVER_L1, CB_CLASH = "grid", "cb_over_l1", "cb_clash"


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
        """The size of the largest block that would fit."""
        inside = self._starts[: bisect_left(self._starts, self.capacity_bytes)]
        holes = zip(inside, self._ends, strict=False)
        return max((int(min(end, self.capacity_bytes) - start) for start, end in holes), default=0)

    def allocate(self, name: Hashable, size_bytes: int) -> bool:
        """Take the first hole that is large enough, and return whether it is within the bank."""
        if not size_bytes:
            return True
        starts, ends, at = self._starts, self._ends, 0
        while ends[at] - starts[at] < size_bytes:
            at += 1
        self.blocks[name] = starts[at], size_bytes
        self.held_bytes += size_bytes
        starts[at] = end = starts[at] + size_bytes
        if end == ends[at]:
            del starts[at], ends[at]
        return end <= self.capacity_bytes

    def overflows(self, name: Hashable) -> bool:
        """Return whether a block reaches beyond the end."""
        return sum(self.blocks.get(name, ())) > self.capacity_bytes

    def free_overflow(self) -> None:
        """Free the blocks that reach beyond the end."""
        if self.extent_bytes > self.capacity_bytes:
            for name in list(filter(self.overflows, self.blocks)):
                self.free(name)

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
    """The memories of one chip and its host. A check returns its failure, if there is one."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.banks = {
            DRAM: Bank(chip.dram_bank_bytes),
            L1: Bank(chip.l1_bank_bytes),
            L1_SMALL: Bank(chip.l1_small_bytes),
            SYSTEM: Bank(chip.host_bytes),
        }

    @property
    def room_bytes(self) -> int:
        """How large a kernel's circular buffers may be now."""
        l1, small = self.banks[L1], self.banks[L1_SMALL]
        if l1.blocks:
            return l1.capacity_bytes - l1.extent_bytes
        return l1.capacity_bytes + max(small.capacity_bytes - small.extent_bytes, 0)

    def check_tensor(self, op: str, name: Hashable, tensor: TensorSpec) -> Failure | None:
        """Check a tensor that was just allocated: its shards against the grid, and its block."""
        chip, banks = self.chip, tensor.banks(self.chip)
        if tensor.is_local and not fits_grid(tensor, chip.grid):
            cores = format_grid(tensor.grid) if tensor.sharding == BLOCK else banks
            message = f"it has shards on {cores} cores, and the grid is {format_grid(chip.grid)}"
            limit = f"shards on {cores} cores, beyond the {format_grid(chip.grid)} grid"
            return _make_failure(op, L1, GRID, (tensor.bank_bytes(chip), 0), message, limit)
        memory = tensor.memory if tensor.memory in self.banks else DRAM
        if not self.banks[memory].overflows(name):
            return None
        return self._report_overflow(op, name, memory, tensor.stored_bytes(chip), banks)

    def allocate_small(self, op: str, name: Hashable, size_bytes: int) -> Failure | None:
        """Allocate in L1_SMALL, unless a cached program already has."""
        bank, cores = self.banks[L1_SMALL], self.chip.cores
        size_bytes = round_up(size_bytes, self.chip.l1_alignment_bytes)
        if name in bank.blocks or bank.allocate(name, size_bytes):
            return None
        return self._report_overflow(op, name, L1_SMALL, size_bytes * cores, cores)

    def grant_buffers(self, wanted_bytes: int, spare_bytes: int) -> int:
        """Return the size of the circular buffers of a kernel that can do without some bytes."""
        free_bytes = self.banks[L1].capacity_bytes - self.banks[L1].extent_bytes
        return min(wanted_bytes, max(wanted_bytes - spare_bytes, free_bytes))

    def check_buffers(self, op: str, size_bytes: int) -> Failure | None:
        """Check a kernel's circular buffers against L1 and against its lowest tensor.

        With no tensor in L1 they may grow into L1_SMALL, whose own tensors start from its top.
        """
        chip = self.chip
        end = chip.l1_reserved_bytes + size_bytes
        lowest = chip.l1_reserved_bytes + self.room_bytes
        free_bytes = max(lowest - chip.l1_reserved_bytes, 0)
        if end > chip.l1_bytes:
            message = (
                f"circular buffers grow to {end:,} B, beyond the L1 size of {chip.l1_bytes:,} B"
            )
            limit = "circular buffers larger than L1"
            return _make_failure(op, L1, CB_OVER_L1, (size_bytes, free_bytes), message, limit)
        if size_bytes and end > lowest:
            message = (
                f"circular buffers clash with L1 buffers: they end at {end:,}, and an L1 buffer "
                f"is allocated at {lowest:,}"
            )
            limit = "a clash of circular buffers with a tensor in L1"
            return _make_failure(op, L1, CB_CLASH, (size_bytes, free_bytes), message, limit)
        return None

    def _report_overflow(
        self, op: str, name: Hashable, memory: str, total_bytes: int, banks: int
    ) -> Failure:
        bank = self.banks[memory]
        start, size_bytes = bank.blocks[name]
        largest_bytes = max(bank.capacity_bytes - start, bank.largest_free_bytes)
        free_bytes = max(bank.capacity_bytes - bank.held_bytes + size_bytes, 0)
        message = (
            f"Out of Memory: a {total_bytes:,} B {memory.upper()} buffer across {banks:,} banks "
            f"needs {size_bytes:,} B in each. A bank has {bank.capacity_bytes:,} B, of which "
            f"{free_bytes:,} B are free, and its largest free block is {largest_bytes:,} B"
        )
        limit = None
        if size_bytes <= free_bytes:
            needed, largest = format_bytes(size_bytes), format_bytes(largest_bytes)
            limit = f"fragmentation ({needed} a bank, and no free block over {largest})"
        sizes = size_bytes, largest_bytes
        return _make_failure(op, memory, f"{memory}_oom", sizes, message, limit)


def fits_grid(tensor: TensorSpec, grid: Grid) -> bool:
    """Return whether a grid has a core for each shard. Blocks may lie by rows or by columns."""
    if tensor.sharding != BLOCK:
        return prod(tensor.grid) <= prod(grid)
    return all(a <= b for a, b in zip(sorted(tensor.grid), sorted(grid), strict=True))


def _make_failure(
    op: str, memory: str, error: str, sizes: tuple[int, int], message: str, limit: str | None
) -> Failure:
    needed_bytes, available_bytes = sizes
    return Failure(
        op=op,
        memory=memory,
        error=error,
        limit=limit,
        needed_bytes=needed_bytes,
        available_bytes=available_bytes,
        message=message,
    )
