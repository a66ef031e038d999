"""Find the blocks that a graph repeats, and keep only a few instances of each."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from itertools import accumulate, chain, pairwise
from operator import eq
from typing import Any, NamedTuple

from placesim.integers import ceil_div
from placesim.ir import Graph, Op, Tensor
from placesim.ir.graph import number_keys
from placesim.ir.repeats import Repeat
from placesim.ir.rewriting import rewire
from placesim.on_demand import defer, derive, evolve

# Two instances stay on each side of the steady one. The outer ones absorb what is special at the
# block's ends, and the inner ones show whether the steady one is really steady.
_MARGIN = 2
_LEAST_INSTANCES = 2 * _MARGIN + 4
# A graph is folded only if that leaves out this part of its ops.
_LEAST_SAVING = 0.25
_PERIODS_TRIED = 8
_PARTS = ("ops", "inputs", "outputs", "parameters")
_DECLARED = _RETURNED = -1


class _Block(NamedTuple):
    start: int
    length: int
    instances: int

    @property
    def stop(self) -> int:
        return self.start + self.length * self.instances

    @property
    def hidden_ops(self) -> int:
        return self.length * (self.instances - 2 * _MARGIN - 1)


def fold(graph: Graph) -> Graph:
    """Return the graph with each long run of equal blocks cut down to a few, and `repeats` set.

    Blocks are equal if their ops, shapes and edges are, whatever their names. A graph with records
    or choices for single ops is returned as it is, and so is one with little to gain.
    """
    if not graph.has_edges or graph.recording or graph.choices or graph.cut_off:
        return graph
    parts = derive(graph, "folded", _fold_parts)
    return evolve(graph, **parts) if parts else graph


def stretch(sample: Graph, more_instances: int, build: Callable[[], Graph]) -> Graph:
    """Return a graph that has more instances of the longest block that `sample` repeats.

    Only its folded form is made at once. `build` makes it in full when its ops are first read.
    """
    parts, build_once = _fold_parts(sample), cache(build)
    longest = max(parts["repeats"], key=lambda each: each.stop - each.start)
    parts["repeats"] = tuple(
        each._replace(times=each.times + more_instances) if each is longest else each
        for each in parts["repeats"]
    )
    makers = {name: _read_part(build_once, name) for name in _PARTS}
    values = {name: getattr(sample, name) for name in sample.__slots__ if name not in _PARTS}
    graph = defer(Graph, makers, **values)
    derive(graph, "folded", lambda _: parts)
    return graph


def _read_part(build: Callable[[], Graph], name: str) -> Callable[[], Any]:
    return lambda: getattr(build(), name)


def _fold_parts(graph: Graph) -> dict[str, Any]:
    """Return the fields in which the folded graph differs, or nothing if it is not folded."""
    ops = graph.ops
    # Types and shapes rule out most graphs without repeats, at a tenth of the cost of the rest.
    if not _find_blocks(graph.outlines, lambda start, length: length):
        return {}
    wiring = _Wiring(graph)
    blocks = _find_blocks(
        number_keys(zip(graph.forms, wiring.describe(), strict=True)), wiring.widen
    )
    if not blocks:
        return {}
    kept, repeats = _cut(ops, blocks)
    hidden = wiring.names - {tensor.name for tensor in _mentions(kept)}
    declared = {
        part: tuple(tensor for tensor in getattr(graph, part) if tensor.name not in hidden)
        for part in _PARTS[1:]
    }
    return {"ops": tuple(kept), "repeats": tuple(repeats), **declared}


class _Wiring:
    """A graph's edges without names: for each mention of a tensor, how far away its others are."""

    def __init__(self, graph: Graph) -> None:
        self.starts = [0, *accumulate(len(op.inputs) + len(op.outputs) for op in graph.ops)]
        self.back, self.forward = [0] * self.starts[-1], [0] * self.starts[-1]
        last, parameters = dict[str, int](), {tensor.name for tensor in graph.parameters}
        for at, tensor in enumerate(_mentions(graph.ops)):
            if (before := last.get(name := tensor.name)) is not None:
                self.back[at] = self.forward[before] = at - before
            elif name in parameters:
                self.back[at] = _DECLARED
            last[name] = at
        for tensor in graph.outputs:
            if tensor.name in last:
                self.forward[last[tensor.name]] = _RETURNED
        self.names = last.keys()

    def describe(self) -> Iterator[Hashable]:
        """Yield a key for each op, which is equal for ops that are wired alike."""
        for start, stop in pairwise(self.starts):
            yield *self.back[start:stop], *self.forward[start:stop]

    def widen(self, start: int, length: int) -> int:
        """Return the least multiple of a period whose edges reach only into the next instance."""
        first, last = self.starts[start], self.starts[start + length]
        reach = max(1, *self.back[first:last], *self.forward[first:last])
        return length * ceil_div(reach, last - first)


def _find_blocks(tokens: Sequence[int], widen: Callable[[int, int], int]) -> list[_Block]:
    """Return the runs of equal blocks that hide most ops, in order and without overlap."""
    if len(set(tokens)) > (1 - _LEAST_SAVING) * len(tokens):
        return []
    last, periods = dict[int, int](), Counter[int]()
    for at, token in enumerate(tokens):
        periods[at - last.get(token, at)] += 1
        last[token] = at
    del periods[0]
    found = []
    for period, _ in periods.most_common(_PERIODS_TRIED):
        is_same = bytes(map(eq, tokens, tokens[period:]))
        for run in re.finditer(rb"\x01+", is_same):
            if (size := run.end() - run.start() + period) >= _LEAST_INSTANCES * period:
                length = widen(run.start(), period)
                found.append(_Block(run.start(), length, size // length))
    blocks, is_taken = list[_Block](), bytearray(len(tokens))
    for block in sorted(found, key=lambda block: -block.hidden_ops):
        if block.instances >= _LEAST_INSTANCES and is_taken.find(1, block.start, block.stop) < 0:
            is_taken[block.start : block.stop] = b"\x01" * (block.stop - block.start)
            blocks.append(block)
    is_worth_it = sum(block.hidden_ops for block in blocks) >= _LEAST_SAVING * len(tokens)
    return sorted(blocks) if is_worth_it else []


def _cut(ops: Sequence[Op], blocks: Sequence[_Block]) -> tuple[list[Op], list[Repeat]]:
    """Leave out the instances after each steady one, and join the ops that follow onto it."""
    kept, repeats, renamed, resume = list[Op](), list[Repeat](), dict[str, Tensor](), 0

    def keep(stretch_of_ops: Sequence[Op]) -> None:
        for op in stretch_of_ops:
            if not renamed.keys().isdisjoint(tensor.name for tensor in op.inputs):
                op = rewire(op, tuple(renamed.get(t.name, t) for t in op.inputs), op.outputs)
            kept.append(op)

    for block in blocks:
        keep(ops[resume : block.start + (_MARGIN + 1) * block.length])
        repeats.append(Repeat(len(kept) - block.length, len(kept), block.instances - 2 * _MARGIN))
        resume = block.stop - _MARGIN * block.length
        last_hidden, steady = ops[resume - block.length : resume], kept[-block.length :]
        for old, new in zip(_mentions(last_hidden), _mentions(steady), strict=True):
            renamed[old.name] = new
    keep(ops[resume:])
    return kept, repeats


def _mentions(ops: Sequence[Op]) -> Iterator[Tensor]:
    return chain.from_iterable(op.inputs + op.outputs for op in ops)
