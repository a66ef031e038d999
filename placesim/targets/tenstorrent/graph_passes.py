"""What tt-mlir does to a framework's graph before it lays it out: rewrites and fusions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from placesim.ir import AttentionDims, Graph, Op
from placesim.ir.masks import CAUSAL_WINDOW
from placesim.passes import canonical, patterns, simplification, transposes
from placesim.passes.fusion import CONV, CONV_OR_MATMUL, MATMUL, Fusion, epilogue
from placesim.passes.simplification import filter_matches
from placesim.passes.splicing import Rewrite, Splice
from placesim.targets.tenstorrent import folded_rows, projections, tuned_passes
from placesim.targets.tenstorrent.rules import PLAIN, TENSIX, TUNED
from placesim.targets.tenstorrent.storage import TILE


def is_padded_by_halos(graph: Graph, op: Op) -> bool:
    """Return whether only convs and pools read a pad's result, as they do their own padding."""
    if not op.outputs or (name := op.outputs[0].name) in graph.use_def.returned:
        return False
    readers = graph.use_def.readers[name]
    return bool(readers) and all(graph.ops[at].kind in ("conv", "pool") for at in readers)


def _is_folded_by_ttmlir(splice: Splice) -> bool:
    """Return whether a fold is of anything into a conv, or of a bias into a matmul."""
    layer, *steps = (splice.index.ops[at] for at in splice.positions)
    is_bias = all(op.operator == "add" or op.kind in ("view", "cast") for op in steps)
    return layer.kind == "conv" or is_bias


def _keep_causal_mask(splice: Splice) -> Splice:
    """Give an attention back the constant mask that its canonical form has as attributes."""
    for at, op in enumerate(splice.ops):
        if isinstance(op.dims, AttentionDims) and op.attrs.get("is_causal"):
            attrs = {key: value for key, value in op.attrs.items() if key != "is_causal"}
            window = attrs.pop("window", 0)
            if "attn_mask" not in op.roles:
                mask = splice.constant((1, 1, op.dims.queries, op.dims.keys), op.inputs[0].dtype)
                op = replace(op, inputs=(*op.inputs, mask), roles=(*op.roles, "attn_mask"))
                attrs[CAUSAL_WINDOW] = window
            splice.ops[at] = replace(op, attrs=attrs)
    return splice


# The forms of each canonical pattern that tt-mlir's own patterns match, and what they make of them.
_LIMITS: Mapping[str, Callable[[Splice], object]] = {
    "attention": _keep_causal_mask,
    "batch_norm_into_weights": _is_folded_by_ttmlir,
    "scale_into_weights": _is_folded_by_ttmlir,
    "rotary_embedding": lambda splice: not any("interleaved" in op.attrs for op in splice.ops),
    "merge_heads": lambda splice: not splice.ops[0].inputs[0].shape[-1] % TILE,
}
_HARD_SIGMOIDS = (
    filter_matches(each, lambda splice: splice.ops[0].operator == "sigmoid_hard")
    for each in canonical.REWRITES
    if each.name == "hard_swish"
)
REWRITES = (
    *(filter_matches(r, _LIMITS[r.name]) if r.name in _LIMITS else r for r in canonical.REWRITES),
    *(each._replace(name="hard_sigmoid") for each in _HARD_SIGMOIDS),
    projections.JOIN_SHARED,
    projections.SPLIT_QKV,
)
FUSIONS = (
    Fusion("activation", epilogue("relu relu6 sigmoid silu").of(CONV), TENSIX),
    Fusion("activation", epilogue("gelu sigmoid silu").of(MATMUL), TENSIX),
)


def _take(names: str) -> list[Rewrite]:
    """Return the canonical rewrites of some names, within the limits of TT-NN's kernels."""
    taken = (each for name in names.split() for each in canonical.REWRITES if each.name == name)
    return [filter_matches(r, _has_whole_tiles) if "_heads" in r.name else r for r in taken]


def _has_whole_tiles(splice: Splice) -> bool:
    """Return whether the heads that an op splits or merges have a size of whole tiles."""
    op = splice.ops[0]
    return not (op.inputs if op.operator == "merge_heads" else op.outputs)[0].shape[-1] % TILE


_TUNED_REWRITES = (
    simplification.IDLE_OPS,
    *(each for each in canonical.REWRITES if "_heads" not in each.name),
    transposes.CANCEL_PAIRS,
    tuned_passes.SPLIT_HEADS_FIRST,
    projections.JOIN_QKV,
    projections.SPLIT_QKV,
    *_take("split_heads merge_heads"),
    *tuned_passes.REWRITES,
    simplification.DEAD_OPS,
    folded_rows.FOLD_ROWS,
    *tuned_passes.OPERAND_FUSIONS,
    transposes.ACTIVATION_FIRST,
    *_take("reshape_chain"),
)
_TUNED_ACTIVATION = epilogue("gelu relu relu6 sigmoid silu tanh")
_BINARY = patterns.op("add mul sub", where=lambda op: "input_activation" not in op.attrs)
_TUNED_FUSIONS = (
    Fusion("activation", _TUNED_ACTIVATION.of(CONV_OR_MATMUL), TENSIX),
    Fusion("binary_activation", _TUNED_ACTIVATION.of(_BINARY), TENSIX),
)


def list_passes(lowering: str) -> tuple[Sequence[Rewrite], Sequence[Fusion]]:
    """Return the rewrites and the fusions that a lowering can make, each in their order."""
    return (_TUNED_REWRITES, _TUNED_FUSIONS) if lowering == TUNED else (REWRITES, FUSIONS)


PORT_NAMES = {PLAIN: "a plain port", TUNED: "a tuned port"}
"""What notes call each lowering that is not the compiler."""
CODE_CHANGES = {
    "attention": "Call scaled_dot_product_attention",
    "causal_mask": "Pass is_causal=True, or cur_pos in a decode step, in place of a mask",
    "folded_rows": "Keep a decode step as [1, 1, batch, width] and [1, batch, heads, size]",
    "group_norm": "Call ttnn.group_norm",
    "layer_norm": "Call ttnn.layer_norm",
    "merge_heads": "Join the heads with nlp_concat_heads, or its decode form",
    "operand_activation": "Pass the gate's activation as input_tensor_a_activations",
    "paged_cache_update": "Write the cache in place with paged_update_cache",
    "residual_into_norm": "Pass the residual to the norm, as residual_input_tensor",
    "scale_into_weights": "Fold constant scales and shifts into the weights",
    "shared_lhs_matmul": "Compute queries, keys and values in one matmul",
    "split_heads": "Split the heads with nlp_create_qkv_heads",
    "split_qkv": "Split queries, keys and values with one nlp_create_qkv_heads, or its decode form",
}
"""What a user changes in a model's code to get each rewrite of a tuned port."""
