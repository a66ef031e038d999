"""What a graph holds, on no particular hardware."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from placesim import words
from placesim.graph import Graph, Tensor
from placesim.graph.kinds import FLOP_GROUPS, KINDS


@dataclass(frozen=True, slots=True, kw_only=True)
class Port:
    """An input or output of a model."""

    name: str
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Summary:
    """The counts of a graph. Those that need shapes are None without them."""

    model: str
    format: str | None
    op_count: int
    op_types: dict[str, int]
    unknown_ops: dict[str, int]
    flops: dict[str, int | None]
    parameter_elements: int | None
    parameter_bytes: int | None
    """As stored, so after any compression."""
    inputs: list[Port]
    outputs: list[Port]
    notes: list[str]
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        """What `placesim inspect --json` prints."""
        return asdict(self)


def inspect(graph: Graph) -> Summary:
    """Count a graph's ops, FLOPs and parameters."""
    flops = dict.fromkeys(FLOP_GROUPS, 0)
    for op in graph.ops:
        flops[KINDS[op.kind].flop_group] += op.flops
    # A lone number, such as the scale of a `mul`, is part of the formula and not a parameter.
    weights = [tensor for tensor in graph.tensors.values() if tensor.constant and tensor.shape]
    known = graph.has_shapes
    no_shapes = "This plan has no shapes, so FLOPs and parameters are unknown. Add --graph."
    return Summary(
        model=graph.name,
        format=graph.format,
        op_count=len(graph.ops),
        op_types=dict(Counter(op.type for op in graph.ops).most_common()),
        unknown_ops=dict(Counter(op.type for op in graph.ops if op.kind == "unknown")),
        flops={group: total if known else None for group, total in flops.items()},
        parameter_elements=sum(tensor.elements for tensor in weights) if known else None,
        parameter_bytes=sum(tensor.stored_bytes for tensor in weights) if known else None,
        inputs=[_port(tensor) for tensor in graph.inputs],
        outputs=[_port(tensor) for tensor in graph.outputs],
        notes=[*graph.notes, *([] if known else [no_shapes])],
        warnings=warnings_of(graph),
    )


def warnings_of(graph: Graph) -> list[str]:
    """The graph's own warnings, and one for any ops whose work is not known."""
    unknown = [op.type for op in graph.ops if op.kind == "unknown"]
    if not unknown:
        return list(graph.warnings)
    counted = ", so only their inputs and outputs are counted" if graph.has_shapes else ""
    return [*graph.warnings, f"The work of these ops is unknown{counted}: {words.tally(unknown)}."]


def _port(tensor: Tensor) -> Port:
    return Port(name=tensor.name, shape=tensor.shape, dtype=tensor.dtype)
