"""The table of architectures, by a config's `model_type`.

An entry says how a type differs from Llama. The facts are those of the model and config classes of
Hugging Face's transformers 5.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from placesim.ir.decoder import Wiring


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelType:
    """What a config does not say of an architecture, as its model's code decides it."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The values of the keys that a config may leave out."""
    expected: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    """The keys that would change the work, each with the values that do not."""
    ignored: tuple[str, ...] = ()
    """Keys that its configs have, and that its model's code never reads."""
    norm: Literal["rms_norm", "layer_norm"] = "rms_norm"
    wiring: Wiring | Literal["by_falcon_keys"] = "pre_norm"
    attention: Literal["grouped", "latent", "indexed_latent"] = "grouped"
    biases: Literal["none", "by_keys", "qkv", "qkv_by_key", "all", "all_by_key"] = "by_keys"
    """'by_keys' stands for `attention_bias` and `mlp_bias`."""
    qk_norm: Literal["head", "projection"] | None = None
    pattern: Literal["full", "sliding", "late_sliding", "sliding_runs", "linear_runs"] = "full"
    """Its layers' kinds, unless the config lists them. A run ends with full attention."""
    positions: Literal["rotary", "learnt"] = "rotary"
    is_gated: bool = True
    experts: Literal["none", "all_layers", "by_step", "after_dense", "beside_mlp"] = "none"
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    features: frozenset[str] = frozenset()
    """Any of attention_gate, expert_bias, gemma4, head_bias, shared_gate and sinks."""


def _vary(base: ModelType, defaults: Mapping[str, Any] | None = None, **changes: Any) -> ModelType:
    return replace(base, defaults={**base.defaults, **(defaults or {})}, **changes)


_LLAMA = ModelType(defaults={"max_position_embeddings": 2048, "hidden_act": "silu"})
_MISTRAL = _vary(
    _LLAMA,
    {"max_position_embeddings": 131072, "num_key_value_heads": 8},
    biases="none",
    pattern="sliding",
)
_QWEN2 = _vary(
    _LLAMA,
    {"max_position_embeddings": 32768, "max_window_layers": 28},
    biases="qkv",
    pattern="late_sliding",
)
_QWEN3 = _vary(
    _QWEN2, {"head_dim": 128}, biases="by_keys", qk_norm="head", expected={"use_qk_norm": (True,)}
)
_QWEN3_MOE = _vary(_QWEN3, {"head_dim": None, "max_window_layers": 0}, experts="by_step")
_QWEN3_5 = _vary(
    _QWEN3,
    {"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4}
    | {"linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    pattern="linear_runs",
    expected={"attn_output_gate": (True,)},
    features=frozenset({"attention_gate", "shared_gate"}),
)
_PHI3 = _vary(_LLAMA, {"max_position_embeddings": 4096}, biases="none", pattern="sliding")
_GEMMA = ModelType(
    defaults={"max_position_embeddings": 8192, "hidden_act": "gelu_pytorch_tanh"}
    | {"head_dim": 256, "tie_word_embeddings": True},
    expected={"use_bidirectional_attention": (False, "vision")},
)
_GEMMA2 = _vary(
    _GEMMA,
    {"sliding_window": 4096, "sliding_window_pattern": 2},
    wiring="sandwich",
    pattern="sliding_runs",
    ignored=("sliding_window_size",),
)
# Google's configs of Gemma 3 leave out every key that has its default.
_GEMMA3 = _vary(
    _GEMMA2,
    {"max_position_embeddings": 131072, "sliding_window_pattern": 6, "vocab_size": 262208}
    | {"num_attention_heads": 8, "num_key_value_heads": 4},
    qk_norm="head",
)
_GEMMA4 = _vary(
    _GEMMA3,
    {"vocab_size": 262144, "sliding_window": 512, "global_head_dim": 512}
    | {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144},
    experts="beside_mlp",
    features=frozenset({"gemma4"}),
)
_DEEPSEEK_V2 = _vary(
    _LLAMA,
    {"q_lora_rank": 1536, "n_shared_experts": 2},
    attention="latent",
    biases="none",
    experts="after_dense",
    expected={"moe_layer_freq": (1,)},
    ignored=("head_dim", "num_key_value_heads", "qk_head_dim"),
)
_DEEPSEEK_V3 = _vary(
    _DEEPSEEK_V2, {"first_k_dense_replace": 3, "n_shared_experts": 1}, scoring="sigmoid"
)
_OLMO2 = _vary(_LLAMA, wiring="post_norm", qk_norm="projection")

MODEL_TYPES: dict[str, ModelType] = {
    "llama": _LLAMA,
    "granite": _LLAMA,
    "smollm3": _vary(
        _LLAMA,
        {"max_position_embeddings": 32768, "tie_word_embeddings": True}
        | {"no_rope_layer_interval": 4},
        expected={"use_sliding_window": (False,)},
    ),
    "mistral": _vary(_MISTRAL, {"sliding_window": 4096}),
    "ministral": _vary(_MISTRAL, {"sliding_window": 4096}),
    "ministral3": _vary(_MISTRAL, {"max_position_embeddings": 262144, "head_dim": 128}),
    "mixtral": _vary(_MISTRAL, experts="all_layers"),
    **dict.fromkeys(("qwen2", "qwen2_vl", "qwen2_5_vl"), _QWEN2),
    "qwen2_moe": _vary(
        _QWEN2,
        experts="by_step",
        expected={"use_sliding_window": (False,), "qkv_bias": (True,)},
        features=frozenset({"shared_gate"}),
    ),
    **dict.fromkeys(("qwen3", "qwen3_vl"), _QWEN3),
    **dict.fromkeys(("qwen3_moe", "qwen3_vl_moe"), _QWEN3_MOE),
    "qwen3_5": _QWEN3_5,
    **dict.fromkeys(("qwen3_next", "qwen3_5_moe"), _vary(_QWEN3_5, experts="by_step")),
    "phi": _vary(
        _LLAMA,
        {"hidden_act": "gelu_new", "partial_rotary_factor": 0.5},
        norm="layer_norm",
        wiring="parallel_one_norm",
        biases="all",
        is_gated=False,
        features=frozenset({"head_bias"}),
    ),
    "phi3": _PHI3,
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3": _GEMMA3,
    "gemma4": _GEMMA4,
    "falcon": ModelType(
        defaults={"max_position_embeddings": 2048, "hidden_act": "gelu"}
        | {"tie_word_embeddings": True, "multi_query": True, "parallel_attn": True},
        norm="layer_norm",
        wiring="by_falcon_keys",
        biases="all_by_key",
        is_gated=False,
        ignored=("num_key_value_heads",),
    ),
    "gpt2": ModelType(
        defaults={"max_position_embeddings": 1024, "hidden_act": "gelu_new"}
        | {"tie_word_embeddings": True},
        norm="layer_norm",
        biases="all",
        positions="learnt",
        is_gated=False,
    ),
    "gpt_oss": _vary(
        _LLAMA,
        {"max_position_embeddings": 131072, "head_dim": 64, "attention_bias": True}
        | {"sliding_window": 128, "sliding_window_pattern": 2},
        pattern="sliding_runs",
        experts="all_layers",
        features=frozenset({"expert_bias", "sinks"}),
    ),
    "olmo2": _OLMO2,
    "olmo3": _vary(
        _OLMO2, {"sliding_window": 4096, "sliding_window_pattern": 4}, pattern="sliding_runs"
    ),
    "deepseek_v2": _DEEPSEEK_V2,
    **dict.fromkeys(("deepseek_v3", "kimi_k2"), _DEEPSEEK_V3),
    "deepseek_v32": _vary(_DEEPSEEK_V3, attention="indexed_latent"),
    "glm4_moe": _vary(
        _LLAMA,
        {"max_position_embeddings": 131072, "partial_rotary_factor": 0.5, "use_qk_norm": False}
        | {"first_k_dense_replace": 1, "n_shared_experts": 1},
        biases="qkv_by_key",
        qk_norm="head",
        experts="after_dense",
        scoring="sigmoid",
    ),
    "minimax_m2": _vary(
        _LLAMA,
        {"max_position_embeddings": 196608, "head_dim": 128},
        biases="none",
        qk_norm="projection",
        experts="all_layers",
        scoring="sigmoid",
        expected={"use_qk_norm": (True,), "qk_norm_type": ("per_layer",)},
    ),
}
"""The text model of a multimodal type has that type's name, with or without '_text'."""

# The text model of a multimodal config is saved without the keys that have their defaults.
NESTED_DEFAULTS: dict[str, dict[str, int]] = {
    name: {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
    | {"intermediate_size": ffn, "vocab_size": 32000}
    for name, ffn in (("llama", 11008), ("mistral", 14336))
}
