"""Llama's decoder, with the modules of Hugging Face's `LlamaForCausalLM`.

Prefill reads a prompt, and gives the last position's logits and each layer's keys and values.
Decode writes new tokens into a cache of `context` positions, and attends to all of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from placesim.errors import PlacesimError
from placesim.frontends.zoo.net import Net, check_transformer, constant, stack_layers
from placesim.ir import Graph, Tensor

_COLUMNS = ("layers", "width", "heads", "kv_heads", "ffn", "vocab")
# Llama 3 is from `sku_list.py` in Meta's llama-models, and Llama 2 from `LlamaConfig`'s defaults.
_ROWS = {
    "3.2-1b": (16, 2048, 32, 8, 8192, 128256),
    "3.2-3b": (28, 3072, 24, 8, 8192, 128256),
    "3.1-8b": (32, 4096, 32, 8, 14336, 128256),
    "2-7b": (32, 4096, 32, 32, 11008, 32000),
}
SIZES = {variant: dict(zip(_COLUMNS, row, strict=True)) for variant, row in _ROWS.items()}
TIED = ("3.2-1b", "3.2-3b")
"""The variants whose output layer is their embedding table."""
PHASES = {"prefill": {"batch": 1, "seq": 128}, "decode": {"batch": 1, "seq": 1, "context": 1024}}


def decoder(
    name: str,
    *,
    tied: bool,
    batch: int,
    seq: int,
    layers: int,
    width: int,
    heads: int,
    kv_heads: int,
    ffn: int,
    vocab: int,
    context: int | None = None,
) -> Graph:
    """Return the graph of a decode step, or without `context` a prefill."""
    check_transformer(layers, width, heads)

    def build(numbers: Sequence[int]) -> Graph:
        net = Net()
        ids = net.input(Tensor("input_ids", (batch, seq), "int32"))
        attention = _Attention(net, heads, kv_heads, width // heads, context)
        attention.locate(batch, seq)
        table = net.weight("model.embed_tokens.weight", vocab, width)
        x = net.embedding("model.embed_tokens", table, ids)
        for index in numbers:
            x = _add_layer(net, f"model.layers.{index}", x, attention, ffn)
        x = net.rms_norm("model.norm", x)
        if context is None:
            x = net.token("lm_head:last", x, seq - 1)
        head = table if tied else net.weight("lm_head.weight", vocab, width)
        logits = net.op("lm_head", "linear", {"x": x, "weight": head}, (*x.shape[:2], vocab))
        return net.graph(name, [logits, *attention.caches])

    return stack_layers(layers, build)


@dataclass(slots=True)
class _Attention:
    """A builder of attention layers, which holds the tensors that they all share."""

    net: Net
    heads: int
    kv_heads: int
    depth: int
    context: int | None
    angles: dict[str, Tensor] = field(default_factory=dict)
    mask: dict[str, Tensor] = field(default_factory=dict)
    caches: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise PlacesimError(f"kv_heads={self.kv_heads} does not divide heads={self.heads}")
        if self.depth % 2:
            raise PlacesimError(f"width / heads is {self.depth}, but rotation needs an even number")

    def locate(self, batch: int, seq: int) -> None:
        """Declare the rotary angles and the mask.

        A prompt's positions are fixed, so its angles are constants. Those of a decode step are
        inputs.
        """
        if self.context is None:
            self.angles = {role: constant(role, seq, self.depth) for role in ("cos", "sin")}
            return
        if seq > self.context:
            raise PlacesimError(f"seq={seq} does not fit a cache of context={self.context}")
        self.angles = {
            role: self._add_input(role, batch, 1, seq, self.depth) for role in ("cos", "sin")
        }
        self.mask = {"attn_mask": self._add_input("attention_mask", batch, 1, seq, self.context)}

    def __call__(self, name: str, x: Tensor) -> Tensor:
        # Keys and values keep their own number of heads, so a group reads its cache once.
        query, key, value = (
            self.net.heads(f"{name}.{part}_proj", x, heads, self.depth, bias=False)
            for part, heads in (("q", self.heads), ("k", self.kv_heads), ("v", self.kv_heads))
        )
        operands = {
            "query": self._rotate(f"{name}:rotate_query", query),
            "key": self._write_cache(f"{name}:key", self._rotate(f"{name}:rotate_key", key)),
            "value": self._write_cache(f"{name}:value", value),
        }
        y = self.net.attention(name, operands | self.mask, is_causal=not self.mask)
        return self.net.linear(f"{name}.o_proj", y, x.shape[-1], bias=False)

    def _add_input(self, name: str, *shape: int) -> Tensor:
        return self.net.input(Tensor(name, shape, "fp16"))

    def _rotate(self, name: str, x: Tensor) -> Tensor:
        return self.net.op(name, "rotary_embedding", {"x": x} | self.angles)

    def _write_cache(self, name: str, new: Tensor) -> Tensor:
        if self.context is not None:
            cache = self._add_input(f"{name}_cache", *new.shape[:2], self.context, self.depth)
            new = self.net.op(f"{name}_update", "cache_update", {"x": cache, "update": new}, axis=2)
        self.caches.append(new)
        return new


def _add_layer(net: Net, name: str, x: Tensor, attention: _Attention, ffn: int) -> Tensor:
    y = attention(f"{name}.self_attn", net.rms_norm(f"{name}.input_layernorm", x))
    x = net.sum(f"{name}:add_attention", x, y)
    y = net.rms_norm(f"{name}.post_attention_layernorm", x)
    gate = net.linear(f"{name}.mlp.gate_proj", y, ffn, bias=False)
    gate = net.op(f"{name}.mlp.act_fn", "silu", {"x": gate})
    up = net.linear(f"{name}.mlp.up_proj", y, ffn, bias=False)
    y = net.op(f"{name}.mlp:gate", "mul", {"x": gate, "y": up})
    y = net.linear(f"{name}.mlp.down_proj", y, x.shape[-1], bias=False)
    return net.sum(f"{name}:add_mlp", x, y)
