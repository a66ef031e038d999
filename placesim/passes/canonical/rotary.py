"""Rotary embedding, on the two halves of each head or on pairs of neighbours."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from placesim.ir import Op, Tensor
from placesim.ir.use_def import UseDef
from placesim.passes.canonical.operands import CUTS
from placesim.passes.canonical.rearrangement import is_reshape
from placesim.passes.patterns import is_closed
from placesim.passes.splicing import Splice, rewrite_at

_JOINS = ("concat", "stack")


class _Walk:
    """A walk back through a graph, which collects the ops that it passes."""

    def __init__(self, index: UseDef, root: int) -> None:
        self.index, self.positions = index, [root]

    def list_aliases(self, tensor: Tensor) -> list[Tensor]:
        """Return a tensor, and then each that it is only a reshape or a cast of."""
        op = self.index.producer(tensor)
        is_alias = op is not None and (is_reshape(op) or op.operator == "cast")
        return [tensor, *(self.list_aliases(op.inputs[0]) if op and is_alias else ())]

    def enter(self, tensor: Tensor, *operators: str) -> Op | None:
        """Pass the op that computes a tensor, if it has one of some operators."""
        aliases = self.list_aliases(tensor)
        op = self.index.producer(aliases[-1])
        if op is None or op.operator not in operators:
            return None
        self.positions += [self.index.producers[each.name] for each in aliases]
        return op

    def find_source(self, tensors: Sequence[Tensor]) -> Tensor | None:
        """Return the nearest tensor of which all of some tensors are aliases, and pass to it."""
        chains = [self.list_aliases(each) for each in tensors]
        source = next((t for t in chains[0] if all(t in chain for chain in chains[1:])), None)
        for chain in chains if source else ():
            passed = chain[: chain.index(source)] if source else ()
            self.positions += [self.index.producers[each.name] for each in passed]
        return source

    def enter_half(self, tensor: Tensor) -> Tensor | None:
        """Pass the op that takes a tensor as half of another, and return that."""
        cut = self.enter(tensor, *CUTS, "gather")
        return cut.inputs[0] if cut and cut.inputs[0].elements == 2 * tensor.elements else None

    def enter_negation(self, tensor: Tensor) -> Tensor | None:
        """Pass the op that negates a tensor, and return its operand."""
        op = self.enter(tensor, "neg", "mul")
        if op is None or (op.operator == "mul" and op.scalar("y") not in (-1, None)):
            return None
        is_unary = all(each.constant and prod(each.held_shape) == 1 for each in op.inputs[1:])
        return op.inputs[0] if is_unary else None


class _Rotation(NamedTuple):
    walk: _Walk
    x: Tensor | None
    cos: Tensor
    sin: Tensor
    join: Op


def _match(index: UseDef, at: int) -> Splice | None:
    root = index.ops[at]
    if len(root.inputs) != 2 or root.inputs[0].shape != root.inputs[1].shape:
        return None
    find = _find_rotated_half if root.operator == "add" else _find_rotated_parts
    for walk, x, cos, sin, join in find(index, at):
        positions = sorted(set(walk.positions), reverse=True)
        if x and x.elements == root.outputs[0].elements and is_closed(positions, index):
            tables = [_find_table(index, each) for each in (cos, sin)]
            splice = Splice(index, (*positions, *tables[0][1], *tables[1][1]))
            is_paired = join.operator == "stack" or join.inputs[0].shape[-1:] == (1,)
            operands = {"x": x, "cos": tables[0][0], "sin": tables[1][0]}
            attrs = {"interleaved": True} if is_paired else {}
            splice.add("rotary_embedding", operands, attrs, shape=x.shape)
            return splice
    return None


def _find_rotated_half(index: UseDef, at: int) -> Iterator[_Rotation]:
    """Yield the readings of an add as x * cos + join(-x2, x1) * sin."""
    for straight, turned in _both_ways(index.ops[at].inputs):
        for side in (0, 1):
            walk = _Walk(index, at)
            products = [_enter_product(walk, each) for each in (straight, turned)]
            if not all(products):
                return
            join = walk.enter(products[1][side], *_JOINS)
            if not (join and len(join.inputs) == 2):
                continue
            negated = walk.enter_negation(join.inputs[0])
            halves = [walk.enter_half(each) for each in (negated, join.inputs[1]) if each]
            if len(wholes := list(filter(None, halves))) == 2:
                for x, cos in _both_ways(products[0]):
                    source = walk.find_source([x, *wholes])
                    yield _Rotation(walk, source, cos, products[1][1 - side], join)


def _find_rotated_parts(index: UseDef, at: int) -> Iterator[_Rotation]:
    """Yield the readings of a join as join(x1 * cos - x2 * sin, x2 * cos + x1 * sin)."""
    walk, join = _Walk(index, at), index.ops[at]
    sums = [walk.enter(*each) for each in zip(join.inputs, ("sub", "add"), strict=True)]
    terms = [tensor for op in sums if op for tensor in op.inputs]
    products = list(filter(None, (_enter_product(walk, each) for each in terms)))
    if len(products) != 4:
        return
    for side in (0, 1):
        halves = [walk.enter_half(each[side]) for each in products]
        if len(wholes := list(filter(None, halves))) == 4:
            cos, sin = (each[1 - side] for each in products[:2])
            yield _Rotation(walk, walk.find_source(wholes), cos, sin, join)


def _enter_product(walk: _Walk, tensor: Tensor) -> tuple[Tensor, ...]:
    op = walk.enter(tensor, "mul")
    return op.inputs if op and len(op.inputs) == 2 else ()


def _both_ways(pair: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    return pair, pair[::-1]


def _find_table(index: UseDef, table: Tensor) -> tuple[Tensor, list[int]]:
    """Return a table of cosines or sines before it is broadcast over heads, and the ops passed."""
    op = index.producer(table)
    if op and op.operator == "broadcast" and len(op.inputs[0].shape) == len(table.shape):
        return op.inputs[0], [index.producers[table.name]]
    return table, []


REWRITES = (rewrite_at("rotary_embedding", "add concat stack", _match),)
