"""The dtypes that a graph gets before CANN sees it."""

from collections.abc import Iterator
from dataclasses import replace

from placesim.formatting import pluralise
from placesim.ir import Graph, Op, Tensor
from placesim.ir.rewriting import noted, rewritten, without_idle_cast
from placesim.lowering.kernels import Failure
from placesim.passes.operand_order import move_biases_last
from placesim.targets.ascend.rules import Chip

# Tenstorrent's block floats stand for bf16.
_FOREIGN = ("bfp8_b", "bfp4_b")
_CONVERTED = ("fp16", "bf16", "fp32", "fp64", *_FOREIGN)


def convert(graph: Graph, chip: Chip) -> Graph:
    """A file's kernels stay as they are. A model loses the types that the chip lacks."""
    rules = chip.rules
    if graph.recording:
        return graph
    changes: dict[str, str] = {}

    def converted(tensor: Tensor, _: Op | None) -> Tensor:
        dtype = "bf16" if tensor.dtype in _FOREIGN else tensor.dtype
        if rules.converted_float != "none" and dtype in _CONVERTED:
            dtype = rules.converted_float
        dtype = "fp16" if dtype in rules.lacking_dtypes else dtype
        if dtype == tensor.dtype and not (tensor.compression or tensor.layout):
            return tensor
        if tensor.compression or dtype != tensor.dtype:
            changes["compressed weights" if tensor.compression else tensor.dtype] = dtype
        return replace(tensor, dtype=dtype, compression=None, layout=None)

    new = rewritten(move_biases_last(graph), converted, without_idle_cast)
    if not changes:
        return new
    listed = ", ".join(f"{old} as {dtype}" for old, dtype in changes.items())
    return noted(new, f"On {chip.name} it is simulated with {listed}.")


def launch_failures(graph: Graph, chip: Chip) -> Iterator[Failure]:
    """Yield a failure at the first recorded kernel of each type that the chip lacks."""
    if not graph.recording:
        return
    used = {each.dtype for each in graph.tensors.values()}
    for dtype in sorted(used.intersection(chip.rules.lacking_dtypes)):
        if ops := _ops_with(graph, dtype):
            yield Failure(
                op=ops[0].name,
                error="launch error",
                message=f"{chip.name} has no {dtype}, so it cannot launch "
                f"{pluralise(len(ops), 'kernel')} of this file",
                change="Use a type that the chip has, as with --set activations=fp16.",
            )


def _ops_with(graph: Graph, dtype: str) -> list[Op]:
    return [op for op in graph.ops if any(t.dtype == dtype for t in (*op.inputs, *op.outputs))]
