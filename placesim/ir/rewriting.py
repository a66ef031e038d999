"""The same graph with other tensors."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace

from placesim.ir.graph import Graph
from placesim.ir.op import Op
from placesim.ir.tensor import Tensor


def rewritten(
    graph: Graph,
    tensor_of: Callable[[Tensor, Op | None], Tensor],
    op_of: Callable[[Op], Op],
) -> Graph:
    """Each tensor goes through `tensor_of` once, in order and with the first op that has it.

    Each op then goes through `op_of`, with its new tensors.
    """
    done: dict[str, Tensor] = {}

    def changed(tensors: tuple[Tensor, ...], op: Op | None = None) -> tuple[Tensor, ...]:
        new, is_same = [], True
        for tensor in tensors:
            if (other := done.get(tensor.name)) is None:
                other = done[tensor.name] = tensor_of(tensor, op)
            new.append(other)
            is_same &= other is tensor
        return tensors if is_same else tuple(new)

    def rewired(op: Op) -> Op:
        inputs, outputs = changed(op.inputs, op), changed(op.outputs, op)
        is_same = inputs is op.inputs and outputs is op.outputs
        return op if is_same else replace(op, inputs=inputs, outputs=outputs)

    ops = tuple(op_of(rewired(op)) for op in graph.ops)
    ends = changed(graph.inputs), changed(graph.outputs)
    parameters = tuple(tensor_of(tensor, None) for tensor in graph.parameters)
    if (ops, ends, parameters) == (graph.ops, (graph.inputs, graph.outputs), graph.parameters):
        return graph
    return replace(graph, ops=ops, inputs=ends[0], outputs=ends[1], parameters=parameters)


def noted(graph: Graph, *notes: str, needs_conversion: bool | None = None) -> Graph:
    """The graph with more notes. Unlike `replace`, this does not check it all over again."""
    new = copy(graph)
    object.__setattr__(new, "notes", (*graph.notes, *notes))
    if needs_conversion is not None:
        object.__setattr__(new, "needs_conversion", needs_conversion)
    return new


def as_view(op: Op) -> Op:
    """An op that has nothing left to do."""
    same_as = None if op.type == "identity" else "identity"
    return replace(op, kind="view", same_as=same_as, inputs=op.inputs[:1], roles=op.roles[:1])


def without_idle_cast(op: Op) -> Op:
    """The op, or a view if it is a cast that changes nothing."""
    ends = (*op.inputs[:1], *op.outputs)
    is_idle = op.kind == "cast" and len(ends) == 2 and ends[0].dtype == ends[1].dtype
    return as_view(op) if is_idle else op
