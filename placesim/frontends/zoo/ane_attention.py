"""Attention on [batch, channels, 1, positions], in the forms that Apple publishes for Core ML.

They are those of attention.py in github.com/apple/ml-stable-diffusion @e12202c1, and of DistilBERT
in github.com/apple/ml-ane-transformers. Matmuls have their operands as coremltools orders them.
"""

from collections.abc import Callable, Sequence
from functools import partial

from placesim.errors import PlacesimError
from placesim.frontends.net import Net
from placesim.ir import Tensor

Attend = Callable[[Net, str, Tensor, Tensor, Tensor, int], Tensor]
"""A function that adds a module's attention, given its queries, keys, values and count of heads."""
_Head = tuple[Tensor, Tensor, Tensor]
_CHANNELS_LAST = (0, 3, 2, 1)
_CHUNK = 512


def attend_at_once(net: Net, name: str, q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    """Add Apple's ORIGINAL attention, whose two matmuls each take all heads."""
    batch, width, _, length = shape = q.shape
    q, k, v = (
        net.reshape(f"{name}:{role}_heads", x, (batch, heads, width // heads, x.shape[3]))
        for role, x in zip("qkv", (q, k, v), strict=True)
    )
    square = (batch, heads, length, k.shape[3])
    x = net.op(f"{name}:scores", "matmul", {"x": q, "y": k}, square, transpose_x=True)
    x = net.arithmetic(f"{name}:scale", "mul", x, q.shape[2] ** -0.5)
    x = net.op(f"{name}:softmax", "softmax", {"x": x}, axis=3)
    x = net.op(f"{name}:mix", "matmul", {"x": v, "y": x}, q.shape, transpose_y=True)
    return net.reshape(f"{name}:merge", x, shape)


def attend_by_head(
    net: Net, name: str, q: Tensor, k: Tensor, v: Tensor, heads: int, chunk: int | None = None
) -> Tensor:
    """Add Apple's SPLIT_EINSUM attention, or with a `chunk` of queries its SPLIT_EINSUM_V2."""
    count, rest = divmod(length := q.shape[3], chunk or length)
    if count and rest:
        raise PlacesimError(
            f"SPLIT_EINSUM_V2 cuts queries into chunks of {chunk}, so Apple's code cannot export "
            f"the {length:,} of '{name}'. Take another size, or the model that ends in split-einsum"
        )
    count = count or 1
    queries = [
        each
        for at, head in enumerate(_cut(net, f"{name}:q", q, 1, heads))
        for each in _cut(net, f"{name}:q{at}_chunk", head, 3, count)
    ]
    keys = _cut(net, f"{name}:k", net.transpose(f"{name}:k_last", k, _CHANNELS_LAST), 3, heads)
    values = _cut(net, f"{name}:v", v, 1, heads)
    parts = [(query, keys[at // count], values[at // count]) for at, query in enumerate(queries)]
    mixed = _attend_each(net, name, parts)
    joined = [
        net.concat(f"{name}:head{at}", mixed[at * count : (at + 1) * count], 3)
        for at in range(heads)
    ]
    return net.concat(f"{name}:merge", joined, 1)


def attend_with_mask(
    net: Net, name: str, q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor
) -> Tensor:
    """Add the attention of Apple's DistilBERT, which splits its heads off in one op."""
    queries = net.split(f"{name}:q", q, 1, heads)
    keys = net.split(f"{name}:k", net.transpose(f"{name}:k_last", k, _CHANNELS_LAST), 3, heads)
    parts = list(zip(queries, keys, net.split(f"{name}:v", v, 1, heads), strict=True))
    return net.concat(f"{name}:merge", _attend_each(net, name, parts, mask), 1)


ATTENTIONS: dict[str, Attend] = {
    "original": attend_at_once,
    "split-einsum": attend_by_head,
    "split-einsum-v2": partial(attend_by_head, chunk=_CHUNK),
}


def _cut(net: Net, name: str, x: Tensor, axis: int, count: int) -> list[Tensor]:
    """Add a slice for each of `count` equal parts of an axis, unless it is to stay whole."""
    size = x.shape[axis] // count
    if count == 1:
        return [x]
    return [net.slice(f"{name}{at}", x, axis, at * size, size) for at in range(count)]


def _attend_each(
    net: Net, name: str, heads: Sequence[_Head], mask: Tensor | None = None
) -> list[Tensor]:
    """Add each head's attention. As Apple has it, all take one step before any takes the next."""
    scores = []
    for at, (q, k, _) in enumerate(heads):
        x = _add_einsum(net, f"{name}:scores{at}", "bkhc,bchq->bkhq", k, q)
        scores.append(net.arithmetic(f"{name}:scale{at}", "mul", x, q.shape[1] ** -0.5))
    if mask:
        scores = [net.sum(f"{name}:mask{at}", x, mask) for at, x in enumerate(scores)]
    scores = [
        net.op(f"{name}:softmax{at}", "softmax", {"x": x}, axis=1) for at, x in enumerate(scores)
    ]
    return [
        _add_einsum(net, f"{name}:mix{at}", "bchk,bkhq->bchq", v, scores[at])
        for at, (_, _, v) in enumerate(heads)
    ]


def _add_einsum(net: Net, name: str, equation: str, x: Tensor, y: Tensor) -> Tensor:
    """Add MIL's einsum, which sums over the last axis of `x` and the channels of `y`."""
    operands, shape = [("values", x), ("values", y)], (*x.shape[:3], y.shape[3])
    return net.emit(name, "einsum", operands, shape, {"equation": equation})
