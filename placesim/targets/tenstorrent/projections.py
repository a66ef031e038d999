"""Attention's projections: one matmul for queries, keys and values, and one split into heads.

Both rewrites join ops that each have a result of their own. The joint op stands in the place of the
first of them and writes all those results, and the others are only removed.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from placesim.ir import Attribute, MatmulDims, Op, Tensor
from placesim.ir.builder import make_op
from placesim.ir.dtypes import is_float
from placesim.ir.rewriting import rewire
from placesim.ir.use_def import UseDef
from placesim.passes.canonical.layouts import SWAP_HEADS, walk_back
from placesim.passes.canonical.operands import cache_per_graph, list_aliases
from placesim.passes.canonical.rearrangement import find_perm, is_reshape
from placesim.passes.operand_order import move_bias_last
from placesim.passes.splicing import Splice, rewrite_at
from placesim.targets.tenstorrent.storage import TILE

# These are the limits of tt-mlir's SharedLHSMatmulFusion.
_LEAST_SHARED, _MOST_COLUMNS = 3, 262_144
_CUTS = ("slice_by_index", "slice_by_size", "split", "split_view")


def is_projection(op: Op) -> bool:
    """Return whether an op multiplies the last axis of an activation by one constant matrix."""
    if op.operator not in ("linear", "matmul") or not isinstance(op.dims, MatmulDims):
        return False
    if len(op.inputs) not in (2, 3) or len(op.outputs) != 1 or "activation" in op.attrs:
        return False
    x, weight, *bias = move_bias_last(op).inputs
    return (
        not x.constant
        and all(each.constant for each in (weight, *bias))
        and is_float(weight.dtype)
        and weight.shape in ((op.dims.k, op.dims.n), (op.dims.n, op.dims.k))
        and (*x.shape[-1:], *op.outputs[0].shape[-1:]) == (op.dims.k, op.dims.n)
        and all(each.elements == op.dims.n for each in bias)
    )


@cache_per_graph
def _group_projections(index: UseDef) -> Mapping[int, list[int]]:
    """Return for each projection all that read the same tensor, also through their own reshapes."""
    groups = defaultdict(list)
    for at, op in enumerate(index.ops):
        if is_projection(op):
            x, weight, *bias = move_bias_last(op).inputs
            source = list_aliases(index, x, is_reshape)[-1]
            groups[source.name, x.shape, weight.dtype, len(bias), op.outputs[0].dtype].append(at)
    return {
        at: group
        for group in groups.values()
        if len(group) >= _LEAST_SHARED
        and sum(index.ops[each].outputs[0].shape[-1] for each in group) <= _MOST_COLUMNS
        for at in group
    }


@cache_per_graph
def _group_qkv(index: UseDef) -> Mapping[int, list[int]]:
    """Return for each projection of a self-attention all three, whichever of them have a bias."""
    groups = defaultdict(list)
    for at, op in enumerate(index.ops):
        if is_projection(op) and _follow_to_heads(index, op.outputs[0]):
            groups[list_aliases(index, op.inputs[0], is_reshape)[-1].name].append(at)
    return {at: group for group in groups.values() if len(group) == 3 for at in group}


def _join_projections(
    find_groups: Callable[[UseDef], Mapping[int, list[int]]], index: UseDef, at: int
) -> Splice | None:
    if not (positions := find_groups(index).get(at)):
        return None
    if at != positions[0]:
        *views, _ = list_aliases(index, index.ops[at].inputs[0], is_reshape)
        return Splice(index, [at, *(index.producers[each.name] for each in views)])
    ops = [move_bias_last(index.ops[each]) for each in positions]
    results = tuple(op.outputs[0] for op in ops)
    columns = sum(each.shape[-1] for each in results)
    splice, x = _JointSplice(index, at, positions, results), ops[0].inputs[0]
    operands = {"x": x, "weight": _concatenate([op.inputs[1] for op in ops], columns, x.shape[-1])}
    if biases := [bias for op in ops for bias in op.inputs[2:]]:
        operands["bias"] = _concatenate(biases, columns)
    joint = splice.add("linear", operands, dtype=results[0].dtype)
    sizes = tuple(each.shape[-1] for each in results)
    attrs: dict[str, Attribute] = {"axis": -1, "split_sizes": sizes}
    splice.append(
        make_op(f"{joint.name}/split", "split", "split", [("x", joint)], results, attrs), False
    )
    return splice


def _concatenate(constants: Sequence[Tensor], *shape: int) -> Tensor:
    """Return constants as one. Its name follows from theirs, so that layers can share it."""
    name = "+".join(each.name for each in constants)
    return Tensor(name, shape, constants[0].dtype, constant=True)


def _follow_to_heads(index: UseDef, part: Tensor) -> list[int]:
    """Return the ops that make [batch, heads, length, size] of a projection, if that is its use."""
    positions, tensor = list[int](), part
    while (at := index.sole_reader(tensor)) is not None:
        op = index.ops[at]
        if find_perm(op) == SWAP_HEADS:
            positions.append(at)
            break
        if not is_reshape(op):
            break
        positions.append(at)
        tensor = op.outputs[0]
    if not positions or len(shape := index.ops[positions[-1]].outputs[0].shape) != 4:
        return []
    is_in_order = shape[2] == 1 or index.ops[positions[-1]].kind == "transpose"
    return positions if is_in_order and part.shape[-1:] == (shape[1] * shape[3],) else []


def _list_cuts(index: UseDef, op: Op) -> list[int]:
    """Return the ops that cut a matmul's result into three, if a given op is among them."""
    if op.operator not in _CUTS or not op.inputs or op.inputs[0].name in index.returned:
        return []
    whole, cuts = op.inputs[0], index.readers.get(op.inputs[0].name, [])[:4]
    parts = [each for at in cuts for each in index.ops[at].outputs]
    source = index.producer(list_aliases(index, whole, is_reshape)[-1])
    is_cut = len(parts) == 3 and all(index.ops[at].operator in _CUTS for at in cuts)
    is_whole = sum(each.elements for each in parts) == whole.elements
    return cuts if source and is_projection(source) and is_cut and is_whole else []


def _split_qkv(index: UseDef, at: int) -> Splice | None:
    """Match any op between a joint projection and its queries, keys and values in heads."""
    op = index.ops[at]
    if op.operator not in _CUTS and op.inputs:
        run = [at, *walk_back(index, op.inputs[0], is_reshape)]
        op = index.producer(index.ops[run[-1]].inputs[0]) or op
    cuts = _list_cuts(index, op)
    runs = [_follow_to_heads(index, part) for cut in cuts for part in index.ops[cut].outputs]
    positions = sorted([*cuts, *(each for run in runs for each in run)])
    if at not in positions or not all(runs):
        return None
    results = tuple(index.ops[run[-1]].outputs[0] for run in runs)
    sizes = {(each.shape[0], *each.shape[2:]) for each in results}
    if len(sizes) > 1 or results[0].shape[-1] % TILE:
        return None
    if at != cuts[0]:
        return Splice(index, [at])
    splice, heads = _JointSplice(index, at, positions, results), [t.shape[1] for t in results]
    splice.main = runs[0][-1]
    attrs = {"heads": max(heads), "kv_heads": min(heads)}
    operands = [("x", op.inputs[0])]
    splice.append(make_op(op.name, "split_heads", "split_heads", operands, results, attrs))
    return splice


class _JointSplice(Splice):
    """A splice at the first of some ops, which writes the results of them all."""

    def __init__(
        self, index: UseDef, at: int, joined: Sequence[int], results: tuple[Tensor, ...]
    ) -> None:
        super().__init__(index, [at])
        self.root, self.joined = rewire(self.root, self.root.inputs, results), joined

    def finish(self, removed: Sequence[int]) -> list[Op]:
        """Return the new ops, whose main one has all the joined ops among its sources."""
        return super().finish(self.joined)


JOIN_SHARED, JOIN_QKV = (
    rewrite_at("shared_lhs_matmul", "linear matmul", partial(_join_projections, find_groups))
    for find_groups in (_group_projections, _group_qkv)
)
SPLIT_QKV = rewrite_at("split_qkv", f"{' '.join(_CUTS)} transpose view", _split_qkv)
