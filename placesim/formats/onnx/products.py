"""The named dimensions of products whose operands are not in MIL's order."""

from collections.abc import Callable
from math import prod

from placesim.errors import PlacesimError
from placesim.formats.onnx.node import Node
from placesim.graph import AttentionDims, Dims, MatmulDims, work


def dims_of(node: Node) -> Dims | None:
    """The node's dimensions, or None where the rule for its operator applies."""
    rule = _RULES.get(node.key)
    return rule(node) if rule else None


def _einsum(node: Node) -> MatmulDims:
    equation = str(node.settings.get("equation"))
    return work.contraction(equation, [value.shape for value in node.given])


def _recurrent(node: Node) -> MatmulDims:
    steps, batch, features = node.input(0, 3).shape[:3]
    if node.integer("layout", 0):
        steps, batch = batch, steps
    directions, gates, hidden = node.input(2, 3).shape[:3]
    if node.input(1).shape != (directions, gates, features) and not node.guessed:
        raise PlacesimError(f"its weights do not fit each other and {features} input features")
    return MatmulDims(batch=steps * directions, m=batch, k=features + hidden, n=gates)


def _attention(node: Node) -> AttentionDims:
    """Operands are [batch, heads, length, size], or [batch, length, heads x size]."""
    query, key, value = (node.input(index, 3).shape for index in range(3))
    packed = len(query) == 3
    query_heads = max(node.integer("q_num_heads"), 1) if packed else 1
    value_heads = max(node.integer("kv_num_heads"), 1) if packed else 1
    past = node.input(4, 4).shape[-2] if node.optional(4) else 0
    return AttentionDims(
        batch=prod(query[:-2]) * query_heads,
        queries=query[-2],
        keys=key[-2] + past,
        key_size=query[-1] // query_heads,
        value_size=value[-1] // value_heads,
    )


def _packed_matmul(node: Node) -> MatmulDims:
    *rows, inner = node.input(0, 1).shape
    return MatmulDims(batch=1, m=prod(rows), k=inner, n=node.integer("N"))


_RULES: dict[str, Callable[[Node], Dims]] = {
    "Einsum": _einsum,
    "GRU": _recurrent,
    "LSTM": _recurrent,
    "RNN": _recurrent,
    "Attention": _attention,
    "com.microsoft.MatMulNBits": _packed_matmul,
}
