"""What a decoder's caches and intermediate tensors hold, from its sizes alone."""

from collections.abc import Callable

from placesim.frontends.llm.delta_net import CHUNK
from placesim.frontends.llm.experts import estimate_load
from placesim.integers import ceil_div
from placesim.ir.decoder import Attention, Decoder, DeltaNet, Layer, Mixer, Mlp, Step
from placesim.ir.dtypes import DTYPES

# The residual, its norm, a block's result and their sum.
_STREAMS = 4
# Logits are sampled in fp32, beside their probabilities.
_LOGIT_BYTES = 8
# The chunked rule holds about this many copies of its queries, keys and values.
_DELTA_NET_COPIES = 4


def count_cache_bytes(
    mixer: Mixer, context: int, dtype: str, count_tokens: Callable[[int, int], int]
) -> int:
    """Return one user's cache in one layer. `count_tokens` takes the context and the window."""
    if isinstance(mixer, DeltaNet):
        state = mixer.value_heads * mixer.key_size * mixer.value_size
        history = mixer.conv_width * (mixer.kernel - 1)
        return DTYPES[mixer.state_dtype].size_bytes(state) + DTYPES["fp16"].size_bytes(history)
    window = mixer.window if isinstance(mixer, Attention) else 0
    return DTYPES[dtype].size_bytes(count_tokens(context, window) * mixer.cache_width)


def count_activation_bytes(rank: Decoder, step: Step, *, stores_scores: bool = False) -> int:
    """Return the residual stream of a step with its widest block, or with its logits.

    With `stores_scores`, attention is not fused, so its scores and their softmax are held whole.
    """
    widest = max(
        max(
            _count_mixer_values(each.mixer, step, stores_scores),
            _count_mlp_values(rank, each, step),
        )
        for each in rank.distinct_layers
    )
    stream = step.tokens * (_STREAMS * rank.width + len(rank.layers) * rank.per_layer_width)
    size_bytes = DTYPES[rank.dtype].size_bytes
    logits_bytes = step.batch * rank.vocab * rank.split.tp * _LOGIT_BYTES
    return size_bytes(stream) + max(size_bytes(widest), logits_bytes)


def _count_mixer_values(mixer: Mixer, step: Step, stores_scores: bool) -> int:
    keys = step.context or step.seq
    if isinstance(mixer, DeltaNet):
        states = ceil_div(step.seq, CHUNK) * step.batch * mixer.key_size * mixer.value_size
        own = step.tokens * (2 * mixer.key_size + mixer.value_size)
        return _DELTA_NET_COPIES * mixer.value_heads * (own + states)
    scores = 2 * step.tokens * mixer.heads * keys if stores_scores else 0
    if isinstance(mixer, Attention):
        return scores + step.tokens * mixer.size * (3 * mixer.heads + 4 * mixer.kv_heads)
    scores += step.tokens * keys if mixer.indexer else 0
    if step.phase == "decode":
        return scores + 3 * step.tokens * mixer.heads * (mixer.kv_rank + mixer.rotated)
    head = mixer.unrotated + mixer.rotated + mixer.value_size
    return scores + 2 * mixer.heads * head * (step.tokens + step.batch * keys)


def _count_mlp_values(rank: Decoder, layer: Layer, step: Step) -> int:
    def count_inner(mlp: Mlp | None) -> int:
        return (3 if mlp.is_gated else 2) * mlp.width if mlp else 0

    values = step.tokens * count_inner(layer.mlp)
    if experts := layer.experts:
        rows = estimate_load(experts, step.tokens, rank.split).rows
        values += rows * (2 * rank.width + count_inner(experts.expert))
        values += step.tokens * count_inner(experts.shared)
    return values
