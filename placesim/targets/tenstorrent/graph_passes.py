"""What tt-mlir does to a framework's graph before it lays it out: rewrites and fusions."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from placesim.ir import AttentionDims, Graph, Op
from placesim.ir.masks import CAUSAL_WINDOW
from placesim.passes import canonical
from placesim.passes.fusion import CONV, MATMUL, Fusion, epilogue
from placesim.passes.simplification import filter_matches
from placesim.passes.splicing import Splice
from placesim.targets.tenstorrent import projections
from placesim.targets.tenstorrent.rules import TENSIX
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
    *projections.REWRITES,
)
FUSIONS = (
    Fusion("activation", epilogue("relu relu6 sigmoid silu").of(CONV), TENSIX),
    Fusion("activation", epilogue("gelu sigmoid silu").of(MATMUL), TENSIX),
)
