"""The types in which a graph runs under TT-NN."""

from dataclasses import replace

from placesim.ir import Graph, Op, Recorded, Tensor
from placesim.ir.diagnostics import note
from placesim.ir.dtypes import is_float
from placesim.ir.rewriting import add_diagnostics, map_ops
from placesim.passes.broadcasts import copy_broadcasts
from placesim.passes.dtypes import DTypePolicy, legalise_dtypes, map_floats
from placesim.passes.operand_order import move_biases_last
from placesim.targets.tenstorrent.rules import AS_WRITTEN, PLAIN, TENSIX, Rules
from placesim.targets.tenstorrent.storage import BLOCK_FLOATS

# tt-mlir's element type normalisation: the chip has no booleans, no fp16, nothing of 64 bits.
_NARROWED = {"bool": "bf16", "int64": "int32", "uint64": "uint32", "int16": "uint16"}
_FLOATS = map_floats("bf16", BLOCK_FLOATS) | {"fp32": "fp32", "fp64": "fp32"}
WEIGHT_DTYPE = "weight_dtype"
"""The attribute of an op whose weights have a type of their own."""


def legalise(graph: Graph, rules: Rules) -> Graph:
    """Give a framework's graph types that the chip has. A graph that is laid out keeps its own."""
    if graph.recording:
        if all(op.recorded for op in graph.ops):
            return graph
        recorded = Recorded(backend=TENSIX)
        return map_ops(graph, lambda op: [op if op.recorded else replace(op, recorded=recorded)])
    if graph.is_laid_out:
        return graph
    floats, wanted = _FLOATS, rules.activation_dtype
    if wanted != AS_WRITTEN or rules.lowering == PLAIN:
        floats = map_floats("bf16" if wanted == AS_WRITTEN else wanted, BLOCK_FLOATS)
    policy = DTypePolicy(_NARROWED | floats, unpacks_weights=True)
    graph, conversions = legalise_dtypes(move_biases_last(copy_broadcasts(graph)), policy)
    changes = {each.old: each.new for each in conversions if each.old in floats}
    changes = {old: new for old, new in changes.items() if old != new}
    unpacks = any(each.was_unpacked and is_float(each.old) for each in conversions)
    if not (changes or unpacks):
        return graph
    return add_diagnostics(graph, note("tenstorrent.dtypes", (), changes=changes, unpacks=unpacks))


def choose_weight_dtype(weights: str, activations: str) -> str:
    """Return the type of a framework's weights. They do not follow activations to bfp8_b."""
    return "bf16" if weights == AS_WRITTEN and activations in BLOCK_FLOATS else weights


def cast_weight(op: Op | None, weight: Tensor, usual: str) -> str:
    """Return the type in which an op holds a framework's weight, if most ops have `usual`."""
    dtype = str(op.attrs.get(WEIGHT_DTYPE, usual)) if op else usual
    return weight.dtype if dtype == AS_WRITTEN or not is_float(weight.dtype) else dtype
