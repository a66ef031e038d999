"""Attention's projections: one matmul for queries, keys and values, and one split into heads.

Both rewrites join ops that each have a result of their own. The joint op stands in the place of the
first of them and writes all those results, and the others are only removed.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from placesim.ir import Attribute, MatmulDims, Op, Tensor
from placesim.ir.builder import make_op
from placesim.ir.dtypes import is_float
from placesim.ir.rewriting import rewire
from placesim.ir.use_def import UseDef
from placesim.passes.canonical.layouts import SWAP_HEADS
from placesim.passes.canonical.operands import CUTS, cache_per_graph, list_aliases
from placesim.passes.canonical.rearrangement import find_perm, is_reshape
from placesim.passes.operand_order import move_bias_last
from placesim.passes.splicing import Splice, rewrite_at
from placesim.targets.tenstorrent.storage import TILE

# These are the limits of tt-mlir's SharedLHSMatmulFusion.
_LEAST_SHARED, _MOST_COLUMNS = 3, 262_144
TO_DECODE = (2, 0, 1, 3)
"""The permute from [batch, heads, 1, size] to TT-NN's layout of a decode step."""
_JOINED = "is_joined"
"""The attribute of a split of a result that a rewrite has joined."""


def multiplies_rows(op: Op) -> bool:
    """Return whether an op multiplies the last axis of an activation by one matrix."""
    if op.operator not in ("linear", "matmul") or not isinstance(op.dims, MatmulDims):
        return False
    if len(op.inputs) not in (2, 3) or len(op.outputs) != 1 or op.attrs.get("transpose_x"):
        return False
    x, weight, *bias = move_bias_last(op).inputs
    return (
        not x.constant
        and weight.shape in ((op.dims.k, op.dims.n), (op.dims.n, op.dims.k))
        and (*x.shape[-1:], *op.outputs[0].shape[-1:]) == (op.dims.k, op.dims.n)
        and all(each.elements == op.dims.n for each in bias)
    )


def _is_projection(op: Op) -> bool:
    """Return whether an op multiplies rows by constant floats, which can be joined with others."""
    if not multiplies_rows(op) or "activation" in op.attrs:
        return False
    weight, *_ = constants = move_bias_last(op).inputs[1:]
    return is_float(weight.dtype) and all(each.constant for each in constants)


@cache_per_graph
def _group_projections(index: UseDef) -> Mapping[int, list[int]]:
    """Return for each projection all that read the same tensor, also through their own reshapes."""
    groups = defaultdict(list)
    for at, op in enumerate(index.ops):
        if _is_projection(op):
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
        if _is_projection(op) and _follow_to_heads(index, op.outputs[0]):
            source = list_aliases(index, x := op.inputs[0], is_reshape)[-1]
            groups[source.name, x.shape, op.outputs[0].dtype].append(at)
    return {at: group for group in groups.values() if len(group) == 3 for at in group}


@cache_per_graph
def _group_permuted_qkv(index: UseDef) -> Mapping[int, list[int]]:
    """Return the projections that SplitQueryKeyValueAndSplitHeadsUpdatePattern joins.

    They read [batch, length, width], and all or none have a bias. Each result is reshaped and
    permuted with nothing between.
    """
    return {
        at: group
        for at, group in _group_qkv(index).items()
        if len({len(index.ops[each].inputs) for each in group}) == 1
        and len(list_aliases(index, index.ops[at].inputs[0], is_reshape)[-1].shape) == 3
        and all(_is_permuted(index, index.ops[each].outputs[0]) for each in group)
    }


def _is_permuted(index: UseDef, part: Tensor) -> bool:
    return index.ops[_follow_to_heads(index, part)[-1]].outputs[0].shape[2] > 1


def _join_projections(
    find_groups: Callable[[UseDef], Mapping[int, list[int]]], index: UseDef, at: int
) -> Splice | None:
    if not (positions := find_groups(index).get(at)):
        return None
    if at != positions[0]:
        *views, _ = list_aliases(index, index.ops[at].inputs[0], is_reshape)
        return Splice(index, [at, *(index.producers[each.name] for each in views)])
    ops = [move_bias_last(index.ops[each]) for each in positions]
    x, widths = ops[0].inputs[0], [op.outputs[0].shape[-1] for op in ops]
    apart = None
    if find_groups is _group_permuted_qkv and len(set(widths)) > 1:
        # In grouped attention, that pattern joins only the keys and the values.
        apart = positions[place := widths.index(max(widths))]
        del ops[place], widths[place]
    results = tuple(op.outputs[0] for op in ops)
    joined = [each for each in positions if each != apart]
    splice = _JointSplice(index, at, joined, results, apart)
    if apart is not None:
        query = move_bias_last(index.ops[apart])
        splice.append(rewire(query, (x, *query.inputs[1:]), query.outputs), is_main=False)
    operands = {
        "x": x,
        "weight": _concatenate([op.inputs[1] for op in ops], sum(widths), x.shape[-1]),
    }
    if biases := [bias for op in ops for bias in op.inputs[2:]]:
        operands["bias"] = _concatenate(biases, sum(widths))
    joint = splice.add("linear", operands, dtype=results[0].dtype)
    attrs: dict[str, Attribute] = {"axis": -1, "split_sizes": tuple(widths), _JOINED: True}
    splice.append(
        make_op(f"{joint.name}/split", "split", "split", [("x", joint)], results, attrs), False
    )
    return splice


def _concatenate(constants: Sequence[Tensor], *shape: int) -> Tensor:
    """Return constants as one. Its name follows from theirs, so that layers can share it."""
    name = "+".join(each.name for each in constants)
    return Tensor(name, shape, constants[0].dtype, constant=True)


def _follow_to_heads(index: UseDef, part: Tensor) -> list[int]:
    """Return the ops that make [batch, heads, length, size] of a projection, if that is its use.

    If a permute to the decode layout follows, that is the last of them.
    """
    positions, tensor = list[int](), part
    while (at := index.sole_reader(tensor)) is not None and is_reshape(index.ops[at]):
        positions.append(at)
        tensor = index.ops[at].outputs[0]
    perm = None if at is None else find_perm(index.ops[at])
    if len(shape := tensor.shape) != 4 or not positions:
        return []
    if at is not None and perm == SWAP_HEADS:
        return [*positions, at] if part.shape[-1:] == (shape[2] * shape[3],) else []
    if shape[2] != 1 or part.shape[-1:] != (shape[1] * shape[3],):
        return []
    return [*positions, at] if at is not None and perm == TO_DECODE else positions


def _list_cuts(index: UseDef, whole: Tensor) -> list[int]:
    """Return the ops that cut up a matmul's result, if they are its only use."""
    cuts = index.readers.get(whole.name, [])[:4]
    source = index.producer(list_aliases(index, whole, is_reshape)[-1])
    if not (source and _is_projection(source)) or whole.name in index.returned:
        return []
    is_whole = sum(t.elements for at in cuts for t in index.ops[at].outputs) == whole.elements
    return cuts if is_whole and all(index.ops[at].operator in CUTS for at in cuts) else []


class _HeadSplit(NamedTuple):
    """The ops between one or two projections and their queries, keys and values in heads."""

    sources: list[Tensor]
    cuts: list[int]
    runs: list[list[int]]


def _match_head_split(index: UseDef, at: int) -> _HeadSplit | None:
    """Match the ops that start with the cut at a position."""
    op = index.ops[at]
    if not op.inputs or (cuts := _list_cuts(index, op.inputs[0]))[:1] != [at]:
        return None
    sources, parts = [op.inputs[0]], [t for each in cuts for t in index.ops[each].outputs]
    if len(parts) == 2 and _JOINED in op.attrs:
        queries = index.ops[at - 2].outputs[0]  # The join left them just before its own matmul.
        sources, parts = [queries, *sources], [queries, *parts]
    runs = [_follow_to_heads(index, part) for part in parts]
    if len(runs) != 3 or not all(runs):
        return None
    ends = [index.ops[run[-1]] for run in runs]
    forms = {(_is_to_decode(end), *_drop_heads(end)) for end in ends}
    is_alike = len(forms) == 1 and not ends[0].outputs[0].shape[-1] % TILE
    return _HeadSplit(sources, cuts, runs) if is_alike else None


def _is_to_decode(op: Op) -> bool:
    return find_perm(op) == TO_DECODE


def _drop_heads(op: Op) -> tuple[int, ...]:
    shape = (op.inputs if _is_to_decode(op) else op.outputs)[0].shape
    return shape[0], *shape[2:]


@cache_per_graph
def _find_head_splits(index: UseDef) -> Mapping[int, _HeadSplit]:
    """Return for each op the split into heads that it is part of."""
    cuts = (at for at, op in enumerate(index.ops) if op.operator in CUTS)
    found = filter(None, (_match_head_split(index, at) for at in cuts))
    return {at: each for each in found for run in (each.cuts, *each.runs) for at in run}


def _split_qkv(only_joined: bool, index: UseDef, at: int) -> Splice | None:
    """Match any op between a joint projection and its queries, keys and values in heads."""
    if not (found := _find_head_splits(index).get(at)):
        return None
    sources, cuts, runs = found
    if only_joined and _JOINED not in index.ops[cuts[0]].attrs:
        return None
    if at != cuts[0]:
        return Splice(index, [at])
    results = tuple(index.ops[run[-1]].outputs[0] for run in runs)
    positions = sorted([*cuts, *(each for run in runs for each in run)])
    splice = _JointSplice(index, at, positions, results)
    splice.main, is_decode = runs[0][-1], _is_to_decode(index.ops[runs[0][-1]])
    heads = [each.shape[2 if is_decode else 1] for each in results]
    attrs = {"heads": max(heads), "kv_heads": min(heads)} | ({"decode": True} if is_decode else {})
    operands = list(zip(("x", "kv"), sources, strict=False))
    splice.append(
        make_op(index.ops[at].name, "split_heads", "split_heads", operands, results, attrs)
    )
    return splice


class _JointSplice(Splice):
    """A splice at the first of some ops, which writes the results of them all.

    The op at `moved` is not joined with them. It only becomes the first of the new ops.
    """

    def __init__(
        self,
        index: UseDef,
        at: int,
        joined: Sequence[int],
        results: tuple[Tensor, ...],
        moved: int | None = None,
    ) -> None:
        super().__init__(index, [joined[0] if moved == at else at])
        self.root, self.joined = rewire(self.root, self.root.inputs, results), joined
        self.positions, self._has_moved = [at], moved is not None

    def finish(self, removed: Sequence[int]) -> list[Op]:
        """Return the new ops, whose main one has all the joined ops among its sources."""
        ops = super().finish(self.joined)
        return [self.ops[0], *ops[1:]] if self._has_moved else ops


JOIN_SHARED, JOIN_QKV, JOIN_PERMUTED_QKV = (
    rewrite_at("shared_lhs_matmul", "linear matmul", partial(_join_projections, find_groups))
    for find_groups in (_group_projections, _group_qkv, _group_permuted_qkv)
)
SPLIT_QKV, SPLIT_JOINED_QKV = (
    rewrite_at("split_qkv", f"{' '.join(CUTS)} transpose view", partial(_split_qkv, only_joined))
    for only_joined in (False, True)
)
