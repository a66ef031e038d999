"""The sizes of Meta's Llamas, whose graphs are those that a config of such a model gives."""

from placesim.errors import PlacesimError
from placesim.frontends.llm.steps import build_stage, read_step
from placesim.frontends.net import check_transformer
from placesim.ir import Graph
from placesim.ir.decoder import Attention, Decoder, Layer, LlmSource, Mlp
from placesim.on_demand import evolve

_COLUMNS = ("layers", "width", "heads", "kv_heads", "ffn", "vocab")
# Llama 3 is from `sku_list.py` in Meta's llama-models, and Llama 2 from `LlamaConfig`'s defaults.
_ROWS = {
    "3.2-1b": (16, 2048, 32, 8, 8192, 128256),
    "3.2-3b": (28, 3072, 24, 8, 8192, 128256),
    "3.1-8b": (32, 4096, 32, 8, 14336, 128256),
    "2-7b": (32, 4096, 32, 32, 11008, 32000),
}
SIZES = {variant: dict(zip(_COLUMNS, row, strict=True)) for variant, row in _ROWS.items()}
_TIED = ("3.2-1b", "3.2-3b")
_MAX_CONTEXTS = {"2-7b": 4096}
_USUAL_MAX_CONTEXT = 131072


def decoder(
    name: str,
    *,
    variant: str,
    layers: int,
    width: int,
    heads: int,
    kv_heads: int,
    ffn: int,
    vocab: int,
    **step_sizes: int,
) -> Graph:
    """Return the graph of a decode step, or without a `context` a prefill, of any length."""
    check_transformer(layers, width, heads)
    if heads % kv_heads:
        raise PlacesimError(f"kv_heads={kv_heads} does not divide heads={heads}")
    if (size := width // heads) % 2:
        raise PlacesimError(f"width / heads is {size}, but rotation needs an even number")
    layer = Layer(
        mixer=Attention(heads=heads, kv_heads=kv_heads, size=size, rotated=size),
        mlp=Mlp(width=ffn, activation="silu"),
    )
    model = Decoder(
        name=name,
        model_type="llama",
        vocab=vocab,
        width=width,
        layers=(layer,) * layers,
        max_context=max(_MAX_CONTEXTS.get(variant, _USUAL_MAX_CONTEXT), *step_sizes.values()),
        is_tied=variant in _TIED,
    )
    step = read_step(model, "decode" if "context" in step_sizes else "prefill", step_sizes)
    return evolve(build_stage(model, step), llm=LlmSource(model, step))
