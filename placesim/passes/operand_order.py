"""The order of a conv's or a matmul's operands: the input, the weights, and then the bias.

MIL lists operands by name and aten's addmm starts with its bias, so a file may have another order.
"""

from dataclasses import replace

from placesim.ir import Graph, Op
from placesim.on_demand import evolve


def move_bias_last(op: Op) -> Op:
    """Return the op with its bias after its two matrices. Any other op is returned as it is."""
    if not _has_bias_second(op):
        return op
    inputs, roles = op.inputs, op.roles
    return replace(
        op, inputs=(inputs[0], *inputs[2:], inputs[1]), roles=(roles[0], *roles[2:], roles[1])
    )


def move_biases_last(graph: Graph) -> Graph:
    """Return the graph with the weights of each conv and matmul as its second operand."""
    if not any(map(_has_bias_second, graph.ops)):
        return graph
    return evolve(graph, ops=tuple(map(move_bias_last, graph.ops)))


def _has_bias_second(op: Op) -> bool:
    return op.kind in ("conv", "matmul") and len(op.roles) > 2 and op.roles[1] == "bias"
