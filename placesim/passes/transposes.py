"""Rewrites that remove transposes: by cancelling a pair, or by folding one into a matmul."""

from dataclasses import replace

from placesim.ir import Op, Tensor
from placesim.ir.op import Attribute
from placesim.ir.rewriting import rewire
from placesim.ir.use_def import UseDef
from placesim.passes.canonical.layouts import first_activation, rearranges, walk_back
from placesim.passes.canonical.rearrangement import find_perm
from placesim.passes.fusion import is_unary
from placesim.passes.patterns import is_closed
from placesim.passes.splicing import Splice, rewrite_at

_POINTWISE = ("activation", "elementwise", "transcendental")
_NOT_PASSED = ("band_part", "prelu", "rotary_embedding", "select", "silu")
# The limit keeps matching linear in a graph's size.
_MOST_PASSED = 32


def is_pointwise(op: Op) -> bool:
    """Return whether each element of an op's result depends only on those in its own place."""
    is_pointwise_kind = op.kind in _POINTWISE or op.operator == "cast"
    return is_pointwise_kind and op.operator not in ("band_part", "prelu", "rotary_embedding")


def works_on_last_axis(op: Op) -> bool:
    """Return whether an op normalises, reduces, cuts or joins each row by itself."""
    if not (op.inputs and op.outputs and (rank := len(op.inputs[0].shape))):
        return False
    if op.operator in ("concat", "slice_by_index", "slice_by_size", "split", "split_view"):
        return len({each.shape[:-1] for each in (op.inputs[0], *op.outputs)}) == 1
    axes = op.attrs.get("axes") or (op.attrs.get("axis", -1 if op.kind == "softmax" else ""),)
    is_per_row = op.operator in ("layer_norm", "rms_norm", "softmax") or (
        op.operator.startswith("reduce_") and len(op.outputs[0].shape) == rank
    )
    return is_per_row and axes in ((-1,), (rank - 1,))


def _cancel_pair(index: UseDef, at: int) -> Splice | None:
    """Remove a transpose and those that it undoes, if the ops between them work in any order."""
    root = index.ops[at]
    if (perm := find_perm(root)) is None:
        return None
    inverse = tuple(perm.index(axis) for axis in range(len(perm)))
    starts, passed, pending = set[int](), set[int](), [root.inputs[0]]
    while pending:
        tensor = pending.pop()
        source = index.producers.get(tensor.name)
        if source is None or len(tensor.shape) != len(perm) or len(passed) > _MOST_PASSED:
            return None
        if find_perm(op := index.ops[source]) == inverse:
            starts.add(source)
        elif not _lets_transposes_pass(op, len(perm)):
            return None
        elif source not in passed:
            passed.add(source)
            pending += [each for each in op.inputs if not each.constant]
    if not starts or not is_closed([at, *passed], index):
        return None
    splice = Splice(index, [at, *passed, *starts], main=max(passed, default=at))
    moved = {index.ops[each].outputs[0].name: index.ops[each].inputs[0] for each in starts}
    for op in (index.ops[each] for each in sorted(passed)):
        inputs = tuple(moved.get(each.name) or _permute(each, perm) for each in op.inputs)
        result, attrs = _permute(op.outputs[0], perm), _move_axes(op, inverse)
        new = replace(op, inputs=inputs, outputs=(result,), attrs=attrs)
        moved[op.outputs[0].name] = splice.append(new)
    if passed:
        return splice
    is_returned = root.outputs[0].name in index.returned
    return None if is_returned else splice.forward(moved[root.inputs[0].name])


def _lets_transposes_pass(op: Op, rank: int) -> bool:
    if len(op.outputs) != 1 or any(t.strides or len(t.shape) > rank for t in op.inputs):
        return False
    if op.kind == "reduce":
        return op.operator.startswith("reduce_") and bool(op.attrs.get("keep_dims"))
    return op.operator == "concat" or (op.kind in _POINTWISE and op.operator not in _NOT_PASSED)


def _permute(tensor: Tensor, perm: tuple[int, ...]) -> Tensor:
    """Return a tensor with its axes permuted, after it has been given as many as `perm` has."""
    if tensor.constant and tensor.elements == 1:
        return tensor
    shape = (1,) * (len(perm) - len(tensor.shape)) + tensor.shape
    name = f"{tensor.name}:{''.join(map(str, perm))}"
    return replace(tensor, name=name, shape=tuple(shape[axis] for axis in perm), value=None)


def _move_axes(op: Op, places: tuple[int, ...]) -> dict[str, Attribute]:
    """Return an op's attributes with each axis at its new place."""
    attrs = dict(op.attrs)
    if op.operator == "concat" and isinstance(axis := attrs.get("axis", 0), int):
        attrs["axis"] = places[axis % len(places)]
    if op.kind == "reduce" and isinstance(axes := attrs.get("axes"), tuple):
        attrs["axes"] = tuple(places[int(axis) % len(places)] for axis in axes)
    return attrs


def _activate_first(index: UseDef, at: int) -> Splice | None:
    """Move an activation above the reshapes and permutes between it and a matmul or a conv."""
    op = index.ops[at]
    run = list(walk_back(index, op.inputs[0], rearranges)) if len(op.inputs) == 1 else []
    source = index.producer(index.ops[run[-1]].inputs[0]) if run else None
    if source is None or source.kind not in ("conv", "matmul") or not is_unary(op):
        return None
    splice, x = Splice(index, [at, *run], main=at), index.ops[run[-1]].inputs[0]
    for each in (at, *reversed(run)):
        step, shape = index.ops[each], x.shape if each == at else index.ops[each].outputs[0].shape
        result = replace(op.outputs[0], name=f"{step.outputs[0].name}:activated", shape=shape)
        x = splice.append(rewire(step, (x, *step.inputs[1:]), (result,)), is_main=each == at)
    return splice


def _scale_first(index: UseDef, at: int) -> Splice | None:
    """Move constant scales and shifts above the permute between them and a conv."""
    if not _is_affine(root := index.ops[at]):
        return None
    run = [at, *walk_back(index, first_activation(root), _is_affine)]
    before = next(walk_back(index, first_activation(index.ops[run[-1]]), find_perm), None)
    if before is None or not (perm := find_perm(index.ops[before])):
        return None
    x, inverse = index.ops[before].inputs[0], tuple(map(perm.index, range(len(perm))))
    if (source := index.producer(x)) is None or source.kind != "conv":
        return None
    splice = Splice(index, [*run, before], main=before)
    for op in (index.ops[each] for each in reversed(run)):
        inputs = tuple(_permute(each, inverse) if each.constant else x for each in op.inputs)
        x = splice.append(rewire(op, inputs, (_permute(op.outputs[0], inverse),)), is_main=False)
    splice.transpose(x, perm)
    return splice


def _is_affine(op: Op) -> bool:
    is_unary_step = op.operator in ("add", "mul", "sub") and is_unary(op)
    return is_unary_step and not any(each.strides for each in op.inputs)


def _transpose_in_matmul(index: UseDef, at: int) -> Splice | None:
    """Have a matmul swap the last two axes of its operands itself."""
    op = index.ops[at]
    if op.attrs.get("equation"):
        return None
    inputs, attrs, positions = list(op.inputs), dict(op.attrs), [at]
    for place, flag in enumerate(("transpose_x", "transpose_y")[: len(inputs)]):
        rank, source = len(inputs[place].shape), index.producers.get(inputs[place].name)
        swap = (*range(rank - 2), rank - 1, rank - 2)
        if source is not None and find_perm(index.ops[source]) == swap:
            inputs[place], attrs[flag] = index.ops[source].inputs[0], not attrs.get(flag)
            positions.append(source)
    if len(positions) == 1:
        return None
    splice = Splice(index, positions, main=at)
    splice.append(replace(op, inputs=tuple(inputs), attrs=attrs))
    return splice


CANCEL_PAIRS = rewrite_at("transpose_pairs", "transpose", _cancel_pair)
ACTIVATION_FIRST = rewrite_at("transpose_pairs", "activation", _activate_first)
SCALE_FIRST = rewrite_at("transpose_pairs", "add mul sub", _scale_first)
INTO_MATMUL = rewrite_at("transpose_into_matmul", "matmul", _transpose_in_matmul)
