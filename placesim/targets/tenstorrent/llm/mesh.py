"""The meshes of chips that tt-transformers runs on, and each chip's part of a model."""

from dataclasses import replace
from math import gcd
from typing import NamedTuple

from placesim.frontends.llm import sharding
from placesim.integers import ceil_div, round_up
from placesim.ir.decoder import Attention, Decoder, Layer, Mlp, Split
from placesim.targets.tenstorrent.storage import TILE, largest_divisor

GALAXY, MIXTRAL = 32, "mixtral"
SIDE = 8
"""The cores along each side of the square that most programs keep to, on Blackhole too."""
LONGEST_SIDE = 8
"""The most chips in a row of a mesh."""
_MOST_SHARD_TILES = 64
_MESH_SIZES = (1, 2, 4, 8, GALAXY)
# The architectures of the models that model_config.py names.
_MODEL_TYPES = ("llama", "mistral", MIXTRAL, "qwen2", "qwen3", "phi3", "gemma3")
# default_padded_cores of model_config.py, by the MLP's width in Qwen2.5's 7B, 32B and 72B.
_QWEN2_MLP_CORES = {18944: 16, 27648: 16, 29568: 32}


class Mesh(NamedTuple):
    """The chips of one stage of tensor parallelism."""

    across: int
    """The chips that share out the heads and the columns of an MLP."""
    down: int
    """The chips that share out the model's width and the users. Only a Galaxy has several."""
    is_blackhole: bool
    links: int

    def is_ring(self, chips: int) -> bool:
        """Return whether so many chips are cabled as a ring, as ccl_topology has it."""
        return chips >= (4 if self.is_blackhole and self.down == 1 else LONGEST_SIDE)


def is_supported(decoder: Decoder) -> bool:
    """Return whether tt-transformers has code for a model's architecture."""
    return decoder.model_type in _MODEL_TYPES


def find_shape(decoder: Decoder, split: Split) -> tuple[int, int]:
    """Return the chips across and down a mesh. A Galaxy has 8 by 4, and any other is a row."""
    if split.tp == GALAXY and is_supported(decoder) and not decoder.has_experts:
        return LONGEST_SIDE, GALAXY // LONGEST_SIDE
    return split.tp, 1


def explain_impossible(decoder: Decoder, split: Split) -> str | None:
    """Return why a model cannot be split in some way, or None if it can.

    An architecture that the stack lacks is held only to its own sizes.
    """
    across, _ = find_shape(decoder, split)
    cause = sharding.explain_impossible(decoder, split._replace(tp=across))
    if cause or not is_supported(decoder):
        return cause
    if split.tp not in _MESH_SIZES:
        return f"tt-transformers has no mesh of {split.tp} chips"
    mixer = decoder.layers[0].mixer
    if isinstance(mixer, Attention) and mixer.kv_heads % across:
        return f"tt-transformers copies no KV head, and the model has {mixer.kv_heads}"
    return None


def shard(decoder: Decoder, split: Split) -> Decoder:
    """Return one chip's part of each layer, padded to whole tiles."""
    across, _ = find_shape(decoder, split)
    rank = sharding.shard(decoder, split._replace(tp=across))
    width = _pad_width(rank.width, rank.width)

    def pad_mlp(mlp: Mlp) -> Mlp:
        cores = _QWEN2_MLP_CORES.get(mlp.width * across, 1) if decoder.model_type == "qwen2" else 1
        return replace(mlp, width=_pad_width(round_up(mlp.width, cores * TILE), width))

    def pad(layer: Layer) -> Layer:
        mixer, experts = layer.mixer, layer.experts
        if isinstance(mixer, Attention):
            mixer = replace(mixer, size=round_up(mixer.size, TILE))
        if experts:
            shared = experts.shared and pad_mlp(experts.shared)
            expert = replace(experts.expert, width=round_up(experts.expert.width, TILE))
            experts = replace(experts, expert=expert, shared=shared)
        return replace(layer, mixer=mixer, mlp=layer.mlp and pad_mlp(layer.mlp), experts=experts)

    padded = {layer: pad(layer) for layer in rank.distinct_layers}
    layers = tuple(map(padded.__getitem__, rank.layers))
    vocab = round_up(rank.vocab, TILE)
    return replace(rank, layers=layers, width=width, vocab=vocab, split=split)


def _pad_width(width: int, other: int) -> int:
    """Return one side of a matrix, padded if so few cores share both that shards would fill L1."""
    sides = ceil_div(width, TILE), ceil_div(other, TILE)
    shard_tiles = max(sides) // largest_divisor(gcd(*sides), SIDE * SIDE)
    return round_up(width, 2 * SIDE * TILE) if shard_tiles > _MOST_SHARD_TILES else width
