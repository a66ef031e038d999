"""Read the layers of a decoder from a config's keys."""

from dataclasses import replace

from placesim.errors import PlacesimError
from placesim.frontends.llm.keys import Keys
from placesim.frontends.llm.model_types import ModelType
from placesim.frontends.net import MOST_LAYERS
from placesim.ir.decoder import (
    Attention,
    DeltaNet,
    Experts,
    Indexer,
    LatentAttention,
    Layer,
    Mixer,
    Mlp,
    Wiring,
)

_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "gelu": "gelu",
    "relu": "relu",
}
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_CHOSEN_COUNTS = ("num_experts_per_tok", "experts_per_token", "top_k_experts")
_MLP_RATIO = 4


class LayerReader:
    """A reader of each layer of one config. The keys have the spellings of several model types."""

    def __init__(self, keys: Keys, model_type: ModelType, dtype: str) -> None:
        self.keys, self.type, self.dtype = keys, model_type, dtype
        self.width = keys.count("hidden_size", "n_embd", "n_embed")
        self.count = keys.count("num_hidden_layers", "n_layer", most=MOST_LAYERS)
        self.heads = keys.count("num_attention_heads", "n_head")
        self.activation = _ACTIVATIONS[
            keys.choice(
                _ACTIVATIONS, "hidden_activation", "hidden_act", "activation_function", "activation"
            )
        ]
        self.has_qkv_bias, self.has_output_bias, self.has_mlp_bias = self._read_biases()
        self.is_gemma4 = "gemma4" in model_type.features
        shared = keys.count("num_kv_shared_layers", default=0, least=0) if self.is_gemma4 else 0
        self.first_sharing = self.count - shared

    def read_all(self) -> tuple[Layer, ...]:
        """Return every layer, with one object for all that are equal."""
        kinds, wiring, has_experts = self._list_kinds(), self._read_wiring(), self._find_experts()
        if not set(kinds) <= set(kinds[: max(self.first_sharing, 0)]):
            raise self.keys.refuse("num_kv_shared_layers", "some layers have no cache to share")
        distinct: dict[Layer, Layer] = {}
        layers = []
        for at, kind in enumerate(kinds):
            has_mlp = not has_experts[at] or self.type.experts == "beside_mlp"
            layer = Layer(
                mixer=self._read_mixer(at, kind),
                mlp=self._read_mlp(at) if has_mlp else None,
                experts=self._read_experts() if has_experts[at] else None,
                wiring=wiring,
            )
            layers.append(distinct.setdefault(layer, layer))
        self.keys.get("intermediate_size")  # Experts may have taken the place of every MLP.
        return tuple(layers)

    def _read_biases(self) -> tuple[bool, bool, bool]:
        """Return whether the projections into attention, the one out of it and the MLP have any."""
        match self.type.biases:
            case "by_keys":
                has_bias = self.keys.flag("attention_bias")
                return has_bias, has_bias, self.keys.flag("mlp_bias")
            case "qkv_by_key":
                return self.keys.flag("attention_bias"), False, False
            case "all_by_key":
                return (has_bias := self.keys.flag("bias")), has_bias, has_bias
            case other:
                return other != "none", other == "all", other == "all"

    def _read_wiring(self) -> Wiring:
        if self.type.wiring != "by_falcon_keys":
            return self.type.wiring
        is_new = self.keys.flag("new_decoder_architecture")
        if not (self.keys.flag("parallel_attn") or is_new):
            return "pre_norm"
        norms = self.keys.count("num_ln_in_parallel_attn", default=2 if is_new else 1, most=2)
        return "parallel" if norms == 2 else "parallel_one_norm"

    def _list_kinds(self) -> list[str]:
        """Return each layer's kind of attention, as `layer_types` lists it or by its pattern."""
        keys, places, other = self.keys, range(self.count), _SLIDING
        has_window = bool(keys.get("sliding_window")) if self.type.pattern != "full" else False
        match self.type.pattern:
            case "sliding":
                is_other = [has_window for _ in places]
            case "late_sliding":
                first = keys.count("max_window_layers", least=0)
                is_used = keys.flag("use_sliding_window") and has_window
                is_other = [is_used and at >= first for at in places]
            case "sliding_runs":
                run = keys.count("sliding_window_pattern", "_sliding_window_pattern")
                is_other = [(at + 1) % run > 0 for at in places]
            case "linear_runs":
                run, other = keys.count("full_attention_interval"), _LINEAR
                is_other = [(at + 1) % run > 0 for at in places]
            case _:
                other = "indexed_attention" if self.type.attention == "indexed_latent" else _FULL
                is_other = [False for _ in places]
        kinds = keys.items("layer_types", str, self.count)[: self.count]
        for at, kind in enumerate(kinds):
            if kind not in (_FULL, other):
                raise PlacesimError(
                    f"{keys.place}layer_types: layer {at} is '{kind[:40]}', which placesim does "
                    "not know of such a model"
                )
        kinds = kinds or [other if each else _FULL for each in is_other]
        return [*kinds[:-1], _FULL] if self.is_gemma4 else kinds

    def _read_mixer(self, at: int, kind: str) -> Mixer:
        if kind == _LINEAR:
            return self._read_delta_net()
        if self.type.attention != "grouped":
            return self._read_latent_attention()
        keys, features = self.keys, self.type.features
        kv_heads, size = self._read_kv_heads(), self._read_head_size()
        is_global = self.is_gemma4 and kind == _FULL
        uses_keys_as_values = is_global and keys.flag("attention_k_eq_v")
        if is_global:
            own = keys.count("num_global_key_value_heads", default=kv_heads)
            kv_heads, size = own if uses_keys_as_values else kv_heads, keys.count("global_head_dim")
        if self.is_gemma4:
            kv_heads, size = self._read_own_sizes(at, kv_heads, size)
        if self.heads % kv_heads:
            raise PlacesimError(
                f"{keys.place}num_key_value_heads: {kv_heads} does not divide {self.heads} heads"
            )
        has_qk_norm = self.type.qk_norm and keys.flag("use_qk_norm", default=True)
        return Attention(
            heads=self.heads,
            kv_heads=kv_heads,
            size=size,
            rotated=self._count_rotated(at, size),
            window=keys.count("sliding_window", most=2**30) if kind == _SLIDING else 0,
            has_bias=self.has_qkv_bias,
            has_output_bias=self.has_output_bias,
            qk_norm=self.type.qk_norm if has_qk_norm else None,
            has_value_norm=self.is_gemma4,
            has_gate="attention_gate" in features,
            has_sinks="sinks" in features,
            uses_keys_as_values=uses_keys_as_values,
            shares_cache=at >= self.first_sharing,
        )

    def _read_kv_heads(self) -> int:
        keys = self.keys
        if self.type.wiring != "by_falcon_keys":
            return keys.count("num_key_value_heads", default=self.heads)
        stated = keys.count("num_kv_heads", "n_head_kv", default=self.heads)
        is_multi_query = keys.flag("multi_query") and not keys.flag("new_decoder_architecture")
        return 1 if is_multi_query else stated

    def _read_head_size(self) -> int:
        if self.keys.get("head_dim") is None and self.width % self.heads:
            raise PlacesimError(
                f"{self.keys.place}num_attention_heads: {self.heads} heads do not divide the "
                f"width of {self.width}, and there is no head_dim"
            )
        return self.keys.count("head_dim", default=self.width // self.heads)

    def _read_own_sizes(self, at: int, kv_heads: int, size: int) -> tuple[int, int]:
        """Return a layer's KV heads and head size, which `per_layer_config` may change."""
        table = self.keys.table("per_layer_config")
        names = [name for name in table.values if name.lstrip("0") == str(at).lstrip("0")]
        own = table.table(*names or [str(at)])
        sizes = (
            own.count("num_key_value_heads", default=kv_heads),
            own.count("head_dim", default=size),
        )
        own.list_unread()
        return sizes

    def _count_rotated(self, at: int, size: int) -> int:
        keys = self.keys
        if self.type.positions == "learnt":
            return 0
        if interval := keys.count("no_rope_layer_interval", default=0):
            listed = keys.items("no_rope_layers", int, self.count)
            if not (listed[at] if listed else (at + 1) % interval):
                return 0
        fraction = keys.number("partial_rotary_factor", 1.0, most=1)
        fraction = keys.table("rope_parameters").number("partial_rotary_factor", fraction, most=1)
        return keys.count("rotary_dim", default=int(size * fraction), most=size) // 2 * 2

    def _read_latent_attention(self) -> LatentAttention:
        keys, indexer = self.keys, None
        if self.type.attention == "indexed_latent":
            indexer = Indexer(*map(keys.count, ("index_n_heads", "index_head_dim", "index_topk")))
        return LatentAttention(
            heads=self.heads,
            query_rank=keys.count("q_lora_rank", default=None if indexer else 0),
            kv_rank=keys.count("kv_lora_rank"),
            unrotated=keys.count("qk_nope_head_dim"),
            rotated=keys.count("qk_rope_head_dim", least=2) // 2 * 2,
            value_size=keys.count("v_head_dim"),
            indexer=indexer,
        )

    def _read_delta_net(self) -> DeltaNet:
        keys = self.keys
        key_heads, value_heads = map(keys.count, ("linear_num_key_heads", "linear_num_value_heads"))
        if value_heads % key_heads:
            raise keys.refuse(
                "linear_num_key_heads", f"it does not divide {value_heads} value heads"
            )
        return DeltaNet(
            key_heads=key_heads,
            value_heads=value_heads,
            key_size=keys.count("linear_key_head_dim"),
            value_size=keys.count("linear_value_head_dim"),
            kernel=keys.count("linear_conv_kernel_dim", least=2),
            state_dtype="fp32" if keys.get("mamba_ssm_dtype") == "float32" else self.dtype,
        )

    def _read_mlp(self, at: int) -> Mlp:
        usual = None if self.type.is_gated else _MLP_RATIO * self.width
        width = self.keys.count("intermediate_size", "ffn_hidden_size", "n_inner", default=usual)
        if self.is_gemma4 and self.keys.flag("use_double_wide_mlp") and at >= self.first_sharing:
            width *= 2
        return Mlp(
            width=width,
            activation=self.activation,
            is_gated=self.type.is_gated,
            has_bias=self.has_mlp_bias,
        )

    def _find_experts(self) -> list[bool]:
        """Return whether each layer has experts."""
        keys, places = self.keys, range(self.count)
        match self.type.experts:
            case "by_step":
                dense = set(keys.items("mlp_only_layers", int))
                step = keys.count("decoder_sparse_step", default=1)
                return [at not in dense and (at + 1) % step == 0 for at in places]
            case "after_dense":
                first = keys.count("first_k_dense_replace", default=0, least=0)
                listed = keys.items("mlp_layer_types", str, self.count)
                if not set(listed) <= {"dense", "sparse"}:
                    raise keys.refuse("mlp_layer_types")
                return [listed[at] == "sparse" if listed else at >= first for at in places]
            case "beside_mlp":
                keys.get("moe_intermediate_size", *_EXPERT_COUNTS, *_CHOSEN_COUNTS)
                return [keys.flag("enable_moe_block")] * self.count
            case other:
                return [other == "all_layers"] * self.count

    def _read_experts(self) -> Experts:
        keys, features = self.keys, self.type.features
        count = keys.count(*_EXPERT_COUNTS)
        width_key = (
            "intermediate_size" if self.type.experts == "all_layers" else "moe_intermediate_size"
        )
        expert = Mlp(
            width=keys.count(width_key, "expert_intermediate_size"),
            activation=self.activation,
            has_bias="expert_bias" in features,
        )
        shared_width = 0
        if self.type.experts == "after_dense":
            shared_width = expert.width * keys.count("n_shared_experts", default=0, least=0)
        elif "shared_gate" in features:
            shared_width = keys.count("shared_expert_intermediate_size", least=0)
        scoring = keys.choice(("softmax", "sigmoid"), "scoring_func", default=self.type.scoring)
        return Experts(
            count=count,
            chosen=keys.count(*_CHOSEN_COUNTS, most=count),
            expert=expert,
            scoring="sigmoid" if scoring == "sigmoid" else "softmax",
            shared=replace(expert, width=shared_width) if shared_width else None,
            gates_shared="shared_gate" in features,
            scales_router=self.is_gemma4,
        )
