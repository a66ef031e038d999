"""The dtypes that a graph gets before CANN sees it."""

from dataclasses import replace

from placesim.devices.ascend.rules import Chip
from placesim.graph import Graph, Op, Tensor
from placesim.graph.rewriting import noted, rewritten, without_idle_cast

# Tenstorrent's block floats stand for bf16.
_FOREIGN = ("bfp8_b", "bfp4_b")
_CONVERTED = ("fp16", "bf16", "fp32", "fp64", *_FOREIGN)


def convert(graph: Graph, chip: Chip) -> Graph:
    """A file's kernels stay as they are. A model loses the types that the chip lacks."""
    rules = chip.rules
    if graph.recording:
        return _checked(graph, chip)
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

    new = rewritten(graph, converted, without_idle_cast)
    if not changes:
        return new
    listed = ", ".join(f"{old} as {dtype}" for old, dtype in changes.items())
    return noted(new, f"On {chip.name} it is simulated with {listed}.")


def _checked(graph: Graph, chip: Chip) -> Graph:
    lacking = set(chip.rules.lacking_dtypes)
    found = [{t.dtype for t in (*op.inputs, *op.outputs)} & lacking for op in graph.ops]
    if not any(found):
        return graph
    dtypes = ", ".join(sorted(set().union(*found)))
    warning = (
        f"{chip.name} has no {dtypes}, so {sum(map(bool, found)):,} of these kernels are of "
        "another chip. They are costed as if it had."
    )
    return replace(graph, warnings=(*graph.warnings, warning))
