"""BERT's encoder and pooler, with the modules of Hugging Face's `BertModel`, and DistilBERT."""

from collections.abc import Sequence

from placesim.errors import PlacesimError
from placesim.frontends.net import Net, Shape, check_transformer, constant, stack_layers
from placesim.frontends.zoo.ane_attention import attend_with_mask
from placesim.ir import Graph, Tensor

_SHARED = {"vocab": 30522, "positions": 512}
SIZES = {
    "base": {"layers": 12, "width": 768, "heads": 12, "ffn": 3072, **_SHARED},
    "large": {"layers": 24, "width": 1024, "heads": 16, "ffn": 4096, **_SHARED},
}
DIMS = {"batch": 1, "seq": 128}
DISTILLED = SIZES["base"] | {"layers": 6}
_TOKEN_TYPES = 2
_LABELS = 2


def encoder(
    name: str,
    *,
    batch: int,
    seq: int,
    layers: int,
    width: int,
    heads: int,
    ffn: int,
    vocab: int,
    positions: int,
) -> Graph:
    """Return the graph from token ids to each position's state and the pooled state."""
    check_transformer(layers, width, heads)
    _check_length(seq, positions)

    def build(numbers: Sequence[int]) -> Graph:
        net = Net()
        x = _add_embeddings(net, (batch, seq), width, vocab, positions)
        mask = _add_mask(net, batch, seq)
        for index in numbers:
            x = _add_layer(net, f"encoder.layer.{index}", x, mask, heads, ffn)
        pooled = net.linear("pooler.dense", net.token("pooler:first", x, 0), width)
        return net.graph(name, [x, net.op("pooler.activation", "tanh", {"x": pooled})])

    return stack_layers(layers, build)


def ane_classifier(
    name: str,
    *,
    batch: int,
    seq: int,
    layers: int,
    width: int,
    heads: int,
    ffn: int,
    vocab: int,
    positions: int,
) -> Graph:
    """Return DistilBERT's text classifier, as github.com/apple/ml-ane-transformers writes it."""
    check_transformer(layers, width, heads)
    _check_length(seq, positions)

    def build(numbers: Sequence[int]) -> Graph:
        net, module = Net(), "distilbert.embeddings"
        x = _look_up(net, f"{module}.word_embeddings", "input_ids", (batch, seq), (vocab, width))
        x = net.transpose(
            f"{module}:channels", _add_positions(net, module, x, positions), (0, 2, 1)
        )
        x = net.reshape(f"{module}:image", x, (batch, width, 1, seq))
        x, mask = net.layer_norm(f"{module}.LayerNorm", x, 1), _add_additive_mask(net, batch, seq)
        for index in numbers:
            x = _add_ane_layer(net, f"distilbert.transformer.layer.{index}", x, mask, heads, ffn)
        x = net.slice("pre_classifier:first", x, 3, 0, 1)
        x = net.conv("pre_classifier", x, width, 1, bias=True)
        x = net.conv(
            "classifier", net.op("classifier:relu", "relu", {"x": x}), _LABELS, 1, bias=True
        )
        return net.graph(name, [net.reshape("classifier:logits", x, (batch, _LABELS))])

    return stack_layers(layers, build)


def _check_length(seq: int, positions: int) -> None:
    if seq > positions:
        raise PlacesimError(f"seq={seq} is more than positions={positions}. Raise that too")


def _look_up(net: Net, module: str, ids: str, shape: Shape, table: Shape) -> Tensor:
    weight = net.weight(f"{module}.weight", *table)
    return net.embedding(module, weight, net.input(Tensor(ids, shape, "int32")))


def _add_positions(net: Net, module: str, x: Tensor, positions: int) -> Tensor:
    table = net.weight(f"{module}.position_embeddings.weight", positions, x.shape[2])
    return net.sum(f"{module}:add_positions", x, constant(f"{table.name}:used", *x.shape[1:]))


def _add_embeddings(
    net: Net, shape: tuple[int, int], width: int, vocab: int, positions: int
) -> Tensor:
    words = _look_up(net, "embeddings.word_embeddings", "input_ids", shape, (vocab, width))
    types = _look_up(
        net, "embeddings.token_type_embeddings", "token_type_ids", shape, (_TOKEN_TYPES, width)
    )
    x = _add_positions(net, "embeddings", net.sum("embeddings:add_types", words, types), positions)
    return net.layer_norm("embeddings.LayerNorm", x)


def _add_mask(net: Net, batch: int, seq: int) -> Tensor:
    """Spread a tokenizer's mask over the queries, as the booleans that every layer reads."""
    x = net.input(Tensor("attention_mask", (batch, seq), "int32"))
    x = net.emit("encoder:mask_to_bool", "cast", [("x", x)], x.shape, dtype="bool")
    keys = net.reshape("encoder:mask_of_keys", x, (batch, 1, 1, seq))
    queries = Tensor("encoder:mask_of_queries", (1, 1, seq, 1), "bool", constant=True)
    operands = [("x", queries), ("y", keys)]
    return net.emit("encoder:mask", "logical_and", operands, (batch, 1, seq, seq), dtype="bool")


def _add_layer(net: Net, name: str, x: Tensor, mask: Tensor, heads: int, ffn: int) -> Tensor:
    module, depth = f"{name}.attention.self", x.shape[-1] // heads
    roles = ("query", "key", "value")
    operands = {role: net.heads(f"{module}.{role}", x, heads, depth) for role in roles}
    y = net.attention(module, operands | {"attn_mask": mask})
    x = _add_output(net, f"{name}.attention.output", y, x)
    y = net.linear(f"{name}.intermediate.dense", x, ffn)
    return _add_output(
        net, f"{name}.output", net.op(f"{name}.intermediate:gelu", "gelu", {"x": y}), x
    )


def _add_output(net: Net, name: str, x: Tensor, residual: Tensor) -> Tensor:
    x = net.linear(f"{name}.dense", x, residual.shape[-1])
    return net.layer_norm(f"{name}.LayerNorm", net.sum(f"{name}:add", x, residual))


def _add_additive_mask(net: Net, batch: int, seq: int) -> Tensor:
    """Turn a tokenizer's mask into what each head adds to the scores of its keys."""
    x, name = net.input(Tensor("attention_mask", (batch, seq), "int32")), "distilbert:mask"
    x = net.emit(f"{name}_padding", "sub", [("y", x)], x.shape, dtype="int32", scalars={"x": 1})
    x = net.arithmetic(name, "mul", net.op(f"{name}_to_float", "cast", {"x": x}), -1e4)
    return net.reshape(f"{name}_of_keys", x, (batch, seq, 1, 1))


def _add_ane_layer(net: Net, name: str, x: Tensor, mask: Tensor, heads: int, ffn: int) -> Tensor:
    module, width = f"{name}.attention", x.shape[1]
    q, k, v = (net.conv(f"{module}.{role}_lin", x, width, 1, bias=True) for role in "qkv")
    y = attend_with_mask(net, module, q, k, v, heads, mask)
    y = net.conv(f"{module}.out_lin", y, width, 1, bias=True)
    x = net.layer_norm(f"{name}.sa_layer_norm", net.sum(f"{name}:add_attention", y, x), 1)
    y = net.conv(f"{name}.ffn.lin1", x, ffn, 1, bias=True)
    y = net.conv(
        f"{name}.ffn.lin2", net.op(f"{name}.ffn:gelu", "gelu", {"x": y}), width, 1, bias=True
    )
    return net.layer_norm(f"{name}.output_layer_norm", net.sum(f"{name}:add_ffn", y, x), 1)
