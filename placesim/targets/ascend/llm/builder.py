"""The kernels of one step as vllm-ascend launches them: the embedding, the layers and sampling."""

from collections.abc import Sequence

from placesim.frontends.llm.builder import EMBEDDING
from placesim.ir import Tensor
from placesim.ir.decoder import Attention, DeltaNet, Layer, Mixer
from placesim.targets.ascend.llm import attention, delta_net, experts, latent_attention
from placesim.targets.ascend.llm.kernel_net import KernelNet


class VllmBuilder(KernelNet):
    """A builder whose layers hand on a block's result and the residual, which a norm adds up."""

    _residual: Tensor | None = None

    def declare_positions(self, mixers: Sequence[Mixer]) -> None:
        """Declare the residual that the first layer is handed. Rotations look their angles up."""
        if mixers:
            shape = (self.step.batch, self.step.seq, self.decoder.width)
            self._residual = self.input(Tensor("residual", shape, self.dtype))

    def add_embedding(self, ids: Tensor) -> Tensor:
        """Add the lookup. A rank zeroes the tokens that are not in its part of the table."""
        decoder = self.decoder
        self._table = self.weight(f"{EMBEDDING}.weight", decoder.vocab, decoder.width)
        x = self.embedding(EMBEDDING, self._table, ids)
        if self.split_degrees.tp > 1:
            [x] = self.launch(f"{EMBEDDING}:mask", "MaskedFill", "mul", {"x": x}, x.shape)
        return self.add_other_embeddings(ids, self.all_reduce(f"{EMBEDDING}:all_reduce", x))

    def add_layer(self, name: str, x: Tensor, layer: Layer) -> Tensor:
        """Add one layer. Only one with a norm before each block leaves its last add to the next."""
        if layer.wiring not in ("pre_norm", "sandwich") or self.decoder.norm != "rms_norm":
            self._residual = None
            return super().add_layer(name, x, layer)
        reader = f"{name}.self_attn.qkv_proj" if isinstance(layer.mixer, Attention) else None
        y = self._add_norm(f"{name}.input_layernorm", x, reader)
        y = self.all_reduce(f"{name}.self_attn:all_reduce", self.add_mixer(name, y, layer.mixer))
        second = f"{name}.post_attention_layernorm"
        if layer.wiring == "sandwich":
            y, second = self.norm(second, y), f"{name}.pre_feedforward_layernorm"
        reader = f"{name}.mlp.gate_up_proj" if layer.mlp and layer.mlp.is_gated else None
        y = self._add_reduced_feed_forward(name, self._add_norm(second, y, reader), layer)
        if layer.wiring == "sandwich":
            y = self.norm(f"{name}.post_feedforward_layernorm", y)
        return y

    def add_mixer(self, layer_name: str, x: Tensor, mixer: Mixer) -> Tensor:
        """Add any kind of attention, whose result is still to be summed over the ranks."""
        if isinstance(mixer, DeltaNet):
            return delta_net.add_delta_net(self, f"{layer_name}.linear_attn", x, mixer)
        if isinstance(mixer, Attention):
            return attention.add_attention(self, f"{layer_name}.self_attn", x, mixer)
        return latent_attention.add_latent_attention(self, f"{layer_name}.self_attn", x, mixer)

    def add_head(self, x: Tensor) -> Sequence[Tensor]:
        """Add the last norm, the logits and the drawing of a token at a temperature of 1."""
        x = self._add_norm("model.norm", x) if self._residual else self.norm("model.norm", x)
        if self.step.phase == "prefill":
            x = self.token("lm_head:last", x, self.step.seq - 1)
        y = self.all_gather("lm_head:all_gather", self.add_logits(x))
        for kernel, operator in (
            ("Cast", "cast"),
            ("SoftmaxV2", "softmax"),
            ("RealDiv", "real_div"),
        ):
            [y] = self.launch(
                f"lm_head:{operator}", kernel, operator, {"x": y}, y.shape, dtypes=["fp32"]
            )
        return self.launch(
            "lm_head:sample", "ArgMaxV2", "reduce_argmax", {"x": y}, y.shape[:-1], dtypes=["int32"]
        )

    def _add_reduced_feed_forward(self, name: str, x: Tensor, layer: Layer) -> Tensor:
        """Add a layer's MLP, its experts, or both under norms of their own."""
        if not layer.mlp:
            assert layer.experts
            return experts.add_experts(self, f"{name}.mlp", x, layer.experts)
        y = self.all_reduce(f"{name}.mlp:sum_ranks", self.mlp(f"{name}.mlp", x, layer.mlp))
        if not layer.experts:
            return y
        assert self._residual
        y = self.norm(f"{name}.post_feedforward_layernorm_1", y)
        routed = self.norm(f"{name}.pre_feedforward_layernorm_2", self._residual)
        routed = experts.add_experts(self, f"{name}.mlp", routed, layer.experts)
        routed = self.norm(f"{name}.post_feedforward_layernorm_2", routed)
        return self.sum(f"{name}:add_experts", y, routed)

    def _add_norm(self, name: str, x: Tensor, reader: str | None = None) -> Tensor:
        """Add the residual and normalise. For a sole `reader` in int8, the compiler quantises."""
        assert self._residual
        gamma, dtype = self.weight(f"{name}.weight", x.shape[-1]), self.dtype
        if reader and self.engine.is_compiled and self.engine.generation != "310P":
            dtype = self.find_input_dtype(reader)
        y, self._residual = self.launch(
            name,
            "AddRmsNormQuant" if dtype == "int8" else "AddRmsNormBias",
            "rms_norm",
            {"x": x, "gamma": gamma, "residual": self._residual},
            x.shape,
            x.shape,
            dtypes=[dtype],
            axes=(-1,),
        )
        return y
