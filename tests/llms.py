"""Small configs of each design of language model."""

import json

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 1024,
    "max_position_embeddings": 4096,
}
# The sizes of Meta's Llama-3.1-8B.
LLAMA_8B = LLAMA | {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
_LATENT = {
    **_ROUTED,
    **{"n_routed_experts": 8, "n_shared_experts": 2, "first_k_dense_replace": 1},
    **{"n_group": 1, "topk_group": 1, "num_key_value_heads": 8, "kv_lora_rank": 64},
    **{"q_lora_rank": 96, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 64},
}
_LINEAR = {
    **{"num_hidden_layers": 4, "head_dim": 128, "linear_key_head_dim": 32},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_value_head_dim": 64},
}
_SHARED = {**_ROUTED, "num_experts": 8, "shared_expert_intermediate_size": 192}
_GEMMA4 = {
    **{"num_hidden_layers": 4, "head_dim": 32, "global_head_dim": 64, "sliding_window": 256},
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_DIFFERENCES = {
    "llama": {},
    "llama with biases": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "granite": {},
    "smollm3": {"num_hidden_layers": 4, "pad_token_id": 0},
    "mistral": {"head_dim": 64, "sliding_window": 32},
    "ministral": {"head_dim": 32},
    "ministral3": {},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": {},
    "qwen2_moe": _SHARED,
    "qwen3": {},
    "qwen3_moe": {**_ROUTED, "num_experts": 8, "mlp_only_layers": [0]},
    "qwen3_next": _LINEAR | _SHARED,
    "qwen3_5_text": _LINEAR,
    "qwen3_5_moe_text": _LINEAR | _SHARED,
    "phi": {},
    "phi3": {"pad_token_id": 0},
    "gemma": {},
    "gemma2": {},
    "gemma3_text": {"num_hidden_layers": 6},
    "gemma4_text": _GEMMA4
    | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 1024}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_text with experts": _GEMMA4
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 64},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "olmo2": {},
    "olmo3": {"num_hidden_layers": 4},
    "deepseek_v2": _LATENT | {"q_lora_rank": None},
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT | {"index_n_heads": 4, "index_head_dim": 64, "index_topk": 128},
    "glm4_moe": {**_ROUTED, "n_routed_experts": 8, "use_qk_norm": True, "attention_bias": True},
    "minimax_m2": {"num_local_experts": 8, "num_experts_per_tok": 2},
}
_FALCON = {"model_type": "falcon", "num_hidden_layers": 2, "hidden_size": 256, "vocab_size": 1024}
CONFIGS = {
    **{
        name: LLAMA | {"model_type": name.partition(" ")[0]} | own
        for name, own in _DIFFERENCES.items()
    },
    "falcon": _FALCON | {"num_attention_heads": 8},
    "falcon with groups": _FALCON
    | {"num_attention_heads": 8, "num_kv_heads": 2, "new_decoder_architecture": True},
    "gpt2": {"model_type": "gpt2", "n_layer": 2, "n_embd": 256, "n_head": 8, "vocab_size": 1024},
}
DESIGNS = ("llama", "gemma4_text", "gpt2", "gpt_oss", "qwen3_next", "deepseek_v32")
"""One config for each way in which a layer is built."""


def save_config(folder, config, name="model.config.json"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(config, indent=2))
    return path
