"""The named dimensions of multiply-accumulate ops whose operands are not in MIL's order."""

from collections.abc import Callable
from math import prod

from placesim.errors import PlacesimError
from placesim.frontends.onnx.values import Node
from placesim.ir import AttentionDims, Dims, MatmulDims
from placesim.ir.shapes import broadcast


def infer_node_dims(node: Node) -> Dims | None:
    """Return the node's dimensions, or None where the rule for its operator applies."""
    rule = _RULES.get(node.key)
    return rule(node) if rule else None


def infer_fused_matmul(node: Node) -> tuple[tuple[int, ...], MatmulDims]:
    """Return the result's shape and the dimensions of ONNX Runtime's FusedMatMul."""
    (*left, m, k), (*right, inner, n) = (
        _transpose_operand(node, 0, "A"),
        _transpose_operand(node, 1, "B"),
    )
    if k != inner and not node.guessed:
        raise PlacesimError(f"its operands' inner sizes differ: {k} and {inner}")
    batch = broadcast(tuple(left), tuple(right), lenient=True)
    return (*batch, m, n), MatmulDims(batch=prod(batch), m=m, k=k, n=n)


def _transpose_operand(node: Node, index: int, letter: str) -> tuple[int, ...]:
    shape = node.input(index, 2).shape
    if node.integer(f"transBatch{letter}", 0):
        shape = (*shape[1:-1], shape[0], shape[-1])
    return (*shape[:-2], shape[-1], shape[-2]) if node.integer(f"trans{letter}", 0) else shape


def _infer_recurrent(node: Node) -> MatmulDims:
    steps, batch, features = node.input(0, 3).shape[:3]
    if node.integer("layout", 0):
        steps, batch = batch, steps
    directions, gates, hidden = node.input(2, 3).shape[:3]
    if node.input(1).shape != (directions, gates, features) and not node.guessed:
        raise PlacesimError(f"its weights do not fit each other and {features} input features")
    return MatmulDims(batch=steps * directions, m=batch, k=features + hidden, n=gates)


def _infer_attention(node: Node) -> AttentionDims:
    """Return the dimensions of an Attention node.

    Its operands are [batch, heads, length, size], or [batch, length, heads x size].
    """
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


def _infer_packed_matmul(node: Node) -> MatmulDims:
    *rows, inner = node.input(0, 1).shape
    return MatmulDims(batch=1, m=prod(rows), k=inner, n=node.integer("N"))


_RULES: dict[str, Callable[[Node], Dims]] = {
    "GRU": _infer_recurrent,
    "LSTM": _infer_recurrent,
    "RNN": _infer_recurrent,
    "Attention": _infer_attention,
    "com.microsoft.FusedMatMul": lambda node: infer_fused_matmul(node)[1],
    "com.microsoft.MatMulNBits": _infer_packed_matmul,
}
