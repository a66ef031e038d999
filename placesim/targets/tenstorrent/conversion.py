"""What Tenstorrent's compilers do to a framework's graph before they lay it out."""

from dataclasses import replace

from placesim.ir import Graph, Op, Recorded, Tensor
from placesim.ir.dtypes import is_float
from placesim.ir.rewriting import noted, rewritten, without_idle_cast
from placesim.passes.operand_order import move_biases_last
from placesim.targets.tenstorrent.rules import TENSIX, Rules
from placesim.targets.tenstorrent.storage import BLOCK_FLOATS

# tt-mlir's element type normalisation: the chip has no booleans and nothing of 64 bits.
_NARROWED = {"bool": "bf16", "int64": "int32", "uint64": "uint32", "int16": "uint16"}


def convert(graph: Graph, rules: Rules) -> Graph:
    """A graph that is laid out stays as it is. Any other gets the profile's dtypes."""
    if graph.recording:
        recorded = Recorded(backend=TENSIX)
        ops = tuple(op if op.recorded else replace(op, recorded=recorded) for op in graph.ops)
        return replace(graph, ops=ops)
    if graph.is_laid_out:
        return graph
    floats: set[str] = set()

    def converted(tensor: Tensor, _: Op | None) -> Tensor:
        dtype = _NARROWED.get(tensor.dtype, tensor.dtype)
        if is_float(tensor.dtype) and dtype not in BLOCK_FLOATS:
            floats.add("compressed weights" if tensor.compression else dtype)
            dtype = rules.activation_dtype
        is_same = dtype == tensor.dtype and not tensor.compression
        return tensor if is_same else replace(tensor, dtype=dtype, compression=None)

    graph = rewritten(move_biases_last(graph), converted, without_idle_cast)
    if not (floats - {rules.activation_dtype} or rules.weight_dtype != rules.activation_dtype):
        return graph
    note = (
        f"The model's types ({', '.join(sorted(floats))}) become {rules.activation_dtype}, and "
        f"its weights {rules.weight_dtype} (rules.activation_dtype, rules.weight_dtype)."
    )
    return noted(graph, note)
