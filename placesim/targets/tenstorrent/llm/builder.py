"""The graph of one step, as tt-transformers' model.py, decoder.py and lm_head.py run it."""

from collections.abc import Sequence

from placesim.frontends.llm.builder import EMBEDDING
from placesim.integers import ceil_div
from placesim.ir import Graph, Tensor
from placesim.ir.decoder import Attention, DeltaNet, Experts, LatentAttention, Layer, Mixer
from placesim.on_demand import evolve
from placesim.targets.tenstorrent.llm import attention, delta_net, experts, latent_attention
from placesim.targets.tenstorrent.llm.heads import HeadsNet
from placesim.targets.tenstorrent.llm.precision import BFP8
from placesim.targets.tenstorrent.llm.ttnn_net import list_core_counts
from placesim.targets.tenstorrent.storage import DRAM, TILE

# get_lm_head_max_columns_per_device: for each core on Wormhole, and by the chips on Blackhole.
_HEAD_COLUMNS_A_CORE = 668
_BLACKHOLE_HEAD_COLUMNS, _BLACKHOLE_HEAD_COLUMNS_OF = 16032, {4: 4008, 8: 1002}
_MOST_HEAD_PARTS = 64


class TtBuilder(HeadsNet):
    """A builder of one chip's calls in one step."""

    _mlp_width = 0

    def build(
        self, numbers: Sequence[int], *, is_first: bool = True, is_last: bool = True
    ) -> Graph:
        graph = super().build(numbers, is_first=is_first, is_last=is_last)
        return evolve(graph, needs_conversion=False)

    def declare_positions(self, mixers: Sequence[Mixer]) -> None:
        for mixer in dict.fromkeys(mixers):
            if isinstance(mixer, Attention) and mixer.rotated:
                self.find_angles(mixer.size)
            elif isinstance(mixer, LatentAttention):
                self.find_angles(mixer.rotated)

    def add_embedding(self, ids: Tensor) -> Tensor:
        """Add the lookup in a chip's columns of the table, which the head never shares."""
        vocab, width = self.decoder.vocab * self.mesh.across, self.residual_width
        operands = {"x": self.weight(f"{EMBEDDING}.weight", vocab, width), "indices": ids}
        shape, layout = (1, self.rows, width), self.choose_layout(width)
        x = self.call(EMBEDDING, "gather", operands, shape, layout, axis=0)
        return self.add_other_embeddings(ids, x)

    def add_layer(self, name: str, x: Tensor, layer: Layer) -> Tensor:
        self._mlp_width = layer.mlp.width if layer.mlp else 0
        return super().add_layer(name, x, layer)

    def add_mixer(self, layer_name: str, x: Tensor, mixer: Mixer) -> Tensor:
        x = self.gather(f"{layer_name}:attention_input", x)
        if isinstance(mixer, DeltaNet):
            y = delta_net.add_delta_net(self, f"{layer_name}.linear_attn", x, mixer)
        elif isinstance(mixer, Attention):
            y = attention.add_attention(self, f"{layer_name}.self_attn", x, mixer)
        else:
            y = latent_attention.add_latent_attention(self, f"{layer_name}.self_attn", x, mixer)
        if self._mlp_width:
            self.next_cores = self.count_shared_cores(self.input_width, self._mlp_width)
        return y

    def add_feed_forward(self, layer_name: str, x: Tensor, layer: Layer) -> Tensor:
        x, self.next_cores = self.gather(f"{layer_name}:mlp_input", x, self.next_cores), 0
        return super().add_feed_forward(layer_name, x, layer)

    def add_experts(self, name: str, x: Tensor, spec: Experts) -> Tensor:
        return experts.add_experts(self, name, self.gather(f"{name}:input", x), spec)

    def add_head(self, x: Tensor) -> Sequence[Tensor]:
        """Add the logits of one tile of rows. A decode step gathers them, in rows, for the host."""
        if not self.is_one_tile:
            x = self.slice("lm_head:last", x, 1, self.rows - TILE, TILE)
            self.rows, self.is_one_tile = TILE, True
        depth, vocab, chips = self.input_width, self.decoder.vocab, self.mesh.across
        cores = self.next_cores = list_core_counts(depth // TILE, self.setup.grid)[0]
        most = _HEAD_COLUMNS_A_CORE * cores
        if self.mesh.is_blackhole:
            most = _BLACKHOLE_HEAD_COLUMNS_OF.get(chips, _BLACKHOLE_HEAD_COLUMNS)
        config = self.shard_weights(depth, vocab, cores, DRAM)
        config += f" splits:{min(ceil_div(vocab, most), _MOST_HEAD_PARTS)}"
        self.formats |= {"lm_head": form} if (form := self.decoder.head_format) else {}
        y = self.project("lm_head", self.norm("model.norm", x), vocab, BFP8, config, BFP8)
        y = self.exchange("lm_head:all_reduce", "all_reduce", y, self.mesh.down)
        if not self.is_decode:
            return [y]
        y = self.exchange("lm_head:all_gather", "all_gather", y, chips, vocab * chips)
        return [self.call("lm_head:untilize", "relayout", {"x": y}, None, "row_major")]
