"""Following one dimension, such as the batch, from a graph's inputs to every tensor that has it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from math import prod
from typing import NamedTuple

from placesim import words
from placesim.errors import PlacesimError
from placesim.graph import axes
from placesim.graph.axes import End, Link, Shape
from placesim.graph.graph import Graph
from placesim.graph.op import Op
from placesim.graph.tensor import Tensor


class Mark(NamedTuple):
    """Where the dimension is in a tensor: a factor of an axis, with `inner` values inside it."""

    axis: int
    inner: int = 1


class Spread:
    """The marks of each tensor, and of each constant in the ops that need it to grow."""

    def __init__(self, graph: Graph, name: str, size: int) -> None:
        self.graph, self.name, self.size = graph, name, size
        self.marks: dict[str | tuple[str, int], list[Mark]] = defaultdict(list)
        """By a tensor's name, or for a constant by its op's name and its place in that."""
        self.links: dict[str, list[Link]] = {}
        self._users: dict[str, list[int]] = defaultdict(list)
        self._waiting: list[int] = []
        for at, op in enumerate(graph.ops):
            for tensor in (*op.inputs, *op.outputs):
                self._users[tensor.name].append(at)

    def follow(self, seeds: Iterable[tuple[Tensor, int]]) -> None:
        """Mark these axes of inputs, and all that must grow with them, earliest op first."""
        for tensor, axis in seeds:
            self._add(tensor.name, [Mark(axis)])
        while self._waiting:  # It ends, as a tensor's marks only grow in number, and have a limit.
            at = heappop(self._waiting)
            if not self._waiting or self._waiting[0] != at:
                op = self.graph.ops[at]
                (self._reshape if axes.is_reshape(op) else self._linked)(op)

    def marks_at(self, op: Op, at: int) -> list[Mark]:
        """Those of one of an op's tensors, counting its inputs and then its outputs."""
        return self.marks.get(_key(op, at), [])

    def of_link(self, op: Op, link: Link) -> list[Mark]:
        """The marks of the first of a link's axes that has any."""
        source = self._source(op, link)
        return self._on(op, source) if source else []

    def _source(self, op: Op, link: Link) -> End | None:
        return next((end for end in (*link.ends, *link.repeated) if self._on(op, end)), None)

    def _pass_on(self, op: Op, source: End, ends: Iterable[End]) -> None:
        tensors, inners = (*op.inputs, *op.outputs), [each.inner for each in self._on(op, source)]
        for at, axis in (end for end in ends if not self._on(op, end)):
            size = tensors[at].shape[axis]
            # Where copies of a dimension of 1 are joined or parted, it counts as outermost.
            is_copied = self.size == 1 and size != tensors[source[0]].shape[source[1]]
            marks = [Mark(axis, inner) for inner in ([size or 1] if is_copied else inners)]
            if any(size % (self.size * mark.inner) for mark in marks):
                raise self._refusal(op, at, axis, "is no whole multiple of it")
            self._add(_key(op, at), marks)

    def _on(self, op: Op, end: End) -> list[Mark]:
        return [mark for mark in self.marks_at(op, end[0]) if mark.axis == end[1]]

    def _add(self, key: str | tuple[str, int], marks: Iterable[Mark]) -> None:
        self.marks[key].extend(marks)
        for at in self._users[key] if isinstance(key, str) else ():
            heappush(self._waiting, at)

    def _linked(self, op: Op) -> None:
        if op.name not in self.links:
            self.links[op.name] = axes.links_of(op, self.name == "batch")
        links = self.links[op.name]
        for link in links:
            if source := self._source(op, link):
                self._pass_on(op, source, link.ends)
        covered = {end for link in links for end in (*link.ends, *link.repeated)}
        for at in range(len(op.inputs) + len(op.outputs)):
            marks = self.marks_at(op, at)
            if loose := [mark.axis for mark in marks if (at, mark.axis) not in covered]:
                cause = _FIXED.get(op.kind, "has a size that the op fixes")
                raise self._refusal(op, at, loose[0], cause)
            if len(marks) > _MOST_MARKS[self.name]:
                raise self._refusal(op, at, marks[-1].axis, _PAIRED)

    def _reshape(self, op: Op) -> None:
        ends = sorted((0, len(op.inputs)), key=lambda at: len(self.marks_at(op, at)))
        (bare, target), (rich, source) = ((at, (*op.inputs, *op.outputs)[at]) for at in ends)
        marks = self.marks_at(op, rich)
        if len(marks) == len(self.marks_at(op, bare)):
            return
        moved = []
        for mark in marks:
            after = mark.inner * prod(source.shape[mark.axis + 1 :])
            found = list(self._places(target.shape, after))
            if not found:
                raise self._refusal(op, rich, mark.axis, f"is lost in {words.shape(target.shape)}")
            likeliest = _likeliest(op, source.shape[mark.axis], found, target.shape)
            moved.append(mark if source.shape == target.shape else likeliest)
        if len(marks) > _MOST_MARKS[self.name]:
            raise self._refusal(op, rich, marks[-1].axis, _PAIRED)
        self.marks[_key(op, bare)] = []
        self._add(_key(op, bare), moved)

    def _places(self, shape: Shape, after: int) -> Iterator[Mark]:
        """Where the dimension can be, given how many values lie inside it."""
        for axis, size in enumerate(shape):
            inner, rest = divmod(after, prod(shape[axis + 1 :]) or 1)
            if inner and not rest and size % (inner * self.size) == 0:
                yield Mark(axis, inner)

    def _refusal(self, op: Op, at: int, axis: int, cause: str) -> PlacesimError:
        shape = words.shape((*op.inputs, *op.outputs)[at].shape)
        return PlacesimError(
            f"op '{op.name}' ({op.type}) cannot follow: the {self.name} reaches axis {axis} of its "
            f"{shape}, which {cause}. Export the model at that size, or with a dynamic axis"
        )


# Attention's scores have the sequence twice. A tensor that has the batch twice was misread.
_MOST_MARKS = {"batch": 1, "seq": 2}
_PAIRED = "would pair each item with the others"
_FIXED = {
    "unknown": "placesim has no rule for",
    "conv": "is not its batch",
    "matmul": "its weights fix, or which it multiplies in a way that placesim has no rule for",
}


def _key(op: Op, at: int) -> str | tuple[str, int]:
    tensor = op.inputs[at] if at < len(op.inputs) else op.outputs[at - len(op.inputs)]
    return (op.name, at) if tensor.constant else tensor.name


def _likeliest(op: Op, size: int, found: list[Mark], shape: Shape) -> Mark:
    """A dimension of 1 fits in several places. `size` is that of the axis that it was in."""
    if size == 1 and op.operator == "expand_dims" and shape == op.outputs[0].shape:
        new = axes.listed(op, len(shape), "axes", "axis") or ()
        found = [each for each in found if each.axis not in new] or found
    alone = [each for each in found if shape[each.axis] == 1 < prod(shape[each.axis :])]
    alike = [each for each in found if shape[each.axis] == size]
    leading = [each for each in found[1:] if each.axis < len(shape) - 1]
    return (alone or alike or leading or found)[0]
