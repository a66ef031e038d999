"""The rewrites that only a person makes who ports a model to TT-NN, as in tt-metal's models/."""

from dataclasses import replace

from placesim.ir import AttentionDims, Op, Tensor
from placesim.ir.builder import make_op
from placesim.ir.use_def import UseDef
from placesim.passes.canonical.layouts import SWAP_HEADS, first_activation, walk_back
from placesim.passes.canonical.rearrangement import find_perm, is_reshape
from placesim.passes.fusion import is_unary
from placesim.passes.splicing import Splice, rewrite_at
from placesim.passes.transposes import is_pointwise, works_on_last_axis
from placesim.targets.tenstorrent.storage import TILE


def _works_on_one_head(op: Op) -> bool:
    if op.operator == "rotary_embedding":
        return True
    is_per_row = is_pointwise(op) or (op.kind == "norm" and works_on_last_axis(op))
    return is_per_row and is_unary(op) and all(len(t.shape) < 2 for t in op.inputs[1:])


def _split_heads_first(index: UseDef, at: int) -> Splice | None:
    """Move the permute that splits heads above a norm or a rotation of each head."""
    root = index.ops[at]
    run = list(walk_back(index, root.inputs[0], _works_on_one_head)) if root.inputs else []
    if not run or (is_reshape(root), find_perm(root)) not in ((True, None), (False, SWAP_HEADS)):
        return None
    x, shape = first_activation(index.ops[run[-1]]), root.outputs[0].shape
    if len(x.shape) != 4 or shape != tuple(x.shape[axis] for axis in SWAP_HEADS):
        return None
    if (is_reshape(root) and x.shape[1] > 1) or not list(walk_back(index, x, is_reshape)):
        return None
    splice = Splice(index, [at, *run], main=run[0])
    x = splice.transpose(x, SWAP_HEADS)
    for op in (index.ops[each] for each in reversed(run)):
        old, result = first_activation(op), op.outputs[0]
        inputs = tuple(x if each is old else _swap_table(splice, each) for each in op.inputs)
        result = replace(result, name=f"{result.name}:heads", shape=shape)
        x = splice.append(replace(op, inputs=inputs, outputs=(result,)))
    return splice


def _swap_table(splice: Splice, table: Tensor) -> Tensor:
    """Return cosines or sines of [batch, length, 1, size] as [batch, 1, length, size]."""
    if len(table.shape) < 3 or table.shape[-2] != 1:
        return table
    return splice.reshape(table, (*table.shape[:-3], 1, table.shape[-3], table.shape[-1]))


def _append_in_place(index: UseDef, at: int) -> Splice | None:
    """Write a token into a cache that is an input and a result, in the place of a concat."""
    op = index.ops[at]
    if len(op.inputs) != 2 or op.outputs[0].name not in index.returned:
        return None
    (cache, new), result = op.inputs, op.outputs[0]
    if cache.constant or index.producer(cache) or len(cache.shape) != 4:
        return None
    if new.shape != (*cache.shape[:2], 1, cache.shape[3]) or result.shape[2] != cache.shape[2] + 1:
        return None
    splice, operands = Splice(index, [at]), [("x", cache), ("update", new)]
    splice.append(make_op(op.name, op.type, "cache_update", operands, op.outputs, {"axis": 2}))
    return splice


def _update_from_heads(index: UseDef, at: int) -> Splice | None:
    """Drop the permute to [1, heads, batch, size] that `update_cache` needs and a paged one not."""
    op = index.ops[at]
    before = next(walk_back(index, op.inputs[1], find_perm), None) if op.inputs[1:] else None
    if before is None or find_perm(permute := index.ops[before]) != (2, 1, 0, 3):
        return None
    if permute.inputs[0].shape[2] != 1:
        return None
    splice = Splice(index, [before, at], main=at)
    splice.append(replace(op, inputs=(op.inputs[0], permute.inputs[0], *op.inputs[2:])))
    return splice


def _ungroup_queries(index: UseDef, at: int) -> Splice | None:
    """Undo the reshape that passes one token's heads as the queries of their KV head."""
    op = index.ops[at]
    before = next(walk_back(index, op.inputs[0], is_reshape), None) if op.inputs else None
    if before is None or not isinstance(op.dims, AttentionDims) or "is_causal" in op.attrs:
        return None
    query, out = index.ops[before].inputs[0], op.outputs[0]
    if len(out.shape) != 4 or op.dims.queries == 1 or len(op.inputs) < 3:
        return None
    batch, groups, rows, _ = out.shape
    is_shared = all(set(each.held_shape[-3:-1]) <= {1} for each in op.inputs[3:])
    if query.shape[:-1] != (batch, groups * rows, 1) or not is_shared:
        return None
    splice = Splice(index, [before, at], main=at)
    result = replace(out, name=f"{out.name}:heads", shape=(*query.shape[:-1], out.shape[-1]))
    dims = replace(op.dims, batch=batch * groups * rows, queries=1)
    splice.append(replace(op, inputs=(query, *op.inputs[1:]), outputs=(result,), dims=dims))
    return splice


def _attend_up_to_position(index: UseDef, at: int) -> Splice | None:
    """Drop the mask of one token's attention to a cache, as `cur_pos` hides the empty places."""
    op = index.ops[at]
    if not isinstance(op.dims, AttentionDims) or op.dims.queries > 1 or "attn_mask" not in op.roles:
        return None
    place, writer = op.roles.index("attn_mask"), index.producer(op.inputs[1])
    # A mask that differs between heads is a bias of the scores, such as ALiBi's.
    if writer is None or writer.kind != "update" or op.inputs[place].held_shape[-3:-2] > (1,):
        return None
    inputs, roles = ((*each[:place], *each[place + 1 :]) for each in (op.inputs, op.roles))
    splice = Splice(index, [at])
    splice.append(replace(op, inputs=inputs, roles=roles, attrs={**op.attrs, "is_causal": True}))
    return splice


def _merge_decode_heads(index: UseDef, at: int) -> Splice | None:
    """Match the reshape that joins the heads of one token, which a framework does not permute."""
    op = index.ops[at]
    source = index.producer(op.inputs[0]) if is_reshape(op) else None
    if source is None or not isinstance(source.dims, AttentionDims):
        return None
    x, shape = op.inputs[0], op.outputs[0].shape
    if len(x.shape) != 4 or x.shape[2] != 1 or x.shape[3] % TILE:
        return None
    if shape[-1:] != (x.shape[1] * x.shape[3],):
        return None
    splice = Splice(index, [at])
    splice.add("merge_heads", {"x": x}, {"heads": x.shape[1]}, shape=shape)
    return splice


def _add_in_norm(index: UseDef, at: int) -> Splice | None:
    """Have a norm add the residual itself, if nothing else reads the sum."""
    op = index.ops[at]
    before = (
        next(walk_back(index, op.inputs[0], _is_residual_add), None)
        if op.inputs and op.roles
        else None
    )
    if before is None or not works_on_last_axis(op):
        return None
    x, residual = sorted(index.ops[before].inputs, key=lambda t: -index.producers.get(t.name, -1))
    splice = Splice(index, [before, at], main=at)
    splice.append(replace(op, inputs=(x, *op.inputs[1:], residual), roles=(*op.roles, "residual")))
    return splice


def _is_residual_add(op: Op) -> bool:
    forms = {(each.shape, each.constant, each.strides) for each in (*op.inputs, *op.outputs)}
    return op.operator == "add" and len(op.inputs) == 2 and len(forms) == 1


def _activate_operand(index: UseDef, at: int) -> Splice | None:
    """Have the multiply of a gated MLP apply the gate's activation as it reads that operand."""
    op = index.ops[at]
    if len(op.inputs) != 2 or op.inputs[0].shape != op.inputs[1].shape:
        return None
    for gate, other in (op.inputs, op.inputs[::-1]):
        if other.constant or gate.name == other.name:
            continue
        for before in walk_back(index, gate, _is_plain_activation):
            activation, splice = index.ops[before], Splice(index, [before, at], main=at)
            attrs = {**op.attrs, "input_activation": activation.operator}
            splice.append(replace(op, inputs=(activation.inputs[0], other), attrs=attrs))
            return splice
    return None


def _is_plain_activation(op: Op) -> bool:
    return op.operator in ("gelu", "relu", "sigmoid", "silu") and is_unary(op)


SPLIT_HEADS_FIRST = rewrite_at("split_qkv", "transpose view", _split_heads_first)
UNGROUP_QUERIES = rewrite_at("repeat_kv", "attention", _ungroup_queries)
REWRITES = (
    rewrite_at("paged_cache_update", "concat", _append_in_place),
    rewrite_at("paged_cache_update", "update", _update_from_heads),
    rewrite_at("causal_mask", "attention", _attend_up_to_position),
    rewrite_at("merge_heads", "view", _merge_decode_heads),
)
OPERAND_FUSIONS = (
    rewrite_at("residual_into_norm", "layer_norm rms_norm", _add_in_norm),
    rewrite_at("operand_activation", "mul", _activate_operand),
)
"""They give ops operands and attributes that other rewrites do not expect, so they come last."""
