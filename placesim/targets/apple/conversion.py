"""What coremltools does to another framework's graph: one float type, and 32-bit integers."""

from collections.abc import Iterator
from dataclasses import replace

from placesim.ir import Graph, Op, Tensor
from placesim.ir.dtypes import is_float
from placesim.ir.rewriting import noted, rewritten, without_idle_cast


def convert(graph: Graph, float_dtype: str) -> Graph:
    """The converted graph, with notes on what changed. Core ML's own graphs stay as they are."""
    if not graph.needs_conversion:
        return graph
    sums = _integer_sums(graph)
    changes: dict[str, str] = {}

    def converted(tensor: Tensor, _: Op | None) -> Tensor:
        dtype = {"int64": "int32", "uint64": "int32", "uint32": "int32"}.get(tensor.dtype)
        if is_float(tensor.dtype):
            dtype = float_dtype
        if tensor.name in sums:
            return replace(tensor, dtype=float_dtype)
        if dtype in (None, tensor.dtype):
            return tensor
        changes[tensor.dtype] = str(dtype)
        return replace(tensor, dtype=str(dtype))

    graph = rewritten(graph, converted, without_idle_cast)
    return noted(graph, *_notes(graph, changes), needs_conversion=False)


def _integer_sums(graph: Graph) -> set[str]:
    """A quantised product's int32 result is never stored: Core ML scales it on the way out."""
    sums: set[str] = set()
    for op in graph.ops:
        if op.dims or (op.kind != "cast" and any(each.name in sums for each in op.inputs)):
            sums.update(each.name for each in op.outputs if each.dtype == "int32")
    return sums


def _notes(graph: Graph, changes: dict[str, str]) -> Iterator[str]:
    if changes:
        by_target = (
            f"{', '.join(sorted(old for old in changes if changes[old] == new))} as {new}"
            for new in sorted(set(changes.values()))
        )
        yield f"Simulated as Core ML's converter would leave it: {'; '.join(by_target)}."
    if any(op.operator.endswith(("_backward", "_training")) for op in graph.ops):
        yield (
            "Core ML has no training ops. They are costed as inference ops that do as much "
            "arithmetic and move as many bytes."
        )
