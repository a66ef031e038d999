"""The propagation of one dimension, such as the batch, from the inputs to all that has it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from copy import copy
from heapq import heappop, heappush
from math import prod
from typing import NamedTuple

from placesim.errors import PlacesimError
from placesim.formatting import format_shape
from placesim.ir import axes
from placesim.ir.axes import End, Link
from placesim.ir.graph import Graph
from placesim.ir.op import Op
from placesim.ir.operators import links_of
from placesim.ir.shapes import Shape


class InputAxis(NamedTuple):
    """One axis of a graph's input. As text it is the key that `--dim` takes."""

    input: str
    axis: int

    def __str__(self) -> str:
        return f"{self.input}.{self.axis}"


class Mark(NamedTuple):
    """The place of the dimension in a tensor: a factor of `axis`, with `inner` values inside it."""

    axis: int
    inner: int = 1


class Propagation:
    """The marks of each tensor, and of each constant in the ops that need it to grow.

    An op that cannot follow stops only its own path, so the marks still show how the rest of the
    graph uses the dimension. They are fit to resize by only if there is no `refusal`.
    """

    def __init__(self, graph: Graph, name: str, size: int, *, is_batch: bool) -> None:
        self.graph, self.name, self.size, self.is_batch = graph, name, size, is_batch
        self.refusal: str | None = None
        """The error message of the first op that cannot follow, if any."""
        self.marks: dict[str | tuple[str, int], list[Mark]] = {}
        """The marks by tensor name, or for a constant by its op's name and its position."""
        self.links: dict[str, list[Link]] = {}
        self._users: dict[str, list[int]] = defaultdict(list)
        self._waiting: list[int] = []
        for at, op in enumerate(graph.ops):
            for tensor in (*op.inputs, *op.outputs):
                self._users[tensor.name].append(at)

    def propagate(self, seeds: Iterable[InputAxis]) -> "Propagation":
        """Return a copy that also marks these axes, and all that must grow with them."""
        propagation = copy(self)
        propagation.marks = dict(self.marks)
        propagation._follow(seeds)
        return propagation

    def reached_ops(self) -> list[Op]:
        """Return the ops that read or write a marked tensor, in the graph's order."""
        names = (key for key in self.marks if isinstance(key, str))
        return [self.graph.ops[at] for at in sorted({at for n in names for at in self._users[n]})]

    def _follow(self, seeds: Iterable[InputAxis]) -> None:
        for name, axis in seeds:
            if all(mark.axis != axis for mark in self.marks.get(name, ())):
                self._add(name, [Mark(axis)])
        while self._waiting:  # It ends, as a tensor's marks only grow in number, and have a limit.
            at = heappop(self._waiting)
            if not self._waiting or self._waiting[0] != at:
                op = self.graph.ops[at]
                try:
                    (self._follow_reshape if axes.is_reshape(op) else self._follow_links)(op)
                except PlacesimError as error:
                    self.refusal = self.refusal or str(error)

    def marks_at(self, op: Op, at: int) -> list[Mark]:
        """Return the marks of the op's tensor `at`, counting its inputs and then its outputs."""
        return self.marks.get(_make_key(op, at), [])

    def find_link_marks(self, op: Op, link: Link) -> list[Mark]:
        """Return the marks of the first of a link's axes that has any."""
        source = self._find_marked_end(op, link)
        return self._get_marks(op, source) if source else []

    def _find_marked_end(self, op: Op, link: Link) -> End | None:
        return next((end for end in (*link.ends, *link.repeated) if self._get_marks(op, end)), None)

    def _pass_on(self, op: Op, source: End, ends: Iterable[End]) -> None:
        tensors, inners = (
            (*op.inputs, *op.outputs),
            [each.inner for each in self._get_marks(op, source)],
        )
        for at, axis in (end for end in ends if not self._get_marks(op, end)):
            size = tensors[at].shape[axis]
            # Where copies of a dimension of 1 are joined or parted, it counts as outermost.
            is_copied = self.size == 1 and size != tensors[source[0]].shape[source[1]]
            marks = [Mark(axis, inner) for inner in ([size or 1] if is_copied else inners)]
            if any(size % (self.size * mark.inner) for mark in marks):
                raise self._make_refusal(op, at, axis, "is no whole multiple of it")
            self._add(_make_key(op, at), marks)

    def _get_marks(self, op: Op, end: End) -> list[Mark]:
        return [mark for mark in self.marks_at(op, end[0]) if mark.axis == end[1]]

    def _add(self, key: str | tuple[str, int], marks: Iterable[Mark]) -> None:
        self.marks[key] = [*self.marks.get(key, ()), *marks]
        for at in self._users[key] if isinstance(key, str) else ():
            heappush(self._waiting, at)

    def _follow_links(self, op: Op) -> None:
        if op.name not in self.links:
            self.links[op.name] = links_of(op, self.is_batch)
        links = self.links[op.name]
        for link in links:
            if source := self._find_marked_end(op, link):
                self._pass_on(op, source, link.ends)
        covered = {end for link in links for end in (*link.ends, *link.repeated)}
        for at in range(len(op.inputs) + len(op.outputs)):
            marks = self.marks_at(op, at)
            if loose := [mark.axis for mark in marks if (at, mark.axis) not in covered]:
                cause = _FIXED.get(op.kind, "has a size that the op fixes")
                raise self._make_refusal(op, at, loose[0], cause)
            if len(marks) > (1 if self.is_batch else _MOST_MARKS):
                raise self._make_refusal(op, at, marks[-1].axis, _PAIRED)

    def _follow_reshape(self, op: Op) -> None:
        ends = sorted((0, len(op.inputs)), key=lambda at: len(self.marks_at(op, at)))
        (bare, target), (rich, source) = ((at, (*op.inputs, *op.outputs)[at]) for at in ends)
        marks = self.marks_at(op, rich)
        if len(marks) == len(self.marks_at(op, bare)):
            return
        moved = []
        for mark in marks:
            after = mark.inner * prod(source.shape[mark.axis + 1 :])
            found = list(self._find_places(target.shape, after))
            if not found:
                raise self._make_refusal(
                    op, rich, mark.axis, f"is lost in {format_shape(target.shape)}"
                )
            likeliest = _choose_place(op, source.shape, mark.axis, found, target.shape)
            moved.append(mark if source.shape == target.shape else likeliest)
        if len(marks) <= _MOST_MARKS:
            self.marks[_make_key(op, bare)] = []
            self._add(_make_key(op, bare), moved)
        if len(marks) > (1 if self.is_batch else _MOST_MARKS):
            raise self._make_refusal(op, rich, marks[-1].axis, _PAIRED)

    def _find_places(self, shape: Shape, after: int) -> Iterator[Mark]:
        """Yield each place in `shape` where the dimension fits with `after` values inside it."""
        for axis, size in enumerate(shape):
            inner, rest = divmod(after, prod(shape[axis + 1 :]) or 1)
            if inner and not rest and size % (inner * self.size) == 0:
                yield Mark(axis, inner)

    def _make_refusal(self, op: Op, at: int, axis: int, cause: str) -> PlacesimError:
        shape = format_shape((*op.inputs, *op.outputs)[at].shape)
        return PlacesimError(
            f"op '{op.name}' ({op.type}) cannot follow: the {self.name} reaches axis {axis} of its "
            f"{shape}, which {cause}. Export the model at that size, or with a dynamic axis"
        )


# Attention's scores have the sequence twice. A tensor that has the batch twice was misread.
_MOST_MARKS = 2
_PAIRED = "would pair each item with the others"
_FIXED = {
    "unknown": "placesim has no rule for",
    "conv": "is not its batch",
    "matmul": "its weights fix, or which it multiplies in a way that placesim has no rule for",
}


def _make_key(op: Op, at: int) -> str | tuple[str, int]:
    tensor = op.inputs[at] if at < len(op.inputs) else op.outputs[at - len(op.inputs)]
    return (op.name, at) if tensor.constant else tensor.name


def _choose_place(op: Op, source: Shape, axis: int, found: list[Mark], shape: Shape) -> Mark:
    """Choose among the places in `shape` that fit a dimension of 1 from this axis of `source`."""
    size = source[axis]
    if size == 1 and op.operator in ("expand_dims", "squeeze"):
        longer = max(source, shape, key=len)
        ones = axes.named_axes(op, len(longer)) or ()
        kept = [each for each in range(len(longer)) if each not in ones]
        if len(kept) == min(len(source), len(shape)):
            pairs = enumerate(kept) if longer is shape else ((k, at) for at, k in enumerate(kept))
            place = dict(pairs).get(axis)
            found = [each for each in found if each.axis == place] or found
    alone = [each for each in found if shape[each.axis] == 1 < prod(shape[each.axis :])]
    alike = [each for each in found if shape[each.axis] == size]
    leading = [each for each in found[1:] if each.axis < len(shape) - 1]
    if size == 1 and source[:axis] == (1,):
        # Two leading axes of 1 keep their order, as in [step, batch, width] to [step, heads, size].
        alone = alone[1:] or leading or alone
    return (alone or alike or leading or found)[0]
