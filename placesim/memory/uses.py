"""How full each memory gets along a schedule."""

from collections.abc import Iterator

from placesim.cost.timing import Timing
from placesim.hardware import Profile
from placesim.lowering.kernels import KernelProgram
from placesim.memory.usage import memory_usage
from placesim.results.simulation import MemoryUse
from placesim.schedule import Schedule


def uses(
    profile: Profile, lowered: KernelProgram, timing: Timing, done: Schedule, is_known: bool
) -> tuple[MemoryUse, ...]:
    """The sums of the buffers, and then the memories that the family accounts for itself."""
    own = list(_replayed(lowered, done))
    levels = {each.level for each in own}
    sums = _summed(profile, timing, done, is_known)
    return (*(each for each in sums if each.level not in levels), *own)


def _summed(
    profile: Profile, timing: Timing, done: Schedule, is_known: bool
) -> Iterator[MemoryUse]:
    """Each of the profile's memories, by the sizes of the buffers that are alive."""
    usage = memory_usage(timing.problem, done)
    for name, memory in profile.memories.items():
        users = [
            key for key, each in profile.devices.items() if name in (each.memory, each.on_chip)
        ]
        peak_bytes = usage[name].peak_bytes if name in usage else 0
        yield MemoryUse(
            device=users[0] if len(users) == 1 else "shared",
            level=memory.level,
            peak_bytes=peak_bytes if is_known else None,
            capacity_bytes=memory.capacity_bytes,
            fits=peak_bytes <= memory.capacity_bytes if is_known else None,
            timeline=usage[name].timeline if name in usage else (),
        )


def _replayed(lowered: KernelProgram, done: Schedule) -> Iterator[MemoryUse]:
    """Each memory as the family's own allocator filled it."""
    for memory in lowered.memory:
        held = (memory.held_bytes[kernel.name] for kernel in lowered.kernels)
        timeline: list[tuple[float, int]] = []
        for slot, held_bytes in zip(done.slots, held, strict=True):
            if held_bytes != (timeline[-1][1] if timeline else 0):
                timeline.append((slot.start_ms, held_bytes))
        yield MemoryUse(
            device=memory.device,
            level=memory.level,
            peak_bytes=max(memory.held_bytes.values(), default=0),
            capacity_bytes=memory.capacity_bytes,
            fits=memory.fits,
            timeline=tuple(timeline),
            per_core=memory.per_core,
        )
