"""The graph of one step of a decoder: its embedding, its layers and its head."""

from collections.abc import Sequence

from placesim.frontends.llm import attention, delta_net, experts, latent_attention
from placesim.frontends.llm.decoder_net import DecoderNet
from placesim.ir import Graph, Tensor
from placesim.ir.decoder import Attention, DeltaNet, Experts, Layer, Mixer

EMBEDDING, LAYERS, SEND = "model.embed_tokens", "model.layers", "send"
"""How the names of the ops start that embed tokens, that are in a layer, and that end a stage.

All other ops belong to the head.
"""
HEAD = "lm_head"


class DecoderBuilder(DecoderNet):
    """A builder of a whole step, or of the part that a pipeline stage runs.

    A prefill gives the last position's logits, and a decode step those of every new token.
    """

    _table: Tensor | None = None
    _per_layer: Tensor | None = None

    def build(
        self, numbers: Sequence[int], *, is_first: bool = True, is_last: bool = True
    ) -> Graph:
        """Return the graph of some layers, after the embedding and before the head if asked."""
        step, decoder = self.step, self.decoder
        if is_first:
            x = self.input(Tensor("input_ids", (step.batch, step.seq), "int32"))
        else:
            x = self.input(
                Tensor("hidden_states", (step.batch, step.seq, decoder.width), self.dtype)
            )
        self.declare_positions([decoder.layers[at].mixer for at in numbers])
        x = self.add_embedding(x) if is_first else x
        for at in numbers:
            name, layer = f"{LAYERS}.{at}", decoder.layers[at]
            self.formats |= {f"{name}.{path}": form for path, form in layer.formats}
            x = self.add_layer(name, x, layer)
            x = self._add_per_layer_input(name, x, at, layer) if self._per_layer else x
        outputs = self.add_head(x) if is_last else [self.collective(SEND, "send", x, 2)]
        return self.graph(decoder.name, [*outputs, *self.results])

    def declare_positions(self, mixers: Sequence[Mixer]) -> None:
        """Declare the angles and the masks that layers share, before any layer's own inputs."""
        for mixer in (each for each in dict.fromkeys(mixers) if isinstance(each, Attention)):
            if mixer.rotated:
                self.find_angles(mixer.rotated)
            if not self.is_fused:
                self.find_mask(self.count_keys(mixer.window))

    def add_embedding(self, ids: Tensor) -> Tensor:
        """Add the lookup of each token, of which a rank finds those in its part of the table."""
        decoder = self.decoder
        self._table = self.weight(f"{EMBEDDING}.weight", decoder.vocab, decoder.width)
        x = self.all_reduce(f"{EMBEDDING}:all_reduce", self.embedding(EMBEDDING, self._table, ids))
        return self.add_other_embeddings(ids, x)

    def add_other_embeddings(self, ids: Tensor, x: Tensor) -> Tensor:
        """Add the learnt positions or the embeddings of each layer, if the model has either."""
        decoder = self.decoder
        if decoder.has_learnt_positions:
            name = f"{EMBEDDING}_positions"
            table = self.weight(f"{name}.weight", decoder.max_context, decoder.width)
            positions = self.input(Tensor("position_ids", ids.shape, "int32"))
            x = self.sum(f"{name}:add", x, self.embedding(name, table, positions))
        if decoder.per_layer_width:
            name, width = f"{EMBEDDING}_per_layer", len(decoder.layers) * decoder.per_layer_width
            own = self.embedding(
                name, self.weight(f"{name}.weight", decoder.per_layer_vocab, width), ids
            )
            own = self.all_reduce(f"{name}:all_reduce", own)
            shape = (*ids.shape, len(decoder.layers), decoder.per_layer_width)
            y = self.reshape(
                f"{name}.projection:layers", self.linear(f"{name}.projection", x, width), shape
            )
            y = self.reshape(f"{name}.norm:joined", self.rms_norm(f"{name}.norm", y), own.shape)
            self._per_layer = self.sum(f"{name}:add", y, own)
        return x

    def add_layer(self, name: str, x: Tensor, layer: Layer) -> Tensor:
        """Add one layer, with its norms where its wiring has them."""
        first, second = f"{name}.input_layernorm", f"{name}.post_attention_layernorm"
        y = x if layer.wiring == "post_norm" else self.norm(first, x)
        mixed = self.add_mixer(name, y, layer.mixer)
        if layer.wiring in ("parallel", "parallel_one_norm"):
            y = self.norm(second, x) if layer.wiring == "parallel" else y
            y = self.sum(f"{name}:add_attention", mixed, self.add_feed_forward(name, y, layer))
            return self.sum(f"{name}:add_mlp", x, self.all_reduce(f"{name}:all_reduce", y))
        mixed = self.all_reduce(f"{name}.self_attn:all_reduce", mixed)
        if layer.wiring != "pre_norm":
            mixed, second = self.norm(second, mixed), f"{name}.pre_feedforward_layernorm"
        x = self.sum(f"{name}:add_attention", x, mixed)
        y = self.add_feed_forward(
            name, x if layer.wiring == "post_norm" else self.norm(second, x), layer
        )
        y = self.all_reduce(f"{name}.mlp:all_reduce", y)
        if layer.mlp and layer.experts:
            y = self._add_experts_beside(name, x, y, layer.experts)
        if layer.wiring != "pre_norm":
            y = self.norm(f"{name}.post_feedforward_layernorm", y)
        return self.sum(f"{name}:add_mlp", x, y)

    def add_mixer(self, layer_name: str, x: Tensor, mixer: Mixer) -> Tensor:
        """Add any kind of attention, whose result is still to be summed over the ranks."""
        if isinstance(mixer, DeltaNet):
            return delta_net.add_delta_net(self, f"{layer_name}.linear_attn", x, mixer)
        if isinstance(mixer, Attention):
            return attention.add_attention(self, f"{layer_name}.self_attn", x, mixer)
        return latent_attention.add_latent_attention(self, f"{layer_name}.self_attn", x, mixer)

    def add_feed_forward(self, layer_name: str, x: Tensor, layer: Layer) -> Tensor:
        """Add a layer's MLP or else its experts, whose result is still to be summed likewise."""
        if layer.mlp:
            return self.mlp(f"{layer_name}.mlp", x, layer.mlp)
        assert layer.experts
        return self.add_experts(f"{layer_name}.mlp", x, layer.experts)

    def add_experts(self, name: str, x: Tensor, spec: Experts) -> Tensor:
        """Add a mixture of experts."""
        return experts.add_experts(self, name, x, spec)

    def add_head(self, x: Tensor) -> Sequence[Tensor]:
        """Add the last norm and the logits, and return what the step gives its host."""
        x = self.norm("model.norm", x)
        if self.step.phase == "prefill":
            x = self.token("lm_head:last", x, self.step.seq - 1)
        return [self.all_gather("lm_head:all_gather", self.add_logits(x))]

    def add_logits(self, x: Tensor) -> Tensor:
        """Add the logits of this rank's part of the vocabulary."""
        decoder = self.decoder
        if decoder.is_tied and self._table:
            shape = (*x.shape[:-1], decoder.vocab)
            return self.op("lm_head", "linear", {"x": x, "weight": self._table}, shape)
        self.formats |= {"lm_head": decoder.head_format} if decoder.head_format else {}
        return self.linear("lm_head", x, decoder.vocab, decoder.has_head_bias)

    def _add_experts_beside(self, name: str, x: Tensor, dense: Tensor, spec: Experts) -> Tensor:
        """Return the sum of an MLP's result and that of experts, each under norms of its own."""
        dense = self.norm(f"{name}.post_feedforward_layernorm_1", dense)
        y = self.add_experts(
            f"{name}.mlp", self.norm(f"{name}.pre_feedforward_layernorm_2", x), spec
        )
        y = self.all_reduce(f"{name}.mlp.experts:all_reduce", y)
        return self.sum(
            f"{name}:add_experts", dense, self.norm(f"{name}.post_feedforward_layernorm_2", y)
        )

    def _add_per_layer_input(self, name: str, x: Tensor, at: int, layer: Layer) -> Tensor:
        """Add the block in which a layer gates its own embedding of the token."""
        assert self._per_layer and layer.mlp  # noqa: PT018
        width = self.decoder.per_layer_width
        own = self.slice(f"{name}:own_embedding", self._per_layer, 2, at * width, width)
        y = self.linear(f"{name}.per_layer_input_gate", x, width)
        y = self.activate(f"{name}.per_layer_input_gate:activate", y, layer.mlp.activation)
        y = self.linear(
            f"{name}.per_layer_projection", self.multiply(f"{name}:gate", y, own), x.shape[-1]
        )
        return self.sum(f"{name}:add_own", x, self.norm(f"{name}.post_per_layer_input_norm", y))
