"""The architecture of a language model, the steps that it runs, and its split over chips."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple


@dataclass(frozen=True, slots=True, kw_only=True)
class Attention:
    """Softmax attention, in which each key and value head serves a group of query heads."""

    heads: int
    kv_heads: int
    size: int
    """The values in one head."""
    rotated: int
    """How many of them take a rotary embedding."""
    window: int = 0
    """The keys that a query sees, or 0 for all."""
    has_bias: bool = False
    has_output_bias: bool = False
    qk_norm: Literal["head", "projection"] | None = None
    """Whether queries and keys are normalised head by head, or over all of their heads."""
    has_value_norm: bool = False
    has_gate: bool = False
    """The query projection also gives a gate for the result."""
    has_sinks: bool = False
    uses_keys_as_values: bool = False
    shares_cache: bool = False
    """It has no keys or values of its own, and reads those of the last such layer that has."""

    @property
    def cache_width(self) -> int:
        """The values that each token adds to the cache."""
        return 0 if self.shares_cache else 2 * self.kv_heads * self.size


class Indexer(NamedTuple):
    """DeepSeek's lightning indexer, which picks the `top_k` keys that a query attends to."""

    heads: int
    size: int
    top_k: int


@dataclass(frozen=True, slots=True, kw_only=True)
class LatentAttention:
    """Multi-head latent attention, whose cache holds one compressed vector for all heads."""

    heads: int
    query_rank: int
    """The width that queries are compressed to, or 0 if they are projected directly."""
    kv_rank: int
    unrotated: int
    rotated: int
    value_size: int
    indexer: Indexer | None = None

    @property
    def cache_width(self) -> int:
        """The values that each token adds to the cache."""
        return self.kv_rank + self.rotated + (self.indexer.size if self.indexer else 0)


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaNet:
    """Gated DeltaNet, a linear attention whose state does not grow with the context."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    kernel: int
    """The length of the convolution over its queries, keys and values."""
    state_dtype: str

    @property
    def conv_width(self) -> int:
        """The channels of its queries, keys and values together."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


Mixer = Attention | LatentAttention | DeltaNet


@dataclass(frozen=True, slots=True, kw_only=True)
class Mlp:
    """A feed-forward block."""

    width: int
    activation: str
    """An operator, or 'gelu_tanh'."""
    is_gated: bool = True
    has_bias: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Experts:
    """A mixture of `count` gated MLPs, of which a router picks `chosen` for each token."""

    count: int
    chosen: int
    expert: Mlp
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    shared: Mlp | None = None
    """The experts that every token goes through, as one MLP."""
    gates_shared: bool = False
    scales_router: bool = False
    """The router has a learnt scale for its input and for each expert."""


class WeightFormat(NamedTuple):
    """How a checkpoint stores a quantised matrix."""

    name: str
    bits: int
    group: int = 0
    """The values that share a scale, or 0 for a whole row."""
    scale_bits: int = 16
    """The size of a group's scale, with any zero point."""
    activation_bits: int = 16


Wiring = Literal["pre_norm", "post_norm", "sandwich", "parallel", "parallel_one_norm"]
"""Where a layer's norms stand. In the last two, the mixer and the MLP read the same input."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Layer:
    """One layer of a decoder. It has an MLP, experts, or both side by side."""

    mixer: Mixer
    mlp: Mlp | None = None
    experts: Experts | None = None
    wiring: Wiring = "pre_norm"
    formats: tuple[tuple[str, WeightFormat], ...] = ()
    """The format of each quantised module, by its path within the layer."""


class Split(NamedTuple):
    """The degrees of tensor, pipeline and expert parallelism.

    Experts are dealt out over the chips of a stage. Where `ep` exceeds `tp`, attention is data
    parallel: each group of `tp` chips has its own part of the batch.
    """

    tp: int = 1
    pp: int = 1
    ep: int = 1

    @property
    def dp(self) -> int:
        """The groups of chips that each attend to their own users."""
        return max(self.ep // self.tp, 1)

    @property
    def chips(self) -> int:
        """The chips that hold one copy of the model."""
        return self.pp * max(self.tp, self.ep)


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """A decoder-only language model, or under a `split` the part of each layer that a rank has."""

    name: str
    model_type: str
    vocab: int
    width: int
    layers: tuple[Layer, ...]
    max_context: int
    """The most positions that it was made for."""
    dtype: str = "fp16"
    norm: Literal["rms_norm", "layer_norm"] = "rms_norm"
    is_tied: bool = False
    """The head multiplies by the embedding table."""
    has_head_bias: bool = False
    has_learnt_positions: bool = False
    per_layer_width: int = 0
    """The width of the embedding of each token that every layer has of its own, as in Gemma 4."""
    per_layer_vocab: int = 0
    head_format: WeightFormat | None = None
    kv_bits: int | None = None
    """The width that the checkpoint asks its cache to be quantised to."""
    split: Split = Split()  # noqa: RUF009

    @cached_property
    def distinct_layers(self) -> tuple[Layer, ...]:
        """The first layer of each kind."""
        return tuple(dict.fromkeys(self.layers))

    @property
    def weight_format(self) -> WeightFormat | None:
        """The format of the narrowest quantised matrices, if the checkpoint has any."""
        formats = {each for layer in self.distinct_layers for _, each in layer.formats}
        return min(formats, key=lambda each: (each.bits, each.name), default=None)

    @property
    def has_experts(self) -> bool:
        """Whether any layer is a mixture of experts."""
        return any(layer.experts for layer in self.distinct_layers)


class Step(NamedTuple):
    """One forward pass, of `seq` new tokens for each of `batch` sequences."""

    phase: Literal["prefill", "decode"]
    batch: int
    seq: int
    context: int | None
    """The positions in the cache, the new ones included. A prefill may run without a cache."""

    @property
    def tokens(self) -> int:
        """The new tokens of all sequences."""
        return self.batch * self.seq


class LlmSource(NamedTuple):
    """What the graph of a language model was built from."""

    decoder: Decoder
    """The whole model."""
    step: Step
    split: Split | None = None
    """None where the user has asked for none."""
    stage: int = 0
    """The pipeline stage that the graph is of, from 0."""
    notes: tuple[str, ...] = ()
    """What of the config is not in the decoder."""
