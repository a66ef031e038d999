"""A matcher for patterns of ops in a graph.

A pattern describes how a tensor is computed, from its last op back to its operands:

    x = tensor("x")
    silu = op("mul", x, op("sigmoid", x), any_order=True)

A name that is captured twice must stand for the same tensor, so a pattern can be any DAG.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from placesim.ir import Op, Tensor
from placesim.ir.operators import checked_names
from placesim.ir.use_def import UseDef

# No runtime fuses a longer run of ops, and the limit keeps matching linear in a graph's size.
_MOST_LINKS = 63


class Match(NamedTuple):
    """One way in which a pattern fits a graph."""

    positions: tuple[int, ...] = ()
    """The positions of the matched ops in the graph, with the last op first."""
    captures: Mapping[str, Tensor] = {}

    def capture(self, name: str | None, value: Tensor) -> Match | None:
        """Bind a name, or return None if it already stands for another tensor."""
        if name is None:
            return self
        if self.captures.get(name, value).name != value.name:
            return None
        return Match(self.positions, {**self.captures, name: value})


class Pattern(ABC):
    """A description of how a tensor is computed."""

    @property
    @abstractmethod
    def roots(self) -> frozenset[str]:
        """The operators and kinds that the last op of a match can have."""

    @abstractmethod
    def extend(self, match: Match, value: Tensor, index: UseDef) -> Iterator[Match]:
        """Yield each way to extend a partial match so that this pattern fits `value`."""


@dataclass(frozen=True)
class TensorPattern(Pattern):
    """Any tensor that meets a condition. The op that writes it stays outside the match."""

    name: str | None
    where: Callable[[Tensor], object] | None
    roots = frozenset[str]()

    def extend(self, match: Match, value: Tensor, index: UseDef) -> Iterator[Match]:
        if (self.where is None or self.where(value)) and (bound := match.capture(self.name, value)):
            yield bound


@dataclass(frozen=True)
class OpPattern(Pattern):
    """The result of an op. The op may have more inputs than the pattern has operands."""

    names: frozenset[str]
    operands: tuple[Pattern, ...]
    where: Callable[[Op], object] | None
    name: str | None
    any_order: bool

    @property
    def roots(self) -> frozenset[str]:
        return self.names

    def of(self, *operands: Pattern) -> OpPattern:
        """Return this pattern with operands."""
        return replace(self, operands=operands)

    def extend(self, match: Match, value: Tensor, index: UseDef) -> Iterator[Match]:
        if (at := index.producers.get(value.name)) is None:
            return
        found = index.ops[at]
        if found.kind not in self.names and found.operator not in self.names:
            return
        if (self.where is None or self.where(found)) and (bound := match.capture(self.name, value)):
            if at not in bound.positions:
                bound = Match((*bound.positions, at), bound.captures)
            yield from self._extend_operands(bound, self.operands, found.inputs, index)

    def _extend_operands(
        self, match: Match, operands: Sequence[Pattern], inputs: Sequence[Tensor], index: UseDef
    ) -> Iterator[Match]:
        if not operands:
            yield match
            return
        for at, value in enumerate(inputs if self.any_order else inputs[:1]):
            for extended in operands[0].extend(match, value, index):
                others = (*inputs[:at], *inputs[at + 1 :])
                yield from self._extend_operands(extended, operands[1:], others, index)


@dataclass(frozen=True)
class _Either(Pattern):
    options: tuple[Pattern, ...]

    @property
    def roots(self) -> frozenset[str]:
        return frozenset[str]().union(*(option.roots for option in self.options))

    def extend(self, match: Match, value: Tensor, index: UseDef) -> Iterator[Match]:
        for option in self.options:
            yield from option.extend(match, value, index)


@dataclass(frozen=True)
class _Chain(Pattern):
    start: Pattern
    link: OpPattern
    most_links: int

    @property
    def roots(self) -> frozenset[str]:
        return self.start.roots | self.link.roots

    def extend(self, match: Match, value: Tensor, index: UseDef) -> Iterator[Match]:
        for _ in range(self.most_links + 1):
            yield from self.start.extend(match, value, index)
            if (longer := next(self.link.extend(match, value, index), None)) is None:
                return
            operands = index.ops[index.producers[value.name]].inputs
            if (source := next((each for each in operands if not each.constant), None)) is None:
                return
            if len(index.readers.get(source.name, ())) > 1:
                return  # A link overwrites its input, so nothing else may read that.
            match, value = longer, source


def tensor(name: str | None = None, where: Callable[[Tensor], object] | None = None) -> Pattern:
    """Match any tensor for which `where` holds, and capture it under `name`."""
    return TensorPattern(name, where)


def op(
    names: str,
    *operands: Pattern,
    where: Callable[[Op], object] | None = None,
    name: str | None = None,
    any_order: bool = False,
) -> OpPattern:
    """Match an op that has one of some operators or kinds, which are separated by spaces.

    Args:
        names: Such as 'add sub', or 'activation'.
        operands: Patterns for its first inputs, or with `any_order` for any of its inputs.
        where: A condition on the op.
        name: The name under which its result is captured.
        any_order: Whether the operands may match its inputs in any order.
    """
    return OpPattern(frozenset(checked_names(names.split())), operands, where, name, any_order)


def either(*options: Pattern) -> Pattern:
    """Match any of some patterns, which are tried in order."""
    return _Either(options)


def chain(start: Pattern, link: OpPattern, most_links: int = _MOST_LINKS) -> Pattern:
    """Match `start` followed by up to `most_links` `link` ops, each reading the one before it."""
    return _Chain(start, link, most_links)


def find_matches(pattern: Pattern, at: int, index: UseDef) -> Iterator[Match]:
    """Yield the matches that end at an op and whose inner results nothing else needs."""
    for result in index.ops[at].outputs[:1]:
        for match in pattern.extend(Match(), result, index):
            if is_closed(match.positions, index):
                yield match


def is_closed(positions: Sequence[int], index: UseDef) -> bool:
    """Return whether only the ops at these positions read the results of all but the first."""
    for at in positions[1:]:
        for result in index.ops[at].outputs:
            if result.name in index.returned:
                return False
            for reader in index.readers[result.name]:
                if reader not in positions:
                    return False
    return True
