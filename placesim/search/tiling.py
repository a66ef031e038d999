"""A beam search for layouts and tilings over a whole graph.

It goes through the nodes in order. Two partial plans that leave the same tensors in the same states
have the same future, so only the faster is kept: on a chain with few states, the search is exact.
A beam holds no names and no total time, so the steps through one block serve for its repeats.
"""

from collections.abc import Callable, Hashable, Sequence
from heapq import heappop, heappush, nsmallest
from math import inf
from typing import NamedTuple

from placesim.lowering.search_space import Option, State, TilingSpace

BEAM_WIDTH = 12
# Sums of sizes do not see fragmentation. Where the allocator then fails, the next round has less.
_ROUNDS = 5
_TIGHTER = 0.85
_OVERFLOW_MS = 1e9
# The part of `least_ms` that each op of a chain must save.
_CHAINED_SHARE = 0.1
# Scores are whole numbers, so that equal beams compare equal whatever came before them.
_TICKS_PER_MS = 10**9

_Live = tuple[tuple[int, State, int], ...]
"""The register, state and on-chip bytes of each tensor that is still needed and has a state."""


class Step(NamedTuple):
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
    waives_tie_in_chains: bool = False
    """Whether `tie` holds only for an op that changes alone. The ops of a chain gain together."""
    most_lag: float = inf
    """How far behind a plan may be, as a part of the next node's time, to get all its options."""

    def score_ms(self, option: Option, repeats: int = 1) -> float:
        """Return an option's time, plus what it must save to replace the default."""
        if option.is_default:
            return option.time_ms
        return option.time_ms * (1 + self.tie) + self.least_ms / repeats

    def waive_tie(self) -> "Threshold":
        """Return the threshold of an option that is known to be no tie."""
        least_ms = _CHAINED_SHARE * self.least_ms
        return self._replace(tie=0.0, least_ms=least_ms) if self.waives_tie_in_chains else self


class _Wiring(NamedTuple):
    """A node's tensors as registers, which are used again once a tensor's last reader has run."""

    reads: tuple[int | None, ...]
    writes: tuple[int | None, ...]
    frees: tuple[int, ...]

    def look_up_states(self, live: _Live) -> tuple[State, ...]:
        known: dict[int | None, State] = {register: state for register, state, _ in live}
        return tuple(map(known.get, self.reads))

    def keep(self, live: _Live) -> _Live:
        return tuple([each for each in live if each[0] not in self.frees])

    def make(self, option: Option) -> _Live:
        made = zip(self.writes, option.states, option.held_bytes, strict=True)
        return tuple([(at, s, size) for at, s, size in made if at is not None and s is not None])


class _Beam(NamedTuple):
    """The partial plans that are kept, the best first."""

    lives: tuple[_Live, ...]
    scores: tuple[int, ...]
    """How far each is behind the best."""
    usual: _Live
    """What the plan of defaults leaves."""


_Move = tuple[Option, int, _Live]
_Links = Sequence[tuple[int, Option]]
"""For each plan of a beam, the place in the last beam that it comes from, and its last option."""


def follow_defaults(space: TilingSpace) -> list[Step]:
    """Return the plan that changes nothing."""
    return _follow(_wire(space), space.default)


def find_best_plan(space: TilingSpace, threshold: Threshold, width: int = BEAM_WIDTH) -> list[Step]:
    """Return the fastest plan that is found, of those that overflow at the fewest nodes."""
    capacities = [float(space.capacity_bytes)] * len(space.nodes)
    search, found = _BeamSearch(space, threshold, width), []
    for _ in range(_ROUNDS):
        chosen = search.run(capacities)
        plan = _follow(search.wirings, lambda at, _, chosen=chosen: chosen[at])  # type: ignore[misc]
        overflows = space.overflows(chosen)
        found.append((len(overflows), plan))
        hidden = [at for at in overflows if plan[at].peak_bytes <= capacities[at]]
        for at in hidden:
            capacities[at] = _TIGHTER * plan[at].peak_bytes
        if not hidden:
            break
    if found[-1][0] and not any(node.is_pinned for node in space.nodes):
        plan = _follow(search.wirings, space.default)
        found.append((len(space.overflows([step.option for step in plan])), plan))
    return min(found, key=lambda each: each[0])[1]


class _BeamSearch:
    """Searches one space, and keeps each step for equal nodes and for later rounds."""

    def __init__(self, space: TilingSpace, threshold: Threshold, width: int) -> None:
        self.space, self.threshold, self.width, self.wirings = space, threshold, width, _wire(space)
        self._steps: dict[Hashable, tuple[_Beam, _Links]] = {}
        self._moves: dict[Hashable, list[_Move]] = {}

    def run(self, capacities: Sequence[float]) -> list[Option]:
        """Return an option for each node, given the room on chip at each."""
        beam, trail = _Beam(((),), (0,), ()), list[_Links]()
        for at, node in enumerate(self.space.nodes):
            key = node.kind or node, self.wirings[at], capacities[at], beam
            if (step := self._steps.get(key)) is None:
                step = self._steps[key] = self._advance(at, beam, capacities[at])
            beam = step[0]
            trail.append(step[1])
        chosen, place = [], 0
        for links in reversed(trail):
            place, option = links[place]
            chosen.append(option)
        return chosen[::-1]

    def _advance(self, at: int, beam: _Beam, capacity_bytes: float) -> tuple[_Beam, _Links]:
        wiring, scores, links = self.wirings[at], dict[_Live, int](), {}
        usual_states = wiring.look_up_states(beam.usual)
        default = self.space.default(at, usual_states)
        opened, least, most_lag = set[tuple[State, ...]](), inf, self.threshold.most_lag
        for place, live in enumerate(beam.lives):
            room, kept = capacity_bytes - _count_bytes(live), wiring.keep(live)
            states = wiring.look_up_states(live)
            if states in opened or not scores or beam.scores[place] <= most_lag * least:
                opened.add(states)
                moves = self._list_moves(at, states, states == usual_states)
            elif live == beam.usual:
                moves = [(default, round(_TICKS_PER_MS * default.time_ms), wiring.make(default))]
            else:
                continue
            for option, cost, made in moves:
                score, after = beam.scores[place] + cost, kept + made
                if option.peak_bytes > room:
                    score += round(_TICKS_PER_MS * _OVERFLOW_MS * option.peak_bytes / max(room, 1))
                if score < scores.get(after, score + 1):
                    scores[after], links[after] = score, (place, option)
                    least = min(least, score)
        # The default's state is never lost, so no result is worse. The emptiest is a way out.
        usual = wiring.keep(beam.usual) + wiring.make(default)
        fastest = nsmallest(self.width, scores, key=scores.__getitem__)
        others = min(scores, key=lambda live: (_count_bytes(live), scores[live])), usual
        lives = tuple(live for live in dict.fromkeys((*fastest, *others)) if live in scores)
        behind = tuple(scores[live] - scores[lives[0]] for live in lives)
        return _Beam(lives, behind, usual), [links[live] for live in lives]

    def _list_moves(self, at: int, states: tuple[State, ...], are_usual: bool) -> list[_Move]:
        """Return each option of a node with its score and the tensors that it leaves."""
        node, wiring = self.space.nodes[at], self.wirings[at]
        key = node.kind or node, wiring.writes, states, are_usual
        if (moves := self._moves.get(key)) is None:
            moves, waived = self._moves.setdefault(key, []), self.threshold.waive_tie()
            default = self.space.default(at, states) if are_usual else None
            for option in self.space.options(at, states):
                made, score_ms = wiring.make(option), self.threshold.score_ms(option, node.repeats)
                if not (default and made == wiring.make(default) and score_ms >= default.time_ms):
                    score_ms = waived.score_ms(option, node.repeats)
                moves.append((option, round(_TICKS_PER_MS * score_ms), made))
        return moves


def _wire(space: TilingSpace) -> list[_Wiring]:
    """Give each tensor that is read later the lowest register that is free."""
    ends, registers, free, wirings = space.last_reads, dict[str, int](), list[int](), []
    for at, node in enumerate(space.nodes):
        reads = tuple(map(registers.get, node.reads))
        frees = [registers.pop(n) for n in node.reads if n in registers and ends[n] == at]
        for register in frees:
            heappush(free, register)
        for name in node.writes:
            if ends.get(name, 0) > at:
                registers[name] = heappop(free) if free else len(registers)
        wirings.append(_Wiring(reads, tuple(map(registers.get, node.writes)), tuple(frees)))
    return wirings


def _follow(
    wirings: Sequence[_Wiring], choose: Callable[[int, tuple[State, ...]], Option]
) -> list[Step]:
    steps: list[Step] = []
    live: _Live = ()
    for at, wiring in enumerate(wirings):
        states = wiring.look_up_states(live)
        steps.append(Step(choose(at, states), states, _count_bytes(live)))
        live = wiring.keep(live) + wiring.make(steps[-1].option)
    return steps


def _count_bytes(live: _Live) -> int:
    return sum([size_bytes for _, _, size_bytes in live])
