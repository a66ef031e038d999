"""The same graph with other tensors."""

from collections.abc import Callable
from dataclasses import replace

from placesim.graph.graph import Graph
from placesim.graph.op import Op
from placesim.graph.tensor import Tensor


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
        for tensor in tensors:
            if tensor.name not in done:
                done[tensor.name] = tensor_of(tensor, op)
        return tuple(done[tensor.name] for tensor in tensors)

    ops = tuple(
        op_of(replace(op, inputs=changed(op.inputs, op), outputs=changed(op.outputs, op)))
        for op in graph.ops
    )
    return replace(
        graph,
        ops=ops,
        inputs=changed(graph.inputs),
        outputs=changed(graph.outputs),
        parameters=tuple(tensor_of(tensor, None) for tensor in graph.parameters),
    )


def as_view(op: Op) -> Op:
    """An op that has nothing left to do."""
    same_as = None if op.type == "identity" else "identity"
    return replace(op, kind="view", same_as=same_as, inputs=op.inputs[:1], roles=op.roles[:1])


def without_idle_cast(op: Op) -> Op:
    """The op, or a view if it is a cast that changes nothing."""
    ends = (*op.inputs[:1], *op.outputs)
    is_idle = op.kind == "cast" and len(ends) == 2 and ends[0].dtype == ends[1].dtype
    return as_view(op) if is_idle else op
