"""Attention: queries times keys, a scale and masks, a softmax, and that times the values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import isclose, prod
from typing import NamedTuple

from placesim.ir import AttentionDims, Op, Tensor
from placesim.ir.dtypes import is_float
from placesim.ir.masks import CAUSAL_WINDOW
from placesim.ir.op import Attribute
from placesim.ir.rewriting import rewire
from placesim.ir.shapes import broadcast
from placesim.ir.use_def import UseDef
from placesim.passes.canonical.layouts import SWAP_HEADS, first_activation, walk_back
from placesim.passes.canonical.rearrangement import Rearrangement, find_perm, is_reshape
from placesim.passes.patterns import is_closed
from placesim.passes.splicing import Splice, rewrite_at

_SDPA = "scaled_dot_product_attention"
# Between its two matmuls no export has more ops, and the limit bounds the search through sums.
_MOST_STEPS = 24


class _Factor(NamedTuple):
    """An operand of a matmul, with its axes by the part that they play."""

    tensor: Tensor
    batch: tuple[int, ...]
    free: tuple[int, ...]
    summed: int
    out: tuple[int, ...]
    """The axes of the result that its free axes become."""


class _Axis(NamedTuple):
    """An axis of a row-major tensor, in a form that a reshape leaves alone."""

    size: int
    stride: int

    @classmethod
    def of(cls, tensor: Tensor, axis: int) -> _Axis:
        return cls(tensor.shape[axis], prod(tensor.shape[axis:][1:]))

    def find_in(self, tensor: Tensor) -> int | None:
        places = reversed(range(len(tensor.shape)))
        return next((at for at in places if _Axis.of(tensor, at) == self), None)


@dataclass(frozen=True)
class _Scores:
    """What has been met on the way back from the probabilities to the first matmul."""

    tensor: Tensor
    keys: _Axis
    positions: tuple[int, ...]
    softmax: Tensor | None = None
    scale: float = 1.0
    masks: tuple[Tensor, ...] = ()
    window: Attribute | None = None
    """That of a causal mask, which is not among the `masks`."""


def _match(keeps_mask: bool, index: UseDef, at: int) -> Splice | None:
    """Match attention at its last matmul, or at the cast that undoes its wider arithmetic."""
    root, tail = index.ops[at], [at]
    if root.kind == "cast":
        tail += walk_back(index, root.inputs[0], is_reshape)
        tail += walk_back(index, index.ops[tail[-1]].inputs[0], lambda op: op.kind == "matmul")
        if not (tail := tail[: next((n + 1 for n, p in enumerate(tail) if index.ops[p].dims), 0)]):
            return None
    factors = _split_matmul(index.ops[tail[-1]])
    for probabilities, values in (factors, factors[::-1]) if factors else ():
        keys = _Axis.of(probabilities.tensor, probabilities.summed)
        for scores in _trace_scores(index, _Scores(probabilities.tensor, keys, tuple(tail))):
            splice = _build(index, scores, probabilities, values, tail[-1], keeps_mask)
            if splice and (root.dims or splice.ops[-1].outputs[0].dtype == root.outputs[0].dtype):
                return splice
    return None


def _split_matmul(op: Op) -> tuple[_Factor, _Factor] | None:
    """Return the operands of a product of two float activations that sums over one axis."""
    if op.operator not in ("matmul", "einsum") or len(op.inputs) != 2 or len(op.outputs) != 1:
        return None
    if any(len(t.shape) < 2 or not is_float(t.dtype) or not t.elements for t in op.inputs):
        return None
    if op.inputs[1].constant or not (terms := _label_axes(op)):
        return None
    left, right, out = terms
    if len(summed := set(left) & set(right) - set(out)) != 1:
        return None

    def describe(tensor: Tensor, own: str, other: str) -> _Factor:
        batch = tuple(own.index(axis) for axis in out if axis in own and axis in other)
        free = [axis for axis in out if axis in own and axis not in other]
        places = (tuple(map(term.index, free)) for term in (own, out))
        return _Factor(tensor, batch, next(places), own.index(min(summed)), next(places))

    return describe(op.inputs[0], left, right), describe(op.inputs[1], right, left)


def _label_axes(op: Op) -> tuple[str, str, str] | None:
    """Return a letter for each axis of a matmul's operands and result, as in an einsum."""
    ranks = [len(each.shape) for each in (*op.inputs, *op.outputs)]
    x = "...km" if op.attrs.get("transpose_x") else "...mk"
    y = "...nk" if op.attrs.get("transpose_y") else "...kn"
    equation = str(op.attrs.get("equation") or f"{x},{y}->...mn")
    if len(terms := equation.replace(" ", "").replace("->", ",").split(",")) != len(ranks):
        return None
    left, right, out = (
        term.replace("...", "".join(map(chr, range(rank - len(term) + 3, 0, -1))))
        for term, rank in zip(terms, ranks, strict=True)
    )
    is_plain = [len(set(term)) for term in (left, right, out)] == ranks
    return (left, right, out) if is_plain and set(left) ^ set(right) <= set(out) else None


def _trace_scores(index: UseDef, scores: _Scores) -> Iterator[_Scores]:
    """Yield each way back through one softmax to a matmul. The matmul is the last position."""
    at = index.producers.get(scores.tensor.name)
    if at is None or len(scores.positions) > _MOST_STEPS:
        return
    op, scores = index.ops[at], replace(scores, positions=(*scores.positions, at))
    if op.kind == "matmul":
        yield from [scores] if scores.softmax else []
        return
    for earlier in _step_back(index, op, scores):
        if earlier.tensor.elements == scores.tensor.elements:
            yield from _trace_scores(index, earlier)


def _step_back(index: UseDef, op: Op, scores: _Scores) -> Iterator[_Scores]:
    """Yield the operands of an op that may hold the scores, if attention can have such an op."""
    if not op.inputs:
        return
    x, axis = first_activation(op), scores.keys.find_in(scores.tensor)
    if is_reshape(op) or op.operator == "cast":
        yield replace(scores, tensor=x)
    elif axis is None:
        return
    elif perm := find_perm(op):
        yield replace(scores, tensor=x, keys=_Axis.of(x, perm[axis]))
    elif scores.softmax:
        yield from _step_through_logits(op, scores)
    elif op.operator == "softmax":
        given = op.attrs.get("axes") or (op.attrs.get("axis", -1),)
        if given in ((axis,), (axis - len(x.shape),)):
            yield replace(scores, tensor=x, softmax=x)
    elif op.operator == "select" and len(operands := _list_arrays(op)) == 2:
        # Exporters put zeros where a row was all masked, and so came out as NaN.
        guard = index.producers.get(operands[0].name)
        if guard is not None and index.ops[guard].inputs == operands[1:]:
            yield replace(scores, tensor=operands[1], positions=(*scores.positions, guard))


def _step_through_logits(op: Op, scores: _Scores) -> Iterator[_Scores]:
    operands = _list_arrays(op)
    if (factor := _find_scale(op)) is not None:
        yield replace(scores, tensor=operands[0], scale=scores.scale * factor)
    elif op.operator in ("maximum", "clip") and len(operands) == 1:
        yield replace(scores, tensor=operands[0])  # It keeps masked scores finite.
    elif CAUSAL_WINDOW in op.attrs and scores.keys.stride == 1 and scores.window is None:
        yield replace(scores, tensor=first_activation(op), window=op.attrs[CAUSAL_WINDOW])
    elif op.operator in ("add", "sub", "select") and len(operands) == 2:
        for own, mask in (operands, operands[::-1]):
            yield replace(scores, tensor=own, masks=(*scores.masks, mask))


def _list_arrays(op: Op) -> tuple[Tensor, ...]:
    """Return an op's operands, less the constants that hold one number."""
    return tuple(each for each in op.inputs if not each.constant or prod(each.held_shape) > 1)


def _find_scale(op: Op) -> float | None:
    """Return the number by which an op multiplies a tensor. 0 stands for one that is not known."""
    if op.operator not in ("mul", "real_div") or len(operands := _list_arrays(op)) != 1:
        return None
    is_second = len(op.roles) > (at := op.inputs.index(operands[0])) and op.roles[at] == "y"
    if operands[0].shape != op.outputs[0].shape or (is_second and op.operator == "real_div"):
        return None
    number = op.scalar("x" if is_second else "y") or 0.0
    return 1 / number if number and op.operator == "real_div" else number


def _build(
    index: UseDef,
    scores: _Scores,
    probabilities: _Factor,
    values: _Factor,
    last: int,
    keeps_mask: bool,
) -> Splice | None:
    first = scores.positions[-1]
    factors = _split_matmul(index.ops[first])
    if not (factors and scores.softmax and is_closed(scores.positions, index)):
        return None
    axis = scores.keys.find_in(scores.tensor)
    queries, keys = factors if axis in factors[1].out else factors[::-1]
    if keys.out[-1:] != (axis,) or not (queries.free and values.free):
        return None
    rows = _group_rows(scores.softmax, scores.keys, scores.positions, index)
    key_size = keys.tensor.shape[keys.summed]
    shapes = [(*rows, key_size)] + [
        _shape_heads(each.tensor, rows[0], scores.keys.size, size)
        for each, size in ((keys, key_size), (values, values.tensor.shape[values.free[-1]]))
    ]
    orders = (
        (*queries.batch, *queries.free, queries.summed),
        (*keys.batch, *keys.free, keys.summed),
        (*values.batch, *values.free[:-1], values.summed, values.free[-1]),
    )
    if prod(shapes[0]) != queries.tensor.elements or rows[1] % shapes[1][1]:
        return None
    operands = [
        _trace_operand(index, each.tensor, order, shape, may_repeat=each is not queries)
        for each, order, shape in zip((queries, keys, values), orders, shapes, strict=True)
    ]
    masks = [_trace_mask(index, each) for each in scores.masks]
    taken = [at for each in (*operands, *masks) for at in each.positions]
    splice = Splice(index, (*scores.positions, *taken), main=first)
    roles = zip(("query", "key", "value"), operands, strict=True)
    inputs = {role: each.emit(splice) for role, each in roles}
    attrs: dict[str, Attribute] = {}
    if scores.window is not None and not keeps_mask:
        attrs = _describe_causality(scores.window)
    elif scores.window is not None and not masks:
        inputs["attn_mask"] = splice.constant(
            (1, 1, rows[2], scores.keys.size), inputs["query"].dtype
        )
        attrs[CAUSAL_WINDOW] = scores.window
    scale = scores.scale * operands[0].scale * operands[1].scale
    if scale and not isclose(scale, key_size**-0.5, rel_tol=1e-2):
        attrs["scale"] = scale
    if masks:
        inputs["attn_mask"] = _sum_masks(splice, [each.source for each in masks])
    _restore_axes(splice, splice.add(_SDPA, inputs, attrs), probabilities, values, index.ops[last])
    return splice


def _describe_causality(window: Attribute) -> dict[str, Attribute]:
    return {"is_causal": True, "window": window} if window else {"is_causal": True}


def _group_rows(
    softmax: Tensor, keys: _Axis, positions: Sequence[int], index: UseDef
) -> tuple[int, int, int]:
    """Return the batch, the heads and the queries, from the scores' shape with the most axes."""
    shapes = (index.ops[at].outputs[0] for at in positions[1:])
    fullest = max(
        (
            softmax,
            *[t for t in shapes if t.elements == softmax.elements and t.shape[-1] == keys.size],
        ),
        key=lambda tensor: len(tensor.shape),
    )
    sizes, axis = list(fullest.shape), keys.find_in(fullest)
    del sizes[-1 if axis is None else axis]
    *outer, length = sizes
    return (outer[0], prod(outer[1:]), length) if len(outer) > 1 else (1, prod(outer), length)


def _shape_heads(tensor: Tensor, batch: int, length: int, size: int) -> tuple[int, ...]:
    """Return [batch, heads, length, size] for keys or values, which a batch may share."""
    matrices = tensor.elements // (length * size)
    batch = 1 if matrices % batch else batch
    return batch, matrices // batch, length, size


def _restore_axes(
    splice: Splice, result: Tensor, probabilities: _Factor, values: _Factor, matmul: Op
) -> None:
    """Give attention's result the order of axes that the last matmul's has."""
    shape, last = matmul.outputs[0].shape, (*probabilities.out[-1:], values.out[-1])
    order = (*[at for at in range(len(shape)) if at not in last], *last)
    if list(order) != sorted(order):
        result = splice.reshape(result, [shape[at] for at in order])
        splice.transpose(result, [order.index(at) for at in range(len(order))])


class _Operand(NamedTuple):
    """Where an operand really comes from, and the ops on the way that attention takes over."""

    source: Tensor
    positions: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()
    order: Rearrangement = Rearrangement(())
    scale: float = 1.0
    saved: int = 0
    """How many kernels fewer there are."""

    def emit(self, splice: Splice) -> Tensor:
        return self.order.emit(splice, self.source, self.shape)


def _trace_operand(
    index: UseDef, tensor: Tensor, perm: Sequence[int], shape: tuple[int, ...], may_repeat: bool
) -> _Operand:
    """Go back from an operand as far as saves most: past scales, casts and repeats of heads.

    `perm` and then `shape` make [batch, heads, length, size] of the operand.
    """
    run = list(walk_back(index, tensor, _prepares_operand))
    options = []
    for depth in range(len(run) + 1):
        ops = [index.ops[at] for at in reversed(run[:depth])]
        source = first_activation(ops[0]) if ops else tensor
        order = Rearrangement.of(source, ops)
        if not (order := order and order.permute(tensor.shape, perm)):
            break
        scale = prod(each for op in ops if (each := _find_scale(op)) is not None)
        saved = sum(op.kind != "view" for op in ops) - (not order.is_view)
        options.append(own := _Operand(source, tuple(run[:depth]), shape, order, scale, saved))
        if may_repeat and (unrepeated := _trace_repeat(index, own)):
            options.append(unrepeated)
    return max(options, key=lambda each: (each.saved, each.source.shape == each.shape))


def _prepares_operand(op: Op) -> bool:
    if op.operator == "cast":
        return is_float(op.inputs[0].dtype)
    return is_reshape(op) or find_perm(op) is not None or _find_scale(op) is not None


def _trace_repeat(index: UseDef, operand: _Operand) -> _Operand | None:
    """Go back past the ops that give each head of keys or values to several heads of queries."""
    tensor, positions = operand.source, list(operand.positions)
    for at in walk_back(index, tensor, _repeats_or_views):
        positions.append(at)
        if (source := index.ops[at].inputs[0]).elements < tensor.elements:
            break
    else:
        return None
    (batch, heads, *matrix), out = operand.shape, index.ops[at].outputs[0]
    times, rest = divmod(tensor.elements, source.elements)
    if rest or heads % times:
        return None
    shape, plain = (batch, heads // times, *matrix), Rearrangement.of(tensor)
    if operand.order.is_view and [*out.shape[-2:]] == [*source.shape[-2:]] == matrix:
        inner = _trace_operand(index, source, range(len(source.shape)), shape, may_repeat=False)
    elif plain and operand.order == plain.permute((batch, matrix[0], heads, matrix[1]), SWAP_HEADS):
        # Meta's Llama repeats the heads of [batch, length, heads, size], and then transposes.
        if source.shape[:2] != out.shape[:2] or source.shape[-1] != out.shape[-1]:
            return None
        perm = (0, *range(2, len(source.shape) - 1), 1, len(source.shape) - 1)
        inner = _trace_operand(index, source, perm, shape, may_repeat=False)
    else:
        return None
    return inner._replace(
        positions=(*positions, *inner.positions),
        scale=operand.scale * inner.scale,
        saved=operand.saved + (not operand.order.is_view) + inner.saved + 1,
    )


def _repeats_or_views(op: Op) -> bool:
    is_one_source = len({each.name for each in op.inputs if not each.constant}) == 1
    is_repeat = op.operator in ("broadcast", "concat", "gather", "tile")
    is_view = op.operator in ("copy", "identity", "reshape")
    return (is_repeat or is_view) and is_one_source and not op.inputs[0].constant


def _leads_to_repeat(op: Op) -> bool:
    return _prepares_operand(op) or _repeats_or_views(op)


def _trace_mask(index: UseDef, mask: Tensor) -> _Operand:
    """Go back past the broadcasts and casts of a mask, and the select that makes it additive."""
    positions = []
    while (at := index.producers.get(mask.name)) is not None:
        op = index.ops[at]
        if op.operator not in ("broadcast", "cast", "select") or len(_list_arrays(op)) != 1:
            break
        [source] = _list_arrays(op)
        if len(source.shape) != len(mask.shape):
            break
        mask = source
        positions.append(at)
    return _Operand(mask, tuple(positions))


def _sum_masks(splice: Splice, masks: Sequence[Tensor]) -> Tensor:
    """Return the one mask that attention takes, as for a position bias and a padding mask."""
    total = masks[0]
    for mask in masks[1:]:
        shape = broadcast(total.held_shape, mask.held_shape, lenient=True)
        dtype = total.dtype if is_float(total.dtype) else mask.dtype
        if total.constant and mask.constant:
            total = splice.constant(shape, dtype)
        else:
            total = splice.add(
                "add", {"x": total, "y": mask}, part="mask", shape=shape, dtype=dtype
            )
    return total


def _share_heads(index: UseDef, at: int) -> Splice | None:
    """Let an attention op read keys and values that were repeated for it as they were before."""
    op = index.ops[at]
    if not isinstance(op.dims, AttentionDims) or op.roles[1:3] != ("key", "value"):
        return None
    if any(len(each.shape) != 4 or not each.elements for each in op.inputs[1:3]):
        return None
    links = (index.ops[each] for each in walk_back(index, op.inputs[1], _leads_to_repeat))
    if all(first_activation(each).elements == op.inputs[1].elements for each in links):
        return None
    found = [_trace_operand(index, t, range(4), t.shape, may_repeat=True) for t in op.inputs[1:3]]
    operands = [
        each
        for each, given in zip(found, op.inputs[1:3], strict=True)
        if each.shape != given.shape and (each.scale, each.source.dtype) == (1, given.dtype)
    ]
    if len(operands) < 2:
        return None
    splice = Splice(index, (at, *operands[0].positions, *operands[1].positions), main=at)
    inputs = op.inputs[0], *[each.emit(splice) for each in operands], *op.inputs[3:]
    splice.append(rewire(op, inputs, op.outputs))
    return splice


def _drop_causal_mask(index: UseDef, at: int) -> Splice | None:
    """Tell an attention op that it is causal, in the place of a constant mask that says so."""
    op = index.ops[at]
    if CAUSAL_WINDOW not in op.attrs or "attn_mask" not in op.roles:
        return None
    attrs, place = dict(op.attrs), op.roles.index("attn_mask")
    attrs |= _describe_causality(attrs.pop(CAUSAL_WINDOW))
    inputs, roles = ((*each[:place], *each[place + 1 :]) for each in (op.inputs, op.roles))
    splice = Splice(index, [at])
    splice.append(replace(op, inputs=inputs, roles=roles, attrs=attrs))
    return splice


REWRITES = (
    rewrite_at("causal_mask", _SDPA, _drop_causal_mask),
    rewrite_at("repeat_kv", _SDPA, _share_heads),
    rewrite_at("attention", "matmul cast", partial(_match, False)),
)
WITH_CAUSAL_MASK = rewrite_at("attention", "matmul cast", partial(_match, True))
"""The form for a runtime that hands a constant causal mask on as a tensor."""
