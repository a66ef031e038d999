"""Fold a batch of single rows into one matrix, as a decode step in TT-NN does.

A tile has 32 rows, so [B, 1, K] takes B times the tiles of [1, B, K]. Each op that works row by row
gets its axes of size 1 moved to the front, which turns [B, heads, 1, size] into TT-NN's decode
layout, [1, B, heads, size]. The host passes the model's inputs and takes its results in those
shapes. A reshape is left only before an op that needs the framework's shape.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from placesim.ir import AttentionDims, Attribute, Graph, Op, Tensor
from placesim.on_demand import evolve
from placesim.passes.canonical.rearrangement import is_reshape
from placesim.passes.splicing import rewrite_whole
from placesim.passes.transposes import is_pointwise, works_on_last_axis
from placesim.targets.tenstorrent.passes.commuting import Reshaper, is_lookup, replace_all
from placesim.targets.tenstorrent.passes.projections import TO_DECODE, multiplies_rows
from placesim.targets.tenstorrent.storage import TILE, Shape

_Shapes = tuple[Sequence[Shape], Sequence[Shape], dict[str, Attribute]]
"""The shapes of a folded op's inputs and outputs, and the attributes that it gains."""


def _find_axes(shape: Shape) -> tuple[int, ...] | None:
    """Return the order of axes that folds a stack of single rows, or None for any other shape."""
    if len(shape) < 3 or shape[-2] != 1 or prod(shape[:-1]) < 2:
        return None
    last = len(shape) - 1
    rows = next(at for at in reversed(range(last)) if shape[at] > 1)
    return (*range(rows + 1, last), *range(rows + 1), last)


def _move(shape: Shape, axes: Sequence[int]) -> Shape:
    """Return a shape with its axes in an order. One that is a single row anyway stays as it is."""
    padded = (1,) * (len(axes) - len(shape)) + shape
    return tuple(padded[at] for at in axes) if prod(shape[:-1]) > 1 else shape


def _fold(shape: Shape) -> Shape:
    return _move(shape, axes) if (axes := _find_axes(shape)) else shape


def _has_single_rows(tensor: Tensor) -> bool:
    return len(tensor.shape) > 2 and tensor.shape[-2] == 1


def _is_one_token(tensor: Tensor) -> bool:
    return len(tensor.shape) == 4 and tensor.shape[2] == 1


def _to_decode_layout(tensor: Tensor) -> Shape:
    return _move(tensor.shape, TO_DECODE) if len(tensor.shape) <= 4 else tensor.shape


def _plan_decode_op(op: Op) -> _Shapes | None:
    """Return the shapes of one of the ops that TT-NN has in a form for one token a user."""
    inputs, outputs = ([each.shape for each in side] for side in (op.inputs, op.outputs))
    x, out = op.inputs[0], op.outputs[0]
    attrs: dict[str, Attribute] = {"decode": True}
    if op.operator == "split_heads" and _is_one_token(out):
        return [_fold(x.shape)], list(map(_to_decode_layout, op.outputs)), attrs
    if op.operator == "merge_heads" and _is_one_token(x):
        return [_to_decode_layout(x)], [_fold(out.shape)], attrs
    if op.operator == "rotary_embedding" and _is_one_token(x):
        return list(map(_to_decode_layout, op.inputs)), [_to_decode_layout(out)], attrs
    if op.kind == "update" and len(inputs) > 1 and _is_one_token(op.inputs[1]):
        return [x.shape, _to_decode_layout(op.inputs[1]), *inputs[2:]], outputs, attrs
    if isinstance(op.dims, AttentionDims) and op.dims.queries == 1 and len(inputs) > 2:
        if not _is_one_token(x) or "heads" in op.attrs or len(inputs[1]) != 4:
            return None
        attrs |= {"heads": x.shape[1], "kv_heads": inputs[1][1]}
        return [_to_decode_layout(x), *inputs[1:]], [_to_decode_layout(out), *outputs[1:]], attrs
    return None


def _plan_row_op(op: Op, has_folded_input: bool) -> _Shapes | None:
    """Return the folded shapes of an op that treats each row alike."""
    x, out = op.inputs[0], op.outputs[0]
    axes, inputs = _find_axes(out.shape), [each.shape for each in op.inputs]
    if not axes or not (has_folded_input or max(*x.shape[-1:], out.shape[-1], 0) >= TILE):
        return None
    if is_reshape(op):
        return inputs, [_fold(out.shape)], {"shape": _fold(out.shape)}
    if is_lookup(op):
        return [x.shape, _fold(out.shape)[:-1]], [_fold(out.shape)], {}
    if multiplies_rows(op):
        return [_fold(x.shape), *inputs[1:]], [_fold(out.shape)], {}
    if is_pointwise(op) or works_on_last_axis(op):
        outputs = [_move(each.shape, axes) for each in op.outputs]
        return [_move(each, axes) for each in inputs], outputs, {}
    return None


class _Folder(Reshaper):
    """A walk through a graph that folds each op that has a folded form."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.inputs = {each.name for each in graph.inputs}
        self.images = set[str]()
        """The results of convs and pools and what follows from them, which keep their axes."""
        self.is_changed = False

    def fold(self, op: Op) -> list[Op]:
        """Return an op in its folded form if it has one, after the reshapes that it needs."""
        plan = self._plan(op)
        reads = plan[0] if plan else [each.shape for each in op.inputs]
        for tensor, shape in zip(op.inputs, reads, strict=True):
            if tensor.name in self.inputs and tensor.name not in self.held:
                passed = _fold(shape) if is_reshape(op) else shape
                self.held[tensor.name] = replace(tensor, shape=passed)
        if not plan:
            return self.keep(op)
        self.is_changed = True
        return self.rewrite(replace(op, attrs={**op.attrs, **plan[2]}), reads, plan[1])

    def _plan(self, op: Op) -> _Shapes | None:
        names = [each.name for each in op.inputs]
        if op.kind in ("conv", "pool") or (op.kind != "matmul" and self.images.intersection(names)):
            self.images.update(each.name for each in op.outputs)
            return None
        if not (op.inputs and op.outputs) or not any(
            map(_has_single_rows, op.inputs[:2] + op.outputs)
        ):
            return None
        is_folded = any(self.held.get(t.name, t).shape != t.shape for t in op.inputs)
        plan = _plan_decode_op(op) or _plan_row_op(op, is_folded)
        # A broadcast is a view, which cannot be reshaped.
        reads = zip(op.inputs, plan[0], strict=True) if plan else ()
        return (
            None if any(t.strides and not t.constant and t.shape != s for t, s in reads) else plan
        )


def _fold_rows(graph: Graph) -> tuple[Graph, int]:
    if not any(_has_single_rows(each) for op in graph.ops for each in op.outputs):
        return graph, 0
    folder = _Folder(graph)
    rewritten = list(map(folder.fold, graph.ops))
    if not folder.is_changed:
        return graph, 0
    inputs, outputs = (
        tuple([folder.held.get(each.name, each) for each in side])
        for side in (graph.inputs, graph.outputs)
    )
    return evolve(replace_all(graph, rewritten), inputs=inputs, outputs=outputs), 1


FOLD_ROWS = rewrite_whole("folded_rows", _fold_rows)
