"""The smallest change that gets past a failed allocation. Each is tried in a replay first."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from placesim.errors import PlacesimError
from placesim.formatting import pluralise
from placesim.integers import ceil_div, round_up
from placesim.lowering.kernels import Failure
from placesim.targets.tenstorrent import knobs
from placesim.targets.tenstorrent.allocator import L1_SMALL
from placesim.targets.tenstorrent.compilation import Compilation, Replay
from placesim.targets.tenstorrent.knobs import KernelConfig
from placesim.targets.tenstorrent.sequence import KernelSequence
from placesim.targets.tenstorrent.space import Space
from placesim.targets.tenstorrent.storage import DRAM, L1, MemoryConfig

_MOST_REMEDIES = 5
_MOST_TRIES = 8
_SMALLER_WEIGHTS = ("bfp8_b", "bfp4_b")


def explained(
    space: Space, sequences: Sequence[KernelSequence], replay: Replay
) -> Iterator[Failure]:
    """The failures, the first few with a change. Only in L1 does one tell more than the last."""
    seen = set()
    for count, (at, failure) in enumerate(replay.failures):
        is_own = failure.memory == L1 or space.compilation.graph.structure == "bag"
        if failure.memory in seen and not is_own:
            continue
        change = None
        if failure.memory == L1_SMALL:
            needed = round_up(max(replay.held_bytes[L1_SMALL]), 1024)
            change = f"open the device with more L1_SMALL: --set rules.l1_small_bytes={needed}"
        elif failure.memory == DRAM and DRAM not in seen:
            change = _for_dram(space.compilation, replay)
        elif failure.memory == L1 and (count < _MOST_REMEDIES or L1 not in seen):
            change = _for_l1(space, sequences, replay, at, failure)
        seen.add(failure.memory)
        yield replace(failure, change=change)


def _for_dram(compilation: Compilation, replay: Replay) -> str:
    for dtype in _SMALLER_WEIGHTS:
        rules = compilation.rules.model_copy(update={"weight_dtype": dtype})
        other = Compilation(compilation.chip, rules, compilation.graph, compilation.choices)
        failures = other.replay(other.sequences(other.picks)).failures
        if not any(failure.memory == DRAM for _, failure in failures):
            return f"keep the weights in {dtype}: --set rules.weight_dtype={dtype}"
    chips = ceil_div(max(replay.held_bytes[DRAM]), compilation.chip.dram_bank_bytes)
    if chips == 1:
        return (
            "the free bytes would do, but they are in pieces: reallocate the tensors that live on"
        )
    return f"use a smaller batch or sequence, or split the model over {pluralise(chips, 'chip')}"


def _for_l1(
    space: Space, sequences: Sequence[KernelSequence], replay: Replay, at: int, failure: Failure
) -> str:
    compilation, chip = space.compilation, space.compilation.chip
    lacking = (failure.needed_bytes or 0) - (failure.available_bytes or 0)
    for where, config in islice(_changes(space, sequences[at], replay, at, lacking), _MOST_TRIES):
        if _gets_past(compilation, at, where, config):
            pin = f"{compilation.tasks[where].group.head.name}={knobs.text_of(config)}"
            return f"--pin {shlex.quote(pin)}"
    spare = chip.l1_small_bytes - max(replay.held_bytes[L1_SMALL])
    if failure.error in ("cb_clash", "l1_oom") and lacking <= spare:
        left = chip.l1_small_bytes - round_up(lacking, chip.dram_alignment_bytes)
        return f"open the device with less L1_SMALL: --set rules.l1_small_bytes={max(left, 0)}"
    return "no one choice is enough. `placesim tile` tries several at once"


def _changes(
    space: Space, sequence: KernelSequence, replay: Replay, at: int, lacking: int
) -> Iterator[tuple[int, KernelConfig]]:
    """The op's own settings, the fewest first; then the smallest neighbour that would make room."""
    before, most_bytes = (
        set(knobs.text_of(sequence.config).split()),
        sequence.peak_bytes() - lacking,
    )
    tried = space.tried(at, tuple(sequence.slots[: sequence.input_count]))
    own = sorted((each for each in tried if each.peak_bytes <= most_bytes), key=lambda o: o.time_ms)
    own.sort(key=lambda option: len(before ^ set(knobs.text_of(option.plan.config).split())))
    smallest = sorted(own, key=lambda option: option.peak_bytes)[:1]
    yield from ((at, option.plan.config) for option in (*own[:3], *smallest))
    yield at, KernelConfig(MemoryConfig(), fidelity=space.compilation.picks[at].fidelity)
    crowding = sorted(replay.crowding[at], key=lambda each: (each[0] < lacking, each[0]))
    yield from ((writer, KernelConfig(MemoryConfig())) for _, writer in crowding)


def _gets_past(compilation: Compilation, at: int, where: int, config: KernelConfig) -> bool:
    chosen = [config if index == where else each for index, each in enumerate(compilation.picks)]
    try:
        failures = compilation.replay(compilation.sequences(chosen)).failures
    except PlacesimError:
        return False
    return not any(where <= index <= at and failure.memory == L1 for index, failure in failures)
