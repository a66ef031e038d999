"""What coremltools does to another framework's graph: one float type, and 32-bit integers."""

from placesim.ir import Graph
from placesim.ir.diagnostics import note
from placesim.ir.rewriting import add_diagnostics
from placesim.on_demand import evolve
from placesim.passes.dtypes import DTypePolicy, legalise_dtypes, map_floats

_INTEGERS = {"int64": "int32", "uint64": "int32", "uint32": "int32"}


def convert(graph: Graph, float_dtype: str) -> Graph:
    """Return the converted graph, with notes on what changed. Core ML's own stay as they are."""
    if not graph.needs_conversion:
        return graph
    policy = DTypePolicy(_INTEGERS | map_floats(float_dtype))
    accumulators = dict.fromkeys(_find_accumulators(graph), float_dtype)
    graph, conversions = legalise_dtypes(graph, policy, accumulators)
    notes = []
    if changes := {old: new for old, new, _ in conversions if old != new}:
        notes.append(note("apple.converted", changes=changes))
    if any(op.operator.endswith(("_backward", "_training")) for op in graph.ops):
        notes.append(note("apple.training_ops"))
    return add_diagnostics(evolve(graph, needs_conversion=False), *notes)


def _find_accumulators(graph: Graph) -> set[str]:
    """Return the int32 results of quantised kernels, which Core ML scales before it stores them."""
    names: set[str] = set()
    for op in graph.ops:
        if op.dims or (names and op.kind != "cast" and any(t.name in names for t in op.inputs)):
            names.update([each.name for each in op.outputs if each.dtype == "int32"])
    return names
