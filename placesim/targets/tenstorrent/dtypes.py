"""The types in which a graph runs under TT-NN."""

from dataclasses import replace

from placesim.ir import Graph, Recorded
from placesim.ir.diagnostics import note
from placesim.ir.dtypes import is_float
from placesim.ir.rewriting import add_diagnostics, map_ops
from placesim.passes.broadcasts import copy_broadcasts
from placesim.passes.dtypes import DTypePolicy, legalise_dtypes, map_floats
from placesim.passes.operand_order import move_biases_last
from placesim.targets.tenstorrent.rules import TENSIX, Rules
from placesim.targets.tenstorrent.storage import BLOCK_FLOATS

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
    graph, conversions = legalise_dtypes(move_biases_last(copy_broadcasts(graph)), policy)
    floats = [each for each in conversions if is_float(each.old) and each.old not in BLOCK_FLOATS]
    dtypes = {each.old for each in floats if not each.was_unpacked}
    unpacks = any(each.was_unpacked for each in floats)
    if dtypes <= {activations} and weights == activations and not unpacks:
        return graph
    types = {"dtypes": dtypes, "activations": activations, "weights": weights}
    return add_diagnostics(graph, note("tenstorrent.dtypes", (), unpacks=unpacks, **types))
