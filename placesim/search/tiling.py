"""A beam search for layouts and tilings over a whole graph.

It goes through the nodes in order. Two partial plans that leave the same tensors in the same states
have the same future, so only the faster is kept: on a chain with few states, the search is exact.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from heapq import nsmallest
from typing import NamedTuple

from placesim.lowering.search_space import Option, State, TilingSpace

BEAM_WIDTH = 12
# Sums of sizes do not see fragmentation. Where the allocator then fails, the next round has less.
_ROUNDS = 5
_TIGHTER = 0.85
_OVERFLOW_MS = 1e9

_Live = tuple[tuple[str, State, int], ...]
"""The name, state and on-chip bytes of each tensor that is still needed and has a state."""


@dataclass(frozen=True, slots=True)
class Step:
    """One node of a plan."""

    option: Option
    states: tuple[State, ...]
    """Those of its inputs."""
    held_bytes: int
    """What is on chip when it starts."""

    @property
    def peak_bytes(self) -> int:
        """The most that is on chip while it runs."""
        return self.held_bytes + self.option.peak_bytes


class Threshold(NamedTuple):
    """What an option must save to be preferred to the default."""

    tie: float = 0.0
    """As a part of its own time."""
    least_ms: float = 0.0
    """Beyond that, in all of a node's repeats together."""

    def score_ms(self, option: Option, repeats: int = 1) -> float:
        """Return an option's time, plus what it must save to replace the default."""
        if option.is_default:
            return option.time_ms
        return option.time_ms * (1 + self.tie) + self.least_ms / repeats


class _Path(NamedTuple):
    score_ms: float
    option: Option | None
    before: "_Path | None"


def follow_defaults(space: TilingSpace) -> list[Step]:
    """Return the plan that changes nothing."""
    return _follow(space, space.default)


def find_best_plan(space: TilingSpace, threshold: Threshold, width: int = BEAM_WIDTH) -> list[Step]:
    """Return the fastest plan that is found, of those that overflow at the fewest nodes."""
    capacities = [float(space.capacity_bytes)] * len(space.nodes)
    found = []
    for _ in range(_ROUNDS):
        chosen = _search_beam(space, threshold, width, capacities)
        plan = _follow(space, lambda at, _, chosen=chosen: chosen[at])  # type: ignore[misc]
        overflows = space.overflows(chosen)
        found.append((len(overflows), plan))
        hidden = [at for at in overflows if plan[at].peak_bytes <= capacities[at]]
        for at in hidden:
            capacities[at] = _TIGHTER * plan[at].peak_bytes
        if not hidden:
            break
    if found[-1][0] and not any(node.is_pinned for node in space.nodes):
        plan = follow_defaults(space)
        found.append((len(space.overflows([step.option for step in plan])), plan))
    return min(found, key=lambda each: each[0])[1]


def _search_beam(
    space: TilingSpace, threshold: Threshold, width: int, capacities: Sequence[float]
) -> list[Option]:
    ends = space.last_reads
    beam: dict[_Live, _Path] = {(): _Path(0.0, None, None)}
    usual: _Live = ()
    for at, node in enumerate(space.nodes):
        reached: dict[_Live, _Path] = {}
        for live, path in beam.items():
            room = capacities[at] - sum(size for *_, size in live)
            for option in space.options(at, _look_up_states(node.reads, live)):
                score_ms = path.score_ms + threshold.score_ms(option, node.repeats)
                if option.peak_bytes > room:
                    score_ms += _OVERFLOW_MS * option.peak_bytes / max(room, 1)
                after = _update_live(at, node.writes, option, live, ends)
                if after not in reached or score_ms < reached[after].score_ms:
                    reached[after] = _Path(score_ms, option, path)
        # The default's state is never lost, so no result is worse. The emptiest is a way out.
        usual = _update_live(
            at, node.writes, space.default(at, _look_up_states(node.reads, usual)), usual, ends
        )
        emptiest = min(reached, key=lambda live: sum(size for *_, size in live))
        kept = (
            *nsmallest(width, reached, key=lambda live: reached[live].score_ms),
            emptiest,
            usual,
        )
        beam = {live: reached[live] for live in kept if live in reached}
    return list(_trace_back(min(beam.values(), key=lambda path: path.score_ms)))[::-1]


def _follow(space: TilingSpace, choose: Callable[[int, tuple[State, ...]], Option]) -> list[Step]:
    ends, steps = space.last_reads, []
    live: _Live = ()
    for at, node in enumerate(space.nodes):
        states = _look_up_states(node.reads, live)
        steps.append(Step(choose(at, states), states, sum(size for *_, size in live)))
        live = _update_live(at, node.writes, steps[-1].option, live, ends)
    return steps


def _look_up_states(names: Sequence[str], live: _Live) -> tuple[State, ...]:
    known = {name: state for name, state, _ in live}
    return tuple(map(known.get, names))


def _update_live(
    at: int, writes: Sequence[str], option: Option, live: _Live, ends: dict[str, int]
) -> _Live:
    made = zip(writes, option.states, option.held_bytes, strict=True)
    return tuple(
        each for each in (*live, *made) if each[1] is not None and ends.get(each[0], 0) > at
    )


def _trace_back(path: _Path | None) -> Iterator[Option]:
    while path and path.option:
        yield path.option
        path = path.before
