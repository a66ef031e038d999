"""What tt-mlir does to a framework's graph before it lays it out: types and fusions."""

from dataclasses import replace

from placesim.ir import Graph, Op, Recorded
from placesim.ir.diagnostics import note
from placesim.ir.dtypes import is_float
from placesim.ir.rewriting import add_diagnostics, map_ops
from placesim.passes import patterns
from placesim.passes.dtypes import DTypePolicy, legalise_dtypes, map_floats
from placesim.passes.fusion import (
    ACTIVATION,
    CONV,
    MATMUL,
    SCALE,
    Fusion,
    epilogue,
    is_scale_or_bias,
)
from placesim.passes.operand_order import move_biases_last
from placesim.targets.tenstorrent.rules import TENSIX, Rules
from placesim.targets.tenstorrent.storage import BLOCK_FLOATS, TILE

# tt-mlir's element type normalisation: the chip has no booleans and nothing of 64 bits.
_NARROWED = {"bool": "bf16", "int64": "int32", "uint64": "uint32", "int16": "uint16"}


def legalise(graph: Graph, rules: Rules) -> Graph:
    """Give a framework's graph the profile's dtypes. A graph that is laid out keeps its own."""
    if graph.recording:
        if all(op.recorded for op in graph.ops):
            return graph
        recorded = Recorded(backend=TENSIX)
        return map_ops(graph, lambda op: [op if op.recorded else replace(op, recorded=recorded)])
    if graph.is_laid_out:
        return graph
    activations, weights = rules.activation_dtype, rules.weight_dtype
    policy = DTypePolicy(_NARROWED | map_floats(activations, BLOCK_FLOATS), unpacks_weights=True)
    graph, conversions = legalise_dtypes(move_biases_last(graph), policy)
    floats = [each for each in conversions if is_float(each.old) and each.old not in BLOCK_FLOATS]
    dtypes = {each.old for each in floats if not each.was_unpacked}
    unpacks = any(each.was_unpacked for each in floats)
    if dtypes <= {activations} and weights == activations and not unpacks:
        return graph
    types = {"dtypes": dtypes, "activations": activations, "weights": weights}
    return add_diagnostics(graph, note("tenstorrent.dtypes", (), unpacks=unpacks, **types))


def is_padded_by_halos(graph: Graph, op: Op) -> bool:
    """Return whether only convs and pools read a pad's result, as they do their own padding."""
    if not op.outputs or (name := op.outputs[0].name) in graph.use_def.returned:
        return False
    readers = graph.use_def.readers[name]
    return bool(readers) and all(graph.ops[at].kind in ("conv", "pool") for at in readers)


def _moves_heads_inwards(op: Op) -> bool:
    """Return whether a permute makes [B, S, H, D] of [B, H, S, D], with D in whole tiles."""
    if op.operator != "transpose" or len(op.outputs) != 1 or not op.inputs:
        return False
    if len(shape := op.inputs[0].shape) != 4:
        return False
    batch, heads, length, size = shape
    return not size % TILE and op.outputs[0].shape == (batch, length, heads, size)


def _merges_heads(op: Op) -> bool:
    """Return whether a view makes [..., H * D] of [B, S, H, D]."""
    if len(op.outputs) != 1 or not op.inputs or len(shape := op.inputs[0].shape) != 4:
        return False
    return op.outputs[0].shape[-1:] == (shape[2] * shape[3],)


_BIAS = epilogue("add maximum", is_scale_or_bias)
_SCALED_CONV = patterns.chain(CONV, SCALE)
_BIASED_MATMUL = patterns.chain(MATMUL, _BIAS)
_HEADS = patterns.op("transpose", where=_moves_heads_inwards)
FUSIONS = (
    Fusion("conv_scale", SCALE.of(_SCALED_CONV), TENSIX),
    Fusion("matmul_bias", _BIAS.of(_BIASED_MATMUL), TENSIX),
    Fusion("activation", ACTIVATION.of(patterns.either(_SCALED_CONV, _BIASED_MATMUL)), TENSIX),
    Fusion("concatenate_heads", patterns.op("view", _HEADS, where=_merges_heads), TENSIX),
)
